"""What is timed. An entry's name is a command's or a public call's, and then any variant."""

import json
import time
import timeit
from collections.abc import Callable
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from typing import NamedTuple

import stream_ftrl
from benchmarks.common import STREAM_FTRL, Cost, cpu_seconds, run
from benchmarks.interface.workload import Workload
from stream_ftrl import Chooser, FTRLClassifier, Scorer
from stream_ftrl.config.loading import load_settings
from stream_ftrl.trainer.operations import list_weights
from tests.harness import Process
from tests.serving.server import serving

Measure = Callable[[Workload], Cost]
_LEAST_SECONDS = 0.05  # for which a quick call is repeated, in each of three rounds
LABELS = "--label=click", "--time=timestamp"


class Entry(NamedTuple):
    name: str
    measure: Measure
    per: str | None = None
    """The field of `Sizes` that its time grows with."""
    beside: str | None = None
    """An earlier entry that does about the least work for the same result."""
    is_sized: bool = True
    """Whether it has an input, and so a small and a large one."""


# Ways to measure


def once(call: Callable[[], object]) -> Cost:
    wall = time.perf_counter()
    cpu = time.process_time()
    call()
    return Cost(time.perf_counter() - wall, time.process_time() - cpu)


def warm(call: Callable[..., object], *arguments: object, **options: object) -> Cost:
    """Return the cost of a call in this process, after a first one that loads its kernels."""
    bound = partial(call, *arguments, **options)
    bound()
    trial = once(bound)
    if trial.seconds > 4 * _LEAST_SECONDS:
        return trial
    number = 1 + int(_LEAST_SECONDS / trial.seconds)
    best = min(once(lambda: timeit.timeit(bound, number=number)) for _ in range(3))
    return Cost(best.seconds / number, best.cpu_seconds / number)


def until_done(start: Callable[[], Process], is_done: Callable[[Process], object]) -> Cost:
    """Return the cost of a live process, from its start until it is done and has stopped."""
    started = time.perf_counter()
    process = start()
    process.until(lambda: is_done(process))
    cpu = cpu_seconds(process.child.pid)
    process.stop()
    return Cost(time.perf_counter() - started, cpu)


# Commands


def on_files(*words: str) -> Measure:
    return lambda work: work.command(*words, *work.files)


def on_table(kind: str, *words: str) -> Measure:
    return lambda work: work.command(*words, getattr(work, kind), *LABELS)


def on_topics(*words: str) -> Measure:
    return lambda work: work.command(*words, config=work.topics.config)


def writing(option: str, name: str) -> Measure:
    """Return the measure of a replay that writes a file."""
    return lambda work: on_files("replay", "--flush", f"{option}={work.directory / name}")(work)


def many_partitions(work: Workload) -> Cost:
    return work.command("replay", config=work.deploy(partitions=200).config)


def produce_files(work: Workload, *source: object) -> Cost:
    outputs = [f"--{side}={work.directory}/produced.{side}" for side in ("impressions", "clicks")]
    return work.command("produce", *source, *outputs)


def produce_topics(work: Workload) -> Cost:
    name = f"{work.topics.name}.produced"
    topics = [f"--set={side}.topic={name}.{side}" for side in ("impressions", "clicks")]
    return on_topics("produce", f"--events={work.sizes.rows}", *topics)(work)


def score(work: Workload) -> Cost:
    return run([*STREAM_FTRL, "score", "--weights", work.weights], work.streams["impressions"])


def score_explained(work: Workload) -> Cost:
    path = work.directory / "explained.jsonl"
    path.write_bytes(b"\n".join(work.shop.lines[: work.sizes.candidates]))
    return run([*STREAM_FTRL, "score", "--weights", work.weights, "--explain"], path)


def evaluate_file(work: Workload) -> Cost:
    path = work.directory / "decisions.jsonl"
    path.write_text("".join(json.dumps(each) + "\n" for each in work.decisions))
    return run([*STREAM_FTRL, "evaluate", path, "--weights", work.weights])


def serve_start(work: Workload) -> Cost:
    weights = work.weights
    started = time.perf_counter()
    with serving(work.directory, "--weights", weights) as server:
        server.get("/readyz")
        return Cost(time.perf_counter() - started, cpu_seconds(server.child.pid))


def serve_rank(work: Workload) -> Cost:
    """Time one request on an open connection. Its CPU time is the client's."""
    context, candidates = work.request
    body = json.dumps({"context": context, "candidates": candidates}).encode()
    with (
        serving(work.directory, "--weights", work.weights) as server,
        closing(HTTPConnection(server.address)) as connection,
    ):

        def post() -> None:
            connection.request("POST", "/v1/rank", body)
            with connection.getresponse() as response:
                assert response.status == 200
                response.read()

        return warm(post)


def live(command: str, is_done: Callable[[Workload, Process], object], name: str) -> Measure:
    """Return the measure of a live command on the whole log, as a model of its own."""

    def measure(work: Workload) -> Cost:
        topics = work.closed_topics
        start = partial(topics.start, command, f"--set=name={topics.name}.{name}")
        return until_done(start, partial(is_done, work))

    return measure


def has_caught_up(_: Workload, process: Process) -> bool:
    return "caught up" in process.log


def has_labelled_all(work: Workload, process: Process) -> bool:
    held = process.metric("impressions_total", outcome="held") or 0
    return (process.metric("impressions_total") or 0) - held >= work.sizes.rows


def snapshots(action: str, argument: Callable[[Workload], object] | None = None) -> Entry:
    """Return the entry of a `snapshots` command, beside a running trainer."""

    def measure(work: Workload) -> Cost:
        assert work.trainer
        arguments = [str(argument(work))] if argument else []
        return on_topics("snapshots", action, *arguments)(work)

    beside = None if action == "list" else "snapshots list"
    return Entry(f"snapshots {action}", measure, beside=beside)


def newest_version(work: Workload) -> int:
    return list_weights(work.topics.settings)[-1]["version"]


def newest_generation(work: Workload) -> int:
    return work.topics.newest()["generation"]


def skipped_span(work: Workload) -> str:
    """Have the trainer skip a span after the log, and return it."""
    span = "2024-01-01..2024-01-02"
    work.topics.cli("snapshots", "rollback", newest_generation(work), "--skip", span)
    return span


def delete_model(work: Workload) -> Cost:
    name = f"{work.topics.name}.deleted"
    on_topics("replay", f"--as={name}")(work)
    return on_topics("snapshots", "delete", "--yes", f"--set=name={name}")(work)


def status(work: Workload) -> Cost:
    """Time `status` beside a running trainer. Its log has ended, so it may well exit with 1."""
    assert work.trainer
    tolerant = "sh", "-c", '"$@" || test $? = 1', "sh"
    return run([*tolerant, *STREAM_FTRL, "status", "-c", work.topics.config])


def plainly(*words: str) -> Measure:
    return lambda _: run([*STREAM_FTRL, *words])


COMMANDS = [
    Entry("--help", plainly("--help"), is_sized=False),
    Entry("demo", plainly("demo"), is_sized=False),
    Entry("replay", on_files("replay", "--flush"), "rows"),
    Entry("replay, --report", writing("--report", "report.json"), "rows", "replay"),
    Entry("replay, --predictions", writing("--predictions", "out.jsonl"), "rows", "replay"),
    Entry("replay, --weights-out", writing("--weights-out", "out.weights"), "rows", "replay"),
    Entry("replay, --plot", writing("--plot", "curve.png"), "rows", "replay"),
    Entry("replay, topics", on_topics("replay"), "rows", "replay"),
    Entry("replay, 200 partitions", many_partitions, "rows", "replay, topics"),
    Entry("fit, Parquet", on_table("parquet", "fit"), "rows", "replay"),
    Entry("fit, CSV", on_table("csv", "fit"), "rows", "replay"),
    Entry("compare, 63 optimisers", on_files("compare", "--flush"), "rows", "replay"),
    Entry(
        "compare, 3 variants",
        on_files("compare", "--flush", "--vary=model.factors=0,4,8"),
        "rows",
        "replay",
    ),
    Entry("check, files", on_files("check"), "rows", "replay"),
    Entry("check, topics", on_topics("check"), "rows", "replay"),
    Entry("check, CSV", on_table("csv", "check"), "rows", "replay"),
    Entry("check, --draft of files", on_files("check", "--draft"), "rows", "replay"),
    Entry("check, --draft of topics", on_topics("check", "--draft"), "rows", "replay"),
    Entry("check, --draft of Parquet", on_table("parquet", "check", "--draft"), "rows", "replay"),
    Entry("check, --draft of CSV", on_table("csv", "check", "--draft"), "rows", "replay"),
    Entry(
        "produce, files",
        lambda work: produce_files(work, f"--events={work.sizes.rows}"),
        "rows",
        "replay",
    ),
    Entry("produce, --csv", lambda work: produce_files(work, "--csv", work.csv), "rows", "replay"),
    Entry("produce, topics", produce_topics, "rows", "replay"),
    Entry("score", score, "rows", "replay"),
    Entry("score, --explain", score_explained, "candidates"),
    Entry("evaluate", evaluate_file, "rows", "score"),
    Entry("serve, its start", serve_start),
    Entry("serve, /v1/rank", serve_rank, "candidates"),
    Entry("run", live("run", has_caught_up, "alone"), "rows", "replay, topics"),
    Entry("join", live("join", has_labelled_all, "split"), "rows", "replay, topics"),
    Entry("train", live("train", has_caught_up, "split"), "rows", "replay, topics"),
    snapshots("list"),
    snapshots("show"),
    snapshots("export", lambda work: work.directory / "exported.weights"),
    snapshots("checkpoint"),
    snapshots("freeze"),
    snapshots("pin", newest_version),
    snapshots("resume"),
    snapshots("accept"),
    snapshots("forget", lambda _: "user.visitor_id=u1"),
    snapshots("rollback", newest_generation),
    snapshots("unskip", skipped_span),
    Entry("snapshots delete", delete_model, beside="snapshots list"),
    Entry("status", status, beside="snapshots list"),
]


# Calls


def fit(work: Workload) -> Cost:
    return warm(stream_ftrl.fit, work.config, work.shop.table, label="click", time="timestamp")


def replay(work: Workload) -> Cost:
    return warm(stream_ftrl.replay, work.config, **work.streams, flush=True)


def compare(work: Workload) -> Cost:
    vary = {"model.factors": [0, 4, 8]}
    return warm(stream_ftrl.compare, work.config, work.shop.table, vary=vary, time="timestamp")


def draft(work: Workload) -> Cost:
    return warm(stream_ftrl.draft, work.shop.table, label="click", time="timestamp")


def load(work: Workload) -> Cost:
    return warm(lambda: Scorer.load(work.weights).predict(work.events[0]))


def follow(work: Workload) -> Cost:
    assert work.trainer
    settings = work.topics.settings
    return warm(lambda: Scorer.follow(settings.topic("weights"), settings.client).close())


def predict_batch(events_of: Callable[[Workload], object]) -> Measure:
    return lambda work: warm(work.scorer.predict_batch, events_of(work))


def rows_of(work: Workload) -> object:
    return work.shop.table.slice(0, work.sizes.batch)


def choose(work: Workload) -> Cost:
    chooser = Chooser({"click": work.scorer}, "bid * click")
    return warm(chooser.choose, *work.request, count=3)


def evaluate(work: Workload) -> Cost:
    return warm(Chooser({"click": work.scorer}, "bid * click").evaluate, work.decisions)


def classifier(method: str, per: str, beside: str | None = None) -> Entry:
    """Return the entry of a method of a classifier that has learnt the whole table."""

    def measure(work: Workload) -> Cost:
        table = work.shop.table
        labels = table["click"].to_numpy()
        fitted = FTRLClassifier(load_settings(work.config).features).fit(table, labels)
        size = getattr(work.sizes, per)
        given = [table[:size]] if method.startswith("predict") else [table[:size], labels[:size]]
        return warm(getattr(fitted, method), *given)

    return Entry(f"FTRLClassifier.{method}", measure, per, beside)


DICTS = "Scorer.predict_batch, dicts"
CALLS = [
    Entry("stream_ftrl.replay", replay, "rows", "replay"),
    Entry("stream_ftrl.fit, Arrow", fit, "rows", "stream_ftrl.replay"),
    Entry("stream_ftrl.compare, 3 variants", compare, "rows", "stream_ftrl.fit, Arrow"),
    Entry("stream_ftrl.draft, Arrow", draft, "rows", "stream_ftrl.fit, Arrow"),
    Entry("Scorer.load, and a first prediction", load),
    Entry("Scorer.save", lambda work: warm(work.scorer.save, work.directory / "saved.weights")),
    Entry("Scorer.follow, and close", follow),
    Entry("Scorer.predict", lambda work: warm(work.scorer.predict, work.events[0])),
    Entry("Scorer.explain", lambda work: warm(work.scorer.explain, work.events[0])),
    Entry("Scorer.to_csr", lambda work: warm(work.scorer.to_csr)),
    Entry(DICTS, predict_batch(lambda work: work.events), "batch"),
    Entry(
        "Scorer.predict_batch, bytes",
        predict_batch(lambda work: work.shop.lines[: work.sizes.batch]),
        "batch",
        DICTS,
    ),
    Entry("Scorer.predict_batch, Arrow", predict_batch(rows_of), "batch", DICTS),
    Entry(
        "Scorer.predict_batch, pandas",
        predict_batch(lambda work: rows_of(work).to_pandas()),
        "batch",
        DICTS,
    ),
    Entry(
        "Scorer.effects",
        lambda work: warm(work.scorer.effects, work.shop.table),
        "rows",
        "stream_ftrl.fit, Arrow",
    ),
    Entry("Scorer.rank", lambda work: warm(work.scorer.rank, *work.request), "candidates"),
    Entry(
        "Scorer.rank, with a Protobuf schema",
        lambda work: warm(work.protobuf_scorer.rank, *work.request),
        "candidates",
        "Scorer.rank",
    ),
    classifier("fit", "rows", "stream_ftrl.fit, Arrow"),
    classifier("partial_fit", "batch"),
    classifier("predict_proba", "batch", "Scorer.predict_batch, Arrow"),
    classifier("predict", "batch", "Scorer.predict_batch, Arrow"),
    Entry("Chooser.choose", choose, "candidates", "Scorer.rank"),
    Entry("Chooser.evaluate", evaluate, "rows"),
]

ENTRIES = {entry.name: entry for entry in COMMANDS + CALLS}
