"""What the publisher asks of a gate, which may hold a version of the weights back."""

from collections.abc import Callable
from enum import StrEnum, auto
from typing import NamedTuple, Protocol, Self, TypeAlias

from stream_ftrl.batches import Blobs, Correction, Floats, Hashes, LabelledRows, State
from stream_ftrl.config.settings import Settings
from stream_ftrl.join.audit import Evidence
from stream_ftrl.metrics.causes import Cause
from stream_ftrl.metrics.outcomes import LabelHistory, Problem
from stream_ftrl.snapshots.manifests import CheckpointInfo
from stream_ftrl.snapshots.weights.file import Version
from stream_ftrl.snapshots.weights.log import PublishedVersion, TrafficProfile
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights


class Reason(StrEnum):
    NOT_FINITE = auto()
    NO_FEATURES = auto()
    LEAK = auto()
    LATE_IMPRESSIONS = auto()
    CLICK_COVERAGE = auto()
    LABEL_SHIFT = auto()
    TOO_FEW_CLICKS = auto()
    CALIBRATION = auto()
    WORSE = auto()


class Refusal(NamedTuple):
    """Why a version is not published."""

    reason: Reason
    detail: str


NOT_FINITE = Refusal(Reason.NOT_FINITE, "some weights are not finite")
NO_FEATURES = Refusal(
    Reason.NO_FEATURES, "it would predict a constant. Check `features` with `stream-ftrl check`"
)


class Clearance(NamedTuple):
    """A version that has passed, as it is to be served."""

    weights: SortedWeights
    corrections: Correction
    """Those that hold a slice's rate, and those of the fresh layer."""
    traffic: TrafficProfile


class GateState(NamedTuple):
    """What a checkpoint keeps of the gate. `CheckpointInfo` says what each field means."""

    frozen: bool = False
    accepted_at: int | None = None
    new_at: int | None = None
    labels: LabelHistory = LabelHistory()
    refusal: str | None = None
    held_since: int | None = None
    changed_at: int | None = None
    leaks: tuple[int, ...] = ()

    @classmethod
    def of(cls, info: CheckpointInfo) -> Self:
        return cls._make(getattr(info, name) for name in cls._fields)

    @property
    def cause(self) -> Cause | None:
        """What is behind the refusal. The labels' history tells the ways of losing clicks apart."""
        if self.refusal == Reason.CLICK_COVERAGE and self.labels.reason:
            return Cause.of(self.labels.reason)
        return Cause.of(self.refusal) if self.refusal else None


class Gate(Protocol):
    """Judges each version by the traffic that it has been shown.

    The two `observe` methods are quick, and may run on the main thread during a `review`.
    """

    state: GateState

    @property
    def shifted(self) -> dict[int, tuple[str, str]]:
        """By key: the field and the value of each slice whose click rate has jumped."""

    @property
    def suspicion(self) -> Problem | None:
        """What has probably broken, if a click rate that is held has fallen as clicks are lost."""

    def observe(self, events: Blobs, rows: LabelledRows, predictions: Floats) -> None:
        """Take a batch that was learnt. The arrays are kept, so they must not be reused."""

    def observe_join(self, evidence: Evidence) -> None:
        """Take what the join knows about its labels, for the next `review`."""

    def memory(self) -> State:
        """Return a copy of what it has been shown, for a checkpoint."""

    def restart(self, memory: State) -> None:
        """Note that a new learner and a new join go on from a checkpoint that has this memory."""

    def review(self, version: Version, fresh: Correction | None) -> Refusal | Clearance:
        """Judge a version as it would be served, with the `fresh` layer and the held slices."""

    def now_serving(self, served: PublishedVersion) -> None:
        """Judge later versions against this one."""

    def renumber(self, version: int) -> None:
        """Note that the same model is served under a new number."""

    def accept(self, watermark: int | None) -> None:
        """Judge the next version as a first one. Accept the labels up to `watermark`, if any."""

    def expect_new_model(self) -> None:
        """Let the next version pass only if it is no worse than the served one."""

    def forget(self, traces: Callable[[Hashes], Hashes]) -> None:
        """Let go of the examples with any of the keys that `traces` picks."""


NewGate: TypeAlias = Callable[[Settings, GateState, PublishedVersion | None], Gate]
