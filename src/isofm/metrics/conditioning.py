"""Sampling a model under the conditions of real examples."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from isofm.data import Dataset, Schema
from isofm.metrics.features import Features
from isofm.metrics.forecasts import DRAW_COUNT, compute_forecast_metrics, measure_forecast
from isofm.metrics.summary import READ_BATCH_SIZE, ExampleStream, sample_indices
from isofm.model.generator import Generator
from isofm.model.request import get_condition_arguments
from isofm.utils.distributed import ProcessGroup
from isofm.utils.errors import IsofmError, format_names, format_parameter

SAMPLES_PER_FORECAST_CASE = 8
FORECAST_CHUNK_VALUES = 2**22


def stream_samples(
    generator: Generator, n: int, data: Dataset | None, *, seed: int, **sampling: Any
) -> ExampleStream:
    """The examples of `bind_sampling`."""
    generate = bind_sampling(generator, n, data, seed=seed, **sampling)
    return ExampleStream(n, lambda start, stop: (batch.examples for batch in generate(start, stop)))


def bind_sampling(
    generator: Generator, n: int, data: Dataset | None, *, seed: int, **sampling: Any
) -> Callable[[int, int], Iterator[Dataset]]:
    """A function from an index range to those of `n` samples, with the continuous conditions of `data`."""
    conditioned = match_conditions(data, generator.schema)
    indices = np.resize(np.random.default_rng([seed, 1]).permutation(len(data) if data else 1), n)

    def iter_batches(start: int, stop: int) -> Iterator[Dataset]:
        # Condition images are as large as the examples, so only a part of them is gathered at a time.
        step = sampling.get("batch_size") or generator.default_batch_size
        step *= -(-READ_BATCH_SIZE // step)
        for first in range(start, stop, step):
            rows = indices[first : min(first + step, stop)]
            conditions = get_conditions(conditioned, rows)
            yield from generator.batches(len(rows), start=first, seed=seed, **conditions, **sampling)

    return iter_batches


def score_forecasts(
    generator: Generator, n: int, data: Dataset, features: Features, group: ProcessGroup, **sampling: Any
) -> dict[str, float]:
    """Compare `DRAW_COUNT` samples with each of some examples of `data`, in the units of `features`."""
    conditioned = match_conditions(data, generator.schema)
    indices = sample_indices(len(data), max(1, n // SAMPLES_PER_FORECAST_CASE), sampling["seed"])
    chunk_size = max(1, FORECAST_CHUNK_VALUES // (DRAW_COUNT * data.examples[0].size))

    def measure_chunk(first: int) -> list[dict[str, float]]:
        cases = indices[first : first + chunk_size]
        rows = cases.repeat(DRAW_COUNT)
        conditions = get_conditions(conditioned, rows)
        batches = generator.batches(len(rows), start=first * DRAW_COUNT, **conditions, **sampling)
        draws = features(torch.from_numpy(np.concatenate([batch.examples for batch in batches])))
        outcomes = features(torch.from_numpy(data.examples[cases]))
        return list(map(measure_forecast, draws.split(DRAW_COUNT), outcomes))

    chunks = group.map_in_order(measure_chunk, range(0, len(indices), chunk_size))
    return compute_forecast_metrics(case for chunk in chunks for case in chunk)


def match_conditions(data: Dataset | None, schema: Schema) -> Dataset | None:
    """`data` with only the conditions that a model of `schema` takes; None if it takes no continuous one."""
    if not schema.has_continuous_condition:
        return None
    names = [image.name for image in schema.condition_images]
    images = data.condition_images if data else {}
    unmatched, unused = set(names) - set(images), set(images) - set(names)
    if len(unmatched) == len(unused) == 1:  # a held-out directory rarely has the training one's name
        images = images | {unmatched.pop(): images[unused.pop()]}
    missing = [name for name in names if name not in images]
    remedy = f" {format_parameter('condition_images')} names their directories or columns." * bool(missing)
    if schema.condition_size and (data is None or data.condition is None):
        missing.append("condition")
    if schema.has_captions and (data is None or data.captions is None):
        missing.append("captions")
    if missing or data is None:
        raise IsofmError(
            "This model takes a continuous condition. "
            f"Score it against data with {format_names(missing)}.{remedy}"
        )
    return replace(
        data,
        labels=data.labels if schema.classes else None,
        condition=data.condition if schema.condition_size else None,
        captions=data.captions if schema.has_captions else None,
        condition_images={name: images[name] for name in names},
    )


def get_conditions(data: Dataset | None, rows: NDArray[np.int64]) -> dict[str, Any]:
    """The keywords of `Generator.batches` for these rows of a result of `match_conditions`."""
    if data is None:
        return {}
    keywords = get_condition_arguments(data, rows)
    if data.labels is not None:
        keywords["label"] = np.array(data.schema.classes, object)[data.labels[rows]]
    return keywords
