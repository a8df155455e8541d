"""The settings that say where events are, and which of their fields are features.

A path names a member of an event's JSON, such as `user.country`. Names that start with `$` stand
for what is not such a member.
"""

import re
from datetime import UTC, datetime
from decimal import Context, Decimal
from itertools import product
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, field_validator, model_validator

from stream_ftrl.config.base import Duration, Section

KEY = "$key"  # the Kafka record's key
TIMESTAMP = "$timestamp"  # the Kafka record's timestamp
WHOLE_EVENT = "$"
POSITION = "$position"  # an element's index in the array that `each` names

BOUNDS = ("above", "at_least", "at_most", "below")
OPERATORS = ("not", *BOUNDS)  # of a condition in `where`
_EXACT = Context(prec=999, Emin=-399, Emax=399)  # its exponents are past any float's

Kind = Literal["category", "position", "number", "dot", "list", "cross", "ignore"]
KINDS = get_args(Kind)
MOST_BUCKETS = 1000
NUMERIC = ("number", "dot")  # the kinds of feature whose value is a number

# The kinds of feature that each option is for. An error names the first.
_KINDS_OF_OPTION = {
    "transform": NUMERIC,
    "buckets": NUMERIC,
    "max_items": ("list",),
    "separator": ("list",),
    "of": ("cross", "dot"),
}
_WILDCARD_STEP = r"(^|\.)\*($|[.[])|\[\*\]"  # in a path: `a.*.b` or `a[*]`


def _as_text(value: object) -> object:
    """Return a value of `where`, or a list of them, with booleans as JSON writes them."""
    if isinstance(value, list | tuple):
        return list(map(_as_text, value))
    if value is None:
        raise ValueError("null matches nothing: an absent field passes only `not`")
    return str(value).lower() if isinstance(value, bool) else value


def canonical_number(text: str) -> str | None:
    """Return a number as its shortest plain decimal, or None if the text is no finite number."""
    try:
        number = _EXACT.plus(Decimal(text))  # which takes the sign off a zero
    except ArithmeticError:
        return None
    return f"{_EXACT.normalize(number):f}" if number.is_finite() else None


def _with_checked_operators(condition: object) -> object:
    """Return a condition of `where`, with operators in lower case and bounds in canonical form."""
    if not isinstance(condition, dict):
        return condition
    checked = {str(operator).lower(): operand for operator, operand in condition.items()}
    for operator, operand in checked.items():
        if operator not in OPERATORS:
            raise ValueError(f"{operator!r} is none of the operators {', '.join(OPERATORS)}")
        if operator in BOUNDS:
            checked[operator] = canonical_number(str(operand))
            if not checked[operator]:
                raise ValueError(f"`{operator}` needs a number (got {operand!r})")
        elif isinstance(operand, dict):
            raise ValueError("`not` takes a value or a list of them")
    for lower, upper in product(("above", "at_least"), ("at_most", "below")):
        if lower in checked and upper in checked:
            width = Decimal(checked[upper]) - Decimal(checked[lower])
            if width < 0 or (width == 0 and (lower, upper) != ("at_least", "at_most")):
                raise ValueError(f"no number meets both `{lower}` and `{upper}`")
    return checked


Values = Annotated[str | tuple[str, ...], BeforeValidator(_as_text)]
Condition = Annotated[Values | dict[str, Values], BeforeValidator(_with_checked_operators)]
IdPath = Annotated[str, Field(pattern=r"^(\$key|[^$].*)$")]
IdPaths = IdPath | Annotated[tuple[IdPath, ...], Field(min_length=1, max_length=8)]
TopicName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]+$")]
Topics = TopicName | Annotated[tuple[TopicName, ...], Field(min_length=1)]


def as_tuple(value: str | tuple[str, ...]) -> tuple[str, ...]:
    """Return a setting that may be one text or a list of them as a tuple."""
    return (value,) if isinstance(value, str) else value


def prefix_of(path: str) -> str:
    """Return what the paths of an object's members start with."""
    return "" if path == WHOLE_EVENT else f"{path}."


class EventSettings(Section):
    """What every input of the join has: its topics, and how to find an event's id and time."""

    topic: Topics
    """The topic to read, or a list of them."""
    format: Literal["json", "avro", "protobuf"] = "json"
    """How values are encoded. Avro and Protobuf need `schema_registry`."""
    where: dict[str, Condition] = Field(default={})
    """Use only events with `{path: value}`, `{path: [values]}` or `{path: {operator: value}}`. The
    operators are `not`, `above`, `at_least`, `at_most` and `below`."""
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
        """Refuse a pattern that cannot read back a date that it has written."""
        moment = datetime(2021, 2, 3, tzinfo=UTC)
        if pattern and datetime.strptime(moment.strftime(pattern), pattern).date() != moment.date():
            raise ValueError("the pattern must give a year, a month and a day")
        return pattern

    @property
    def topics(self) -> str:
        """The topics as one text, joined by commas, which no topic's name can have."""
        return ",".join(as_tuple(self.topic))

    @property
    def id_parts(self) -> tuple[str, ...]:
        """The paths whose values together make the id."""
        return as_tuple(self.id)

    @property
    def uses_key(self) -> bool:
        """Whether an id comes from the Kafka record's key."""
        return KEY in (*self.id_parts, self.request_id)


class ClickSettings(EventSettings):
    """The events that make an impression a positive example."""

    topic: Topics = "clicks"
    """The topic to read, or a list of them."""


class _Itemised(EventSettings):
    """Events of which one record may hold several, in an array."""

    each: str | None = Field(default=None, pattern=r"^[^$].*$")
    """Path of an array. The record counts once for each element, which takes the array's place."""

    @field_validator("each")
    @classmethod
    def _ends_in_a_name(cls, path: str | None) -> str | None:
        if path and re.search(r"(\]|\.\d+|\*)$", path):
            raise ValueError("give the path of the array itself, ending in its name")
        return path


class OnlyIfSettings(_Itemised):
    """Confirmations: the events without which an impression is not learnt."""

    topic: Topics = "confirmations"
    """The topic of beacons, win notices or the like, or a list of them."""
    window: Duration | None = Field(default=None, gt=0)
    """How long after an impression such an event still counts. Defaults to `join.window`."""
    label_id: IdPaths | None = None
    """Path of this event's own id, if `clicks.id` names that and not the impression."""

    @property
    def label_parts(self) -> tuple[str, ...]:
        """The paths whose values together make `label_id`, or none if it is not set."""
        return as_tuple(self.label_id or ())

    @property
    def uses_key(self) -> bool:
        return KEY in (*self.id_parts, *self.label_parts)


class ImpressionSettings(_Itemised):
    """The events that say what was shown, and carry the features."""

    topic: Topics = "impressions"
    """The topic to read, or a list of them."""
    features: str = "features"
    """Path of the object that holds the features, or `$` for the event itself."""
    logged_prediction: str | None = Field(default=None, pattern=r"^[^$].*$")
    """Path of the prediction that was served, to be judged beside ours. `"*"` leaves it out."""
    arm: str | None = Field(default=None, pattern=r"^[^$].*$")
    """Path of the name of an experiment's arm, by which clicks are compared. It is no feature."""


class FeatureSettings(Section):
    """One entry of `features`: how a field of an impression becomes features."""

    kind: Kind = "category"
    """How the field is read. Scorers fill in a `position`. `ignore` takes it out of `"*"`."""
    linear_only: bool = False
    """Keep the field out of the interactions. With `position`, the default is `true`."""
    explore: bool = False
    """Publish how sure the model is of each value, so that a `Chooser` gives new ones a chance."""
    history: bool = False
    """Also learn from each value's age, idle time, and recent impressions and clicks."""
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
        """Expand a bare kind, as in `price: number`, and fill in what depends on the kind."""
        if isinstance(value, str):
            value = {"kind": value}
        entry = cls._with_plain_words(value)
        if not isinstance(entry, dict):
            return entry
        kind = entry.get("kind")
        if entry.get("transform") == "none" and (kind not in NUMERIC or entry.get("buckets")):
            entry = entry | {"transform": "auto"}  # there is nothing to transform
        if kind == "position":
            entry = {"linear_only": True} | entry
        return entry

    @model_validator(mode="after")
    def _options_fit_the_kind(self) -> Self:
        if self.kind == "dot":
            if len(self.of) != 2:
                raise ValueError("a dot needs two arrays, as in `of: [user.vector, item.vector]`")
            if any(re.search(_WILDCARD_STEP, part) for part in self.of):
                raise ValueError("each part of a dot must name one array, so it cannot have `*`")
        for option in self.model_dump(exclude_defaults=True):
            kinds = _KINDS_OF_OPTION.get(option)
            if kinds and self.kind not in kinds:
                raise ValueError(f"{option} needs `kind: {kinds[0]}`")
        if self.explore and self.kind not in ("category", "list", "cross"):
            raise ValueError("explore needs a category, a list or a cross")
        if self.history and self.kind not in ("category", "cross"):
            raise ValueError("history needs a category or a cross")
        if self.kind == "cross" and len(self.of) < 2:
            raise ValueError("a cross needs two or more fields, as in `of: [site, app]`")
        if list(self.buckets) != sorted(set(self.buckets)):
            raise ValueError("buckets must ascend")
        if self.buckets and self.transform != "auto":
            raise ValueError("choose either buckets or a transform")
        return self

    @property
    def has_one_category(self) -> bool:
        """Whether the field's value is read as a single category."""
        return self.kind in ("category", "position", "ignore") or bool(self.buckets)

    @property
    def has_resolutions(self) -> bool:
        """Whether the field is a number that is learnt at several resolutions, as `auto` does."""
        return self.kind in NUMERIC and self.transform == "auto" and not self.buckets


def is_position(name: str, entry: FeatureSettings) -> bool:
    """Return whether a field is a position: it is declared as one, or is a slate's `$position`."""
    return entry.kind == "position" or name.endswith(POSITION)


def history_name(name: str) -> str:
    """Return the name of the field that holds the history of another."""
    return f"history of {name}"


def stored_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the `features` of stored weights or a checkpoint, with each transform written out.

    There, a number that names no transform has `none`. In a settings file it has `auto`.
    """
    entries = {}
    for name, field in fields.items():
        entry = {"kind": field} if isinstance(field, str) else field
        entries[name] = {"transform": "none"} | entry
    return entries
