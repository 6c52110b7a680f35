"""Model files. Those in `released/models_v1` were written by format 1, and must never be written again."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from sklearn.base import clone

import moejax

FIXTURES = Path(__file__).parents[1] / "released/models_v1"
VOWELS = moejax.datasets.peterson_barney()
KINDS = {
    "mixture": (moejax.GaussianMixture(3), ["f1", "f2"], None, "score_samples"),
    "classifier": (
        moejax.MixtureOfExpertsClassifier(group_column="speaker"),
        ["f1", "f2", "category", "speaker"],
        "vowel",
        "predict_proba",
    ),
    "regressor": (moejax.MixtureOfExpertsRegressor(), ["f1", "f2"], "f3", "predict"),
    "network": (
        moejax.GaussianNetworkClassifier(group_column="speaker"),
        ["f1", "f2", "speaker"],
        "vowel",
        "predict_proba",
    ),
    "normaliser": (
        moejax.SpeakerNormaliser(group_column="speaker"),
        ["f1", "f2", "speaker"],
        None,
        "transform",
    ),
}


def fit_model(kind):
    estimator, columns, target, _ = KINDS[kind]
    X, y = VOWELS[columns], VOWELS[target or "vowel"]
    model = clone(estimator).fit(X[20:], y[20:])
    return model.adapt(X[:6], y[:6]) if target == "vowel" else model


def compute_outputs(kind, model):
    return getattr(model, KINDS[kind][3])(VOWELS[KINDS[kind][1]][:40])


@pytest.mark.parametrize("kind", KINDS)
def test_predictions_are_identical_after_loading(kind, tmp_path):
    model = fit_model(kind)
    moejax.save(model, tmp_path / "model")
    loaded = moejax.load(tmp_path / "model")
    np.testing.assert_array_equal(compute_outputs(kind, loaded), compute_outputs(kind, model))
    assert loaded.get_params() == model.get_params() and vars(loaded).keys() >= {
        name for name in vars(model) if name[0] != "_"
    }
    if kind == "regressor":
        pd.testing.assert_frame_equal(loaded.summary(), model.summary())


@pytest.mark.parametrize("kind", KINDS)
def test_version_1_files_still_open(kind):
    expected = safetensors.numpy.load_file(FIXTURES / "outputs.safetensors")[kind]
    np.testing.assert_allclose(compute_outputs(kind, moejax.load(FIXTURES / f"{kind}.moejax")), expected, 1e-7, 1e-9)


def test_bad_files_get_clear_errors(tmp_path):
    whole = (FIXTURES / "mixture.moejax").read_bytes()
    for contents, cause in [
        (whole[:-9], "truncated"),
        (b"speaker,f1\n", "not a moejax model"),
        (safetensors.numpy.save({"a": np.zeros(1)}), "not a moejax model"),
        (whole.replace(b'"version":"1"', b'"version":"9"'), "upgrade moejax"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "damaged"),
    ]:
        (tmp_path / "model").write_bytes(contents)
        with pytest.raises(ValueError, match=cause):
            moejax.load(tmp_path / "model")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError("disk full")

    (tmp_path / "model").write_text("old")
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        moejax.save(moejax.load(FIXTURES / "mixture.moejax"), tmp_path / "model")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_header_with_another_dtype_is_refused(version, tmp_path):
    path = tmp_path / "model"
    if version == 1:
        path.write_bytes((FIXTURES / "mixture.moejax").read_bytes())
    else:
        moejax.save(moejax.load(FIXTURES / "mixture.moejax"), path)
    path.write_bytes(path.read_bytes().replace(b'"F64"', b'"I64"', 1))
    with pytest.raises(ValueError, match="damaged"):
        moejax.load(path)


def test_datetime_labels_survive(tmp_path):
    X, y = VOWELS[["f1", "f2"]], np.datetime64("2020-01-01") + VOWELS.vowel.factorize()[0].astype("timedelta64[D]")
    model = moejax.GaussianNetworkClassifier(1).fit(X, y)
    moejax.save(model, tmp_path / "model")
    np.testing.assert_array_equal(moejax.load(tmp_path / "model").predict(X), model.predict(X), strict=True)


def test_saving_writes_through_a_symlink_and_keeps_the_mode(tmp_path):
    (tmp_path / "target").touch(0o600)
    (tmp_path / "link").symlink_to("target")
    moejax.save(moejax.load(FIXTURES / "mixture.moejax"), tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").stat().st_mode & 0o777 == 0o600
    assert moejax.load(tmp_path / "target").n_components == 3
