"""The model card of a directory that is ready to upload to the Hugging Face Hub."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from isofm.model.metadata import ModelMetadata


def write_model_card(
    directory: Path, metadata: ModelMetadata, usage: str, library: str, scores: Sequence[Mapping[str, Any]]
) -> None:
    """Write README.md. `usage` is Python code, and each score is a `Score.as_dict()`."""
    from huggingface_hub import ModelCard, ModelCardData

    denoiser, schema, steps = metadata.architecture.denoiser, metadata.data, metadata.default_steps
    teacher = denoiser.pipeline.name if denoiser and not denoiser.pipeline.is_local else None
    task = "text-to-image" if schema.has_captions else "unconditional-image-generation"
    header = ModelCardData(
        library_name=library,
        tags=["isofm", "flow-matching"],
        base_model=teacher,
        pipeline_tag=task if schema.is_image else None,
    )
    origin = f"distilled from {teacher}, whose license applies," if teacher else "trained"
    paragraphs = [
        f"---\n{header.to_yaml()}\n---",
        f"# A {steps}-step generator",
        f"This model was {origin} with isofm. It generates {schema.kind} examples of shape {schema.shape}.",
        f"With `name` the Hub ID or directory of this model:\n\n```python\nimport {library}\n\n{usage}\n```",
        "## Scores",
        _format_scores(scores) if scores else "None were measured.",
    ]
    ModelCard("\n\n".join(paragraphs) + "\n").save(directory / "README.md")


def _format_scores(scores: Sequence[Mapping[str, Any]]) -> str:
    """A Markdown table with one row for each score: its protocol, then its values."""
    rows = [{**score, "values": None, **score["values"]} for score in scores]
    columns = list(dict.fromkeys(name for row in rows for name, value in row.items() if value is not None))

    def format_cell(value: object) -> str:
        return f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)

    lines = [
        columns,
        ["---"] * len(columns),
        *([format_cell(row.get(name)) for name in columns] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
