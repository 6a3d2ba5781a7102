"""A run's progress through its budget of updates or of wall time."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from isofm.training.checkpoint import TrainProgress
from isofm.training.config import BUDGETS, Config
from isofm.utils.errors import log

EXIT_SECONDS = 1.0  # for Python to exit


@dataclass
class Budget:
    """Exactly one of `updates` and `seconds` is set.

    Attributes:
        start_time: The `time.monotonic()` at which this command began.
        previous_seconds, previous_fraction: The time that earlier commands took, and how far they got.
        excluded_updates: The updates that do not count against `updates`.
    """

    updates: int | None
    seconds: float | None
    start_time: float
    previous_seconds: float = 0.0
    previous_fraction: float = 0.0
    excluded_updates: int = 0
    _first_update_time: float | None = None
    _longest: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def elapsed_seconds(self) -> float:
        return self.previous_seconds + time.monotonic() - self.start_time

    @contextmanager
    def reserve_time(self, task: str, repetitions: int = 1) -> Iterator[None]:
        """Time a periodic task, and leave its longest duration for each repetition after the last update."""
        start = time.monotonic()
        yield
        self._longest[task] = max(self._longest[task], repetitions * (time.monotonic() - start))

    def get_fraction(self, update: int) -> float:
        """The completed fraction of the schedule after an update; 1 ends the run.

        The clock starts after this command's first update, so compilation does not consume the warm-up.
        """
        now = self.elapsed_seconds
        if self._first_update_time is None:
            self._first_update_time = now
        if self.seconds is None:
            return min(1.0, (update - self.excluded_updates) / (self.updates or 1))
        span = self.seconds - EXIT_SECONDS - sum(self._longest.values()) - self._first_update_time
        if span <= 0:
            return 1.0
        done = self.previous_fraction
        return min(1.0, done + (1 - done) * (now - self._first_update_time) / span)

    def estimate_remaining_seconds(self, fraction: float) -> float | None:
        """By the clock, or at the rate of this command's updates; None until there is a rate."""
        if self.seconds is not None:
            return max(0.0, self.seconds - self.elapsed_seconds)
        timed_updates = round((fraction - self.previous_fraction) * (self.updates or 1)) - 1
        if self._first_update_time is None or timed_updates < 1:
            return None
        seconds_per_update = (self.elapsed_seconds - self._first_update_time) / timed_updates
        return seconds_per_update * (1 - fraction) * (self.updates or 1)


def create_budget(
    config: Config, example_count: int, progress: TrainProgress, start_time: float
) -> Budget | None:
    """This command's budget, or None if the run has a finished model that already used as much.

    If the budget has changed, in size or in unit, `progress` moves to its position in the new schedule.
    """
    updates = config.count_updates(example_count, config.get_batch_size())
    total = updates or 60 * (config.minutes or 0)
    description = json.dumps(config.model_dump(include=set(BUDGETS), exclude_none=True))
    if finished := progress.get_finished():
        if description == finished["budget"]:
            return None
        if total <= finished["update" if updates else "seconds"]:
            log.warning(
                f"The finished model took {finished['update']:,} updates in {finished['seconds'] / 60:.2f} "
                "minutes, which already covers this budget. A budget is the total over all commands."
            )
            return None
    if description != progress.budget:
        progress.budget, progress.finished, progress.last_finished = description, False, finished or None
        _reschedule(progress, total, 1 - config.post_training, is_timed=updates is None)
    if updates:
        return Budget(updates, None, start_time, progress.seconds, progress.fraction, int(progress.overrun))
    return Budget(None, total + progress.overrun, start_time, progress.seconds, progress.fraction)


def _reschedule(progress: TrainProgress, total: float, boundary: float, is_timed: bool) -> None:
    """Set the position in a budget of `total` seconds or updates, whose pretraining ends at `boundary`.

    Pretraining beyond its share does not count, or a lowered budget would leave the student untrained.
    """
    used = progress.seconds if is_timed else progress.update
    pretraining: float = used
    if progress.post_training_start is not None:
        pretraining = progress.stage_start_seconds if is_timed else progress.post_training_start
    share = boundary * total if is_timed else math.ceil(boundary * total)
    progress.overrun = max(0, pretraining - share)
    progress.fraction = min(1.0, (used - progress.overrun) / total)
    if progress.overrun:
        progress.fraction = max(progress.fraction, boundary)  # against rounding
        if progress.fraction < 1:
            log.info("Pretraining has passed its share of this budget. Post-training still gets its own.")
