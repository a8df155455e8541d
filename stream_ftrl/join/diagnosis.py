"""Says once, with a cause and a remedy, when the join discards much or matches nothing."""

import logging
import math

import numpy as np

from stream_ftrl.config.base import format_duration
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.metrics.outcomes import JoinStats

log = logging.getLogger(__name__)

# MERGED: Finds when the impressions that are dropped as `late` or `early` leave the labels biased.
#
# If they are like the others, they take as large a share of the clicks with them as they have of
# the impressions. The click rate of what is learnt is off by the ratio of the shares that are left.
# With `only_if`, only confirmed impressions matter: a losing bid may be logged as late as it likes.

_RECENT_CLICKS, _SIGMAS = 5000, 4
_BIAS, _MUCH_DROPPED = 1.1, 0.1
_PLAIN_BIAS = 1.25  # stray clicks look like those of dropped impressions, so a few prove nothing


class Lateness:
    def __init__(self, origin: JoinStats) -> None:
        self._last, self._recent = _counts(origin), np.zeros(5)
        self.problem: str | None = None

    def review(self, stats: JoinStats) -> None:
        """Older counts fade. A single review judges all since the origin."""
        new, self._last = _counts(stats) - self._last, _counts(stats)
        self._recent = self._recent * math.exp(-max(new[2], 0) / _RECENT_CLICKS) + new
        kept, dropped, due, covered, orphans = self._recent.tolist()
        if stats.confirmations:  # a dropped impression that was confirmed leaves an orphan
            dropped = min(dropped, orphans)
        self.problem = None
        if min(kept, dropped, covered, due) <= 0:
            return
        share, lost = dropped / (kept + dropped), due - covered
        bias = covered / due / (1 - share)
        too_low = lost <= 1.2 * dropped and 1 / bias > (
            _BIAS if share > _MUCH_DROPPED else _PLAIN_BIAS
        )
        beyond_chance = abs(lost - share * due) > _SIGMAS * math.sqrt(due * share * (1 - share))
        if (bias > _BIAS or too_low) and beyond_chance:
            self.problem = (
                f"{share:.0%} of the impressions are dropped as late or early, and "
                f"{max(lost, 0) / due:.0%} of the clicks find no impression, so predictions would "
                f"be about {abs(bias - 1):.0%} too {'low' if too_low else 'high'}. "
                f"{grace_remedy(stats)}, or mend the delay or the clock of their producer"
            )


def grace_remedy(stats: JoinStats) -> str:
    if stats.needed_grace:
        return f"Set join.grace to {format_duration(stats.needed_grace)}"
    return "Set join.grace as `stream-ftrl check` suggests"


def _counts(stats: JoinStats) -> np.ndarray:
    shown = stats.impressions
    kept = sum(shown[name] for name in ("positive", "negative", "sampled_out", "skipped"))
    dropped, orphans = shown["late"] + shown["early"], 0
    if confirmations := stats.confirmations:
        kept, orphans = confirmations["matched"], confirmations["unmatched"]
    return np.array([kept, dropped, stats.clicks_due, stats.clicks_covered, orphans])


_MUCH, _SAMPLE, _FEWEST_LOST = 0.05, 2000, 20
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
    def __init__(self, origin: JoinStats) -> None:
        self._impressions, self._clicks = origin.impressions, origin.clicks
        self._last_confirmed = self._last_clicked = origin
        self._said: set[str] = set()

    def review(self, stats: JoinStats, final: bool = False) -> None:
        """Looks at what has happened since the last look, once that is enough to judge by."""
        shown, clicked = (
            _since(stats.impressions, self._impressions),
            _since(stats.clicks, self._clicks),
        )
        if (total := sum(shown.values())) >= (1 if final else _SAMPLE):
            self._impressions = stats.impressions
            total -= shown["filtered"]
            if not total and sum(stats.impressions.values()) == stats.impressions["filtered"]:
                self._say("impressions", _ALL_FILTERED, "impressions", "impressions")
            for outcome, cause in _CAUSES.items():
                if shown[outcome] > _MUCH * total:
                    counts = f"{shown[outcome]:,} of {total:,}"
                    self._say(outcome, "%s recent impressions are %s. %s", counts, outcome, cause)
        if final and not any(stats.impressions.values()):
            self._say("no impression", _NO_IMPRESSION)
        if stats.clicks["filtered"] == sum(stats.clicks.values()) >= (1 if final else 50 * _SAMPLE):
            self._say("clicks", _ALL_FILTERED, "clicks", "clicks")
        if sum(clicked.values()) - clicked["filtered"] >= (1 if final else _SAMPLE // 10):
            self._clicks = stats.clicks
            lost = clicked["unmatched"] + clicked["late"]
            if lost and not (stats.clicks["matched"] if final else clicked["matched"]):
                self._say("no match", _NO_MATCH, f"{lost:,}")
        if stats.confirmations:
            self._review_confirmations(stats, final)

    def _review_confirmations(self, stats: JoinStats, final: bool) -> None:
        """Most bids are never shown, so a low share of confirmed impressions alone is no fault."""
        shown = _since(stats.impressions, self._last_confirmed.impressions)
        if shown["unconfirmed"] >= 10 * _SAMPLE:
            self._last_confirmed = stats
            if not (shown["positive"] or shown["negative"] or shown["sampled_out"]):
                self._say("none confirmed", _NONE_CONFIRMED, f"{shown['unconfirmed']:,}")
        lost = stats.clicked_unconfirmed - self._last_clicked.clicked_unconfirmed
        clicked = lost + _since(stats.impressions, self._last_clicked.impressions)["positive"]
        if clicked >= (1 if final else _SAMPLE // 10):
            self._last_clicked = stats
            if lost > max(_MUCH * clicked, 2):
                self._say("lost confirmations", _LOST_CONFIRMATIONS, f"{lost:,} of {clicked:,}")

    def _say(self, kind: str, message: str, *details: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            log.warning(message, *details)


def refuse_useless(stats: JoinStats, from_files: bool) -> None:
    """Raise if a replay has learnt nothing, or labels that are plainly wrong."""
    # A late impression or confirmation loses an example, and a late click leaves a wrong label.
    for side, counts, disordered, tolerated in (
        ("impressions", stats.impressions, stats.impressions["late"], 0.4),
        ("clicks", stats.clicks, stats.clicks_out_of_order, 0.02),
        ("confirmations", stats.confirmations, stats.confirmations_out_of_order, 0.4),
    ):
        if from_files and disordered > tolerated * (
            total := sum(counts.values()) - counts.get("filtered", 0)
        ):
            raise StreamFtrlError(
                f"{disordered:,} of {total:,} {side} are out of order by more than join.grace. "
                "Sort each file by time, as `jq -sc 'sort_by(.timestamp)[]'` does."
                + (f" Or else: {grace_remedy(stats)}." if side == "impressions" else "")
            )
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
    if shown.get("positive", 0) >= 10 and not (unclicked or stats.delay_sum_ms):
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


def _since(now: dict[str, int], before: dict[str, int]) -> dict[str, int]:
    return {name: count - before[name] for name, count in now.items() if name != "held"}
