"""The one table of rules for "these labels cannot be trusted".

`check`, `replay` and `compare` fail on a rule that fires, and `run` and `train` publish nothing
while it does. Each rule goes by evidence of a broken pipeline: clicks that are unreadable, late or
unmatched, or impressions that are dropped. A click rate that is merely surprising is no evidence,
and nor are clicks with unknown ids while no impression lacks them.

A rule takes a `Case`, and returns the cause with its remedy, or None.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Ints
from stream_ftrl.config.base import DAY, HOUR, MINUTE, format_duration
from stream_ftrl.config.settings import Settings
from stream_ftrl.join.audit import Evidence, Fates
from stream_ftrl.join.parts import Part
from stream_ftrl.join.zones import zone_offset
from stream_ftrl.metrics.causes import Cause
from stream_ftrl.metrics.chance import BEYOND_CHANCE, CLEARLY, falls_short, odds_surprise
from stream_ftrl.metrics.outcomes import Counts, Problem

_MANY_UNMATCHED = 0.05  # of the clicks
_ABOUT = 2  # counts within this factor are about as many
_ABOUT_FOR_A_PART = 3  # whose own click rate is not known
_KEPT = 0.99  # the part of what was lost that a suggested setting would keep
# The part of a file that may be out of order. A late impression or confirmation loses an example,
# but a late click leaves a wrong label.
_DISORDER = {"impressions": 0.4, "clicks": 0.02, "confirmations": 0.4}


class Window(NamedTuple):
    """Some of the latest examples."""

    counts: Counts
    unclicked_parts: Callable[[], list[Part]]


class Case(NamedTuple):
    """All that the rules may look at."""

    settings: Settings
    evidence: Evidence
    fates: list[Fates]
    reads: list[tuple[float, float]]
    """How many of the latest clicks were readable and unreadable, over ever shorter times."""
    windows: list[Window]
    """Ever fewer, so that a loss that has just begun is not averaged away. Workers have none."""
    usual: Counts | None
    """Of an earlier time, at which the labels were trusted."""
    is_vouched: bool
    """Whether a version has passed on these topics, or an operator has accepted them."""
    unmatched_ids: Callable[[], str]
    """Returns a sentence that shows a few."""

    @property
    def most_lost(self) -> float:
        return self.settings.join.max_lost_clicks

    @property
    def most_by_mistake(self) -> float:
        """The share that records which come too late may cost. A short window may cost more."""
        return self.most_lost / 2


def _files_are_unsorted(case: Case) -> str | None:
    if not case.evidence.from_files:
        return None
    stats = case.evidence.stats
    fates = case.fates[-1]
    confirmations = sum(stats.confirmations.values()) - stats.confirmations.get("filtered", 0)
    shown = sum(stats.impressions.values()) - stats.impressions["filtered"]
    shares = {
        "impressions": stats.impressions["late"] * (1 - fates.copied) / max(shown, 1),
        "clicks": len(fates.too_late) / max(len(fates.too_late) + fates.positives, 1),
        "confirmations": stats.confirmations_out_of_order / max(confirmations, 1),
    }
    for side, share in shares.items():
        if share > _DISORDER[side]:
            lags = {"impressions": fates.dropped, "clicks": fates.too_late}.get(
                side, np.empty(0, np.int64)
            )
            return (
                f"{share:.0%} of the {side} are out of order by more than join.grace. Sort each "
                f"file by time, as `jq -sc 'sort_by(.timestamp)[]'` does. Or else: "
                + _grace_remedy(lags)
            )
    return None


def _clicks_are_the_impressions(case: Case) -> str | None:
    stats = case.evidence.stats
    unclicked = stats.impressions["negative"] + stats.impressions["sampled_out"]
    if stats.impressions["positive"] < BEYOND_CHANCE or unclicked or stats.delay_sum_ms:
        return None
    return (
        "every impression is its own click, so both inputs hold the same events. Tell them "
        "apart with impressions.where and clicks.where, as `stream-ftrl check --draft` does"
    )


def _clicks_are_unreadable(case: Case) -> str | None:
    for readable, unreadable in case.reads:
        if _is_too_many(unreadable, readable, case.most_lost):
            return (
                f"{unreadable / (readable + unreadable):.0%} of recent clicks are malformed, so "
                "their impressions are learnt as unclicked. The log and `stream-ftrl check` say "
                "why. If they are no clicks, raise join.max_lost_clicks"
            )
    return None


def _clicks_miss_the_window(case: Case) -> str | None:
    return _slow_clicks(case, case.most_lost)


def _slow_clicks(case: Case, most: float) -> str | None:
    for fates in reversed(case.fates):  # the longest sample has seen the slowest clicks
        delays = fates.too_slow
        if not _is_too_many(len(delays), fates.positives, most):
            continue
        share = len(delays) / (len(delays) + fates.positives)
        if offset := zone_offset(delays):
            return (
                f"{share:.0%} of the clicks are dated {format_duration(offset)} after their "
                "impressions, as by a time zone. Write both times in UTC, or with their offsets"
            )
        return (
            f"{share:.0%} of the clicks come after join.window, "
            f"{format_duration(case.settings.join.window)}, so their impressions are learnt as "
            f"unclicked. Set join.window to {_enough_for(delays)}. If slower clicks are not meant "
            "to count, raise join.max_lost_clicks"
        )
    return None


def _clicks_arrive_too_late(case: Case) -> str | None:
    return _late_clicks(case, case.most_by_mistake)


def _late_clicks(case: Case, most: float) -> str | None:
    for fates in case.fates:
        lags = fates.too_late
        if _is_too_many(len(lags), fates.positives, most):
            return (
                f"{len(lags) / (len(lags) + fates.positives):.0%} of the clicks arrive after "
                "their impressions were learnt as unclicked, or are dated long before them. "
                + _grace_remedy(lags.clip(min=case.evidence.overdue_by))
            )
    return None


def _dropped_impressions_bias_the_rate(case: Case) -> str | None:
    for fates in case.fates:
        dropped = len(fates.dropped)
        if not (dropped and fates.positives):
            continue
        share = dropped / (dropped + fates.labelled)
        bias = fates.positives / (fates.positives + fates.dropped_clicks) / (1 - share)
        ratio = dropped / fates.labelled
        too_high = falls_short(fates.dropped_clicks, fates.positives * ratio, fates.positives)
        too_low = falls_short(fates.positives, fates.dropped_clicks / ratio, fates.dropped_clicks)
        if abs(bias - 1) > case.most_by_mistake and (too_high or too_low):
            return (
                f"{share:.0%} of the impressions are dropped as late or early, and they are not "
                f"clicked like the rest, so predictions would be about {abs(bias - 1):.0%} too "
                f"{'high' if too_high else 'low'}. {_grace_remedy(fates.dropped)}. "
                "A longer grace does not help if being late depends on being clicked"
            )
    return None


def _a_part_lacks_the_unmatched(case: Case) -> str | None:
    for window in case.windows:
        for part in _parts_that_lack(window, case):
            if part.is_sure:
                return (
                    f"{window.counts.unmatched:,.0f} recent clicks found no impression, and the "
                    f"impressions with {part.name()} lack about as many. "
                    + _why_unmatched(case).detail
                )
    return None


def _all_traffic_lacks_the_unmatched(case: Case) -> str | None:
    usual = case.usual
    if not usual:
        return None
    for counts, _ in reversed(case.windows):
        is_mended = counts.coverage >= (1 - case.most_by_mistake) * usual.coverage
        if is_mended and counts.clicks >= BEYOND_CHANCE:
            return None
        expected = usual.clicks * counts.impressions / usual.impressions
        lacking = expected - counts.clicks
        unmatched = counts.unmatched - usual.unmatched * counts.impressions / usual.impressions
        if (
            lacking > case.most_lost * expected
            and falls_short(counts.clicks, expected, usual.clicks)
            and _are_about_as_many(lacking, unmatched, _ABOUT)
        ):
            return (
                f"the share of clicks that find their impression has fallen from "
                f"{usual.coverage:.0%} to {counts.coverage:.0%}, and the click rate with it. "
                + _why_unmatched(case).detail
            )
    return None


def _workers_miss_clicks(case: Case) -> str | None:
    for counts, _ in case.windows:
        if case.evidence.own_clicks_only and _is_too_many(
            counts.unmatched, counts.clicks, case.most_lost
        ):
            return (
                f"only {counts.coverage:.0%} of recent clicks found their impression, and with "
                "join.copartitioned no worker looks in other partitions. Turn that off. If the "
                "others are stray clicks, raise join.max_lost_clicks"
            )
    return None


def _hardly_a_click_matches(case: Case) -> str | None:
    stats = case.evidence.stats
    if case.is_vouched or not case.windows:
        return None
    remedy = (
        "Check that clicks.id and impressions.id name the same thing, spelt the same way, and "
        f"that both times have one zone{case.unmatched_ids()}"
    )
    lost = stats.clicks["unmatched"] + stats.clicks["late"]
    if lost >= BEYOND_CHANCE and not stats.clicks["matched"]:
        return (
            f"none of {lost:,} clicks matches an impression, so every label is negative. {remedy}"
        )
    # The clicks of impressions that `where` leaves out cannot match.
    used = 1 - stats.impressions["filtered"] / max(sum(stats.impressions.values()), 1)
    least = case.settings.weights.gate.min_coverage * used
    counts = case.windows[0].counts
    if counts.unmatched >= BEYOND_CHANCE and counts.coverage < least:
        return (
            f"{counts.coverage:.1%} of recent clicks found their impression, and by "
            f"weights.gate.min_coverage {least:.1%} must. {remedy}"
        )
    return None


# The first that fires names the cause. None: it depends on why the clicks are unmatched.
RULES: dict[Callable[[Case], str | None], Cause | None] = {
    _files_are_unsorted: Cause.LATE_IMPRESSIONS,
    _clicks_are_the_impressions: Cause.SAME_INPUTS,
    _clicks_are_unreadable: Cause.MALFORMED_CLICKS,
    _clicks_miss_the_window: Cause.SLOW_CLICKS,
    _clicks_arrive_too_late: Cause.LATE_CLICKS,
    _dropped_impressions_bias_the_rate: Cause.LATE_IMPRESSIONS,
    _workers_miss_clicks: Cause.UNMATCHED_CLICKS,
    _a_part_lacks_the_unmatched: None,
    _all_traffic_lacks_the_unmatched: None,
    _hardly_a_click_matches: Cause.UNMATCHED_CLICKS,
}


def first_problem(case: Case) -> Problem | None:
    """Return what a worker has found, or else what the first rule that fires says."""
    found = (
        Problem(cause or _why_unmatched(case).reason, detail)
        for rule, cause in RULES.items()
        if (detail := rule(case))
    )
    return case.evidence.stats.reported or next(found, None)


def doubt(case: Case) -> str | None:
    """Return what more clicks must show before a first version, which may be served for long."""
    parts = case.windows and not case.is_vouched and _parts_that_lack(case.windows[0], case)
    if not parts:
        return None
    return f"more clicks must show whether the impressions with {parts[0].name()} lose theirs"


def suspicion(case: Case) -> Problem | None:
    """Return why more clicks than usual are unmatched, if they are. The labels may be right."""
    usual = case.usual
    if not usual:
        return None
    before = np.array([usual.clicks, usual.unmatched])
    for counts, _ in reversed(case.windows):
        now = np.array([counts.clicks, counts.unmatched])
        has_fallen = counts.coverage < (1 - _MANY_UNMATCHED) * usual.coverage
        if has_fallen and odds_surprise(now, before, np.ones(2)) >= CLEARLY:
            reason, remedy = _why_unmatched(case)
            return Problem(reason, f"a click rate has fallen as more clicks go unmatched. {remedy}")
    return None


def _parts_that_lack(window: Window, case: Case) -> list[Part]:
    """Return the parts that lack about as many clicks as are unmatched, if those are many."""
    counts = window.counts
    if 1 - counts.coverage <= _MANY_UNMATCHED or case.most_lost == 1:
        return []
    parts = window.unclicked_parts()
    return [p for p in parts if _are_about_as_many(p.lacking, counts.unmatched, _ABOUT_FOR_A_PART)]


def _why_unmatched(case: Case) -> Problem:
    """Return why many clicks are unmatched, with the remedy: they are late, or have wrong ids."""
    if remedy := _slow_clicks(case, _MANY_UNMATCHED):
        return Problem(Cause.SLOW_CLICKS, remedy)
    if remedy := _late_clicks(case, _MANY_UNMATCHED):
        return Problem(Cause.LATE_CLICKS, remedy)
    remedy = f"Mend the ids that the clicks carry{case.unmatched_ids()}"
    return Problem(Cause.UNMATCHED_CLICKS, remedy)


def _is_too_many(lost: float, kept: float, most: float) -> bool:
    """Whether over the share `most` are lost, and beyond chance over half of that."""
    if lost <= most * (lost + kept):
        return False
    return not most or falls_short(kept, lost * (2 / most - 1), lost)


def _are_about_as_many(one: float, other: float, factor: float) -> bool:
    return other / factor <= one <= other * factor


def _grace_remedy(lags: Ints) -> str:
    fixable = lags[lags <= DAY]  # more than that is a wrong clock
    grace = f"Set join.grace to {_enough_for(fixable)}" if len(fixable) else "Raise join.grace"
    return f"{grace}, or mend their producer's delay or clock"


def _enough_for(durations: Ints) -> str:
    """Return a round duration that nearly all of these are within."""
    needed = np.quantile(durations, _KEPT)
    unit = HOUR if needed > HOUR else MINUTE
    return format_duration(math.ceil(needed / unit) * unit)
