"""The commands for phoneticians: tokens, speakers, decoding and evidence."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest

from moejax.speech.textgrid import Tier, read_textgrid
from moejax.speech.textgrid_writing import write_textgrid


@pytest.fixture
def table(vowels, tmp_path):
    vowels[["speaker", "vowel", "f1", "f2"]].to_csv(tmp_path / "vowels.csv", index=False)
    return tmp_path / "vowels.csv"


def test_predict_marks_a_mistracked_token_and_marginalizes_a_missing_formant(run_command, table, tmp_path):
    assert run_command("fit", table, "--target", "vowel", "-o", tmp_path / "m")[0] == 0
    (tmp_path / "new.csv").write_text("vowel,f1,f2\nAE,1900,2900\nAE,760,1900\nIY,760,1900\n,,2900\nIY,,\n")
    _, stdout, _ = run_command("predict", tmp_path / "m", tmp_path / "new.csv", "--target", "vowel")
    result = pd.read_csv(io.StringIO(stdout))
    assert result.outlier[:4].tolist() == [True, False, True, False]
    assert result.predicted[3] == "IY" and pd.isna(result.predicted[4])


def test_normalize_and_measure(run_command, table, vowels, tmp_path):
    result = pd.read_csv(io.StringIO(run_command("normalize", table)[1]))
    by_speaker = vowels.f1.groupby(vowels.speaker)
    np.testing.assert_allclose(
        result.f1_normalized, (vowels.f1 - by_speaker.transform("mean")) / by_speaker.transform("std")
    )
    assert result.vowel.tolist() == vowels.vowel.tolist()
    vowels[["vowel", "f1", "f2", "category"]].to_csv(table, index=False)
    options = (
        "--speaker",
        "category",
        "--pair",
        "AA,AO",
        "--pair",
        "IY,AA",
        "--resamples",
        50,
        "--out",
        tmp_path / "out",
    )
    assert run_command("measure", table, "--target", "vowel", *options)[0] == 0
    overlap = pd.read_csv(tmp_path / "out/overlap.csv").groupby("first").pillai
    assert overlap.size().tolist() == [3, 3] and overlap.max().AA < 0.9 < overlap.min().IY
    assert (tmp_path / "out/speakers.png").exists()


@pytest.mark.slow
def test_evaluate_shows_what_adapting_changes_and_export_writes_the_speaker(run_command, table, tmp_path):
    options = "--target", "vowel", "--adapt-rows", 3, "--folds", 2, "--out", tmp_path / "out"
    status, stdout, _ = run_command("evaluate", table, *options)
    predictions, speakers = (pd.read_csv(tmp_path / f"out/{name}.csv") for name in ("predictions", "speakers"))
    accuracy = 100 * predictions[["unadapted", "without_labels", "with_labels"]].eq(predictions.truth, axis=0)
    change = (accuracy.with_labels - accuracy.unadapted).groupby(predictions.speaker).mean()
    assert status == 0 and f"{change.mean():.1f} ± {change.sem():.1f}" in stdout and change.mean() > 5
    assert len(speakers) == 76 and accuracy.without_labels.mean() > accuracy.unadapted.mean() + 5
    assert predictions.truth.tolist() == pd.read_csv(table).vowel[predictions.row - 1].tolist()

    run_command("fit", table, "--target", "vowel", "-o", tmp_path / "m")
    assert run_command("export", tmp_path / "m")[0] == 2
    run_command("adapt", tmp_path / "m", table, "--target", "vowel", "-o", tmp_path / "a")
    exported = pd.read_csv(io.StringIO(run_command("export", tmp_path / "a")[1]))
    assert exported.speaker.nunique() == 76 and set(exported.quantity) == {"vector", "mean_transforms"}


@pytest.mark.slow
def test_recordings_are_decoded_into_a_copy_of_their_textgrid_and_aligned(run_command, corpus, tmp_path):
    model, audio, source = tmp_path / "m", tmp_path / "take.wav", corpus / "TRAIN/DR1/MAAA0/SI1"
    assert run_command("fit", corpus, "--target", "phone", "-o", model)[0] == 0
    shutil.copy(source.with_suffix(".WAV"), audio)
    phones = [line.split()[2] for line in source.with_suffix(".PHN").read_text().splitlines()]
    intervals = [(round(0.15 * i, 2), round(0.15 * (i + 1), 2), phone) for i, phone in enumerate(phones)]
    tiers = [Tier("phones", True, intervals, 0, 1.5), Tier("tones", False, [(0.3, 0.3, "H*")], 0, 1.5)]
    write_textgrid(tmp_path / "take.TextGrid", tiers)

    assert run_command("predict", model, audio, "-o", tmp_path / "out.csv")[0] == 0
    *kept, predicted = read_textgrid(tmp_path / "out.predicted.TextGrid")
    merged = [phone for phone, previous in zip(phones, [None, *phones], strict=False) if phone != previous]
    assert kept == tiers and [label for *_, label in predicted.items] == merged
    rows = pd.read_csv(io.StringIO(run_command("predict", model, audio, "--intervals")[1]))
    assert rows.label.tolist() == rows.predicted.tolist() == phones
    assert run_command("align", model, audio, "--phones", " ".join(merged), "-o", tmp_path / "a.TextGrid")[0] == 0
    aligned = [item for item in read_textgrid(tmp_path / "a.TextGrid")[2].items if item[2]]
    np.testing.assert_allclose([item[0] for item in aligned[1:]], [item[0] for item in predicted.items[1:]], 0, 0.021)
    assert "never saw: ['xx']" in run_command("align", model, audio, "--phones", "s xx")[2]
    assert "phone error rate" in run_command("evaluate", corpus, "--target", "phone", "--folds", 2)[1]
