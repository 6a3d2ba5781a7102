"""The one reader and writer of a run directory."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tomlkit
from torch import Tensor

from isofm.data.provenance import register_training_data
from isofm.model.migration import migrate_settings
from isofm.utils.errors import IsofmError, format_parameter, log
from isofm.utils.files import expand_path, is_hidden, read_toml, translate_write_errors, write_text
from isofm.utils.locks import lock_path
from isofm.utils.pretrained import download_file, is_hub_id
from isofm.utils.tensorfile import CorruptFileError, TensorFile, read_header, read_tensors, write_tensors

UPDATE_GLOB = "[0-9]" * 9  # a user's own copies of these files do not match, and are left alone
CHECKPOINT_GLOB = f"state-{UPDATE_GLOB}.safetensors"
PREVIEW_GLOB = f"previews/{UPDATE_GLOB}.png"


class RunDirectory:
    """With `overwrite`, it reads as empty, and `write_description` replaces the run that it holds."""

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path = path = expand_path(path)
        self.overwrite = overwrite
        self.model_path = path / "model.safetensors"
        self._settings_path = path / "config.toml"
        self._source_path = path / "run.json"
        self._metrics_path = path / "metrics.jsonl"
        self._corrupt_checkpoints: set[Path] = set()

    def has_run(self) -> bool:
        """Whether a run was started here, even if it has saved no model yet."""
        return self.model_path.exists() or self._settings_path.exists()

    def has_own_source(self) -> bool:
        """Whether isofm wrote run.json. Other tools use the same file names."""
        try:
            return bool(re.fullmatch("[0-9a-f]{32}", str(self.read_source()["fingerprint"])))
        except (OSError, CorruptFileError):
            return False

    def is_resumable(self) -> bool:
        """Whether a run is saved here. If not, a new one may start; a path that holds other files raises.

        An attempt that saved nothing is no run, so it does not bind the next command to its settings.
        """
        if self.path.is_file():
            raise IsofmError(f"{format_parameter('out', str(self.path))} is a file, not a run directory.")
        if self.overwrite:
            return False
        is_own, has_checkpoint = self.has_own_source(), bool(self._list_checkpoints())
        if self._source_path.is_file() and self._settings_path.is_file() and (is_own or has_checkpoint):
            return has_checkpoint or self.model_path.exists()
        # A process killed in `write_description` leaves only the first of its two files.
        known = {self._source_path} if is_own else set()
        if any(not is_hidden(path.name) and path not in known for path in self.path.glob("*")):
            raise IsofmError(
                f"{self.path} holds something that is not a run. Choose a new or empty "
                f"{format_parameter('out')}, or pass {format_parameter('overwrite', True)}."
            )
        return False

    def check_complete(self) -> None:
        """Raise unless the model, settings, source and metrics are all present."""
        for path in (self.model_path, self._settings_path, self._source_path, self._metrics_path):
            if not path.is_file():
                raise IsofmError(
                    f"{str(self.path)!r} has no {path.name}. Give the directory of a trained run."
                )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other training processes. The operating system releases the lock when a process dies."""
        with lock_path(self.path, self.path / ".lock"):
            # Only a run's own temporary files: `isofm sample` may be writing here too.
            names = (self.model_path.name, self._settings_path.name, self._source_path.name, CHECKPOINT_GLOB)
            for pattern in map(Path, (*names, PREVIEW_GLOB)):
                for leftover in (self.path / pattern.parent).glob(f".partial-*-{pattern.name}"):
                    leftover.unlink()
            yield

    def read_settings(self) -> dict[str, Any]:
        """The fields of the run's `Config`; empty if it has none."""
        return migrate_settings(read_toml(self._settings_path)) if self._settings_path.is_file() else {}

    def read_source(self) -> dict[str, Any]:
        """The name of the training "data", which is None for arrays in memory, and its "fingerprint"."""
        try:
            source = dict(json.loads(self._source_path.read_bytes()))
            return source | {"data": source["data"], "fingerprint": source["fingerprint"]}
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptFileError(self._source_path, error) from error

    def write_description(self, settings: dict[str, Any], source: dict[str, Any]) -> None:
        if self.overwrite:
            for path in (self.model_path, *self._list_checkpoints(), self._settings_path):
                path.unlink(missing_ok=True)
            self.overwrite = False
        write_text(self._source_path, json.dumps(source | {"settings": settings}))  # to detect edits
        self.write_settings(settings)
        self.protect_training_data()

    def write_settings(self, settings: dict[str, Any]) -> None:
        """Change the values in config.toml that differ from `settings`, and keep the user's comments."""
        try:
            document = tomlkit.parse(self._settings_path.read_text(encoding="utf-8-sig"))
        except (FileNotFoundError, ValueError):
            document = tomlkit.document()
        saved, values = document.unwrap(), tomlkit.item(settings).unwrap()
        if saved == values:
            return
        for name in saved.keys() - values.keys():
            del document[name]
        document.update({name: value for name, value in values.items() if saved.get(name) != value})
        write_text(self._settings_path, tomlkit.dumps(document))

    def protect_training_data(self) -> None:
        """Keep later commands from replacing the run's data, or from adding samples to it."""
        if self.has_own_source():
            source = self.read_source()
            for name in (source["data"], *source.get("settings", {}).get("condition_images", ())):
                register_training_data(name, self.path)

    def get_condition_images(self, data_name: str | None) -> tuple[str, ...]:
        """The run's `condition_images`, if they belong to the data of this `get_source_name`.

        Other data may have files of the same names, which the run's directories would be paired with.
        """
        paths = tuple(self.read_settings().get("condition_images", ()))
        return paths if paths and data_name and data_name == self.read_source()["data"] else ()

    def read_metrics(self) -> list[dict[str, Any]]:
        # The last piece is empty, or a line that a running or killed process has not finished.
        return [json.loads(line) for line in self._metrics_path.read_bytes().split(b"\n")[:-1]]

    def append_metrics(self, metrics: dict[str, Any]) -> None:
        with (
            translate_write_errors(self._metrics_path),
            self._metrics_path.open("a", encoding="utf-8") as file,
        ):
            print(json.dumps(metrics), file=file)

    def get_metrics_size(self) -> int:
        return self._metrics_path.stat().st_size if self._metrics_path.exists() else 0

    def get_preview_path(self, update: int) -> Path:
        return self.path / "previews" / f"{update:09}.png"

    def get_score_path(self, key: str) -> Path:
        return self.path / "scores" / f"{key}.json"

    def roll_back(self, update: int, metrics_size: int) -> None:
        """Drop the metrics and previews of later updates, which were lost and will be repeated."""
        if self.get_metrics_size() > metrics_size:
            os.truncate(self._metrics_path, metrics_size)
        latest = self.get_preview_path(update)
        for preview in latest.parent.glob(f"{UPDATE_GLOB}.png"):
            if preview > latest:
                preview.unlink()

    def write_checkpoint(self, update: int, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
        """Write a checkpoint, and keep the last intact one before it as a fallback."""
        new = self.path / f"state-{update:09}.safetensors"
        write_tensors(new, tensors, header)
        self._corrupt_checkpoints.discard(new)
        checkpoints = set(self._list_checkpoints())
        previous = max((path for path in checkpoints - self._corrupt_checkpoints if path < new), default=None)
        for stale in checkpoints - {new, previous}:
            stale.unlink()

    def has_checkpoint(self) -> bool:
        return bool(self._list_checkpoints())

    def read_checkpoint(self) -> TensorFile | None:
        """The newest intact checkpoint, or None if the run has not saved one yet."""
        if self.overwrite:
            return None
        for path in self._list_checkpoints():
            try:
                return read_tensors(path)
            except CorruptFileError as error:
                self._corrupt_checkpoints.add(path)
                log.warning("%s Looking for an earlier checkpoint.", error)
        if self._corrupt_checkpoints or self.model_path.exists():
            remedy = f", with {format_parameter('init', str(self.path))} to continue from its model"
            raise IsofmError(
                f"{self.path} has no intact checkpoint to resume from. "
                f"Choose a new {format_parameter('out')}{remedy if self.model_path.exists() else ''}."
            )
        return None

    def read_progress(self) -> dict[str, Any]:
        """The header of the newest readable checkpoint; empty if there is none."""
        for path in self._list_checkpoints():
            with suppress(CorruptFileError, FileNotFoundError):  # a running command removes old ones
                return read_header(path)
        return {}

    def _list_checkpoints(self) -> list[Path]:
        return sorted(self.path.glob(CHECKPOINT_GLOB), reverse=True)


def find_model_file(source: Path) -> Path:
    """The model file of a run directory or Hub ID, or the file `source`. Warns if it is unfinished."""
    if is_hub_id(source):
        return download_file(source.as_posix(), "model.safetensors")
    directory = RunDirectory(source)
    path = directory.model_path if directory.path.is_dir() else directory.path
    if not path.is_file():
        remedy = (
            "The run has not saved one yet. Wait for it, or repeat its training command."
            if directory.has_own_source()
            else "Give a run directory, or its model file."
        )
        raise IsofmError(f"There is no model at {path}. {remedy}")
    if (fraction := read_unfinished_fraction(path)) is not None:
        log.warning(
            f"{source} is unfinished: its model was saved at {min(fraction, 0.99):.0%} of the budget, and "
            "holds only the flow. Repeat the training command to finish it."
        )
    return path


def read_unfinished_fraction(model_path: Path) -> float | None:
    """The fraction of its run's budget at which a model was saved, or None if the run had finished."""
    header, directory = read_header(model_path), RunDirectory(model_path.parent)
    fraction = header.get("unfinished_fraction")
    if "unfinished_fraction" not in header and model_path == directory.model_path:
        progress = directory.read_progress()  # format 1 recorded it only in checkpoints
        if not (progress.get("finished") or progress.get("last_finished")):
            fraction = progress.get("progress", progress.get("fraction"))
    return fraction if isinstance(fraction, int | float) else None
