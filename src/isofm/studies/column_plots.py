"""The distribution of each column of a table, in the data and in each model's samples."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from isofm.data import Dataset
from isofm.data.columns import Column
from isofm.metrics.tables import TableRows
from isofm.model.generator import Generator
from isofm.studies import plots
from isofm.studies.page import Figure
from isofm.studies.plots import Array
from isofm.studies.visualization import sample_conditions

SAMPLE_COUNT = 5000
PANELS_PER_ROW, MAX_PANELS = 4, 120
BIN_COUNT, MAX_BARS, MAX_LABEL_LENGTH = 30, 10, 18
SECONDS_PER_DAY = 86_400


def build_column_figure(generators: Mapping[str, Generator], reference: Dataset, guidance: float) -> Figure:
    """One panel for each column: a histogram, or bars for the most frequent categories."""
    real = TableRows.from_batches([reference])
    conditions = sample_conditions(reference, reference.schema, SAMPLE_COUNT)
    sets = {plots.DATA_PANEL: real.values}
    for label, generator in generators.items():
        batches = list(generator.batches(SAMPLE_COUNT, guidance=guidance, seed=0, **conditions))
        sets[label] = TableRows.from_batches(batches, reference.schema.classes).values
    columns = real.columns[:MAX_PANELS]
    row_count = math.ceil(len(columns) / PANELS_PER_ROW)
    with plots.create_figure(11, 0.5 + 2.2 * row_count) as (figure, png):
        for index, column in enumerate(columns):
            axes = figure.add_subplot(row_count, PANELS_PER_ROW, index + 1)
            _draw_column(axes, column, [values[:, index] for values in sets.values()])
        handles = [axes.plot([], [], color=_get_set_color(index), lw=4)[0] for index in range(len(sets))]
        figure.legend(handles, list(sets), loc="outside upper center", ncols=min(len(sets), PANELS_PER_ROW))
    caption = (
        f"The share of rows at each value, for {len(columns)} of {len(real.columns)} columns, at each "
        "model's default step count. The outer bins include the tails."
    )
    return Figure(caption, png.getvalue(), is_wide=True)


def _draw_column(axes: Axes, column: Column, sets: list[Array]) -> None:
    title = column.name[: 2 * MAX_LABEL_LENGTH]
    if any(np.isnan(values).any() for values in sets):
        title += "\nmissing: " + ", ".join(f"{np.isnan(values).mean():.0%}" for values in sets)
    axes.set_title(title, size=9)
    axes.tick_params(labelsize=7)
    if not np.isnan(sets[0]).all():
        (_draw_bars if column.is_categorical else _draw_histograms)(axes, column, sets)


def _draw_bars(axes: Axes, column: Column, sets: list[Array]) -> None:
    codes, counts = np.unique(sets[0][~np.isnan(sets[0])], return_counts=True)
    codes = codes[np.argsort(-counts)[:MAX_BARS]]
    positions, height = np.arange(len(codes)), 0.8 / len(sets)
    for index, values in enumerate(sets):
        shares = (values[:, None] == codes).mean(0)
        axes.barh(positions - 0.4 + index * height, shares, height, align="edge", color=_get_set_color(index))
    axes.set_yticks(positions, [column.categories[int(code)][:MAX_LABEL_LENGTH] for code in codes])
    axes.invert_yaxis()


def _draw_histograms(axes: Axes, column: Column, sets: list[Array]) -> None:
    low, high = np.nanpercentile(sets[0], [0.5, 99.5], method="nearest")
    resolution = column.resolution or (high - low) / 1000 or 1
    width = resolution * math.ceil((high - low + resolution) / BIN_COUNT / resolution)
    edges = low - resolution / 2 + width * np.arange((high - low) // width + 2)
    scale = SECONDS_PER_DAY if column.type == "datetime" else 1
    for index, values in enumerate(sets):
        shares = np.histogram(values[~np.isnan(values)].clip(low, high), edges)[0] / len(values)
        axes.stairs(shares, edges / scale, fill=index == 0, color=_get_set_color(index), lw=1.2 * (index > 0))
    if column.type == "datetime":
        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=6))  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]


def _get_set_color(index: int) -> str:
    return plots.get_color(index - 1) if index else plots.GRAY
