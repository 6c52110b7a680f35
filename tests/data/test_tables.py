"""Tables in, as people save them, and tables out, with text kept as text."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moejax
from moejax.data.files import write_csv
from moejax.report.tables import Table

CLEAN = "name,f1,count\nRené,300.5,1\nZoë,,2\nAl,512.25,3\n"
EXPECTED = pd.DataFrame({"name": ["René", "Zoë", "Al"], "f1": [300.5, np.nan, 512.25], "count": [1, 2, 3]})
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "clean": CLEAN.encode(),
    "excel": EUROPEAN.replace("\n", "\r\n").encode("cp1252"),
    "bom": CLEAN.encode("utf-8-sig"),
    "praat": CLEAN.replace(",,", ",--undefined--,").replace(",", "\t").encode("utf-16"),
    "whitespace": CLEAN.replace(",,", ",NA,").replace(",", "   ").encode(),
    "title": ("Vowels, by me\n\n" + CLEAN).encode(),
    "padded title": ("Vowels;;\n;;\n" + EUROPEAN + ";;\n").encode(),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n").encode(),
    "spaces": CLEAN.replace(",", " , ").encode(),
    "trailing separator": CLEAN.replace("\n", ",\n").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_table(form, tmp_path):
    (tmp_path / "t.csv").write_bytes(FORMS[form])
    pd.testing.assert_frame_equal(moejax.read_table(tmp_path / "t.csv"), EXPECTED)


def test_a_workbook_with_a_title(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame([["My vowels"]]).to_excel(book, header=False, index=False)
        EXPECTED.to_excel(book, startrow=2, index=False)
    pd.testing.assert_frame_equal(moejax.read_table(tmp_path / "t.xlsx"), EXPECTED)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Title\n\na,b\n1,2\n\n3,oops\n5,6\n", "line 6, column 'b': 'oops' is not a number"),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", "line 3: 3 cells under a header of 2"),
        ("a b c\n1 2 3\n4 5\n6 7 8\n", "line 3: 2 cells"),
        ("a\tb\nx\t1,234\ny\t2,500\n", "'1,234' is ambiguous"),
        ("a;b\nx;1,5\ny;2,5\nz;1.234\n", "line 4, column 'b'"),
        ("a,a\n1,2\n", "2 columns are called 'a'"),
        ("1,2\n3,4\n", "needs a header"),
        ("", "empty"),
        ('a,b\nx,1\n"y,2\nz,3,4\n', "line 3"),
        ("v;f1;f2\ni;280,5;2.250\nu;310,75;870\n", "'2.250' is ambiguous"),
    ],
)
def test_an_invalid_or_ambiguous_table_is_named(text, cause, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ValueError, match=cause):
        moejax.read_table(tmp_path / "t.csv")


def test_codes_row_names_and_lone_columns_survive(tmp_path):
    for text, expected in [
        ("id,x\n007,1\n07,2\n", {"id": ["007", "07"], "x": [1, 2]}),
        ('"x" "y"\n"a" 1 None\n"b" 2 None\n', {"Unnamed: 0": ["a", "b"], "x": [1, 2], "y": ["None", "None"]}),
        ("x\n1,5\n2,5\n", {"x": [1.5, 2.5]}),
    ]:
        (tmp_path / "t.csv").write_text(text)
        assert moejax.read_table(tmp_path / "t.csv").to_dict("list") == expected


def test_real_formant_files(real_data):
    for path in [*(real_data / "formants").glob("*.?sv"), *(real_data / "regression").iterdir()]:
        ours, expected = moejax.read_table(path), pd.read_csv(path, sep="\t" if path.suffix == ".tsv" else ",")
        assert list(ours) == list(expected)
        pd.testing.assert_frame_equal(ours.select_dtypes("number"), expected.select_dtypes("number"))
    table = moejax.datasets.read_hillenbrand(real_data / "formants/vowdata.dat")
    assert (len(table), table.speaker.nunique(), table.f1[0]) == (1668, 139, 663) and np.isnan(table.f4[2])
    for name in ("vowdata.dat", "verified_pb.data"):
        with pytest.raises(ValueError, match=rf"{name}, line"):
            moejax.read_table(real_data / "formants" / name)


def test_users_text_stays_text(tmp_path):
    frame = pd.DataFrame({"=a": ["=1+1", "@", "-3", "<b>|x_$&"]})
    write_csv(frame, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().split() == ["'=a", "'=1+1", "@", "-3", "<b>|x_$&"]
    table = Table("50% <i>", frame)
    assert "<i>" not in table._repr_html_() and "&lt;b&gt;" in table._repr_html_()
    assert r"\<b\>\|x\_\$\&" in table.to_markdown()
    assert r"\textless{}b\textgreater{}\textbar{}x\_\$\&" in table.to_latex() and r"50\%" in table.to_latex()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('v\tf1\n"a:\t1\nE\t2\n"o\t3\n?\t4\n', {"v": ['"a:', "E", '"o', "?"], "f1": [1, 2, 3, 4]}),
        ('w v f1\na "i: 1\nb E 2\nc "u: 3\n', {"w": ["a", "b", "c"], "v": ['"i:', "E", '"u:'], "f1": [1, 2, 3]}),
        ("s,tags,f1\na,x;y;z;w,1\nb,x;y;z;w,2\n", {"s": ["a", "b"], "tags": ["x;y;z;w"] * 2, "f1": [1, 2]}),
        ("speaker,f1\n2.1,1\n2.10,2\n", {"speaker": ["2.1", "2.10"], "f1": [1, 2]}),
        ("v,f1\ne\u0301,1\n\u00e9,2\n", {"v": ["é", "é"], "f1": [1, 2]}),
        ("phone,25,75\ni,300,310\nu,350,340\n", {"phone": ["i", "u"], "25": [300, 350], "75": [310, 340]}),
    ],
    ids=["stress marks", "stress marks between blanks", "semicolons", "speakers", "normalization", "numeric header"],
)
def test_cells_survive_as_typed(text, expected, tmp_path):
    (tmp_path / "t.csv").write_text(text, "utf-8")
    assert moejax.read_table(tmp_path / "t.csv").to_dict("list") == expected


@pytest.mark.parametrize("missing", ["None", "#DIV/0!", "."])
def test_placeholders_among_numbers_are_missing(missing, tmp_path):
    (tmp_path / "t.csv").write_text(f"v,f3\na,2500\nb,{missing}\nc,2600\n")
    np.testing.assert_array_equal(moejax.read_table(tmp_path / "t.csv").f3, [2500, np.nan, 2600])


def test_long_identifiers_stay_distinct(tmp_path):
    (tmp_path / "t.csv").write_text("n,x\n9876543210987654321,1\n,2\n9876543210987654322,3\n")
    assert moejax.read_table(tmp_path / "t.csv").n.nunique() == 2


@pytest.mark.parametrize(("encoding", "label"), [("utf-8", "ɪə"), ("utf-16", "ʊ̃"), ("cp1252", "œ"), ("cp1252", "ä")])
def test_the_three_encodings_keep_a_lone_symbol(encoding, label, tmp_path):
    (tmp_path / "t.csv").write_text(f"v,f1\n{label},1\n" + "a,22\n" * 50, encoding)
    assert moejax.read_table(tmp_path / "t.csv").v[0] == label


def test_a_decimal_comma_never_changes_a_number_with_a_point(tmp_path):
    EXPECTED.to_excel(tmp_path / "t.xlsx", index=False)
    pd.testing.assert_frame_equal(moejax.read_table(tmp_path / "t.xlsx", decimal=","), EXPECTED)
    (tmp_path / "t.csv").write_text("a;b\nx;2,5\ny;1.5\nz;3\n")
    with pytest.raises(ValueError, match="line 3"):
        moejax.read_table(tmp_path / "t.csv", decimal=",")


def test_merged_cells_are_filled_and_hidden_sheets_skipped(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [("speaker", "f1"), ("p", 1), (None, 2), ("q", 3)]:
        workbook.active.append(row)
    workbook.active.merge_cells("A2:A3")
    workbook.create_sheet("notes").append(["x"])
    workbook["notes"].sheet_state = "hidden"
    workbook.save(tmp_path / "t.xlsx")
    assert moejax.read_table(tmp_path / "t.xlsx").speaker.tolist() == ["p", "p", "q"]


@given(st.lists(st.text("a@=+-'\",;:{ɪ", min_size=1, max_size=4).map(lambda text: text + "U"), min_size=2, max_size=9))
def test_labels_survive_writing_and_reading(tmp_path_factory, labels):
    table, path = pd.DataFrame({"vowel": labels, "f1": range(len(labels))}), tmp_path_factory.mktemp("t") / "t.csv"
    write_csv(table, path)
    assert moejax.read_table(path).to_dict("list") == table.to_dict("list")
    assert not pd.read_csv(path).vowel.str.match("[=+@-]").any()


def test_an_oversized_file_is_refused_without_reading_it(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(5 << 30)
    with pytest.raises(ValueError, match="limit"):
        moejax.read_table(tmp_path / "t.csv")


def test_a_word_late_in_a_long_file_is_named(tmp_path):
    (tmp_path / "t.csv").write_text("a;b\n" + "x;2,5\n" * 1_000_000 + "y;oops\n")
    with pytest.raises(ValueError, match="line 1000002, column 'b': 'oops'"):
        moejax.read_table(tmp_path / "t.csv")


def test_many_distinct_signed_cells_are_written_and_only_formulas_escaped(tmp_path):
    numbers = [f"-{index}.50" for index in range(50_000)]
    write_csv(pd.DataFrame({"number": numbers, "label": [f"{number}+x" for number in numbers]}), tmp_path / "t.csv")
    written = pd.read_csv(tmp_path / "t.csv", dtype=str)
    assert written.number.tolist() == numbers and written.label.str.startswith("'-").all()


def test_a_code_stays_text_however_late_it_comes(tmp_path):
    (tmp_path / "late.csv").write_text("site,n,x\n" + "7,1,0.5\n" * 300 + "007,2,0.5\n")
    table = moejax.read_table(tmp_path / "late.csv")
    assert table.site.unique().tolist() == ["7", "007"] and table.n.sum() == 302
