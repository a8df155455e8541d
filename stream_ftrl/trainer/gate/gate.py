"""Decides whether a version may be served.

A learner fits whatever it is fed, so the gate asks about the labels before it judges a version:

1. Is there *evidence* of a broken pipeline, such as lost clicks or a leak? Then nothing is
   published while that lasts.
2. Are the labels merely *surprising*? Then a version is delayed, or a slice held, for `max_hold`.
3. Would the ad server be better off with the version that it has?

All three look at one window of examples, whose newest part is in every checkpoint.
"""

from collections.abc import Callable

import numpy as np
from msgspec import structs

from stream_ftrl.batches import Blobs, Correction, Floats, Hashes, LabelledRows, Span, State
from stream_ftrl.config.base import format_duration
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import FeatureSpec, absence_key
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.names import Names
from stream_ftrl.join.audit import Evidence
from stream_ftrl.join.label_watch import LabelWatch
from stream_ftrl.join.watermarks import NEVER
from stream_ftrl.metrics.outcomes import JoinStats, LabelHistory, Problem
from stream_ftrl.metrics.recent import RecentExamples, Sample
from stream_ftrl.metrics.values import ALL
from stream_ftrl.serving.history import PublishedHistory
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.snapshots.weights.file import Version
from stream_ftrl.snapshots.weights.log import PublishedVersion, TrafficProfile
from stream_ftrl.trainer.gate.holds import HoldClock, jumps_of
from stream_ftrl.trainer.gate.jumps import Change
from stream_ftrl.trainer.gate.labels import Column
from stream_ftrl.trainer.gate.review import Review, ServedVersion
from stream_ftrl.trainer.gating import NO_FEATURES, Clearance, Gate, GateState, Reason, Refusal
from stream_ftrl.trainer.leaks import LeakWatch
from stream_ftrl.trainer.publisher import without_fresh_layer

_NOTHING_YET = Refusal(Reason.TOO_FEW_CLICKS, "nothing has been learnt yet")
_NOT_OUTWEIGHED = (
    ". Until the model has learnt as many good labels, it is not to be served. Roll back and skip "
    "the bad ones, or accept it with `snapshots accept`"
)


class QualityGate(Gate):
    """The gate of `weights.gate`. `Gate` says what each public method does."""

    def __init__(
        self, settings: Settings, state: GateState, served: PublishedVersion | None
    ) -> None:
        self.state = state
        self._all_settings = settings
        self._settings = settings.weights.gate
        self._spec = FeatureSpec.of(settings)
        self._names = Names(self._spec)
        self._shifted: tuple[int, ...] = ()
        """The keys of the slices whose click rate has jumped."""
        self._fallen: set[int] = set()
        """Those that have jumped down, with ALL if the whole traffic has."""
        self._served: ServedVersion | None = None
        self._traffic = TrafficProfile()
        self._served_number = 0
        self._served_examples = 0
        self._with_other_features: tuple[Hasher, Predictor] | None = None
        """The served version, while it has other features than ours."""
        self.restart({})
        if served:
            self.now_serving(served)
            clock = HoldClock.of(settings, served.manifest.clock or 0)
            self._shifted = clock.running(served.manifest.traffic.jumps)

    # What it is shown

    def observe(self, events: Blobs, rows: LabelledRows, predictions: Floats) -> None:
        as_served = np.full(rows.size, np.nan, np.float32)
        if self._served and self._with_other_features:
            hasher, predictor = self._with_other_features
            valid, parse_errors = hasher.hash(events)
            as_served[parse_errors == 0] = predictor.predict(self._served.history.added_to(valid))
        self._recent.add(rows, np.column_stack([predictions, as_served]))
        self._clicks += int(np.count_nonzero(rows.labels))
        self._labels.keep(events)
        self._names.learn_fields(events, rows.features)
        shifted = self._shifted
        self._names.keep_only(shifted)
        self._names.learn_values(shifted, events, rows.features)

    def observe_join(self, evidence: Evidence) -> None:
        # A join knows only the unmatched clicks since its own start.
        earlier = self._earlier_unmatched
        is_later = evidence.unmatched[:, 0] > earlier[:, 1].max(initial=NEVER)
        unmatched = np.vstack([earlier, evidence.unmatched[is_later]])
        self._evidence = evidence._replace(unmatched=unmatched)

    def memory(self) -> State:
        memory = self._recent.state()
        if not memory:
            return {}
        unmatched = self._evidence.unmatched
        is_recent = unmatched[:, 1] >= memory["watermarks"][0]
        return memory | {"unmatched": unmatched[is_recent], "clicks": np.array([self._clicks])}

    def restart(self, memory: State) -> None:
        self._recent = RecentExamples.restore(memory)
        self._leaks = LeakWatch(self._all_settings, self._names.field, self._recent)
        self._labels = LabelWatch(self._all_settings, self._recent, self.state.labels)
        self._evidence = Evidence(JoinStats())
        self._clicks = 0
        """How many it has been shown. Where they are rare, the window holds too few."""
        if memory:
            self._evidence = Evidence(JoinStats(), memory["unmatched"].copy())
            self._clicks = int(memory["clicks"][0])
        self._earlier_unmatched: Column = self._evidence.unmatched

    def now_serving(self, served: PublishedVersion) -> None:
        manifest = served.manifest
        spec = served.version.header.spec
        same_features = spec.hashes_as(self._spec)
        weights = without_fresh_layer(served)
        self._served = ServedVersion(
            weights=weights,
            history=PublishedHistory(served.version),
            watermark=manifest.clock or 0,
            same_features=same_features,
            is_related=same_features,
        )
        self._traffic = manifest.traffic
        self._served_number = manifest.version
        self._served_examples = manifest.examples
        self._with_other_features = None
        if not same_features:
            absences = {name: absence_key(name) for name in served.version.header.first_places}
            self._with_other_features = Hasher(spec, absences), Predictor(weights)

    def renumber(self, version: int) -> None:
        if self.state.accepted_at == self._served_number:
            self.state = self.state._replace(accepted_at=version)
        if self.state.new_at == self._served_number:
            self.state = self.state._replace(new_at=version)
        self._served_number = version

    # What it is told

    def accept(self, watermark: int | None) -> None:
        since = None if watermark is None else watermark + 1
        self._labels.history = LabelHistory(since=since)
        self._clicks = 0
        self.state = self.state._replace(
            accepted_at=self._served_number,
            labels=self._labels.history,
            refusal=None,
            held_since=None,
            changed_at=since,
        )

    def expect_new_model(self) -> None:
        self.state = self.state._replace(new_at=self._served_number)

    def forget(self, traces: Callable[[Hashes], Hashes]) -> None:
        self._recent.forget(traces)

    @property
    def _is_accepting(self) -> bool:
        return self.state.accepted_at == self._served_number

    # What it decides

    @property
    def shifted(self) -> dict[int, tuple[str, str]]:
        return {key: self._names.label(key) for key in self._shifted}

    @property
    def suspicion(self) -> Problem | None:
        return self._labels.suspicion if self._fallen else None

    def review(self, version: Version, fresh: Correction | None) -> Refusal | Clearance:
        settings = self._settings
        plain = version.weights
        examples = version.header.examples
        watermark = version.header.clock or 0
        sample = self._recent.sample()
        has_features = any(len(rows.features.keys) for rows in sample.batches)
        if plain.is_blank or (sample.batches and not has_features):
            return NO_FEATURES if examples else _NOTHING_YET
        if refusal := self._leak():
            return refusal
        if not settings.enabled:
            self._shifted = ()
            return Clearance(plain, fresh or Correction.of({}), TrafficProfile())
        if refusal := self._untrusted_labels(watermark):
            return refusal
        if self._clicks < settings.min_clicks or not sample.batches:
            detail = f"it has seen {self._clicks} clicks, and {settings.min_clicks} are needed"
            return Refusal(Reason.TOO_FEW_CLICKS, detail)

        return self._judge(sample, self._rival(examples), version, fresh, watermark)

    def _judge(
        self,
        sample: Sample,
        served: ServedVersion | None,
        version: Version,
        fresh: Correction | None,
        watermark: int,
    ) -> Refusal | Clearance:
        """Delay a version or hold its slices if the labels are surprising, and else compare it."""
        clock = HoldClock.of(self._all_settings, watermark)
        review = self._new_review(sample, served, watermark)
        changes = review.changes() if served else {}
        new = jumps_of(changes, watermark)
        self._shifted = clock.running(self._known_traffic().jumps | new)
        fallen = {key for key, change in changes.items() if change.after < change.before}
        self._fallen = fallen | self._fallen.intersection(self._shifted)
        shuts_for_slices = self._settings.slices == "shut"
        shutting = {key: each for key, each in changes.items() if key == ALL or shuts_for_slices}
        if shutting:
            held_since = self.state.held_since or watermark
            delayed = jumps_of(shutting, held_since)
            if delayed and clock.is_running(held_since):
                self.state = self.state._replace(held_since=held_since)
                return Refusal(Reason.LABEL_SHIFT, self._explain(changes.get(ALL)))
            # The traffic wins. A slice that has jumped meanwhile gets a hold of its own.
            self.state = self.state._replace(changed_at=held_since)
            review = self._new_review(sample, served, watermark)
            later = {} if shuts_for_slices else jumps_of(review.changes(), watermark)
            new = new | later | delayed

        verdict = review.verdict(version, fresh, new)
        if isinstance(verdict, Clearance):
            self._shifted = clock.running(verdict.traffic.jumps)
        return verdict

    def _new_review(self, sample: Sample, served: ServedVersion | None, watermark: int) -> Review:
        span = Span(self.state.changed_at or NEVER, watermark + 1)
        return Review(self._all_settings, sample, served, self._known_traffic(), span)

    def _known_traffic(self) -> TrafficProfile:
        """Return the served version's profile, less what has changed or been accepted since."""
        if not self._served or (self._is_accepting and self.state.labels.since):
            return TrafficProfile()
        if self._is_accepting or self._served.watermark < (self.state.changed_at or NEVER):
            return structs.replace(self._traffic, past={})
        return self._traffic

    def _rival(self, examples: int) -> ServedVersion | None:
        if not self._served or self._is_accepting:
            return None
        is_new_model = self.state.new_at == self._served_number or examples < self._served_examples
        return self._served._replace(is_related=False) if is_new_model else self._served

    def _leak(self) -> Refusal | None:
        leaks = self._leaks.leaks(known=self.state.leaks)
        sure = [leak for leak in leaks if leak.sure]
        self.state = self.state._replace(leaks=tuple(leak.field for leak in sure))
        if sure:
            return Refusal(Reason.LEAK, "; ".join(leak.problem for leak in sure))
        if leaks and self._settings.enabled:
            detail = f"more clicks must show whether the field {leaks[0].cause}"
            return Refusal(Reason.TOO_FEW_CLICKS, detail)
        return None

    def _untrusted_labels(self, watermark: int) -> Refusal | None:
        is_vouched = self._is_accepting or self._served is not None
        problem = self._labels.problem(self._evidence, is_vouched)
        self.state = self.state._replace(labels=self._labels.history)
        if not problem:
            doubt = self._labels.doubt
            return Refusal(Reason.TOO_FEW_CLICKS, doubt) if doubt else None
        is_of_impressions = problem.reason == Reason.LATE_IMPRESSIONS
        reason = Reason.LATE_IMPRESSIONS if is_of_impressions else Reason.CLICK_COVERAGE
        if self._labels.has_stopped:
            return Refusal(reason, problem.detail + _NOT_OUTWEIGHED)
        # After bad labels, good ones would look like a jump.
        self.state = self.state._replace(changed_at=watermark)
        return Refusal(reason, problem.detail)

    def _explain(self, change: Change | None) -> str:
        what = "the click rate of a slice has jumped"
        if change:
            what = f"the click rate has gone from {change.before:.2%} to {change.after:.2%}"
        limit = self._settings.max_hold
        wait = "while that lasts" if limit is None else f"for at most {format_duration(limit)}"
        return (
            f"{what}. Labels cannot tell a real change from bots or a broken tracker, so versions "
            f"wait {wait}. If it is real, `snapshots accept` ends the wait. If not, freeze, stop "
            "the cause and roll back"
        )
