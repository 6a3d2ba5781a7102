"""The progress bar and the metrics log."""

import math
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from isofm.model.run_directory import RunDirectory
from isofm.training.checkpoint import TrainProgress
from isofm.utils.errors import log

STATUS_LINE_SECONDS = 30  # without a terminal, a line this often replaces the bar

type Callback = Callable[[dict[str, Any]], object]


class TrainLogger:
    """Appends each record to the run's metrics log, and passes it to the callbacks as a flat dict."""

    def __init__(
        self, directory: RunDirectory, example_count: int, batch_size: int, callback: Callback | None = None
    ) -> None:
        self.directory, self.example_count = directory, example_count
        self.batch_size = self.post_training_batch_size = batch_size
        self.callbacks = [] if callback is None else [callback]
        console = Console(stderr=True)
        self.progress_bar = Progress(
            TextColumn("Training"),
            BarColumn(),
            TextColumn("{task.description}"),
            console=console,
            transient=True,
            disable=not console.is_interactive,
            refresh_per_second=2,
        )
        self._task = self.progress_bar.add_task("", total=1)
        self._last_line_time = time.monotonic()
        self._loss_text = ""

    def update_progress_bar(self, progress: TrainProgress, remaining_seconds: float | None) -> None:
        stage = "" if progress.post_training_start is None else " (post-training)"
        text = f"{progress.fraction:.0%}{stage}, update {progress.update:,}{self._loss_text}"
        if remaining_seconds is not None:
            text += f", {timedelta(seconds=round(remaining_seconds))} left"
        if not self.progress_bar.disable:
            self.progress_bar.update(self._task, completed=progress.fraction, description=text)
        elif time.monotonic() - self._last_line_time >= STATUS_LINE_SECONDS:
            log.info("Training: %s", text)
            self._last_line_time = time.monotonic()

    def log_losses(self, progress: TrainProgress, losses: dict[str, float], skipped: int) -> None:
        total = sum(losses.values())
        self._loss_text = f", loss {total:.4f}"
        finite = {"loss": total, **losses} if math.isfinite(total) else {}
        self.log_metrics(progress, **finite, skipped=skipped)

    def log_metrics(self, progress: TrainProgress, **metrics: Any) -> None:
        self.directory.append_metrics(self._get_position(progress) | metrics)
        self._run_callbacks(progress, _flatten_score(metrics["score"]) if "score" in metrics else metrics)

    def log_preview(self, progress: TrainProgress) -> None:
        self._run_callbacks(progress, {"preview": self.directory.get_preview_path(progress.update)})

    def _run_callbacks(self, progress: TrainProgress, values: dict[str, Any]) -> None:
        for callback in self.callbacks:
            callback(self._get_position(progress) | values)

    def _get_position(self, progress: TrainProgress) -> dict[str, Any]:
        start = progress.update if progress.post_training_start is None else progress.post_training_start
        row_count = start * self.batch_size + (progress.update - start) * self.post_training_batch_size
        epoch = round(row_count / self.example_count, 3)
        return {"update": progress.update, "seconds": round(progress.seconds, 2), "epoch": epoch}


def _flatten_score(score: dict[str, Any]) -> dict[str, float]:
    guidance = "" if score["guidance"] == 1 else f",guidance={score['guidance']:g}"
    prefix = f"score/steps={score['steps']}{guidance}"
    return {f"{prefix}/{name}": value for name, value in score["values"].items()}
