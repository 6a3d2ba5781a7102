"""Reading a table or a recording in the layout of the model that a run fine-tunes."""

import copy
from pathlib import Path
from typing import Any

from torch import nn

from isofm.data import Dataset, read
from isofm.data.structure import assign_modes
from isofm.model.file import read_model
from isofm.model.run_directory import RunDirectory, find_model_file
from isofm.training.config import READER_SETTINGS, Config
from isofm.utils.errors import IsofmError, format_parameter


def read_like_parent(
    source: Any, config: Config, directory: RunDirectory | None, module: nn.Module | None
) -> Dataset:
    """`source` with the modes, categories or observations of `config.init`, whose weights depend on them."""
    assert config.init is not None
    # A resumed run has the same schema as its parent, which may be gone.
    has_model = directory is not None and directory.model_path.exists()
    path = directory.model_path if directory and has_model else find_model_file(Path(config.init))
    like = read_model(path, None if module is None else copy.deepcopy(module)).metadata.data
    data = read(source, like=like, **config.model_dump(include=READER_SETTINGS))
    if like.table and data.schema.table:
        targets = {relation.target for relation in like.table.relations}
        for index, column in enumerate(data.schema.table.columns):
            values = data.examples[:, index]
            new = list(column.categories[len(like.table.columns[index].categories) :])
            if not new and index not in targets:
                new = values[assign_modes(like.table.modes[index], values) < 0][:1].tolist()
            if new:
                raise IsofmError(
                    f"Column {column.name!r} has the new value {new[0]!r}, which the model of "
                    f"{format_parameter('init')} cannot generate. Remove those rows, or train a new model."
                )
    return data
