"""The plan of one `distill` call: a run that starts from someone else's model."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from isofm.data import Schema, read
from isofm.data.reading import get_source_name
from isofm.model.flow_model import FlowModel
from isofm.model.run_directory import RunDirectory
from isofm.training.config import (
    PRETRAINING_SETTINGS,
    READER_SETTINGS,
    Config,
    load_config,
    merge_configs,
    reject_settings,
)
from isofm.training.defaults import DEFAULT_MINUTES, choose_batch_size, resolve_post_training_loss
from isofm.training.new_run import check_model_is_kept, check_new_run
from isofm.training.plan import Plan, make_paths_absolute
from isofm.training.teachers import create_conditions, load_teacher, read_teacher_data, wrap_module
from isofm.utils.devices import select_device, supports_bfloat16
from isofm.utils.errors import IsofmError, format_parameter
from isofm.utils.tensorfile import compute_checksum
from isofm.utils.torch_private import unwrap_compiled

LEARNING_RATES = {"muon": 3e-3, "adamw": 2e-4}
LARGE_TEACHER_PARAMETERS, LARGE_TEACHER_BATCH_SIZE, LARGE_TEACHER_LR_RATIO = 200_000_000, 4, 0.1
POST_TRAINING_AFTER_FINE_TUNING = 0.7


class DistillationPlan(Plan):
    teacher: FlowModel

    def __init__(
        self,
        model: str | Path | nn.Module,
        data: Any,
        prompts: str | Path | Sequence[str] | None,
        convention: Any,
        shape: Sequence[int] | None,
        directory: RunDirectory | None,
        requested: Config,
    ) -> None:
        # A distilled run's own config.toml holds the resolved values of these three.
        reject_settings(requested, PRETRAINING_SETTINGS - {"net", "coupling", "compile"}, "train")
        self.has_examples = data is not None
        if self.has_examples and prompts is not None:
            raise IsofmError(f"Give {format_parameter('data')} or {format_parameter('prompts')}, not both.")
        name = get_source_name(data)
        requested = make_paths_absolute(requested, name)
        config = self._merge_with_saved_run(requested, directory)
        if config.eval_count and not self.has_examples:
            raise IsofmError(
                f"{format_parameter('eval_count')} needs {format_parameter('data')} to score against."
            )
        reader_options = config.model_dump(include=READER_SETTINGS, exclude_defaults=True)
        if isinstance(model, nn.Module):
            self._wrap_module(unwrap_compiled(model), convention, shape, data, config)
        elif not isinstance(model, str | Path):
            raise IsofmError(
                f"Cannot distill a {type(model).__name__}. Give a module, a Hub ID, or a directory "
                "that `save_pretrained` wrote."
            )
        elif convention is not None or shape is not None:
            raise IsofmError("`convention` and `shape` describe a module. A pipeline or a run has its own.")
        else:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(config.seed)  # it initializes the adapter
                self.teacher = load_teacher(model, config.lora)
            schema = self.teacher.metadata.data
            self.data = (
                read_teacher_data(data, schema, **reader_options)
                if self.has_examples
                else create_conditions(schema, prompts)
            )
        self.source = {"data": name, "fingerprint": self._compute_fingerprint()}
        self.source["teacher"] = None if self.module is not None else str(model)
        if directory and self.saved_config:
            self._check_source(directory, "The teacher or the data")
            resolve_post_training_loss(config.post_training_loss, self.teacher.processor)
        else:
            check_new_run(directory, name, has_previews=self.data.schema.is_spatial)
            if isinstance(model, str | Path):
                check_model_is_kept(directory, str(model))
            config = self._resolve_config(requested)
        assert config.guidance is not None
        self.teacher.check_guidance(config.guidance)
        self.teacher.update_metadata(
            data=self.teacher.metadata.data.model_copy(
                update={"class_counts": self.data.schema.class_counts}
            ),
            recipe=config.recipe,
            is_two_stage=True,
            teacher_guidance=config.guidance,
        )
        self.config = config

    def create_model(self) -> FlowModel:
        if self.config.gradient_checkpointing:
            denoiser: Any = self.teacher.net.get_submodule("inner.module")
            denoiser.enable_gradient_checkpointing()
        return self.teacher

    def _wrap_module(
        self, module: nn.Module, convention: Any, shape: Sequence[int] | None, data: Any, config: Config
    ) -> None:
        if data is not None:
            self.data = read(data, **config.model_dump(include=READER_SETTINGS))
        elif shape is not None:
            self.data = create_conditions(Schema(kind="array", shape=tuple(shape), dtype="float32"), None)
        else:
            raise IsofmError("To distill a module, give `data`, or the `shape` of one example.")
        if config.lora:
            raise IsofmError("`lora` needs a diffusers pipeline. In a module, freeze what should not train.")
        self.module = module
        self.teacher = wrap_module(module, convention, self.data.schema)
        self.teacher.net = self.teacher.net.clone()  # the caller's module is left as it is

    def _compute_fingerprint(self) -> str:
        architecture = self.teacher.metadata.architecture
        if architecture.denoiser:
            weights = architecture.denoiser.pipeline.revision
        else:
            weights = str(compute_checksum(self.teacher.net.state_dict(), {}))
        prompts = None if self.data.captions is None else self.data.captions.tolist()
        data = self.data.compute_fingerprint() if self.has_examples else ascii(prompts)
        return hashlib.sha256(f"{weights} {architecture.convention} {data}".encode()).hexdigest()[:32]

    def _resolve_config(self, requested: Config) -> Config:
        teacher, device = self.teacher, select_device(requested.device)
        architecture, processor = teacher.metadata.architecture, teacher.processor
        is_large = sum(weight.numel() for weight in teacher.net.parameters()) > LARGE_TEACHER_PARAMETERS
        if requested.gradient_checkpointing and not architecture.denoiser:
            raise IsofmError(f"{format_parameter('gradient_checkpointing')} needs a diffusers pipeline.")
        loss: str = requested.post_training_loss
        if loss == "auto" and processor.space == "grid" and not _has_class_statistics(teacher):
            loss = "dmd"
        loss = resolve_post_training_loss(loss, processor)
        needs_data = loss == "moments" or (loss.startswith("frechet") and not _has_class_statistics(teacher))
        if needs_data and not self.has_examples:
            raise IsofmError(f"For this teacher, {format_parameter('post_training_loss', loss)} needs data.")
        # The other losses follow the teacher, so they match the data only if the teacher first learns it.
        fine_tunes = self.has_examples and not loss.startswith("frechet")
        if not self.has_examples and requested.get_explicit().get("post_training", 1) < 1:
            raise IsofmError(f"{format_parameter('post_training')} below 1 needs {format_parameter('data')}.")
        ratio = LARGE_TEACHER_LR_RATIO if is_large and not requested.lora else 1
        uses_bfloat16 = supports_bfloat16(device) and teacher.net.prefers_bfloat16
        defaults = {
            "minutes": DEFAULT_MINUTES,
            "post_training": POST_TRAINING_AFTER_FINE_TUNING if fine_tunes else 1,
            "batch_size": LARGE_TEACHER_BATCH_SIZE if is_large else choose_batch_size(processor, device),
            "learning_rate": ratio * LEARNING_RATES[requested.optimizer],
            "guidance": teacher.metadata.teacher_guidance,
            "gradient_checkpointing": is_large and architecture.denoiser is not None,
            "checkpoint_seconds": 600 if is_large else 60,
        }
        resolved = {
            "net": architecture.name,
            "post_training_loss": loss,
            "coupling": "independent",
            "compile": False,
        }
        if not teacher.metadata.supports_guidance:
            resolved["label_dropout"] = 0
        if requested.precision == "auto":
            resolved["precision"] = "bfloat16" if uses_bfloat16 else "float32"
        return load_config(**merge_configs(defaults, requested.get_explicit(), resolved))


def _has_class_statistics(teacher: FlowModel) -> bool:
    """Whether feature statistics for each class describe the teacher's samples."""
    return teacher.processor.is_pixel_space and not teacher.metadata.data.has_continuous_condition
