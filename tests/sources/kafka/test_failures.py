import re
import subprocess
import threading
import time
from pathlib import Path

import pytest
from confluent_kafka import KafkaError, KafkaException

from stream_ftrl.errors import StreamFtrlError, UnreachableError
from stream_ftrl.sources.kafka.failures import attempts, is_passing, with_iam_actions
from stream_ftrl.sources.kafka.log import TopicLog
from tests.brokers.apache import JAVA


def test_what_kafka_calls_retriable_is_waited_out(program, kafka_classpath):
    program("javac")
    command = [*JAVA, "-cp", kafka_classpath, Path(__file__).with_name("Retriable.java")]
    errors = map(str.split, subprocess.check_output(command, text=True).splitlines())
    fatal = {name for code, name in errors if not is_passing(KafkaError(int(code)))}
    elections = {"PREFERRED_LEADER_NOT_AVAILABLE", "ELIGIBLE_LEADERS_NOT_AVAILABLE"}
    never_asked_for = {*elections, "ELECTION_NOT_NEEDED", *(n for n in fatal if "SHARE_" in n)}
    assert fatal - never_asked_for == {"CORRUPT_MESSAGE"}  # it would be read again for ever


def bounds_after(code, monkeypatch):
    """No real broker can be made to go down in the very instant of a request."""
    answers = [KafkaException(KafkaError(code)), (3, 7)]

    def watermarks(_):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    monkeypatch.setattr(TopicLog, "_watermarks", watermarks)
    with TopicLog({}, "topic") as log:
        return log.bounds()


@pytest.mark.parametrize("name", ["_DESTROY_BROKER", "_DESTROY", "_SSL", "OFFSET_NOT_AVAILABLE"])
def test_a_request_that_a_dying_broker_cuts_off_is_made_again(name, monkeypatch):
    assert bounds_after(getattr(KafkaError, name), monkeypatch) == (3, 7)


def test_a_refused_request_is_not(monkeypatch):
    with pytest.raises(StreamFtrlError, match="denies permission on the topic"):
        bounds_after(KafkaError.TOPIC_AUTHORIZATION_FAILED, monkeypatch)


@pytest.mark.parametrize(
    ("kind", "operations", "actions"),
    [  # from AWS's "Semantics of IAM authorization policy actions and resources"
        ("cluster", "IdempotentWrite", "WriteDataIdempotently"),
        ("topic", "DescribeConfigs", "DescribeTopic, DescribeTopicDynamicConfiguration"),
        ("topic", "Read and Write", "DescribeTopic, ReadData, WriteData"),
        ("topic", "Create, Alter, Delete", "DescribeTopic, CreateTopic, AlterTopic, DeleteTopic"),
        ("group", "Read, Delete", "DescribeGroup, AlterGroup, DeleteGroup"),
        ("transactional id", "Write", "DescribeTransactionalId, AlterTransactionalId"),
    ],
)
def test_errors_and_the_manual_name_the_actions_of_msks_iam(kind, operations, actions):
    assert with_iam_actions(kind, operations) == f"{operations} (in MSK's IAM: {actions})"
    manual = (Path(__file__).parents[3] / "docs/operations.md").read_text().splitlines()
    rows = " ".join(line for line in manual if line.startswith(f"| `{kind.replace(' ', '-')}/"))
    assert set(actions.split(", ")) <= set(re.findall(r"\w+", rows))


def test_attempts_are_spaced_and_end_at_the_timeout():
    started = time.monotonic()
    made = list(attempts(pause=0.02, timeout=0.1))
    assert time.monotonic() - started > 0.1
    assert made == list(range(len(made)))
    assert 1 <= len(made) <= 7


def test_a_stop_cuts_a_pause_short_and_no_attempt_follows():
    stop, started = threading.Event(), time.monotonic()
    for attempt in attempts(pause=60, stop=stop):
        assert attempt == 0
        threading.Timer(0.01, stop.set).start()
    assert time.monotonic() - started < 30
    assert list(attempts(pause=60, stop=stop)) == []


def test_a_log_says_whether_its_wait_timed_out_or_was_stopped(monkeypatch):
    def unanswered(_):
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT))

    monkeypatch.setattr(TopicLog, "_watermarks", unanswered)
    with (
        TopicLog({}, "topic", timeout=0.2) as log,
        pytest.raises(UnreachableError, match="gave no"),
    ):
        log.bounds()
    with TopicLog({}, "topic") as log, pytest.raises(UnreachableError, match="stopped while"):
        threading.Timer(0.05, log.close).start()
        log.bounds()
