"""Log loss of the defaults: beside Vowpal Wabbit's grid and LightGBM on real logs, and beside fixed
rates, buckets and LightGBM on simulated ones.

    python -m benchmarks.quality [real] [grid] [slates] [cost] [numbers] [trees] [number_cost]
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import lightgbm
import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from vowpalwabbit import Workspace

import stream_ftrl
from benchmarks.common import ROOT, scratch
from stream_ftrl.batches import EXEMPT, Blobs, LabelledRows
from stream_ftrl.config.loading import build_settings
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.join.rules import importance
from stream_ftrl.metrics.quality import evaluate
from stream_ftrl.model.model import Model
from tests.model.reference import progressively
from tests.tables import numbers as tables
from tests.tools.serving import serve
from tests.traffic import Traffic

DATA = ROOT.parent / "shared/data"
EVENTS = 1_000_000
AMOUNTS = (  # KuaiRand's. Avazu has none.
    *("duration_ms", "server_width", "server_height", "register_days"),
    *("follow_user_num", "fans_user_num", "friend_user_num"),
)
VOWPAL_WABBIT = [
    *(f"--ftrl --ftrl_alpha {a} --ftrl_beta {b}" for a, b in product((0.03, 0.1, 0.3), (0.1, 1))),
    *(f"-l {rate}" for rate in (0.1, 0.25, 0.5, 1)),
]
FIXED_RATES = [
    (f"model.linear.alpha={linear}", *factors)
    for linear in (0.02, 0.05, 0.12)
    for factors in (
        ["model.factors=0"],
        *([f"model.interactions.alpha={a}"] for a in (0.1, 0.3, 1)),
    )
]
FIXED = "model.self_tuning=false"
CHANGES = "model.half_life=null", FIXED, "model.factors=0", "model.admission.kind=bloom"


def avazu() -> pa.Table:
    """Most of its rows share the first hour, so it has no times from which to serve."""
    log = pd.read_csv(DATA / "avazu/train.csv.gz", dtype=str).drop(columns="id")
    return pa.table(log.assign(click=log["click"] == "1", time=0, hour=log["hour"].str[-2:]))


def kuairand() -> pa.Table:
    log = pyarrow.parquet.read_table(DATA / "kuairand/log.parquet")
    features = log.drop_columns(["click", "time"])
    times = log["time"].cast(pa.timestamp("ms")).cast(pa.int64())
    return features.append_column("click", log["click"].cast("bool")).append_column("time", times)


LOGS = {"Avazu": avazu, "KuaiRand": kuairand}


def settings(*overrides: str):
    return build_settings({"name": "quality", "features": {"*": "category"}}, overrides)


def loss_of(labels, predictions) -> float:
    return evaluate(labels, np.ones(len(labels), np.float32), predictions).log_loss


def progressive(rows: LabelledRows, *overrides: str) -> float:
    """Sampled-out examples are predicted too, so every loss is over all the traffic."""
    return loss_of(rows.labels, progressively(Model(settings(*overrides).model), rows))


def served(rows: LabelledRows, *overrides: str) -> float:
    return loss_of(rows.labels, serve(settings(*overrides), [rows]))


def simulated(traffic: Traffic, rate: float = 1.0) -> LabelledRows:
    batch = traffic.next(EVENTS)
    draws = np.where(batch.labels, EXEMPT, np.random.default_rng(0).random(batch.size))
    columns = batch.labels, importance(draws, rate), batch.times, batch.requests(), draws
    return LabelledRows(batch.features(), *columns)


def real_log(name: str) -> tuple[LabelledRows, list[dict]]:
    table = LOGS[name]()
    labels = table["click"].to_pylist()
    times = table["time"].to_pylist()
    events = table.drop_columns(["click", "time"]).to_pylist()
    texts = Blobs.of([msgspec.json.encode({"features": event}) for event in events])
    features, ones = Hasher(FeatureSpec.of(settings())).hash(texts)[0], np.ones(len(labels))
    columns = np.array(labels), ones.astype("f4"), np.array(times), (0 * ones).astype("u8"), ones
    return LabelledRows(features, *columns), events


def vowpal_wabbit(labels, events: list[dict]) -> tuple[float, str]:
    losses, clean = [], str.maketrans(" |:", "___")
    with scratch() as directory:
        with (directory / "rows").open("w") as file:
            for label, event in zip(labels, events, strict=True):
                words = (f"{name}={value}".translate(clean) for name, value in event.items())
                print(1 if label else -1, "|", *words, file=file)
        for options in VOWPAL_WABBIT:
            common = f"--loss_function logistic -b 24 --quiet --holdout_off -d {directory}/rows"
            with Workspace(f"{options} {common}") as workspace:
                losses.append((workspace.get_sum_loss() / len(events), options))
    return min(losses)


def real() -> None:
    for name in LOGS if DATA.is_dir() else ():
        rows, events = real_log(name)
        print(
            "{}: Vowpal Wabbit's best {:.4f} ({})".format(name, *vowpal_wabbit(rows.labels, events))
        )
        for more in ([], *([change] for change in CHANGES)):
            late = f", served {served(rows, *more):.4f}" if rows.watermarks.any() else ""
            print(f"  {' '.join(more) or 'defaults'}: {progressive(rows, *more):.4f}{late}")


def grid() -> None:
    for fields, clicked, planted in product((6, 22, 40), (0.005, 0.1), (1.0, 0.0)):
        for rate in (1.0, 0.1):
            traffic = Traffic(fields, click_rate=clicked, interactions=planted, uneven=fields == 22)
            rows, runs = simulated(traffic, rate), [(), *((FIXED, *r) for r in FIXED_RATES)]
            with ThreadPoolExecutor(2) as threads:
                ours, *fixed = threads.map(lambda more, rows=rows: progressive(rows, *more), runs)
            print(
                f"{fields} fields, {clicked:.1%} clicked, interactions {planted}, r = {rate}: "
                f"{ours:.5f}, {ours / min(fixed) - 1:+.2%} against the best fixed rates",
                flush=True,
            )


def slates() -> None:
    for size in (5, 20, 100):
        rows = simulated(Traffic(12, request_size=size, slates=True, item_lifetime=300_000))
        blind = served(rows._replace(requests=0 * rows.requests))
        print(
            f"slates of {size}: served loss {served(rows):.4f}, with fixed rates "
            f"{served(rows, FIXED):.4f}, tuned with no request id {blind:.4f}"
        )


def cost() -> None:
    rows, seconds = simulated(Traffic()), {}
    for more in [(), (FIXED,), (FIXED, "model.interactions.min_count=10")] * 5:
        started = time.perf_counter()
        progressive(rows, *more)
        seconds[more] = min(seconds.get(more, 1e9), time.perf_counter() - started)
    for more, least in seconds.items():
        print(f"{' '.join(more) or 'defaults'}: {1e6 * least / EVENTS:.3f} µs an example")


def split_losses(frame, features: dict) -> tuple[float, float]:
    """On the last fifth: of the weights from before it, and of a model that goes on learning."""
    cut, labels = len(frame) * 4 // 5, frame["click"].to_numpy()
    frame = frame.assign(time=1_700_000_000_000 + 100 * np.arange(len(frame)))  # keeps the order
    before, whole = (
        stream_ftrl.fit(
            {"name": "t", "features": features}, rows, label="click", time="time", served=False
        )
        for rows in (frame[:cut], frame)
    )
    frozen = before.scorer.predict_batch(frame[cut:])
    return loss_of(labels[cut:], frozen), loss_of(
        labels[cut:], whole.predictions["prediction"][cut:]
    )


def lightgbm_loss(frame, features: dict) -> float:
    """On the last fifth. The tenth before it chooses leaves and rounds, and is then learnt too."""
    categories = {name: "category" for name, kind in features.items() if kind == "category"}
    x, y = frame[list(features)].astype(categories), frame["click"].to_numpy()
    early, cut, tried = len(y) * 7 // 10, len(y) * 4 // 5, []
    for leaves in (7, 31):
        options = {"objective": "binary", "num_leaves": leaves, "num_threads": 1, "verbose": -1}
        learnt = lightgbm.Dataset(x[:early], y[:early])
        judged = learnt.create_valid(x[early:cut], y[early:cut])
        stop = lightgbm.early_stopping(30, verbose=False)
        model = lightgbm.train(options, learnt, 2000, [judged], callbacks=[stop])
        tried.append((model.best_score["valid_0"]["binary_logloss"], model.best_iteration, options))
    _, rounds, options = min(tried, key=lambda each: each[0])
    model = lightgbm.train(options, lightgbm.Dataset(x[:cut], y[:cut]), rounds)
    return loss_of(y[cut:], model.predict(x[cut:]))


def numbers() -> None:
    for size, effect in product((20_000, 200_000), tables.EFFECTS):
        frame = tables.table(effect, size)
        plain = tables.features(frame)
        ours, going_on = split_losses(frame, plain)
        best, count = min(
            (split_losses(frame, tables.features(frame, n))[0], n) for n in tables.BUCKETS
        )
        print(
            f"{size:,} rows, {effect}: {ours:.4f} (learning on {going_on:.4f}), {count} buckets "
            f"{best:.4f} ({ours / best - 1:+.2%}), LightGBM {lightgbm_loss(frame, plain):.4f}",
            flush=True,
        )


def trees() -> None:
    for name in LOGS if DATA.is_dir() else ():
        frame = LOGS[name]().drop_columns("time").to_pandas(ignore_metadata=True)
        names = frame.columns.drop("click")
        features = {each: "number" if each in AMOUNTS else "category" for each in names}
        print(
            "{}: {:.4f} (learning on {:.4f}),".format(name, *split_losses(frame, features)),
            f"LightGBM {lightgbm_loss(frame, features):.4f}",
            flush=True,
        )


def number_cost() -> None:
    frame = tables.table("all four", 200_000)
    events = frame[list(tables.NUMBERS)].to_dict("records")
    texts = Blobs.of([msgspec.json.encode({"features": event}) for event in events])
    readings = {
        "number": dict.fromkeys(tables.NUMBERS, "number"),
        "20 buckets": tables.features(frame, 20),
        "log": {name: {"kind": "number", "transform": "log"} for name in tables.NUMBERS},
    }
    for reading, features in readings.items():
        own, seconds = build_settings({"name": "t", "features": features}), []
        for _ in range(5):
            model, started = Model(own.model), time.process_time()
            rows = LabelledRows.unlabelled(Hasher(FeatureSpec.of(own)).hash(texts)[0])
            model.learn(rows._replace(labels=frame["click"].to_numpy(), weights=rows.weights + 1))
            seconds.append(time.process_time() - started)
        stats, fields = model.stats(), len(tables.NUMBERS)
        print(
            f"{reading}: {1e9 * min(seconds) / len(frame) / fields:.0f} ns to hash and learn. A "
            f"field has {stats.features / fields:.0f} features and "
            f"{stats.factor_vectors / fields:.0f} vectors, in "
            f"{(stats.bytes - Model(own.model).stats().bytes) / fields:,.0f} bytes"
        )


if __name__ == "__main__":
    for part in (real, grid, slates, cost, numbers, trees, number_cost):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
