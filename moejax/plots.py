"""Plots. Each takes optional matplotlib axes as `ax`, and returns the axes; `speaker_charts` is a figure."""

from moejax.report.result_plots import (
    adaptation_curve,
    confusion,
    learning_curves,
    regression,
    selection,
    spectrogram,
)
from moejax.report.vowel_plots import adaptation, expert_regions, expert_shares, speaker_charts, vowel_chart

__all__ = [
    "adaptation", "adaptation_curve", "confusion", "expert_regions", "expert_shares", "learning_curves",
    "regression", "selection", "speaker_charts", "spectrogram", "vowel_chart",
]  # fmt: skip
