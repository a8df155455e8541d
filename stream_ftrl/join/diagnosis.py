"""Reads the join's counts, and says with a cause and a remedy when they show a broken input.

    Diagnosis       warns, once of each kind, when the join discards much or matches nothing
    Lateness        finds when the dropped impressions leave the labels biased
    refuse_useless  raises at the end of a replay that has learnt nothing, or wrong labels

All three look only at `JoinStats`, and change nothing in the join.
"""

import logging
import math
from typing import NamedTuple

import numpy as np

from stream_ftrl.config.base import format_duration
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.metrics.outcomes import JoinStats

log = logging.getLogger(__name__)

_MUCH = 0.05  # of the recent impressions: a warning is given if more have one bad outcome
# How many records it takes to judge, before the input ends.
_IMPRESSION_SAMPLE = 2000
_CLICK_SAMPLE = 200
_UNCONFIRMED_SAMPLE = 20_000
_FILTERED_CLICK_SAMPLE = 100_000
_TOLERATED_UNCONFIRMED = 2  # clicked impressions in a sample

_RECENT_CLICKS = 5000  # over which the counts of `Lateness` decay
_SIGMAS = 4  # a difference of this many standard deviations is beyond chance
_BIAS = 1.1  # the factor by which the click rate may be off
# Clicks with unknown ids look like those of dropped impressions. So unless much is dropped, a rate
# that is too low must be off by more. And it is not put down to the dropped impressions if more
# clicks are lost than they can have had.
_MUCH_DROPPED = 0.1
_PLAIN_BIAS = 1.25
_MOST_LOST_A_DROPPED = 1.2

# The part of a file that may be out of order. A late impression or confirmation loses an example,
# but a late click leaves a wrong label.
_TOLERATED_DISORDER = 0.4
_TOLERATED_CLICK_DISORDER = 0.02
_FEWEST_OWN_CLICKS = 10  # to say that both inputs hold the same events
_FEWEST_LOST = 20  # clicks, to say that none matches

_CAUSES = {
    "skipped": "Their clicks or confirmations seem to be lost, or cut off by the end of the input, "
    "or an operator's skip covers them. Check those pipelines. If long silences are normal, set "
    "join.outage_guard=false.",
    "late": "They are more than join.grace older than impressions before them. Raise join.grace, "
    "or mend the clock or the delay of their producer. Files must be sorted by time.",
    "early": "They are dated more than join.grace after the impressions around them. Mend the "
    "clock of their producer, or raise join.grace.",
    "duplicate": "Their id has been seen before. If they are different impressions, impressions.id "
    "names a request or a user: `stream-ftrl check --draft` looks for the right one.",
}
_ALL_FILTERED = "every record of the %s is filtered. Check %s.where with `stream-ftrl check`."
_NO_IMPRESSION = (
    "there is no impression in the input, or between --from and --to, so nothing is learnt. "
    "`stream-ftrl check` shows what the input holds."
)
_NO_MATCH = (
    "none of %s clicks matches an impression, so every label is negative. Check that clicks.id and "
    "impressions.id name the same thing, spelt the same way, and that both times have one zone."
)
_NONE_CONFIRMED = (
    "none of %s impressions is confirmed, so nothing is learnt. Check that the events of only_if "
    "arrive and pass its `where`, and that only_if.id and impressions.id name the same thing."
)
_LOST_CONFIRMATIONS = (
    "%s recent impressions that were clicked are unconfirmed, and are not learnt. Their "
    "confirmations are lost, or come after only_if.window. `stream-ftrl check` shows the delays."
)


class Diagnosis:
    """Logs each kind of trouble once. It judges what has happened since the counts `origin`."""

    def __init__(self, origin: JoinStats) -> None:
        # The counts at which each test's current sample began.
        self._impressions = origin.impressions
        self._clicks = origin.clicks
        self._last_confirmed = origin
        self._last_clicked = origin
        self._said: set[str] = set()

    def review(self, stats: JoinStats, final: bool = False) -> None:
        """Judge each sample that is full, and begin the next. If `final`, any size will do."""
        self._review_impressions(stats, final)
        self._review_clicks(stats, final)
        if stats.confirmations:
            self._review_confirmations(stats, final)

    def _review_impressions(self, stats: JoinStats, final: bool) -> None:
        """Warn if many impressions are discarded, all are filtered, or there are none."""
        shown = _since(stats.impressions, self._impressions)
        if sum(shown.values()) >= (1 if final else _IMPRESSION_SAMPLE):
            self._impressions = stats.impressions
            total = sum(shown.values()) - shown["filtered"]
            if not total and sum(stats.impressions.values()) == stats.impressions["filtered"]:
                self._say("impressions", _ALL_FILTERED, "impressions", "impressions")
            for outcome, cause in _CAUSES.items():
                if shown[outcome] > _MUCH * total:
                    counts = f"{shown[outcome]:,} of {total:,}"
                    self._say(outcome, "%s recent impressions are %s. %s", counts, outcome, cause)
        if final and not any(stats.impressions.values()):
            self._say("no impression", _NO_IMPRESSION)

    def _review_clicks(self, stats: JoinStats, final: bool) -> None:
        """Warn if all clicks are filtered, or none matches."""
        total = sum(stats.clicks.values())
        if stats.clicks["filtered"] == total and total >= (1 if final else _FILTERED_CLICK_SAMPLE):
            self._say("clicks", _ALL_FILTERED, "clicks", "clicks")
        clicked = _since(stats.clicks, self._clicks)
        if sum(clicked.values()) - clicked["filtered"] >= (1 if final else _CLICK_SAMPLE):
            self._clicks = stats.clicks
            lost = clicked["unmatched"] + clicked["late"]
            matched = stats.clicks["matched"] if final else clicked["matched"]
            if lost and not matched:
                self._say("no match", _NO_MATCH, f"{lost:,}")

    def _review_confirmations(self, stats: JoinStats, final: bool) -> None:
        """Warn if no impression is confirmed, or many clicked ones are not.

        Most bids are never shown, so a low share of confirmed impressions alone is normal.
        """
        shown = _since(stats.impressions, self._last_confirmed.impressions)
        if shown["unconfirmed"] >= _UNCONFIRMED_SAMPLE:
            self._last_confirmed = stats
            if not (shown["positive"] or shown["negative"] or shown["sampled_out"]):
                self._say("none confirmed", _NONE_CONFIRMED, f"{shown['unconfirmed']:,}")
        lost = stats.clicked_unconfirmed - self._last_clicked.clicked_unconfirmed
        clicked = lost + _since(stats.impressions, self._last_clicked.impressions)["positive"]
        if clicked >= (1 if final else _CLICK_SAMPLE):
            self._last_clicked = stats
            if lost > max(_MUCH * clicked, _TOLERATED_UNCONFIRMED):
                self._say("lost confirmations", _LOST_CONFIRMATIONS, f"{lost:,} of {clicked:,}")

    def _say(self, kind: str, message: str, *details: str) -> None:
        """Log a warning, unless one of its kind has been."""
        if kind not in self._said:
            self._said.add(kind)
            log.warning(message, *details)


def _since(now: dict[str, int], before: dict[str, int]) -> dict[str, int]:
    """Return by how much each final outcome's count has grown."""
    return {name: count - before[name] for name, count in now.items() if name != "held"}


class _Counts(NamedTuple):
    """What `Lateness` judges by."""

    kept: float
    """Impressions. With `only_if`, the confirmations that were matched."""
    dropped: float
    """Impressions that were late or early."""
    due: float
    """Clicks whose time the join has passed."""
    covered: float
    """Those of them that found their impression."""
    orphans: float
    """Confirmations that found no impression."""


def _counts(stats: JoinStats) -> _Counts:
    shown = stats.impressions
    if stats.confirmations:
        kept = stats.confirmations["matched"]
        orphans = stats.confirmations["unmatched"]
    else:
        kept = sum(shown[name] for name in ("positive", "negative", "sampled_out", "skipped"))
        orphans = 0
    return _Counts(
        kept=kept,
        dropped=shown["late"] + shown["early"],
        due=stats.clicks_due,
        covered=stats.clicks_covered,
        orphans=orphans,
    )


class Lateness:
    """Finds when the impressions that are dropped as `late` or `early` leave the labels biased.

    If they are like the others, they take as large a share of the clicks with them as they have of
    the impressions. The click rate of what is learnt is off by the ratio of the shares that are
    left. With `only_if`, only confirmed impressions matter: a losing bid may be logged at any time.
    """

    def __init__(self, origin: JoinStats) -> None:
        self._last = _counts(origin)
        self._recent = np.zeros(len(_Counts._fields))
        self.problem: str | None = None
        """What the last review found, with its remedy."""

    def review(self, stats: JoinStats) -> None:
        """Set `problem` by the recent counts.

        Older counts decay as clicks come. A single review judges all since the origin.
        """
        counts = _counts(stats)
        decay = math.exp(-max(counts.due - self._last.due, 0) / _RECENT_CLICKS)
        self._recent = self._recent * decay + np.subtract(counts, self._last)
        self._last = counts
        self.problem = _bias_problem(_Counts._make(self._recent.tolist()), stats)


def _bias_problem(recent: _Counts, stats: JoinStats) -> str | None:
    """Return a message if the dropped impressions bias the click rate much, and beyond chance."""
    due = recent.due
    dropped = recent.dropped
    if stats.confirmations:  # a dropped impression that was confirmed leaves an orphan
        dropped = min(dropped, recent.orphans)
    if min(recent.kept, dropped, recent.covered, due) <= 0:
        return None
    share = dropped / (recent.kept + dropped)
    lost = due - recent.covered
    bias = recent.covered / due / (1 - share)
    tolerated = _BIAS if share > _MUCH_DROPPED else _PLAIN_BIAS
    too_low = lost <= _MOST_LOST_A_DROPPED * dropped and 1 / bias > tolerated
    beyond_chance = abs(lost - share * due) > _SIGMAS * math.sqrt(due * share * (1 - share))
    if (bias > _BIAS or too_low) and beyond_chance:
        return (
            f"{share:.0%} of the impressions are dropped as late or early, and "
            f"{max(lost, 0) / due:.0%} of the clicks find no impression, so predictions would "
            f"be about {abs(bias - 1):.0%} too {'low' if too_low else 'high'}. "
            f"{grace_remedy(stats)}, or mend the delay or the clock of their producer"
        )
    return None


def grace_remedy(stats: JoinStats) -> str:
    """Return the advice to raise the grace, with a value if the join knows one."""
    if stats.needed_grace:
        return f"Set join.grace to {format_duration(stats.needed_grace)}"
    return "Set join.grace as `stream-ftrl check` suggests"


def refuse_useless(stats: JoinStats, from_files: bool) -> None:
    """Raise if a replay has learnt nothing, or labels that are plainly wrong."""
    if from_files:
        _refuse_unsorted(stats)
    shown = {outcome: count for outcome, count in stats.impressions.items() if count}
    if "unconfirmed" in shown and not stats.confirmations["matched"]:
        raise StreamFtrlError(_NONE_CONFIRMED % f"{shown['unconfirmed']:,}")
    if shown.keys() - {"sampled_out"} and not shown.keys() & {"positive", "negative", "held"}:
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in shown.items())
        raise StreamFtrlError(
            f"nothing was learnt, since every impression was discarded: {outcomes}."
            + (" Are the files sorted by time, the oldest first?" if from_files else "")
        )
    unclicked = shown.keys() & {"negative", "sampled_out"}
    if shown.get("positive", 0) >= _FEWEST_OWN_CLICKS and not (unclicked or stats.delay_sum_ms):
        raise StreamFtrlError(
            "every impression is its own click, so both inputs hold the same events. Tell them "
            "apart with impressions.where and clicks.where, as `stream-ftrl check --draft` does."
        )
    lost = stats.clicks["unmatched"] + stats.clicks["late"]
    if unclicked and lost >= _FEWEST_LOST and not stats.clicks["matched"]:
        raise StreamFtrlError(_NO_MATCH % f"{lost:,}")
    lateness = Lateness(JoinStats())
    lateness.review(stats)
    if lateness.problem:
        raise StreamFtrlError(f"{lateness.problem}.")


def _refuse_unsorted(stats: JoinStats) -> None:
    """Raise if too much of a side is out of order by more than the grace."""
    sides = (
        ("impressions", stats.impressions, stats.impressions["late"]),
        ("clicks", stats.clicks, stats.clicks_out_of_order),
        ("confirmations", stats.confirmations, stats.confirmations_out_of_order),
    )
    for side, counts, disordered in sides:
        total = sum(counts.values()) - counts.get("filtered", 0)
        tolerated = _TOLERATED_CLICK_DISORDER if side == "clicks" else _TOLERATED_DISORDER
        if disordered > tolerated * total:
            raise StreamFtrlError(
                f"{disordered:,} of {total:,} {side} are out of order by more than join.grace. "
                "Sort each file by time, as `jq -sc 'sort_by(.timestamp)[]'` does."
                + (f" Or else: {grace_remedy(stats)}." if side == "impressions" else "")
            )
