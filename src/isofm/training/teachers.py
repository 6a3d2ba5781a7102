"""The teacher of a distillation, and the data or conditions that it is distilled on."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from isofm.conditions.pipelines import INDEX_FILE
from isofm.data import Dataset, Schema
from isofm.flow.convention import STANDARD
from isofm.flow.diffusion import get_convention
from isofm.metrics.reference import read_reference
from isofm.model.file import read_model
from isofm.model.flow_model import FlowModel
from isofm.model.metadata import ModelMetadata
from isofm.model.pipelines import read_pipeline
from isofm.model.request import find_class_index
from isofm.model.run_directory import find_model_file
from isofm.nets import Architecture
from isofm.nets.adapter import check_module
from isofm.nets.architecture import CUSTOM
from isofm.processors import create_processor
from isofm.utils.errors import IsofmError, format_parameter
from isofm.utils.files import expand_path
from isofm.utils.pretrained import has_file

CONDITION_ROWS = 4096  # enough to give each class its proportion


def load_teacher(name: str | Path, lora_rank: int) -> FlowModel:
    """A diffusers pipeline or an isofm run, from a directory or the Hub."""
    if has_file(name, INDEX_FILE):
        return read_pipeline(name, lora_rank)
    model = read_model(find_model_file(Path(name)))
    if lora_rank:
        raise IsofmError(
            f"{format_parameter('lora')} needs a diffusers pipeline, and {name} is an isofm run."
        )
    model.student = None
    model.update_metadata(student_times=None, times={}, calibrations={})
    return model


def wrap_module(module: nn.Module, convention: Any, schema: Schema) -> FlowModel:
    """A user's module as a model. Images reach it in [-1, 1], and everything else unscaled."""
    if schema.kind == "table" or schema.has_captions or schema.condition_images:
        raise IsofmError(
            "A module is distilled on images or arrays in its own units, with labels or a `condition`. "
            "Encode tables, captions and condition images as its training did."
        )
    check_module(module, schema)
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in module.parameters()):
        raise IsofmError("The module has 16-bit weights, and training needs float32. Call .float() on it.")
    shape = create_processor(schema).model_shape if schema.is_image else schema.shape
    architecture = Architecture.named(CUSTOM, shape, len(schema.classes), schema.condition_size)
    converted = STANDARD if convention is None else get_convention(convention)
    metadata = ModelMetadata(
        architecture=architecture.model_copy(update={"convention": converted}),
        data=schema if schema.is_image else schema.model_copy(update={"dtype": "float32"}),
        recipe="fast",
        uses_model_units=True,
    )
    return FlowModel(metadata, module)


def read_teacher_data(source: Any, schema: Schema, **reader_options: Any) -> Dataset:
    """Real examples in the teacher's `schema`. Labels are matched by name, and unused conditions dropped."""
    data = read_reference(source, schema, "train", **reader_options)
    labels = None
    if schema.classes:
        if data.labels is None:
            raise IsofmError(f"The teacher takes a class, so {format_parameter('data')} needs labels.")
        labels = np.array(_match_classes(schema, data.schema))[data.labels]
        counts = np.bincount(labels, minlength=len(schema.classes))
        schema = schema.model_copy(update={"class_counts": tuple(counts.tolist())})
    if schema.has_captions and data.captions is None:
        raise IsofmError(f"The teacher takes a prompt, so {format_parameter('data')} needs captions.")
    for name in ("condition_size", "condition_images"):
        if (expected := getattr(schema, name)) != (received := getattr(data.schema, name)):
            raise IsofmError(
                f"The teacher has the {name.replace('_', ' ')} {expected}, and the data {received}."
            )
    return replace(
        data, labels=labels, captions=data.captions if schema.has_captions else None, schema=schema
    )


def _match_classes(teacher: Schema, data: Schema) -> list[int]:
    """The teacher's index for each class: by name or, if the teacher has no names, by the data's index."""
    is_unnamed = teacher.classes == tuple(map(str, range(len(teacher.classes))))
    uses_indices = is_unnamed and data.numbered_classes and not all(map(str.isdecimal, data.classes))
    names = map(str, range(len(data.classes))) if uses_indices else data.classes
    return [find_class_index(teacher, name) for name in names]


def create_conditions(schema: Schema, prompts: str | Path | Sequence[str] | None) -> Dataset:
    """Rows for distilling without data: the teacher's classes or the prompts, with examples of zeros."""
    if schema.condition_size or schema.condition_images:
        raise IsofmError(
            f"The teacher takes a continuous condition. Give {format_parameter('data')} with it."
        )
    if schema.has_captions != (prompts is not None):
        parameter, data = format_parameter("prompts"), format_parameter("data")
        raise IsofmError(
            f"The teacher takes a prompt. Give {parameter}, a text file with one on each line, or {data}."
            if prompts is None
            else f"The teacher takes no prompt. Leave {parameter} out."
        )
    captions = None if prompts is None else np.array(_read_prompts(prompts), dtype=object)
    count = CONDITION_ROWS if captions is None else len(captions)
    labels = None
    if schema.classes:
        count = math.ceil(count / len(schema.classes)) * len(schema.classes)
        edges = np.cumsum(schema.class_counts)
        labels = np.searchsorted(edges / edges[-1], (np.arange(count) + 0.5) / count)
        captions = None if captions is None else np.resize(captions, count)
    examples = np.broadcast_to(np.zeros((), schema.dtype), (count, *schema.shape))
    return Dataset(examples, labels, None, schema, captions)


def _read_prompts(source: str | Path | Sequence[str]) -> list[str]:
    if isinstance(source, str | Path):
        try:
            source = expand_path(source).read_text(encoding="utf-8-sig").split("\n")
        except (OSError, ValueError) as error:
            raise IsofmError(f"Cannot read {format_parameter('prompts')} as UTF-8 text: {error}") from error
    if not (prompts := [line.strip() for line in source if line.strip()]):
        raise IsofmError(f"{format_parameter('prompts')} holds no prompt. Write one on each line.")
    return prompts
