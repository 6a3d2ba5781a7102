"""The training batches: examples, augmentation, noise and every other random input of an update.

They are drawn a pool at a time, from the seed and the pool's index alone. So a resumed run needs no RNG
state, every process can take its own rows of the same global batch, and coupling can use the whole pool.
"""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isofm.conditions import Conditions
from isofm.flow.coupling import couple
from isofm.flow.lookahead import sample_lookahead
from isofm.flow.velocity import broadcast_rows
from isofm.objectives.base import Batch
from isofm.training.config import Config
from isofm.training.seeds import Stream, derive_seed
from isofm.training.training_set import TrainingSet

POOL_ROWS = 4096
POOL_VALUES = 2**24
COUPLING_ROWS = 512  # the solver's time per row grows with the rows that it pairs at once
LOGIT_NORMAL_TIMES = {"logit-normal": (0.0, 1.0), "wide": (0.4, 1.4)}


class BatchLoader:
    """`loader[update]` is that update's global batch."""

    def __init__(self, data: TrainingSet, config: Config) -> None:
        self.data, self.config, self.device = data, config, data.device
        self.size = config.get_batch_size()
        self.batches_per_pool = max(1, min(POOL_ROWS, POOL_VALUES // data.example_size) // self.size)
        self._prefetched: dict[int, Future[Batch]] = {}
        self._worker = ThreadPoolExecutor(1)
        self._get_latest_pool = lru_cache(maxsize=1)(self._draw_pool)
        self._get_epoch = lru_cache(maxsize=2)(self._shuffle_epoch)

    def __getitem__(self, update: int) -> Batch:
        pool, index = divmod(update, self.batches_per_pool)
        rows = slice(index * self.size, (index + 1) * self.size)
        return self._get_pool(pool).slice_rows(rows)

    def _get_pool(self, index: int) -> Batch:
        if self.device.type != "cuda":
            return self._get_latest_pool(index)
        # While the GPU trains on one pool, another thread prepares the next.
        self._prefetched = {
            i: self._prefetched.get(i) or self._worker.submit(self._draw_pool, i) for i in (index, index + 1)
        }
        return self._prefetched[index].result()

    def _shuffle_epoch(self, epoch: int) -> NDArray[np.intp]:
        seed = derive_seed(self.config.seed, Stream.EPOCHS, epoch)
        return np.random.default_rng(seed).permutation(len(self.data))

    def _get_indices(self, start: int, count: int) -> NDArray[np.intp]:
        """A range of the infinite sequence of shuffled epochs."""
        epoch_size = len(self.data)
        first, offset = divmod(start, epoch_size)
        epochs = range(first, first + math.ceil((offset + count) / epoch_size))
        return np.concatenate([self._get_epoch(epoch) for epoch in epochs])[offset : offset + count]

    def _draw_pool(self, index: int) -> Batch:
        config, device = self.config, self.device
        count = self.batches_per_pool * self.size
        generator = torch.Generator(device).manual_seed(derive_seed(config.seed, Stream.POOLS, index))
        flip, drop, uniform = torch.rand(3, count, generator=generator, device=device)

        indices = self._get_indices(index * count, count)
        x1, condition = self.data.load_rows(indices, generator.initial_seed())
        if config.flips:
            is_flipped = broadcast_rows(flip < 0.5, x1)
            x1 = x1.flip(-1).where(is_flipped, x1)
            condition |= {
                name: c.flip(-1).where(is_flipped, c) for name, c in condition.items() if c.ndim == 4
            }
        x0 = self._couple(torch.empty_like(x1).normal_(generator=generator), x1, condition)
        for name, null in self.data.null_condition.items():
            dropped = broadcast_rows(drop < config.label_dropout, condition[name])
            condition[name] = null.where(dropped, condition[name])

        mean, deviation = LOGIT_NORMAL_TIMES[config.times]
        t = torch.empty(count, device=device).normal_(mean, deviation, generator=generator).sigmoid()
        eps = sample_lookahead(config.lookahead, count, device, generator)
        return Batch(x0, x1, t, eps, uniform, condition, self.data.load_mask(indices))

    def _couple(self, x0: Tensor, x1: Tensor, condition: Conditions) -> Tensor:
        match self.config.coupling:
            case "independent":
                return x0
            case "ot":
                return couple(x0, x1, at_once=self.size)
            case "pooled":
                return couple(x0, x1, condition=condition, at_once=COUPLING_ROWS)
