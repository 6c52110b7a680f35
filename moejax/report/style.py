"""What all the plots share: colors that stay distinct under color blindness, axes, and escaped text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
lazy from matplotlib import pyplot  # Importing it selects a backend, which a command does not need.

# Okabe and Ito's palette, continued from Paul Tol's muted one.
_COLORS = [
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#56B4E9",
    "#D55E00",
    "#332288",
    "#999933",
    "#882255",
    "#555555",
    "#44AA99",
    "#AA4499",
]
_MARKERS = "os^Dv<>PX*"
SEQUENTIAL_COLORMAP = "cividis"


def get_color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def get_marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def escape_text(text: Any) -> str:
    """Keep users' text from being read as mathematics or, in a legend, as hidden."""
    return str(text).replace("$", r"\$").replace("_", "\u200b_", str(text).startswith("_"))


def prepare_axes(ax: Axes | None, **labels: Any) -> Axes:
    """Label and return the given axes, or new pyplot ones."""
    if ax is None:
        ax = pyplot.subplots(layout="constrained")[1]
    ax.set(**{name: escape_text(text) for name, text in labels.items()})
    return ax


def create_offscreen_figure(width: float = 7, height: float = 5) -> Figure:
    """Return a figure that needs no display."""
    return Figure((width, height), layout="constrained")


def create_offscreen_axes(width: float = 7, height: float = 5) -> Axes:
    return create_offscreen_figure(width, height).subplots()


def draw_labels(ax: Axes, texts: Sequence[Any], points: Any, colors: Sequence[str], font_size: float = 9) -> None:
    """Label each point at the nearest position free of other labels, with a line to the point if it is displaced."""
    figure: Any = ax.get_figure(root=True)
    if engine := figure.get_layout_engine():
        engine.execute(figure)  # The layout determines the size of the axes.
    ax.autoscale_view()
    scale = 72 / figure.dpi
    anchors, bounds = ax.transData.transform(np.reshape(points, (-1, 2))) * scale, ax.bbox.get_points() * scale
    half_sizes = np.array([(0.36 * len(str(text)) + 0.25, 0.7) for text in texts]).reshape(-1, 2) * font_size
    turns = np.arange(1500)
    spiral = 0.4 * font_size * np.sqrt(turns)[:, None] * np.c_[np.cos(2.4 * turns), np.sin(2.4 * turns)]
    centers = np.empty((0, 2))
    for text, point, anchor, half_size, color in zip(texts, points, anchors, half_sizes, colors, strict=True):
        candidates = anchor + spiral
        overlaps = (np.abs(candidates[:, None] - centers) < half_size + half_sizes[: len(centers)]).all(2).sum(1)
        is_outside = ((candidates - half_size < bounds[0]) | (candidates + half_size > bounds[1])).any(1)
        best = np.argmin(overlaps + is_outside)
        centers = np.vstack([centers, candidates[best]])
        line = {"arrowstyle": "-", "color": color, "shrinkA": 0, "shrinkB": 0, "lw": 1.2}
        ax.annotate(
            escape_text(text),
            tuple(point),
            (spiral[best, 0], spiral[best, 1]),
            textcoords="offset points",
            ha="center",
            va="center",
            size=font_size,
            weight="bold",
            bbox={"boxstyle": "round,pad=0.12", "fc": "white", "ec": color, "alpha": 0.9},
            arrowprops=line if best else None,
            zorder=5,
        ).set_in_layout(False)


def draw_ellipse(ax: Axes, mean: np.ndarray, covariance: np.ndarray, **style: Any) -> None:
    """Draw the ellipse at two standard deviations."""
    variances, axes = np.linalg.eigh(covariance)
    width, height = 4 * np.sqrt(np.maximum(variances, 0))
    ax.add_patch(Ellipse(tuple(mean), width, height, angle=np.degrees(np.arctan2(*axes[::-1, 0])), fill=False, **style))
