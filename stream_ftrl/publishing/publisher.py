"""Takes the learner's weights through the gate to the weights log, and obeys the operator.

`observe`, `observe_clicks` and `stats` are quick and may run on the learning thread while one other
thread calls the rest, which block.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import msgspec
import numpy as np

from stream_ftrl.batches import Blobs, Bools, Features, Floats, Weights
from stream_ftrl.config.base import MINUTE
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.features import FeatureSpec, field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.fresh.corrections import Correction
from stream_ftrl.monitoring.status import PublishStats
from stream_ftrl.publishing.evidence import Evidence
from stream_ftrl.publishing.gate import Incumbent, Reason, Refusal, judge
from stream_ftrl.publishing.slice_watch import SliceFindings, watch_slices
from stream_ftrl.scoring.predictor import Predictor
from stream_ftrl.store.log import WritableLog
from stream_ftrl.store.owner import foreign_topic
from stream_ftrl.weights.file import Header, Version
from stream_ftrl.weights.log import (
    PublishedVersion,
    TrafficProfile,
    WeightsReader,
    list_versions,
    weights_owner,
)
from stream_ftrl.weights.rows import SortedWeights, is_finite, rounded
from stream_ftrl.weights.writer import WeightsWriter

logger = logging.getLogger(__name__)

_REMINDER = MINUTE  # between log lines about one reason
_NO_FEATURES = Refusal(
    Reason.NO_FEATURES, "it would predict a constant. Check `features` with `stream-ftrl check`"
)
_NOTHING_YET = Refusal(Reason.TOO_FEW_CLICKS, "nothing has been learnt yet")
_NOT_FINITE = Refusal(Reason.NOT_FINITE, "some weights are not finite")


class Publisher:
    def __init__(self, log: WritableLog, settings: Settings, timer: Callable[[], float]) -> None:
        self._log, self._settings, self._timer = log, settings, timer
        self._spec = FeatureSpec.of(settings)
        self._writer = WeightsWriter(log, settings.weights.keep, settings.name)
        self._evidence = Evidence(settings.weights.gate.min_clicks)
        self._slices = list(map(field_id, settings.metrics.slices))
        self._served_hasher: Hasher | None = None
        """Set while the served version has other features than ours."""
        self.accepted_at: int | None = None
        self.new_at: int | None = None
        """These two are as in a checkpoint's info."""
        self._stats = PublishStats(refusals={reason.value: 0 for reason in Reason})
        self._logged_at: dict[Reason, int] = {}
        self._incumbent: Incumbent | None = None
        self._undo: SortedWeights | None = None
        """The delta that takes the fresh layer out of the served version."""
        self._adopt_served(learnt=0)

    def observe(
        self, events: Blobs, features: Features, labels: Bools, weights: Floats, predictions: Floats
    ) -> None:
        """Take a batch that was learnt. The arrays are kept, so they must not be reused."""
        as_served = features
        if hasher := self._served_hasher:
            sound, faults = hasher.hash(events)
            as_served = sound.with_blanks(faults)
        self._evidence.add(features, as_served, labels, weights, predictions)

    def observe_clicks(self, due: int, covered: int) -> None:
        self._evidence.add_clicks(due, covered)

    def stats(self) -> PublishStats:
        return self._stats

    @property
    def version(self) -> int:
        """The served one, or 0."""
        return self._stats.version or 0

    @property
    def frozen(self) -> bool:
        return self._stats.frozen

    def offer(
        self,
        weights: Weights,
        clock: int | None,
        examples: int,
        now: int,
        correction: Correction | None = None,
    ) -> None:
        """Publish the weights if they have changed, and pass the gate without the `correction`."""
        if self.frozen:
            return
        started, learnt = self._timer(), self._evidence.seen
        if not is_finite(weights):
            self._refuse(_NOT_FINITE, now)
            return
        version, clipped = self._version(weights, clock, examples, now)
        if self._has_no_features(version):
            self._refuse(_NO_FEATURES if examples else _NOTHING_YET, now)
            return
        # A predictor takes long to build, so that waits until one is needed.
        predictor = Predictor(version.weights) if self._watches_slices() else None
        found = self._watch_slices(predictor)
        held = found.shifted if self._settings.weights.gate.slices == "hold" else {}
        judged = version.weights
        if held:
            judged, predictor = judged.with_corrections(*found.holding()), None
            version = version._replace(weights=judged)
        delta = undo = None
        if correction and len(correction.keys):
            fresh = judged.with_corrections(*found.restrain(correction)).corrections
            keys = np.union1d(fresh.keys, judged.corrections.keys)
            both = fresh.look_up(keys) + judged.corrections.look_up(keys)
            corrected = judged.with_corrections(keys, both[:, 0])
            undo = judged.changes_since(corrected)
            version = version._replace(weights=corrected)
        if (served := self._writer.served) and _same_kind(served.version, version):
            delta = version.weights.changes_since(served.version.weights)
            if not delta.size and delta.bias == served.version.weights.bias:
                return
        predictor = predictor or Predictor(judged)
        verdict = self._judge(predictor, examples, found)
        if isinstance(verdict, Refusal):
            self._refuse(verdict, now)
            return
        traffic = msgspec.structs.replace(verdict, steady=found.steady, held=held)
        self._write(version, traffic, delta, fresh=undo is not None)
        self._undo = undo
        self._published(started, learnt, clipped, predictor)

    def force(
        self, weights: Weights, clock: int | None, examples: int, now: int, saved: Settings
    ) -> None:
        """Publish a model that was rolled back: past the gate and past a freeze.

        It goes out with the features that it was `saved` with, since today's may be the slip.
        """
        started = self._timer()
        self._evidence.forget()
        if not is_finite(weights):
            self._refuse(_NOT_FINITE, now)
            return
        learnt = self._evidence.seen
        version, clipped = self._version(weights, clock, examples, now)
        spec = FeatureSpec.of(saved)
        version = version._replace(header=msgspec.structs.replace(version.header, spec=spec))
        if not version.weights.size:
            self._refuse(_NO_FEATURES, now)
            return
        self._write(version, TrafficProfile())
        self._published(started, learnt, clipped)

    def reopen(self, log: WritableLog) -> None:
        """Go on in a new, empty log, and first put back what was being served."""
        served, last, settings = self._writer.served, self._writer.next_version - 1, self._settings
        self._log, self._writer = (
            log,
            WeightsWriter(log, settings.weights.keep, settings.name, last),
        )
        if served:
            self._republish(served, served.version.header.published_at)
            self._adopt_served(self._evidence.seen)

    def freeze(self) -> None:
        self._stats = replace(self._stats, frozen=True, refusal=None)

    def resume(self) -> None:
        """Lift a freeze. If there is none, accept the traffic as it now is.

        These are two steps so that ending a freeze cannot by accident wave bad labels through.
        """
        if self.frozen:
            self._stats = replace(self._stats, frozen=False)
        else:
            logger.info("the next version is judged as a first one, on traffic from now on")
            self.accepted_at = self.version
            self._evidence.forget()

    def pin(self, version: int, now: int) -> None:
        """Serve an earlier version again, under a new number, and freeze."""
        served = self._writer.served
        if not served or version not in (served.manifest.version, served.manifest.pinned):
            started = self._timer()
            manifests = {manifest.version: manifest for manifest in list_versions(self._log)}
            old = version in manifests and WeightsReader(self._log).load(manifests[version])
            if not old:
                raise StreamFtrlError(f"Cannot pin version {version}: the weights topic lacks it.")
            self._republish(old, now, pinned=version)
            self._published(started, self._evidence.seen, clipped=0)
        self.freeze()

    def _version(
        self, weights: Weights, clock: int | None, examples: int, now: int
    ) -> tuple[Version, int]:
        rows, clipped = SortedWeights.of(weights), 0
        if self._settings.weights.encoding == "q2.13":
            rows, clipped = rounded(rows)
        header = Header.of(self._settings, self._writer.next_version, clock, examples, now)
        return Version(header, rows), clipped

    def _write(
        self,
        version: Version,
        traffic: TrafficProfile,
        delta: SortedWeights | None = None,
        pinned: int | None = None,
        fresh: bool = False,
    ) -> None:
        name = self._settings.name
        if (owner := weights_owner(self._log)) not in (None, "", name):
            raise foreign_topic(self._settings.topic("weights"), owner or "", name)
        self._writer.write(version, traffic, delta, pinned, fresh)
        self._undo = None

    def _republish(
        self,
        old: PublishedVersion,
        published_at: int,
        undo: SortedWeights | None = None,
        pinned: int | None = None,
    ) -> None:
        """Write a version again under a new number. `undo` takes its fresh layer out."""
        (manifest, (header, weights)), number = old, self._writer.next_version
        header = msgspec.structs.replace(
            header, version=number, parent=None, published_at=published_at
        )
        version = Version(header, weights.updated([undo]) if undo else weights)
        self._write(version, manifest.traffic, undo, pinned, fresh=manifest.fresh and not undo)
        if pinned is None:  # the same model is served, so what held for its number still holds
            self.accepted_at = number if self.accepted_at == manifest.version else self.accepted_at
            self.new_at = number if self.new_at == manifest.version else self.new_at

    def _has_no_features(self, version: Version) -> bool:
        recent = self._evidence.batches()
        return not version.weights.size or (
            bool(recent) and not any(len(batch.features.keys) for batch in recent)
        )

    def _watches_slices(self) -> bool:
        wanted = self._slices and self._settings.weights.gate.enabled
        return bool(wanted and self._incumbent and self.accepted_at != self.version)

    def _watch_slices(self, candidate: Predictor | None) -> SliceFindings:
        found, incumbent = SliceFindings((), {}, self._evidence.batches()), self._incumbent
        if candidate and incumbent:
            found = watch_slices(self._slices, candidate, incumbent, found.others)
        self._stats = replace(self._stats, shifted=tuple(found.shifted))
        return found

    def _judge(
        self, candidate: Predictor, examples: int, found: SliceFindings
    ) -> Refusal | TrafficProfile:
        gate, evidence = self._settings.weights.gate, self._evidence
        if not gate.enabled:
            return TrafficProfile()
        accepting, is_new = self.accepted_at == self.version, self.new_at == self.version
        incumbent, served = None if accepting else self._incumbent, self._writer.served
        if incumbent and served and (is_new or examples < served.manifest.examples):
            incumbent = incumbent._replace(related=False)
        if found.shifted and gate.slices == "shut":
            return Refusal(Reason.LABEL_SHIFT, "the click rate of a slice has jumped")
        return judge(gate, candidate, incumbent, found.others, evidence.coverage(), accepting)

    def _refuse(self, refusal: Refusal, now: int) -> None:
        reason, counts = refusal.reason, self._stats.refusals
        if now - self._logged_at.get(reason, now - _REMINDER) >= _REMINDER:
            self._logged_at[reason] = now
            level = logging.INFO if reason is Reason.TOO_FEW_CLICKS else logging.WARNING
            logger.log(level, "the gate held the weights back (%s): %s", reason, refusal.detail)
        counts = counts | {reason.value: counts[reason] + 1}
        self._stats = replace(self._stats, refusals=counts, refusal=reason.value)
        self._withdraw_fresh_layer(now)

    def _withdraw_fresh_layer(self, now: int) -> None:
        """It has learnt the labels that the gate doubts, and behind a shut gate it cannot fade."""
        if self._undo and (served := self._writer.served) and self._incumbent:
            self._republish(served, now, self._undo)
            self._adopt_served(self._incumbent.learnt, self._incumbent.predictor)

    def _published(
        self, started: float, learnt: int, clipped: int, predictor: Predictor | None = None
    ) -> None:
        self._adopt_served(learnt, predictor)
        assert self._writer.served
        manifest, totals = self._writer.served.manifest, self._stats.bytes_by_kind
        kind = "full" if manifest.parent is None else "delta"
        level = logging.INFO if self._stats.refusal or not totals["full"] else logging.DEBUG
        logger.log(level, "published version %d of the weights", manifest.version)
        self._stats = replace(
            self._stats,
            bytes_by_kind=totals | {kind: totals[kind] + manifest.size},
            last_seconds=self._timer() - started,
            clipped=clipped,
            refusal=None,
        )

    def _adopt_served(self, learnt: int, predictor: Predictor | None = None) -> None:
        if self._writer.served:
            manifest, (header, weights) = self._writer.served
            same, fresh = header.spec == self._spec, manifest.fresh and not predictor
            predictor = predictor or Predictor(weights)
            self._incumbent = Incumbent(predictor, manifest.traffic, learnt, same, same, fresh)
            self._served_hasher = None if same else Hasher(header.spec)
            if not same:
                self._evidence.forget()
            self._stats = replace(
                self._stats,
                version=manifest.version,
                published_at=manifest.published_at,
                last_bytes=manifest.size,
                nonzero=weights.nonzero(),
            )


def _same_kind(old: Version, new: Version) -> bool:
    """Whether a delta can lead from one to the other."""
    return (
        old.header.encoding == new.header.encoding
        and old.header.spec == new.header.spec
        and old.weights.factor_count == new.weights.factor_count
    )
