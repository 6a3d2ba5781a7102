"""The script of each process in test_subprocesses.py. Its arguments are a directory and JSON settings."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

from isofm.training.api import train
from isofm.training.step import TrainStep

root, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
original_step = TrainStep.__call__


def patch_rank_1(loss_name, hook):
    """Call `hook` before update 2 of the stage that has this loss."""

    def run_step(step, update, progress):
        if (step.group.rank, update) == (1, 2) and loss_name in step.loss_names:
            hook()
        return original_step(step, update, progress)

    TrainStep.__call__ = run_step


train("moons", root / "two", accumulate=2, **settings)
train("moons", root / "one-then-two", **settings)
train("moons", root / "timed", **settings | {"updates": None, "minutes": 0.025})
images = np.random.default_rng(0).integers(256, size=(8, 4, 4, 3), dtype=np.uint8)
generator = train(images, root / "frechet", post_training_loss="frechet", **settings | {"updates": 4})
generator.save(root / f"frechet-{os.environ['RANK']}")
patch_rank_1("endpoint", lambda: signal.raise_signal(signal.SIGTERM))
with suppress(KeyboardInterrupt):
    train("moons", root / "two-then-one", **settings)
patch_rank_1("flow", lambda: sys.exit("The second process failed."))
train("moons", root / "failing", **settings)
