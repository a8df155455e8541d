"""Where events are, and which of their fields are features."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from stream_ftrl.config.base import Section

KEY, TIMESTAMP, WHOLE_EVENT = "$key", "$timestamp", "$"
MOST_BUCKETS = 1000


class EventSettings(Section):
    topic: str
    """The topic to read."""
    format: Literal["json", "avro", "protobuf"] = "json"
    """How values are encoded. Avro and Protobuf need `schema_registry`."""
    id: str = Field(default="impression_id", pattern=r"^(\$key|[^$].*)$")
    """Dotted path of the impression's id, or `$key` for the record's key."""
    time: str = Field(default="timestamp", pattern=r"^(\$timestamp|[^$].*)$")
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


class FeatureSettings(Section):
    kind: Literal["category", "number", "list", "cross", "ignore"] = "category"
    """How the field is read. `ignore` takes it out of `"*"`."""
    linear_only: bool = False
    """Keep the field out of the interactions, as suits an ad's position."""
    transform: Literal["none", "log"] = "none"
    """With `number`: `log` takes sign(x) log(1 + abs(x))."""
    buckets: tuple[float, ...] = Field(default=(), max_length=MOST_BUCKETS)
    """With `number`: ascending bounds. The number becomes a category: how many it has reached."""
    max_items: int = Field(default=32, ge=1, le=1000)
    """With `list`: how many distinct items count, from the front."""
    of: tuple[str, ...] = Field(default=(), max_length=8)
    """With `cross`: the fields whose values together make one category."""

    @model_validator(mode="before")
    @classmethod
    def _from_kind_alone(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _options_fit_the_kind(self) -> Self:
        owners = {"transform": "number", "buckets": "number", "max_items": "list", "of": "cross"}
        for option in self.model_dump(exclude_defaults=True):
            if owners.get(option, self.kind) != self.kind:
                raise ValueError(f"{option} needs `kind: {owners[option]}`")
        if self.kind == "cross" and len(self.of) < 2:
            raise ValueError("a cross needs two or more fields, as in `of: [site, app]`")
        if list(self.buckets) != sorted(set(self.buckets)):
            raise ValueError("buckets must ascend")
        if self.buckets and self.transform != "none":
            raise ValueError("choose either buckets or a transform")
        return self

    @property
    def has_one_category(self) -> bool:
        return self.kind in ("category", "ignore") or bool(self.buckets)
