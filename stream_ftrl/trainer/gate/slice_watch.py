"""Holds the slices whose click rate has jumped, as in a flood of bots on one campaign.

A jump is held for one window. A flood, which is a very large rise, is held until the model is back
too, because the model remembers it for longer than the recent labels do. A jump amid the drift of
many other slices is not held.
"""

from typing import NamedTuple

import numpy as np
from msgspec import structs

from stream_ftrl.batches import Correction
from stream_ftrl.config.base import HOUR
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.snapshots.weights.log import Jump, Past, TrafficProfile
from stream_ftrl.trainer.gate.checks import ServedVersion
from stream_ftrl.trainer.gate.recent_examples import (
    Column,
    LabelSample,
    RecentBatch,
    moved_by,
    odds_apart,
    predict_all,
    progressive_of,
    scales,
)
from stream_ftrl.trainer.gate.slice_jumps import ALL, JUMP, SliceJumps

_FLOOD, _FAR, _NEAR = 5.0, 3.0, 1.25  # factors between odds
_KNOWN_CLICKS = 10
_MOST_ROUNDS = 50  # each is a pass over the recent examples
_LONGEST_ABSENCE = 24 * HOUR


class SliceFindings(NamedTuple):
    past: Past
    jumps: dict[int, Jump]
    held: dict[int, float]
    """By key: what must be added to its linear weight, to keep its rate."""
    others: list[RecentBatch]
    """The recent examples without the slices that have jumped."""
    shift: float = 0.0
    """What must be added to the bias, to calibrate the version on the `others`."""

    def restrain(self, fresh: Correction) -> Correction:
        """The fresh layer meets a flood long before the gate does."""
        all_clicks, all_others = self.past.get(ALL, (0, 0))
        known = [  # all but those that may be new and still rising
            key
            for key, (clicks, others) in self.past.items()
            if clicks >= _KNOWN_CLICKS or clicks * all_others <= others * all_clicks
        ]
        steady, jumped = (
            np.isin(fresh.keys, np.fromiter(keys, np.uint64)) for keys in (known, self.jumps)
        )
        most = np.where(steady, JUMP, np.inf)
        values = fresh.values.clip(-most, most).astype(np.float32)
        return Correction(fresh.keys[~jumped], values[~jumped])


def watch_slices(
    candidate: Predictor,
    served_version: ServedVersion | None,
    batches: list[RecentBatch],
    now: int,
    window: int,
) -> SliceFindings:
    usual = served_version.traffic if served_version else TrafficProfile()
    if not batches:
        return SliceFindings(usual.past, usual.jumps, usual.held, batches)
    whole = LabelSample.of(batches)
    if not served_version:
        past = SliceJumps(batches, np.full(len(whole.labels), whole.click_rate), {}, 0).past()
        return SliceFindings(past, {}, {}, batches)
    served = predict_all(served_version.predictor, served_version.rows_of(batches))
    test = SliceJumps(batches, served, usual.past, served_version.learnt)
    values = {key: test.counts.values_of(key) for key in {*usual.jumps, *usual.held}}
    jumps = dict(usual.jumps)
    for key in values.keys() - jumps.keys():  # the first release stored only the correction
        if (rows := values[key] > 0).any():
            jumps[key] = Jump(now, whole.only(rows).mean(served[rows]), flood=True)
    if values:
        test.leave_out(np.sum(list(values.values()), axis=0) > 0)
    set_aside = {key: usual.past[key] for key in values if key in usual.past}
    for _ in range(_MOST_ROUNDS):
        if not (cause := test.strongest()):
            break
        test.leave_out((own := test.counts.values_of(cause.key)) > 0)
        set_aside[cause.key] = cause.past
        if cause.jumped:
            values[cause.key], jumps[cause.key] = own, Jump(now, cause.past[0] / sum(cause.past))
    past = test.past() | set_aside
    if any(now - jump.since < window for jump in jumps.values()) and test.is_drifting():
        jumps = {key: jump for key, jump in jumps.items() if now - jump.since >= window}
        past = {key: past[key] for key in jumps if key in past}
    absent = {
        key: usual.held.get(key, 0.0)
        for key, own in values.items()
        if not own.any() and _outlasts_absence(usual.jumps.get(key), now, window)
    }
    found_so_far = SliceFindings(past, {k: jumps[k] for k in absent if k in jumps}, absent, batches)
    present = {key: (jump, values[key]) for key, jump in jumps.items() if values[key].any()}
    return _hold(found_so_far, present, candidate, now, window) if present else found_so_far


def _outlasts_absence(jump: Jump | None, now: int, window: int) -> bool:
    """A flooded campaign may be paused, and the model still has the flood when it comes back."""
    return not jump or now - jump.since < (_LONGEST_ABSENCE if jump.flood else window)


def _hold(
    found: SliceFindings,
    present: dict[int, tuple[Jump, Column]],
    candidate: Predictor,
    now: int,
    window: int,
) -> SliceFindings:
    batches, jumps, held = found.others, dict(found.jumps), dict(found.held)
    whole = LabelSample.of(batches)
    ours = predict_all(candidate, [batch.rows.features for batch in batches])
    kept, lasting = np.ones(len(ours), np.bool_), []
    for key, (jump, values) in present.items():
        rows = values > 0
        if still := _reviewed(jump, whole.only(rows), ours[rows], now - jump.since < window):
            jumps[key], kept[rows] = still, False
            lasting.append((key, rows, values[rows]))
    # Bias calibration aims at all the clicks, the flood's too.
    rest, shift = whole.only(kept), 0.0
    if lasting and rest.labels.any():
        ours = moved_by(ours, rest.optimism(ours[kept], progressive_of(batches)[kept]))
        shift = rest.offset_to(rest.click_rate, ours[kept])
    ours = moved_by(ours, shift)
    for key, rows, values in lasting:
        held[key] = whole.only(rows).offset_to(jumps[key].rate, ours[rows], values)
        ours[rows] = moved_by(ours[rows], held[key] * values)  # another slice may have these rows
    starts = np.cumsum([batch.rows.size for batch in batches])[:-1]
    parts = zip(batches, np.split(kept, starts), strict=True)
    others = [batch.only(own) for batch, own in parts if own.any()]
    return SliceFindings(found.past, jumps, held, others, shift)


def _reviewed(jump: Jump, sample: LabelSample, ours: Column, young: bool) -> Jump | None:
    """None once the slice may be served as the model has it."""
    size, usual = len(ours), np.full(len(ours), jump.rate)
    spans = [(sample.newest(n), slice(-n, None)) for n in {size, *scales(size)}]
    if young or jump.flood:
        factor = _FAR if jump.flood else _FLOOD
        if any(
            labels.click_rate > jump.rate and labels.is_miscalibrated(usual[rows], factor)
            for labels, rows in spans
        ):
            return structs.replace(jump, flood=True)
    if not jump.flood:
        return jump if young else None
    # The rate that is held may have aged, so it is enough that the labels bear the model out.
    apart = odds_apart(sample.mean(ours), jump.rate)
    borne_out = sample.labels.sum() >= 5 * _KNOWN_CLICKS and not any(
        labels.is_miscalibrated(ours[rows], _NEAR) for labels, rows in spans
    )
    return None if apart < (_FAR if borne_out else _NEAR) else jump
