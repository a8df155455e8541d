"""Delayed validation: early rows are kept until their exact labels come.

Those tell which clicks were early, and whether the layer did better than the model alone.

An impression has the same watermark, request and features with either label, so a hash of those is
its fingerprint. Of the rows that meet in a cell, the highest fingerprint stays. So heavy traffic is
sampled, whatever its labels, and a row whose fingerprint is above its cell's was never there.
"""

import math
from typing import Any

import numpy as np

from stream_ftrl.batches import Hashes, LabelledRows
from stream_ftrl.events.history import history_size
from stream_ftrl.kernels import inline, kernel, mix64, prefetch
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


def row_hashes(rows: LabelledRows) -> Hashes:
    """Return a hash of each row, less its label and its history, which change as time passes."""
    hashes = np.empty(rows.size, np.uint64)
    _hash_rows(rows, hashes)
    return hashes


@kernel
def _hash_rows(rows: LabelledRows, hashes: Hashes) -> None:
    for row in range(len(hashes)):
        bits = mix64(np.uint64(rows.watermarks[row])) + rows.requests[row]
        stop = rows.features.starts[row + 1] - history_size(rows.features, row)
        for entry in range(rows.features.starts[row], stop):
            bits += rows.features.keys[np.uint64(entry)]
        hashes[row] = mix64(bits)


@inline
def cell_and_fingerprint(bits: np.uint64) -> tuple[int, int]:
    """Return a row's cell among those of its stretch, and its fingerprint, which is never 0."""
    return int(np.int64(bits % np.uint64(CELLS))), int(np.int64(bits >> np.uint64(32))) | 1


@inline
def prefetch_cell(cells: Any, number: int, bits: np.uint64) -> None:
    """Start loading a row's cell in the stretch of this number."""
    at, _ = cell_and_fingerprint(bits)
    prefetch(cells, number % STRETCHES * CELLS + at)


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
    gain = weight * loss_saved(cell.alone, cell.served, clicked)
    verdict.loss -= weight * math.log(_likelihood(cell.alone, clicked))
    verdict.gain += gain
    verdict.squares += gain * gain


@inline
def decay(verdict: Any, kept: float) -> None:
    """Scale the verdict's sums down to the share `kept`."""
    verdict.gain *= kept
    verdict.loss *= kept
    verdict.late *= kept
    verdict.found *= kept
    verdict.squares *= kept * kept


@inline
def proven_harm(verdict: Any) -> float:
    """The loss that the layer has added, beyond what chance explains."""
    return float(max(-verdict.gain - _SIGMAS * math.sqrt(verdict.squares), 0.0))


@inline
def loss_saved(p: float, better: float, clicked: bool) -> float:
    """Return the log loss of p, less that of another prediction."""
    return math.log(_likelihood(better, clicked) / _likelihood(p, clicked))


@inline
def _likelihood(p: float, clicked: bool) -> float:
    return max(p if clicked else 1 - p, 1e-12)
