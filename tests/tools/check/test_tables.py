"""`check` on a simulated table."""

import csv
import json
import random
import re

import numpy as np
import pandas as pd
import pytest
import yaml

import stream_ftrl
from stream_ftrl.cli.passes import check
from stream_ftrl.errors import StreamFtrlError


def simulated(count=1500):
    draw = random.Random(5)
    rows = []
    for number in range(count):
        site = draw.choice(["news", "sport", "mail"])
        clicked = draw.random() < (0.5 if site == "news" else 0.1)
        rows.append(
            {
                "id": f"e{number}",
                "shown_at": 1_770_000_000 + number,
                "clicked": int(clicked),
                "site": site,
                "is_new": draw.randrange(2),
                "price": round(draw.uniform(0.1, 9), 2),
                "build": draw.choice(["1.1", "1.10", "1.2"]),
                "ad_id": draw.randrange(30),
                "tags": draw.sample(["a", "b", "c", "d"], 2),
                "user_vector": [round(draw.gauss(0, 1), 3) for _ in range(4)],
                "ad_vector": [round(draw.gauss(0, 1), 3) for _ in range(4)],
                "contact": f"p{draw.randrange(50)}@example.com",
                "shop": "only",
                "dwell": round(draw.uniform(1, 60), 1) if clicked else 0,
            }
        )
    return rows


def written(path, rows):
    with path.open("w", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    return path


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
def test_a_draft_fits_the_table_and_live_events(tmp_path, capsys, name):
    rows = simulated()
    path = written(tmp_path / name, rows)
    check(tables=[path], draft=True)
    text = capsys.readouterr().out
    tree = yaml.safe_load(text)
    assert tree["features"] == {
        "site": "category",
        "is_new": "category",
        "price": "number",
        "build": "category",
        "ad_id": {"explore": True},
        "tags": "list",
        "user_vector_dot_ad_vector": {"kind": "dot", "of": ["user_vector", "ad_vector"]},
    }
    assert (tree["impressions"]["id"], tree["impressions"]["time"]) == ("id", "shown_at")
    assert "'dwell' gives the label away" in text
    assert "'contact' holds mail addresses" in text
    assert "example.com" not in text
    scorer = stream_ftrl.fit(tree, path, label="clicked").scorer
    news, sport = scorer.predict_batch([rows[0] | {"site": "news"}, rows[0] | {"site": "sport"}])
    assert news > 2 * sport


def test_the_whole_sample_decides(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("stream_ftrl.tools.check.fields._MOST_ROWS", 2000)
    draw = random.Random(1)
    rows = [
        {
            "click": draw.randrange(2),
            "ts": 1_770_000_000 + n,
            "size": "large" if n == 999 else draw.choice([0.5, 1.5]),
            "weight": 2.5 if n == 1999 else draw.randrange(4),
            "late": "a" if n < 900 else "b",
        }
        for n in range(2000)
    ]
    check(tables=[written(tmp_path / "log.csv", rows)], draft=True)
    features = yaml.safe_load(capsys.readouterr().out)["features"]
    assert features == {"size": "category", "weight": "number", "late": "category"}


def test_a_label_in_doubt_is_refused_with_the_choices(tmp_path):
    rows = [{"sold": n % 2, "liked": n // 2 % 2, "site": n % 5} for n in range(20)]
    with pytest.raises(StreamFtrlError, match=r"--label.*'sold', 'liked'\.$"):
        check(tables=[written(tmp_path / "log.csv", rows)], draft=True)


def test_check_reports_fields_leaks_and_personal_data(tmp_path, capsys):
    rows = simulated()
    with pytest.raises(StreamFtrlError, match=r"(?s)'dwell' gives the label away.*'contact'"):
        check(tables=[written(tmp_path / "log.csv", rows)], time="shown_at")
    printed = capsys.readouterr().out
    assert f"usable: 1,500. clicked: {sum(row['clicked'] for row in rows)}." in printed
    assert "price" in printed


def test_decimal_commas_are_numbers(tmp_path, capsys):
    lines = (f"{n % 2};{n % 7},25;{n % 3},{n % 5},9\n" for n in range(300))
    (path := tmp_path / "log.csv").write_text("click;ratio;topics\n" + "".join(lines))
    check(tables=[path], draft=True)
    features = yaml.safe_load(capsys.readouterr().out)["features"]
    assert features == {"ratio": "number", "topics": {"kind": "list", "separator": ","}}


@pytest.mark.parametrize(
    ("text", "cause"), [(b'{"y": 1}\r{"y": 0}\r', "carriage return"), (b'// a\n{"y": 1}', "line 1")]
)
def test_what_is_not_json_lines_is_named(tmp_path, text, cause):
    (path := tmp_path / "log.jsonl").write_bytes(text)
    with pytest.raises(StreamFtrlError, match=cause):
        check(tables=[path])


def test_a_draft_says_how_to_fit_a_downsampled_table(tmp_path, capsys):
    rows = [row | {"sample_weight": 1 if row["clicked"] else 10} for row in simulated()]
    check(tables=[written(tmp_path / "log.csv", rows)], draft=True)
    notes = [line for line in capsys.readouterr().out.splitlines() if "--weight" in line]
    assert len(notes) == 1
    assert "'sample_weight'" in notes[0]


@pytest.mark.parametrize("name", ["log.csv", "log.csv.gz", "log.jsonl", "log.parquet", "parts"])
def test_a_large_table_is_sampled_from_all_over(tmp_path, capsys, monkeypatch, name):
    monkeypatch.setattr("stream_ftrl.tables.sampling._MOST_TEXT_BYTES", 2**16)
    monkeypatch.setattr("stream_ftrl.tables.files._SKIMMED_CELLS", 20_000)
    monkeypatch.setattr("stream_ftrl.tools.check.table._MOST_ROWS", 2000)
    rows = np.arange(40_000)
    frame = pd.DataFrame({"click": rows >= 38_000, "site": rows % 7, "late": rows // 20_000})
    path = tmp_path / name
    if name == "parts":
        path.mkdir()
        for number in range(100):
            frame[400 * number :][:400].to_csv(path / f"{number:03}.csv", index=False)
    elif name.endswith("parquet"):
        frame.to_parquet(path, row_group_size=1000)
    elif name.endswith("jsonl"):
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_csv(path, index=False)
    check(tables=[path])
    printed = capsys.readouterr().out
    usable, clicked = re.search(r"usable: ([\d,]+)\. clicked: (\d+)", printed).groups()
    assert 500 < int(usable.replace(",", "")) <= 2200
    assert int(clicked) > 0
    assert re.search(r"late +integer +100% +2\b", printed)


def test_a_skimmed_table_gives_what_the_whole_one_does(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("stream_ftrl.tables.sampling._MOST_TEXT_BYTES", 2**14)
    rows = [{"click": n % 2, "site": n % 7, "title": f"one,\ntwo\n{n % 3}"} for n in range(9000)]
    check(tables=[written(tmp_path / "lines.csv", rows)], draft=True)
    assert yaml.safe_load(capsys.readouterr().out)["features"].keys() == {"site", "title"}
    rare = [{"click": int(n == 4321), "site": n % 7} for n in range(9000)]
    check(tables=[written(tmp_path / "rare.csv", rare)])
    assert "clicked: 1." in capsys.readouterr().out
    with (path := tmp_path / "rare.csv").open("a") as file:
        file.write("1,2,3\n")
    with pytest.raises(StreamFtrlError, match=r"rare\.csv: line 9002 has 3 cells"):
        check(tables=[path])
