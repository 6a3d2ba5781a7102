"""The training loop."""

import time
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from isofm.training.budget import Budget
from isofm.training.checkpoint import Checkpointer, TrainProgress
from isofm.training.early_stopping import EarlyStopping
from isofm.training.logger import TrainLogger
from isofm.training.step import TrainStep
from isofm.training.validation import Validator
from isofm.utils.errors import IsofmError, format_parameter, log
from isofm.utils.signals import handle_stop_signals

LOG_INTERVAL = 25  # updates; reading their losses is the only time that the host waits for the device
MAX_CONSECUTIVE_SKIPS = 25


@dataclass
class TrainLoop:
    """Only the main process logs, validates and saves."""

    budget: Budget
    logger: TrainLogger
    validator: Validator
    checkpointer: Checkpointer
    consecutive_skips: int = 0

    @property
    def progress(self) -> TrainProgress:
        return self.checkpointer.progress

    def run_stage(
        self, step: TrainStep, start: float, end: float, early_stopping: EarlyStopping | None = None
    ) -> None:
        """Train the stage that spans these fractions of the budget, and save.

        A signal saves, and raises KeyboardInterrupt.
        """
        group, progress, self.consecutive_skips = step.group, self.progress, 0
        results: list[Tensor] = []
        last_save_time = time.monotonic()
        if self._stage_updates == 0:
            progress.stage_start_seconds = progress.seconds
        with (
            handle_stop_signals() as stop,
            self.logger.progress_bar if group.is_main_process else nullcontext(),
        ):
            while progress.fraction < end:
                previous_fraction = progress.fraction
                results.append(step(self._stage_updates, (previous_fraction - start) / (end - start)))
                progress.update += 1
                # Clocks and signals differ between processes, so they agree on both.
                progress.fraction, is_stopping = group.all_reduce_max(
                    self.budget.get_fraction(progress.update), stop.is_set()
                )
                progress.seconds = self.budget.elapsed_seconds
                if early_stopping and early_stopping.should_stop(progress, is_last=progress.fraction >= end):
                    end = progress.fraction

                if progress.update % LOG_INTERVAL == 0 or progress.fraction >= end:
                    self._log_results(step, torch.stack(results).cpu())
                    results.clear()
                has_diverged = self.consecutive_skips >= min(MAX_CONSECUTIVE_SKIPS, self._stage_updates)
                is_last = bool(is_stopping) or has_diverged or progress.fraction >= end

                if group.is_main_process:
                    remaining = self.budget.estimate_remaining_seconds(progress.fraction)
                    self.logger.update_progress_bar(progress, remaining)
                    self.validator.run_validation(progress, previous_fraction)
                    if is_last or time.monotonic() - last_save_time > step.config.checkpoint_seconds:
                        has_diverged |= not self._save_if_usable() and is_last
                        last_save_time = time.monotonic()
                # The other processes wait for the save: torchrun ends them all once one has exited.
                if is_last and any(group.all_reduce_max(has_diverged)):
                    raise self._make_divergence_error()
                if is_stopping:
                    kept = " The run keeps its finished model until then." if progress.last_finished else ""
                    log.info(f"Saved at update {progress.update:,}. Repeat the command to finish.{kept}")
                    raise KeyboardInterrupt

    @property
    def _stage_updates(self) -> int:
        return self.progress.update - (self.progress.post_training_start or 0)

    def _log_results(self, step: TrainStep, results: Tensor) -> None:
        results = torch.stack(step.group.all_gather(results)).mean(0)
        applied = results[:, -1] == 1
        if step.group.is_main_process:
            losses = dict(zip(step.loss_names, results[applied, :-1].mean(0).tolist(), strict=True))
            self.logger.log_losses(self.progress, losses, skipped=int((~applied).sum()))
        for is_applied in applied.tolist():
            self.consecutive_skips = 0 if is_applied else self.consecutive_skips + 1

    def _save_if_usable(self) -> bool:
        """Save, unless the model has diverged or every update of the stage was skipped."""
        if self.consecutive_skips >= self._stage_updates or not self.validator.has_finite_samples():
            return False
        self.progress.seconds = self.budget.elapsed_seconds
        with self.budget.reserve_time("save", repetitions=2):
            self.checkpointer.save_checkpoint()
        return True

    def _make_divergence_error(self) -> IsofmError:
        skips = self.consecutive_skips
        cause = (
            f"{skips} consecutive updates had a loss or gradient that was" if skips else "the samples were"
        )
        return IsofmError(
            f"Stopped at update {self.progress.update:,}: {cause} not finite. The run directory keeps the "
            f"last good model, if there was one.\nTrain with a lower {format_parameter('learning_rate')} or "
            f"{format_parameter('strength')}; {format_parameter('init')} starts from that model."
        )
