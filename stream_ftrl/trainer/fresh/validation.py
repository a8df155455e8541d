"""Delayed validation: early rows are kept until their exact labels come.

Those tell which clicks were early, and whether the layer did better than the model alone.

Both joins give an impression the same watermark, request and features, so a hash of those is its
fingerprint. Of the rows that meet in a cell, the highest fingerprint stays. So heavy traffic is
sampled, whatever its labels, and a row whose fingerprint is above its cell's was never there.
"""

import math
from typing import Any

import numpy as np

from stream_ftrl.batches import LabelledRows
from stream_ftrl.kernels import inline, mix64
from stream_ftrl.trainer.fresh.early_rates import STRETCHES

CELLS = 2048
"""For each stretch."""
CELL = np.dtype(
    [(name, "u4") for name in ("click_fingerprint", "clicks", "fingerprint")]
    + [(name, "f4") for name in ("weight", "alone", "served")]
)
VERDICT = np.dtype([(name, "f8") for name in ("gain", "squares", "loss", "late", "found")])
UNKNOWN = -1
_SIGMAS = 2.0
_FEW_CLICKS = 30


@inline
def forget_stretch(cells: Any, number: int) -> None:
    for at in range(CELLS):
        cell = cells[number % STRETCHES, at]
        cell.click_fingerprint = cell.fingerprint = 0


@inline
def cell_and_fingerprint(rows: LabelledRows, row: int) -> tuple[int, int]:
    """Return the row's cell among those of its stretch, and its fingerprint, which is never 0."""
    bits = mix64(np.uint64(rows.watermarks[row])) + rows.requests[row]
    for entry in range(rows.features.starts[row], rows.features.starts[row + 1]):
        bits += rows.features.keys[entry]
    bits = mix64(bits)
    return int(np.int64(bits % np.uint64(CELLS))), int(np.int64(bits >> np.uint64(32))) | 1


@inline
def keep_click(cell: Any, fingerprint: int) -> None:
    if fingerprint > cell.click_fingerprint:
        cell.click_fingerprint = fingerprint
        cell.clicks = 0
    cell.clicks += fingerprint == cell.click_fingerprint


@inline
def was_early(cell: Any, fingerprint: int) -> int:
    """Of an exact click: 1, 0 or UNKNOWN. An early click is matched only once."""
    if fingerprint < cell.click_fingerprint:
        return UNKNOWN
    if fingerprint > cell.click_fingerprint or not cell.clicks:
        return 0
    cell.clicks -= 1
    return 1


@inline
def keep_predictions(
    cell: Any, fingerprint: int, weight: float, alone: float, served: float
) -> None:
    """With 0 for `alone`, the row is no part of the verdict."""
    if fingerprint >= cell.fingerprint:
        cell.fingerprint = fingerprint
        cell.weight = weight
        cell.alone = alone
        cell.served = served


@inline
def judge(
    verdict: Any,
    cell: Any,
    fingerprint: int,
    clicked: bool,
    late: bool,
    weight: float,
    reach: float,
) -> None:
    """An early row stands for 1 / `reach` exact ones."""
    if late and fingerprint >= cell.fingerprint:
        # The early join sampled it as a negative. Those that it kept stand for all.
        verdict.late += 1
        verdict.found += cell.weight / reach if fingerprint == cell.fingerprint else 0.0
    elif clicked and fingerprint == cell.fingerprint:
        verdict.late -= 1 / reach - 1  # it stands for so many of those that were not early
    if fingerprint != cell.fingerprint or not cell.alone:
        return
    if late:
        weight = (
            cell.weight * (max(verdict.late, 0.0) + _FEW_CLICKS) / (verdict.found + _FEW_CLICKS)
        )
    elif not clicked:
        weight = max(weight, cell.weight)
    weight /= reach
    loss = weight * log_loss(cell.alone, clicked)
    gain = loss - weight * log_loss(cell.served, clicked)
    verdict.loss += loss
    verdict.gain += gain
    verdict.squares += gain * gain


@inline
def decay(verdict: Any, kept: float) -> None:
    """Scale the verdict's sums down to the share `kept`."""
    verdict.gain, verdict.loss = kept * verdict.gain, kept * verdict.loss
    verdict.late, verdict.found = kept * verdict.late, kept * verdict.found
    verdict.squares *= kept * kept


@inline
def proven_harm(verdict: Any) -> float:
    """The loss that the layer has added, beyond what chance explains."""
    return float(max(-verdict.gain - _SIGMAS * math.sqrt(verdict.squares), 0.0))


@inline
def log_loss(p: float, clicked: bool) -> float:
    return -math.log(max(p if clicked else 1 - p, 1e-12))
