"""A shaped stream against its flattened twin: from files, on Kafka, and through workers."""

import gzip
import json
import random

import numpy as np
import pytest
import yaml

from stream_ftrl import Scorer
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.sources.files import zstd
from tests.cli.replaying import nonzero, replay
from tests.harness import cli
from tests.traffic import Traffic

FEATURES = {"user": "category", "items.sku": "category", "items.$position": "category"}
SHAPE = {
    "impressions": {
        "where": {"type": "shown", "bot": {"not": True}},
        "each": "items",
        "id": ["request_id", "items.sku"],
        "features": "$",
    },
    "clicks": {"where": {"type": "click"}, "id": ["request_id", "sku"]},
}


def streams(requests):
    """All the events of the shaped stream, and the twin's impressions and clicks."""
    batch = Traffic(3, request_size=5, slates=True, click_rate=0.2).next(5 * requests)
    shaped, shown, clicked = [], [], []
    for request in range(requests):
        rows, time = range(5 * request, 5 * request + 5), 1_700_000_000_000 + 500 * request
        head = {"request_id": request, "timestamp": time, "user": int(batch.codes[0, rows[0]])}
        items = [{"sku": f"{batch.codes[1, row]}-{row % 5}"} for row in rows]
        shaped.append(head | {"type": "shown", "items": items})
        shaped.append(head | {"type": "shown", "items": items, "bot": True, "request_id": -1})
        for place, (row, item) in enumerate(zip(rows, items, strict=True)):
            shown.append(head | {"impression_id": row, "items": item | {"$position": place}})
            if batch.labels[row]:
                click = {"request_id": request, "timestamp": time + 300}
                clicked.append(click | {"impression_id": row})
                shaped.append(click | {"type": "click", **item})
    return shaped, shown, clicked


def lines(events):
    return "".join(json.dumps(event) + "\n" for event in events).encode()


def config(directory, name, **sections):
    tree = {"name": name, "features": FEATURES, "sampling": {"negative_rate": 0.5}, **sections}
    (directory / name).write_text(yaml.safe_dump(tree))
    return directory / name


def twin_report(directory, shown, clicked):
    files = directory / "shown", directory / "clicked"
    files[0].write_bytes(lines(shown)), files[1].write_bytes(lines(clicked))
    flat = config(directory, "flat", impressions={"features": "$"})
    return replay(directory, *files, "--flush", config=flat)


def test_files_in_many_parts_give_the_twins_model_and_the_scorer_takes_the_slates(tmp_path):
    shaped, shown, clicked = streams(2000)
    (parts := tmp_path / "parts").mkdir()
    for number, (suffix, pack) in enumerate(
        {"gz": gzip.compress, "zst": zstd.compress, "jsonl": bytes}.items()
    ):
        own = [event for event in shaped if event["timestamp"] // 500 % 3 == number]
        (parts / f"{number}.{suffix}").write_bytes(pack(lines(own)))
    (parts / "_SUCCESS").write_text("done")
    weights, settings = tmp_path / "weights", config(tmp_path, "shaped", **SHAPE)
    more = "--clicks", parts / "2.jsonl", "--flush", "--weights-out", weights
    report = replay(tmp_path, parts, parts / "[01].*", *more, config=settings)
    twin = twin_report(tmp_path, shown, clicked)
    assert (report["model_digest"], report["log_loss"]) == (twin["model_digest"], twin["log_loss"])
    assert nonzero(report["impressions"]) == nonzero(twin["impressions"]) | {
        "filtered": 10_000 + len(clicked)
    }

    scorer = Scorer.load(weights)
    each = scorer.predict_batch(shaped[:1]).tolist()
    assert each == [scorer.predict(event) for event in shown[:5]]
    assert len(set(each)) == 5
    with pytest.raises(StreamFtrlError, match="a slate of 5 items"):
        scorer.predict(shaped[0])
    scored = cli("score", "--weights", weights, stdin=json.dumps(shaped[0])).stdout.splitlines()
    assert [json.loads(line) for line in scored] == [
        {"impression_id": [0, item["sku"]], "prediction": p}
        for item, p in zip(shaped[0]["items"], each, strict=True)
    ]


@pytest.mark.parametrize("commands", [["run"], ["join", "train"]], ids=" ".join)
def test_two_shared_topics_with_kills_give_the_twins_model(deployment, commands):
    shaped, shown, clicked = streams(9000)
    topics = {f"{deployment.name}.eu": 2, f"{deployment.name}.us": 1}
    deployment._tree["features"] = FEATURES
    deployment.configure(
        **{side: shape | {"topic": list(topics)} for side, shape in SHAPE.items()},
        sampling={"negative_rate": 0.5},
        kafka={
            "session.timeout.ms": 4000,
            "heartbeat.interval.ms": 500,
            "transaction.timeout.ms": 5000,
        },
    )
    for topic, partitions in topics.items():
        deployment.cluster.ensure_topic(topic, partitions, {"retention.ms": "-1"})
    end = shaped[-1]["timestamp"]
    closing = [
        {"type": "click", "request_id": 0, "sku": "-", "timestamp": end + 4000 * n}
        for n in range(400)
    ]
    places = [(topic, number) for topic, count in topics.items() for number in range(count)]

    processes = []
    for part in np.array_split(np.array(shaped + closing), 3):
        for process in processes:
            process.kill()
        for at, (topic, number) in enumerate(places):
            own = [e | {"impression_id": "-"} for e in part if e["timestamp"] // 500 % 3 == at]
            deployment.send(topic, [(event, number) for event in own])
        before, processes = deployment.newest().get("examples", 0), []
        for command in commands:
            processes.append(deployment.start(command))
            processes[-1].says("joining the|backfilling")
        processes[-1].until(lambda: deployment.newest().get("examples", 0) > before)  # noqa: B023
    twin = twin_report(deployment.directory, shown, clicked)
    deployment.learns_all_of(processes[-1], twin)
    assert deployment.replay("--flush")["log_loss"] == twin["log_loss"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[{"a": 1},\n{"a": 2}]', "is a JSON array"),
        ('{"a": 1}'.encode("utf-16"), "is UTF-16"),
        (gzip.compress(b"{}"), "is gzip, not JSON Lines. End its name in .gz"),
        (b"BZh9", "is bzip2"),
    ],
    ids=["array", "utf-16", "gzip", "bzip2"],
)
def test_a_file_in_another_form_is_named(content, message, tmp_path):
    (tmp_path / "a").write_bytes(content), (tmp_path / "b").touch()
    files = "--impressions", tmp_path / "a", "--clicks", tmp_path / "b"
    assert message in cli("replay", "-c", config(tmp_path, "c"), *files, code=1).stderr


def test_inputs_that_would_be_mislabelled_are_refused(tmp_path):
    _, shown, clicked = streams(3000)
    settings = config(tmp_path, "c", impressions={"features": "$"})

    def refusal(impressions, clicks, *more, code=1):
        (
            (tmp_path / "a").write_bytes(lines(impressions)),
            (tmp_path / "b").write_bytes(lines(clicks)),
        )
        files = "--impressions", tmp_path / "a", "--clicks", tmp_path / "b"
        return cli("replay", "-c", settings, *files, "--flush", *more, code=code).stderr

    shuffled = random.Random(0).sample(clicked, len(clicked))
    assert "sorted by time" in refusal(shown, clicked[::-1])
    assert "clicks are out of order" in refusal(shown, shuffled)
    assert "impressions are out of order" in refusal(shown[::-1], clicked)
    assert "every impression is its own click" in refusal(shown, shown)
    assert "must tell them apart" in refusal(shown, [], "--clicks", tmp_path / "a", code=2)
    assert "--from is given twice" in refusal([], [], "--from=1d", "--from", "2d", code=2)
