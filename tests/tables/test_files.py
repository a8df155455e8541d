"""Files and folders give the rows that were written to them, or a refusal with its cause."""

import csv
import gzip
import io
import json
import random
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stream_ftrl.errors import SettingsError
from stream_ftrl.tables.columns import text_of
from stream_ftrl.tables.table import Table


def read(data, *names):
    """The cells as text, before any is judged."""
    table = Table(data)
    rows = [list(names or table.columns)]
    for batch in table.batches(rows[0]):
        texts = (text_of(column).fill_null("").to_pylist() for column in batch.values())
        rows += map(list, zip(*texts, strict=True))
    return rows


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        pq.write_table(pa.table(content), path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


FORMS = {
    "plain": lambda lines: lines,
    "bom": lambda lines: ["\ufeff", *lines],
    "title": lambda lines: ["Clicks, March\n", "\n", *lines],
    "type line": lambda lines: ["#TYPE System.Object\n", *lines],
    "joined": lambda lines: [*lines[:3], lines[0], *lines[3:]],
    "joined with boms": lambda lines: ["\ufeff", *lines[:3], "\ufeff", lines[0], *lines[3:]],
    "spaces": lambda lines: [*lines[:2], " \t \n", "\n", *lines[2:], "  "],
    "crlf": lambda lines: [line[:-1] + "\r\n" for line in lines],
    "cr": lambda lines: [line[:-1] + "\r" for line in lines],
    "mixed ends": lambda lines: [lines[0][:-1] + "\r\n", *lines[1:]],
    "no last end": lambda lines: [*lines[:-1], lines[-1][:-1]],
}
TEXTS = ["tv", "#1", "'s", "it'", "0,5", "a;b", "a|b|c|d|e", '27"', '"x" y', "a\\", "é", "a\nb", ""]


@pytest.mark.parametrize("form", FORMS)
def test_every_dialect_gives_the_rows_that_were_written(form, tmp_path):
    draw = random.Random(form)
    for delimiter in ",\t;|" * 2:
        texts = draw.sample(TEXTS, 3)
        rows = [["q", "r", "id", "click"]]
        rows += [[*draw.choices(texts, k=2), f"a{n}", str(n % 2)] for n in range(8)]
        quoting, lines = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), []
        for row in rows:
            line = io.StringIO()
            csv.writer(line, delimiter=delimiter, quoting=quoting).writerow(row)
            lines.append(line.getvalue()[:-2] + "\n")
        text = "".join(FORMS[form](lines))
        assert read(write(tmp_path / "t.csv", text)) == rows, text


@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize("texts", [['"best tv', "tv", '27"'], ['"best', "a", "b"], ['"a" b', "c"]])
def test_bare_quotes_are_text_however_late_they_come(delimiter, texts, tmp_path):
    rows = [["id", "q", "click"], *([str(n), q, "0"] for n, q in enumerate(["x"] * 300 + texts))]
    text = "".join(delimiter.join(row) + "\n" for row in rows)
    assert read(write(tmp_path / "t.txt.gz", gzip.compress(text.encode()))) == rows


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ('x,y\n"27\\" \\\\ \\N",1\n', '27" \\ \\N'),
        ('x,y\n"C:\\",1\n', "C:\\"),
        ('x , y\n "a, b" , 1\n', "a, b"),
        ('x , y\n say "a" now , "1" \n', 'say "a" now'),
        ("sep=;\nx;y\n0,5;1\n", "0,5"),
        ("Report,\nx,y\na,1\n,\n", "a"),
        ("x,y\na|b|c|d,1\n", "a|b|c|d"),
        ("x,y,\na,1\n", "a"),
        (",x,y\n0,a,1\n", "a"),
        ('x\ty\n{"a": "b"}\t1\n', '{"a": "b"}'),
    ],
)
def test_quotes_and_separators(text, cell, tmp_path):
    assert read(write(tmp_path / "t.csv", text)) == [["x", "y"], [cell, "1"]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("0\t0\t3\n1\t0\t4\n", "seems to have no header"),
        ("x;y\n0,5;2\n1;2\n1;2;3\n1;2\n", "(?i)line:? 4"),
        ("x,y\n1,2\n1,2\n3", "(?i)line:? 4"),
        ("Title\nx,y\n1,2\n3\n", "line 4 has 1 cells"),
        ('x,y,z\n"a,b",c,0\n1,"best,0\n2,tv,1\n3,27",0\n', "line 3 has a quote"),
        ('x,y\n"tv",0\n"27" tv",1\n', "line 3 has a quote"),
        ("x,y\n1,2\n".encode("utf-16"), "is UTF-16"),
        (b"x,y\n" + b"1,2\n" * 9000 + b"\xe9,1\n", "not UTF-8 text: it has the byte 0xe9"),
        (gzip.compress(b"x,y\n", mtime=0), "is gzip"),
    ],
    ids=range(9),
)
def test_text_that_is_refused(content, cause, tmp_path):
    with pytest.raises(SettingsError, match=rf"(?i)t\.csv.*{cause.removeprefix('(?i)')}"):
        read(write(tmp_path / "t.csv", content))


@pytest.mark.parametrize("log", ["_delta_log/0.json", "metadata/v1.metadata.json", ".hoodie/x"])
@pytest.mark.parametrize("named", ["", "data", "data/*.parquet", "**/*.parquet"])
def test_a_table_with_a_log_is_refused(log, named, tmp_path):
    write(tmp_path / log, "{}")
    write(tmp_path / "data/old.parquet", {"x": [1]})
    with pytest.raises(SettingsError, match=r"(Delta|Iceberg|Hudi) table.*Export"):
        read(tmp_path / named)


@pytest.mark.parametrize("content", [{"x": [1]}, "x\n1\n", json.dumps({"x": 1})])
def test_partitions_in_every_format_among_markers(content, tmp_path):
    root = tmp_path / "above=1"
    folders = ["x=9/_city=New%20York/hour=08", "x=9/_city=__HIVE_DEFAULT_PARTITION__/hour=10"]
    parts = [write(root / folder / "0000_part", content) for folder in folders]
    for name in ("_SUCCESS", ".a.crc", "a.md5", "manifest", "_temporary/0/a", "a_$folder$"):
        write(root / name, "junk")
    write(root / folders[0] / "0001_part", "")
    rows = [["x", "_city", "hour"], ["1", "New York", "8"], ["1", "", "10"]]
    for named in (root, root / "*", parts):
        assert read(named) == rows
    assert read(parts[0]) == [["x"], ["1"]]


def test_a_folder_fills_in_only_for_files_without_the_column(tmp_path):
    write(tmp_path / "site=a/0.parquet", {"x": [1], "site": ["own"]})
    write(tmp_path / "site=b/0.parquet", {"x": [2]})
    assert read(tmp_path, "site") == [["site"], ["own"], ["b"]]


def test_parts_of_different_types_keep_their_values(tmp_path):
    columns = [[2**53, 2**53 + 1], pa.array([0.1], pa.float32()), ["a"], [None]]
    for number, column in enumerate(columns):
        write(tmp_path / f"{number}.parquet.gz", {"ad": column})
    write(tmp_path / "empty.parquet", {})
    assert [ad for (ad,) in read(tmp_path)[1:]] == [str(2**53), str(2**53 + 1), "0.1", "a", ""]


def test_bytes_are_text_or_else_base64_beside_a_part_of_another_type(tmp_path):
    write(tmp_path / "a.parquet", {"x": [b"ad", b"\xff"], "y": [0, 1]})
    write(tmp_path / "b.parquet", {"x": [7], "y": [0]})
    assert read(tmp_path, "x") == [["x"], ["ad"], ["/w=="], ["7"]]


def test_wide_decimals_are_exact(tmp_path):
    small = [Decimal(random.Random(n).randrange(10**14)) for n in range(200)]
    kind = pa.decimal256(76, 38)
    columns = {"small": pa.array(small, kind), "ad": pa.array([Decimal(2**60)] * 200, kind)}
    path = write(tmp_path / "t.parquet", columns)
    assert [Decimal(value) for (value,) in read(path, "small")[1:]] == small
    assert {Decimal(value) for (value,) in read(path, "ad")[1:]} == {2**60}


def test_cells_of_several_lines_are_read_in_place_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("stream_ftrl.tables.csv_files.BATCH_BYTES", 50)
    monkeypatch.delattr("stream_ftrl.tables.csv_files.tidy")
    path = write(tmp_path / "t.csv", "x,y,z\n" + '1,"a\nb\nc",0\n' * 40)
    assert read(path)[1:] == [["1", "a\nb\nc", "0"]] * 40


@pytest.mark.parametrize(
    "late", ["7,a,\n", "7,a\rx,y\r", "7,a\r,\r", "7,a\n  \n", " \n7 , a\n", '"7","a",\n']
)
def test_an_odd_line_far_into_a_file_is_read_as_at_its_start(late, tmp_path, monkeypatch):
    monkeypatch.setattr("stream_ftrl.tables.csv_files.BATCH_BYTES", 200)
    rows = [[str(n), "b"] for n in range(300)]
    text = "".join(f"{x},{y}\n" for x, y in rows)
    path = write(tmp_path / "t.csv", f"x,y\n{text}{late}{text}")
    assert read(path) == [["x", "y"], *rows, ["7", "a"], *rows]


def test_a_stated_separator_may_be_any_character(tmp_path):
    assert read(write(tmp_path / "t.csv", "sep=§\nx§y\na,b§1\n")) == [["x", "y"], ["a,b", "1"]]


def batch_sizes(path):
    table = Table(path)
    return [len(batch[table.columns[0]].values) for batch in table.batches(table.columns)]


def test_a_batch_is_bounded_by_what_its_rows_hold(tmp_path):
    ids = pa.array([f"id{n:030}" for n in range(50_000)]).dictionary_encode()
    assert len(batch_sizes(write(tmp_path / "ids.parquet", {"x": ids}))) == 1
    for name, texts in {
        "late": [None] * 16 + [f"{n:5000}" for n in range(5000)],
        "repeated": ["x" * 5000] * 5000,
    }.items():
        assert max(batch_sizes(write(tmp_path / f"{name}.parquet", {"x": texts}))) < 2000
    sparse = "".join(json.dumps({f"k{n % 1000}": 1}) + "\n" for n in range(3000))
    assert max(batch_sizes(write(tmp_path / "t.jsonl", sparse))) < 1000


def test_a_variant_is_refused_if_it_is_used(tmp_path):
    kind = pa.struct([pa.field("metadata", pa.binary(), False), ("value", pa.binary())])
    variants = pa.array([{"metadata": b"\1\0\0", "value": b"\x0c\1"}], kind)
    path = write(tmp_path / "t.parquet", {"x": [1], "v": variants})
    assert read(path, "x") == [["x"], ["1"]]
    with pytest.raises(SettingsError, match="'v' is a VARIANT"):
        read(path)
