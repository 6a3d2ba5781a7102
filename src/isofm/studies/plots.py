"""Plots of curves, samples and paths as PNG bytes, drawn from arrays without pyplot's global state."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from numpy.typing import NDArray

from isofm.data.images import make_grid

Array = NDArray[Any]

# The Okabe-Ito palette, which is distinguishable with color blindness.
COLORS = ("#0072b2", "#e07b00", "#009e73", "#cc79a7", "#56b4e9", "#a33d00", "#1c2128")
LINE_STYLES = ("-", "--", ":", "-.")
GRAY = "#8c959f"
DATA_PANEL = "data"  # the title of the panel that holds real examples
RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # dollar signs in a label are literal
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "xtick.color": "#59636e",
    "ytick.color": "#59636e",
    "grid.color": "#eceff2",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


@dataclass(frozen=True)
class Curve:
    """`y` is (repeats, points): the line is their mean and the band their range."""

    label: str
    x: Sequence[float] | Array
    y: Sequence[Sequence[float]] | Array


@dataclass(frozen=True)
class SampleRow:
    """One row of panels: optional `paths`, (times, paths, 2), followed by `samples` by panel title.

    The panel of paths also spans the points `extent`, (..., 2), so that rows can share axis limits.
    """

    label: str
    samples: Mapping[str, Array]
    color: str = GRAY
    paths: Array | None = None
    extent: Array | None = None


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def plot_curves(
    curves: Sequence[Curve], x_label: str, y_label: str, *, log_x: bool = False, log_y: bool = False
) -> bytes:
    """A line chart with a legend, as PNG bytes."""
    column_count = 2 if max(len(curve.label) for curve in curves) < 22 else 1
    with create_figure(4.6, 3.1 + 0.22 * len(curves) / column_count) as (figure, png):
        axes, lines = figure.subplots(), []
        for index, curve in enumerate(curves):
            y = np.asarray(curve.y)
            line_style = LINE_STYLES[index // len(COLORS) % len(LINE_STYLES)]
            marker = "o" if y.shape[1] < 12 else ""
            lines += axes.plot(curve.x, y.mean(0), color=get_color(index), ls=line_style, marker=marker, ms=4)
            axes.fill_between(curve.x, y.min(0), y.max(0), color=get_color(index), alpha=0.15, lw=0)
        if log_x:
            axes.set_xscale("log")
            axes.set_xticks(sorted({x for curve in curves for x in curve.x}))
        if log_y:
            axes.set_yscale("log")
            low, high = axes.get_ylim()
            ticks = (1, 1.5, 2, 3, 5, 7) if high < 10 * low else (1, 2, 5) if high < 1000 * low else (1,)
            axes.yaxis.set_major_locator(LogLocator(subs=ticks))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
        axes.tick_params(which="minor", length=0)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid()
        figure.legend(
            lines, [curve.label for curve in curves], loc="outside lower center", ncols=column_count
        )
    return png.getvalue()


def plot_samples(rows: Sequence[SampleRow], *, panel_inches: float = 2.0) -> bytes:
    """A grid of panels, as PNG bytes. Samples are uint8 images (N, H, W, C) or points (N, 2)."""
    column_count = max(len(row.samples) + (row.paths is not None) for row in rows)
    with create_figure(panel_inches * column_count, (panel_inches + 0.45) * len(rows)) as (figure, png):
        layout = figure.add_gridspec(len(rows))
        for index, row in enumerate(rows):
            subfigure = figure.add_subfigure(layout[index])
            subfigure.suptitle(row.label, x=0.005, ha="left", weight="bold", size=11)
            panels = list(subfigure.subplots(1, column_count, squeeze=False)[0])
            for axes in panels:
                axes.set_axis_off()
            if row.paths is not None:
                if row.extent is not None:
                    panels[0].update_datalim(row.extent.reshape(-1, 2))
                _draw_paths(panels.pop(0), row.paths, row.color)
            real = row.samples.get(DATA_PANEL)
            for axes, (title, samples) in zip(panels, row.samples.items(), strict=False):
                axes.set_title(title, size=10, color="#59636e", pad=3)
                _draw_samples(axes, samples, GRAY if title == DATA_PANEL else row.color, real)
    return png.getvalue()


def plot_paths(paths: Mapping[str, Array]) -> bytes:
    """One panel of (times, paths, 2) for each label, on shared axes, as PNG bytes."""
    column_count = min(len(paths), 2)
    row_count = -(-len(paths) // column_count)
    with create_figure(4.6, 0.9 + 2.4 * row_count) as (figure, png):
        panels = figure.subplots(row_count, column_count, sharex=True, sharey=True, squeeze=False).ravel()
        for axes in panels:
            axes.set_axis_off()
        for index, (label, points) in enumerate(paths.items()):
            _draw_paths(panels[index], points, get_color(index))
            panels[index].set_title(label.replace(", ", "\n"), size=10)
    return png.getvalue()


def _draw_paths(axes: Axes, points: Array, color: str) -> None:
    axes.plot(points[..., 0], points[..., 1], color=color, lw=0.7, alpha=0.65)
    axes.scatter(points[0, :, 0], points[0, :, 1], s=4, color=GRAY, lw=0, zorder=3)
    axes.scatter(points[-1, :, 0], points[-1, :, 1], s=7, color=color, lw=0, zorder=3)
    axes.set_box_aspect(1)
    axes.set_title("paths", size=10, color="#59636e", pad=3)


def _draw_samples(axes: Axes, samples: Array, color: str, real: Array | None) -> None:
    if samples.ndim == 4:
        axes.imshow(make_grid(samples).convert("RGB"), interpolation="nearest")
        return
    extent = samples if real is None else real  # the data's range makes mode collapse visible
    low, high = extent.min(0), extent.max(0)
    margin = 0.12 * np.where(high > low, high - low, 1)
    (left, bottom), (right, top) = low - margin, high + margin
    axes.scatter(samples[:, 0], samples[:, 1], s=3, color=color, alpha=0.6, lw=0)
    axes.set(xlim=(left, right), ylim=(bottom, top), box_aspect=1)


@contextmanager
def create_figure(width: float, height: float) -> Iterator[tuple[Figure, io.BytesIO]]:
    """Yield a figure with `RC_PARAMS` applied, and a buffer that receives its PNG on exit."""
    with matplotlib.rc_context(RC_PARAMS):
        figure, png = Figure((width, height)), io.BytesIO()
        yield figure, png
        figure.savefig(png, format="png", dpi=160)
