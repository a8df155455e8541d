"""Decides whether a version may be served, and what is held in it.

`observe` and `observe_clicks` are quick, and may run on the learning thread while one other thread
calls the rest.
"""

import logging
from typing import NamedTuple, Self

import msgspec
import numpy as np

from stream_ftrl.batches import Blobs, Floats, LabelledRows
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.names import SliceNaming
from stream_ftrl.join.diagnosis import Lateness
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.snapshots.manifests import CheckpointInfo
from stream_ftrl.snapshots.weights.log import PublishedVersion, TrafficProfile
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from stream_ftrl.trainer.field_checks import LeakWatch
from stream_ftrl.trainer.fresh.corrections import Correction
from stream_ftrl.trainer.gate.checks import Reason, Refusal, ServedVersion, judge
from stream_ftrl.trainer.gate.recent_examples import RecentExamples
from stream_ftrl.trainer.gate.slice_watch import SliceFindings, watch_slices

logger = logging.getLogger(__name__)

NO_FEATURES = Refusal(
    Reason.NO_FEATURES, "it would predict a constant. Check `features` with `stream-ftrl check`"
)
_NOTHING_YET = Refusal(Reason.TOO_FEW_CLICKS, "nothing has been learnt yet")


class GateState(NamedTuple):
    """What a checkpoint keeps of the gate. Its info says what each means."""

    frozen: bool = False
    accepted_at: int | None = None
    new_at: int | None = None

    @classmethod
    def of(cls, info: CheckpointInfo) -> Self:
        return cls._make(getattr(info, name) for name in cls._fields)


class Clearance(NamedTuple):
    """A version has passed."""

    traffic: TrafficProfile
    slices: SliceFindings
    weights: SortedWeights
    """With their slices held."""
    learnt: int
    """How many examples had been observed when it was offered."""

    def corrections(self, fresh: Correction | None) -> Correction:
        held = Correction.of(self.traffic.held)
        return held.beside(self.slices.restrain(fresh)) if fresh else held


class Gate:
    def __init__(
        self, settings: Settings, state: GateState, served: PublishedVersion | None
    ) -> None:
        self._settings, self._spec = settings.weights.gate, FeatureSpec.of(settings)
        self._window, self._naming = settings.join.window, SliceNaming(self._spec)
        self._evidence = RecentExamples(self._settings.min_clicks)
        self.state = state
        self.leaks: LeakWatch | None = None
        self.lateness: Lateness | None = None
        """The stages that read and learn hand these in, and keep them up to date."""
        self._shifted = tuple(served.manifest.traffic.held) if served else ()
        """The keys of the slices whose click rate has jumped."""
        self._version, self._examples = 0, 0
        """Of what is served."""
        self._served_version: ServedVersion | None = None
        self._served_hasher: Hasher | None = None
        """Set while the served version has other features than ours."""
        if served:
            self.now_serving(served)

    @property
    def shifted(self) -> dict[int, tuple[str, str]]:
        return {key: self._naming.of(key) for key in self._shifted}

    def observe(self, events: Blobs, rows: LabelledRows, predictions: Floats) -> None:
        """Take a batch that was learnt. The arrays are kept, so they must not be reused."""
        as_served = rows.features
        if hasher := self._served_hasher:
            valid, parse_errors = hasher.hash(events)
            as_served = valid.with_blanks(parse_errors)
        self._evidence.add(rows, as_served, predictions)
        self._naming.look_for(self._shifted, events, rows.features)

    def observe_clicks(self, due: int, covered: int) -> None:
        self._evidence.add_clicks(due, covered)

    def freeze(self) -> None:
        self.state = self.state._replace(frozen=True)

    def resume(self) -> None:
        """Lift a freeze. If there is none, accept the traffic as it now is.

        These are two steps so that ending a freeze cannot by accident wave bad labels through.
        """
        if self.state.frozen:
            self.state = self.state._replace(frozen=False)
        else:
            logger.info("the next version is judged as a first one, on traffic from now on")
            self.accept()

    def accept(self) -> None:
        self.state = self.state._replace(accepted_at=self._version)
        self.forget()

    def expect_new_model(self) -> None:
        self.state = self.state._replace(new_at=self._version)

    def forget(self) -> None:
        """Judge only by what is observed from now on."""
        self._evidence.forget()

    def review(
        self, plain: SortedWeights, shift: float, examples: int, now: int
    ) -> Refusal | Clearance:
        learnt, batches, settings = self._evidence.seen, self._evidence.batches(), self._settings
        featureless = batches and not any(len(batch.rows.features.keys) for batch in batches)
        if featureless or plain.is_blank:
            return NO_FEATURES if examples else _NOTHING_YET
        if refusal := self._spoilt_examples():
            return refusal
        accepting, predictor = self.state.accepted_at == self._version, Predictor(plain)
        if not settings.enabled:
            self._shifted, found = (), SliceFindings({}, {}, {}, batches)
            return Clearance(TrafficProfile(), found, plain, learnt)
        served_version = None if accepting else self._served_version
        found = watch_slices(predictor, served_version, batches, now, self._window)
        self._shifted = tuple(found.held)
        if found.held and settings.slices == "shut":
            return Refusal(Reason.LABEL_SHIFT, "the click rate of a slice has jumped")
        if held := found.held if settings.slices == "hold" else {}:
            plain = plain._replace(bias=float(np.float32(plain.bias + found.shift)))
            plain, shift = plain.with_corrections(*Correction.of(held)), shift + found.shift
            predictor = Predictor(plain)
        if served_version and (self.state.new_at == self._version or examples < self._examples):
            served_version = served_version._replace(related=False)
        coverage = self._evidence.coverage()
        verdict = judge(
            settings, predictor, shift, served_version, found.others, coverage, accepting
        )
        if isinstance(verdict, Refusal):
            return verdict
        traffic = msgspec.structs.replace(verdict, past=found.past, jumps=found.jumps, held=held)
        return Clearance(traffic, found, plain, learnt)

    def _spoilt_examples(self) -> Refusal | None:
        """A model fits these well, so no test of its predictions would show the fault."""
        if leaks := self.leaks and self.leaks.leaks():
            if leaks[0].sure:
                return Refusal(Reason.LEAK, "; ".join(leak.problem for leak in leaks if leak.sure))
            if self._settings.enabled:
                detail = f"more clicks must show whether the field {leaks[0].cause}"
                return Refusal(Reason.TOO_FEW_CLICKS, detail)
        if self._settings.enabled and (problem := self.lateness and self.lateness.problem):
            return Refusal(Reason.LATE_IMPRESSIONS, problem)
        return None

    def now_serving(self, served: PublishedVersion, cleared: Clearance | None = None) -> None:
        manifest, (header, _) = served
        same = header.spec.hashes_as(self._spec)
        predictor = Predictor(without_fresh_layer(served))
        learnt = cleared.learnt if cleared else self._evidence.seen
        self._served_version = ServedVersion(predictor, manifest.traffic, learnt, same, same)
        self._version, self._examples = manifest.version, manifest.examples
        self._served_hasher = None if same else Hasher(header.spec)
        if not same:
            self.forget()

    def renumber(self, version: int) -> None:
        """The same model is served under a new number, so what held for the old one still holds."""
        accepted_at, new_at = (version if at == self._version else at for at in self.state[1:])
        self.state, self._version = GateState(self.state.frozen, accepted_at, new_at), version


def without_fresh_layer(served: PublishedVersion) -> SortedWeights:
    weights, held = served.version.weights, Correction.of(served.manifest.traffic.held).keys
    return weights.with_corrections(held, weights.corrections.look_up(held)[:, 0])
