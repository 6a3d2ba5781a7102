"""The split of each file in a directory, by the naming rules of Hugging Face `datasets`.

Those rules would take the classes `train` and `test_tube` for splits, so for images a name counts only
if its siblings agree.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from isofm.utils.errors import IsofmError, format_names, log

SPLIT_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
KEYWORD_SPLITS = {keyword: split for split, keywords in SPLIT_KEYWORDS.items() for keyword in keywords}
KEYWORD_PATTERN = re.compile(rf"(?i:(?:^split=|(?<![^-._ 0-9]))({'|'.join(KEYWORD_SPLITS)})(?![^-._ 0-9]))")
JOINED_KEYWORD_PATTERN = re.compile(
    rf"(?i:({'|'.join(KEYWORD_SPLITS)}))([A-Z].*|set|data)"
)  # trainA, testset
SHARD_PATTERN = re.compile(r"-\d{5}-of-\d{5}.*")
FALLBACKS = {"train": ("train", "validation", "test"), "test": ("test", "validation", "train")}
OTHER_SPLIT = "other"  # such as extra/ beside train/ and test/
MAX_STRAY_IMAGES = 10  # a README's figures

Parts = tuple[str, ...]


def get_split(name: str) -> str | None:
    """The split that a file or directory name contains as a word."""
    match = None if re.match(r"(?i)(?!split=)\w+=", name) else KEYWORD_PATTERN.search(name)
    return match and KEYWORD_SPLITS[match[1].lower()]


def choose_split(requested: str, available: Collection[str | None]) -> str:
    """`requested`, or else the nearest split: held-out data is the test split, or else the validation one."""
    return next(split for split in FALLBACKS[requested] if split in available)


def select_images(directory: Path, images: Sequence[Path], split: str) -> dict[Path, Parts]:
    """The images of `split`, each with those of its parent directories' names that may be classes."""
    parents = {file: file.parts[len(directory.parts) : -1] for file in images}
    levels = _find_split_levels(directory, set(parents.values()))
    splits = {file: _get_directory_split(parts, levels) for file, parts in parents.items()}
    if not levels:
        splits = {file: get_split(file.stem) for file in images}
        named = [name for name in splits.values() if name]
        if "train" not in named or len(set(named)) < 2 or 2 * len(named) <= len(images):
            return parents
    if loose := [file for file, name in splits.items() if name is None]:
        assigned = [file for file, name in splits.items() if name in SPLIT_KEYWORDS]
        if len(loose) > min(MAX_STRAY_IMAGES, len(assigned) // 10):
            raise IsofmError(
                f"{str(directory)!r} is ambiguous: {len(assigned):,} image(s) belong to a split, such as "
                f"{_describe_files(directory, assigned, 1)}, but {len(loose):,} belong to none: "
                f"{_describe_files(directory, loose, 3)}. Move them, or pass one split's directory."
            )
    selected = _select_files(directory, splits, split)
    # What precedes the split is no class if the images share it, as in data/train/.
    depths = {
        file: [i for i in range(len(parents[file])) if parents[file][:i] in levels] for file in selected
    }
    prefixes = {parents[file][: depths[file][0]] for file in selected if depths[file]}
    start = len(next(iter(prefixes))) if len(prefixes) == 1 else 0
    return {
        file: tuple(name for i, name in enumerate(parents[file]) if i >= start and i not in depths[file])
        for file in selected
    }


def select_shards(directory: Path, shards: Sequence[Path], split: str) -> list[Path]:
    """The Parquet files of `split`. They must belong to one dataset."""
    splits = {file: _get_innermost_split(file.parent.relative_to(directory).parts) for file in shards}
    if len(set(splits.values()) - {None}) < 2:  # as in `datasets`, directories take precedence
        splits = {file: get_split(file.name) or name for file, name in splits.items()}
    if "train" not in splits.values():
        splits = {file: name or "train" for file, name in splits.items()}
    selected = _select_files(directory, splits, split)
    names = sorted({_get_configuration(file.relative_to(directory)) for file in selected} - {None}, key=str)
    if len(names) > 1:
        raise IsofmError(
            f"{str(directory)!r} contains several datasets or configurations: "
            f"{format_names([name or '.' for name in names])}. Pass the directory or the file of one."
        )
    return selected


def _get_innermost_split(parts: Parts) -> str | None:
    return next(filter(None, map(get_split, reversed(parts))), None)


def _get_configuration(path: Path) -> str | None:
    """What a shard's path has before its split or its shard number, without partitions; None if neither."""
    names = [name for name in path.parent.parts if "=" not in name or get_split(name)]
    for index, name in enumerate([*names, path.name]):
        if match := (get_split(name) and KEYWORD_PATTERN.search(name)) or SHARD_PATTERN.search(name):
            prefix = re.sub(r"(?i)(part|shard)?[-._ ]?\d*[-._ ]$", "", name[: match.start()])
            return "/".join([*names[:index], prefix]).rstrip("/")
    return None


def _select_files(directory: Path, splits: Mapping[Path, str | None], split: str) -> list[Path]:
    chosen = choose_split(split, set(splits.values()))
    selected = [file for file, name in splits.items() if name == chosen]
    if len(selected) < len(splits):
        log.info(f"Reading the {chosen} split of {str(directory)!r}: {len(selected):,} file(s).")
    if ignored := [file for file, name in splits.items() if name not in SPLIT_KEYWORDS]:
        log.warning(
            f"Ignoring {len(ignored):,} file(s) outside the train, validation and test splits: "
            f"{_describe_files(directory, ignored, 3)}."
        )
    return selected


def _find_split_levels(directory: Path, parents: Collection[Parts]) -> dict[Parts, set[str | None]]:
    """The directories whose subdirectories are splits, each with the splits that it has."""
    children: dict[Parts, set[str]] = defaultdict(set)
    for parts in parents:
        for depth, name in enumerate(parts):
            children[parts[:depth]].add(name)
    levels: dict[Parts, set[str | None]] = {}
    for parent, names in sorted(children.items()):
        splits = set(map(get_split, names))
        if any(len(levels.get(parent[:depth], ())) > 1 for depth in range(len(parent))) and not (
            len(names) == 1 and parent[-1] in names  # an archive unpacked as seg_train/seg_train/
        ):
            continue
        if None not in splits or _has_matching_splits(names):
            levels[parent] = splits - {None}
        elif not parent and (nested := [n for n in names if is_train_keyword(n) and (n,) in children]):
            raise IsofmError(
                f"{str(directory / nested[0])!r} is ambiguous: it may be the training split, or a class "
                f"beside {format_names(sorted(names - {nested[0]}), 3)}. Pass that directory, or rename it."
            )
        else:
            _check_no_joined_splits(directory.joinpath(*parent), names)
    return levels


def _check_no_joined_splits(directory: Path, names: Collection[str]) -> None:
    """`datasets` reads trainA/ beside testA/ as classes, which would train on held-out images."""
    matches = filter(None, map(JOINED_KEYWORD_PATTERN.fullmatch, sorted(names)))
    separated = {match[0]: f"{match[1]}_{match[2]}" for match in matches}
    if _has_matching_splits(separated.values()):
        raise IsofmError(
            f"{str(directory)!r} is ambiguous: {format_names(list(separated), 4)} may be splits or classes. "
            "Pass one of those directories, or rename them."
        )


def is_train_keyword(name: str) -> bool:
    return name.lower() in SPLIT_KEYWORDS["train"]


def _has_matching_splits(names: Collection[str]) -> bool:
    """Whether a training and a held-out name differ only in their keyword, as seg_train and seg_test do."""
    splits: dict[str, set[str]] = defaultdict(set)
    for name in names:
        if split := get_split(name):
            splits[KEYWORD_PATTERN.sub("", name.lower())].add(split)
    return any("train" in group and len(group) > 1 for group in splits.values())


def _get_directory_split(parts: Parts, levels: Mapping[Parts, set[str | None]]) -> str | None:
    """The split at the level that has the most of them: train_data/test/ is held out."""
    depths = [depth for depth in range(len(parts)) if parts[:depth] in levels]
    if not depths:
        return None
    return get_split(parts[max(depths, key=lambda depth: len(levels[parts[:depth]]))]) or OTHER_SPLIT


def _describe_files(directory: Path, files: Sequence[Path], limit: int) -> str:
    names = [file.relative_to(directory).as_posix() for file in files]
    return format_names(names if limit > 1 else names[:1], limit)
