"""Compiles the kernels into Numba's disk cache, on several cores, by running the stages once.

`python -m stream_ftrl.tools.warmup` does it ahead of time, as the Dockerfile does.
"""

import logging
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec import structs

from stream_ftrl.batches import ALL_TIME, EXEMPT, Events, Features, LabelledRows, Side
from stream_ftrl.config.loading import build_settings
from stream_ftrl.events.arrays import split_arrays
from stream_ftrl.events.candidates import Scanned
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.schema import ROOT, Type
from stream_ftrl.events.stream_hasher import StreamHasher
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.join.workers.merger import Merger
from stream_ftrl.join.workers.trimming import Trimmer
from stream_ftrl.model.model import Model
from stream_ftrl.serving import exploration, uncertainty
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.serving.served_model import ServedModel
from stream_ftrl.snapshots.weights.file import Header, Version
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from stream_ftrl.sources.files import LineSource
from stream_ftrl.sources.kafka.source import TopicSource
from stream_ftrl.sources.objects import to_json
from stream_ftrl.tools.api import replay
from stream_ftrl.tools.simulate.messages import write_lines
from stream_ftrl.tools.simulate.traffic import Traffic, TrafficBatch, scramble
from stream_ftrl.trainer.fresh.corrections import Corrections
from stream_ftrl.trainer.gate.slices import SliceCounts

STAGES = ("decode", "hash", "stream", "join", "learn", "fresh")
_FOR_SCORERS = "read"  # the demo does not wait for this one
_FOR_WORKERS = "workers"  # nor for this


def compile_kernels(stages: Sequence[str] = STAGES) -> None:
    """Run each stage in a process of its own, and end those if this one is interrupted."""
    print("Loading the kernels. The first time, they take a while to compile.", flush=True)
    with ExitStack() as stack:
        children = []
        for stage in stages:
            command = [sys.executable, "-m", __spec__.name, stage]
            # In the terminal's process group, each would answer Ctrl-C with a traceback.
            child = stack.enter_context(subprocess.Popen(command, process_group=0))
            stack.callback(child.terminate)
            children.append(child)
        for child in children:
            if child.wait():
                raise subprocess.CalledProcessError(child.returncode, child.args)


def run_stage(stage: str) -> None:
    settings = build_settings({"name": "warming", "features": {"*": "category"}})
    batch = Traffic(1).next(100)
    records = batch.impressions.records()
    rows = _labelled_rows(batch)
    if stage == "decode":
        Decoder(settings.impressions).decode(records, now=0)
        split_arrays(records)
        LineSource("warming", BytesIO(b"{}\n")).read()
        exploration.prepare_sampling()
        uncertainty.prepare_uncertainty()
        to_json(np.ones(1, np.float32))
    elif stage == "hash":
        (hasher := Hasher(FeatureSpec.of(settings))).hash(records.values)
        hasher.hash_with_names(rb'{"features": {"\u00e9": 1}}')
        hasher.hash_apart(Scanned.of(records.values), np.frombuffer(b"", np.uint8))
    elif stage == _FOR_SCORERS:
        header = structs.replace(Header.of(settings, 0, None, 0, 0), schema={ROOT: Type("record")})
        served = ServedModel(Version(header, SortedWeights.of(Model(settings.model).weights())))
        served.as_logged.events(records.values)
        served.as_logged.prepare()
    elif stage == _FOR_WORKERS:
        Trimmer(settings).trim(records.values)
        Merger(settings, ALL_TIME).release()
    elif stage == "stream":
        StreamHasher(FeatureSpec.of(settings)).hash_batch(records.values)
    elif stage == "join":
        joiner = Joiner(settings)
        for side in settings.sides:
            joiner.queues[side].extend(np.zeros(1, np.int64))
            joiner.add(side, records, Events.blank(records.size))
        joiner.release()
        joiner.delays(Side.CLICKS)
        joiner.stats()
        with closing(TopicSource({}, "warming", 1, keys=False, bounded=False)) as brokerless:
            brokerless.read(0)
    elif stage == "fresh":
        (layer := Corrections(settings.lag)).learn_exact(rows)
        _ = layer.fitness
    else:
        model = Model(settings.model)
        model.learn(rows)
        Corrections(settings.lag).of(model)
        Model.restore(settings.model, model.state(), settings.model)
        SliceCounts([rows], [])
        weights = SortedWeights.of(model.weights()).layered()
        Predictor(weights.updated([weights.changes_since(weights), weights])).predict(rows.features)


def _labelled_rows(batch: TrafficBatch) -> LabelledRows:
    """Return the examples of a batch with one field, without waiting for the hasher to compile."""
    ones = np.ones(batch.size, np.float32)
    keys = scramble(batch.codes[0].astype(np.uint64))
    fields = np.zeros(batch.size, np.uint32)
    features = Features(np.arange(batch.size + 1), keys, ones, ones > 0, fields)
    requests = np.zeros(batch.size, np.uint64)
    draws = np.full(batch.size, EXEMPT, np.float64)
    return LabelledRows(features, batch.labels, ones, batch.times, requests, draws)


def _replay_and_score() -> None:
    """Compile the small kernels between the stages, by replaying a short log and scoring it."""
    settings = {
        "name": "warming",
        "features": {"field_00": "category", "field_01": {"history": True}, "*": "category"},
        "impressions": {"arm": "arm"},
        "fresh": {"enabled": True},
    }
    logging.disable(logging.WARNING)  # the traffic has no arms, and nobody need act on that
    traffic = Traffic(2, events_per_second=1)
    with TemporaryDirectory(prefix="stream-ftrl-") as directory:
        impressions = Path(directory, "impressions")
        clicks = Path(directory, "clicks")
        write_lines([traffic.next(5000)], impressions, clicks)
        scorer = replay(settings, impressions=impressions, clicks=clicks, flush=True).scorer
    event = {"features": {"field_00": "a"}}
    scorer.predict(event)
    scorer.rank({}, [event, {"features": {"unknown": "a"}}])


def _read_table() -> None:
    """Compile the kernels of tables, by reading a file of text with a path into its JSON."""
    from stream_ftrl.tables.feed import table_feed  # the other stages do not wait for PyArrow

    settings = build_settings({"name": "warming", "features": {"site": "category"}})
    with TemporaryDirectory(prefix="stream-ftrl-") as directory:
        table = Path(directory, "table.tsv")
        table.write_text('site\tevent\na\t{"click": 0}\nb\t{"click": 1}\n')
        table_feed(settings, table, "event.click").next()


if __name__ == "__main__":
    if sys.argv[1:]:
        run_stage(sys.argv[1])
    else:
        compile_kernels((*STAGES, _FOR_SCORERS, _FOR_WORKERS))
        _replay_and_score()
        _read_table()
