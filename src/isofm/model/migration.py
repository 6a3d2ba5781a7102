"""Reading the model files and checkpoints of format 1."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isofm.conditions.classifier import LabelClassifier
from isofm.processors.scaling import NO_KNEE
from isofm.utils.tensorfile import CorruptFileError, TensorFile, read_tensors

RENAMED_LAYERS = {
    "context": "embedding",
    "mix": "projection",
    "blend": "skip_gate",
    "gains": "gate",
    "first": "conv1",
    "second": "conv2",
    "before": "down_blocks",
    "after": "up_blocks",
    "down": "downsample",
    "up": "upsample",
}


def migrate_model(file: TensorFile) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A model file's tensors and header in the current format. Format 1 held fitted statistics as JSON."""
    if file.version > 1:
        return file.tensors, file.header
    header = copy.deepcopy(file.header)
    schema = header["data"]
    tensors = {f"net.{_rename_layers(name)}": tensor for name, tensor in file.tensors.items()}
    tensors |= _convert_clusters(header.pop("clusters", None))
    scalings = {"processor": schema.pop("scaling"), "conditions.vector": schema.pop("condition_scaling")}
    for owner, scaling in scalings.items():
        for name, values in (scaling or {}).items():
            tensors[f"{owner}.scaler.{name}"] = torch.tensor(values, dtype=torch.float64)
        if scaling:  # format 1 scaled linearly
            for name, knee in {"low_knee": -NO_KNEE, "high_knee": NO_KNEE}.items():
                tensors[f"{owner}.scaler.{name}"] = torch.full_like(tensors[f"{owner}.scaler.mean"], knee)
    schema["condition_size"] = size = len(tensors.get("conditions.vector.scaler.mean", ()))
    if size:
        tensors["conditions.vector.limit"] = torch.full((size,), NO_KNEE)
    if size and len(schema["classes"]) > 1:  # unfitted, it gives the data's proportions
        tensors |= LabelClassifier(size + 1, len(schema["classes"])).state_dict(prefix="label_classifier.")
    schema["integer_columns"] = schema.pop("whole")
    header["supports_guidance"] = header.pop("guidable")
    return tensors, header


def migrate_checkpoint(
    file: TensorFile, source: dict[str, Any], names: Iterable[str]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A checkpoint's tensors and header in the current format.

    Args:
        file: The checkpoint as read.
        source: The contents of the run's run.json, where format 1 held the clusters.
        names: The names of the flow optimizer's state, in order. Format 1 saved the optimizer by
            index: the step, AdamW's two moments, and Muon's momentum stacked by shape, in this same order.
    """
    if file.version > 1:
        return file.tensors, file.header
    tensors = _convert_clusters(source.get("clusters"))
    by_index = {}
    for name, tensor in file.tensors.items():
        group, _, key = name.partition(".")
        if group == "trained":
            tensors[f"flow.net.{_rename_layers(key.removeprefix('net.'))}"] = tensor
        elif group == "average":
            tensors[f"flow.ema.{_rename_layers(key)}"] = tensor
        else:
            by_index[int(key)] = tensor
    optimizer_names = [f"flow.optimizer.{name}" for name in names]
    adamw_count = sum(not name.endswith(".momentum") for name in optimizer_names)
    ordered = [by_index[index] for index in sorted(by_index)]
    momenta = [matrix for stacked in ordered[adamw_count:] for matrix in stacked]
    tensors |= zip(optimizer_names, ordered[:adamw_count] + momenta, strict=False)
    renamed = {"progress": "fraction", "chosen": "sampling_metadata"}
    return tensors, {renamed.get(key, key): value for key, value in file.header.items()}


def read_format_1_statistics(model_path: Path) -> dict[str, Tensor]:
    """The fitted tensors that a checkpoint of format 1 lacks. Refitting them would change model space."""
    try:
        tensors, _ = migrate_model(read_tensors(model_path))
    except (CorruptFileError, FileNotFoundError):
        return {}
    groups = "processor.", "conditions.vector.", "label_classifier."
    return {name: tensor for name, tensor in tensors.items() if name.startswith(groups)}


def migrate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """A run's saved settings in the current format. Format 1 had a closing search, and no post-training."""
    defaults = {"post_training": 0, "layout": "format-1"}  # format 2 always saves both
    return defaults | {name: value for name, value in settings.items() if name != "search"}


def _rename_layers(name: str) -> str:
    if name.startswith("module."):  # a user's own
        return name
    return ".".join(RENAMED_LAYERS.get(part, part) for part in name.split("."))


def _convert_clusters(clusters: dict[str, Any] | None) -> dict[str, Tensor]:
    if clusters is None:
        return {}
    return {
        "conditions.label.centers": torch.tensor(clusters["centres"], dtype=torch.uint8),
        "conditions.label.counts": torch.tensor(clusters["counts"]),
    }
