import subprocess
from pathlib import Path

import pytest
from confluent_kafka import KafkaError, KafkaException

from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.sources.kafka.failures import is_passing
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
