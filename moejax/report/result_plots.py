"""Plots of scores, curves and regressions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from moejax.report.style import SEQUENTIAL_COLORMAP, escape_text, get_color, get_marker, prepare_axes
from moejax.speech.audio import SAMPLE_RATE, read_audio


def adaptation_curve(
    runs: pd.DataFrame, amount: str = "seconds", score: str = "accuracy", *, ax: Axes | None = None
) -> Axes:
    """Plot the mean score with its standard error against the amount of adaptation data, for each `method`."""
    ylabel = "frames correct (%)" if score == "accuracy" else score
    ax = prepare_axes(ax, xlabel="adaptation speech (s)" if amount == "seconds" else amount, ylabel=ylabel)
    for index, (method, rows) in enumerate(
        runs.groupby("method", sort=False) if "method" in runs else [("adapted", runs)]
    ):
        scores = rows.groupby(amount)[score].agg(["mean", "sem"])
        ax.errorbar(
            scores.index,
            scores["mean"],
            scores["sem"],
            color=get_color(index),
            marker=get_marker(index),
            capsize=3,
            label=escape_text(method),
        )
    ax.legend()
    return ax


def learning_curves(curves: Sequence[Any], *, ax: Axes | None = None) -> Axes:
    """Plot each run's loss and their median, from `Solution.loss_history` or several models' `loss_curve_`."""
    ax = prepare_axes(ax, xlabel="evaluations", ylabel="loss per row (nats)", xscale="log")
    table = pd.DataFrame([np.asarray(curve) for curve in curves]).T.dropna(how="all")
    table.index += 1
    ax.plot(table, color=get_color(4), lw=0.7, alpha=0.6)
    ax.plot(table.ffill().median(axis=1), color=get_color(6), lw=2, label=f"median of {len(curves)}")
    ax.legend()
    return ax


def confusion(truth: Any, predicted: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the percentage of each true class that received each prediction."""
    classes = np.unique(np.r_[np.asarray(truth), np.asarray(predicted)])
    percentages = 100 * pd.crosstab(np.asarray(truth), np.asarray(predicted), normalize="index")
    percentages = percentages.reindex(index=classes, columns=classes, fill_value=0)
    ax = prepare_axes(ax, xlabel="predicted", ylabel="true")
    ax.figure.colorbar(
        ax.imshow(percentages, cmap=SEQUENTIAL_COLORMAP, vmin=0, vmax=100), ax=ax, label="percentage of the true class"
    )
    names, size = [escape_text(name) for name in classes], min(9, 300 / len(classes))
    ax.set_xticks(range(len(names)), names, rotation=90, size=size)
    ax.set_yticks(range(len(names)), names, size=size)
    for (row, column), percentage in np.ndenumerate(percentages) if len(names) <= 15 else ():
        if percentage >= 0.5:
            ax.text(
                column,
                row,
                f"{percentage:.0f}",
                ha="center",
                va="center",
                size=8,
                color="black" if percentage > 50 else "white",
            )
    return ax


def regression(
    model: Any, X: pd.DataFrame, y: Any, column: Any = None, coverage: float = 0.9, *, ax: Axes | None = None
) -> Axes:
    """Plot a one-output mixture along `column`: each expert's mean, the predictive interval and, below, the gate."""
    column = X.columns[0] if column is None else column
    ax = prepare_axes(ax, xlabel=column, ylabel=getattr(y, "name", None) or "y")
    order = np.argsort(X[column].to_numpy())[:: 1 + len(X) // 2000]
    X, y = X.iloc[order], np.asarray(y)[order]
    feature, best_expert, means = X[column], model.responsibilities(X, y).argmax(1), model.predict_experts(X)
    ax.fill_between(
        feature,
        *model.predict_interval(X, coverage),
        color="grey",
        alpha=0.18,
        lw=0,
        label=f"{coverage:.0%} interval",
    )
    for expert in range(model.n_experts_):
        ax.scatter(
            feature[best_expert == expert],
            y[best_expert == expert],
            s=10,
            color=get_color(expert),
            marker=get_marker(expert),
            lw=0,
        )
        ax.plot(feature, means[:, expert], color=get_color(expert), label=f"expert {expert}")
    ax.set_ylim(y.min() - 0.35 * np.ptp(y), y.max() + 0.05 * np.ptp(y))
    strip = ax.inset_axes((0, 0, 1, 0.16), sharex=ax, ylim=(0, 1), yticks=[0, 1], ylabel="gate")
    strip.stackplot(feature, model.gate_proba(X).T, colors=[get_color(i) for i in range(model.n_experts_)], alpha=0.7)
    strip.tick_params(labelbottom=False)
    strip.yaxis.tick_right()
    strip.yaxis.set_label_position("right")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)
    return ax


def selection(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot the criteria of a `sweep` against the size: BIC for each covariance type, or else all three."""
    size = "n_experts" if "n_experts" in table else "n_components"
    by_type = "covariance_type" in table and table.covariance_type.nunique() > 1
    lines = (
        table.pivot(index=size, columns="covariance_type", values="bic")
        if by_type
        else table.set_index(size)[["aic", "bic", "icl"]]
    )
    ax = prepare_axes(
        ax, xlabel=size.removeprefix("n_"), ylabel=f"{'BIC' if by_type else 'criterion'} (lower is better)"
    )
    for index, (name, values) in enumerate(lines.sort_index().items()):
        ax.plot(values, color=get_color(index), marker=get_marker(index), label=name if by_type else name.upper())
    ax.set_xticks(lines.index)
    ax.legend()
    return ax


def spectrogram(audio: str | Path, times: Any, truth: Any, predicted: Any, *, ax: Axes | None = None) -> Axes:
    """Plot a recording under two strips: the true label, if any, and the predicted one at each of `times`."""
    ax, times = prepare_axes(ax, xlabel="time (s)", ylabel="frequency (Hz)"), np.asarray(times)
    with np.errstate(divide="ignore"):
        image = ax.specgram(
            read_audio(Path(audio))[0], NFFT=128, Fs=SAMPLE_RATE, noverlap=96, pad_to=512, cmap="Greys"
        )[3]
    image.set_clim(image.get_clim()[1] - 70, image.get_clim()[1])
    strips = {
        name: np.asarray(labels, str)
        for name, labels in (("predicted", predicted), ("true", truth))
        if labels is not None
    }
    classes = np.unique(np.concatenate(list(strips.values())))
    for level, labels in enumerate(strips.values()):
        starts, bottom = np.flatnonzero(np.r_[True, labels[1:] != labels[:-1]]), 8100 + 1100 * level
        for start, end, label in zip(times[starts], np.r_[times[starts[1:]], times[-1]], labels[starts], strict=True):
            ax.barh(
                bottom,
                end - start,
                1000,
                start,
                align="edge",
                color=get_color(int(np.searchsorted(classes, label))),
                alpha=0.6,
            )
            if end - start > times[-1] / 70:
                ax.text(
                    (start + end) / 2,
                    bottom + 500,
                    escape_text(label[:3]),
                    ha="center",
                    va="center",
                    size=7,
                    rotation=90,
                )
    ax.set_yticks(
        [*range(0, 8000, 2000), *(8600 + 1100 * np.arange(len(strips)))],
        [*map(str, range(0, 8000, 2000)), *strips],
    )
    ax.set_ylim(0, 8100 + 1100 * len(strips))
    return ax


def plot_table_errors(runs: pd.DataFrame, published: dict, column: str, *, ax: Axes | None = None) -> Axes:
    """Plot one of Nowlan and Hinton's tables: our mean errors beside any `published` ones, keyed by inputs."""
    ax, inputs = prepare_axes(ax, xlabel="error (%)"), list(runs.inputs.unique())
    series = {
        f"1991 {system}": pd.DataFrame([published[name][i] for name in inputs])
        for i, system in enumerate(("mixture", "network") if published else ())
    }
    for (recipe, system), rows in runs.groupby(["recipe", "system"]):
        series[f"our {recipe} {system}"] = rows.groupby("inputs")[column].agg(["mean", "sem"]).reindex(inputs)
    for index, (name, values) in enumerate(series.items()):
        heights = np.arange(len(inputs)) + 0.12 * (index - len(series) / 2)
        means, errors = values.to_numpy().T
        ax.errorbar(
            means,
            heights,
            xerr=errors,
            ls="",
            color=get_color(index // 2),
            marker=get_marker(index % 2),
            mfc="white" if index % 2 else None,
            label=name,
        )
    ax.set_yticks(range(len(inputs)), inputs)
    ax.yaxis.set_inverted(True)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return ax
