"""Where events are, and which of their fields are features."""

from typing import Literal

from stream_ftrl.config.base import Section


class EventSettings(Section):
    topic: str
    """The topic to read."""
    format: Literal["json", "avro", "protobuf"] = "json"
    """How values are encoded. Avro and Protobuf need `schema_registry`."""
    id: str = "impression_id"
    """Dotted path of the impression's id, or `$key` for the record's key."""
    time: str = "timestamp"
    """Dotted path of the event's time, or `$timestamp` for the Kafka timestamp."""
    request_id: str | None = "request_id"
    """Dotted path of the request's id, which events may lack. `null` does not look for one."""


class ClickSettings(EventSettings):
    topic: str = "clicks"
    """The topic to read."""


class ImpressionSettings(EventSettings):
    topic: str = "impressions"
    """The topic to read."""
    features: str = "features"
    """Dotted path of the object that holds the features, or `$` for the event itself."""


FeatureSettings = Literal["category"]
