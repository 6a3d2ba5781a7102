"""`isofm report`."""

from pathlib import Path

from isofm.cli.output import print_result
from isofm.cli.parameters import Device, Features, Guidance, Samples, StepCounts


def write_report(
    *runs: Path,
    out: Path,
    data: str | None = None,
    condition_images: tuple[str, ...] = (),
    steps: StepCounts = (1, 2, 4),
    guidance: Guidance = 1.0,
    features: Features = None,
    n: Samples = None,
    device: Device = None,
    overwrite: bool = False,
) -> None:
    """Compare runs on one self-contained web page.

    Args:
        runs: Run directories. Those that have the same data and differ only in their seed share a row.
        out: The .html file.
        data: The data to score against. By default, the runs' own.
        condition_images: Those of --data, as in train. For the runs' own data, by default theirs.
        overwrite: Replace the file even if isofm did not write it.
    """
    from isofm.studies.report import report

    print_result(
        report(
            runs,
            out,
            data=data,
            condition_images=condition_images,
            steps=steps,
            guidance=guidance,
            features=features,
            n=n,
            device=device,
            overwrite=overwrite,
        )
    )
