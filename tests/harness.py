"""Runs the real command, as a process, against a real broker."""

import json
import re
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import closing
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
import yaml
from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition
from prometheus_client.parser import text_string_to_metric_families

from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.config.loading import load_settings
from stream_ftrl.sources.kafka.topics import InputTopics
from stream_ftrl.tools.simulate.messages import Topic, produce
from stream_ftrl.trainer import operations
from tests.traffic import Traffic

COMMAND = [sys.executable, "-m", "stream_ftrl"]


def launch(arguments, stdout, stderr):
    """In most tests, `conftest.py` puts the quicker `Fork` in its place."""
    return subprocess.Popen([*COMMAND, *arguments], stdout=stdout, stderr=stderr)


def cli(*arguments, code=0, stdin=None):
    words = list(map(str, arguments))
    result = _run(words) if stdin is None else _run_piped(words, stdin)
    assert result.returncode == code and "Traceback" not in result.stderr, result.stderr
    return result


def _run(arguments):
    with NamedTemporaryFile("w+") as stdout, NamedTemporaryFile("w+") as stderr:
        child = launch(arguments, stdout, stderr)
        try:
            code = child.wait(180)
        finally:
            child.kill()
        printed = (Path(file.name).read_text() for file in (stdout, stderr))
        return subprocess.CompletedProcess(arguments, code, *printed)


def _run_piped(arguments, stdin):
    return subprocess.run(
        [*COMMAND, *arguments], input=stdin, capture_output=True, text=True, timeout=180
    )


def until(condition, seconds=120, poll=0.1):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(poll)
    return value


class Process:
    def __init__(self, arguments, log_path):
        self._log_path = log_path
        with log_path.open("w") as log:
            self.child = launch(list(map(str, arguments)), log, log)

    @property
    def log(self):
        return self._log_path.read_text()

    def until(self, condition, poll=0.1):
        def checked():
            ended = self.child.poll() is not None
            value = condition()
            assert value or not ended, f"the process ended:\n{self.log}"
            return value

        return until(checked, poll=poll)

    def says(self, pattern):
        return self.until(lambda: re.search(pattern, self.log))

    @property
    def address(self):
        return self.says(r"serving http://(\S+)/metrics")[1]

    def get(self, path):
        with urllib.request.urlopen(f"http://{self.address}{path}", timeout=30) as response:
            return response.read().decode()

    def metric(self, name, **labels):
        """The sum of the matching samples, or None if there are none."""
        lines = [line for line in self.get("/metrics").splitlines() if name in line]
        values = [
            sample.value
            for family in text_string_to_metric_families("\n".join(lines))
            for sample in family.samples
            if sample.name == f"stream_ftrl_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def reaches(self, state):
        self.until(lambda: self.metric("state", state=state))
        return self

    def checkpointed_examples(self):
        """How many examples each checkpoint had that it restored or wrote."""
        counts = re.findall(r"checkpoint \d+[^:]*: ([\d,]+) examples", self.log)
        return {int(count.replace(",", "")) for count in counts}

    def has_progressed(self):
        """Whether it has written a checkpoint with more examples than it started with."""
        return len(self.checkpointed_examples() - {0}) > ("restored" in self.log)

    def stop(self):
        self.child.send_signal(signal.SIGTERM)
        return self.ends(0)

    def kill(self):
        self.child.kill()
        self.child.wait()

    def ends(self, code):
        assert self.child.wait(120) == code and "Traceback" not in self.log, self.log
        return self.log


class Deployment:
    """One model's settings, topics and processes."""

    def __init__(self, broker, name, directory):
        self.broker, self.name, self.directory = broker, name, directory
        self.impressions = Topic(f"{name}.impressions", "murmur2", 3)
        self.clicks = Topic(f"{name}.clicks", "crc32", 2)
        self.config, self.processes = directory / f"{name}.yaml", []
        self.cluster = InputTopics(broker.properties)
        self._tree = {
            "name": name,
            "kafka": broker.properties,
            "impressions": {"topic": self.impressions.name},
            "clicks": {"topic": self.clicks.name},
            "features": {"*": "category"},
            "join": {"idle_timeout": "1s"},
            "checkpoints": {"interval": "1s"},
            "weights": {"interval": "500ms"},
            "metrics": {"port": 0},
        }
        self.configure()

    def configure(self, **sections):
        for name, values in sections.items():
            self._tree[name] = {**self._tree.get(name, {}), **values}
        self.config.write_text(yaml.safe_dump(self._tree))
        self.settings = load_settings(self.config)

    def write(self, batches, properties=None):
        properties = self.broker.properties | (properties or {})
        return produce(properties, batches, self.impressions, self.clicks)

    def load(self, events, **options):
        """A complete log: a live run can label all of it."""
        traffic = Traffic(6, **options)
        self.write(traffic.batches(events))
        self.close_clicks(int(traffic.time_of(events)))
        return traffic

    def close_clicks(self, start, length=20 * MINUTE, step=10 * SECOND):
        """Clicks of no impression, so that the last windows close while clicks are busy."""
        times = np.arange(start, start + length, step).tolist()
        self.send(
            self.clicks.name,
            [
                ({"impression_id": "none", "timestamp": t}, p)
                for t in times
                for p in range(self.clicks.partitions)
            ],
        )

    def send(self, topic, records):
        """(event or bytes, partition) each. An event's time is its timestamp too."""
        producer = Producer(self.broker.properties | {"queue.buffering.max.messages": 0})
        producer.list_topics(topic, timeout=30)
        for event, partition in records:
            if isinstance(event, dict):
                producer.produce(
                    topic,
                    json.dumps(event),
                    event["impression_id"],
                    partition=partition,
                    timestamp=event["timestamp"],
                )
            else:
                producer.produce(topic, event, partition=partition)
        assert producer.flush(60) == 0

    def read(self, topic):
        """All the committed messages of partition 0."""
        properties = {"group.id": "test", "enable.partition.eof": True, "enable.auto.commit": False}
        with closing(Consumer(self.broker.properties | properties)) as consumer:
            consumer.assign([TopicPartition(topic, 0, -2)])
            messages = []
            while not (message := consumer.poll(60)).error():
                messages.append(message)
            assert message.error().code() == KafkaError._PARTITION_EOF
            return messages

    def cli(self, *arguments, **options):
        return cli(*arguments, "-c", self.config, **options)

    def start(self, *arguments):
        log_path = self.directory / f"{len(self.processes)}.log"
        self.processes.append(Process([*(arguments or ["run"]), "-c", self.config], log_path))
        return self.processes[-1]

    def replay(self, *arguments):
        self.cli("replay", "--report", self.directory / "report.json", *arguments)
        return json.loads((self.directory / "report.json").read_text())

    def newest(self, name=None):
        return [{}, *operations.list_checkpoints(self.settings.renamed(name or self.name))][-1]

    def learns_all_of(self, process, report, name=None):
        """Wait for a checkpoint with as many examples as a replay's, and compare the models."""
        wanted = report["impressions"]["positive"] + report["impressions"]["negative"]
        # Asking the broker costs a connection each time, so the log is watched first.
        process.until(lambda: max(process.checkpointed_examples(), default=-1) >= wanted)
        process.until(lambda: self.newest(name).get("examples", -1) >= wanted)
        newest = self.newest(name)
        assert (newest["examples"], newest["model_digest"]) == (wanted, report["model_digest"])

    def close(self):
        for process in self.processes:
            process.kill()
