"""A description of a saved model and its run, read without building the network."""

from pathlib import Path
from typing import Any

from isofm.model.file import read_contents
from isofm.model.run_directory import RunDirectory, find_model_file


def read_info(source: Path) -> dict[str, Any]:
    """JSON values that describe the run directory or model file `source`. What does not apply is omitted."""
    source = source.expanduser()
    tensors, metadata = read_contents(find_model_file(source))
    schema = metadata.data
    info = {
        "kind": schema.kind,
        "shape": list(schema.shape),
        "dtype": schema.dtype,
        "columns": list(schema.columns),
        "classes": dict(zip(schema.classes, schema.class_counts, strict=True)),
        "clusters": metadata.architecture.clusters,
        "observations": schema.recording and schema.recording.states | schema.recording.cameras,
        "condition_size": schema.condition_size,
        "condition_images": {image.name: list(image.shape) for image in schema.condition_images},
        "captions": schema.has_captions,
        "text_encoder": metadata.text_encoder and metadata.text_encoder.source.name,
        "vae": metadata.vae and metadata.vae.source.name,
        "network": metadata.architecture.name,
        "parameters": sum(tensor.numel() for name, tensor in tensors.items() if name.startswith("net.")),
        "recipe": metadata.recipe,
        "default_steps": metadata.default_steps,
    }
    info = {name: value for name, value in info.items() if value}
    info |= {"post_trained": bool(metadata.student_times), "supports_guidance": metadata.supports_guidance}
    directory = RunDirectory(source)
    return info | _read_run_info(directory) if directory.read_settings() else info


def _read_run_info(directory: RunDirectory) -> dict[str, Any]:
    settings = directory.read_settings()
    source = directory.read_source()
    if "teacher" in source:
        info = {"teacher": source["teacher"] or "a module"} | (
            {"data": source["data"]} if source["data"] else {}
        )
    else:
        info = {"data": source["data"] or "arrays in memory"}
    info |= {name: settings[name] for name in ("init", "minutes", "updates", "epochs") if name in settings}
    if directory.has_checkpoint() and (checkpoint := directory.read_checkpoint()):
        progress = checkpoint.header
        info |= {
            "finished": progress["finished"],
            "trained_updates": progress["update"],
            "trained_seconds": round(progress["seconds"], 1),
        }
    records = directory.read_metrics() if directory.get_metrics_size() else []
    for name in ("loss", "score"):
        info |= {f"last_{name}": record[name] for record in records if name in record}
    return info
