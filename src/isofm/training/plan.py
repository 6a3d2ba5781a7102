"""The inputs of one `train` call, read, checked and reconciled with any saved run. Nothing is written."""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from isofm.data import Dataset, read
from isofm.data.condition_images import resolve_condition_paths
from isofm.data.images import parse_resolution
from isofm.data.provenance import get_source_path
from isofm.data.reading import get_source_name
from isofm.model.file import read_model
from isofm.model.flow_model import FlowModel
from isofm.model.metadata import ModelMetadata
from isofm.model.run_directory import RunDirectory, find_model_file
from isofm.nets.adapter import check_module
from isofm.nets.architecture import CUSTOM
from isofm.processors import create_processor
from isofm.training.config import (
    BUDGETS,
    READER_SETTINGS,
    RUNTIME_SETTINGS,
    Config,
    load_config,
    merge_configs,
)
from isofm.training.defaults import (
    make_architecture,
    resolve_config,
    resolve_post_training_loss,
    supports_guidance,
)
from isofm.training.frozen import FrozenModels
from isofm.training.new_run import check_model_is_kept, check_new_run
from isofm.training.parent_table import read_like_parent
from isofm.training.transfer import check_transfer, transfer_model
from isofm.utils.errors import IsofmError, format_parameter, import_optional
from isofm.utils.torch_private import unwrap_compiled

AUTO_IS_A_VALUE = {"strength", "average"}  # for the other settings, a run saves what "auto" resolved to


class Plan(ABC):
    """What a run trains, and on what."""

    config: Config
    saved_config: Config | None
    data: Dataset
    validation_data: Dataset | None = None
    source: dict[str, Any]
    has_examples = True
    """If not, `data` holds only conditions."""
    module: nn.Module | None = None
    parent: FlowModel | None = None
    teacher: FlowModel | None = None

    @abstractmethod
    def create_model(self) -> FlowModel:
        """The model before training, on the CPU."""

    def _merge_with_saved_run(self, requested: Config, directory: RunDirectory | None) -> Config:
        self.saved_config = read_saved_config(directory) if directory else None
        config = _merge_with_saved(requested, self.saved_config) if self.saved_config else requested
        if config.tensorboard:
            import_optional("tensorboard", "tensorboard")
        return config

    def _check_source(self, directory: RunDirectory, subject: str) -> None:
        saved = directory.read_source()
        if saved["fingerprint"] != self.source["fingerprint"]:
            hint = f" (add {format_parameter('init')} to start from this run's weights)"
            origin = saved.get("teacher") or saved["data"] or "an array"
            raise IsofmError(
                f"{subject} has changed since the run in {directory.path} began on {origin}. "
                f"Give the same, or a new {format_parameter('out')}{'' if self.teacher else hint}."
            )
        self.source = saved | self.source


class TrainingPlan(Plan):
    def __init__(
        self,
        data: Any,
        directory: RunDirectory | None,
        config_file: str | Path | None,
        net: str | nn.Module | None,
        settings: dict[str, Any],
    ) -> None:
        self.module = unwrap_compiled(net) if isinstance(net, nn.Module) else None
        requested = load_config(config_file, net=net if self.module is None else CUSTOM, **settings)
        name = get_source_name(data)
        requested = make_paths_absolute(requested, name)
        config = self._merge_with_saved_run(requested, directory)

        self.data = read(data, **config.model_dump(include=READER_SETTINGS))
        if config.init and (self.data.schema.table or self.data.schema.recording):
            self.data = read_like_parent(data, config, directory, self.module)
        schema = self.data.schema
        if schema.recording and config.eval_count:
            options = config.model_dump(include=READER_SETTINGS)
            self.validation_data = read(data, split="test", like=schema, **options)
        if self.module is not None:
            check_module(self.module, schema)
        self.source = {"data": name, "fingerprint": self.data.compute_fingerprint()}

        if directory and self.saved_config:
            self._check_source(directory, "The data")
            self._use_parent_categories()
            frozen = FrozenModels.model_validate(self.source.get("frozen", {}))
            if config.post_training:
                resolve_post_training_loss(config.post_training_loss, create_processor(schema, frozen.vae))
        else:
            check_new_run(directory, name, has_previews=schema.is_spatial)
            if config.init:
                check_model_is_kept(directory, config.init)
                self.parent = read_model(find_model_file(Path(config.init)), self.module)
            parent = self.parent.metadata if self.parent else None
            frozen = FrozenModels.resolve(config, schema, parent)
            self.source["frozen"] = frozen.model_dump(exclude_none=True)
            if parent and set() < set(schema.category_ids) < set(parent.data.category_ids):
                self.source["category_ids"] = parent.data.category_ids
            self._use_parent_categories()
            config = resolve_config(requested, self.data, name, parent, frozen)
        self.config, schema = config, self.data.schema
        self.metadata = ModelMetadata(
            architecture=make_architecture(config, schema, frozen),
            data=schema,
            recipe=config.recipe,
            vae=frozen.vae,
            text_encoder=frozen.text_encoder,
            is_two_stage=config.post_training > 0,
            supports_guidance=supports_guidance(config, schema),
        )
        if self.parent and config.init:
            check_transfer(self.metadata, self.parent.metadata, config.init)

    def create_model(self) -> FlowModel:
        model = FlowModel(self.metadata, self.module)
        if self.parent is not None:
            transfer_model(model, self.parent)
        return model

    def _use_parent_categories(self) -> None:
        """Segmentation maps with fewer categories keep the parent's, which has a channel for each."""
        if category_ids := self.source.get("category_ids"):
            schema = self.data.schema.model_copy(update={"category_ids": tuple(category_ids)})
            self.data = replace(self.data, schema=schema)


def make_paths_absolute(requested: Config, source_name: str | None) -> Config:
    """With absolute condition directories, a run finds and protects them from any working directory."""
    paths = resolve_condition_paths(get_source_path(source_name), requested.condition_images)
    return requested.model_copy(update={"condition_images": paths}) if paths else requested


def read_saved_config(directory: RunDirectory) -> Config | None:
    """The config of the run in `directory`, or None if a new run can start there."""
    if not directory.is_resumable():
        return None
    config = load_config(**directory.read_settings())
    if (settings := directory.read_source().get("settings")) and (
        changes := _describe_changes(config.model_dump(), load_config(**settings))
    ):
        raise IsofmError(
            f"config.toml in {directory.path} was edited: {changes}.\nRestore those settings to resume the "
            f"run, or pass the file as {format_parameter('config')} with a new {format_parameter('out')}."
        )
    return config


def _merge_with_saved(requested: Config, saved: Config) -> Config:
    """The saved settings. Any that were given again must agree, except that the budget may change."""
    explicit = {
        name: value
        for name, value in requested.get_explicit().items()
        if value != "auto" or name in AUTO_IS_A_VALUE
    }
    if changes := _describe_changes(explicit, saved):
        raise IsofmError(
            f"There is already a run here, with other settings: {changes}.\nRepeat its settings "
            f"to resume it, choose a new {format_parameter('out')}, "
            f"or pass {format_parameter('overwrite', True)} to replace it."
        )
    explicit.pop("resolution", None)  # keep the saved spelling
    return load_config(**merge_configs(saved.get_explicit(), explicit))


def _describe_changes(settings: dict[str, Any], saved: Config) -> str:
    """Those of `settings` that differ from `saved`, and that a run cannot change."""
    return ", ".join(
        f"{format_parameter(name, value)} (it was {'not set' if previous is None else previous})"
        for name, value in settings.items()
        if _normalize_setting(name, value) != _normalize_setting(name, previous := getattr(saved, name))
        and name not in RUNTIME_SETTINGS
        and name not in BUDGETS
    )


def _normalize_setting(name: str, value: Any) -> Any:
    """One value for the equivalent spellings of a setting."""
    if value and name == "resolution":
        return parse_resolution(value)
    if value and name in ("init", "vae", "text_encoder"):
        return Path(value)
    if name == "condition_images":  # they may move, as the data may; the fingerprint covers their contents
        return sorted(Path(path).name for path in value)
    return value
