"""Streaming reduction of a set of any size, in one pass and bounded memory, to what the metrics need."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isofm.metrics.distances import Moments, shuffle_rows
from isofm.metrics.features import Features
from isofm.utils.distributed import ProcessGroup

MAX_PAIRWISE_ROWS = 6000  # the subset size for the metrics that compare every pair
READ_BATCH_SIZE = 256
MERGED_BATCH_ROWS, MERGED_BATCH_BYTES = 512, 2**24


@dataclass(frozen=True)
class ExampleStream:
    """`count` examples. `iter_batches(start, stop)` yields those in that index range."""

    count: int
    iter_batches: Callable[[int, int], Iterable[NDArray[Any]]]

    @classmethod
    def from_array(cls, examples: NDArray[Any], max_count: int | None = None, seed: int = 0) -> Self:
        """All of `examples`, or `max_count` of them at random, because files are often sorted by class."""
        indices = sample_indices(len(examples), max_count or len(examples), seed)

        def iter_batches(start: int, stop: int) -> Iterator[NDArray[Any]]:
            for offset in range(start, stop, READ_BATCH_SIZE):
                yield examples[indices[offset : min(offset + READ_BATCH_SIZE, stop)]]

        return cls(len(indices), iter_batches)


@dataclass(frozen=True)
class Summary:
    """The feature moments of a whole set of `count` examples, and a shuffled random subset of K of them.

    Attributes:
        features: The subset's features, (K, D).
        raw_features: The same examples for memorization detection, (K, S). S is 0 if that is disabled.
    """

    count: int
    moments: Moments | None
    features: Tensor
    raw_features: Tensor


def sample_indices(count: int, max_count: int, seed: int = 0) -> NDArray[np.int64]:
    """Up to `max_count` distinct indices below `count`, in ascending order."""
    if count <= max_count:
        return np.arange(count)
    return np.sort(np.random.default_rng(seed).choice(count, max_count, replace=False))


def compute_summary(
    stream: ExampleStream,
    features: Features,
    group: ProcessGroup,
    *,
    raw_features: Features | None = None,
    with_moments: bool = True,
) -> Summary:
    """Summarize `stream`. Each process of `group` reads one shard, and all return the whole summary."""
    is_retained = np.zeros(stream.count, bool)
    is_retained[sample_indices(stream.count, MAX_PAIRWISE_ROWS)] = True
    start, stop = (stream.count * rank // group.size for rank in (group.rank, group.rank + 1))
    moments: Moments | None = None
    retained, retained_raw = [], []
    for examples in _merge_batches(stream.iter_batches(start, stop) if start < stop else ()):
        mask = torch.from_numpy(is_retained[start : start + len(examples)])
        start += len(examples)
        batch = features(examples)
        retained.append(batch[mask])
        retained_raw.append((raw_features(examples) if raw_features else batch[:, :0])[mask])
        if with_moments:
            batch_moments = Moments.from_points(batch)
            moments = batch_moments if moments is None else moments + batch_moments
    shards = group.all_gather((moments, retained, retained_raw))
    shard_moments, shard_features, shard_raw_features = zip(*shards, strict=True)
    return Summary(
        stream.count,
        reduce(add, filter(None, shard_moments)) if with_moments else None,
        shuffle_rows(torch.cat([batch for shard in shard_features for batch in shard])),
        shuffle_rows(torch.cat([batch for shard in shard_raw_features for batch in shard])),
    )


def _merge_batches(batches: Iterable[NDArray[Any]]) -> Iterator[Tensor]:
    """Concatenate small batches: a scatter matrix update costs about the same for one row as for hundreds."""
    pending = []
    for batch in batches:
        pending.append(batch)
        row_count, byte_count = sum(map(len, pending)), sum(array.nbytes for array in pending)
        if row_count >= MERGED_BATCH_ROWS or byte_count >= MERGED_BATCH_BYTES:
            yield torch.from_numpy(np.concatenate(pending))
            pending = []
    if pending:
        yield torch.from_numpy(np.concatenate(pending))
