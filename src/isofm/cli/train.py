"""`isofm train`."""

import time
from pathlib import Path

from isofm.cli.output import print_result
from isofm.cli.parameters import ConfigFile, Data, Settings, validate_settings

START_TIME = time.monotonic()  # --minutes covers the whole command, including the import of torch


def train_model(
    data: Data,
    /,
    *,
    out: Path,
    config: ConfigFile = None,
    dry_run: bool = False,
    overwrite: bool = False,
    settings: Settings = None,
) -> None:
    """Train a model. Repeating the command resumes it.

    Args:
        out: The run directory.
        dry_run: Print the settings that would be used, as TOML, and write nothing.
        overwrite: Start anew, replacing the run in --out or any files there that have a run's file names.
    """
    explicit = validate_settings(settings)
    from isofm.training import api

    if dry_run:
        print_result(api.plan(data, out, config=config, overwrite=overwrite, **explicit).to_toml().rstrip())
    else:
        api.train(data, out, config=config, overwrite=overwrite, start_time=START_TIME, **explicit)
        print_result(out)
