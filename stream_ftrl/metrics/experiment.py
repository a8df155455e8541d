"""Judges the arms of an experiment, which each impression names at `impressions.arm`.

`events/units.py` reads the impressions, `arm_counts.py` counts them, and `arm_statistics.py` tests
the counts. This module knows the arms' names and the settings, and says what the figures mean.
"""

import logging
from typing import NamedTuple

import msgspec
import numpy as np

from stream_ftrl.batches import ALL_TIME, Blobs, Examples, Hashes, Ints, State
from stream_ftrl.config.experiment import LONGEST_ARM_NAME
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import format_time
from stream_ftrl.events.listing import value_at
from stream_ftrl.events.units import ABSENT, MOST_FIELDS, UnitReader
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.metrics.arm_counts import IMPRESSIONS, REQUEST, ArmCounts
from stream_ftrl.metrics.arm_statistics import Gap, gap, misfits, possible_units

log = logging.getLogger(__name__)

MOST_COUNTED_ARMS = 12
_UNCOUNTED = -1  # in place of an arm's number
_NO_ARM, _NO_ROOM, _NO_UNIT = range(3)  # what impressions may lack
_HARDLY_ANY = 0.01


class Arm(NamedTuple):
    """One arm's figures. `difference` is its click rate less the control's, while both ran."""

    impressions: float
    clicks: float
    click_rate: float | None
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: str = "cannot tell"
    reason: str | None = None


class ExperimentResult(NamedTuple):
    """All that reports and metrics show of an experiment."""

    arms: dict[str, Arm]
    name: str
    control: str | None
    unit: str
    """The path of the id that the intervals are clustered by, or `$request`."""
    split: str
    """`fits` or `broken`, or `untested` if the settings have no shares."""
    without_arm: float
    in_other_arms: float
    """The impressions of the arms beyond the limit."""


class Starts(NamedTuple):
    """The event times from which impressions count, and from which the split is tested."""

    counts: int = ALL_TIME.start
    split: int = ALL_TIME.start


class _Header(msgspec.Struct):
    """What a checkpoint has of an experiment beside its arrays."""

    identity: list[str | None]
    """The settings that make it this experiment."""
    shares: dict[str, float]
    starts: Starts
    arms: dict[int, str] = {}
    """Each arm's name by its hash, in the order of their numbers."""
    fields: list[str] = []
    counted_to: int = ALL_TIME.start


class Experiment:
    """Counts examples by their arm. No result depends on where a batch ends."""

    def __init__(
        self, settings: Settings, saved: State | None = None, starts: Starts | None = None
    ) -> None:
        """Go on from a `saved` state. What other settings have made void begins at `starts`."""
        self._settings = own = settings.experiment
        self._path = settings.impressions.arm or ""
        identity = [own.name, self._path, own.unit, settings.impressions.topics]
        self._header = _Header(identity, own.shares, starts or Starts())
        self._counts = ArmCounts.blank()
        self._lacking = np.zeros(3)
        self._warned: set[str] = set()
        if saved:
            self._restore(saved)
        self._reader = UnitReader(self._path, own.unit, self._header.fields)
        for name in own.arms:
            self._header.arms.setdefault(hash_text(name), name)
        self._grow()

    @property
    def starts(self) -> Starts:
        return self._header.starts

    def _restore(self, saved: State) -> None:
        new = self._header
        old = msgspec.json.decode(saved["header"].tobytes(), type=_Header)
        if old.identity != new.identity:
            log.info("the experiment is a new one, and counts %s", _from(new.starts.counts))
            return
        self._header = old
        self._counts = ArmCounts(*(saved[name].copy() for name in ArmCounts._fields))
        self._lacking = saved["lacking"].copy()
        if old.shares != new.shares:
            log.info("the arms have new shares, which are tested %s", _from(new.starts.split))
            old.shares = new.shares
            old.starts = old.starts._replace(split=new.starts.split)
            self._counts.sizes[:] = 0

    def state(self) -> State:
        """Return a copy of its arrays."""
        arrays = {**self._counts._asdict(), "lacking": self._lacking}
        header = np.frombuffer(msgspec.json.encode(self._header), np.uint8)
        return {name: array.copy() for name, array in arrays.items()} | {"header": header}

    def skip_counted(self) -> None:
        """Leave out the times that it has counted, for a feed that may bring them again."""
        uncounted = max(self.starts.counts, self._header.counted_to + 1)
        self._header.starts = self.starts._replace(counts=uncounted)

    def add(self, examples: Examples) -> None:
        """Count a batch."""
        examples = examples.take(examples.watermarks >= self.starts.counts)
        self._header.counted_to = int(examples.watermarks.max(initial=self._header.counted_to))
        hashes, ids = self._reader.read(examples.values)
        arms = self._numbers(hashes, examples.values)
        self._grow()
        counted = arms != _UNCOUNTED
        weights = examples.weights.astype(np.float64)
        self._lacking[_NO_ARM] += weights[hashes == ABSENT].sum()
        self._lacking[_NO_ROOM] += weights[~counted & (hashes != ABSENT)].sum()
        if self._settings.unit:
            self._lacking[_NO_UNIT] += weights[counted & (ids[:, 0] == ABSENT)].sum()
        split_since = self.starts.split if self._settings.arms else ALL_TIME.stop
        self._counts.add(examples.take(counted), arms[counted], ids[counted], split_since)

    def _numbers(self, hashes: Hashes, events: Blobs) -> Ints:
        """Return the number of each event's arm. New arms get theirs in the order of the log."""
        known = self._header.arms
        distinct, first_rows = np.unique(hashes, return_index=True)
        for row in np.sort(first_rows[distinct != ABSENT])[:MOST_COUNTED_ARMS].tolist():
            key = int(hashes[row])
            if key not in known and len(known) < MOST_COUNTED_ARMS:
                value = value_at(events.item(row), self._path)
                assert value
                name = value.text
                is_long = len(name) > LONGEST_ARM_NAME
                known[key] = f"{name[:LONGEST_ARM_NAME]}#{key:016x}" if is_long else name
        numbers = np.full(len(hashes), _UNCOUNTED)
        for number, key in enumerate(known):
            numbers[hashes == np.uint64(key)] = number
        return numbers

    def _grow(self) -> None:
        self._counts = self._counts.grown(len(self._header.arms), 1 + len(self._reader.fields))

    def result(self) -> ExperimentResult:
        """Judge the arms on all that was counted, and warn once of each thing that is wrong."""
        counts = self._counts
        own = self._settings
        names = list(self._header.arms.values())
        control = next(iter(own.arms), None)
        if names and not control:
            control = names[counts.totals[:, IMPRESSIONS].argmax()]
        fields = np.arange(len(counts.greatest)) if own.unit else possible_units(counts)
        mismatch = self._mismatch(names, fields)
        doubt = mismatch or self._doubt_of_unit(fields)
        self._warn_of_uncounted()

        arms: dict[str, Arm] = {}
        clustered_by = REQUEST
        for number, name in enumerate(names):
            impressions, clicks = counts.totals[number].tolist()
            arm = Arm(impressions, clicks, clicks / impressions if impressions else None)
            if name == control:
                arms = {name: arm._replace(reason="it is the control")} | arms
                continue
            found = gap(counts, number, names.index(control or ""), fields)
            arms[name] = self._judged(arm, found, doubt)
            if found and clustered_by == REQUEST:
                clustered_by = found.field
        return ExperimentResult(
            arms=arms,
            name=own.name,
            control=control,
            unit=own.unit or ["$request", *self._reader.fields][clustered_by],
            split="broken" if mismatch else "fits" if own.arms else "untested",
            without_arm=float(self._lacking[_NO_ARM]),
            in_other_arms=float(self._lacking[_NO_ROOM]),
        )

    def _judged(self, arm: Arm, found: Gap | None, doubt: str | None) -> Arm:
        """Return an arm with its interval and verdict. With a `doubt`, it gets neither."""
        if not found:
            return arm._replace(reason=doubt or "it has not run beside the control")
        if doubt:
            return arm._replace(difference=found.difference, reason=doubt)
        low = found.difference - found.margin
        high = found.difference + found.margin
        arm = arm._replace(difference=found.difference, low=low, high=high)
        if low > 0 or high < 0:
            return arm._replace(verdict="better" if low > 0 else "worse")
        reason = "the interval includes 0"
        if found.field != REQUEST and not self._settings.unit:
            unit = self._reader.fields[found.field - 1]
            reason += f". Unless the arms are split by {unit!r}, set experiment.unit"
        return arm._replace(reason=reason)

    def _mismatch(self, names: list[str], fields: Ints) -> str | None:
        """Say how the split is broken, if it is."""
        if not self._settings.arms:
            return None
        shares = [self._header.shares.get(name, 0.0) for name in names]
        wrong = misfits(self._counts, shares, fields, is_known=bool(self._settings.unit))
        if not wrong:
            return None
        sizes = self._counts.sizes[:, REQUEST].sum(axis=1)
        sizes /= sizes.sum()
        parts = (f"{names[arm]!r} has {sizes[arm]:.1%} for {shares[arm]:.1%}" for arm in wrong)
        reason = f"the split is broken: of the impressions, {', '.join(parts)}"
        remedy = (
            "Check that all arms log alike, and that all servers had the shares of "
            "experiment.arms for the whole time"
        )
        self._warn_once(reason, remedy)
        return reason

    def _doubt_of_unit(self, fields: Ints) -> str | None:
        """Say why the intervals may not be clustered by the unit, if there is a sign of that."""
        unit = self._settings.unit
        if self._lacking[_NO_UNIT] > self._counts.totals[:, IMPRESSIONS].sum() / 2:
            reason = f"most impressions lack the unit, {unit!r}"
        elif len(self._reader.fields) == MOST_FIELDS and len(fields) == 1:
            reason = "the impressions have too many fields to search for the unit"
        else:
            return None
        self._warn_once(reason, "Set experiment.unit to the path of the id that arms are split by")
        return reason

    def _warn_of_uncounted(self) -> None:
        counted = self._counts.totals[:, IMPRESSIONS].sum()
        if counted + 1 < _HARDLY_ANY * self._lacking[_NO_ARM]:
            remedy = "If an experiment is running, check impressions.arm"
            self._warn_once(f"hardly any impression has an arm at {self._path!r}", remedy)
        if self._lacking[_NO_ROOM]:
            self._warn_once(
                f"there are more than {MOST_COUNTED_ARMS} arms, and the later ones are not counted",
                "List those that matter under experiment.arms, or give a new experiment a new "
                "experiment.name",
            )

    def _warn_once(self, problem: str, remedy: str) -> None:
        if remedy not in self._warned:
            self._warned.add(remedy)
            log.warning("%s. %s.", problem, remedy)


def _from(time: int) -> str:
    return "from here on" if time == ALL_TIME.start else f"from {format_time(time)} on"
