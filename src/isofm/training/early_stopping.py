"""Ending pretraining when the loss on held-out rows rises, so that a small table is not memorized."""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from isofm.data import Dataset
from isofm.flow.velocity import broadcast_rows
from isofm.training.batches import BatchLoader
from isofm.training.checkpoint import TrainProgress
from isofm.training.config import Config
from isofm.training.training_set import TrainingSet
from isofm.utils.distributed import ProcessGroup
from isofm.utils.errors import log

HELD_OUT_FRACTION, MAX_HELD_OUT_ROWS = 0.15, 2000
MIN_ROWS, MAX_ROWS = 10, 200_000
VALIDATION_BATCH_SIZE = 4096
MIN_INTERVAL, CHECKS_PER_DOUBLING = 8, 8
TOLERANCE = 1.005  # of the best loss
MIN_TOTAL_IMPROVEMENT, MIN_ROWS_FOR_IMPROVEMENT = 1.0, 25  # in units of one held-out row's loss
UPDATE_RATIO, MIN_EXTRA_UPDATES = 1.5, 50  # how long to train past the best update


def split_held_out(data: Dataset, seed: int) -> tuple[Dataset, Dataset | None]:
    """The training rows, and the held-out rows if `data` is a table that is small enough to memorize."""
    if data.schema.table is None or not MIN_ROWS <= len(data) <= MAX_ROWS:
        return data, None
    order = np.random.default_rng(seed).permutation(len(data))
    count = min(math.ceil(HELD_OUT_FRACTION * len(data)), MAX_HELD_OUT_ROWS)
    return data.take(order[count:]), data.take(order[:count])


class EarlyStopping:
    """Tracks the held-out loss of the model's flow, which is the EMA, and restores its best weights."""

    def __init__(self, held_out: TrainingSet, config: Config, group: ProcessGroup) -> None:
        self.net, self.group = held_out.model.net, group
        # The last small gains of a small table come from moving towards single training rows.
        self.min_improvement = MIN_TOTAL_IMPROVEMENT / max(len(held_out), MIN_ROWS_FOR_IMPROVEMENT)
        settings = {"batch_size": VALIDATION_BATCH_SIZE, "coupling": "independent", "label_dropout": 0}
        self.batches = BatchLoader(held_out, config.model_copy(update=settings))
        self.best_weights = copy.deepcopy(self.net.state_dict(prefix="weights."))
        self.best_loss, self.best_update, self.stop_fraction = (
            torch.tensor(math.inf, dtype=torch.float64) for _ in range(3)
        )

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors by name: copying into them restores the state."""
        scalars = {"loss": self.best_loss, "update": self.best_update, "stop_fraction": self.stop_fraction}
        return self.best_weights | scalars

    def get_end(self, planned_end: float, fraction: float) -> float:
        """The fraction of the budget at which pretraining ends or ended, when the run is at `fraction`."""
        if self.stop_fraction.isinf():
            return planned_end
        return float(self.stop_fraction.clamp_(max=fraction))  # a larger budget lowers `fraction`

    def should_stop(self, progress: TrainProgress, *, is_last: bool) -> bool:
        """Call it after each update. When pretraining ends, an overfitted flow gets its best weights."""
        update = progress.update
        if update % max(MIN_INTERVAL, 2 ** (update.bit_length() - 1) // CHECKS_PER_DOUBLING) and not is_last:
            return False
        (loss,) = self.group.all_reduce_max(self._compute_loss())
        weights = self.net.state_dict(prefix="weights.")
        if loss < (1 - self.min_improvement) * self.best_loss:
            self.best_loss.fill_(loss)
            self.best_update.fill_(update)
            _copy_tensors(weights, self.best_weights)
        is_due = is_last or update >= UPDATE_RATIO * self.best_update + MIN_EXTRA_UPDATES
        if not (is_due and loss > TOLERANCE * self.best_loss):
            return False
        _copy_tensors(self.best_weights, weights)
        self.stop_fraction.fill_(progress.fraction)
        log.info(
            f"The held-out loss stopped improving at update {int(self.best_update):,}. Pretraining ends."
        )
        return True

    @torch.no_grad()
    def _compute_loss(self) -> float:
        batch = self.batches[0]
        x0, x1, t, condition = batch.x0, batch.x1, batch.t, batch.condition
        velocity = self.net(torch.lerp(x0, x1, broadcast_rows(t, x0)), t, condition)
        return float((velocity - (x1 - x0)).square().mean())


def _copy_tensors(source: dict[str, Tensor], destination: dict[str, Tensor]) -> None:
    for name, tensor in source.items():
        destination[name].copy_(tensor)
