"""The plots show what they say."""

import numpy as np

import moejax
from moejax import plots, speech
from moejax.report.style import create_offscreen_axes


def test_the_vowel_chart_is_reversed_and_draws_awkward_labels(vowels, tmp_path):
    ax = create_offscreen_axes()
    assert plots.vowel_chart(vowels, vowels.vowel.replace({"IY": r"$\oops{$"}), ax=ax) is ax
    assert ax.xaxis_inverted() and ax.yaxis_inverted() and (ax.get_xlabel(), ax.get_ylabel()) == ("F2 (Hz)", "F1 (Hz)")
    np.testing.assert_allclose(ax.patches[0].center, vowels[vowels.vowel == "IY"][["f2", "f1"]].mean())
    ax.figure.savefig(tmp_path / "chart.png")


def test_outlines_are_two_sigma_ellipses_in_hertz(vowels):
    X = vowels[["f1", "f2"]]
    outline = moejax.GaussianNetworkClassifier(1, covariance_prior=0).fit(X, vowels.vowel).outlines()["AE"]
    logs = np.log(X[vowels.vowel == "AE"])
    np.testing.assert_allclose(np.log(outline).max(), logs.mean() + 2 * logs.std(ddof=0), atol=1e-3)


def test_confusion_rows_are_true_classes():
    ax = plots.confusion(["a", "a", "b"], ["a", "b", "b"], ax=create_offscreen_axes())
    np.testing.assert_array_equal(ax.images[0].get_array(), [[50, 50], [0, 100]])


def test_the_spectrogram_has_a_bar_for_each_interval_of_a_label(corpus):
    recording, times = corpus / "TRAIN/DR1/MAAA0/SA1.WAV", np.arange(0.005, 1.5, 0.01)
    truth = speech.read_alignment(recording.with_suffix(".PHN")).at(times)
    ax = plots.spectrogram(recording, times, truth, ["iy"] * len(times), ax=create_offscreen_axes())
    assert len(ax.patches) == 2 + np.sum(truth[1:] != truth[:-1])
