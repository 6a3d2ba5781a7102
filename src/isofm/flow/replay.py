"""RNG replay: repeat a forward pass with the same random numbers and without side effects."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from isofm.flow.velocity import Velocity, disable_gradients


class RNGState:
    """A snapshot of the global Python, NumPy and torch random number generators.

    Args:
        device: The device of the forward pass. Its generator is saved as well as the CPU's.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.python_state = random.getstate()
        self.numpy_state = np.random.get_state()
        self.torch_states = [torch.get_rng_state()]
        if device.type != "cpu":
            self.torch_states.append(torch.get_device_module(device).get_rng_state(device))

    def restore(self) -> None:
        """Reset the global generators to this snapshot."""
        random.setstate(self.python_state)
        np.random.set_state(self.numpy_state)
        torch.set_rng_state(self.torch_states[0])
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(self.torch_states[1], self.device)

    def has_torch_advanced(self) -> bool:
        """Return whether torch has generated random numbers since the snapshot."""
        return not all(map(torch.equal, self.torch_states, RNGState(self.device).torch_states))


def get_modules(velocity: Velocity) -> list[nn.Module]:
    """List the modules of a velocity callable.

    Args:
        velocity: Any callable.

    Returns:
        All submodules of a module or of a bound method's module. Empty for other callables, such as closures.
    """
    owner = getattr(velocity, "__self__", velocity)
    return list(owner.modules()) if isinstance(owner, nn.Module) else []


@contextmanager
def replay_rng_state(velocity: Velocity, state: RNGState) -> Iterator[None]:
    """Run a block from the RNG state `state`, without gradients, then restore the generators and buffers.

    Args:
        velocity: The callable that the block evaluates. The buffers of `get_modules(velocity)` are restored.
        state: A snapshot taken before the forward pass to repeat.
    """
    with ExitStack() as cleanup, disable_gradients():

        def patch_attribute(module: nn.Module, name: str, value: object) -> None:
            cleanup.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)

        for module in get_modules(velocity):
            # Substitute copies: restoring buffers in place would invalidate the first pass's autograd graph.
            for name, buffer in list(module.named_buffers(recurse=False)):
                patch_attribute(module, name, buffer.clone())
            # Otherwise DDP would broadcast the copies now, and skip the real buffers on the next update.
            if isinstance(module, DistributedDataParallel):
                patch_attribute(module, "require_forward_param_sync", False)
        cleanup.callback(RNGState(state.device).restore)
        state.restore()
        yield
