"""The whole column says how a cell is read. The oracle is the hasher, given the live event."""

import csv
import json
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stream_ftrl
from stream_ftrl.errors import SettingsError
from stream_ftrl.tables.layout import table_events
from tests.tables.test_layout import hashed, live, spec_of


def written(path, cells, name="x"):
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = [[cell, "a", n % 2] for n, cell in enumerate(cells)]
        csv.writer(file).writerows([[name, "site", "click"], *rows])
    return path


def texts(*cells):
    return {cell: cell for cell in cells}


LISTS = [["a", "it's", 'a "b", c', "\\é\xa0\n"], [1, -2], [0.5, 7.0, 1e-5], [True, None], []]
COLUMNS = {
    "category": [
        texts("1.10", "1.1", "2.0"),
        texts("14.0", "13.1", "unknown"),
        texts("1.0", "1.0.1"),
        texts("f", "m", "t"),
        texts("f"),
        texts("08", "10", "NA"),
        texts("[deleted]", "[removed]"),
        texts("[1, 2,"),
        {"7.0\xa0": 7, " 8": 8, "\xa0": None},
        {"7.0": 7, "8": 8, "": None, "NA": None},
        {"7.0": 7, "other": "other", "True": True},
        {"1.10": 1.1, "2.50": 2.5, "3": 3, "4.00": 4},
        {"0.25": 0.25, "7.0": 7, "1e-05": 1e-5, ".5": 0.5, "-.5": -0.5, "5.": 5},
        {"12345678901234567890.0": 12345678901234567890, "1": 1},
        {"t": True, "f": False, "\\N": None},
        {"['a', 'b']": ["a", "b"], "[]": [], "[1 2]": [1, 2]},
        {"{'a': 1, 'b': {'c': None, 'd': \"it's\"}}": {"a": 1, "b": {"d": "it's"}}},
    ],
    "number": [
        {"0,25": 0.25, "3": 3, "1.234": 1234, "1,234": 1.234, "-1.234,5": -1234.5, "NA": None},
        {"0.25": 0.25, "1,234": 1234, "1.234": 1.234, "1,234,567.5": 1234567.5},
        {"1\xa0234,5": 1234.5, "1 000": 1000, "1,5E-3": 0.0015},
        {"1'234.5": 1234.5, "2,5": 2.5, "0.5": 0.5},
        {"1.234": 1.234, "5": 5},
    ],
    "list": [
        *({show(each): each for each in LISTS} for show in (str, json.dumps)),
        *({show(np.array(each)): each for each in LISTS} for show in (str, repr)),
        {str(list(np.array(each))): each for each in LISTS},
        {str(np.arange(100, 130)): list(range(100, 130)), "('a',)": ["a"], "": None},
        {r'{a,"b, \"c\"",NULL,007}': ["a", 'b, "c"', "007"], "{}": [], "{1,2}": [1, 2]},
        {"NA": ["NA"]},
        {"[New York, Lyon]": ["New York", "Lyon"], "{1.10,1.1}": ["1.10", "1.1"]},
    ],
}


@pytest.mark.parametrize(("kind", "column"), [(k, c) for k in COLUMNS for c in COLUMNS[k]])
def test_columns_of_text(kind, column, tmp_path):
    spec, tables = (
        spec_of({"*": kind, "site": "ignore", "click": "ignore"}),
        [written(tmp_path / "t.csv", column)],
    )
    expected = live(spec, *({"features": {"x": value}} for value in column.values()))
    if kind != "category":
        tables.append(pa.table({"x": [cell or None for cell in column]}))
    for table in tables:
        assert hashed(spec, table_events(table, spec)) == expected


def test_json_text_that_is_listed_as_one_category_stays_text(tmp_path):
    spec, path = spec_of({"x": "category"}), written(tmp_path / "t.csv", [text := '{"a": 1}'])
    assert hashed(spec, table_events(path, spec)) == live(spec, {"features": {"x": text}})


def test_the_last_row_of_a_long_column_counts(tmp_path):
    cells, spec = ["1.10"] * 30_000 + ["1.1"], spec_of({"x": "category"})
    events = table_events(written(tmp_path / "t.csv", cells), spec)
    assert hashed(spec, events)[0] == live(spec, {"features": {"x": "1.10"}})[0]


@pytest.mark.parametrize(
    ("kind", "cells", "cause"),
    [
        ("number", ["1,234", "999"], "decimal mark or a thousands mark"),
        ("category", ["1.2345678901234568e+18", "7.0"], "ids may have merged"),
        ("category", ["1.23457E+11", "7"], "ids may have merged"),
        ("list", [str(np.arange(2000))], "cut short"),
    ],
)
def test_ambiguous_columns_are_refused(kind, cells, cause, tmp_path):
    with pytest.raises(SettingsError, match=rf"t\.csv: the column 'x' .*{cause}"):
        table_events(written(tmp_path / "t.csv", cells), spec_of({"x": kind}))


def test_ids_that_became_floats_are_refused():
    with pytest.raises(SettingsError, match=r"'x' .* ids may have merged.*Int64"):
        table_events(pa.table({"x": [1.2345678901234568e18, None]}), spec_of({"x": "category"}))


@pytest.mark.parametrize(
    ("stored", "type_", "value"),
    [
        (4.3, pa.float32(), 4.3),
        ([4.3], pa.list_(pa.float32()), [4.3]),
        ("l'été".encode(), pa.binary(), "l'été"),
        (Decimal("0.50"), pa.decimal128(2, 2), 0.5),
        (Decimal(10**19 + 1), pa.decimal128(38, 9), 10**19 + 1),
        ([("é".encode(), 4.3)], pa.map_(pa.binary(), pa.float32()), {"é": 4.3}),
        (
            {"a b": ["é".encode()], "f": 4.3},
            pa.struct({"a b": pa.list_(pa.binary()), "f": pa.float32()}),
            {"a b": ["é"], "f": 4.3},
        ),
    ],
)
def test_typed_columns(stored, type_, value, tmp_path):
    pq.write_table(pa.table({"x": pa.array([stored, None], type_)}), path := tmp_path / "t.parquet")
    spec, events = spec_of({"*": "category"}), ({"features": {"x": v}} for v in (value, None))
    assert hashed(spec, table_events(path, spec)) == live(spec, *events)


@pytest.mark.parametrize("show", [json.dumps, str])
@pytest.mark.parametrize(("name", "field"), [("features", "*"), ("user", "user.city")])
def test_objects_as_text(name, field, show, tmp_path):
    objects = [{"city": "L'Aquila", "new": True}, {"city": None}]
    cells, spec = list(map(show, objects)), spec_of({field: "category"})
    events = ({"features": each if name == "features" else {name: each}} for each in objects)
    expected = live(spec, *events)
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps({name: cell}) for cell in cells))
    pq.write_table(pa.table({name: cells}), tmp_path / "t.parquet")
    for table in ("t.jsonl", "t.parquet"):
        assert hashed(spec, table_events(tmp_path / table, spec)) == expected
    with pytest.raises(SettingsError, match=f"'{name}' has text that is not JSON"):
        table_events(pa.table({name: [*cells, '{"city": "Ly']}), spec)


def test_padded_partitions_are_numbers(tmp_path):
    for hour in ("08", "10"):
        (tmp_path / f"hour={hour}").mkdir()
        pq.write_table(pa.table({"x": ["08"]}), tmp_path / f"hour={hour}" / "t.parquet")
    spec, rows = spec_of({"*": "category"}), ({"x": "08", "hour": hour} for hour in (8, 10))
    assert hashed(spec, table_events(tmp_path, spec)) == live(
        spec, *({"features": r} for r in rows)
    )


MOMENTS = [datetime(2026, 3, day, hour, 5, 9, tzinfo=UTC) for day, hour in ((4, 0), (13, 12))]


def fitted(table, label="click", time="x"):
    settings = {"name": "t", "features": {"site": "category"}}
    return stream_ftrl.fit(settings, table, label=label, time=time).predictions


def assert_times(table):
    assert fitted(table)["time"].tolist() == [each.replace(tzinfo=None) for each in MOMENTS]


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y/%m/%d %H:%M:%S", "%d.%m.%y %H:%M:%S", "%d/%m/%Y %H:%M:%S.%f", "%d-%b-%y %H.%M.%S"),
        *("%-m/%-d/%y %-I:%M:%S %p", "%B %-d, %Y, %I:%M:%S %p", "%a, %d %b %Y %H:%M:%S GMT"),
        *("%d/%b/%Y:%H:%M:%S %z", "%a %b %e %H:%M:%S UTC %Y", "%Y-%m-%d %I:%M:%S %p"),
    ],
)
def test_dates_that_can_mean_one_thing(pattern, tmp_path):
    assert_times(written(tmp_path / "t.csv", [each.strftime(pattern) for each in MOMENTS]))


def test_dates_with_offsets(tmp_path):
    cells = ["3 Mar 2026 19:05:09 -05", "13 Mar 2026 17:35:09 GMT+05:30"]
    assert_times(written(tmp_path / "t.csv", cells))


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["3/4/2026", "3/5/2026"], "column 'x' does not show whether the day or the month"),
        (["13/4/2026", "4/13/2026"], "column 'x' has the day first in '13/4/2026'"),
        (["13/04/26"], "column 'x' does not show whether the day or the year"),
        (["13/4/2026", "31/4/2026"], "row 2: .*x is '31/4/2026'"),
    ],
)
def test_other_dates_are_refused(cells, cause, tmp_path):
    with pytest.raises(SettingsError, match=rf"t\.csv.*{cause}"):
        fitted(written(tmp_path / "t.csv", cells))


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_timestamps(unit, zone, tmp_path):
    times = pa.array(MOMENTS).cast(pa.timestamp(unit, zone))
    assert_times(table := pa.table({"x": times, "site": ["a", "b"], "click": [0, 1]}))
    pq.write_table(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=unit == "s")
    assert_times(tmp_path / "t.parquet")


@pytest.mark.parametrize("cells", [("t", "f"), ("Yes", "no"), ("Y", "N"), ("1,0", "0,0")])
def test_labels(cells, tmp_path):
    labels = fitted(written(tmp_path / "t.csv", [*cells, cells[0]]), "x", None)["label"]
    assert sorted(labels) == [0, 1, 1]


def test_dates_may_change_their_form_in_a_later_file(tmp_path):
    written(tmp_path / "a.csv", [MOMENTS[0].isoformat()])
    (tmp_path / "b.csv").write_text("x,site,click\n3/13/2026 12:05:09 PM,a,1\n")
    assert_times(tmp_path)


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA, pd.NaT])
def test_a_gap_does_not_change_how_text_in_objects_is_read(gap):
    frame = pd.DataFrame({"x": ["['p']", gap], "y": ["1,5", gap]}, dtype=object)
    spec, events = spec_of({"x": "list", "y": "number"}), ({"x": ["p"], "y": 1.5}, {})
    assert hashed(spec, table_events(frame, spec)) == live(spec, *({"features": e} for e in events))
