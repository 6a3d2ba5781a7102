"""One whole update: batch, forward, backward, optimizer and EMA."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from isofm.objectives.base import Batch, Objective
from isofm.training.batches import BatchLoader
from isofm.training.compilation import compile_with_fallback
from isofm.training.cuda_graph import CudaGraphFunction
from isofm.training.lr_scheduler import Schedule
from isofm.training.seeds import Stream, derive_seed, seed_global_generators
from isofm.training.state import TrainState
from isofm.utils.devices import retain_freed_memory
from isofm.utils.distributed import ProcessGroup
from isofm.utils.errors import IsofmError, format_parameter


class TrainStep:
    """Runs eagerly or, on a single GPU, as one CUDA graph for each phase of the objective."""

    def __init__(
        self,
        objective: Objective,
        state: TrainState,
        batches: BatchLoader,
        schedule: Schedule,
        group: ProcessGroup,
        critic: TrainState | None = None,
    ) -> None:
        retain_freed_memory()
        self.objective, self.state, self.batches = objective, state, batches
        self.schedule, self.group, self.critic = schedule, group, critic
        self.config = config = batches.config
        self.device = device = batches.device
        self.loss_names: list[str] = []
        self._microbatches = _split_batch(batches.size, config.accumulate, group)
        # Progress, the learning-rate multiplier and the EMA weight are tensors, so that a graph reads them.
        self._scalars = torch.zeros(3, dtype=torch.float64 if device.type == "cpu" else None, device=device)
        self._run_update: Callable[..., Tensor] = self._update
        if config.compile:
            self._run_update = compile_with_fallback(objective, self._update)
        self._forward: nn.Module = objective
        if group.size > 1:
            self._forward = DistributedDataParallel(objective, find_unused_parameters=state.net.is_stochastic)
        self.captures_graphs = device.type == "cuda" and group.size == 1 and not state.net.is_stochastic
        self._functions: dict[int, Callable[[Batch], Tensor]] = {}

    def __call__(self, update: int, progress: float) -> Tensor:
        """Make an update. Both arguments count from the start of the stage.

        Returns, on the device: the losses in the order of `loss_names`, then 1, or 0 for a skipped update.
        """
        config = self.config
        if self.state.net.is_stochastic:  # its dropout must repeat after resuming
            seed = derive_seed(config.seed, Stream.UPDATES, update, self.group.rank + 1)
            seed_global_generators(seed, self.device)
        lr_multiplier = self.schedule.get_lr_multiplier(update, progress)
        values = progress, lr_multiplier, 1 - self.schedule.get_ema_decay(update)
        for scalar, value in zip(self._scalars, values, strict=True):
            scalar.fill_(value)
        phase = self.objective.get_phase(derive_seed(config.seed, Stream.UPDATES, update))
        if phase not in self._functions:
            function: Callable[[Batch], Tensor] = partial(self._run_update, phase=phase)
            if self.captures_graphs:
                function = CudaGraphFunction(function, self.device)
            self._functions[phase] = function
        return self._functions[phase](self.batches[update])

    def get_running_state(self) -> dict[str, Tensor]:
        """The live tensors, other than those of `state`, that a checkpoint must hold."""
        critic = self.critic.state_dict() if self.critic else {}
        return self.objective.get_running_state() | {
            f"critic.{name}": tensor for name, tensor in critic.items()
        }

    def _update(self, batch: Batch, phase: int) -> Tensor:
        progress, lr_multiplier, ema_weight = self._scalars
        accumulate, all_losses = self.config.accumulate, []
        for rows in self._microbatches:
            defers_sync = self.group.size > 1 and rows is not self._microbatches[-1]
            with self._forward.no_sync() if defers_sync else nullcontext():  # type: ignore[operator]
                losses = self._forward(batch.slice_rows(rows), progress.float(), phase)
                stacked = torch.stack(list(losses.values()))
                (stacked.sum() / accumulate).backward()
            all_losses.append(stacked.detach())
        self.loss_names = list(losses)
        is_finite = self.state.apply_gradients(lr_multiplier, ema_weight)
        if self.critic:
            self.critic.apply_gradients(lr_multiplier, ema_weight)
        return torch.cat([torch.stack(all_losses).mean(0), is_finite[None]])


def _split_batch(batch_size: int, accumulate: int, group: ProcessGroup) -> list[slice]:
    """This process's microbatches of the global batch."""
    count = group.size * accumulate
    if batch_size % count:
        raise IsofmError(
            f"{format_parameter('batch_size', batch_size)} must be a multiple of {count}: "
            f"the process count, {group.size}, times {format_parameter('accumulate', accumulate)}."
        )
    size = batch_size // count
    indices = range(group.rank * accumulate, (group.rank + 1) * accumulate)
    return [slice(index * size, (index + 1) * size) for index in indices]
