"""Directories of images, with a subdirectory for each class."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from isofm.data.annotations import check_complete, gather_rows, get_annotation_columns
from isofm.data.condition_images import choose_paired_size, get_condition_directories, pair_files
from isofm.data.dataset import Dataset
from isofm.data.decoding import DecodedImages, decode_images_cached, log_failures
from isofm.data.fields import to_png_images
from isofm.data.images import to_pil_image
from isofm.data.labels import HIVE_NULL, find_missing_labels, sort_class_names
from isofm.data.listing import (
    is_image_file,
    normalize_unicode,
)
from isofm.data.options import ImageOptions
from isofm.data.outputs import write_output_directory
from isofm.data.selection import Selection
from isofm.data.sidecars import FILE_COLUMN, is_metadata_file, read_caption_files, read_metadata
from isofm.data.splits import KEYWORD_PATTERN, get_split, is_train_keyword, select_images
from isofm.utils.errors import IsofmError, format_names, format_parameter, log

MAX_NAME_BYTES = 255  # the limit of common file systems


def read_image_directory(
    directory: Path, files: Sequence[Path], options: ImageOptions, selection: Selection, split: str
) -> dict[str, Any]:
    condition_directories = get_condition_directories(options.condition_images)
    for condition_directory in condition_directories.values():  # it may be inside `directory`
        if (path := condition_directory.resolve()).is_relative_to(directory.resolve()):
            excluded = directory / path.relative_to(directory.resolve())
            files = [file for file in files if not file.is_relative_to(excluded)]
    images = list(filter(is_image_file, files))
    if not images:
        found = f"only {format_names([file.name for file in files], 3)}" if files else "it is empty"
        raise IsofmError(
            f"{str(directory)!r} contains no images: {found}. Pass an image directory, or a data file."
        )
    if options.is_format_1:
        parents = {file: file.parts[len(directory.parts) : -1][:1] for file in images}
    else:
        parents = select_images(directory, images, split)
    images = list(parents)
    columns: dict[str, list[Any]] = {}
    if selection.unconditional:
        condition_directories = {}
    elif not options.is_format_1:
        columns = _read_sidecars(images, files, selection)
    # As in `datasets`, a metadata file replaces the subdirectories as the source of labels.
    has_metadata = bool(columns) and (set(columns) != {"captions"} or any(map(is_metadata_file, files)))
    class_names = None
    if not (selection.unconditional or has_metadata):
        class_names = _get_class_names(directory, parents, strip_partition_key=not options.is_format_1)
        columns |= {"labels": class_names} if class_names else {}

    pairs = {name: pair_files(images, path) for name, path in condition_directories.items()}
    is_missing = {f"image in {name!r}": np.array([file is None for file in pairs[name]]) for name in pairs}
    if "labels" in columns and not class_names:
        is_missing["label"] = find_missing_labels(columns["labels"])
        if selection.may_lack_labels and is_missing["label"].all():
            del columns["labels"], is_missing["label"]
    elif class_names and not options.is_format_1:
        is_missing["label"] = np.array(class_names) == HIVE_NULL
    is_complete = np.ones(len(images), bool)
    for subject, mask in is_missing.items():
        if mask.any():
            is_complete &= check_complete(mask, subject, lambda i: repr(str(images[i])), selection)
    images = list(compress(images, is_complete))

    decoded = decode_images_cached(
        lambda: images, options, directory, images, variant=images[0].parts[len(directory.parts) :]
    )
    log_failures(decoded.failures, lambda i: str(images[i]))
    conditions = {
        name: _decode_paired_files(
            condition_directories[name], [*filter(None, compress(paired_files, is_complete))], images, decoded
        )
        for name, paired_files in pairs.items()
    }
    arrays = gather_rows(
        decoded, conditions, {key: [*compress(rows, is_complete)] for key, rows in columns.items()}
    )
    # Declaring the names makes a directory named NA a class, and not a missing label.
    return arrays | {"classes": class_names and sort_class_names(list(set(arrays["labels"])))}


def _read_sidecars(
    images: Sequence[Path], files: Sequence[Path], selection: Selection
) -> dict[str, list[Any]]:
    """The annotations of `images` in metadata and caption files, by .npz key."""
    ancestors = {
        ancestor for parent in {image.parent for image in images} for ancestor in (parent, *parent.parents)
    }
    other_files = [file for file in files if not is_image_file(file) and file.parent in ancestors]
    used_files = set(filter(is_metadata_file, other_files))
    columns = read_metadata(sorted(used_files), images, selection)
    if "captions" not in columns:
        captions, caption_files = read_caption_files(images, other_files)
        columns |= {"captions": captions} if captions else {}
        used_files |= caption_files
    if ignored := [file.name for file in other_files if file not in used_files]:
        log.info(f"Ignoring {len(ignored):,} file(s) that are not images: {format_names(ignored, 3)}.")
    return columns


def _decode_paired_files(
    directory: Path, files: Sequence[Path], example_files: Sequence[Path], examples: DecodedImages
) -> DecodedImages:
    decoded = decode_images_cached(
        lambda: files,
        ImageOptions(examples.size),
        directory,
        [*files, *example_files],
        variant=("condition", example_files[0].parent.resolve()),
        choose_size=partial(choose_paired_size, examples),
    )
    log_failures(decoded.failures, lambda i: str(files[i]))
    return decoded


def write_image_directory(batches: Iterable[Dataset], count: int, directory: Path, overwrite: bool) -> None:
    """Write `count` PNGs to `directory`. On failure it is left unchanged."""
    digit_count = max(6, len(str(count - 1)))
    written_count = 0
    with write_output_directory(directory, overwrite) as temporary_directory:
        for batch in batches:
            if written_count == 0:
                class_directories = [
                    temporary_directory / name for name in _encode_directory_names(batch.schema.classes)
                ]
            paths = []
            for row, image in enumerate(to_png_images(batch.examples, batch.schema)):
                output_directory = (
                    temporary_directory if batch.labels is None else class_directories[batch.labels[row]]
                )
                output_directory.mkdir(parents=True, exist_ok=True)
                paths.append(output_directory / f"{written_count:0{digit_count}}.png")
                to_pil_image(image).save(paths[-1])
                written_count += 1
            _append_metadata(temporary_directory, paths, batch)


def _append_metadata(directory: Path, paths: Sequence[Path], batch: Dataset) -> None:
    """Add the rows of `batch` to metadata.jsonl, if they have captions or condition vectors."""
    if columns := get_annotation_columns(batch):
        columns = {FILE_COLUMN: [path.relative_to(directory).as_posix() for path in paths], **columns}
        if names := batch.get_label_names():
            columns["label"] = names
        with (directory / "metadata.jsonl").open("a", encoding="utf-8") as file:
            for row in zip(*columns.values(), strict=True):
                print(json.dumps(dict(zip(columns, row, strict=True))), file=file)


def _get_class_names(
    directory: Path, parents: Mapping[Path, tuple[str, ...]], *, strip_partition_key: bool
) -> list[str] | None:
    """The name of each image's directory at the first depth where they differ."""
    unlabeled_files = [file.name for file, names in parents.items() if not names]
    if len(unlabeled_files) == len(parents):
        return None
    if unlabeled_files:
        raise IsofmError(
            f"{str(directory)!r} has class directories, but also images with no class: "
            f"{format_names(unlabeled_files, 3)}. Move them into a class directory, "
            f"or set {format_parameter('unconditional')}."
        )
    levels = list(zip(*parents.values(), strict=False))
    names: Sequence[str] = next((level for level in levels if len(set(level)) > 1), levels[0])
    if (
        strip_partition_key
        and (key := re.match(r"\w+=", names[0]))
        and all(name.startswith(key[0]) for name in names)
    ):
        names = [name.removeprefix(key[0]) for name in names]  # Hive's kind=cat/
    return [normalize_unicode(unquote(os.fsencode(name))) for name in names]


def _encode_directory_names(classes: Sequence[str]) -> list[str]:
    """Percent-encode class names so that each is a valid, non-hidden, unique name on every platform."""
    casefolded_counts = Counter(name.casefold() for name in classes)
    split_name_count = sum(get_split(name) is not None for name in classes)
    names = []
    for name in classes:
        unsafe = r'[<>:"/\\|?*%=\x00-\x1f\x7f-\x9f]|^[. ~-]|[. ]\Z'
        if casefolded_counts[name.casefold()] > 1:  # many file systems ignore case
            unsafe += r"|[^a-z0-9]"
        reserved = re.match(r"(?i)__MACOSX|(con|prn|aux|nul|com\d|lpt\d)(\.|$)", name)
        if reserved or is_train_keyword(name):
            unsafe += r"|^."
        elif split_name_count > 1:  # they could be read as splits
            unsafe += f"|(?={KEYWORD_PATTERN.pattern})."
        encoded = re.sub(unsafe, lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), name)
        if len(encoded.encode()) > MAX_NAME_BYTES:
            raise IsofmError(f"The class {name[:40]!r}... is too long for a directory name. Write an .npz.")
        names.append(encoded)
    return names
