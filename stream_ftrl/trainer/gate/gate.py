"""Decides whether a version may be served, and which of its slices are held at their old rate.

The gate keeps the recent examples and the join's counts. It refuses a version whose examples are
spoilt by a leak or by late impressions, and else judges it against the version that is served.
"""

import logging
from functools import partial

import msgspec
import numpy as np

from stream_ftrl.batches import Blobs, Correction, Floats, LabelledRows
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.names import Names
from stream_ftrl.join.diagnosis import Lateness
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


class QualityGate(Gate):
    """The gate of `weights.gate`. `Gate` says what each public method does."""

    def __init__(
        self, settings: Settings, state: GateState, served: PublishedVersion | None
    ) -> None:
        self.state = state
        self._settings = settings.weights.gate
        self._window = settings.join.window
        self._spec = FeatureSpec.of(settings)
        self._names = Names(self._spec)
        self._recent = RecentExamples(self._settings.min_clicks)
        self._new_leak_watch = partial(LeakWatch, settings, self._names.field)
        self._leaks = self._new_leak_watch()
        self._lateness: Lateness | None = None
        """It begins at the first counts of a join."""
        self._shifted = tuple(served.manifest.traffic.held) if served else ()
        """The keys of the slices whose click rate has jumped."""
        self._served_version: ServedVersion | None = None
        self._served_number = 0
        self._served_examples = 0
        self._served_hasher: Hasher | None = None
        """Set while the served version has other features than ours."""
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
        shifted = self._shifted
        self._names.keep_only(shifted)
        self._names.learn_values(shifted, events, rows.features)

    def observe_join(self, stats: JoinStats) -> None:
        self._recent.add_clicks(stats.clicks_due, stats.clicks_covered)
        self._lateness = self._lateness or Lateness(stats)
        self._lateness.review(stats)

    def restart(self) -> None:
        self._leaks = self._new_leak_watch()
        self._lateness = None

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
        if not settings.enabled:
            self._shifted = ()
            found = SliceFindings({}, {}, {}, batches)
            return Clearance(plain, _corrections({}, found, fresh), TrafficProfile(), learnt)

        accepting = self.state.accepted_at == self._served_number
        served = None if accepting else self._served_version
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
        coverage = self._recent.coverage()
        verdict = judge(settings, predictor, shift, served, found.others, coverage, accepting)
        if isinstance(verdict, Refusal):
            return verdict
        traffic = msgspec.structs.replace(verdict, past=found.past, jumps=found.jumps, held=held)
        return Clearance(plain, _corrections(held, found, fresh), traffic, learnt)

    def _spoilt_examples(self) -> Refusal | None:
        """Refuse a leak, or labels that late impressions have biased.

        A model fits such examples well, so no test of its predictions would show what is wrong.
        """
        if leaks := self._leaks.leaks():
            if leaks[0].sure:
                return Refusal(Reason.LEAK, "; ".join(leak.problem for leak in leaks if leak.sure))
            if self._settings.enabled:
                detail = f"more clicks must show whether the field {leaks[0].cause}"
                return Refusal(Reason.TOO_FEW_CLICKS, detail)
        problem = self._lateness and self._lateness.problem
        if self._settings.enabled and problem:
            return Refusal(Reason.LATE_IMPRESSIONS, problem)
        return None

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
