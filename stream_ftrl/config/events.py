"""Where events are, and which of their fields are features."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from stream_ftrl.config.base import Duration, Section

KEY, TIMESTAMP, WHOLE_EVENT = "$key", "$timestamp", "$"
MOST_BUCKETS = 1000
NUMERIC = ("number", "dot")


POSITION = "$position"


def _as_text(value: object) -> object:
    """A value in `where`, spelt as a category."""
    if isinstance(value, list | tuple):
        return list(map(_as_text, value))
    if value is None:
        raise ValueError("null matches nothing: an absent field passes only `not`")
    return str(value).lower() if isinstance(value, bool) else value


Values = Annotated[str | tuple[str, ...], BeforeValidator(_as_text)]
Not = Annotated[Literal["not"], BeforeValidator(lambda word: str(word).lower())]
IdPath = Annotated[str, Field(pattern=r"^(\$key|[^$].*)$")]
IdPaths = IdPath | Annotated[tuple[IdPath, ...], Field(min_length=1, max_length=8)]
TopicName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]+$")]
Topics = TopicName | Annotated[tuple[TopicName, ...], Field(min_length=1)]


def as_tuple(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def prefix_of(path: str) -> str:
    """What the paths of an object's members start with."""
    return "" if path == WHOLE_EVENT else f"{path}."


class EventSettings(Section):
    topic: Topics
    """The topic to read, or a list of them."""
    format: Literal["json", "avro", "protobuf"] = "json"
    """How values are encoded. Avro and Protobuf need `schema_registry`."""
    where: dict[str, Values | dict[Not, Values]] = Field(default={})
    """Use only events with `{path: value}`, `{path: [values]}` or `{path: {not: values}}`."""
    id: IdPaths = "impression_id"
    """Path of the impression's id, a list of paths to its parts, or `$key` for the record's key."""
    time: str = Field(default="timestamp", pattern=r"^(\$timestamp|[^$].*)$")
    """Path of the event's time, or `$timestamp` for the Kafka timestamp."""
    time_format: str | None = None
    """A `strptime` pattern for the time, such as `%Y%m%d%H`. UTC unless it has `%z`."""
    request_id: str | None = "request_id"
    """Path of the request's id, which events may lack. `null` does not look for one."""

    @field_validator("time_format")
    @classmethod
    def _gives_a_date(cls, pattern: str | None) -> str | None:
        moment = datetime(2021, 2, 3, tzinfo=UTC)
        if pattern and datetime.strptime(moment.strftime(pattern), pattern).date() != moment.date():
            raise ValueError("the pattern must give a year, a month and a day")
        return pattern

    @property
    def topics(self) -> str:
        """All as one name, which a comma cannot be part of."""
        return ",".join(as_tuple(self.topic))

    @property
    def id_parts(self) -> tuple[str, ...]:
        return as_tuple(self.id)

    @property
    def uses_key(self) -> bool:
        return KEY in (*self.id_parts, self.request_id)


class ClickSettings(EventSettings):
    topic: Topics = "clicks"
    """The topic to read, or a list of them."""


class _Itemised(EventSettings):
    each: str | None = Field(default=None, pattern=r"^[^$].*$")
    """Path of an array. The record counts once for each element, which takes the array's place."""

    @field_validator("each")
    @classmethod
    def _ends_in_a_name(cls, path: str | None) -> str | None:
        if path and re.search(r"(\]|\.\d+|\*)$", path):
            raise ValueError("give the path of the array itself, ending in its name")
        return path


class OnlyIfSettings(_Itemised):
    topic: Topics = "confirmations"
    """The topic of beacons, win notices or the like, or a list of them."""
    window: Duration | None = Field(default=None, gt=0)
    """How long after an impression such an event still counts. Defaults to `join.window`."""
    label_id: IdPaths | None = None
    """Path of this event's own id, if `clicks.id` names that and not the impression."""

    @property
    def label_parts(self) -> tuple[str, ...]:
        return as_tuple(self.label_id or ())

    @property
    def uses_key(self) -> bool:
        return KEY in (*self.id_parts, *self.label_parts)


class ImpressionSettings(_Itemised):
    topic: Topics = "impressions"
    """The topic to read, or a list of them."""
    features: str = "features"
    """Path of the object that holds the features, or `$` for the event itself."""
    logged_prediction: str | None = Field(default=None, pattern=r"^[^$].*$")
    """Path of the prediction that was served, to be judged beside ours. `"*"` leaves it out."""


class FeatureSettings(Section):
    kind: Literal["category", "position", "number", "dot", "list", "cross", "ignore"] = "category"
    """How the field is read. Scorers fill in a `position`. `ignore` takes it out of `"*"`."""
    linear_only: bool = False
    """Keep the field out of the interactions. With `position`, the default is `true`."""
    explore: bool = False
    """Publish how sure the model is of each value, so that a `Chooser` gives new ones a chance."""
    known_when_scoring: bool = False
    """Vouch that the ad server has the field when it scores, though it gives the label away."""
    transform: Literal["auto", "none", "log"] = "auto"
    """With `number`: `auto` suits any scale. `none` takes x, and `log` sign(x) log(1 + abs(x))."""
    buckets: tuple[float, ...] = Field(default=(), max_length=MOST_BUCKETS)
    """With `number`: ascending bounds. The number becomes a category: how many it has reached."""
    max_items: int = Field(default=32, ge=1, le=1000)
    """With `list`: how many distinct items count, from the front."""
    separator: str | None = Field(default=None, pattern=r"^[ -~]$")
    """With `list`: the character between the items, where the list is one text."""
    of: tuple[str, ...] = Field(default=(), max_length=8)
    """With `cross`: the fields that together make one category. With `dot`: two arrays."""

    @model_validator(mode="before")
    @classmethod
    def _from_kind_alone(cls, value: Any) -> Any:
        entry = cls._with_plain_words({"kind": value} if isinstance(value, str) else value)
        if not isinstance(entry, dict):
            return entry
        kind = entry.get("kind")
        if entry.get("transform") == "none" and (kind not in NUMERIC or entry.get("buckets")):
            entry = entry | {"transform": "auto"}  # there is nothing to transform
        return {"linear_only": True} | entry if kind == "position" else entry

    @model_validator(mode="after")
    def _options_fit_the_kind(self) -> Self:
        owners = {"transform": "number", "buckets": "number", "max_items": "list", "of": "cross"}
        owners["separator"] = "list"
        if self.kind == "dot":
            owners |= dict.fromkeys(("transform", "buckets", "of"), "dot")
            if len(self.of) != 2:
                raise ValueError("a dot needs two arrays, as in `of: [user.vector, item.vector]`")
            if any(re.search(r"(^|\.)\*($|[.[])|\[\*\]", part) for part in self.of):
                raise ValueError("each part of a dot must name one array, so it cannot have `*`")
        for option in self.model_dump(exclude_defaults=True):
            if owners.get(option, self.kind) != self.kind:
                raise ValueError(f"{option} needs `kind: {owners[option]}`")
        if self.explore and self.kind not in ("category", "list", "cross"):
            raise ValueError("explore needs a category, a list or a cross")
        if self.kind == "cross" and len(self.of) < 2:
            raise ValueError("a cross needs two or more fields, as in `of: [site, app]`")
        if list(self.buckets) != sorted(set(self.buckets)):
            raise ValueError("buckets must ascend")
        if self.buckets and self.transform != "auto":
            raise ValueError("choose either buckets or a transform")
        return self

    @property
    def has_one_category(self) -> bool:
        return self.kind in ("category", "position", "ignore") or bool(self.buckets)

    @property
    def has_resolutions(self) -> bool:
        return self.kind in NUMERIC and self.transform == "auto" and not self.buckets


def stored_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """In stored weights and checkpoints, a number without a transform has `none`."""
    entries = {name: {"kind": f} if isinstance(f, str) else f for name, f in fields.items()}
    return {name: {"transform": "none"} | entry for name, entry in entries.items()}
