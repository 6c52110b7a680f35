"""The front end, and training and adapting, on the TIMIT sample under MOEJAX_TEST_DATA."""

import os
from dataclasses import replace

from common import run_in_new_process, np, get_peak_megabytes, run_sections, measure_time  # isort: skip
import sklearn.mixture
from scipy.special import softmax
from threadpoolctl import threadpool_limits

import moejax
from moejax.experiments.bijl.data import ExperimentData, get_sentence_types
from moejax.speech import features, index_corpus, load_frames, map_phones
from moejax.speech.audio import read_audio


def index_sample():
    return index_corpus(os.environ["MOEJAX_TEST_DATA"] + "/timit-sample")


def front_end():
    """the paper's 16 features of 490 s of speech, against the same from librosa, warm"""
    import librosa
    import scipy.fft

    signals, (filters, cepstra, _) = (
        [read_audio(each.audio)[0] for each in index_sample()],
        features.get_filter_matrices(),
    )

    def peer(signal):
        power = np.abs(librosa.stft(signal, n_fft=512, hop_length=160, win_length=400, window="hamming")) ** 2 + 1e-9
        crossings = librosa.feature.zero_crossing_rate(signal, frame_length=400, hop_length=160)
        bands = np.log(filters[:4] @ power)
        return np.vstack([cepstra @ np.log(power), crossings, bands, bands[2] - bands[3]])

    ours = measure_time(lambda: features.compute_static_features(signals), 5)[0]
    with scipy.fft.set_workers(-1):
        print(f"{1e3 * ours:.0f} ms, {measure_time(lambda: list(map(peer, signals)))[0] / ours:.1f}x")


def _peer_pipeline(data, trained, adapting, testing):
    """Three Gaussians per phone, a least-squares readout and the paper's adaptation, from scikit-learn and NumPy."""
    x = data.X.drop(columns="speaker").to_numpy()
    x = (x - x[trained].mean(0)) / x[trained].std(0)
    z, phones, (classes, y) = x[:, :15], data.phones, np.unique(data.y, return_inverse=True)
    own = {phone: z[trained & (phones == phone)] for phone in np.unique(phones[trained])}
    models = {
        phone: sklearn.mixture.GaussianMixture(int(np.clip(len(rows) // 40, 1, 3)), reg_covar=0.01, random_state=0).fit(
            rows
        )
        for phone, rows in own.items()
        if len(rows) > 1
    }

    def terms(rows):
        logs = [m._estimate_weighted_log_prob(z[rows]) + np.log(len(own[p])) for p, m in models.items()]
        hidden = softmax(np.hstack(logs) * 8 / 15, 1).astype(np.float32)
        return np.hstack([np.ones((len(hidden), 1), np.float32), hidden, hidden**2, x[rows]])

    design, source, accuracies = terms(trained), {p: m.means_ for p, m in models.items()}, []
    gram = (design.T @ design).astype(float) + 1e-5 * len(design) * np.eye(design.shape[1])
    weights = np.linalg.solve(gram, design.T @ np.eye(len(classes), dtype=np.float32)[y[trained]])
    for speaker in data.speaker.unique():
        is_speaker = (data.speaker == speaker).to_numpy()
        frames, frame_phones = z[adapting & is_speaker], phones[adapting & is_speaker]
        for phone, model in models.items():
            model.means_, rows = source[phone], frames[frame_phones == phone]
            for _ in range(3 if len(rows) >= 20 else 0):
                responsibilities = model.predict_proba(rows)
                counts = responsibilities.sum(0)[:, None]
                model.means_ = np.where(counts >= 20, responsibilities.T @ rows / (counts + 1e-9), source[phone])
        accuracies.append(np.mean((terms(testing & is_speaker) @ weights).argmax(1) == y[testing & is_speaker]))
    return 100 * np.mean(accuracies)


def pipeline():
    """train on every speaker's sx, adapt to all 16 by the paper's rule, and score their si"""
    utterances = index_sample()
    data = ExperimentData(load_frames(utterances, "paper"), get_sentence_types(utterances), "paper", "broad")
    speakers = list(data.speaker.unique())
    trained, adapting, testing = (data.select_frames(speakers, *kinds) for kinds in (["sx"], ["sa", "sx"], ["si"]))

    def plain():
        model = data.fit_model(trained)
        return data.score_model(
            model.adapt(*data.get_adaptation_arguments(model, adapting), "ml"), testing, "ml"
        ).accuracy.mean()

    cold, (ours, accuracy) = measure_time(plain, 1)[0], measure_time(plain, 4)
    for threads in (1, None):
        with threadpool_limits(threads):
            peer_seconds, peer = measure_time(lambda: _peer_pipeline(data, trained, adapting, testing), 2)
        print(
            f"peer threads {threads}: warm {ours:.2f} s, {peer_seconds / ours:.1f}x; "
            f"cold {peer_seconds / cold:.2f}x; {accuracy:.1f}% against {peer:.1f}%"
        )


def _large(front):
    utterances = [replace(each, speaker=f"{each.speaker}-{copy}") for copy in range(40) for each in index_sample()]
    frames = load_frames(utterances, front)
    model = moejax.GaussianNetworkClassifier(group_column="speaker", random_state=0)
    model.fit(frames.X, map_phones(frames.index.phone), units=frames.index.phone)
    print(f"{len(frames.X):,} frames, {get_peak_megabytes():.0f} MB")


def large():
    """the sample 40 times over, 5.4 hours and 640 speakers, from recordings to a default model"""
    for front in ("wide",):
        seconds, _, stdout = run_in_new_process(__file__, "--child", "_large", front)
        print(f"{front}: {stdout}, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    run_sections({f.__name__: f for f in (front_end, pipeline, large, _large)})
