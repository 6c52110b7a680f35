"""Corpora, their audio and the front end."""

import functools
import hashlib
import http.server
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile

from moejax import speech
from moejax.speech import features
from moejax.speech.audio import read_audio
from tests.speech.test_textgrid import format_textgrid

SIGNAL = np.random.default_rng(0).normal(size=4000).astype(np.float32) / 10


def test_the_papers_features_match_numpy():
    frame = SIGNAL[5 * 160 + 80 - 200 :][:400].astype(float)
    power, hertz = np.abs(np.fft.rfft(frame * np.hamming(400), 512)) ** 2, np.fft.rfftfreq(512, 1 / 16000)
    bands = [
        np.log(power[(hertz >= a) & (hertz <= b)].sum()) for a, b in ((0, 8000), (60, 5000), (60, 400), (650, 3000))
    ]
    expected = [
        *np.fft.irfft(0.5 * np.log(power))[1:11],
        np.count_nonzero(np.diff(frame < 0)),
        *bands,
        bands[2] - bands[3],
    ]
    np.testing.assert_allclose(features.compute_static_features([SIGNAL])[0][5], expected, atol=1e-4)


@pytest.mark.parametrize("front_end", features.FRONT_ENDS)
def test_no_frame_sees_another_utterance_and_lengths_compile_nothing(front_end, compilations):
    alone = features.compute_static_features([SIGNAL], front_end)[0]
    compilations.clear()
    silence, among, tiny = features.compute_static_features([np.zeros(777), SIGNAL, np.ones(3)], front_end)
    np.testing.assert_allclose(
        features.add_context(among, front_end), features.add_context(alone, front_end), atol=1e-4
    )
    assert np.isfinite(features.add_context(silence, front_end)).all() and len(tiny) == 1 and not compilations
    assert features.add_context(tiny, front_end).shape[1] == len(features.get_feature_names(front_end))


def test_any_rate_and_stereo_give_the_same_signal(tmp_path):
    def create_tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "a.flac", np.c_[1.5 * create_tone(44100), 0.5 * create_tone(44100)], 44100)
    np.testing.assert_allclose(read_audio(tmp_path / "a.flac")[0][100:-100], create_tone(16000)[100:-100], atol=2e-3)


def test_timit_reads_alike_in_either_case_and_layout(corpus, tmp_path):
    for file in corpus.rglob("*.*"):
        flat = tmp_path / "-".join(file.parts[-3:-1]).lower()
        flat.mkdir(exist_ok=True)
        for name in {file.name.lower(), file.name.lower().replace(".wav", ".sph")}:
            shutil.copy(file, flat / name)
    assert [(u.speaker, u.dialect, u.sex) for u in speech.index_corpus(corpus)][4] == (
        "dr2-fccc0",
        "dr2",
        "f",
    )
    for ours, expected in zip(speech.load_frames(corpus), speech.load_frames(tmp_path), strict=True):
        pd.testing.assert_frame_equal(ours, expected)


def test_sessions_belong_to_their_speaker(tmp_path):
    for directory in ("ann/day1", "ann/day2", "bob/day1"):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "a.wav").touch()
    assert [each.speaker for each in speech.index_corpus(tmp_path, labelled=False)] == ["ann", "ann", "bob"]


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("SX1.PHN", None, "SX1.WAV has no alignment"),
        ("SX1.WAV", None, "SX1.PHN has no recording"),
        ("SX1.WAV", "junk", "SX1.WAV cannot be read"),
        ("SX1.PHN", "0 99000 iy", r"SX1.PHN ends at 6.19 s, but .* lasts 1.50 s"),
        ("SX1.PHN", "0 9 iy\nshe had", "SX1.PHN, line 2"),
    ],
)
def test_a_faulty_file_is_named(corpus, tmp_path, name, contents, cause):
    shutil.copytree(corpus / "TRAIN/DR1/MAAA0", tmp_path, dirs_exist_ok=True)
    (tmp_path / name).unlink() if contents is None else (tmp_path / name).write_text(contents)
    with pytest.raises(ValueError, match=cause):
        speech.load_frames(tmp_path)


def test_real_alignments(real_data):
    def read(name):
        return speech.read_alignment(real_data / "labels" / name)

    for name in ("H_UTF16", "H_short", "H_short_UTF16"):
        np.testing.assert_equal(read(f"rpraat/{name}.TextGrid"), read("rpraat/H.TextGrid"))
    assert read("praatio/mary_longfile.TextGrid").labels[:3].tolist() == ["sil", "m", "ə"]
    assert read("polyglotdb/mfa_test.TextGrid").labels[0] == "AE"
    times = np.arange(0.005, 3, 0.01)
    assert (read("htk/arctic_a0009_state.lab").at(times) == read("htk/arctic_a0009_phone.lab").at(times)).all()
    assert read("htk/arctic_a0009_phone.lab").at(np.array([0.15])) == ["hh"]
    assert len(read_audio(real_data / "labels/sphere/stereo.sph")[0]) == 16000
    for name, cause in (
        ("not_alignments/19-198-0001.lab", "transcript"),
        ("praatio/bobby_words_with_newlines.TextGrid", "which one"),
    ):
        with pytest.raises(ValueError, match=cause):
            read(name)


def test_phone_maps():
    assert speech.map_phones(["AH0", "tcl", "ch", "w", "sp"]).tolist() == [
        "vowel",
        "silence",
        "stop",
        "vowel",
        "silence",
    ]
    assert speech.map_phones(["IY1", "ix", "zh"], "39").tolist() == ["iy", "ih", "sh"]
    assert len(set(speech.phones.FOLDED.values())) == 39
    with pytest.raises(ValueError, match=r"no class for \['b'\]"):
        speech.map_phones(["a1", "b"], {"a": "open"})


def test_the_sample_is_fetched_and_checked(tmp_path, monkeypatch, corpus):
    shutil.copytree(corpus, tmp_path / "served/timit")
    archive = Path(shutil.make_archive(str(tmp_path / "timit"), "zip", tmp_path / "served"))
    monkeypatch.setenv("MOEJAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/timit.zip"
        with pytest.raises(OSError, match="corpus="):
            speech.fetch_sample(url, "md5:" + "0" * 32)
        directory = speech.fetch_sample(url, "md5:" + hashlib.md5(archive.read_bytes()).hexdigest())
        server.shutdown()
    assert len(speech.index_corpus(directory)) == 16


def write_recording(path, tiers, signal=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.tile(SIGNAL, 8) if signal is None else signal, 16000)
    path.with_suffix(".TextGrid").write_text(format_textgrid(tiers))


def get_speakers(root, **options):
    return [utterance.speaker for utterance in speech.index_corpus(root, **options)]


PHONES = {"phones": [(0, 1, "AA1"), (1, 2, "T")]}


def test_each_tier_of_an_interview_is_a_speaker_with_a_channel(tmp_path):
    tiers = {
        "Ann - phones": [(0, 1, "AA1"), (1, 2, "")],
        "Ann - words": [(0, 2, "ah")],
        "Bo - phones": [(0, 1, ""), (1, 2, "S")],
    }
    write_recording(tmp_path / "talk.wav", tiers, np.c_[np.tile(SIGNAL, 8), np.tile(SIGNAL, 8)])
    assert [(each.speaker, each.channel) for each in speech.index_corpus(tmp_path)] == [("Ann", 0), ("Bo", 1)]
    frames = speech.load_frames(tmp_path, "paper")
    counts = pd.crosstab(frames.X.speaker, frames.index.phone)
    assert counts.to_numpy().tolist() == [[100, 0], [0, 100]]


def test_unlabelled_speech_is_not_silence(tmp_path):
    signal = np.r_[np.zeros(8000), np.tile(SIGNAL, 6)]
    write_recording(tmp_path / "a.wav", {"phones": [(0, 0.5, ""), (0.5, 1, "AA1"), (1, 2, "")]}, signal)
    assert speech.load_frames(tmp_path, "paper").index.phone.value_counts().to_dict() == {"AA1": 50, "sil": 50}


def test_a_flat_directory_of_several_people_needs_a_pattern(tmp_path):
    for name in ("ann_1", "ann_2", "bob_1"):
        write_recording(tmp_path / f"{name}.mp3", PHONES)
    with pytest.raises(ValueError, match="speaker_pattern"):
        get_speakers(tmp_path)
    assert (
        get_speakers(tmp_path, speaker_pattern="^[^_]+")
        == get_speakers(tmp_path, speaker_pattern=3)
        == ["ann", "ann", "bob"]
    )
    assert len(speech.load_frames(speech.index_corpus(tmp_path, speaker_name="x"), "paper").X) == 600


def test_partitions_are_not_speakers_and_a_symlink_loop_adds_no_files(tmp_path):
    for name in ("train-clean-100/19/198/a", "train-clean-100/26/495/a", "dev-clean/84/121/a"):
        write_recording(tmp_path / f"{name}.flac", PHONES)
    (tmp_path / "dev-clean/84/up").symlink_to("..")
    assert get_speakers(tmp_path) == ["19", "26", "84"]


def test_labels_may_be_in_a_parallel_directory(tmp_path):
    for speaker in ("ann", "bob"):
        write_recording(tmp_path / f"wav/{speaker}/a.wav", PHONES)
        (tmp_path / f"lab/{speaker}").mkdir(parents=True)
        (tmp_path / f"wav/{speaker}/a.TextGrid").rename(tmp_path / f"lab/{speaker}/a.TextGrid")
    assert [(u.speaker, u.labels.parent.name) for u in speech.index_corpus(tmp_path)] == [
        ("ann", "ann"),
        ("bob", "bob"),
    ]


def test_case_is_folded_only_for_arpabet_and_ipa_has_broad_classes():
    assert speech.map_phones(["ʃ", "ə", "ŋ", "{NS}"]).tolist() == ["fricative", "vowel", "nasal", "silence"]
    with pytest.raises(ValueError, match="no class"):
        speech.map_phones(["S", "s", "T", "t", "V", "@"], "39")
