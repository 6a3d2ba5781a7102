"""`isofm demo`."""

from pathlib import Path

from isofm.cli.output import print_result


def run_demo(*, out: Path = Path("isofm-demo"), overwrite: bool = False) -> None:
    """Train small models with each recipe, offline, and write a report.

    Args:
        out: The directory for the runs and the report.
        overwrite: Replace results that isofm did not write, and runs that cannot be resumed.
    """
    from isofm.studies.demo import demo

    print_result(demo(out, overwrite=overwrite))
