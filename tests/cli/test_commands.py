"""`fit`, `evaluate`, `adapt` and `predict`."""

import io
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import soundfile

import moejax
from moejax import speech


@pytest.fixture
def table(vowels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = (
        vowels[vowels.speaker > 1]
        .drop(columns=["f0", "f3"])
        .assign(n=range(1500), code=lambda t: t.vowel.factorize()[0])
    )
    saved.loc[25, "f2"] = np.nan
    saved.to_csv("vowels.csv", index=False)
    return "vowels.csv"


def test_fit_adapt_and_predict_across_differently_named_tables(run_command, table, vowels):
    status, _, stderr = run_command("fit", table, "--target", "Vowel", "-o", "model")
    assert status == 0 and "Features: f1, f2." in stderr and "Left out" not in stderr  # F1 is enough.
    assert "category (text), n (row number), code (the target's twin)" in stderr
    new = (
        vowels[:20]
        .rename(columns={"f1": "low", "f2": "high"})
        .drop(columns="speaker")
        .replace({"vowel": {"IY": "fleece"}})
    )
    new.to_csv("new.csv", index=False)
    matching = ["new.csv", "--rename", "low=f1,high=f2"]
    assert "never saw: ['fleece']" in run_command("adapt", "model", *matching, "--target", "vowel", "-o", "adapted")[2]
    status, _, stderr = run_command(
        "adapt", "model", *matching, "--target", "vowel", "--map", "fleece=IY", "-o", "adapted"
    )
    assert status == 0 and "taken as one speaker" in stderr

    new.loc[1, "low"], new.loc[3, ["low", "high"]], new.loc[5, ["low", "high"]] = np.nan, np.nan, [0.5, 1.9]
    new.to_csv("new.csv", index=False)
    predictions, plain = (
        pd.read_csv(io.StringIO(run_command("predict", name, *matching, "--map", "IY=fleece")[1]))
        for name in ("adapted", "model")
    )
    assert predictions.vowel.tolist() == new.vowel.tolist() and (predictions.predicted == predictions.vowel).sum() >= 17
    assert np.flatnonzero(predictions.predicted.isna()).tolist() == [3]  # Row 1 is predicted from its other formant.
    assert np.flatnonzero(predictions.far_from_training).tolist() == [5]
    np.testing.assert_allclose(predictions.filter(like="p_").dropna().sum(axis=1), 1)
    assert not np.allclose(predictions.p_EH.dropna(), plain.p_EH.dropna(), atol=0.01)


def test_evaluate_holds_out_speakers(run_command, table, tmp_path):
    status, stdout, _ = run_command(
        "evaluate", table, "--target", "vowel", "--model", "experts", "--folds", 3, "--out", "out"
    )
    runs = pd.read_csv("out/runs.csv")
    assert status == 0 and "speakers held out" in stdout and "commonest class" in stdout and "\nER " in stdout
    assert (
        len(runs) == 3 and 68 < runs.test_score.mean() < 82 and runs.baseline_score.mean() == pytest.approx(10, abs=0.1)
    )
    assert {"confusion.png", "vowels.png", "tables.md", "tables.tex"} <= {
        file.name for file in (tmp_path / "out").iterdir()
    }


def test_a_regression_prints_coefficients_and_predicts_intervals(run_command, table):
    options = [table, "--target", "f1", "--features", "f2", "--model", "regression", "--gate-features", ""]
    assert "std_error" in run_command("fit", *options, "-o", "model")[1]
    assert run_command("predict", "model", table, "-o", "found.csv")[0] == 0
    predictions = pd.read_csv("found.csv")
    assert len(predictions) == 1500 and predictions.f1.between(predictions.low_95, predictions.high_95).mean() > 0.9
    assert "training mean" in run_command("evaluate", *options, "--test", table, "--out", "out")[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit vowels.csv --target vowl -o m", "did you mean 'vowel'"),
        ("fit vowels.csv --target code -o m", "--model"),
        ("fit vowels.csv --target vowel -o ./vowels.csv", "is an input"),
        ("fit vowels.csv --target vowel --features f1,vowel -o m", "cannot also be a feature"),
        ("fit vowels.csv --target vowel --family poisson -o m", "--family does not apply"),
        ("fit absent.csv --target vowel -o m", "absent.csv does not exist"),
        ("predict vowels.csv vowels.csv", "not a moejax model"),
    ],
)
def test_mistakes_are_one_line_and_write_nothing(run_command, table, tmp_path, line, cause):
    before = (tmp_path / table).read_bytes()
    status, _, stderr = run_command(*line.split())
    assert status == 2 and cause in stderr.splitlines()[-1]
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


@pytest.mark.slow
def test_recordings_from_fit_to_textgrid(run_command, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    speaker = corpus / "TRAIN/DR1/MAAA0"
    assert run_command("fit", corpus, "--target", "broad", "--front-end", "paper", "-o", "model")[0] == 0
    assert run_command("adapt", "model", speaker, "--target", "phone", "-o", "adapted")[0] == 0
    assert list(moejax.load("adapted").voices_) == ["dr1-maaa0"]
    assert run_command("predict", "adapted", speaker / "SI1.WAV", "-o", "frames.csv")[0] == 0
    times = pd.read_csv("frames.csv").time.to_numpy()
    truth = speech.map_phones(speech.read_alignment(speaker / "SI1.PHN").at(times))
    assert np.mean(speech.read_alignment("frames.predicted.TextGrid").at(times) == truth) > 0.9
    assert run_command("predict", "adapted", speaker / "SI1.WAV", "-o", speaker / "SI1.PHN")[0] == 2
    assert (
        "speakers held out"
        in run_command("evaluate", corpus, "--target", "broad", "--front-end", "paper", "--folds", 2)[1]
    )


def read_output(stdout):
    return pd.read_csv(io.StringIO(stdout), dtype=str, keep_default_na=False)


def test_input_without_a_speaker_takes_the_only_adaptation_or_needs_a_name(run_command, table, vowels):
    run_command("fit", table, "--target", "vowel", "-o", "model")
    for name, rows in (("one", vowels[:20]), ("two", vowels[:40]), ("anonymous", vowels[:20].drop(columns="speaker"))):
        rows.to_csv(f"{name}.csv", index=False)
        run_command("adapt", "model", f"{name}.csv", "--target", "vowel", "-o", name)
    expected = read_output(run_command("predict", "one", "one.csv")[1]).filter(regex="^p_")
    _, stdout, stderr = run_command("predict", "one", "anonymous.csv")
    pd.testing.assert_frame_equal(read_output(stdout).filter(regex="^p_"), expected)
    assert "adaptation to 1 of 1 speakers: 1" in stderr
    status, _, stderr = run_command("predict", "two", "anonymous.csv")
    assert status == 2 and "--speaker-name" in stderr
    assert run_command("predict", "two", "anonymous.csv", "--speaker-name", "2")[0] == 0


def test_labels_and_cells_survive_predict_and_adapt(run_command, table, vowels):
    rows = vowels[["speaker", "vowel", "f1", "f2"]].replace({"vowel": {"UH": "@U", "AA": "?"}}).astype({"speaker": str})
    rows = rows.assign(speaker=rows.speaker.replace({"1": "1.1", "2": "1.10"}), note="1.50")
    rows.to_csv("sampa.csv", index=False)
    assert "76 speakers" in run_command("fit", "sampa.csv", "--target", "vowel", "-o", "model")[2]
    run_command("predict", "model", "sampa.csv", "-o", "out.csv")
    written = pd.read_csv("out.csv", dtype=str)
    assert set(written.note) == {"1.50"} and {"'@U", "?"} <= set(written.predicted) and "1.10" in set(written.speaker)
    assert run_command("adapt", "model", "out.csv", "--target", "predicted", "-o", "adapted")[0] == 0


def test_fave_output_needs_only_a_target_and_where_filters(run_command, table, vowels):
    fave = pd.DataFrame({"name": vowels.speaker.map("p{}".format), "vowel": vowels.vowel, "F1": vowels.f1})
    fave = fave.assign(F2=vowels.f2, F3="None", stress=np.arange(1520) % 2, t=np.arange(1520) / 7, B1="oops")
    fave.loc[:700, "B1"] = "80.5"
    fave.to_csv("fave.txt", sep="\t", index=False)
    status, _, stderr = run_command("fit", "fave.txt", "--target", "vowel", "--where", "stress=1", "-o", "model")
    assert status == 0 and "Features: F1, F2." in stderr and "760 of 1,520" in stderr and "76 speakers" in stderr


def test_joined_new_fave_outputs_keep_their_speakers(run_command, table, vowels):
    rows = vowels[["vowel", "f1", "f2"]].assign(file_name=vowels.speaker.map("rec{}".format), speaker_num=1)
    rows.to_csv("joined.csv", index=False)
    assert "76 speakers" in run_command("fit", "joined.csv", "--target", "vowel", "-o", "model")[2]


def test_evaluating_formant_tracks_does_not_leak(run_command, table, rng):
    token = np.arange(1500) // 10
    tracks = pd.DataFrame(
        500 + 50 * rng.normal(size=(150, 2))[token] + rng.normal(size=(1500, 2)), columns=["F1", "F2"]
    )
    tracks = tracks.assign(token=token, time=np.arange(1500) / 100, vowel=np.where(token < 75, "a", "b"))
    tracks.to_csv("tracks.csv", index=False)
    assert run_command("evaluate", "tracks.csv", "--target", "vowel", "--out", "out")[0] == 0
    assert pd.read_csv("out/runs.csv").test_score.mean() < 65


@pytest.mark.slow
def test_a_class_of_one_speaker_does_not_abort_an_evaluation(run_command, table, vowels):
    rows = vowels[:80].assign(vowel=lambda rows: rows.vowel.mask(rows.index < 14, "rare"))
    rows.to_csv("rare.csv", index=False)
    status, _, stderr = run_command(
        "evaluate", "rare.csv", "--target", "vowel", "--folds", 2, "--adapt-rows", 10, "--out", "out"
    )
    assert status == 0, stderr
    assert pd.read_csv("out/runs.csv").n_unseen.sum() > 0


def test_a_model_replaces_only_a_model_and_a_fifo_is_written_through(run_command, table, tmp_path):
    (tmp_path / "notes.csv").write_text("a,b\n")
    assert run_command("fit", table, "--target", "vowel", "-o", "notes.csv")[0] == 2
    assert (tmp_path / "notes.csv").read_text() == "a,b\n"
    run_command("fit", table, "--target", "vowel", "-o", "model")
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as pool:
        text = pool.submit((tmp_path / "pipe").read_text)
        assert run_command("predict", "model", table, "-o", "pipe")[0] == 0
    assert text.result().count("\n") == 1501 and (tmp_path / "pipe").is_fifo()


@pytest.mark.slow
def test_silence_hiss_narrow_audio_and_another_session(run_command, corpus, tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    _, _, stderr = run_command("fit", corpus, "--target", "broad", "--front-end", "paper", "-o", "model")
    assert "Found 4 speakers" in stderr and "16 recordings" in stderr and "24.0 s labelled" in stderr
    for level in (0, 1e-4):
        soundfile.write("quiet.wav", level * rng.normal(size=16000), 16000)
        assert set(read_output(run_command("predict", "model", "quiet.wav")[1]).predicted) == {"silence"}
    soundfile.write("phone.wav", rng.normal(size=8000) / 9, 8000)
    status, _, stderr = run_command("predict", "model", "phone.wav")
    assert status == 2 and "4 kHz" in stderr and "8 kHz" in stderr
    for day in ("mon", "tue"):
        shutil.copytree(corpus / "TRAIN/DR1/MAAA0", day)
    (tmp_path / "mon/SA1.PHN").write_text(
        (tmp_path / "mon/SA1.PHN").read_text().replace("iy", "IY1").replace("h#", "{NS}")
    )
    assert run_command("adapt", "model", "mon/SA1.WAV", "--target", "phone", "-o", "adapted")[0] == 0
    assert "Using the model's adaptation" in run_command("predict", "adapted", "tue/SX1.WAV")[2]


@pytest.mark.slow
def test_adaptation_rows_of_recordings_are_whole_utterances(corpus):
    frames = speech.load_frames(corpus, "paper")
    model = moejax.GaussianNetworkClassifier(1, "speaker")
    results = moejax.cross_validate(model, frames.X, frames.index.phone, cv=2, adapt_rows=10)
    assert results.n_test.sum() == 4 * 3 * 150
