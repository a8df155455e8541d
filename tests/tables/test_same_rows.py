"""The same simulated rows give one model and the same scores, however they are written."""

import csv
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import stream_ftrl

POOLS = {
    "city": ["Lyon", "L'Aquila", "São Paulo", 'the "Hub"', "a,b;c", "a\\b", "two\nlines", "NA"],
    "version": ["1.1", "1.10", "2.0", "2"],
    "code": ["007", "7", "1e5", "+49"],
    "ad": [0, 7, -3, 2**40],
    "wide": [2**62, 2**62 + 1],
    "ratio": [0.5, 7.0, 1e-5, 0.1 + 0.2],
    "is_new": [True, False],
    "price": [0.0, 0.25, 1.234, -17.5, 1e12],
    "tags": [[], ["a"], ["it's", "b, c"], ["é", 'say "a"']],
    "user": [{"os": "ios", "age": 30}, {"os": "l'autre", "age": 41}],
}
SETTINGS = {"name": "t", "features": {"*": "category", "price": "number", "tags": "list"}}


def simulated(seed, size=200):
    rng = np.random.default_rng(seed)
    # With a gap, pandas would round the wide ids before they could be read.
    gaps = {name: rng.choice([0, 0.3]) for name in POOLS} | {"wide": 0}
    return [
        {
            "timestamp": 1_700_000_000_000 + 1000 * int(second),
            "click": int(rng.random() < 0.3),
            **{
                name: None if rng.random() < gaps[name] else pool[rng.integers(len(pool))]
                for name, pool in POOLS.items()
            },
        }
        for second in rng.permutation(size)
    ]


def forms(rows, folder):
    pandas, polars = pd.DataFrame(rows), pl.DataFrame(rows, infer_schema_length=None)
    (folder / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with (folder / "t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    pandas.to_csv(folder / "pandas.tsv", sep="\t", index=False)
    polars.write_parquet(folder / "t.parquet")
    return {path.name: path for path in folder.iterdir()} | {"pandas": pandas, "polars": polars}


@pytest.mark.parametrize("seed", range(3))
def test_every_form_gives_one_digest_and_the_scores_of_live_events(seed, tmp_path):
    rows, digests, scores = simulated(seed), {}, {}
    events = [{"features": {name: row[name] for name in POOLS}} for row in rows]
    for name, table in forms(rows, tmp_path).items():
        result = stream_ftrl.fit(SETTINGS, table, label="click")
        digests[name] = result.report["model_digest"]
        live = list(result.scorer.predict_batch(events))
        assert len(set(live)) > len(rows) / 2
        assert scores.setdefault("first", live) == live, name
        if name in ("pandas", "polars"):
            assert list(result.scorer.predict_batch(table)) == live, name
    assert len(set(digests.values())) == 1, digests
