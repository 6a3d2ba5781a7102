"""`isofm export`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from isofm.cli.output import print_result
from isofm.cli.parameters import Features, Guidance, Run, Samples, Solver, Steps
from isofm.utils.errors import IsofmError


def export_model(
    run: Run,
    /,
    *,
    out: Path,
    output_format: Annotated[Literal["onnx", "diffusers", "hub"], Parameter(name="--format")] = "onnx",
    steps: Steps = None,
    guidance: Guidance = 1.0,
    solver: Solver = None,
    data: str | None = None,
    features: Features = None,
    n: Samples = None,
    overwrite: bool = False,
) -> None:
    """Write a model for use elsewhere.

    Args:
        out: The .onnx file, or a directory for the other formats.
        output_format: onnx: the whole sampler, from noise to the data's units. diffusers: a distilled
            pipeline, which needs no isofm. hub: the model and its card, ready to upload.
        data: Score the model against these examples, for the card.
        overwrite: Replace the output even if isofm did not write it.
    """
    if output_format == "onnx" and (data, features, n) != (None, None, None):
        raise IsofmError("--data, --features and -n score a model card. Use --format hub or diffusers.")
    if output_format != "onnx" and (steps, guidance, solver) != (None, 1, None):
        raise IsofmError("--steps, --guidance and --solver apply to --format onnx only.")
    from isofm.metrics.evaluation import evaluate
    from isofm.model.generator import load

    generator = load(run, device="cpu")
    if output_format == "onnx":
        generator.export(out, steps=steps, guidance=guidance, solver=solver, overwrite=overwrite)
    else:
        scores = evaluate(run, data, features=features, n=n) if data else ()
        generator.save_pretrained(
            out, diffusers=output_format == "diffusers", scores=scores, overwrite=overwrite
        )
    print_result(out)
