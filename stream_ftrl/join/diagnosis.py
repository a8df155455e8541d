"""Tells when the join discards much, and refuses a pass that has learnt nothing.

All look only at `JoinStats`. Whether the labels that are learnt can be trusted is for `trust`.
"""

import logging
from collections import deque

from stream_ftrl.clock import Clock, Timer
from stream_ftrl.config.base import MINUTE
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.join.interfaces import Feed
from stream_ftrl.metrics.causes import Cause
from stream_ftrl.metrics.chance import BEYOND_CHANCE
from stream_ftrl.metrics.outcomes import JoinStats, Problem

log = logging.getLogger(__name__)

_MUCH = 0.05  # of the recent impressions: a warning is given if more have one bad outcome
# How many records it takes to judge, before the input ends. Few bids win, and a topic of all
# events has few clicks, so it takes longer to say that there are none.
_SAMPLE = 2000
_LONG_SAMPLE = 20_000
_RECENT = 30 * MINUTE

_CAUSES = {
    "skipped": "Their clicks or confirmations seem to be lost: they stop for a while, begin later "
    "or end earlier than the impressions, or retention has deleted them. Check those pipelines.",
    "late": "They are more than join.grace older than impressions before them. Unless they were "
    "sent twice, raise join.grace, or mend the clock or the delay of their producer. Files must be "
    "sorted by time.",
    "early": "They are dated more than join.grace after the impressions around them. Mend the "
    "clock of their producer, or raise join.grace.",
    "duplicate": "Their id has been seen before. If they are different impressions, impressions.id "
    "names a request or a user: `stream-ftrl check --draft` looks for the right one.",
}
_ALL_FILTERED = "every record of the %s is filtered. Check %s.where with `stream-ftrl check`."
_TOO_RECENT = "the newest %s impressions are skipped, since their clicks could still come."
_NO_IMPRESSION = (
    "there is no impression in the input, or between --from and --to, so nothing is learnt. "
    "`stream-ftrl check` shows what the input holds."
)
_NONE_CONFIRMED = (
    "none of {:,} impressions is confirmed, so nothing is learnt. Check that the events of only_if "
    "arrive and pass its `where`, and that only_if.id and impressions.id name the same thing."
)
_LOST_CONFIRMATIONS = (
    "{:,} of {:,} impressions that were clicked are unconfirmed, and are not learnt. Their "
    "confirmations are lost, or come after only_if.window. `stream-ftrl check` shows the delays."
)


class Diagnosis:
    """Logs each kind of trouble once. It judges what has happened since the counts `origin`."""

    def __init__(self, origin: JoinStats) -> None:
        self._sample_start = origin.impressions
        self._origin = origin
        self._said: set[str] = set()

    def review(self, stats: JoinStats, final: bool = False) -> None:
        """Judge the counts that are large enough. If `final`, any size will do."""
        sample, long_sample = (1, 1) if final else (_SAMPLE, _LONG_SAMPLE)
        shown = _since(stats.impressions, self._sample_start)
        if sum(shown.values()) >= sample:
            self._sample_start = stats.impressions
            self._review_outcomes(shown)
        sides = ("impressions", stats.impressions, sample), ("clicks", stats.clicks, long_sample)
        for side, counts, enough in sides:
            if counts["filtered"] == sum(counts.values()) >= enough:
                self._say(side, _ALL_FILTERED, side, side)
        if final and not any(stats.impressions.values()):
            self._say("no impression", _NO_IMPRESSION)
        if lost := _lost_confirmations(stats, self._origin):
            self._say("confirmations", "%s", lost)

    def review_pass(self, feed: Feed, final: bool = False) -> None:
        """Judge a feed that has an end. Impressions that are too recent to label are no trouble."""
        too_recent = {"skipped": -feed.too_recent, "held": feed.too_recent}
        self.review(feed.stats().plus(too_recent), final)
        if final and feed.too_recent:
            log.info(_TOO_RECENT, f"{feed.too_recent:,}")

    def _review_outcomes(self, shown: dict[str, int]) -> None:
        """Warn if many of a sample of impressions are discarded."""
        total = sum(shown.values()) - shown["filtered"]
        for outcome, cause in _CAUSES.items():
            if shown[outcome] > _MUCH * total:
                counts = f"{shown[outcome]:,} of {total:,}"
                self._say(outcome, "%s recent impressions are %s. %s", counts, outcome, cause)

    def _say(self, kind: str, message: str, *details: str) -> None:
        """Log a warning, unless one of its kind has been."""
        if kind not in self._said:
            self._said.add(kind)
            log.warning(message, *details)


class RecentLosses:
    """Tells what a live join has lately left out, for want of clicks or confirmations."""

    def __init__(self, origin: JoinStats, clock: Clock) -> None:
        self._clock = clock
        self._timer = Timer(MINUTE, clock)
        self._earlier = deque([(clock.now(), origin)])
        """The counts of each recent minute, and the last from before those."""

    def problem(self, stats: JoinStats) -> Problem | None:
        """Take the newest counts, and return what was lost in the time before them."""
        now = self._clock.now()
        if self._timer.due():
            self._earlier.append((now, stats))
        while len(self._earlier) > 2 and self._earlier[1][0] <= now - _RECENT:
            self._earlier.popleft()
        _, before = self._earlier[0]
        if lost := _lost_confirmations(stats, before):
            return Problem(Cause.CONFIRMATIONS_LOST, lost)
        if skipped := stats.impressions["skipped"] - before.impressions["skipped"]:
            return Problem(Cause.OUTAGE, f"{skipped:,} recent impressions are skipped")
        return None


def _lost_confirmations(stats: JoinStats, before: JoinStats) -> str | None:
    """Return a message if no impression was confirmed since, or many clicked ones were not.

    Most bids are never shown, so a low share of confirmed impressions alone is normal.
    """
    shown = _since(stats.impressions, before.impressions)
    confirmed = shown["positive"] + shown["negative"] + shown["sampled_out"]
    if shown["unconfirmed"] >= _LONG_SAMPLE and not confirmed:
        return _NONE_CONFIRMED.format(shown["unconfirmed"])
    lost = stats.clicked_unconfirmed - before.clicked_unconfirmed
    clicked = lost + shown["positive"]
    if lost > max(_MUCH * clicked, BEYOND_CHANCE):
        return _LOST_CONFIRMATIONS.format(lost, clicked)
    return None


def _since(now: dict[str, int], before: dict[str, int]) -> dict[str, int]:
    """Return by how much each final outcome's count has grown."""
    return {name: count - before[name] for name, count in now.items() if name != "held"}


def refuse_nothing_learnt(stats: JoinStats, from_files: bool) -> None:
    """Raise if a pass has discarded every impression that it has judged, or has found no click."""
    shown = {outcome: count for outcome, count in stats.impressions.items() if count}
    if "unconfirmed" in shown and not stats.confirmations["matched"]:
        raise StreamFtrlError(_NONE_CONFIRMED.format(shown["unconfirmed"]))
    unclicked = shown.get("negative", 0) + shown.get("sampled_out", 0)
    if unclicked >= _SAMPLE and "positive" not in shown:
        raise StreamFtrlError(
            f"none of {unclicked:,} impressions is clicked, so the model would predict 0. "
            "`stream-ftrl check` shows what the clicks' input holds."
        )
    if shown.keys() - {"sampled_out", "held"} and not shown.keys() & {"positive", "negative"}:
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in shown.items())
        may_be_unsorted = from_files and shown.keys() - {"filtered", "malformed"}
        raise StreamFtrlError(
            f"nothing was learnt, since every impression was discarded: {outcomes}."
            + (" Are the files sorted by time, the oldest first?" if may_be_unsorted else "")
        )
