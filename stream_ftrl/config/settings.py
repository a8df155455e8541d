"""The whole settings file, as `Settings`, and its smaller sections.

Each section checks its own values. `Settings` checks that the sections agree, and derives what
follows from several of them, such as the names of topics and how long a label takes.
"""

import re
from collections.abc import Collection, Sequence
from itertools import combinations
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from stream_ftrl.batches import Side
from stream_ftrl.config.base import HOUR, MINUTE, SECOND, Duration, Section
from stream_ftrl.config.events import (
    ClickSettings,
    EventSettings,
    FeatureSettings,
    ImpressionSettings,
    OnlyIfSettings,
    history_name,
    is_position,
    prefix_of,
)
from stream_ftrl.config.experiment import ExperimentSettings
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.errors import SettingsError

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,199}$"  # it becomes part of topic names
CLIENT_SECTIONS = ("kafka", "schema_registry")  # these hold credentials
_FRESH_HISTORY_LAGS = 4  # how far the fresh layer reads back, in multiples of `Settings.lag`


def _property_text(value: object) -> object:
    """Return a client's property with a boolean as `true` or `false`."""
    return str(value).lower() if isinstance(value, bool) else value


Properties = dict[str, Annotated[str, BeforeValidator(_property_text)]]
Encoding: TypeAlias = Literal["float32", "q2.13"]


class JoinSettings(Section):
    """How impressions are labelled."""

    window: Duration = Field(default=10 * MINUTE, gt=0)
    """How long after an impression a click still counts."""
    grace: Duration = Field(default=5 * MINUTE, gt=0)
    """How far out of order records may arrive."""
    idle_timeout: Duration = Field(default=30 * SECOND, gt=0)
    """How often to ask the broker whether partitions are idle."""
    outage_guard: bool = True
    """Hold training in an outage of clicks, and skip the span if they are lost."""
    max_lost_clicks: float = Field(default=0.2, ge=0, le=1)
    """The largest share of clicks that may be unreadable or come too late to count. Above it, the
    labels are not trusted. Raise it if the window is meant to leave slow clicks out."""
    copartitioned: bool = False
    """A promise that every label topic has the impressions' partitions, key and partitioner. A
    `join` worker then reads only its own partitions of them."""


class SamplingSettings(Section):
    """Which labelled impressions are learnt."""

    negative_rate: float = Field(default=1.0, gt=0, le=1)
    """The share of unclicked impressions to keep. Each gets the inverse as its weight."""


class FreshSettings(Section):
    """The fresh layer: corrections from early labels, until the model has the exact ones."""

    enabled: bool = False
    """Add corrections from early clicks to the published weights."""
    window: Duration = Field(default=30 * SECOND, gt=0)
    """How long after an impression a click counts as early. Shorter than `join.window`."""
    grace: Duration = Field(default=10 * SECOND, gt=0)
    """How far out of order records may arrive, and still count for the layer."""


class KeepSettings(Section):
    """How long checkpoints are kept."""

    recent: int = Field(default=3, ge=2)
    """How many of the newest checkpoints stay."""
    hourly: int = Field(default=6, ge=0)
    """For how many of the last hours the hour's first checkpoint stays."""
    daily: int = Field(default=3, ge=0)
    """For how many of the last days the day's first checkpoint stays."""
    promotions: int = Field(default=3, ge=0)
    """For how many of the last promotions the checkpoint that was replaced stays."""


class CheckpointSettings(Section):
    """Where and when checkpoints are written."""

    topic: str | None = None
    """Defaults to `NAME.checkpoints`."""
    interval: Duration = Field(default=5 * MINUTE, gt=0)
    """Wall time between checkpoints. One is also written at a clean stop."""
    keep: KeepSettings = KeepSettings()


class GateSettings(Section):
    """What a version of the weights must pass to be published."""

    enabled: bool = True
    """Hold back versions that look wrong. Weights that are not finite are never published."""
    min_clicks: int = Field(default=50, ge=1)
    """How many clicks the gate must have seen before it judges a version."""
    min_coverage: float = Field(default=0.1, ge=0, le=1)
    """The least share of recent clicks that must have found their impression."""
    max_miscalibration: float = Field(default=1.5, gt=1)
    """The largest factor between predicted and observed clicks, in either direction."""
    max_loss_increase: float = Field(default=0.05, ge=0)
    """By what share a version's log loss may exceed that of the served one."""
    slices: Literal["hold", "warn", "shut"] = "hold"
    """When a slice's click rate jumps: `hold` its served rate, only `warn`, or `shut` the gate."""
    max_hold: Duration | None = HOUR
    """The longest that surprising labels delay anything, in event time. `null` waits for you."""


class WeightsSettings(Section):
    """What is published for serving, and when."""

    topic: str | None = None
    """Defaults to `NAME.weights`."""
    interval: Duration = Field(default=30 * SECOND, gt=0)
    """Wall time between published versions."""
    encoding: Encoding = "float32"
    """`q2.13` stores a weight in 2 bytes, if it is between -4 and 4."""
    keep: int = Field(default=3, ge=0)
    """How many earlier full versions, one for each hour, stay in the topic for `snapshots pin`."""
    gate: GateSettings = GateSettings()


class MetricsSettings(Section):
    """Where metrics are served, and what the quality metrics cover."""

    host: str = "127.0.0.1"
    """The address of /metrics, /healthz and /readyz. In a container, use `0.0.0.0` or `::`."""
    port: int | None = Field(default=8000, ge=0, le=65535)
    """The port to serve on. 0 takes any free port, and `null` serves nothing."""
    window: int = Field(default=100_000, ge=100)
    """How many recent examples the quality metrics cover."""
    slices: tuple[str, ...] = Field(default=(), max_length=10)
    """Features whose commonest values get figures of their own, and are watched by the gate."""


class LogSettings(Section):
    """What the process writes to its log."""

    format: Literal["text", "json"] = "text"
    """One line of text or one JSON object for each message."""
    interval: Duration = Field(default=30 * SECOND, gt=0)
    """Wall time between progress lines."""


class ExamplesSettings(Section):
    """The topic between `join` workers and `train`, when the join is scaled out."""

    topic: str | None = None
    """Where `join` writes and `train` reads. Defaults to `NAME.examples`."""
    fields: Literal["features", "all"] = "features"
    """What workers store of an event: `features`, with what else a trainer reads, or `all`."""
    retention: Duration | None = Field(default=None, gt=0)
    """The longest that the topic may keep examples. Defaults to the input topics' shortest."""


class DeadLetterSettings(Section):
    """What happens to records that cannot be parsed."""

    topic: str | None = None
    """Where malformed records are copied. Without it they are only counted and logged."""
    stop_at: float | None = Field(default=0.95, gt=0, le=1)
    """Stop when this share of a topic's recent records is malformed. `null` never stops."""


class Settings(Section):
    """All the settings of one model."""

    name: str = Field(pattern=NAME_PATTERN)
    """The model's name. It has one writer, and names the model's topics."""
    kafka: Properties = Field(default={"bootstrap.servers": "localhost:9092"}, repr=False)
    """librdkafka properties, passed to every client."""
    schema_registry: Properties = Field(default={}, repr=False)
    """Properties of Confluent's Schema Registry client, such as `url`."""
    impressions: ImpressionSettings = ImpressionSettings()
    clicks: ClickSettings = ClickSettings()
    only_if: OnlyIfSettings | None = None
    """A third source. An impression is learnt only if one of its events names it."""
    features: dict[str, FeatureSettings] = Field(min_length=1)
    """The allow-list of features, by name."""
    join: JoinSettings = JoinSettings()
    fresh: FreshSettings = FreshSettings()
    sampling: SamplingSettings = SamplingSettings()
    model: ModelSettings = ModelSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    weights: WeightsSettings = WeightsSettings()
    examples: ExamplesSettings = ExamplesSettings()
    dead_letters: DeadLetterSettings = DeadLetterSettings()
    metrics: MetricsSettings = MetricsSettings()
    experiment: ExperimentSettings = ExperimentSettings()
    logs: LogSettings = LogSettings()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        self._check_features()
        if self.fresh.enabled and self.fresh.window >= self.join.window:
            raise ValueError("fresh.window must be shorter than join.window")
        self._check_slices()
        self._check_arm_is_no_feature()
        formats = {self.events(side).format for side in self.sides}
        if formats != {"json"} and "url" not in self.schema_registry:
            raise ValueError("Avro and Protobuf need schema_registry.url")
        self._check_ids_pair_up()
        self._check_topics_differ()
        return self

    def _check_features(self) -> None:
        """Refuse entries of `features` that do not fit each other, or that `"*"` cannot have."""
        dots = {name: each.of for name, each in self.features.items() if each.kind == "dot"}
        vectors = {part for parts in dots.values() for part in parts}
        for name, feature in self.features.items():
            if name in vectors and feature.kind != "ignore":
                raise ValueError(f"features.{name}: an array of a dot cannot be a feature itself")
            if name == "*" and feature.kind in ("cross", "dot", "position"):
                raise ValueError(f'features: "*" cannot be a {feature.kind}')
            if name == "*" and feature.explore:
                raise ValueError('features: "*" cannot be explored. Name the item\'s field.')
            if name == "*" and feature.history:
                raise ValueError('features: "*" cannot have history. Name the id\'s field.')
            if feature.history and history_name(name) in self.features:
                raise ValueError(f"features.{history_name(name)}: {name}'s history has that name")
            if feature.history and is_position(name, feature):
                raise ValueError(f"features.{name}: a position cannot have history")
            if feature.kind != "cross":
                continue
            for part in feature.of:
                if part in dots or part in vectors:
                    raise ValueError(f"features.{name}: {part} is a dot, or one of its arrays")
                entry = self.features.get(part, FeatureSettings())
                if not (entry.has_one_category or entry.has_resolutions):
                    raise ValueError(
                        f"features.{name}: {part} must be a category, or a number with buckets or "
                        "the default transform"
                    )

    def _check_slices(self) -> None:
        """Refuse a slice by a field that has neither categories nor ranges."""
        for name in self.metrics.slices:
            field = self.features.get(name) or self.features.get("*")
            has_categories = field and field.kind in ("category", "position", "list")
            has_ranges = field and (field.buckets or field.has_resolutions)
            if not (has_categories or has_ranges):
                raise ValueError(f"metrics.slices: {name} must be a feature with categories")

    def _check_arm_is_no_feature(self) -> None:
        read = {name for name, field in self.features.items() if field.kind != "ignore"}
        read.update(self.metrics.slices, *(field.of for field in self.features.values()))
        if self.impressions.arm in {prefix_of(self.impressions.features) + name for name in read}:
            raise ValueError("the field at impressions.arm cannot be a feature or a slice")

    def _check_ids_pair_up(self) -> None:
        """Refuse ids that could never match, because they differ in their number of parts."""
        name = "impressions.id"
        parts = self.impressions.id_parts
        if self.only_if and len(self.only_if.id_parts) != len(parts):
            raise ValueError(f"{name} and only_if.id must have the same number of parts")
        if self.only_if and self.only_if.label_id:  # clicks name the confirmation
            name = "only_if.label_id"
            parts = self.only_if.label_parts
        if len(self.clicks.id_parts) != len(parts):
            raise ValueError(f"{name} and clicks.id must have the same number of parts")

    def _check_topics_differ(self) -> None:
        """Refuse a topic that has two purposes. Only the inputs may have one in common."""
        topics = [
            *set(self.input_topics.split(",")),
            self.dead_letters.topic,
            self.topic("checkpoints"),
            self.topic("weights"),
            self.topic("examples"),
        ]
        if self.fresh.enabled:
            topics.append(self.early_topic)
        repeated = {topic for topic in topics if topic and topics.count(topic) > 1}
        if repeated:
            raise ValueError(f"the topic {repeated.pop()} is named for two purposes")

    @property
    def client(self) -> dict[str, str]:
        """The properties of Kafka clients: `kafka`, and a group that the documented ACLs allow."""
        return {"group.id": f"stream-ftrl.{self.name}", **self.kafka}

    @property
    def input_topics(self) -> str:
        """The topics of all sides, joined by commas."""
        return ",".join(self.events(side).topics for side in self.sides)

    @property
    def sides(self) -> tuple[Side, ...]:
        """The join's inputs: impressions, clicks and, with `only_if`, confirmations."""
        return tuple(side for side in Side if self.only_if or side is not Side.ONLY_IF)

    @property
    def only_if_window(self) -> int:
        """How long after an impression a confirmation still counts."""
        if self.only_if and self.only_if.window:
            return self.only_if.window
        return self.join.window

    @property
    def lag(self) -> int:
        """How long a label takes to be final."""
        return max(self.join.window, self.only_if_window) + self.join.grace

    @property
    def fresh_history(self) -> int:
        """The furthest that the fresh layer reads back from now."""
        return _FRESH_HISTORY_LAGS * self.lag

    @property
    def early_topic(self) -> str:
        """The topic of the fresh layer's examples.

        It is named after the examples topic, so that every trainer of those examples finds it.
        """
        return f"{self.topic('examples')}.early"

    def events(self, side: Side) -> EventSettings:
        """Return the section that describes a side's events."""
        events: EventSettings = getattr(self, side.label)
        return events

    def check_sides_differ(self, sources: Sequence[Collection[str]]) -> None:
        """Refuse a topic or file that two sides read, unless both have a `where`.

        `sources` holds the names of each side's topics or files.
        """
        for one, other in combinations(self.sides, 2):
            shared = set(sources[one]) & set(sources[other])
            if shared and not (self.events(one).where and self.events(other).where):
                raise SettingsError(
                    f"{min(shared)} holds both {one.label} and {other.label}, so {one.label}.where "
                    f"and {other.label}.where must tell them apart. "
                    "`stream-ftrl check --draft` writes them."
                )

    def topic(self, kind: Literal["checkpoints", "weights", "examples"]) -> str:
        """Return the name of one of the model's own topics, which is `NAME.KIND` by default."""
        return getattr(self, kind).topic or f"{self.name}.{kind}"

    def early(self) -> "Settings":
        """Return the settings of the fresh layer's join, with its short window and grace."""
        half_grace = max(self.fresh.grace // 2, 1)
        short_join = {
            "window": self.fresh.window,
            "grace": self.fresh.grace,
            "idle_timeout": min(self.join.idle_timeout, half_grace),
        }
        sections: dict[str, Section] = {
            "join": self.join.model_copy(update=short_join),
            "examples": self.examples.model_copy(update={"topic": self.early_topic}),
            # Malformed records are the main join's concern.
            "dead_letters": DeadLetterSettings(stop_at=None),
        }
        if self.only_if:
            window = min(self.only_if_window, self.fresh.window)
            sections["only_if"] = self.only_if.model_copy(update={"window": window})
        return self.model_copy(update=sections)

    def for_files(self, only_if_given: bool) -> "Settings":
        """Return the settings for reading files in place of topics.

        A file of confirmations turns `only_if` on, and `only_if` needs such a file.
        """
        if self.only_if and not only_if_given:
            raise SettingsError(
                "the settings have `only_if`, so give its events with --only-if FILE"
            )
        if only_if_given and not self.only_if:
            return self.model_copy(update={"only_if": OnlyIfSettings()})
        return self

    def renamed(self, name: str) -> "Settings":
        """Return these settings for another model, with the snapshot topics of its name."""
        if name == self.name:
            return self
        if not re.match(NAME_PATTERN, name):
            raise SettingsError(f"{name!r} is not a model name: use letters, digits and . _ -")
        sections = {
            "checkpoints": self.checkpoints.model_copy(update={"topic": None}),
            "weights": self.weights.model_copy(update={"topic": None}),
        }
        return self.model_copy(update={"name": name, **sections})

    def without_secrets(self) -> dict[str, Any]:
        """Return the settings as plain data, less the client properties."""
        return self.model_dump(mode="json", exclude=set(CLIENT_SECTIONS))
