"""HTK label files and master label files."""

import numpy as np
import pytest

from moejax import speech


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("0 1000000 k+ae\n1000000 2000000 k-ae+t\n2000000 3000000 ae-t", ["k", "ae", "t"]),
        ("0 1000000 s2 -5.1 iy -9.0\n1000000 2000000 s3 -4.0\n2000000 3000000 s2 -1.0 n -1.0", ["iy", "iy", "n"]),
        ('0 1000000 "a b"\n1000000 2000000 \\303\\251\n2000000 3000000 \\"x', ["a b", "é", '"x']),
        ("0 3000000 aa\n///\n0 3000000 iy", ["aa", "aa", "aa"]),
    ],
    ids=["contexts", "states", "escapes", "alternatives"],
)
def test_labels_are_phones(text, labels, tmp_path):
    (tmp_path / "a.lab").write_text(text)
    assert speech.read_alignment(tmp_path / "a.lab").at(np.array([0.05, 0.15, 0.25])).tolist() == labels


def test_a_master_label_file_serves_each_recording(tmp_path):
    (tmp_path / "all.mlf").write_text('#!MLF!#\n"*/a.lab"\n0 900000 aa\n.\n"*/b.rec"\n0 900000 iy\n.\n')
    assert [speech.read_alignment(tmp_path / "all.mlf", recording=f"{name}.wav").labels[0] for name in "ab"] == [
        "aa",
        "iy",
    ]
