"""A cell must give the key that its value gives in a live event."""

import gzip
import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stream_ftrl.batches import Blobs
from stream_ftrl.config.loading import build_settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.sources.files import zstd
from stream_ftrl.tables.layout import table_events


def spec_of(features, /, **impressions):
    tree = {"name": "t", "features": features, "impressions": impressions}
    return FeatureSpec.of(build_settings(tree))


def hashed(spec, events):
    features, parse_errors = Hasher(spec).hash(events)
    assert not parse_errors.any()
    rows = (features.between(n, n + 1) for n in range(features.size))
    return [sorted(zip(row.keys.tolist(), row.values.tolist(), strict=True)) for row in rows]


def live(spec, *events):
    return hashed(spec, Blobs.of([json.dumps(event).encode() for event in events]))


CELLS = {
    "category": {
        **{"True": True, "FALSE": False},
        **{"\\N": None, "": None, "NULL": None},
        **{text: text for text in ("1e234567", "12345e67", "007", "NA", "1.2.3", "a\\b", "é")},
        '"a ""b"",\nc"': 'a "b",\nc',
    },
    "number": {".5": 0.5, "+2": 2, "5.": 5, "007": 7, "1e3": 1000, "NA": None, "nan": None},
    "list": {'"[""a"", ""b""]"': ["a", "b"], "\"['a', 'b']\"": ["a", "b"], "a": ["a"], "": None},
}


@pytest.mark.parametrize("kind", CELLS)
def test_csv_cells(kind, tmp_path):
    (path := tmp_path / "t.csv").write_text("n,x\n" + "".join(f"1,{c}\n" for c in CELLS[kind]))
    spec, events = spec_of({"x": kind}), ({"features": {"x": v}} for v in CELLS[kind].values())
    assert hashed(spec, table_events(path, spec)) == live(spec, *events)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_keep_their_types_and_unused_columns_are_ignored(make):
    rows = [
        {"ad": 7.0, "on": True, "os": "7.0", "tags": ["a", "b"], "user": {"age": 3}},
        {"ad": None, "on": False, "os": None, "tags": ["c"], "user": {"age": 4}},
    ]
    spec = spec_of(dict.fromkeys(["ad", "on", "os", "user.age"], "category") | {"tags": "list"})
    table = make({name: [row[name] for row in rows] for name in rows[0]} | {"raw": [b"\xff"] * 2})
    assert hashed(spec, table_events(table, spec)) == live(spec, *({"features": r} for r in rows))


@pytest.mark.parametrize("root", ["$", "data.context"])
def test_columns_go_where_the_settings_put_the_features(root):
    fields = {"*": "category", "debug": "ignore", "imp[0].w": "number"}
    spec = spec_of(
        fields | {"both": {"kind": "cross", "of": ["user.os", "imp[1].h"]}}, features=root
    )
    table = pa.table({"user.os": ["x"], "imp[0].w": [3], "imp[1].h": [2], "debug.trace": ["t"]})
    own = {"user": {"os": "x"}, "imp": [{"w": 3}, {"h": 2}], "debug": {"trace": "t"}}
    event = own if root == "$" else {"data": {"context": own}}
    assert hashed(spec, table_events(table, spec)) == live(spec, event)


def test_every_format_gives_the_same_events(tmp_path):
    rows = [{"day": "2026-01-01T00:00:00Z", "id": "1e234567", "a": 7}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "t[1].parquet")
    (tmp_path / "t.jsonl.gz").write_bytes(gzip.compress(json.dumps(rows[0]).encode()))
    (tmp_path / "events.ndjson").write_text(json.dumps({"features": rows[0]}))
    text = b"\nday\tid\ta\n2026-01-01T00:00:00Z\t1e234567\t7\n\t\t\n"
    (tmp_path / "t.tsv.zst").write_bytes(zstd.compress(text))
    spec = spec_of({"*": "category"})
    for path in tmp_path.iterdir():
        assert hashed(spec, table_events(path, spec)) == live(spec, {"features": rows[0]}), path


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": "x,x\n1,2"}, "two columns named 'x'"),
        ({"a.csv": ""}, "is empty"),
        ({"a.csv": "y\n1"}, "no column of .* is under `features`"),
        ({"a.csv": "x\n1", "b.csv": "x,y\n1,2"}, "only one of .* has a column 'y'"),
        ({"a.csv": "x\n1", "b.jsonl": "{}"}, "mix CSV and JSON Lines"),
        ({"a.jsonl": '{"x": 1}\n{"x'}, "Malformed JSON"),
        ({"a.parquet": "x\n1"}, "cannot read .*a.parquet"),
    ],
)
def test_refusals_name_their_cause(files, message, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(SettingsError, match=message):
        table_events(tmp_path, spec_of({"x": "category"}))


def test_parquet_names_may_differ_in_case_within_a_file_but_not_between_files(tmp_path):
    spec, row = spec_of({"*": "category"}), {"ad": 1, "Ad": 2, "user": {"id": 1, "Id": 2}}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "0.parquet")
    assert hashed(spec, table_events(tmp_path, spec)) == live(spec, {"features": row})
    for name in ("ad", "Ad"):
        pq.write_table(pa.table({name: [1]}), tmp_path / f"{int(name == 'Ad')}.parquet")
    with pytest.raises(SettingsError, match="'ad' and 'Ad' differ only in case"):
        table_events(tmp_path, spec)
