"""`moejax reproduce bijl`."""

import numpy as np
import pandas as pd
import pytest

from moejax import speech
from moejax.experiments import bijl
from moejax.experiments.bijl.data import ExperimentData, get_sentence_types, select_speakers


@pytest.mark.slow
def test_the_command_never_tests_on_utterances_that_it_trained_or_adapted_on(
    run_command, corpus, tmp_path, monkeypatch
):
    fit, get_arguments, score = (
        ExperimentData.fit_model,
        ExperimentData.get_adaptation_arguments,
        ExperimentData.score_model,
    )
    used = {}

    def record_training(data, frames, **parameters):
        used["frames"] = frames.copy()
        return fit(data, frames, **parameters)

    def record_adaptation(data, model, frames, is_labelled=True):
        used["frames"] |= frames
        return get_arguments(data, model, frames, is_labelled)

    def check_and_score(data, model, frames, method, **settings):
        assert not set(data.utterance[frames]) & set(data.utterance[used["frames"]])
        return score(data, model, frames, method, **settings)

    monkeypatch.setattr(ExperimentData, "fit_model", record_training)
    monkeypatch.setattr(ExperimentData, "get_adaptation_arguments", record_adaptation)
    monkeypatch.setattr(ExperimentData, "score_model", check_and_score)
    status, stdout, stderr = run_command("reproduce", "bijl", "--corpus", corpus, "--out", tmp_path)
    assert status == 0, stderr
    runs = pd.read_csv(tmp_path / "runs.csv")
    assert set(runs.experiment) == {"1", "2", "3", "4", "held-out"} and {"none", "auto"} <= set(runs.method)
    assert "pool the dialects" in stdout and "65.9" in stdout and "switched off" in stdout
    assert runs.query("method == 'auto'").accuracy.mean() > 85
    sweep = runs.query("experiment == '2'")
    for method in ("ml", "ml-full"):
        never_adapted = sweep.accuracy[np.isinf(sweep.min_frames) & (sweep.method == method)]
        np.testing.assert_allclose(never_adapted, sweep.accuracy[sweep.method == "none"])


@pytest.mark.slow
def test_a_configuration_sets_the_sweep(corpus):
    runs = bijl.reproduce(corpus, bijl.Config(["2"], swept_min_frames=[7, 70]))
    assert set(runs.min_frames.dropna()) == {7, 70}


def test_a_dialect_can_be_selected(corpus):
    selection = select_speakers(corpus, "DR2")
    assert (selection.men, selection.speakers) == (["dr2-mbbb0"], ["dr2-fccc0", "dr2-mbbb0"])
    assert selection.other_men == ["dr1-maaa0", "dr3-mddd0"]


@pytest.mark.slow
def test_real_speech_is_recognized_better_after_adapting(real_data):
    utterances = speech.index_corpus(real_data / "timit-sample")
    assert len(utterances) == 160
    data = ExperimentData(speech.load_frames(utterances), get_sentence_types(utterances), "wide", "phones")
    speakers = sorted({utterance.speaker for utterance in utterances})
    model, test = data.fit_model(data.select_frames(speakers[4:], "sx", "si")), data.select_frames(speakers[:4], "si")
    adapted = model.adapt(*data.get_adaptation_arguments(model, data.select_frames(speakers[:4], "sa", "sx")))
    before, after = (data.score_model(each, test, "").accuracy.mean() for each in (model, adapted))
    assert after > max(45, before + 2)
