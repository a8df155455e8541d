"""How a command ends when it is interrupted, or its broker dies."""

import subprocess
import sys

import pytest

# Each has the command interrupt itself, at a moment that is hard to hit from outside.
WHILE_IMPORTING = """
import runpy, signal, sys
class Interrupter:
    def find_spec(self, name, *_):
        if name == "typer":
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Interrupter())
runpy.run_module("stream_ftrl", run_name="__main__")
"""
IN_A_CALLBACK_OF_C = """
import ctypes, signal, time
from stream_ftrl import cli
def command(**_):
    ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(signal.SIGINT))()
    for _ in range(500):
        time.sleep(0.01)
    print("went on")
cli.app = command
cli.main()
"""
# The broker is librdkafka's own, which lives as long as `host`.
BROKER_DIES = """
import sys
from confluent_kafka import Producer
from stream_ftrl import cli
from stream_ftrl.sources.kafka import client, source

host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
for topic in ("impressions", "clicks"):
    host.produce(topic, b"{}")
host.flush()
[broker] = host.list_topics().brokers.values()
kafka = f"{{bootstrap.servers: '{broker.host}:{broker.port}', {client.NO_ADMIN_API}: true}}"
sys.argv += ["--set", f"kafka={kafka}"]

def add(*arguments, add=source.TopicSource.add):
    globals()["host"] = None
    add(*arguments)

source.TopicSource.add = add
source._PROBE_SECONDS = client.REFUSED_SECONDS = 0.2
cli.main()
"""


def run(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("script", [WHILE_IMPORTING, IN_A_CALLBACK_OF_C], ids=["import", "C"])
def test_ctrl_c_ends_a_command_without_a_word(script):
    done = run(script, "--help")
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "")


def test_a_replay_whose_broker_dies_gives_up_with_one_message(tmp_path):
    (config := tmp_path / "c").write_text('name: m\nfeatures: {"*": category}')
    done = run(BROKER_DIES, "replay", "-c", config)
    [message] = done.stderr.splitlines()
    assert done.returncode == 1
    assert message.startswith("error: cannot reach Kafka at 127.0.0.1")
