"""Parquet files as one table, with their Hive partitions as columns and the Hub's class names."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from isofm.utils.errors import IsofmError, format_names


class Shards:
    """Files with the same columns. Directories such as kind=cat/ below `root` add a column."""

    def __init__(self, files: Sequence[Path], root: Path | None, *, check_classes: bool) -> None:
        self.files = files
        self.schema = pq.read_schema(files[0])
        self.classes = read_class_names(self.schema)
        for file in files[1:]:
            schema = pq.read_schema(file)
            if schema.names != self.schema.names or (
                check_classes and read_class_names(schema) != self.classes
            ):
                raise IsofmError(
                    f"{str(file)!r} and {str(files[0])!r} differ in their columns or class names. "
                    "Pass one file, or the directory of one dataset."
                )
        self._partition_values: list[dict[str, Any]] = [{} for _ in files]
        self.partition_columns: list[str] = []
        if root is not None:
            self._add_partitions(root)

    def count_rows(self) -> int:
        return sum(pq.read_metadata(file).num_rows for file in self.files)

    def iter_batches(self, batch_size: int, columns: Sequence[str] | None = None) -> Iterator[Any]:
        names = self.schema.names if columns is None else columns
        partitions = [self.schema.field(name) for name in self.partition_columns if name in names]
        stored = None if columns is None else [name for name in names if name not in self.partition_columns]
        for path, values in zip(self.files, self._partition_values, strict=True):
            with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                for batch in file.iter_batches(batch_size, columns=stored):
                    for field in partitions:
                        value = pa.scalar(values.get(field.name), field.type)
                        batch = batch.append_column(field, pa.repeat(value, len(batch)))
                    yield batch

    def _add_partitions(self, root: Path) -> None:
        paths = [file.absolute().as_posix() for file in self.files]
        dataset = ds.dataset(paths, partitioning="hive", partition_base_dir=root.absolute().as_posix())
        self._partition_values = [
            ds.get_partition_keys(fragment.partition_expression) for fragment in dataset.get_fragments()
        ]
        for field in dataset.schema:
            if field.name not in self.schema.names and field.name.lower() != "split":
                self.schema = self.schema.append(field)
                self.partition_columns.append(field.name)


def read_class_names(schema: Any) -> dict[str, list[str]]:
    """Column name -> class names, from the Hub's metadata in an Arrow schema."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    return {
        name: feature["names"]
        for name, feature in features.items()
        if isinstance(feature, dict) and "names" in feature
    }


def decode_class_columns(batch: Any, classes: Mapping[str, Sequence[str]]) -> Any:
    """Replace class indices by their names, and the Hub's -1 by null."""
    for name in classes.keys() & set(batch.schema.names):
        indices = pc.if_else(pc.less(batch[name], 0), None, batch[name])
        try:
            batch = batch.set_column(batch.schema.names.index(name), name, pc.take(classes[name], indices))
        except pa.ArrowIndexError as error:
            raise IsofmError(
                f"Column {name!r} has an index beyond its classes {format_names(classes[name])}: {error}"
            ) from error
    return batch
