"""The data behind a model's figures: samples, paths and curvature, all from the same noise."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from isofm.data import Dataset, Schema
from isofm.data.fields import to_display_images
from isofm.flow.geometry import straightness
from isofm.flow.sampling import trajectory
from isofm.metrics.conditioning import get_conditions, match_conditions
from isofm.model.generator import Generator
from isofm.studies import plots
from isofm.studies.formatting import format_steps
from isofm.studies.page import Figure
from isofm.studies.plots import Array, Curve, SampleRow

IMAGE_COUNT, POINT_COUNT = 25, 1_000
PATH_COUNT, HIGH_DIMENSIONAL_PATH_COUNT = 96, 8
PATH_STEPS = 24
MAX_NOISE_NORM = 2.5  # one outlier would set the axis limits for all the paths
PRETRAINED_FLOW_NOTE = "For a post-trained model, these are the paths of its pretrained flow."


def build_sample_row(
    label: str,
    generator: Generator,
    reference: Dataset,
    steps: Sequence[int],
    color: str,
    guidance: float = 1.0,
) -> SampleRow:
    """A panel of real examples from `reference`, then one for each distinct step count that is taken."""
    schema = reference.schema
    n = IMAGE_COUNT if schema.is_spatial else POINT_COUNT
    panels = {plots.DATA_PANEL: reference.examples[_sample_rows(reference, min(n, len(reference)))]}
    conditions = sample_conditions(reference, generator.schema, n)
    for count in dict.fromkeys(generator.create_sampler(count, guidance).steps for count in steps):
        panels[format_steps(count)] = generator.sample(
            n, steps=count, guidance=guidance, seed=0, **conditions
        )
    convert = partial(to_display_images, schema=schema) if schema.is_spatial else _project_to_plane
    return SampleRow(label, {title: convert(examples) for title, examples in panels.items()}, color)


@torch.no_grad()
def compute_paths(generator: Generator, reference: Dataset) -> Array:
    """The pretrained flow's paths as (times, paths, 2). Unless 2-D, they get `project_onto_chords`."""
    noise, condition = _create_inputs(generator, reference, PATH_COUNT)
    states = trajectory(generator.velocity(), noise, PATH_STEPS, condition=condition)
    points = states.flatten(2).cpu().numpy()
    if points.shape[2] != 2:
        return project_onto_chords(points)
    return points[:, np.linalg.norm(points[0], axis=-1) < MAX_NOISE_NORM]


def project_onto_chords(points: Array) -> Array:
    """(times, paths, D) -> (times, paths, 2): the position along each path's chord, and the distance from it.

    Both are in units of the chord's length, so every path runs from (0, 0) to (1, 0).
    """
    offsets = points - points[0]
    length = np.linalg.norm(offsets[-1], axis=-1, keepdims=True)
    offsets = offsets / np.maximum(length, np.finfo(points.dtype).tiny)
    parallel = (offsets * offsets[-1]).sum(-1)
    return np.stack([parallel, np.linalg.norm(offsets - parallel[..., None] * offsets[-1], axis=-1)], -1)


def build_geometry_figures(generators: Mapping[str, Generator], reference: Dataset) -> list[Figure]:
    """Two figures: the paths of each model, and their curvature over time."""
    paths, curves = {}, []
    for label, generator in generators.items():
        paths[label] = compute_paths(generator, reference)
        noise, condition = _create_inputs(generator, reference, POINT_COUNT)
        geometry = straightness(generator.velocity(), noise, condition=condition)
        curves.append(Curve(label, geometry.times.tolist(), [geometry.curvature.tolist()]))
    caption = (
        "Paths from the same noise (gray) to samples."
        if math.prod(reference.schema.shape) == 2
        else "Paths from the same noise, each rotated so that its chord runs from left to right. "
        "Height is the distance from the chord, on the same scale in every panel; a straight path is flat."
    )
    has_student = any(generator.metadata.student_times for generator in generators.values())
    note = f" {PRETRAINED_FLOW_NOTE}" * has_student
    return [
        Figure(caption + note, plots.plot_paths(paths)),
        Figure(
            "Mean curvature along the paths: acceleration over squared speed. It peaks where speed is low."
            + note,
            plots.plot_curves(curves, "time, from noise to data", "curvature", log_y=True),
        ),
    ]


def _create_inputs(
    generator: Generator, reference: Dataset, max_count: int
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    is_high_dimensional = reference.schema.is_spatial or math.prod(reference.schema.shape) > 256
    n = HIGH_DIMENSIONAL_PATH_COUNT if is_high_dimensional or reference.condition_images else max_count
    return generator.inputs(n, seed=0, **sample_conditions(reference, generator.schema, n))


def _sample_rows(reference: Dataset, n: int) -> Array:
    return np.resize(np.random.default_rng(0).permutation(len(reference)), n)


def sample_conditions(reference: Dataset, schema: Schema, n: int) -> dict[str, Any]:
    """Keywords of `Generator.sample`: `n` real continuous conditions, if any, with their labels."""
    return get_conditions(match_conditions(reference, schema), _sample_rows(reference, n))


def _project_to_plane(examples: Array) -> Array:
    """(N, ...) -> (N, 2): the first two values, or the only value against the row index."""
    values = examples.reshape(len(examples), -1).astype(float)
    return np.column_stack([values[:, :2], np.linspace(0, 1, len(values))])[:, :2]
