"""`isofm.evaluate`: score a model, or existing samples, against data."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isofm.data import Dataset, read
from isofm.data.reading import get_source_name
from isofm.flow.checks import check_integer
from isofm.metrics.conditioning import bind_sampling, score_forecasts, stream_samples
from isofm.metrics.features import (
    FID_FEATURES,
    FeatureExtractor,
    adapt_to_fields,
    create_raw_features,
    load_features,
    select_features,
)
from isofm.metrics.memorization import MemorizationDetector
from isofm.metrics.reference import format_resolution, get_reference_split, read_reference, read_statistics
from isofm.metrics.score import Score
from isofm.metrics.scorer import ValidationScorer
from isofm.metrics.summary import MAX_PAIRWISE_ROWS, ExampleStream, sample_indices
from isofm.metrics.tables import TableScorer
from isofm.model.generator import Generator, load
from isofm.model.run_directory import RunDirectory
from isofm.processors import DataProcessor, create_processor
from isofm.utils.devices import select_device
from isofm.utils.distributed import ProcessGroup, init_process_group
from isofm.utils.errors import IsofmError, format_names, format_parameter, log
from isofm.utils.files import expand_path
from isofm.utils.pretrained import is_hub_id


def evaluate(
    source: Any,
    data: Any,
    *,
    steps: int | Sequence[int] | None = None,
    guidance: float | Sequence[float] = (1.0,),
    solver: str | None = None,
    features: str | FeatureExtractor | None = None,
    n: int | None = None,
    seed: int = 0,
    weights: str | Path | None = None,
    training: Any = None,
    copies: bool = True,
    condition_images: Sequence[str | Path] = (),
    resolution: str | int | None = None,
    label_column: str | None = None,
    skip_columns: Sequence[str] | None = None,
    skip_incomplete: bool = False,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    alone: bool = False,
) -> list[Score]:
    """Score a model, or existing samples, against real data.

    Args:
        source: A `Generator`, a run directory, a model file, or samples in any form that `train` reads.
        data: The real examples, or an .npz of `mu` and `sigma`. A known name means its test split,
            except that standard FID uses the training split, as published results do.
        steps: The solver step counts to score. By default the post-trained count, or else 1, 2 and 4.
        guidance: The classifier-free guidance scales to score; 1 is none.
        solver: As in `Generator.sample`.
        features: "inception" (standard FID; the default for color), "dinov2", "random" (no download; the
            default for grayscale and fields), "pixels", or a function from a batch in the data's units
            (images: uint8 (N, H, W, C)) to features (N, D). By default, other data is only standardized.
        n: The number of samples. By default a model generates 50,000 for FID, 3,000 vectors, or else
            10,000, and existing samples are all used.
        seed: Determines the noise, or the subset of existing samples.
        weights: A local copy of the standard FID network's file.
        training: The training examples for memorization detection, if `data` is a held-out set.
        copies: Whether to detect memorization, which reads every training example.
        condition_images: Directories of images that are paired with `data` by file name, as in `train`.
            For a run directory and its own data, by default the run's.
        resolution: For existing images, the size at which to read both sets. A model uses its own.
        label_column: For an existing table, the class column of both sets. A model uses its own.
        skip_columns: Columns of the real table to exclude. For a run directory, by default the run's.
        skip_incomplete: Exclude rows of the real table that have empty cells. On if it was for the run.
        batch_size: The sampling batch size. It changes the scores by rounding only.
        device: Where to sample and extract features. By default, a generator's own or the best available.
        alone: Under torchrun, do all the work in this process. Otherwise every process must make this call.

    Returns:
        One `Score` for each guidance scale and step count, ordered by scale; a single one for samples.
    """
    candidate = _load_source(source, device, resolution, label_column)
    table_options = _get_table_options(source, skip_columns, skip_incomplete)
    if isinstance(candidate, Dataset) and candidate.schema.table and read_statistics(data) is None:
        like = read(data, label_column=label_column, **table_options).schema  # the real rows set the types
        candidate = read(source, like=like) if like.table else candidate
    schema = candidate.schema
    seed = check_integer("seed", seed, minimum=0)
    samplers = []  # created now, to validate the arguments before the slow part
    if isinstance(candidate, Generator):
        device = device or candidate.device
        step_counts = np.atleast_1d(candidate.metadata.default_step_counts if steps is None else steps)
        sweep = product(np.atleast_1d(guidance).tolist(), step_counts.tolist())
        samplers = [candidate.create_sampler(count, float(scale), solver) for scale, count in sweep]

    statistics = read_statistics(data)
    prefer_fid = statistics is not None or (schema.is_image and schema.shape[-1] == 3)
    features = select_features(features, schema, prefer_fid=prefer_fid)
    if statistics is not None and features is None:
        raise IsofmError(
            "Vectors and tables are compared point by point. Give the data, not a mu/sigma file."
        )
    batch_size = None if batch_size is None else check_integer("batch_size", batch_size, minimum=1)
    n = _get_sample_count(n, candidate, features)
    split = get_reference_split(features)
    reference_options = table_options | _get_image_options(source, candidate, data, condition_images)
    reference = statistics or read_reference(data, schema, split, **reference_options)
    examples = reference if isinstance(reference, Dataset) else None
    if training is None and examples:
        training = data if split != "train" and (schema.recording or _may_have_splits(data)) else examples

    with nullcontext(ProcessGroup()) if alone else init_process_group() as group:
        raw_features = create_raw_features(_get_fitted_processor(examples or candidate))
        space = raw_features if features is None else load_features(features, select_device(device), weights)
        if schema.kind == "field" and isinstance(features, str):
            space = adapt_to_fields(space, examples.schema if examples else schema)
        detector = training_set = None
        if copies and training is not None:
            training_schema = examples.schema if examples and schema.table else schema
            training_options = reference_options | {"unconditional": schema.is_spatial}
            training_set = read_reference(training, training_schema, "train", **training_options)
            detector = MemorizationDetector(training_set.examples, raw_features)
        scorer = ValidationScorer(reference, space, group, use_transport=features is None, detector=detector)
        table_scorer = None
        if examples and schema.table and examples.schema.table:
            table_scorer = TableScorer(examples, training_set, label_column)
        reference_count = scorer.reference.count if scorer.reference else None

        def create_score(**fields: Any) -> Score:
            protocol: dict[str, Any] = {"seed": seed, "resolution": format_resolution(schema)}
            return Score(space.name, n, reference_count, **protocol, **fields, caution=scorer.get_caution(n))

        if isinstance(candidate, Dataset):
            metrics = scorer.compute_metrics(ExampleStream.from_array(candidate.examples, n, seed))
            if table_scorer:
                metrics |= table_scorer.compute_metrics(
                    [candidate.take(sample_indices(len(candidate), n, seed))]
                )
            return [create_score(solver=None, steps=None, nfe=None, guidance=None, values=metrics)]
        scores, results = [], {}
        for sampler in samplers:
            sampling: dict[str, Any] = {"steps": sampler.requested_steps, "guidance": sampler.guidance}
            key = sampler.steps, sampler.guidance  # several requested counts may take the same steps
            if key not in results:
                options: dict[str, Any] = {"seed": seed, "batch_size": batch_size, "solver": solver}
                options |= sampling
                results[key] = scorer.compute_metrics(stream_samples(candidate, n, examples, **options))
                if table_scorer:
                    generate = bind_sampling(candidate, n, examples, **options)
                    results[key] |= table_scorer.compute_metrics(list(generate(0, n)))
                if examples and schema.has_continuous_condition and not schema.is_image:
                    results[key] |= score_forecasts(candidate, n, examples, raw_features, group, **options)
            elif message := sampler.describe_step_change():  # otherwise the generator has logged it
                log.warning(message)
            scores.append(
                create_score(**sampling, solver=sampler.solver, nfe=sampler.nfe, values=results[key])
            )
        return scores


def _load_source(
    source: Any, device: str | torch.device | None, resolution: str | int | None, label_column: str | None
) -> Generator | Dataset:
    if isinstance(source, Generator):
        return source
    # A run that has no model yet must not be read as a directory of its preview images.
    if isinstance(source, str | Path) and (
        RunDirectory(Path(source)).has_run() or Path(source).suffix == ".safetensors" or is_hub_id(source)
    ):
        return load(source, device=device)
    return read(source, resolution=resolution, label_column=label_column)


def _get_table_options(
    source: Any, skip_columns: Sequence[str] | None, skip_incomplete: bool
) -> dict[str, Any]:
    """The options of `read` that exclude parts of a table. A run directory supplies their defaults."""
    settings = RunDirectory(Path(source)).read_settings() if isinstance(source, str | Path) else {}
    if skip_columns is None:
        skip_columns = settings.get("skip_columns", [])
        if settings.get("unconditional") and "label_column" in settings:
            skip_columns = [*skip_columns, settings["label_column"]]
        if skip_columns:
            log.info(
                "Skipping the columns %s, as the run did. An empty %s keeps them all.",
                format_names(skip_columns),
                format_parameter("skip_columns"),
            )
    skip_incomplete = skip_incomplete or settings.get("skip_incomplete", False)
    return {"skip_columns": skip_columns, "skip_incomplete": skip_incomplete}


def _get_image_options(
    source: Any, candidate: Generator | Dataset, data: Any, condition_images: Sequence[str | Path]
) -> dict[str, Any]:
    """The options of `read` for the conditions of images. A run directory supplies their defaults."""
    schema = candidate.schema
    options: dict[str, Any] = {"condition_images": condition_images}
    if isinstance(source, str | Path):
        directory = RunDirectory(Path(source))
        options["condition_images"] = condition_images or directory.get_condition_images(
            get_source_name(data)
        )
        if schema.is_spatial and schema.has_continuous_condition:
            options["label_column"] = directory.read_settings().get("label_column")
    # Scores use no labels of their own, so missing ones must not be an error.
    needs_conditions = isinstance(candidate, Generator) and schema.has_continuous_condition
    return options | {"unconditional": schema.is_spatial and not needs_conditions}


def _may_have_splits(data: object) -> bool:
    return isinstance(data, str | Path) and not expand_path(data).is_file()


def _get_fitted_processor(source: Generator | Dataset) -> DataProcessor:
    if isinstance(source, Generator):
        return source.model.processor
    return create_processor(source.schema).fit(source)


def _get_sample_count(
    n: int | None, candidate: Generator | Dataset, features: str | FeatureExtractor | None
) -> int:
    n = None if n is None else check_integer("n", n, minimum=2)
    if isinstance(candidate, Dataset):
        count = len(candidate) if n is None else min(n, len(candidate))
    else:
        count = n or (3_000 if features is None else 50_000 if features == FID_FEATURES else 10_000)
    if features is None:
        count = min(count, MAX_PAIRWISE_ROWS)
    if count < 2:
        raise IsofmError(f"A score needs at least 2 samples, got {count}.")
    if n is not None and count < n:
        log.warning("Scoring %d samples, not %d: that is all there are, or all the metrics use.", count, n)
    return count
