"""Takes the learner's weights through the gate to the weights log.

A version is the plain weights and, apart from them, its corrections. So the log alone says what the
model is, and what has been added to it. One thread calls all of this but `stats`.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np
from msgspec import structs

from stream_ftrl.batches import Hashes, Weights
from stream_ftrl.config.base import MINUTE
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.metrics.status import PublishStats
from stream_ftrl.snapshots.log import WritableLog, foreign_topic
from stream_ftrl.snapshots.weights.file import Header, Version
from stream_ftrl.snapshots.weights.log import (
    PublishedVersion,
    TrafficProfile,
    WeightsReader,
    list_versions,
    weights_owner,
)
from stream_ftrl.snapshots.weights.rows import Layers, Rows
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights, is_finite, rounded
from stream_ftrl.snapshots.weights.writer import WeightsWriter
from stream_ftrl.trainer.forgetting import among
from stream_ftrl.trainer.fresh.corrections import Correction
from stream_ftrl.trainer.gate.checks import Reason, Refusal
from stream_ftrl.trainer.gate.gate import (
    NO_FEATURES,
    Clearance,
    Gate,
    GateState,
    without_fresh_layer,
)

# MERGED: Takes forgotten keys out of what is published.

Value = TypeVar("Value")


def keys_of(version: Version) -> Hashes:
    return np.concatenate([rows.keys for rows in version.weights.tables])


def erased(
    version: Version, traffic: TrafficProfile, keys: Hashes
) -> tuple[Version, TrafficProfile]:
    """The keys must ascend."""

    def of_rows(rows: Rows) -> Rows:
        places = rows.keys.searchsorted(keys[among(keys, rows.keys)])
        if not len(places):
            return rows
        return Rows(np.delete(rows.keys, places), np.delete(rows.values, places, 0))

    def of_slices(by_key: dict[int, Value]) -> dict[int, Value]:
        to_delete = among(np.array(list(by_key), np.uint64), keys)
        return dict(item for item, gone in zip(by_key.items(), to_delete, strict=True) if not gone)

    weights = version.weights
    if any(table.look_up(keys).any() for table in weights[1:]):
        linear, factors, corrections, evidence = map(of_rows, weights.tables)
        weights = SortedWeights(weights.bias, linear, factors, corrections, evidence)
    slices = {name: of_slices(getattr(traffic, name)) for name in ("past", "jumps", "held")}
    return Version(version.header, weights), structs.replace(traffic, **slices)


logger = logging.getLogger(__name__)

_REMINDER = MINUTE  # between log lines about one reason
_NOT_FINITE = Refusal(Reason.NOT_FINITE, "some weights are not finite")


class Publisher:
    def __init__(
        self, log: WritableLog, settings: Settings, timer: Callable[[], float], gate: GateState
    ) -> None:
        self._log, self._settings, self._timer = log, settings, timer
        self._writer = WeightsWriter(log, settings.weights.keep, settings.name)
        self._stats = PublishStats(refusals={reason.value: 0 for reason in Reason})
        self._logged_at: dict[Reason, int] = {}
        self._forgotten: Hashes = np.empty(0, np.uint64)
        self._learnt: SortedWeights | None = None
        """The model as it was last offered, which the gate may have held back."""
        self.gate = Gate(settings, gate, self._writer.served)
        if gate.frozen:
            logger.warning("publishing is frozen until `snapshots resume`")
        if self._writer.served:
            self._count_served(self._writer.served)

    def stats(self) -> PublishStats:
        return replace(self._stats, frozen=self.gate.state.frozen, shifted=self.gate.shifted)

    @property
    def takes_changes(self) -> bool:
        """Whether the next offer may have only the rows that have changed since the last."""
        return self._learnt is not None

    def freeze(self) -> None:
        self.gate.freeze()
        self._stats = replace(self._stats, refusal=None)

    def offer(
        self,
        weights: Weights,
        watermark: int | None,
        examples: int,
        now: int,
        fresh: Correction | None = None,
    ) -> None:
        """Publish the weights if they have changed, and pass the gate without the `fresh` layer.

        Their arrays are sorted in place, and kept.
        """
        started, served = self._timer(), self._writer.served
        self._learnt = self._taken_in(weights) if is_finite(weights) else None
        if self.gate.state.frozen:
            return
        if self._learnt is None:
            self._refuse(_NOT_FINITE, now)
            return
        header = Header.of(self._settings, self._writer.next_version, watermark, examples, now)
        plain = Version(header.describing(weights), self._learnt)
        if served and not fresh and _is_served(served, plain):
            return
        verdict = self.gate.review(plain.weights, weights.shift, examples, now)
        if isinstance(verdict, Refusal):
            self._refuse(verdict, now)
            return
        corrections = verdict.corrections(fresh)
        version = Version(plain.header, verdict.weights.with_corrections(*corrections))
        if served and _is_served(served, version):
            return
        is_fresh = len(corrections.keys) > len(verdict.traffic.held)
        written = self._write(version, verdict.traffic, fresh=is_fresh)
        self._learnt = written.version.weights  # it may have a new base
        self._published(written, started, verdict)

    def force(
        self, weights: Weights, watermark: int | None, examples: int, now: int, saved: Settings
    ) -> None:
        """Publish a model that was rolled back: past the gate and past a freeze.

        It goes out with the features that it was `saved` with, since today's may be the slip.
        """
        started, self._learnt = self._timer(), None
        self.gate.forget()
        if not is_finite(weights):
            self._refuse(_NOT_FINITE, now)
            return
        settings = saved.model_copy(update={"weights": self._settings.weights})
        header = Header.of(settings, self._writer.next_version, watermark, examples, now)
        version = Version(header.describing(weights), self._sorted(weights))
        if version.weights.is_blank:
            self._refuse(NO_FEATURES, now)
            return
        self._published(self._write(version, TrafficProfile(), whole=True), started)

    def forget(self, traces: Callable[[Hashes], Hashes], now: int) -> None:
        """Serve the same version without some keys, past the gate and past a freeze.

        `traces` picks them from a version's keys. No later version has them either.
        """
        served = self._writer.served
        held = keys_of(served.version) if served else self._forgotten
        self._forgotten = np.union1d(self._forgotten, traces(held))
        if served:
            version, traffic = erased(served.version, served.manifest.traffic, self._forgotten)
            if version.weights.size < len(held) or traffic != served.manifest.traffic:
                copy = self._copy(served, now, served.manifest.pinned, whole=True)
                self.gate.renumber(copy.manifest.version)

    def pin(self, version: int, now: int, traces: Callable[[Hashes], Hashes] | None = None) -> None:
        """Serve an earlier version again, under a new number and without `traces`, and freeze."""
        served, started = self._writer.served, self._timer()
        if not served or version not in (served.manifest.version, served.manifest.pinned):
            manifests = {manifest.version: manifest for manifest in list_versions(self._log)}
            old = version in manifests and WeightsReader(self._log).load(manifests[version])
            if not old:
                raise StreamFtrlError(f"Cannot pin version {version}: the weights topic lacks it.")
            if traces:
                self._forgotten = np.union1d(self._forgotten, traces(keys_of(old.version)))
            self._published(self._copy(old, now, pinned=version), started)
        self.freeze()

    def reopen(self, log: WritableLog) -> None:
        """Go on in a new, empty log, and first put back what was being served."""
        served, last, settings = self._writer.served, self._writer.next_version - 1, self._settings
        self._log = log
        self._writer = WeightsWriter(log, settings.weights.keep, settings.name, last)
        if served:
            self.gate.renumber(self._copy(served, served.manifest.published_at).manifest.version)

    def _sorted(self, weights: Weights) -> SortedWeights:
        rows, fixed = SortedWeights.of(weights, in_place=True), self._settings.weights.encoding
        return rounded(rows, keep_zeros=weights.only_changes) if fixed == "q2.13" else rows

    def _taken_in(self, weights: Weights) -> SortedWeights:
        """The whole model, on the served version's base if that is near enough."""
        rows, served = self._sorted(weights), self._writer.served
        old = self._learnt if weights.only_changes else served and served.version.weights
        if not old or old.factor_count != rows.factor_count:
            return rows.layered()
        take = Layers.with_changes if weights.only_changes else Layers.with_rows
        linear, factors = map(take, map(Layers.of, (old.linear, old.factors)), rows.tables)
        return rows._replace(linear=linear, factors=factors)

    def _refuse(self, refusal: Refusal, now: int) -> None:
        reason, counts = refusal.reason, self._stats.refusals
        if now - self._logged_at.get(reason, now - _REMINDER) >= _REMINDER:
            self._logged_at[reason] = now
            level = logging.INFO if reason is Reason.TOO_FEW_CLICKS else logging.WARNING
            logger.log(level, "the gate held the weights back (%s): %s", reason, refusal.detail)
        counts = counts | {reason.value: counts[reason] + 1}
        self._stats = replace(self._stats, refusals=counts, refusal=reason.value)
        self.withdraw_fresh_layer(now)

    def withdraw_fresh_layer(self, now: int) -> None:
        """At a start or behind a shut gate nothing fades it, and it may have learnt bad labels."""
        served = self._writer.served
        if served and served.manifest.fresh and not self.gate.state.frozen:
            version = served.version._replace(weights=without_fresh_layer(served))
            without = PublishedVersion(structs.replace(served.manifest, fresh=False), version)
            self.gate.renumber(self._copy(without, now).manifest.version)

    def _copy(
        self,
        old: PublishedVersion,
        published_at: int,
        pinned: int | None = None,
        whole: bool = False,
    ) -> PublishedVersion:
        (manifest, (header, weights)), number = old, self._writer.next_version
        header = structs.replace(header, version=number, parent=None, published_at=published_at)
        version, whole = Version(header, weights), whole or pinned is not None
        return self._write(version, manifest.traffic, manifest.fresh, pinned, whole)

    def _write(
        self,
        version: Version,
        traffic: TrafficProfile,
        fresh: bool = False,
        pinned: int | None = None,
        whole: bool = False,
    ) -> PublishedVersion:
        name, served, delta = self._settings.name, self._writer.served, None
        if (owner := weights_owner(self._log)) not in (None, "", name):
            raise foreign_topic(self._settings.topic("weights"), owner or "", name)
        version, traffic = erased(version, traffic, self._forgotten)
        if served and not whole and _can_follow(served.version, version):
            delta = version.weights.changes_since(served.version.weights)
        self._count_served(written := self._writer.write(version, traffic, delta, pinned, fresh))
        return written

    def _published(
        self,
        served: PublishedVersion,
        started: float,
        cleared: Clearance | None = None,
    ) -> None:
        self.gate.now_serving(served, cleared)
        manifest, totals = served.manifest, self._stats.bytes_by_kind
        kind = "full" if manifest.parent is None else "delta"
        level = logging.INFO if self._stats.refusal or not totals["full"] else logging.DEBUG
        logger.log(level, "published version %d of the weights", manifest.version)
        self._stats = replace(
            self._stats,
            bytes_by_kind=totals | {kind: totals[kind] + manifest.size},
            last_seconds=self._timer() - started,
            refusal=None,
        )

    def _count_served(self, served: PublishedVersion) -> None:
        manifest, (header, weights) = served
        self._stats = replace(
            self._stats,
            version=manifest.version,
            published_at=manifest.published_at,
            last_bytes=manifest.size,
            nonzero=weights.nonzero(),
            clipped=weights.overflows() if header.encoding == "q2.13" else 0,
        )


def _can_follow(old: Version, new: Version) -> bool:
    """Whether a delta can lead from one to the other."""
    kinds = [(h.encoding, h.spec, weights.factor_count) for h, weights in (old, new)]
    return kinds[0] == kinds[1] and new.weights.is_near(old.weights)


def _is_served(served: PublishedVersion, new: Version) -> bool:
    if served.manifest.examples != new.header.examples or not _can_follow(served.version, new):
        return False
    delta = new.weights.changes_since(old := served.version.weights)
    same_places = served.version.header.first_places == new.header.first_places
    return not delta.size and delta.bias == old.bias and same_places
