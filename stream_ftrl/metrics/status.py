"""What a running loop says about itself.

The loop makes a `Status`, and the metrics, health checks, logs and terminal all read that alone.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import TYPE_CHECKING, NamedTuple

from stream_ftrl.clock import SYSTEM_CLOCK, Clock
from stream_ftrl.metrics.causes import Cause

if TYPE_CHECKING:
    from stream_ftrl.config.settings import Settings
    from stream_ftrl.metrics.experiment import ExperimentResult
    from stream_ftrl.metrics.logged import LoggedComparison
    from stream_ftrl.metrics.outcomes import JoinStats, Problem
    from stream_ftrl.metrics.quality import Quality, SliceQuality
    from stream_ftrl.metrics.sample import Estimate
    from stream_ftrl.model.model import ModelStats

STUCK_SECONDS = 300  # without a heartbeat, after which /healthz fails
_SPEED_READINGS = 240  # the newest, over which speed is taken


class Phase(StrEnum):
    """What a process is doing. Users see it as the `state`."""

    STARTING = auto()
    RESTORING = auto()
    BACKFILLING = auto()
    LEARNING = auto()
    HOLDING = auto()
    SKIPPING = auto()
    DISCONNECTED = auto()
    STANDBY = auto()
    STOPPING = auto()

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Phase.STARTING: "connecting to Kafka",
    Phase.RESTORING: "loading the newest checkpoint",
    Phase.BACKFILLING: "catching up with the log; a trainer publishes once that is done",
    Phase.LEARNING: "caught up with the log",
    Phase.HOLDING: "an input has stopped or stalled; nothing is labelled until it is back",
    Phase.SKIPPING: "event time is in a skip, so nothing is learnt; `snapshots unskip` removes one",
    Phase.DISCONNECTED: (
        "Kafka or the Schema Registry does not answer; nothing is labelled until it does"
    ),
    Phase.STANDBY: "a worker that has no partitions just now",
    Phase.STOPPING: "writing the last checkpoint",
}


class FreshState(StrEnum):
    """Whether the fresh layer's corrections are served, and if not, why."""

    ON = auto()
    UNAVAILABLE = auto()
    REBUILDING = auto()
    WARMING = auto()
    LATE = auto()
    IMPLAUSIBLE = auto()
    NO_GAIN = auto()

    @property
    def meaning(self) -> str:
        return _FRESH_MEANINGS[self]


_FRESH_MEANINGS = {
    FreshState.ON: "its corrections go out with the weights",
    FreshState.UNAVAILABLE: "it can read no early examples",
    FreshState.REBUILDING: "it is being rebuilt from the log",
    FreshState.WARMING: "it has seen too few early clicks. If that lasts, raise fresh.window",
    FreshState.LATE: "its inputs are held or late. If that lasts, raise fresh.grace",
    FreshState.IMPLAUSIBLE: "early clicks are far fewer or more than expected. Check the clicks",
    FreshState.NO_GAIN: "the model alone predicts as well",
}


class FreshStats(NamedTuple):
    """How the fresh layer is doing. The metrics named `fresh_*` say what each figure means."""

    state: FreshState
    age_seconds: float | None
    corrections: int
    early_share: float
    gain: float


class Silence(NamedTuple):
    """An input that the join waits for, however long that takes."""

    place: str
    unanswered_for: int
    """For how long impressions have kept coming meanwhile."""
    unanswered: int
    """How many have come."""


class Trouble(NamedTuple):
    """Something that is wrong with a running process, or that nothing is."""

    cause: Cause
    detail: str
    since: int
    """Wall time."""


class CheckpointStats(NamedTuple):
    """The newest checkpoint: its wall time in milliseconds, its bytes, and the time to write it."""

    generation: int
    written_at: int
    size: int
    seconds: float


@dataclass(frozen=True)
class PublishStats:
    """What has been published to the weights topic, and what the gate has held back."""

    version: int | None = None
    published_at: int | None = None
    bytes_by_kind: dict[str, int] = field(default_factory=lambda: {"full": 0, "delta": 0})
    last_bytes: int = 0
    last_seconds: float = 0.0
    nonzero: int = 0
    clipped: int = 0
    """How many weights of the last version did not fit in q2.13."""
    refusals: dict[str, int] = field(default_factory=dict)
    refusal: str | None = None
    """Why the gate is shut now."""
    cause: Cause | None = None
    """What is behind the last refusal, unless a version has passed since. It outlasts a restart."""
    detail: str = ""
    """What the gate said of it."""
    trusted_until: int | None = None
    """The watermark of the served version, or that at which a slice that it holds has jumped."""
    frozen: bool = False
    shifted: dict[int, tuple[str, str]] = field(default_factory=dict)
    """By key: the field and the value of the slices whose click rate has jumped."""


@dataclass(frozen=True, kw_only=True)
class Status:
    """All that is shown of a process at one moment. A part that it lacks is None or empty.

    The loop replaces the whole value about once a second, so other threads need no lock.
    """

    settings: Settings
    role: str
    """The command that is running."""
    clock: Clock = SYSTEM_CLOCK
    phase: Phase = Phase.STARTING
    troubles: tuple[Trouble, ...] = ()
    """Of a live process: at least one, and the most urgent first."""
    started_at: int | None = None
    """The wall time at which a trainer had restored its model."""
    join: JoinStats | None = None
    left_out: Problem | None = None
    """What the join has lately left out, for want of clicks or confirmations."""
    model: ModelStats | None = None
    quality: Quality | None = None
    served: Estimate | None = None
    """In a replay: of what could have been served at each impression's own time."""
    slices: Mapping[str, Mapping[str, SliceQuality]] = field(default_factory=dict)
    """By field, then value."""
    logged: LoggedComparison | None = None
    experiment: ExperimentResult | None = None
    importance: Mapping[str, float] = field(default_factory=dict)
    """In a replay: the loss added by leaving each field out, the most first."""
    scales: Mapping[str, tuple[float, float]] | None = None
    """Of each field's linear weights and factors."""
    half_lives: Mapping[str, float] = field(default_factory=dict)
    """In seconds, where they are learnt."""
    missing: Mapping[str, bool] | None = None
    """For each listed feature: whether recent examples lack it."""
    fresh: FreshStats | None = None
    weights: PublishStats | None = None
    checkpoint: CheckpointStats | None = None
    delay_seconds: float | None = None
    """How far learning is behind the wall clock, beyond window plus grace."""
    is_behind: bool = False
    """Whether that is more than idle partitions explain."""
    silence: Silence | None = None
    stalled_at: str | None = None
    """A partition that the join waits for, and that does not give the records it has."""
    impressions_came_at: int | None = None
    """The wall time at which their topic last grew, or else of the start."""
    lag: Mapping[str, int] = field(default_factory=dict)
    """Unread records of each input."""
    retention_headroom_seconds: float | None = None
    progress: float | None = None
    eta_seconds: float | None = None
    events_per_second: float = 0.0
    heartbeat: float = field(default_factory=time.monotonic)
    """When the loop last showed that it turns, by `time.monotonic`."""
    origin: Status | None = None
    """The status just after the last restore.

    Restored totals step back to the checkpoint's. Prometheus takes any step back for a reset to
    zero and would count the whole history again, so exported counters start from here.
    """

    @property
    def alive(self) -> bool:
        """Whether /healthz passes.

        It fails only if a restart could help: the loop ought to be turning, and is not.
        """
        turning = self.phase in (Phase.BACKFILLING, Phase.LEARNING, Phase.HOLDING, Phase.SKIPPING)
        return not turning or time.monotonic() - self.heartbeat < STUCK_SECONDS

    @property
    def ready(self) -> bool:
        """Whether /readyz passes: connected to Kafka and at work, as in restoring and holding."""
        return self.alive and self.phase not in (Phase.STARTING, Phase.DISCONNECTED, Phase.STOPPING)


class _SpeedReading(NamedTuple):
    seconds: float
    impressions: int
    progress: float


class Speedometer:
    """Adds speed and time remaining to a status."""

    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self._clock = clock
        self._readings: deque[_SpeedReading] = deque(maxlen=_SPEED_READINGS)

    def read(self, status: Status, progress: float | None) -> Status:
        """Return the status with its progress, speed, time remaining and a new heartbeat.

        `progress` is the fraction of the work that is done, where that is known.
        """
        # Reading comes in bursts, so the impressions that are read and still held do not count.
        outcomes = status.join.impressions if status.join else {"held": 0}
        settled = sum(outcomes.values()) - outcomes["held"]
        newest = _SpeedReading(self._clock.monotonic(), settled, progress or 0)
        self._readings.append(newest)
        oldest = self._readings[0]
        seconds = newest.seconds - oldest.seconds
        impressions = newest.impressions - oldest.impressions
        gained = newest.progress - oldest.progress
        return replace(
            status,
            progress=progress,
            eta_seconds=(1 - progress) * seconds / gained if progress and gained > 0 else None,
            events_per_second=impressions / seconds if seconds > 0 else 0.0,
            heartbeat=time.monotonic(),
        )
