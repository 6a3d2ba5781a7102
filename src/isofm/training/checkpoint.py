"""Saving and restoring a training checkpoint."""

import copy
import json
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor, nn

from isofm.model.file import is_model_saved, read_model, write_model
from isofm.model.flow_model import FlowModel
from isofm.model.migration import migrate_checkpoint, read_format_1_statistics
from isofm.model.run_directory import RunDirectory
from isofm.training.config import merge_configs
from isofm.training.state import TrainState
from isofm.utils.errors import IsofmError


@dataclass
class TrainProgress:
    """A checkpoint's header. With the tensors and the config, it is all that resuming needs."""

    update: int = 0
    fraction: float = 0.0
    budget: str = ""
    """The budget of which `fraction` is complete."""
    overrun: float = 0.0
    """The updates or seconds by which pretraining had passed its share when the budget was lowered."""
    seconds: float = 0.0
    stage_start_seconds: float = 0.0
    log_bytes: int = 0
    post_training_start: int | None = None
    """The update at which post-training began, or None during pretraining."""
    finished: bool = False
    last_finished: dict[str, Any] | None = None
    """While a finished run is extended, the "update", "seconds" and "budget" of its model file."""
    sampling_metadata: dict[str, Any] = field(default_factory=dict)
    """The time grids and calibrations of a run that was finished in format 1."""

    def get_finished(self) -> dict[str, Any]:
        """The "update", "seconds" and "budget" at which the run last finished; empty if it never did."""
        if self.finished:
            return {"update": self.update, "seconds": self.seconds, "budget": self.budget}
        return self.last_finished or {}


class Checkpointer:
    """Construction restores the newest checkpoint in place, if there is one, and sets `progress`."""

    def __init__(self, directory: RunDirectory, model: FlowModel, flow: TrainState | None) -> None:
        self.directory, self.model, self.progress = directory, model, TrainProgress()
        self._live: dict[str, Tensor] = {}
        self._saved: dict[str, Tensor] = {}
        if file := directory.read_checkpoint():
            self._saved, header = migrate_checkpoint(
                file, directory.read_source(), flow.optimizer.state_dict() if flow else ()
            )
            if file.version == 1:
                self._saved |= read_format_1_statistics(directory.model_path)
            self.progress = TrainProgress(**header)
            if not directory.model_path.exists():
                self.progress.last_finished = None
        self.register("flow", flow.state_dict() if flow else model.net.state_dict())

    def register(self, group: str, tensors: dict[str, Tensor]) -> bool:
        """Save these live tensors from now on. Returns whether the checkpoint held `group` to restore."""
        live = {f"{group}.{name}": tensor for name, tensor in tensors.items()}
        saved = {name: self._saved.pop(name) for name in list(self._saved) if name.startswith(f"{group}.")}
        if saved and {name: t.shape for name, t in live.items()} != {
            name: t.shape for name, t in saved.items()
        }:
            raise IsofmError("The run's checkpoint does not fit this network. Resume with the original one.")
        for name, tensor in saved.items():
            live[name].copy_(tensor)
        self._live |= live
        return bool(saved)

    def discard_unregistered(self) -> None:
        """Forget the checkpoint's other groups, so that a stage starts anew."""
        self._saved.clear()

    def save_checkpoint(self) -> None:
        """Write a checkpoint and then the model: a model alone would look like a run that had lost them.

        A finished model is replaced only by another finished one.
        """
        progress, model_path = self.progress, self.directory.model_path
        progress.log_bytes = self.directory.get_metrics_size()
        if progress.finished:
            progress.last_finished = None
        self.directory.write_checkpoint(progress.update, self._saved | self._live, asdict(progress))
        if progress.finished:
            write_model(model_path, self.model)
        elif progress.last_finished is None:
            write_model(model_path, self._get_unfinished_model())

    def restore_finished_model(self, module: nn.Module | None, is_main_process: bool) -> FlowModel:
        """The run's finished model. Its file and its budget in config.toml are rewritten if they are stale.

        Args:
            module: The user's own network, if the run has one.
            is_main_process: Whether this process writes files.
        """
        directory, progress = self.directory, self.progress
        if is_main_process:
            settings, budget = directory.read_settings(), json.loads(progress.get_finished()["budget"])
            if not budget.items() <= settings.items():
                directory.write_settings(merge_configs(settings, budget))
        if not progress.finished:
            return read_model(directory.model_path, module)
        # A kill between writing the last checkpoint and the model leaves a stale model.
        if is_main_process and not is_model_saved(directory.model_path, self.model):
            write_model(directory.model_path, self.model)
        return self.model

    def _get_unfinished_model(self) -> FlowModel:
        """The model without its student, whose samples are wrong until post-training ends."""
        model = copy.deepcopy(self.model, {id(child): child for child in self.model.children()})
        model.student = None
        model.update_metadata(student_times=None, unfinished_fraction=self.progress.fraction)
        return model
