"""The way of the impressions' schema from the registry into the weights."""

import io
import json
from uuid import UUID

import fastavro
import numpy as np
import pytest
from confluent_kafka import Producer

import stream_ftrl
from stream_ftrl.batches import Side
from stream_ftrl.config.base import HOUR, MINUTE
from stream_ftrl.config.loading import build_settings
from stream_ftrl.config.times import format_time, wall_time
from stream_ftrl.events.schema import ROOT
from stream_ftrl.join.inputs import topic_decoder
from stream_ftrl.join.workers import frames
from stream_ftrl.join.workers.merger import FramesWithSchemas
from stream_ftrl.snapshots.weights.file import read_weights
from stream_ftrl.snapshots.weights.log import WeightsReader, list_versions
from stream_ftrl.sources.kafka.log import TopicLog
from stream_ftrl.sources.schemas.describing import Description, describe_avro, united
from stream_ftrl.sources.schemas.transcoder import Transcoder
from tests.events.reference import records
from tests.sources.schemas.registry import running_registry
from tests.sources.schemas.test_describing import record
from tests.sources.schemas.test_registry import serializer
from tests.trainer.rig import Rig


def shown(price, name="Shown"):
    features = record(f"{name}Features", ad="long", price=price)
    return record(name, kind="string", impression_id="string", timestamp="long", features=features)


OLD = shown("float")
NEW = shown("double")
CLICK = record("Click", kind="string", impression_id="string", timestamp="long", page="bytes")


def schema_of(*avros):
    return united([describe_avro(avro) for avro in avros])


@pytest.fixture
def registry():
    """It has OLD, NEW and CLICK, with the ids 1 to 3."""
    with running_registry() as server:
        server.schemas += [{"schema": json.dumps(avro)} for avro in (OLD, NEW, CLICK)]
        yield server


def framed(avro, number=0, time=1_700_000_000_000, by_guid=False, **changes):
    features = {"ad": number % 5, "price": 0.5}
    event = {"kind": "shown", "impression_id": f"i{number}", "timestamp": time, "page": b""}
    body = io.BytesIO()
    fastavro.schemaless_writer(body, avro, event | {"features": features} | changes)
    schema_id = [OLD, NEW, CLICK].index(avro) + 1
    frame = b"\1" + UUID(int=schema_id).bytes if by_guid else schema_id.to_bytes(5)
    return frame + body.getvalue()


def schema_after(registry, *batches, format="avro", **impressions):
    tree = {
        "name": "m",
        "features": {"*": "category"},
        "impressions": {"format": format, **impressions},
        "schema_registry": registry.properties,
    }
    decode = topic_decoder(build_settings(tree), Side.IMPRESSIONS, Transcoder)
    for batch in batches:
        decode(records(*batch))
    return decode.schema


def test_only_the_schemas_of_valid_impressions_count(registry):
    others = [framed(CLICK, kind="click"), framed(NEW, impression_id=""), framed(NEW)[:9], b"{}"]
    where = {"kind": "shown"}
    assert schema_after(registry, others, where=where) == {}
    assert schema_after(registry, [*others, framed(OLD)], where=where) == schema_of(OLD)
    assert schema_after(registry, others, [framed(NEW)], where=where) == schema_of(NEW)


def test_a_bound_reads_a_32_bit_float_as_it_was_written(registry):
    batch = [framed(OLD, features={"ad": 1, "price": 0.3})]
    assert schema_after(registry, batch, where={"features.price": {"at_most": 0.3}})
    assert not schema_after(registry, batch, where={"features.price": {"above": 0.3}})


def test_the_highest_id_wins_or_else_the_guid_that_came_last(registry):
    assert schema_after(registry, [framed(NEW)], [framed(OLD)]) == schema_of(NEW)
    assert schema_after(registry, [framed(OLD), framed(NEW)], [framed(OLD)]) == schema_of(NEW)
    new = [framed(NEW, by_guid=True)]
    old = [framed(OLD, by_guid=True)]
    assert schema_after(registry, new, old, new) == schema_of(OLD)


def test_impressions_of_two_types_have_the_fields_of_both(registry):
    schema = schema_after(registry, [framed(CLICK), framed(OLD)])
    assert {"page", "features"} < schema[ROOT].members.keys()


def test_a_protobuf_records_message_is_the_root(registry):
    value = serializer("protobuf", registry)({"impression_id": "a", "timestamp": 1_700_000_000_000})
    schema = schema_after(registry, [value], format="protobuf")
    assert schema[ROOT].aliases == {"impressionId": "impression_id"}
    assert schema["ads.Features"].defaults == {"ad": 0, "city": "", "price": 0}


def test_workers_that_list_different_schemas_do_not_take_turns():
    def mark(avro, schema_id):
        own = describe_avro(avro)
        body = frames.mark_body(None, None, [Description(own.root, own.types, schema_id)])
        return frames.mark_frame(1, 0, 0, 0, 0, True) + body

    for old, new in ((1, 2), (None, None)):
        decode = FramesWithSchemas()
        unreadable = frames.mark_frame(1, 0, 0, 0, 0, True) + b'{"schemas": 1}'
        decode(records(mark(OLD, old), mark(NEW, new), unreadable, b"junk", mark(OLD, old)))
        assert decode.schema == schema_of(NEW)


class AvroRig(Rig):
    """Its impressions are written in `avro`, or as JSON while that is None."""

    def __init__(self, registry):
        url = registry.properties["url"]
        super().__init__("impressions.format=avro", f"schema_registry.url={url}")
        self.avro = OLD

    def run(self, seconds):
        return super().run(seconds, self._encoded if self.avro else None)

    def _encoded(self, batch):
        pairs = zip(batch.ids, batch.times.tolist(), strict=True)
        values = [
            framed(self.avro, number, time, impression_id=name)
            for number, (name, time) in enumerate(pairs)
        ]
        return batch.impressions._replace(values=values), batch.clicks

    @property
    def served(self):
        return WeightsReader(self.logs[self.settings.topic("weights")]).poll()

    @property
    def schema(self):
        return self.served.version.header.schema


def test_a_run_publishes_it_and_a_pin_or_a_rollback_brings_the_old_one_back(registry):
    rig = AvroRig(registry).start().run(130)
    assert rig.schema == schema_of(OLD)
    version = list_versions(rig.logs["m.weights"])[0].version  # the hour's first is kept
    generation = rig.checkpoint.generation
    rig.avro = NEW
    assert rig.run(60).schema == schema_of(NEW)
    assert rig.ask("pin", version) is None
    assert rig.schema == schema_of(OLD)
    rig.ask("resume")
    assert rig.run(20).schema == schema_of(NEW)
    rig.ask("freeze")
    assert rig.ask("rollback", generation) is None
    assert rig.schema == schema_of(OLD)


def test_a_changed_schema_alone_is_published_and_a_delta_carries_it(registry):
    rig = AvroRig(registry)
    rig.overrides.append("model.factors=0")
    rig.start().run(100)
    publisher = rig.outputs.publisher
    learner = rig.trainer.session.pipeline.settled()
    keys = np.arange(1, 5000, dtype=np.uint64)  # so that a delta is the smaller

    def offer():
        weights = learner.weights()
        linear_keys = np.append(weights.linear_keys, keys)
        linear = np.append(weights.linear, np.full(len(keys), 0.5, np.float32))
        padded = weights._replace(linear_keys=linear_keys, linear=linear)
        examples = learner.model.stats().examples
        publisher.offer(padded, rig.trainer.session.watermark, examples, rig.clock.now())
        return rig.served.manifest

    before = offer()
    assert offer() == before
    learner.schema = schema_of(NEW)
    assert offer().parent == before.version
    assert rig.schema == schema_of(NEW)


def test_a_restart_keeps_it_until_the_format_changes(registry):
    rig = AvroRig(registry).start().run(100)
    rig.trainer.stop()
    rig.start()
    assert rig.trainer.session.feed.schema == {}
    assert rig.trainer.session.pipeline.settled().weights().schema == schema_of(OLD)
    rig.avro = None
    rig.start("impressions.format=json", "dead_letters.stop_at=1").run(200)
    assert rig.schema == {}


def load(deployment, registry, start, numbers):
    """Writes impressions in OLD, a tenth of a second apart, and a click for every seventh."""
    deployment.configure(impressions={"format": "avro"}, schema_registry=registry.properties)
    for topic in (deployment.impressions, deployment.clicks):
        deployment.cluster.ensure_topic(topic.name, topic.partitions, {})
    producer = Producer(deployment.broker.properties)
    times = {number: start + 100 * number for number in numbers}
    for number, time in times.items():
        value = framed(OLD, number, time)
        producer.produce(deployment.impressions.name, value, partition=number % 3, timestamp=time)
    assert producer.flush(60) == 0
    clicks = [{"impression_id": f"i{n}", "timestamp": times[n] + 50} for n in numbers[::7]]
    deployment.send(deployment.clicks.name, [(click, n % 2) for n, click in enumerate(clicks)])


def written_schema(deployment, *command):
    path = deployment.directory / "out.weights"
    path.unlink(missing_ok=True)
    deployment.cli(*command, path)
    return read_weights(path).header.schema


def served_schema(deployment, process):
    process.until(lambda: process.metric("snapshot_version", kind="weights"))
    with TopicLog(deployment.settings.client, deployment.settings.topic("weights")) as log:
        return WeightsReader(log).poll().version.header.schema


def test_replays_forks_and_exports_have_it(deployment, registry):
    start = wall_time() - HOUR
    load(deployment, registry, start, range(3000))
    deployment.close_clicks(start + 5 * MINUTE)
    expected = schema_of(OLD)
    saved = f"{deployment.name}-saved"
    replay = "replay", "--flush", "--no-served"
    first_half = "--to", format_time(start + 150_000), "--as", saved
    assert written_schema(deployment, *replay, *first_half, "--weights-out") == expected
    export = "snapshots", "export"
    assert written_schema(deployment, *export, f"--set=name={saved}", "--generation=1") == expected
    scorer = stream_ftrl.replay(deployment.config, flush=True, served=False).scorer
    assert scorer._source.model.header.schema == expected

    # Files are JSON whatever the topic holds, so it is the settings that say what the model is for.
    event = {"impression_id": "a", "timestamp": start + 40 * MINUTE, "features": {"ad": 1}}
    for name in ("impressions", "clicks"):
        (deployment.directory / name).write_text(json.dumps(event))
        replay += f"--{name}", deployment.directory / name
    replay += "--fork-from", saved
    assert written_schema(deployment, *replay, "--weights-out") == expected
    as_json = "--set=impressions.format=json"
    assert written_schema(deployment, *replay, as_json, "--weights-out") == {}

    promoted = deployment.start("run", "--promote", saved)
    assert served_schema(deployment, promoted) == expected
    assert written_schema(deployment, *export) == expected


def listing_marks(deployment):
    topic = deployment.settings.topic("examples")
    values = []
    for partition in range(deployment.impressions.partitions):
        with TopicLog(deployment.settings.client, topic, partition=partition) as log:
            values += [entry.value for entry in log.read(*log.bounds())]
    return [value for value in values if frames.schemas_in_mark(value)]


def test_workers_list_it_once_ahead_of_their_examples(deployment, registry):
    start = wall_time() - HOUR
    load(deployment, registry, start, range(3000))
    deployment.close_clicks(start + 5 * MINUTE)
    worker = deployment.start("join")
    worker.says("joining")
    registry_is_away = "--set=schema_registry.url=" + registry.properties["url"] + "/none"
    trainer = deployment.start("train", registry_is_away)
    assert served_schema(deployment, trainer) == schema_of(OLD)
    assert len(listing_marks(deployment)) == 1
    replay = "replay", "--examples", "--no-served", "--to", format_time(start + 10_000)
    assert written_schema(deployment, *replay, "--weights-out") == schema_of(OLD)


def test_a_reader_that_starts_in_the_middle_of_the_examples_gets_it(deployment, registry):
    deployment.configure(join={"window": "1s", "grace": "1s"})
    start = wall_time()
    load(deployment, registry, start - 1000, range(3))
    worker = deployment.start("join")
    worker.says("joining")
    written = 0

    def go_on_until(condition):
        def step():
            nonlocal written
            due = (wall_time() - start) // 100
            load(deployment, registry, start, range(written + 3, due + 3))
            written = due
            return condition()

        worker.until(step, poll=0.3)

    go_on_until(lambda: listing_marks(deployment))
    middle = wall_time() + 4000  # a reader goes back two graces
    go_on_until(lambda: wall_time() > middle + 5000)
    replay = "replay", "--examples", "--no-served", "--flush", "--from", format_time(middle)
    assert written_schema(deployment, *replay, "--weights-out") == schema_of(OLD)
