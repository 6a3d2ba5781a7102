"""Checks that a new run neither trains on generated samples nor damages what another needs."""

from pathlib import Path

from isofm.data.listing import iter_visible_files
from isofm.data.outputs import check_outside_training_data
from isofm.data.provenance import get_source_path, list_own_files_below
from isofm.model.run_directory import PREVIEW_GLOB, RunDirectory
from isofm.utils.errors import IsofmError, format_names, format_parameter
from isofm.utils.files import expand_path

SAMPLE_SUFFIXES = {".png", ".tif", ".tiff", ".parquet"}  # the outputs that are read from a directory


def check_new_run(directory: RunDirectory | None, source_name: str | None, has_previews: bool) -> None:
    """Raise if a new run would read generated samples with its data, or add previews to any run's data."""
    data = get_source_path(source_name)
    if directory and has_previews:
        if data and directory.path.resolve().is_relative_to(data):
            raise IsofmError(
                f"{format_parameter('out', str(directory.path))} is inside the data directory, where its "
                "previews would be read as training images. Choose a path beside it."
            )
        check_outside_training_data(directory.path)
    if data and data.is_dir():
        _check_no_samples(data)


def check_model_is_kept(directory: RunDirectory | None, source: str) -> None:
    """Raise if the run would delete `source`, the model that it starts from."""
    if directory and expand_path(source).resolve() in (
        directory.path.resolve(),
        directory.model_path.resolve(),
    ):
        raise IsofmError(
            f"{source!r} is the run that this one would replace. Choose a new {format_parameter('out')}."
        )


def _check_no_samples(data: Path) -> None:
    """A directory of samples alone is accepted, since the user can only have meant those."""
    outputs = set(list_own_files_below(data))
    samples = {file for file in outputs if file.suffix.lower() in SAMPLE_SUFFIXES}
    runs = (path.parent for path in data.glob("**/run.json"))
    samples |= {file for run in runs if RunDirectory(run).has_own_source() for file in run.glob(PREVIEW_GLOB)}
    if not samples:
        return
    files = set(iter_visible_files(data))
    if (visible_samples := files & samples) and files - outputs:
        names = sorted(str(file.relative_to(data)) for file in visible_samples)
        raise IsofmError(
            f"{str(data)!r} holds samples that isofm generated: {format_names(names, 3)}. Move them out of "
            "it. To train on them too, write them elsewhere and copy them in."
        )
