"""Finds out what became of the clicks that gave no label. It changes nothing in the join.

The join forgets an impression soon after its label, so a click that comes later looks like one with
an unknown id. The audit remembers a sample. Level 0 has the latest impressions, and each further
level has the latest of an eighth as many, so it goes eight times as far back. Unused clicks are
sampled by the same hash of the id, so a level has both an impression and its click, or neither.

None of this is in a checkpoint. A new process gathers it anew.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import FILTERED, Blobs, Bools, Bytes, Events, Hashes, Ints, Records, Span
from stream_ftrl.config.base import DAY
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.join.watermarks import FOREVER, NEVER, NONE
from stream_ftrl.kernels import inline
from stream_ftrl.metrics.outcomes import (
    EARLY,
    LATE,
    NEGATIVE,
    POSITIVE,
    SAMPLED_OUT,
    SKIPPED,
    UNCONFIRMED,
    JoinStats,
)

_LEVELS = 6
_BITS_A_LEVEL = 3
_LEVEL_SIZE = 2**15
_PERIODS_A_LAG = 32
_MOST_PERIODS = 256
_RECORDS_A_PERIOD = 64
_OF_KNOWN_CLICKS = ParseError.BAD_ID, ParseError.MISSING_TIME, ParseError.BAD_TIME

IMPRESSION = np.dtype(
    [("id", "u8"), ("label", "u8"), ("time", "i8"), ("watermark", "i8"), ("outcome", "i1")]
)
"""`label` is the id that its clicks have. That is its own, unless confirmations have label ids."""
LABEL_EVENT = np.dtype([("key", "u8"), ("time", "i8"), ("watermark", "i8"), ("label", "u8")])
_NO_LABEL_EVENTS = np.empty(0, LABEL_EVENT)


# Gathering


class Reservoirs(NamedTuple):
    """A ring of IMPRESSION rows for each level, and how many each has been given."""

    rows: Any
    counts: Ints


@inline
def note(reservoirs: Reservoirs, node: Any, label: Any, outcome: int) -> None:
    """Add an impression that has its outcome to each level that samples it."""
    for level in range(_LEVELS):
        row = reservoirs.rows[level, reservoirs.counts[level] % _LEVEL_SIZE]
        reservoirs.counts[level] += 1
        row.id = node.id
        row.label = label
        row.time = node.time
        row.watermark = node.watermark
        row.outcome = outcome
        if node.id >> np.uint64(64 - _BITS_A_LEVEL * (level + 1)):
            return


def thinned(label_events: Any) -> Any:
    """Return the label events that are among the latest of some level."""
    kept = np.zeros(len(label_events), np.bool_)
    for level in range(_LEVELS):
        sampled = label_events["key"] <= np.uint64(2 ** (64 - _BITS_A_LEVEL * level) - 1)
        kept[np.flatnonzero(sampled)[-_LEVEL_SIZE:]] = True
    return label_events[kept]


class Period(NamedTuple):
    """The clicks that were read in a short time."""

    time: int
    readable: int
    unreadable: float
    ids: Hashes
    records: Records
    """A few of the clicks, with `ids`, so that a message can show the text of an id."""


class Audit:
    """What one joiner has noted of its impressions and its clicks."""

    def __init__(self, settings: Settings) -> None:
        self.reservoirs = Reservoirs(
            rows=np.empty((_LEVELS, _LEVEL_SIZE), IMPRESSION), counts=np.zeros(_LEVELS, np.int64)
        )
        self.periods: deque[Period] = deque(maxlen=_MOST_PERIODS)
        self.overdue_by = 0
        """The longest that a click came after its time, on a partition that was taken for idle."""
        self._period = settings.lag // _PERIODS_A_LAG
        self._id_name = b'"%s"' % settings.clicks.id_parts[0].rpartition(".")[2].encode()
        self._passed = 0
        self._filtered = 0
        # Label ids hash otherwise than their impressions' ids, so only level 0 has both.
        self._levels = 1 if settings.only_if and settings.only_if.label_id else _LEVELS

    def note_clicks(self, records: Records, events: Events, new: Bools) -> None:
        """Count a batch of clicks that is being read, and keep a few of them."""
        errors = events.parse_errors
        readable = np.flatnonzero(new & (errors == 0))
        unreadable = self._count_unreadable(records, np.where(new, errors, ParseError.EMPTY))
        last = self.periods[-1] if self.periods else None
        time = int(np.median(events.times[readable])) if len(readable) else NEVER
        if last and time < last.time + self._period:
            self.periods[-1] = last._replace(
                readable=last.readable + len(readable), unreadable=last.unreadable + unreadable
            )
            return
        few = readable[:: len(readable) // _RECORDS_A_PERIOD + 1]
        self.periods.append(
            Period(time, len(readable), unreadable, events.ids[few], _copied(records.take(few)))
        )

    def note_overdue(self, lags: Ints) -> None:
        """Note how late some clicks came on idle partitions. Over a day is a wrong clock."""
        self.overdue_by = int(lags.max(initial=self.overdue_by, where=lags <= DAY))

    def _count_unreadable(self, records: Records, errors: Bytes) -> float:
        """Estimate how many clicks a batch has lost. A record may have held several, or none."""
        bad = np.flatnonzero(~np.isin(errors, (ParseError.NONE, FILTERED, ParseError.EMPTY)))
        clicks = np.array(
            [max(records.values.item(row).count(self._id_name), 1) for row in bad.tolist()]
        )
        # Where `where` could not be asked, a record is as likely to be a click as any other.
        self._passed += int(np.count_nonzero(errors == ParseError.NONE))
        self._filtered += int(np.count_nonzero(errors == FILTERED))
        likely = (self._passed + 1) / (self._passed + self._filtered + 1)
        return float(clicks @ np.where(np.isin(errors[bad], _OF_KNOWN_CLICKS), 1, likely))

    def forgive(self, first: int, last: int) -> None:
        """Forget the clicks that were read between these times, whose impressions are skipped."""
        kept = [period for period in self.periods if not first <= period.time <= last]
        self.periods = deque(kept, _MOST_PERIODS)

    def levels(self) -> list[Any]:
        """Return a copy of each level's impressions, up to the first level that has them all."""
        levels = []
        for rows, count in zip(
            self.reservoirs.rows[: self._levels], self.reservoirs.counts, strict=False
        ):
            levels.append(rows[:count].copy())
            if count <= _LEVEL_SIZE:
                break
        return levels


def _copied(records: Records) -> Records:
    """Return records with buffers of their own, so that they keep no batch alive."""
    rows = range(records.size)
    keys = Blobs.of([records.keys.item(row) for row in rows])
    return records._replace(keys=keys, values=Blobs.of([records.values.item(row) for row in rows]))


def harmless(levels: list[Any], clicks: Any) -> Ints:
    """Return how many harmless clicks each unused one stands for: 0 if it may have cost a label.

    A repeat of an earlier click is harmless, and so is a click of an impression that is not learnt.
    One that only a higher level knows stands for those that the level has not sampled.
    """
    stands_for = np.zeros(len(clicks), np.int64)
    for level, impressions in reversed(list(enumerate(levels))):
        outcomes = impressions["outcome"]
        unharmed = impressions["label"][np.isin(outcomes, (POSITIVE, SKIPPED, UNCONFIRMED))]
        stands_for[find(clicks["key"], unharmed) >= 0] = 2 ** (_BITS_A_LEVEL * level)
    return stands_for


def is_dropped(outcomes: Any) -> Bools:
    """Return which impressions were left out as late or early."""
    return np.asarray((outcomes == LATE) | (outcomes == EARLY))


# Reading


class Fates(NamedTuple):
    """What became of the impressions of one level, and of their clicks."""

    labelled: int
    positives: int
    too_slow: Ints
    """The delay of each click that would have made a positive, but missed the window."""
    too_late: Ints
    """The grace that each of the others needed, which arrived too late or was dated too early."""
    dropped: Ints
    """How far out of order each impression was that was dropped, unless it was a copy."""
    dropped_clicks: int
    copied: float
    """The share of all dropped impressions that were copies of others."""


class Evidence(NamedTuple):
    """A copy of what a feed knows about its labels, which any thread may read."""

    stats: JoinStats
    unmatched: NDArray[np.float64] = np.empty((0, 3))
    """Recent clicks that were unreadable, or found no impression.

    Each row has the first and the last time of some, and how many they are, less harmless ones.
    """
    own_clicks_only: bool = False
    """Whether workers have read only the clicks in the partitions of their impressions."""
    from_files: bool = False
    levels: tuple[Any, ...] = ()
    clicks: Any = _NO_LABEL_EVENTS
    confirmations: Any = _NO_LABEL_EVENTS
    """These two are the sampled label events that are unused."""
    periods: tuple[Period, ...] = ()
    overdue_by: int = 0

    def without(self, skips: Sequence[Span]) -> "Evidence":
        """Return it less the times that an operator has skipped, which are not learnt."""
        evidence = self
        for skip in skips:
            evidence = evidence._replace(
                unmatched=evidence.unmatched[
                    ~skip.holds(evidence.unmatched[:, 1].astype(np.int64))
                ],
                levels=tuple(level[~skip.holds(level["watermark"])] for level in evidence.levels),
                periods=tuple(
                    each for each in evidence.periods if not skip.start <= each.time < skip.stop
                ),
            )
        return evidence

    def unmatched_between(self, first: int, last: int) -> float:
        """Count the unmatched clicks between two times."""
        firsts, lasts, counts = self.unmatched.T
        overlaps = np.minimum(lasts, last) - np.maximum(firsts, first) + 1
        return max(float(counts @ (overlaps.clip(min=0) / (lasts - firsts + 1))), 0)

    def fates(self, settings: Settings, since: int) -> Iterator[Fates]:
        """Yield the fates of each level's impressions from a watermark on."""
        earliest_first = self.clicks[np.argsort(self.clicks["time"], kind="stable")]
        for impressions in self.levels:
            yield self._fates(impressions, since, earliest_first, settings)

    def _fates(self, impressions: Any, since: int, clicks: Any, settings: Settings) -> Fates:
        outcomes = np.where(impressions["watermark"] >= since, impressions["outcome"], NONE)
        positives = int(np.count_nonzero(outcomes == POSITIVE))
        unclicked = np.flatnonzero((outcomes == NEGATIVE) | (outcomes == SAMPLED_OUT))
        rows = find(impressions["label"][unclicked], clicks["key"])
        missed = clicks[rows[rows >= 0]]
        delays = missed["time"] - impressions["time"][unclicked[rows >= 0]]
        lags = np.maximum(missed["watermark"] - missed["time"], -delays)

        is_other = ~is_dropped(impressions["outcome"])
        dropped = impressions[is_dropped(outcomes)]
        others = impressions["id"][is_other]
        is_copy = np.isin(dropped["id"], others[find(others, dropped["id"]) >= 0])
        # Of an older one, the level cannot show whether it is a copy.
        is_known = dropped["time"] >= impressions["watermark"].min(initial=FOREVER, where=is_other)
        dropped = self._confirmed(dropped[is_known & ~is_copy], settings)
        return Fates(
            labelled=positives + len(unclicked),
            positives=positives,
            too_slow=delays[delays > settings.join.window],
            too_late=lags[delays <= settings.join.window],
            dropped=np.abs(dropped["watermark"] - dropped["time"]),
            dropped_clicks=int(np.isin(dropped["label"], clicks["key"]).sum()),
            copied=is_copy.sum() / max(len(is_copy), 1),
        )

    def _confirmed(self, dropped: Any, settings: Settings) -> Any:
        """Return the dropped impressions that `only_if` would have let through."""
        if not settings.only_if:
            return dropped
        rows = find(dropped["id"], self.confirmations["key"])
        dropped = dropped[rows >= 0]
        if settings.only_if.label_id:
            dropped["label"] = self.confirmations["label"][rows[rows >= 0]]
        return dropped


def find(wanted: Hashes, known: Hashes) -> Ints:
    """Return the first row of each wanted key among the known ones, or -1."""
    order = np.append(np.argsort(known, kind="stable"), -1)
    rows = order[known[order[:-1]].searchsorted(wanted)]
    return np.where(np.append(known, np.uint64(0))[rows] == wanted, rows, -1)
