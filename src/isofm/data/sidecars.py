"""Files that annotate an image directory: Hugging Face's metadata files, and a .txt beside each image."""

import csv
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from isofm.data.annotations import read_annotations
from isofm.data.listing import is_image_file, is_parquet_file, normalize_unicode
from isofm.data.selection import Selection
from isofm.utils.errors import IsofmError, format_names, format_parameter, import_optional, log

METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
FILE_COLUMN = "file_name"
FILE_HEADER = re.compile(r"(?i)file[ _]?name")


def is_metadata_file(file: Path) -> bool:
    return file.name.lower() in METADATA_NAMES


def has_parquet_examples(files: Sequence[Path]) -> bool:
    """Whether a directory's examples are in its Parquet files, and not in its image files."""
    shards, image_count = list(filter(is_parquet_file, files)), sum(map(is_image_file, files))
    if image_count and all(map(is_metadata_file, shards)):
        return False
    return bool(shards) and image_count <= len(shards)  # a dataset's README may include a figure


def read_metadata(
    metadata_files: Sequence[Path], images: Sequence[Path], selection: Selection
) -> dict[str, list[Any]]:
    """The annotations by .npz key, each with a value for every one of `images`: None if it is not listed."""
    rows: dict[str, dict[str, Any]] = {}
    for file in metadata_files:
        for row in _read_rows(file):
            name = str(row.pop(FILE_COLUMN)).strip().replace("\\", "/")
            if rows.setdefault(_normalize_path(file.parent / name), row) != row:
                log.warning(f"{str(file)!r} lists {name!r} more than once. Using its first row.")
    if not rows:
        if selection.label_column is not None:
            log.warning(
                f"{format_parameter('label_column')} names a column, but the images have no metadata file "
                f"({', '.join(METADATA_NAMES)})."
            )
        return {}
    image_rows = [rows.get(_normalize_path(image), {}) for image in images]
    if any(rows.values()) and not any(image_rows):
        raise IsofmError(
            f"No `{FILE_COLUMN}` in {str(metadata_files[0])!r} is one of the images, for example "
            f"{next(iter(rows))!r}. Each must be a path relative to that file, with its suffix."
        )
    names = selection.select_columns(list({name: None for row in image_rows for name in row}))
    return read_annotations(names, lambda name: [row.get(name) for row in image_rows], selection)[0]


def read_caption_files(images: Sequence[Path], other_files: Sequence[Path]) -> tuple[list[str], set[Path]]:
    """The caption of each image, from NAME.txt or NAME.png.txt, and the files that contain them."""
    text_files = {
        _normalize_path(file.with_suffix("")): file for file in other_files if file.suffix.lower() == ".txt"
    }
    files = [
        text_files.get(_normalize_path(image)) or text_files.get(_normalize_path(image.with_suffix("")))
        for image in (images if text_files else ())
    ]
    captions = [_read_text(file) if file else "" for file in files]
    if not any(word.strip(".,").isalpha() for caption in captions for word in caption.split()):
        return [], set()  # such as YOLO's bounding boxes
    return captions, {file for file in files if file}


def _normalize_path(path: Path) -> str:
    return normalize_unicode(os.path.normpath(path))


def _read_text(file: Path) -> str:
    contents = file.read_bytes()
    try:
        text = contents.decode("utf-16" if contents[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise IsofmError(f"{str(file)!r} is not UTF-8 text. Save it again as UTF-8.") from error
    return normalize_unicode(re.sub(r"\r\n?", "\n", text))


def _read_rows(file: Path) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]]
    if file.suffix.lower() == ".parquet":
        rows = import_optional("pyarrow.parquet", "tables").read_table(file).to_pylist()
    else:
        rows = list(_iter_csv_rows(file) if file.suffix.lower() == ".csv" else _iter_json_rows(file))
    for number, row in enumerate(rows, 1):
        if not row.get(FILE_COLUMN):
            raise IsofmError(
                f"Data row {number:,} of {str(file)!r} has no `{FILE_COLUMN}`, the path of its image. "
                f"Its columns are {format_names(list(row))}."
            )
    return rows


def _iter_json_rows(file: Path) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(_read_text(file).split("\n"), 1):
        if line.strip():
            try:
                yield {**json.loads(line)}
            except (ValueError, TypeError) as error:
                raise IsofmError(f"Line {number:,} of {str(file)!r} is not a JSON object: {error}") from error


def _iter_csv_rows(file: Path) -> Iterator[dict[str, Any]]:
    lines = _read_text(file).split("\n")
    # Captions are full of commas, so only the header shows the delimiter. A title may precede it.
    start = next((index for index, line in enumerate(lines) if FILE_HEADER.search(line)), 0)
    delimiter = max(",;\t|", key=lines[start].count)
    reader = csv.reader(
        (f"{line}\n" for line in lines[start:]), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    try:
        header = [
            FILE_COLUMN if FILE_HEADER.fullmatch(name.strip()) else name.strip() for name in next(reader)
        ]
        for cells in reader:
            if not "".join(cells).strip():
                continue
            if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
                raise csv.Error(f"{len(cells)} cell(s), but the header has {len(header)}")
            yield {name: cell.strip() for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise IsofmError(
            f"Line {start + reader.line_num:,} of {str(file)!r} is not valid CSV ({error}). "
            "Quote any text that contains the delimiter."
        ) from error
