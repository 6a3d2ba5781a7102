"""All randomness follows from the run's seed and a counter, so a checkpoint holds no RNG state."""

from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    """The independent random streams of one seed."""

    EPOCHS = 0
    POOLS = 1
    UPDATES = 2
    POST_TRAINING = 3
    REPLAY = 4


def derive_seed(*path: int) -> int:
    """A seed for each sequence of integers, independent of all the others."""
    return int(np.random.SeedSequence(path).generate_state(1, np.uint64)[0] >> 1)


def seed_global_generators(seed: int, device: torch.device) -> None:
    """Seed torch's generators for the CPU and for `device`, and leave other devices alone."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
