"""A producer outside any transaction, whose failures are raised."""

from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message

from stream_ftrl.kafka import client
from stream_ftrl.kafka.client import Properties
from stream_ftrl.kafka.failures import explain

_DEFAULTS = {
    "enable.idempotence": True,  # a retry neither repeats nor reorders records
    "linger.ms": 20,
    "queue.buffering.max.kbytes": 65_536,
}


class Sender:
    def __init__(self, properties: Properties, topic: str, **overrides: Any) -> None:
        self._topic = topic
        self.last_offset = -1
        """Known only where every delivery is reported."""
        self._failure: KafkaError | None = None
        self._producer = client.producer(
            {**_DEFAULTS, **properties, "on_delivery": self._report},
            **{"delivery_report_only_error": True, **overrides},
        )
        # Until it knows the topic, a producer looks for it only once a second.
        self._producer.list_topics(topic, timeout=client.SILENT_SECONDS)

    def send(self, key: bytes | None, value: bytes | None, **details: Any) -> None:
        while True:
            try:
                return self._producer.produce(self._topic, value, key, **details)
            except BufferError:
                self.poll(0.01)
            except KafkaException as failure:
                raise explain(failure.args[0], self._topic, "Write") from None

    def poll(self, seconds: float = 0) -> None:
        self._producer.poll(seconds)
        if self._failure is not None:
            raise explain(self._failure, self._topic, "Write")

    def flush(self) -> None:
        """Return once the broker has all that was sent."""
        while self._producer.flush(0.05):
            self.poll()
        self.poll()

    def _report(self, error: KafkaError | None, message: Message) -> None:
        self._failure, self.last_offset = self._failure or error, message.offset() or 0
