"""Decoding and aligning the TIMIT sample: `MOEJAX_TEST_DATA=... python benchmarks/decoding.py [SECTION]`."""

import os
import tempfile
from pathlib import Path

from common import measure_time, np, run_in_new_process, run_sections  # isort: skip
import jax
import pandas as pd
import soundfile
from threadpoolctl import threadpool_limits

import moejax
from moejax import hmm, speech
from moejax.training.gmm_inference import compute_covariances
from moejax.training.network_transform import project_samples

CORPUS = Path(os.environ["MOEJAX_TEST_DATA"]) / "timit-sample"
ACOUSTIC_SCALES = (0.6, 0.8, 1.0, 1.3)


def load_sample():
    """The features, and each frame's phone, utterance, kind of sentence and speaker in order of directory name."""
    utterances = speech.index_corpus(CORPUS)
    X, index = speech.load_frames(utterances)
    kinds = np.array([utterance.name[:2] for utterance in utterances])[index.utterance]
    speaker = pd.factorize(X.speaker.astype(str), sort=True)[0]
    return X, index.assign(phone=index.phone.astype(str), kind=kinds, speaker=speaker), utterances


def fit_and_adapt(X, index, is_training, is_held_out):
    """Train without `sa`; adapt with labels on `sa` and `sx`, and without labels on everything."""
    is_training = is_training & (index.kind != "sa")
    model = moejax.GaussianNetworkClassifier(group_column="speaker", calibrate=False, random_state=0)
    model.fit(X[is_training], index.phone[is_training])
    is_adapting = is_held_out & (index.kind != "si") & index.phone.isin(model.units_)
    labelled = model.adapt(X[is_adapting], index.phone[is_adapting])
    return {"unadapted": model, "without labels": model.adapt(X[is_held_out]), "with labels": labelled}


def score_phones(index, phones):
    truth, predicted = (speech.map_phones(labels, "39") for labels in (index.phone, phones))
    return speech.compute_phone_error_rate(truth, predicted, index.utterance)


def measure_boundary_errors(model, X, index, utterances):
    """The seconds between each inner boundary of the label files and the aligned one."""
    errors = []
    for utterance, frames in index.groupby("utterance"):
        truth = speech.read_alignment(utterances[utterance].labels)
        transcript = [phone if phone in model.units_ else "ng" for phone in truth.labels]  # `eng` occurs once.
        positions = model.align(X.loc[frames.index], [transcript])
        errors += list(frames.time.to_numpy()[np.flatnonzero(np.diff(positions)) + 1] - 0.005 - truth.starts[1:])
    return np.abs(errors)


def accuracy():
    """four folds of four speakers, scored on `si`; each fold's acoustic scale is chosen on its training speakers"""
    (X, index, utterances), results, boundaries = load_sample(), [], []
    for fold in range(4):
        is_held_out = index.speaker // 4 == fold
        is_inner = index.speaker.isin(index.speaker[~is_held_out].unique()[1::4])
        inner_models = fit_and_adapt(X, index, ~is_held_out & ~is_inner, is_inner)
        is_test, is_validation = is_held_out & (index.kind == "si"), is_inner & (index.kind == "si")
        for name, model in fit_and_adapt(X, index, ~is_held_out, is_held_out).items():
            decode = inner_models[name].decode
            errors = [
                score_phones(index[is_validation], decode(X[is_validation], acoustic_scale=s)) for s in ACOUSTIC_SCALES
            ]
            scale = ACOUSTIC_SCALES[np.argmin(errors)]
            probabilities = pd.DataFrame(model.decode_proba(X[is_test], acoustic_scale=scale), columns=model.classes_)
            predictions = {
                "decoded": model.decode(X[is_test], acoustic_scale=scale),
                "phone_guess": probabilities.idxmax(axis=1).to_numpy(),
                "broad_guess": probabilities.T.groupby(speech.map_phones(model.classes_)).sum().idxmax().to_numpy(),
                "frame_guess": model.predict(X[is_test]),
            }
            results.append(index[is_test].assign(condition=name, fold=fold, **predictions))
            distances = measure_boundary_errors(model, X, index[is_test], utterances)
            boundaries.append(pd.DataFrame({"condition": name, "fold": fold, "is_close": distances <= 0.02}))
    results, boundaries = pd.concat(results), pd.concat(boundaries)
    for folds in [0, 1, 2, 3], [1, 3]:
        for name, rows in results[results.fold.isin(folds)].groupby("condition", sort=False):
            is_close = boundaries.is_close[boundaries.fold.isin(folds) & (boundaries.condition == name)]
            print(
                f"folds {folds}, {name}: phone error {score_phones(rows, rows.decoded):.1f}; frames right: "
                f"{100 * (rows.broad_guess == speech.map_phones(rows.phone)).mean():.1f} on five classes, "
                f"{100 * (rows.phone_guess == rows.phone).mean():.1f} on phones "
                f"({100 * (rows.frame_guess == rows.phone).mean():.1f} undecoded); "
                f"boundaries within 20 ms {100 * is_close.mean():.1f}"
            )


def speed():
    """Viterbi and forward-backward on 400 utterances of 100 to 500 frames, from the same log emissions, float64"""
    from hmmlearn.base import BaseHMM

    class GivenEmissions(BaseHMM):
        def _compute_log_likelihood(self, X):
            return X

    rng = np.random.default_rng(0)
    lengths = rng.integers(100, 501, 400)
    is_valid = np.arange(500) < lengths[:, None]
    for n_states in 39, 183:
        peer, emissions = GivenEmissions(n_states, implementation="scaling"), 2 * rng.normal(size=(400, 500, n_states))
        peer.startprob_, peer.transmat_ = rng.dirichlet(np.ones(n_states)), rng.dirichlet(np.ones(n_states), n_states)
        model, flat = hmm.HMM(np.log(peer.startprob_), np.log(peer.transmat_)), emissions[is_valid]
        for function, peer_function in (hmm.viterbi, peer.predict), (hmm.forward_backward, peer.predict_proba):
            with jax.enable_x64(True):
                batched = jax.jit(jax.vmap(function, (None, 0, 0)))
                ours, result = measure_time(lambda: np.asarray(batched(model, emissions, lengths)[0]), 2)  # noqa: B023
            theirs, expected = measure_time(lambda: peer_function(flat, lengths), 1)  # noqa: B023
            difference = np.abs(result[is_valid] - expected).max()
            print(f"{n_states} states, {function.__name__}: {ours:.2f} s, {theirs / ours:.1f}x ({difference:.0e})")


def corpus():
    """`decode` on the whole sample, against hmmlearn with the same Gaussians but no perceptron and no durations"""
    from hmmlearn.hmm import GaussianHMM

    X, index, _ = load_sample()
    model = moejax.GaussianNetworkClassifier(group_column="speaker", calibrate=False, random_state=0)
    fit_seconds = measure_time(lambda: model.fit(X, index.phone), 1)[0]
    (transform, (gaussians, _), chain), lengths = model.decoder_, np.bincount(index.utterance)
    peer, identity = GaussianHMM(len(gaussians.weights), "full"), np.eye(len(gaussians.weights))
    peer.startprob_, peer.transmat_ = np.exp(chain.log_initial), 0.6 * identity + 0.4 * np.exp(chain.log_transitions)
    peer.means_, peer.covars_ = gaussians.means, compute_covariances(gaussians)
    z = project_samples(transform, X.drop(columns="speaker").to_numpy()).astype(float)
    cold, warm = (measure_time(lambda: model.decode(X), 1)[0] for _ in range(2))
    with threadpool_limits(1):
        single_thread = measure_time(lambda: peer.predict(z, lengths), 1)[0]
    theirs = min(single_thread, measure_time(lambda: peer.predict(z, lengths), 1)[0])
    print(f"fit {fit_seconds:.0f} s; decode {warm:.2f} s, {theirs / warm:.1f}x warm, {theirs / cold:.1f}x cold")


def hour():
    """`moejax predict` on one recording of an hour"""
    with tempfile.TemporaryDirectory() as directory:
        signal = np.concatenate([soundfile.read(each.audio, dtype="int16")[0] for each in speech.index_corpus(CORPUS)])
        soundfile.write(f"{directory}/hour.wav", np.resize(signal, 3600 * 16000), 16000)
        run_in_new_process("-m", "moejax", "fit", CORPUS, "--target", "39", "-o", f"{directory}/model")
        command = "predict", f"{directory}/model", f"{directory}/hour.wav", "-o", f"{directory}/hour.csv"
        print("{:.0f} s, {:.0f} MB".format(*run_in_new_process("-m", "moejax", *command)))


if __name__ == "__main__":
    run_sections({f.__name__: f for f in (accuracy, speed, corpus, hour)})
