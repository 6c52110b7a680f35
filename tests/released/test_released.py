"""Today's code against the outputs and files that version 0.1.0 produced."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import moejax
from tests.released import cases

DIRECTORY = Path(__file__).parent
EXPECTED = safetensors.numpy.load_file(DIRECTORY / "outputs_v1.safetensors")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_fits_from_explicit_starts_match_to_rounding():
    for name, outputs in cases.compute_deterministic_outputs():
        np.testing.assert_allclose(outputs, EXPECTED[f"deterministic.{name}"], 1e-6, 1e-8, err_msg=name)


@pytest.mark.slow
def test_seeded_scores_are_no_worse():
    scores = pd.DataFrame([dict(cases.compute_seeded_scores(seed)) for seed in range(3)])
    for name, values in scores.items():
        expected = EXPECTED[f"seeded.{name}"]
        assert values.mean() > expected.mean() - 3 * expected.std() - 0.005, name


@pytest.mark.parametrize(
    "name", ["custom_modules", "hidden_gate", "grouped_regressor", "poisson_regressor", "network_with_units"]
)
def test_a_version_1_model_predicts_as_before_and_after_saving_again(name, tmp_path):
    model = moejax.load(DIRECTORY / f"models_v1/{name}.moejax", **cases.get_modules(name))
    moejax.save(model, tmp_path / "model")
    for each in (model, moejax.load(tmp_path / "model", **cases.get_modules(name))):
        np.testing.assert_allclose(cases.predict_stored_model(each), EXPECTED[f"stored.{name}"], 1e-6, 1e-8)


@pytest.mark.parametrize("name", ["command", "recordings_paper", "recordings_wide"])
def test_a_version_1_model_from_the_command_predicts_as_before(name, run_command, corpus, vowels, tmp_path):
    vowels[:20].drop(columns="speaker").to_csv(tmp_path / "vowels.csv", index=False)
    source = tmp_path / "vowels.csv" if name == "command" else corpus / "TRAIN/DR1/MAAA0/SI1.WAV"
    status, _, stderr = run_command("predict", DIRECTORY / f"models_v1/{name}.moejax", source, "-o", tmp_path / "p.csv")
    assert status == 0, stderr
    probabilities = pd.read_csv(tmp_path / "p.csv").filter(regex="^p_")
    np.testing.assert_allclose(probabilities, EXPECTED[f"stored.{name}"], atol=1e-3)


def test_a_directory_with_a_version_1_checkpoint_works_and_keeps_it(vowels, tmp_path):
    shutil.copy(DIRECTORY / "checkpoint_v1.sqlite", tmp_path / "finished.sqlite")
    arguments = moejax.GaussianMixture(2), vowels[["f1", "f2"]]
    results = moejax.cross_validate(*arguments, out=tmp_path)
    pd.testing.assert_series_equal(results.test_score, moejax.cross_validate(*arguments).test_score)
    assert (tmp_path / "finished.sqlite").read_bytes() == (DIRECTORY / "checkpoint_v1.sqlite").read_bytes()


@pytest.mark.parametrize("name", ["models", "fitting", "batch", "procedures"])
def test_the_removed_packages_fail_at_import(name):
    with pytest.raises(ImportError):
        __import__(f"moejax.{name}")
