"""`isofm distill`."""

from pathlib import Path

from isofm.cli.output import print_result
from isofm.cli.parameters import ConfigFile, DistillationSettings, validate_settings
from isofm.cli.train import START_TIME


def distill_model(
    model: str,
    /,
    *,
    out: Path,
    data: str | None = None,
    prompts: Path | None = None,
    config: ConfigFile = None,
    overwrite: bool = False,
    settings: DistillationSettings = None,
) -> None:
    """Turn a trained diffusion or flow model into a one-step model. Repeating the command resumes it.

    Args:
        model: A diffusers pipeline or an isofm run, as a directory or a Hub ID.
        out: The run directory.
        data: Real examples to match, in any form that train reads. Without them, the teacher is matched.
        prompts: For a text model without --data, a text file with one prompt on each line.
        overwrite: Start anew, and replace the run in --out.
    """
    explicit = validate_settings(settings)
    from isofm.training.api import distill

    distill(
        model,
        data,
        out=out,
        prompts=prompts,
        config=config,
        overwrite=overwrite,
        start_time=START_TIME,
        **explicit,
    )
    print_result(out)
