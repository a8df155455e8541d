"""Takes the learner's weights through the gate to the weights log, and obeys the operator.

`observe`, `observe_clicks` and `stats` are quick and may run on the learning thread while one other
thread calls the rest, which block.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import msgspec

from stream_ftrl.batches import Bools, Features, Floats
from stream_ftrl.config.base import MINUTE
from stream_ftrl.config.weights import WeightsSettings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.model.weights import Weights
from stream_ftrl.monitoring.status import PublishStats
from stream_ftrl.serving.evidence import Evidence
from stream_ftrl.serving.gate import Incumbent, Reason, Refusal, judge
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.serving.weights_file import Header, Version
from stream_ftrl.serving.weights_log import TrafficProfile, WeightsReader, list_versions
from stream_ftrl.serving.weights_rows import SortedWeights, is_finite, rounded
from stream_ftrl.serving.weights_writer import WeightsWriter
from stream_ftrl.store.log import WritableLog

logger = logging.getLogger(__name__)

_REMINDER = MINUTE  # between log lines about one reason
_NOT_FINITE = Refusal(Reason.NOT_FINITE, "some weights are not finite")


class Publisher:
    def __init__(
        self,
        log: WritableLog,
        settings: WeightsSettings,
        spec: FeatureSpec,
        timer: Callable[[], float],
    ) -> None:
        self._log, self._settings, self._timer = log, settings, timer
        self._spec = spec.model_dump(mode="json")
        self._writer = WeightsWriter(log, settings.keep)
        self._evidence = Evidence(settings.gate.min_clicks)
        self._stats = PublishStats(refusals={reason.value: 0 for reason in Reason})
        self._logged_at: dict[Reason, int] = {}
        self._incumbent: Incumbent | None = None
        self._adopt_served(learnt=0)

    def observe(
        self, features: Features, labels: Bools, weights: Floats, predictions: Floats
    ) -> None:
        """Take a batch that was learnt. The arrays are kept, so they must not be reused."""
        self._evidence.add(features, labels, weights, predictions)

    def observe_clicks(self, due: int, covered: int) -> None:
        self._evidence.add_clicks(due, covered)

    def stats(self) -> PublishStats:
        return self._stats

    @property
    def frozen(self) -> bool:
        return self._stats.frozen

    def offer(self, weights: Weights, clock: int | None, examples: int, now: int) -> None:
        """Publish the weights if they have changed and the gate lets them through."""
        if self.frozen:
            return
        started, learnt = self._timer(), self._evidence.seen
        if not is_finite(weights):
            self._refuse(_NOT_FINITE, now)
            return
        version, clipped = self._version(weights, clock, examples, now)
        delta = None
        if (served := self._writer.served) and _same_kind(served.version, version):
            delta = version.weights.changes_since(served.version.weights)
            if not delta.size and delta.bias == served.version.weights.bias:
                return
        predictor = Predictor(version.weights)
        verdict = self._judge(predictor)
        if isinstance(verdict, Refusal):
            self._refuse(verdict, now)
            return
        self._writer.write(version, verdict, delta)
        self._published(started, learnt, clipped, predictor)

    def force(self, weights: Weights, clock: int | None, examples: int, now: int) -> None:
        """Publish a model that was rolled back: past the gate and past a freeze."""
        started = self._timer()
        self._evidence.forget()
        if not is_finite(weights):
            self._refuse(_NOT_FINITE, now)
            return
        learnt = self._evidence.seen
        version, clipped = self._version(weights, clock, examples, now)
        self._writer.write(version, TrafficProfile())
        self._published(started, learnt, clipped)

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
            self._incumbent = None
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
            header = msgspec.structs.replace(
                old.version.header, version=self._writer.next_version, parent=None, published_at=now
            )
            copy = Version(header, old.version.weights)
            self._writer.write(copy, old.manifest.traffic, pinned=version)
            self._published(started, self._evidence.seen, clipped=0)
        self.freeze()

    def _version(
        self, weights: Weights, clock: int | None, examples: int, now: int
    ) -> tuple[Version, int]:
        rows, clipped = SortedWeights.of(weights), 0
        if self._settings.encoding == "q2.13":
            rows, clipped = rounded(rows)
        header = Header(
            version=self._writer.next_version,
            published_at=now,
            clock=clock,
            examples=examples,
            encoding=self._settings.encoding,
            spec=self._spec,
        )
        return Version(header, rows), clipped

    def _judge(self, candidate: Predictor) -> Refusal | TrafficProfile:
        gate, evidence = self._settings.gate, self._evidence
        if not gate.enabled:
            return TrafficProfile()
        return judge(gate, candidate, self._incumbent, evidence.batches(), evidence.coverage())

    def _refuse(self, refusal: Refusal, now: int) -> None:
        reason, counts = refusal.reason, self._stats.refusals
        if now - self._logged_at.get(reason, now - _REMINDER) >= _REMINDER:
            self._logged_at[reason] = now
            level = logging.INFO if reason is Reason.TOO_FEW_CLICKS else logging.WARNING
            logger.log(level, "the gate held the weights back (%s): %s", reason, refusal.detail)
        counts = counts | {reason.value: counts[reason] + 1}
        self._stats = replace(self._stats, refusals=counts, refusal=reason.value)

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
            manifest, (_, weights) = self._writer.served
            self._incumbent = Incumbent(predictor or Predictor(weights), manifest.traffic, learnt)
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
