"""The noise, labels and conditions of the samples that a caller asked for."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from isofm.conditions import get_image_key
from isofm.data import Dataset, Schema, read_condition_image
from isofm.data.arrays import to_numpy
from isofm.flow.checks import check_integer
from isofm.flow.sampling import generate_noise
from isofm.processors import DataProcessor
from isofm.utils.errors import IsofmError, format_names, format_parameter, suggest_name

type Labels = str | int | Sequence[str | int] | NDArray[Any] | Tensor
type Prompts = str | Sequence[str] | NDArray[Any]
type ConditionValues = Any
"""A vector's values; a condition image, as an array or a path; or a dict of them by name."""

VECTOR = "vector"
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class SampleInputs(NamedTuple):
    noise: Tensor
    labels: NDArray[np.int64] | None
    vectors: NDArray[Any] | None
    prompts: NDArray[Any] | None
    images: dict[str, NDArray[Any]]
    label_quantiles: NDArray[np.float64] | None
    """Unless the labels were given, the uniform values from which they were drawn."""

    def get_condition_values(self) -> dict[str, Tensor]:
        """The labels, vectors and images by the network's input names, not yet encoded."""
        given = {"label": self.labels, "vector": self.vectors}
        given |= {get_image_key(index): rows for index, rows in enumerate(self.images.values())}
        return {name: torch.from_numpy(rows) for name, rows in given.items() if rows is not None}


class SampleRequest:
    """Rows `start` to `start + n` of a seed, validated. Any range of them can be drawn without the rest."""

    def __init__(
        self,
        processor: DataProcessor,
        n: int,
        label: Labels | None,
        condition: ConditionValues,
        seed: int,
        start: int,
        prompt: Prompts | None = None,
        noise: ArrayLike | None = None,
    ) -> None:
        self.n = check_integer("n", n, minimum=1)
        self.schema, self.model_shape = processor.schema, processor.model_shape
        self.labels = None if label is None else _parse_labels(self.schema, label)
        self.prompts = _parse_prompts(self.schema, prompt)
        self.noise = None if noise is None else _parse_noise(noise, n, self.model_shape)
        named = _name_conditions(self.schema, condition)
        self.vectors = _parse_vectors(self.schema, named[VECTOR]) if self.schema.condition_size else None
        self.images = {
            image.name: read_condition_image(named[image.name], image)
            for image in self.schema.condition_images
        }
        given = [("label", self.labels), ("prompt", self.prompts), ("condition", self.vectors)]
        for name, rows in given + [("condition image", rows) for rows in self.images.values()]:
            if rows is not None and (not len(rows) or n % len(rows)):
                raise IsofmError(
                    f"Got {len(rows)} {name}s for {n} samples. Give one for all, or make "
                    f"{format_parameter('n')} a multiple of their count."
                )
        self.seed = check_integer("seed", seed, minimum=0)
        self.start = check_integer("start", start, minimum=0)

    def get_rows(self, first: int, stop: int) -> SampleInputs:
        def select(rows: NDArray[Any]) -> NDArray[Any]:
            """Each row serves the same number of consecutive samples."""
            return rows[np.arange(first, stop) // (self.n // len(rows))]

        if self.noise is None:
            noise = generate_noise(self.seed, self.start + first, stop - first, self.model_shape)
        else:
            noise = self.noise[first:stop]
        vectors = None if self.vectors is None else select(self.vectors)
        quantiles = self._get_quantiles(first, stop) if self.labels is None else None
        labels = self._sample_labels(quantiles) if self.labels is None else select(self.labels)
        prompts = None if self.prompts is None else select(self.prompts)
        images = {name: select(rows) for name, rows in self.images.items()}
        return SampleInputs(noise, labels, vectors, prompts, images, quantiles)

    def _get_quantiles(self, first: int, stop: int) -> NDArray[np.float64]:
        # Multiples of the golden ratio cover [0, 1) evenly, so even a few rows have the data's proportions.
        offset = np.random.default_rng(self.seed).random()
        return (offset + GOLDEN_RATIO * (self.start + np.arange(first, stop))) % 1

    def _sample_labels(self, quantiles: NDArray[np.float64] | None) -> NDArray[np.int64] | None:
        if quantiles is None or not self.schema.classes:
            return None
        edges = np.cumsum(self.schema.class_counts)
        return np.searchsorted(edges / edges[-1], quantiles, side="right")


def find_class_index(schema: Schema, label: str | int) -> int:
    """Find a class by its name or, where no name is a number, by its index."""
    name, classes = str(label), schema.classes
    if not classes:
        raise IsofmError(f"This model was trained without labels, so it has no class {name!r}.")
    if name in classes:
        index = classes.index(name)
    elif name.isdecimal() and int(name) < len(classes) and not any(map(str.isdecimal, classes)):
        index = int(name)
    else:
        raise IsofmError(f"There is no class {name!r}. {suggest_name(name, classes)}")
    if not schema.class_counts[index]:
        raise IsofmError(f"The data had no examples of class {classes[index]!r}. Choose another.")
    return index


def _parse_labels(schema: Schema, label: Labels) -> NDArray[np.int64]:
    names = np.array(label.tolist() if isinstance(label, Tensor) else label, dtype=object).ravel().tolist()
    indices = {name: find_class_index(schema, name) for name in dict.fromkeys(names)}
    return np.array([indices[name] for name in names], dtype=np.int64)


def get_condition_arguments(data: Dataset, rows: ArrayLike) -> dict[str, Any]:
    """The `prompt` and `condition` that give `Generator.sample` one sample for each of these rows."""
    indices = np.asarray(rows)
    named = data.condition_images | ({} if data.condition is None else {VECTOR: data.condition})
    return {
        "prompt": None if data.captions is None else data.captions[indices],
        "condition": {name: values[indices] for name, values in named.items()} or None,
    }


def _name_conditions(schema: Schema, condition: ConditionValues) -> Mapping[str, Any]:
    names = [VECTOR] * bool(schema.condition_size) + [image.name for image in schema.condition_images]
    parameter = format_parameter("condition")
    if condition is None:
        condition = {}
    elif not names:
        raise IsofmError(f"This model was trained without a continuous condition. Leave {parameter} out.")
    elif not isinstance(condition, Mapping):
        condition = {names[0]: condition} if len(names) == 1 else {}
    if set(condition) != set(names):
        if names == [VECTOR]:
            raise IsofmError(
                f"This model needs a condition of {schema.condition_size} numbers. Give {parameter}."
            )
        raise IsofmError(
            f"This model needs the condition{'s' * (len(names) > 1)} {format_names(names)}. "
            f"Give {parameter}{', with each by name' * (len(names) > 1)}."
        )
    return dict(condition)


def _parse_prompts(schema: Schema, prompt: Prompts | None) -> NDArray[Any] | None:
    parameter = format_parameter("prompt")
    if prompt is None:
        if schema.has_captions:
            raise IsofmError(f"This model was trained with captions. Give {parameter}.")
        return None
    if not schema.has_captions:
        raise IsofmError(f"This model was trained without captions. Leave {parameter} out.")
    prompts = np.array(prompt, dtype=object).ravel()
    if not all(isinstance(text, str) for text in prompts):
        raise IsofmError(f"{parameter} must be a string or a list of strings.")
    return prompts


def _parse_noise(noise: ArrayLike, n: int, shape: tuple[int, ...]) -> Tensor:
    rows = to_numpy(noise)
    if rows.shape != (n, *shape) or rows.dtype.kind != "f":
        raise IsofmError(
            f"{format_parameter('noise')} must be floats of shape {(n, *shape)}, "
            f"got {rows.dtype} {rows.shape}."
        )
    return torch.from_numpy(rows.astype(np.float32))


def _parse_vectors(schema: Schema, condition: ArrayLike) -> NDArray[Any]:
    size = schema.condition_size
    if schema.condition_columns and (isinstance(condition, str | Path) or hasattr(condition, "columns")):
        from isofm.data.partial_tables import PartialTable

        condition, _ = PartialTable(condition, schema).read_conditions()
    rows = to_numpy(condition)
    if rows.dtype.kind not in "biuf" or size not in (rows.size, math.prod(rows.shape[1:])):
        raise IsofmError(
            f"The condition must be rows of {size} numbers, got {rows.dtype} of shape {rows.shape}."
        )
    rows = rows.reshape(-1, size).astype(np.promote_types(rows.dtype, np.float32), copy=False)
    if not np.isfinite(rows).all():
        raise IsofmError("The condition holds NaN or infinity. Give finite numbers.")
    return rows
