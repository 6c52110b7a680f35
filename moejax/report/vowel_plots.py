"""Plots in the vowel plane, with F2 falling to the right and F1 rising downwards as phoneticians draw it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
lazy from matplotlib import pyplot

from moejax.estimators.labels import format_labels
from moejax.report.style import (
    SEQUENTIAL_COLORMAP,
    draw_ellipse,
    draw_labels,
    escape_text,
    get_color,
    get_marker,
    prepare_axes,
)

_MAX_POINTS = 3000


def find_formant_pair(X: pd.DataFrame) -> list[str] | None:
    """Return the names of F1 and F2, if there is exactly one column of each."""
    names = sorted((name for name in X if name.lower()[:2] in ("f1", "f2")), key=str.lower)
    return names if [name[1] for name in names] == ["1", "2"] else None


def _get_axis_labels(X: pd.DataFrame, f1: str, f2: str) -> dict[str, str]:
    """Name the axes, with the unit where the values show that it is Hz."""
    low, high = X[[f1, f2]].median()
    is_positive = bool((X[[f1, f2]].min() >= 0).all())
    unit = " (Hz)" if is_positive and 150 < low < 1500 and 500 < high < 4000 else ""
    return {"xlabel": f"{f2.upper()}{unit}", "ylabel": f"{f1.upper()}{unit}"}


def _prepare_vowel_axes(ax: Axes | None, X: pd.DataFrame, f1: str, f2: str) -> Axes:
    ax = prepare_axes(ax, **_get_axis_labels(X, f1, f2))
    for limit, name in ((ax.set_xlim, f2), (ax.set_ylim, f1)):
        low, high = X[name].quantile([0.0005, 0.9995])
        limit(high + 0.04 * (high - low), low - 0.04 * (high - low))
    return ax


def _shade_regions(
    ax: Axes, X: pd.DataFrame, f1: str, f2: str, classify: Callable[[pd.DataFrame], np.ndarray], count: int
) -> None:
    """Color the plane by the index that `classify` returns, with any other column as in the first row."""
    f2_grid, f1_grid = np.meshgrid(np.linspace(*ax.get_xlim(), 250), np.linspace(*ax.get_ylim(), 250))
    grid = X.iloc[np.zeros(f2_grid.size, int)].assign(**{f1: f1_grid.ravel(), f2: f2_grid.ravel()})
    colormap = ListedColormap([get_color(i) for i in range(count)])
    ax.pcolormesh(
        f2_grid,
        f1_grid,
        classify(grid).reshape(f1_grid.shape),
        cmap=colormap,
        vmin=-0.5,
        vmax=count - 0.5,
        alpha=0.15,
        rasterized=True,
    )


def _draw_tokens(ax: Axes, points: np.ndarray, y: np.ndarray, vowels: pd.Index) -> tuple[list, list, list]:
    """Draw each vowel's complete tokens and ellipse. Return the texts, points and colors for `draw_labels`."""
    stride, is_complete, labels = 1 + len(y) // _MAX_POINTS, ~np.isnan(points).any(1), ([], [], [])  # type: ignore[var-annotated]
    for index, vowel in enumerate(vowels):
        tokens, color = points[(y == vowel) & is_complete], get_color(index)
        size, alpha = (7, 0.6 if len(vowels) <= 12 else 0.3) if len(y) > 200 else (25, 0.6)
        ax.scatter(
            tokens[::stride, 0], tokens[::stride, 1], s=size, color=color, marker=get_marker(index), alpha=alpha, lw=0
        )
        if len(tokens) > 2:
            draw_ellipse(ax, tokens.mean(0), np.cov(tokens.T), color=color, lw=1.0 if len(vowels) <= 12 else 0.5)
        for values, value in zip(labels, (vowel, tokens.mean(0), color), strict=True) if len(tokens) else ():
            values.append(value)
    return labels


def vowel_chart(
    X: pd.DataFrame, y: Any, model: Any = None, *, f1: str = "f1", f2: str = "f2", ax: Axes | None = None
) -> Axes:
    """Plot tokens with each vowel's two-sigma ellipse and, given a classifier, its decision regions."""
    ax, y = _prepare_vowel_axes(ax, X, f1, f2), np.asarray(y)
    vowels = pd.Index(np.unique(y if model is None else np.r_[y, model.classes_]))
    if model is not None:
        _shade_regions(ax, X, f1, f2, lambda grid: vowels.get_indexer(model.predict(grid)), len(vowels))
    draw_labels(ax, *_draw_tokens(ax, X[[f2, f1]].to_numpy(float), y, vowels), font_size=9 if len(vowels) <= 12 else 7)
    return ax


def speaker_charts(
    X: pd.DataFrame, y: Any, group_column: str = "speaker", *, f1: str = "f1", f2: str = "f2", figure: Any = None
) -> Figure:
    """Plot a vowel chart for each speaker, on shared axes. `figure` is an empty one to draw on."""
    y, speakers = np.asarray(y), X.groupby(group_column, observed=True).indices
    n_columns = int(np.ceil(len(speakers) ** 0.5))
    n_rows = -(-len(speakers) // n_columns)
    figure = figure or pyplot.figure(layout="constrained")
    figure.set_size_inches(4 * n_columns, 3.2 * n_rows)
    panels, labels, vowels = [], [], pd.Index(np.unique(y))
    for position, (speaker, rows) in enumerate(speakers.items(), 1):
        panels.append(_prepare_vowel_axes(figure.add_subplot(n_rows, n_columns, position), X, f1, f2))
        panels[-1].set_title(escape_text(speaker))
        labels.append(_draw_tokens(panels[-1], X[[f2, f1]].to_numpy(float)[rows], y[rows], vowels))
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for ax, panel_labels in zip(panels, labels, strict=True):
        draw_labels(ax, *panel_labels, font_size=7)
    return figure


def expert_regions(model: Any, X: pd.DataFrame, *, f1: str = "f1", f2: str = "f2", ax: Axes | None = None) -> Axes:
    """Plot the expert that the gate favors, for each token and over the plane."""
    ax, best_expert = _prepare_vowel_axes(ax, X, f1, f2), model.gate_proba(X).argmax(1)
    _shade_regions(ax, X, f1, f2, lambda grid: model.gate_proba(grid).argmax(1), model.n_experts_)
    for expert in np.unique(best_expert):
        points = X[[f2, f1]].to_numpy()[best_expert == expert][:: 1 + len(X) // _MAX_POINTS]
        ax.scatter(
            points[:, 0],
            points[:, 1],
            s=9,
            color=get_color(expert),
            marker=get_marker(expert),
            lw=0,
            label=f"expert {expert}",
        )
    ax.legend(markerscale=2)
    return ax


def expert_shares(mixing: np.ndarray, by: Any, *, ax: Axes | None = None) -> Axes:
    """Plot each expert's mean proportion, from `gate_proba` or `responsibilities`, of each vowel or speaker in `by`."""
    proportions = pd.DataFrame(mixing).groupby(np.asarray(by)).mean()
    ax = prepare_axes(ax, xlabel=getattr(by, "name", None) or "", ylabel="expert")
    image = ax.imshow(proportions.T, cmap=SEQUENTIAL_COLORMAP, vmin=0, vmax=1, aspect="auto")
    ticks = range(0, len(proportions), 1 + len(proportions) // 30)
    ax.set_xticks(
        ticks, [escape_text(proportions.index[i]) for i in ticks], rotation=90 if len(proportions) > 12 else 0
    )
    ax.set_yticks(range(proportions.shape[1]))
    ax.figure.colorbar(image, ax=ax, label="mean proportion")
    return ax


def adaptation(model: Any, X: pd.DataFrame, *, f1: str = "f1", f2: str = "f2", ax: Axes | None = None) -> Axes:
    """Plot a two-formant network's Gaussians before and after adaptation to the speaker of the tokens `X`."""
    speaker = None if model.group_column is None else format_labels(X[model.group_column])[0]
    before, after = model.outlines(), model.outlines("" if speaker is None else speaker)
    ax = prepare_axes(ax, **_get_axis_labels(X, f1, f2))
    for index, unit in enumerate(model.units_):
        for outlines, style in ((before, {"ls": "--", "lw": 0.8, "alpha": 0.7}), (after, {"lw": 1.8})):
            ax.plot(outlines[unit][f2], outlines[unit][f1], color=get_color(index), **style)
    tokens = ax.scatter(X[f2], X[f1], s=14, color="black", zorder=3)
    lines = [Line2D([], [], color="grey", ls=style) for style in ("--", "-")]
    ax.legend([*lines, tokens], ["before", "after", "tokens"], loc="lower right", fontsize="small")
    ax.xaxis.set_inverted(True)
    ax.yaxis.set_inverted(True)
    tops = [after[unit].nsmallest(1, f1)[[f2, f1]].to_numpy()[0] for unit in model.units_]
    draw_labels(ax, model.units_, tops, [get_color(index) for index in range(len(tops))])
    return ax
