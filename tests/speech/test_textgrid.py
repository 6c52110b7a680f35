"""TextGrids in each of Praat's formats."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moejax import speech
from moejax.speech.textgrid import Tier, read_textgrid
from moejax.speech.textgrid_writing import append_tier, create_tier, write_textgrid

INTERVALS = [(-0.25, 5e-05, ""), (5e-05, 1.0, 'é"!3'), (1.0, 2.0, "two\nlines")]


def format_textgrid(tiers, is_short=False):
    def quote(text):
        return '"' + text.replace('"', '""') + '"'

    start, end = next((items[0][0], items[-1][1]) for items in tiers.values())
    fields = [("xmin =", start), ("xmax =", end), ("tiers?", "<exists>"), ("size =", len(tiers))]
    for tier_index, (name, items) in enumerate(tiers.items(), 1):
        fields += [(f"item [{tier_index}]:\nclass =", '"IntervalTier"'), ("name =", quote(name))]
        fields += [("xmin =", start), ("xmax =", end), ("intervals: size =", len(items))]
        for index, (low, high, text) in enumerate(items, 1):
            fields += [(f"intervals [{index}]:\nxmin =", low), ("xmax =", high), ("text =", quote(text))]
    lines = [str(value) if is_short else f"{label} {value}" for label, value in fields]
    return "\n".join(['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *lines])


def pack_textgrid(items):
    def pack_text(text):
        return struct.pack(">hh", -1, len(text)) + text.encode("utf-16-be")

    time_range = struct.pack(">dd", items[0][0], items[-1][1])
    header = b"ooBinaryFile\x08TextGrid" + time_range + struct.pack(">?i", True, 1) + b"\x0cIntervalTier"
    intervals = b"".join(struct.pack(">dd", low, high) + pack_text(text) for low, high, text in items)
    return header + pack_text("phones") + time_range + struct.pack(">i", len(items)) + intervals


LONG = format_textgrid({"phones": INTERVALS})
FORMS = {
    "long": LONG.encode(),
    "short": format_textgrid({"phones": INTERVALS}, is_short=True).encode(),
    "utf-16": LONG.encode("utf-16"),
    "latin-1": LONG.encode("latin-1"),
    "crlf": LONG.replace("\n", "\r\n").encode(),
    "comments": LONG.replace("<exists>", '<exists> ! 5 "comments"').encode(),
    "binary": pack_textgrid(INTERVALS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_intervals(form, tmp_path):
    (tmp_path / "a.TextGrid").write_bytes(FORMS[form])
    assert read_textgrid(tmp_path / "a.TextGrid")[0].items == INTERVALS


@pytest.mark.parametrize("form", ["long", "short", "binary"])
def test_a_truncated_file_is_refused_in_one_short_line(form, tmp_path):
    for length in range(0, len(FORMS[form]) - 1, 3):
        (tmp_path / "a.TextGrid").write_bytes(FORMS[form][:length])
        with pytest.raises(ValueError, match=r"a\.TextGrid.{5,160}\Z"):
            read_textgrid(tmp_path / "a.TextGrid")


@given(st.lists(st.text('aə" !=<>\n5-', max_size=6), min_size=1, max_size=5), st.floats(-9, 9), st.booleans())
def test_any_labels_and_times_are_read_back(tmp_path_factory, labels, start, is_short):
    items = [(start + index, start + (index + 1), label) for index, label in enumerate(labels)]
    path = tmp_path_factory.mktemp("grid") / "a.TextGrid"
    path.write_text(format_textgrid({"phones": items}, is_short), "utf-8")
    assert read_textgrid(path)[0].items == items


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LONG.replace("size = 3", "size = 2000000000"), "limit"),
        (format_textgrid({"phones": INTERVALS, "x": INTERVALS}).replace('"x"', '"phones"'), "phones"),
    ],
    ids=["declared count", "duplicate tiers"],
)
def test_an_oversized_or_ambiguous_file_is_refused(text, cause, tmp_path):
    (tmp_path / "a.TextGrid").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=cause):
        speech.read_alignment(tmp_path / "a.TextGrid")


def test_a_written_file_keeps_quotes_and_ipa(tmp_path):
    tier = create_tier("phones", np.array(['a"b', 'a"b', "ə"]), np.array([True, False, True]), 0.01, 0.03)
    tiers = append_tier([tier, Tier("phones 2", False, [(0.015, 0.015, "H*\nL")], 0.01, 0.02)], tier)
    write_textgrid(tmp_path / "a.TextGrid", tiers)
    assert read_textgrid(tmp_path / "a.TextGrid") == tiers and tiers[2].name == "phones 3"
    labels = speech.read_alignment(tmp_path / "a.TextGrid").at(np.array([0.015, 0.025, 0.04]))
    assert labels.tolist() == ['a"b', "ə", None]


@pytest.mark.parametrize(
    ("name", "count"), [("exponent", 3), ("latin1", 300), ("binary", 300), ("no_final_newline", 300)]
)
def test_files_from_praat(real_data, name, count):
    assert len(read_textgrid(real_data / f"inputs/labels/{name}.TextGrid")[0].items) == count
