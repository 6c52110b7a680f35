"""The Peterson-Barney data and `moejax reproduce nowlan`."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from moejax import datasets
from moejax.experiments import nowlan
from moejax.experiments.nowlan.config import RECIPES
from moejax.experiments.nowlan.data import VowelData, load_vowels
from moejax.experiments.nowlan.published import SYSTEMS
from moejax.experiments.nowlan.recipes import Cell
from moejax.experiments.nowlan.scoring import score_simulation
from moejax.experiments.nowlan.simulation import simulate
from moejax.experiments.nowlan.tables import list_runs
from moejax.report.nowlan import errors


def test_the_packaged_vowels_equal_watrouss_file(real_data, vowels):
    path = real_data / "formants/verified_pb.data"
    raw = [line.split() for line in path.read_text().splitlines() if line.strip()]
    np.testing.assert_array_equal(
        vowels[["speaker", "f0", "f1", "f2", "f3"]], [[float(v) for v in (r[1], *r[4:])] for r in raw]
    )
    assert vowels.vowel.tolist() == [r[3].lstrip("*") for r in raw]
    pd.testing.assert_frame_equal(datasets.read_peterson_barney(path)[vowels.columns], vowels)


def test_the_packaged_vowels_are_complete(vowels):
    assert (vowels.groupby(["speaker", "vowel"]).size() == 2).sum() == 760
    assert vowels.groupby("category").speaker.nunique().to_dict() == {"man": 33, "woman": 28, "child": 15}


@pytest.mark.slow
def test_table_4_from_the_command(run_command, tmp_path, vowels):
    status, stdout, _ = run_command(
        "reproduce", "nowlan", "--table", 4, "--recipe", "tuned", "--runs", 3, "--out", tmp_path
    )
    runs = pd.read_csv(tmp_path / "runs.csv")
    assert status == 0 and len(runs) == 30
    category = vowels.groupby("speaker").category.first()
    for inputs, speakers in zip(runs.inputs, runs.test_speakers, strict=True):
        counts = category[list(map(int, speakers.split()))].value_counts()[["man", "woman", "child"]]
        assert counts.tolist() == ([2, 2, 1] if inputs == "speaker" else [4, 3, 3])
    means = runs[runs.system == "mixture"].groupby("inputs").test_error.mean()
    assert means["range"] < 17 < means["formants"] < 30
    assert f"{means['range']:.1f} ±" in stdout and "12.8 ± 0.9" in stdout
    pair = [runs.query("inputs == 'range' and system == @system").test_error for system in SYSTEMS]
    assert errors(runs, 4).frame.p.iloc[-1] == f"{stats.ttest_rel(*pair).pvalue:.2g}"
    assert run_command("reproduce", "nowlan", "--table", 4, "--runs", 4, "--out", tmp_path)[0] == 2
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "runs.csv"), runs)


@pytest.mark.slow
def test_table_3_from_the_command(run_command):
    status, stdout, _ = run_command("reproduce", "nowlan", "--table", 3, "--runs", 3)
    percentages = np.array([line.split()[2:] for line in stdout.splitlines() if line.startswith("ours")], float)
    assert status == 0 and "purity" in stdout.lower()
    np.testing.assert_allclose(percentages.sum(0), 100, atol=0.6)


@pytest.mark.parametrize(
    "option", ["--table 5", "--runs 0", "--recipe best", "--seed -1", "--nope", "--table 3 --recipe tuned"]
)
def test_a_bad_option_is_one_line_and_status_2(run_command, option):
    status, stdout, error = run_command("reproduce", "nowlan", *option.split())
    assert (status, stdout, error.count("\n")) == (2, "", 1)
    assert error.startswith("error: ")


def simulate_cell(data, cell, compile_only=False, **settings):
    config = nowlan.Config(**{"runs": 1, "steps": 30} | settings)
    return simulate(data, cell, list_runs(config, cell), config, compile_only=compile_only)


@pytest.mark.parametrize(
    "cell",
    [Cell(4, inputs, "mixture", recipe) for inputs in ("speaker", "category+range") for recipe in RECIPES]
    + [Cell(4, "speaker", "network", "tuned")],
    ids=lambda cell: f"{cell.inputs}-{cell.system}-{cell.recipe}",
)
@pytest.mark.slow
def test_changing_test_labels_changes_no_prediction(cell, rng):
    data = load_vowels()
    original, table = simulate_cell(data, cell), data.table.copy()
    (is_test,) = original.is_test
    assert is_test.sum() == (5 * 17 if cell.is_new_speaker_test else 200)
    assert not set(table.speaker[is_test]) & set(table.speaker[original.is_training[0]])
    table.loc[is_test, "vowel"] = rng.permutation(table.vowel[is_test].to_numpy())
    np.testing.assert_array_equal(simulate_cell(VowelData(table, True), cell).predictions, original.predictions)


def test_the_paper_recipe_has_the_published_sizes():
    # Section 4: "almost 3600" parameters against "slightly more than 1200".
    data, cells = load_vowels(), [Cell(2, "range", system, "paper") for system in SYSTEMS]
    sizes = [score_simulation(data, cell, simulate_cell(data, cell)).parameters[0] for cell in cells]
    assert sizes == [10 * (25 * 3 + 10 * 26) + 5 * 5 + 10 * 6, 80 * 7 + 10 * 81]


def test_compiling_ahead_takes_one_step_and_leaves_nothing_to_compile(compilations):
    job = load_vowels(), Cell(4, "formants", "network", "paper")
    assert (simulate_cell(*job, compile_only=True, runs=20).solutions.n_evaluations == 1).all()
    compilations.clear()
    assert (simulate_cell(*job, runs=20).solutions.n_evaluations > 1).all()
    assert compilations == []


def test_the_replication_recipe_reaches_the_papers_speaker_mixture():
    runs = nowlan.reproduce(nowlan.Config(tables=[3], runs=3))
    assert runs.train_error.mean() < 6.0 and runs.purity.median() >= 70


def test_a_sweep_of_sigma_is_a_column_and_equals_separate_calls():
    config = nowlan.Config([3], ["paper"], runs=2, steps=10, dtype=np.float64)
    swept = nowlan.reproduce(config, sigma=[0.25, 0.5])
    assert swept.sigma.tolist() == [0.25, 0.25, 0.5, 0.5]
    np.testing.assert_allclose(swept.loss[2:], nowlan.reproduce(config, sigma=0.5).loss, 1e-6)


def test_other_data_are_modelled_without_published_figures(run_command, vowels, tmp_path):
    table = vowels[vowels.vowel.isin(["IY", "AE", "AO", "UW"]) & (vowels.speaker % 2 == 0)]
    table = table.assign(vowel=table.vowel.str.lower(), category=np.where(table.category == "man", "low", "high"))
    table.assign(f1=table.f1.mask(table.index % 50 == 0)).to_csv(tmp_path / "own.csv", index=False)
    arguments = "--data", tmp_path / "own.csv", "--table", 3, "--runs", 2, "--steps", 200, "--sigma", 0.3
    status, stdout, stderr = run_command("reproduce", "nowlan", *arguments, "--out", tmp_path)
    assert status == 0 and "84.4" not in stdout and "high" in stdout, stderr
    assert str((table.index % 50 == 0).sum()) in stdout + stderr
    assert pd.read_csv(tmp_path / "runs.csv").train_error.mean() < 5
