"""The process group that `torchrun` started, or a group of one process."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# The other ranks wait while rank 0 validates or saves. torchrun itself ends them all if one fails.
TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is the process that writes files."""
        return self.rank == 0

    def all_gather[T](self, item: T) -> list[T]:
        """Every process's item, in rank order."""
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item)
        return items

    def map_in_order[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """`map`, with the items dealt out round-robin. Every process receives every result."""
        for start in range(0, len(items), self.size):
            results = [function(item) for item in items[start + self.rank :][:1]]
            for gathered in self.all_gather(results):
                yield from gathered

    def barrier(self) -> None:
        """Wait for every process, but not for a GPU."""
        self.all_reduce_max(0)

    def all_reduce_max(self, *numbers: float) -> list[float]:
        """Each number's maximum over the processes. It never synchronizes with a GPU."""
        if self.size == 1:
            return list(numbers)
        shared = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.tolist()


@contextmanager
def init_process_group() -> Iterator[ProcessGroup]:
    """Join the process group, with one GPU for each rank, and wait at a barrier on exit."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ProcessGroup()
        return
    if not dist.is_initialized():
        backend = "gloo"
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            backend = "cpu:gloo,cuda:nccl"
        dist.init_process_group(backend, timeout=TIMEOUT)
        atexit.register(dist.destroy_process_group)
    group = ProcessGroup(dist.get_rank(), dist.get_world_size())
    yield group
    dist.barrier()  # it holds no tensor, which a gloo thread could free too late and so abort Python's exit
