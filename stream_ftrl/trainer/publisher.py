"""Takes the learner's weights through the gate to the weights log.

A version is the plain weights and, apart from them, its corrections. So the log alone says what the
model is, and what has been added to it. One thread at a time may call it, and any may
ask for its `stats`.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from msgspec import structs

from stream_ftrl.batches import Correction, Hashes, Weights
from stream_ftrl.config.base import MINUTE
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.metrics.causes import Cause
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
from stream_ftrl.snapshots.weights.sorted_weights import LAYERED, SortedWeights, is_finite, rounded
from stream_ftrl.snapshots.weights.writer import WeightsWriter
from stream_ftrl.trainer.forgetting import among
from stream_ftrl.trainer.gating import (
    NO_FEATURES,
    NOT_FINITE,
    GateState,
    NewGate,
    Reason,
    Refusal,
)

logger = logging.getLogger(__name__)

Value = TypeVar("Value")
_REMINDER = MINUTE  # between log lines about one reason


class Publisher:
    """The one writer of a model's versions."""

    def __init__(
        self,
        log: WritableLog,
        settings: Settings,
        timer: Callable[[], float],
        new_gate: NewGate,
        state: GateState,
    ) -> None:
        self._log = log
        self._settings = settings
        self._timer = timer
        self._writer = WeightsWriter(log, settings.weights.keep, settings.name)
        self._stats = PublishStats(refusals={reason.value: 0 for reason in Reason})
        self._logged_at: dict[Reason, int] = {}
        self._forgotten: Hashes = np.empty(0, np.uint64)
        self._learnt: SortedWeights | None = None
        """The model as it was last offered, which the gate may have held back."""
        self.gate = new_gate(settings, state, self._writer.served)
        if state.frozen:
            logger.warning("publishing is frozen until `snapshots resume`")
        if self._writer.served:
            self._count_served(self._writer.served)

    def stats(self) -> PublishStats:
        state = self.gate.state
        shifted = self.gate.shifted
        stats = replace(
            self._stats,
            cause=state.cause,
            frozen=state.frozen,
            shifted=shifted,
            trusted_until=self._trusted_until(shifted),
        )
        suspicion = self.gate.suspicion
        if suspicion and state.cause in (None, Cause.WORSE, Cause.LABEL_SHIFT):
            return replace(stats, cause=Cause(suspicion.reason), detail=suspicion.detail)
        return stats

    def _trusted_until(self, shifted: Iterable[int]) -> int | None:
        """Return the served version's watermark, or that at which one of these slices jumped."""
        served = self.served
        if not served:
            return None
        jumps = served.manifest.traffic.jumps
        jumped_at = [jumps[key].since for key in shifted if key in jumps]
        return min(jumped_at, default=served.manifest.clock)

    @property
    def served(self) -> PublishedVersion | None:
        """The newest version in the log, with all its corrections."""
        return self._writer.served

    @property
    def takes_changes(self) -> bool:
        """Whether the next offer may have only the rows that have changed since the last."""
        return self._learnt is not None

    def freeze(self) -> None:
        self.gate.state = self.gate.state._replace(frozen=True)
        self._stats = replace(self._stats, refusal=None)

    def resume(self) -> None:
        """Lift a freeze. If there is none and the gate holds something back, raise."""
        state = self.gate.state
        is_holding = self.gate.shifted or state.refusal not in (None, Reason.TOO_FEW_CLICKS)
        if is_holding and not state.frozen:
            raise StreamFtrlError(
                "publishing is not frozen: it is the gate that holds something back. "
                "If you know that the labels are right, use `snapshots accept`."
            )
        self.gate.state = state._replace(frozen=False)

    def offer(
        self,
        weights: Weights,
        watermark: int | None,
        examples: int,
        now: int,
        fresh: Correction | None = None,
    ) -> None:
        """Publish the weights if they have changed and the gate passes them.

        The `fresh` corrections go with them. Their arrays are sorted in place, and kept.
        """
        started = self._timer()
        served = self._writer.served
        self._learnt = self._whole_model(weights) if is_finite(weights) else None
        if self.gate.state.frozen:
            return
        if self._learnt is None:
            self._refuse(NOT_FINITE, now)
            return
        header = Header.of(self._settings, self._writer.next_version, watermark, examples, now)
        plain = Version(header.describing(weights), self._learnt)
        if served and not fresh and _is_served(served, plain):
            return
        verdict = self.gate.review(plain, fresh)
        if isinstance(verdict, Refusal):
            self._refuse(verdict, now)
            return
        version = Version(plain.header, verdict.weights.with_corrections(*verdict.corrections))
        if served and _is_served(served, version):
            self._note_passed()
            return
        is_fresh = len(verdict.corrections.keys) > len(verdict.traffic.held)
        written = self._write(version, verdict.traffic, fresh=is_fresh)
        self._learnt = written.version.weights  # it may have a new base
        self._published(written, started)

    def force(
        self, weights: Weights, watermark: int | None, examples: int, now: int, saved: Settings
    ) -> None:
        """Publish a model that was rolled back: past the gate and past a freeze.

        It goes out with the features that it was `saved` with, since today's may be the mistake.
        """
        started = self._timer()
        self._learnt = None
        if not is_finite(weights):
            self._refuse(NOT_FINITE, now)
            return
        settings = saved.model_copy(update={"weights": self._settings.weights})
        header = Header.of(settings, self._writer.next_version, watermark, examples, now)
        version = Version(header.describing(weights), self._sorted(weights))
        if version.weights.is_blank:
            self._refuse(NO_FEATURES, now)
            return
        # The model may learn a flood again, so the gate goes on from what it knew.
        known = self.served.manifest.traffic if self.served else TrafficProfile()
        traffic = TrafficProfile(known.past, known.jumps)
        self._published(self._write(version, traffic, whole=True), started)

    def forget(self, traces: Callable[[Hashes], Hashes], now: int) -> None:
        """Serve the same version without some keys, past the gate and past a freeze.

        `traces` picks them from a version's keys. No later version has them either.
        """
        self.gate.forget(traces)
        served = self._writer.served
        held = _keys_of(served.version) if served else self._forgotten
        self._forgotten = np.union1d(self._forgotten, traces(held))
        if served:
            version, traffic = _erased(served.version, served.manifest.traffic, self._forgotten)
            if version.weights.size < len(held) or traffic != served.manifest.traffic:
                copy = self._copy(served, now, served.manifest.pinned, whole=True)
                self.gate.renumber(copy.manifest.version)

    def pin(self, version: int, now: int, traces: Callable[[Hashes], Hashes] | None = None) -> None:
        """Serve an earlier version again, under a new number and without `traces`, and freeze."""
        started = self._timer()
        served = self._writer.served
        if not served or version not in (served.manifest.version, served.manifest.pinned):
            manifests = {manifest.version: manifest for manifest in list_versions(self._log)}
            old = version in manifests and WeightsReader(self._log).load(manifests[version])
            if not old:
                raise StreamFtrlError(f"Cannot pin version {version}: the weights topic lacks it.")
            if traces:
                self._forgotten = np.union1d(self._forgotten, traces(_keys_of(old.version)))
            self._published(self._copy(old, now, pinned=version), started)
        self.freeze()

    def reopen(self, log: WritableLog) -> None:
        """Go on in a new, empty log, and first put back what was being served."""
        served = self._writer.served
        last = self._writer.next_version - 1
        self._log = log
        self._writer = WeightsWriter(log, self._settings.weights.keep, self._settings.name, last)
        if served:
            self.gate.renumber(self._copy(served, served.manifest.published_at).manifest.version)

    def _sorted(self, weights: Weights) -> SortedWeights:
        """Sort weights in place, and round them as their encoding will."""
        rows = SortedWeights.of(weights, in_place=True)
        if self._settings.weights.encoding == "q2.13":
            return rounded(rows, keep_zeros=weights.only_changes)
        return rows

    def _whole_model(self, weights: Weights) -> SortedWeights:
        """Return the whole model, on the served version's base if that is near enough."""
        rows = self._sorted(weights)
        served = self._writer.served
        served_weights = served.version.weights if served else None
        old = self._learnt if weights.only_changes else served_weights
        if not old or old.factor_count != rows.factor_count:
            return rows.layered()
        take = Layers.with_changes if weights.only_changes else Layers.with_rows
        layers: Any = {
            name: take(Layers.of(getattr(old, name)), getattr(rows, name)) for name in LAYERED
        }
        return rows._replace(**layers)

    def _refuse(self, refusal: Refusal, now: int) -> None:
        """Count and log a refusal."""
        reason = refusal.reason
        counts = self._stats.refusals
        if now - self._logged_at.get(reason, now - _REMINDER) >= _REMINDER:
            self._logged_at[reason] = now
            level = logging.INFO if reason is Reason.TOO_FEW_CLICKS else logging.WARNING
            logger.log(level, "the gate held the weights back (%s): %s", reason, refusal.detail)
        counts = counts | {reason.value: counts[reason] + 1}
        self._stats = replace(self._stats, refusals=counts, refusal=reason.value)
        # A wait for more clicks does not clear an earlier reason.
        if reason is not Reason.TOO_FEW_CLICKS or self.gate.state.refusal in (None, reason):
            self.gate.state = self.gate.state._replace(refusal=reason.value)
            self._stats = replace(self._stats, detail=refusal.detail)
        self.withdraw_fresh_layer(now)

    def withdraw_fresh_layer(self, now: int) -> None:
        """Serve the same version without the fresh layer's corrections.

        At a start or behind a shut gate they would never decay, and may be from bad labels.
        """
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
        """Write an earlier version again, under the next number."""
        manifest = old.manifest
        header = structs.replace(
            old.version.header,
            version=self._writer.next_version,
            parent=None,
            published_at=published_at,
        )
        version = Version(header, old.version.weights)
        whole = whole or pinned is not None
        return self._write(version, manifest.traffic, manifest.fresh, pinned, whole)

    def _write(
        self,
        version: Version,
        traffic: TrafficProfile,
        fresh: bool = False,
        pinned: int | None = None,
        whole: bool = False,
    ) -> PublishedVersion:
        """Write a version without its forgotten keys: as a delta if it can, unless `whole`."""
        name = self._settings.name
        owner = weights_owner(self._log)
        if owner not in (None, "", name):
            raise foreign_topic(self._settings.topic("weights"), owner or "", name)
        version, traffic = _erased(version, traffic, self._forgotten)
        served = self._writer.served
        delta = None
        if served and not whole and _can_follow(served.version, version):
            delta = version.weights.changes_since(served.version.weights)
        written = self._writer.write(version, traffic, delta, pinned, fresh)
        self._count_served(written)
        return written

    def _published(self, served: PublishedVersion, started: float) -> None:
        """Tell the gate, the log and the metrics of a new version."""
        self.gate.now_serving(served)
        manifest = served.manifest
        totals = self._stats.bytes_by_kind
        kind = "full" if manifest.parent is None else "delta"
        level = logging.INFO if self._stats.refusal or not totals["full"] else logging.DEBUG
        logger.log(level, "published version %d of the weights", manifest.version)
        self._stats = replace(
            self._stats,
            bytes_by_kind=totals | {kind: totals[kind] + manifest.size},
            last_seconds=self._timer() - started,
        )
        self._note_passed()

    def _note_passed(self) -> None:
        self._stats = replace(self._stats, refusal=None, detail="")
        self.gate.state = self.gate.state._replace(refusal=None, held_since=None)

    def _count_served(self, served: PublishedVersion) -> None:
        manifest = served.manifest
        header, weights = served.version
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
    """Whether publishing `new` would change nothing."""
    if served.manifest.examples != new.header.examples or not _can_follow(served.version, new):
        return False
    old = served.version.weights
    delta = new.weights.changes_since(old)
    header = served.version.header
    same_positions = header.first_places == new.header.first_places
    same_schema = header.schema == new.header.schema
    return not delta.size and delta.bias == old.bias and same_positions and same_schema


def without_fresh_layer(served: PublishedVersion) -> SortedWeights:
    """Return a version's weights with only the corrections that hold slices."""
    weights = served.version.weights
    held = Correction.of(served.manifest.traffic.held).keys
    return weights.with_corrections(held, weights.corrections.look_up(held)[:, 0])


def _keys_of(version: Version) -> Hashes:
    return np.concatenate([rows.keys for rows in version.weights.tables])


def _erased(
    version: Version, traffic: TrafficProfile, keys: Hashes
) -> tuple[Version, TrafficProfile]:
    """Return a version and its traffic without these keys, which must ascend."""

    def of_rows(rows: Rows) -> Rows:
        found = rows.keys.searchsorted(keys[among(keys, rows.keys)])
        if not len(found):
            return rows
        return Rows(np.delete(rows.keys, found), np.delete(rows.values, found, 0))

    def of_slices(by_key: dict[int, Value]) -> dict[int, Value]:
        to_delete = among(np.array(list(by_key), np.uint64), keys)
        return dict(item for item, gone in zip(by_key.items(), to_delete, strict=True) if not gone)

    weights = version.weights
    if any(table.look_up(keys).any() for table in weights[1:]):
        weights = SortedWeights(weights.bias, *map(of_rows, weights.tables))
    slices = {name: of_slices(getattr(traffic, name)) for name in ("past", "jumps", "held")}
    return Version(version.header, weights), structs.replace(traffic, **slices)
