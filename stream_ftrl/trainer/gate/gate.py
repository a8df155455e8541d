"""Decides whether a version may be served, and which of its slices are held at their old rate.

The gate keeps the recent examples and the join's evidence. It refuses a version whose examples are
spoilt by a leak or by wrong labels, and else judges it against the version that is served.
"""

import logging

import numpy as np

from stream_ftrl.batches import Blobs, Correction, Floats, LabelledRows
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.names import Names
from stream_ftrl.join.audit import Evidence
from stream_ftrl.join.label_watch import LabelWatch
from stream_ftrl.metrics.outcomes import JoinStats
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.snapshots.weights.log import PublishedVersion, TrafficProfile
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from stream_ftrl.trainer.field_checks import LeakWatch
from stream_ftrl.trainer.gate.checks import ServedVersion, judge
from stream_ftrl.trainer.gate.recent_examples import RecentExamples
from stream_ftrl.trainer.gate.slices import SliceFindings, watch_slices
from stream_ftrl.trainer.gating import NO_FEATURES, Clearance, Gate, GateState, Reason, Refusal
from stream_ftrl.trainer.publisher import without_fresh_layer

logger = logging.getLogger(__name__)

_NOTHING_YET = Refusal(Reason.TOO_FEW_CLICKS, "nothing has been learnt yet")
_NOT_OUTWEIGHED = (
    ". Until the model has learnt as many good labels, it is not to be served. Roll back and skip "
    "the bad ones, or accept it with `snapshots resume`"
)


class QualityGate(Gate):
    """The gate of `weights.gate`. `Gate` says what each public method does."""

    def __init__(
        self, settings: Settings, state: GateState, served: PublishedVersion | None
    ) -> None:
        self.state = state
        self._all_settings = settings
        self._settings = settings.weights.gate
        self._window = settings.join.window
        self._spec = FeatureSpec.of(settings)
        self._names = Names(self._spec)
        self._recent = RecentExamples(self._settings.min_clicks)
        self._shifted = tuple(served.manifest.traffic.held) if served else ()
        """The keys of the slices whose click rate has jumped."""
        self._served_version: ServedVersion | None = None
        self._served_number = 0
        self._served_examples = 0
        self._served_hasher: Hasher | None = None
        """Set while the served version has other features than ours."""
        self.restart()
        if served:
            self.now_serving(served)

    @property
    def shifted(self) -> dict[int, tuple[str, str]]:
        return {key: self._names.label(key) for key in self._shifted}

    def observe(self, events: Blobs, rows: LabelledRows, predictions: Floats) -> None:
        as_served = rows.features
        if hasher := self._served_hasher:
            valid, parse_errors = hasher.hash(events)
            as_served = valid.with_blanks(parse_errors)
        self._recent.add(rows, as_served, predictions)
        self._names.learn_fields(events, rows.features)
        self._leaks.add(rows)
        self._labels.add(events, rows)
        shifted = self._shifted
        self._names.keep_only(shifted)
        self._names.learn_values(shifted, events, rows.features)

    def observe_join(self, evidence: Evidence) -> None:
        self._evidence = evidence

    def restart(self) -> None:
        self._leaks = LeakWatch(self._all_settings, self._names.field)
        self._labels = LabelWatch(self._all_settings, self.state.labels)
        self._evidence = Evidence(JoinStats())

    def freeze(self) -> None:
        self.state = self.state._replace(frozen=True)

    def resume(self) -> None:
        # Two steps, so that ending a freeze cannot by accident wave bad labels through.
        if self.state.frozen:
            self.state = self.state._replace(frozen=False)
        else:
            logger.info("the next version is judged as a first one, on traffic from now on")
            self.accept()

    def accept(self) -> None:
        self.state = self.state._replace(accepted_at=self._served_number)
        self.forget()

    def expect_new_model(self) -> None:
        self.state = self.state._replace(new_at=self._served_number)

    def forget(self) -> None:
        self._recent.forget()
        self._labels.forget()
        self.state = self.state._replace(labels=self._labels.history)

    def review(
        self, plain: SortedWeights, shift: float, examples: int, now: int, fresh: Correction | None
    ) -> Refusal | Clearance:
        settings = self._settings
        learnt = self._recent.seen
        batches = self._recent.batches()
        featureless = batches and not any(len(batch.rows.features.keys) for batch in batches)
        if featureless or plain.is_blank:
            return NO_FEATURES if examples else _NOTHING_YET
        if refusal := self._spoilt_examples():
            return refusal
        batches = self._recent.batches()  # spoilt ones may just have been forgotten
        if not settings.enabled:
            self._shifted = ()
            found = SliceFindings({}, {}, {}, batches)
            return Clearance(plain, _corrections({}, found, fresh), TrafficProfile(), learnt)

        served = None if self._is_accepting else self._served_version
        predictor = Predictor(plain)
        found = watch_slices(predictor, served, batches, now, self._window)
        self._shifted = tuple(found.held)
        if found.held and settings.slices == "shut":
            return Refusal(Reason.LABEL_SHIFT, "the click rate of a slice has jumped")
        held = found.held if settings.slices == "hold" else {}
        if held:
            plain = plain._replace(bias=float(np.float32(plain.bias + found.shift)))
            plain = plain.with_corrections(*Correction.of(held))
            shift += found.shift
            predictor = Predictor(plain)

        is_new_model = self.state.new_at == self._served_number or examples < self._served_examples
        if served and is_new_model:
            served = served._replace(related=False)
        verdict = judge(settings, predictor, shift, served, found.others)
        if isinstance(verdict, Refusal):
            return verdict
        traffic = TrafficProfile(verdict.click_rate, found.past, found.jumps, held)
        return Clearance(plain, _corrections(held, found, fresh), traffic, learnt)

    def _spoilt_examples(self) -> Refusal | None:
        """Refuse a leak, or labels that cannot be trusted.

        A model fits such examples well, so no test of its predictions would show what is wrong.
        """
        if leaks := self._leaks.leaks():
            if leaks[0].sure:
                return Refusal(Reason.LEAK, "; ".join(leak.problem for leak in leaks if leak.sure))
            if self._settings.enabled:
                detail = f"more clicks must show whether the field {leaks[0].cause}"
                return Refusal(Reason.TOO_FEW_CLICKS, detail)
        if not self._settings.enabled:
            return None
        is_vouched = self._is_accepting or self._served_version is not None
        problem = self._labels.problem(self._evidence, is_vouched)
        if self.state.labels.spoilt and not problem:
            # The served version may have learnt bad labels, and good ones would look like a jump.
            self.state = self.state._replace(accepted_at=self._served_number)
            self._recent.forget()
        self.state = self.state._replace(labels=self._labels.history)
        if problem:
            wait = _NOT_OUTWEIGHED if self._labels.has_stopped else ""
            return Refusal(Reason(problem.reason), problem.detail + wait)
        return Refusal(Reason.TOO_FEW_CLICKS, self._labels.doubt) if self._labels.doubt else None

    @property
    def _is_accepting(self) -> bool:
        return self.state.accepted_at == self._served_number

    def now_serving(self, served: PublishedVersion, cleared: Clearance | None = None) -> None:
        spec = served.version.header.spec
        same_features = spec.hashes_as(self._spec)
        self._served_version = ServedVersion(
            predictor=Predictor(without_fresh_layer(served)),
            traffic=served.manifest.traffic,
            learnt=cleared.learnt if cleared else self._recent.seen,
            same_features=same_features,
            related=same_features,
        )
        self._served_number = served.manifest.version
        self._served_examples = served.manifest.examples
        self._served_hasher = None if same_features else Hasher(spec)
        if not same_features:
            self.forget()

    def renumber(self, version: int) -> None:
        if self.state.accepted_at == self._served_number:
            self.state = self.state._replace(accepted_at=version)
        if self.state.new_at == self._served_number:
            self.state = self.state._replace(new_at=version)
        self._served_number = version


def _corrections(
    held: dict[int, float], found: SliceFindings, fresh: Correction | None
) -> Correction:
    """Return the corrections that hold slices, beside what the fresh layer is allowed."""
    holding = Correction.of(held)
    return holding.beside(found.restrain(fresh)) if fresh else holding
