"""Interleaved timing of candidates, so that a change in the machine's speed affects all of them equally."""

import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch

ISOFM = (sys.executable, "-m", "isofm")


def select_clock(counts_cpu_time: bool) -> AbstractContextManager:
    """In this context, budgets in minutes can count the process's CPU time, which suits a busy machine."""
    return mock.patch("time.monotonic", time.process_time) if counts_cpu_time else nullcontext()


@dataclass(frozen=True)
class Timer:
    rounds: int
    seconds: float
    """The minimum time that a candidate runs for in each round."""

    def run(self, candidates: dict[str, Callable[[], object]]) -> dict[str, np.ndarray]:
        """Each candidate's seconds per call in each round. Untimed calls come first, and do any compiling."""
        for call in candidates.values():
            for _ in range(5 if torch.cuda.is_initialized() else 1):  # CUDA graphs record on later calls
                call()
        return self._interleave(self._measure_call, candidates)

    def run_isolated(self, builders: dict[str, Callable[[], Callable[[], object]]]) -> dict[str, np.ndarray]:
        """As `run`, with each measurement in a new process, so that none inherits another's heap."""
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            return self._interleave(lambda build: pool.apply(self._measure_after_warmup, [build]), builders)

    def _interleave(
        self, measure: Callable[..., float], candidates: dict[str, Callable]
    ) -> dict[str, np.ndarray]:
        times = {name: np.empty(self.rounds) for name in candidates}
        for round_index in range(self.rounds):
            for name in reversed(candidates) if round_index % 2 else candidates:
                times[name][round_index] = measure(candidates[name])
        return times

    def _measure_after_warmup(self, build: Callable[[], Callable[[], object]]) -> float:
        self._measure_call(call := build())
        return self._measure_call(call)

    def _measure_call(self, call: Callable[[], object]) -> float:
        call_count, start_time = 0, _read_clock()
        while not call_count or time.perf_counter() - start_time < self.seconds:
            call()
            call_count += 1
        return (_read_clock() - start_time) / call_count


def _read_clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_call(call: Callable[..., object], *args: object, **keywords: object) -> float:
    start_time = _read_clock()
    call(*args, **keywords)
    return _read_clock() - start_time


def run_command(*arguments: object) -> None:
    """Run a program, and show its stderr only if it fails."""
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(result.args)} failed:\n{result.stderr}")


def format_range(values: np.ndarray, format_spec: str = ".2f") -> str:
    """The median over the rounds, then the minimum and the maximum."""
    return f"{np.median(values):{format_spec}} ({values.min():{format_spec}} to {values.max():{format_spec}})"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, each row as soon as it is known."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
