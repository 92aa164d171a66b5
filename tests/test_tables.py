"""Bytes to text, YAML, and every table format."""

import csv
import datetime
import io
import json
import sys
import time
import zipfile

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promptlab.cases import cells, text
from promptlab.cases.cells import column_key
from promptlab.cases.tables import find_column, place, read_table
from promptlab.cases.text import decode, read_text
from promptlab.cases.yaml_file import parse_yaml
from promptlab.errors import PromptlabError

QUICK = settings(max_examples=60, derandomize=True, deadline=None, database=None)
NAMES = ["id", "input"]
ROWS = [{"id": "007", "input": "a, b"}, {"id": "NA", "input": "null"}]
PRINTABLE = st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff")
CELL = st.text(PRINTABLE | st.sampled_from(',;\t|"\n '), max_size=12)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(name, content):
        path = folder / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, NAMES)

    return read


def workbook(*sheets, formats=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    for coordinate, number_format in formats:
        sheet[coordinate].number_format = number_format
    book.save(saved := io.BytesIO())
    return saved.getvalue()


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1252", "Où est le café ? It’s €5"),
        ("cp1251", "Где вокзал?,Рядом с кафе"),
        ("gbk", "中国的首都是哪里？,北京"),
        ("shift_jis", "日本の首都はどこですか,東京です"),
        *[(name, "é 中 😀") for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")],
        ("utf-8", "+AGE- ~{<:Ky~}"),
        ("utf-8", '<meta charset="cp1251"> é'),
    ],
)
def test_encodings(encoding, line):
    assert decode(f"input,reference\r\n{line}\r".encode(encoding), "f") == f"input,reference\n{line}\n"


@QUICK
@given(st.text(PRINTABLE))
def test_utf8_is_never_misread(content):
    assert decode(content.encode(), "f") == content


def test_the_whole_file_decides_its_encoding():
    content = "a plain line\n" * 50_000 + "Où est le café ?"
    assert decode(content.encode(), "f") == content


def test_files_that_cannot_be_read(tmp_path):
    (tmp_path / "picture").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(range(256)))
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(text.MAX_FILE_BYTES + 1)
    for name, cause in [
        ("absent", "no such file"),
        ("", "folder"),
        ("huge", "500 MB"),
        ("picture", "binary"),
    ]:
        with pytest.raises(PromptlabError, match=cause):
            read_text(tmp_path / name)


def test_yaml_types():
    source = "[no, 2024-06-01, 0.5, true, 007, 1.10, =, null]"
    assert parse_yaml(source, "f") == ["no", "2024-06-01", 0.5, True, 7, 1.1, "=", None]
    assert parse_yaml(source, "f", keep_text=True)[2:6] == [0.5, True, "007", "1.10"]
    assert parse_yaml("a: &a {x: 1}\nb: {<<: *a, y: 2}", "f")["b"] == {"x": 1, "y": 2}
    assert parse_yaml("# nothing", "f") is None


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
ALIAS_CHAIN = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a: 1\na: 2", 'line 2: .*duplicate key "a"'),
        ("a: &a {x: 1}\nb: {<<: *a, y: 2, y: 3}", 'line 2: .*duplicate key "y"'),
        ("a:\n\tb: 1", "line 2: .*not tabs"),
        ("a: 1\nb: Say: hi", "line 2: .*in quotes"),
        ("a: {{name}}", "line 1: .*in quotes"),
        ('a: "C:\\Users\\me"', "line 1: .*backslashes"),
        ("a:\u00a01\nb: 2", "no-break space"),
        ("a: 1\n---\nb: 2", "second document"),
        ("a: 1\nb: \x01", "line 2"),
        ("a: !!int x", "not valid YAML"),
        pytest.param("[" * 100_000, "levels deep", id="deep"),
        ("a: &a [*a]", "levels deep"),
        pytest.param(ALIAS_CHAIN, "line 65: nested", id="chain"),
        pytest.param(ALIAS_BOMB, "aliases expand", id="aliases"),
    ],
)
def test_yaml_errors(source, message):
    start = time.process_time()
    with pytest.raises(PromptlabError, match=message):
        parse_yaml(source, "f")
    assert time.process_time() - start < 5


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", 'id,input\n007,"a, b"\nNA,null'),
        ("t.CSV", "id;input\r\n007;a, b\r\n;\r\n\r\nNA;null\r\n"),
        ("t.csv", "sep=;\nid;input\n007;a, b\nNA;null\n"),
        ("t.csv", 'id, input\n007, "a, b"\nNA, null\n'),
        ("t.csv", 'My cases, v2\nOwner,Sam\n\n id ,input,\n007,"a, b",\nNA,null\n'),
        ("t.txt", "id\tinput\n007\ta, b\nNA\tnull\n".encode("utf-16")),
        ("t.json", json.dumps(ROWS, indent=2)),
        ("t.json", json.dumps({"version": 1, "authors": [{"name": "Sam"}], "cases": ROWS})),
        ("t.json", json.dumps(pd.DataFrame(ROWS).to_dict("list"))),
        ("t.json", pd.DataFrame(ROWS).to_json()),
        ("t.json", "\n\n".join(map(json.dumps, ROWS))),
        ("t.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("t.jsonl", '{"id": "007", "input": "a, b"}\n{"ID": "NA", "Input ": "null"}'),
        ("t.yaml", "- {id: 007, input: 'a, b'}\n- {id: NA, input: 'null'}"),
        (
            "t.xlsx",
            workbook([["Notes"], ["Ask Sam"]], [["Title"], [], NAMES, ["007", "a, b"], ["NA", "null"]]),
        ),
    ],
    ids=lambda value: value if len(value) < 8 else "",
)
def test_saved_forms_read_alike(read, name, content):
    assert read(name, content).to_dict("records") == ROWS


@QUICK
@given(st.lists(CELL, min_size=1, max_size=5), st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-16"]))
def test_any_written_csv_reads_back(read, texts, separator, encoding):
    rows = [[str(number), cell] for number, cell in enumerate(texts)]
    csv.writer(saved := io.StringIO(), delimiter=separator).writerows([NAMES, *rows])
    assert read("t.csv", saved.getvalue().encode(encoding)).to_numpy().tolist() == rows


@QUICK
@given(st.lists(CELL | st.none() | st.integers() | st.lists(CELL), min_size=1, max_size=5), st.booleans())
def test_any_written_json_lines_read_back(read, values, escaped):
    lines = [json.dumps({"input": value}, ensure_ascii=escaped) for value in values]
    assert read("t.jsonl", "\n".join(lines))["input"].tolist() == values


@QUICK
@given(st.text('id,nput;\t"\n {}[]:-&*!1', max_size=30), st.sampled_from(["csv", "json", "jsonl", "yaml"]))
def test_any_text_is_read_or_explained(read, content, suffix):
    try:
        read(f"t.{suffix}", content)
    except PromptlabError as error:
        assert f"t.{suffix}" in str(error)


def test_cells_that_look_like_structure_stay_text(read):
    assert read("t.csv", "input\nHello, world\nYes; no\n")["input"].tolist() == ["Hello, world", "Yes; no"]
    assert read("t.tsv", 'id\tinput\n1\t"Hi" she said\n')["input"].tolist() == ['"Hi" she said']
    assert read("t.csv", "input,note\nid,input\n").to_numpy().tolist() == [NAMES]


def test_long_integers_keep_their_digits(read):
    assert read("t.jsonl", f'{{"input": {3**60}}}\n')["input"].tolist() == [3**60]


def test_empty_is_not_absent(read):
    table = read("t.jsonl", '{"id": ""}\n{"id": null}\n{"input": 1}\n{"id": NaN}')
    assert table["id"].tolist() == ["", None, None, None]
    assert read("t.csv", "id,input\n,x")["id"].tolist() == [""]


def test_places_count_physical_lines(read):
    table = read("t.csv", 'Title\n\nid,input\n1,"two\nlines"\n\n2,x\n')
    assert table.index.tolist() == [4, 7]
    assert place(table, 7).endswith("t.csv line 7")


def test_excel_cells_read_as_typed(read):
    row = [7, 0.5, 0.1 + 0.2, datetime.date(2024, 3, 5), True, None, "x"]
    content = workbook([list("abcdefg"), row], formats=[("A2", "000"), ("B2", "0%")])
    assert read("t.xlsx", content).loc[2].tolist() == ["007", "50%", "0.3", "2024-03-05", "TRUE", "", "x"]


def test_dataframes_and_parquet(read):
    pytest.importorskip("pyarrow")
    frame = pd.DataFrame({"id": ["a", "b"], "input": ["NA", None], "more": [["x"], []]}).set_index("id")
    expected = [{"id": "a", "input": "NA", "more": ["x"]}, {"id": "b", "input": None, "more": []}]
    assert read_table(frame).to_dict("records") == expected
    assert read("t.parquet", frame.to_parquet()).to_dict("records") == expected
    with pytest.raises(PromptlabError, match="not a readable Parquet"):
        read("t.parquet", b"id,input")


def test_parquet_names_its_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(PromptlabError, match=r"pip install .*\[parquet\]"):
        read("t.parquet", b"PAR1")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "id,input\n1,a\n2,b,c\n", "line 3: the header has 2 cells and this row has 3"),
        ("t.csv", "id,input\n1,a\nb\n", "line 3: .* this row has 1"),
        ("t.csv", 'id,input\n1,"open\n2,b\n', "line 2: a quoted cell is not closed"),
        ("t.csv", "id,input,input\n1,a,b\n", "line 1: two columns"),
        ("t.csv", "id,input\n1,a\nid,input\n", "line 3: the header is repeated"),
        ("t.csv", "```csv\nid,input\n```", "code fence"),
        ("t.csv", "id,input\n1," + "x" * (cells.MAX_CELL_CHARS + 1), "line 2: a cell is longer"),
        ("t.jsonl", '{"id": 1}\n{"id": 2\n{"id": 3}\n', "line 2: not valid JSON"),
        ("t.jsonl", '{"id": 1}\n[2]\n', "line 2: a row must have named fields"),
        ("t.jsonl", '{"id": 1}\n{"id": "\\ud83d"}\n', "line 2: .*surrogate"),
        ("t.jsonl", '{"id": 1}\n{"id": ' + "[" * 70 + "]" * 70 + "}", "line 2: nested"),
        ("t.jsonl", json.dumps(dict.fromkeys(range(cells.MAX_COLUMNS + 1))), "2,000 columns"),
        ("t.json", "[" * 100_000, "nested"),
        ("t.json", '[\n{"id": 1},\n{"id" 2}\n]', "line 3: not valid JSON"),
        ("t.json", json.dumps({"train": ROWS, "test": ROWS}), 'both "train" and "test"'),
        ("t.yaml", "just text", "single value"),
        ("t.xlsx", "id,input", "not a readable Excel"),
        ("t.xlsx", workbook([NAMES, [1, "=1+1"]]), "cell B2: a formula with no saved result"),
        ("t.xls", "", "Save the table as .xlsx"),
    ],
    ids=lambda value: value if len(value) < 8 else "",
)
def test_faults_name_their_place(read, name, content, message):
    with pytest.raises(PromptlabError, match=message):
        read(name, content)


def test_a_workbook_is_measured_unpacked(read, monkeypatch):
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 10_000)
    with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 100_000)
    with pytest.raises(PromptlabError, match="limit"):
        read("t.xlsx", saved.getvalue())


def test_column_names():
    assert column_key(" Model A") == column_key("modelA") == column_key("model_a") == column_key("MODEL-A")
    assert column_key("__expected") != column_key("expected")
    frame = pd.DataFrame(columns=["Plan", "plan", "User Name"])
    assert [find_column(frame, name) for name in ("plan", "user_name", "x")] == ["plan", "User Name", None]
    with pytest.raises(PromptlabError, match="could be any"):
        find_column(cells.Frame(frame), "PLAN")
