"""`isofm reproduce`."""

from pathlib import Path

from isofm.cli.output import print_result
from isofm.cli.parameters import Data, Device, Features


def reproduce_paper(
    *,
    out: Path,
    data: Data = "cifar10",
    scale: str = "cpu",
    features: Features = None,
    device: Device = None,
    overwrite: bool = False,
) -> None:
    """Run the paper's study, and report our ratios beside the paper's.

    Args:
        out: The directory for the runs and the report.
        scale: paper (its exact configuration), gpu, cpu, or smoke (only shows that the command works).
        overwrite: Replace results that isofm did not write, and runs that cannot be resumed.
    """
    from isofm.studies.reproduce import reproduce

    print_result(
        reproduce(out, data=data, scale=scale, features=features, device=device, overwrite=overwrite)
    )
