"""What each field is worth: the loss that an example would add without it."""

import numpy as np

from stream_ftrl.batches import Floats, LabelledRows
from stream_ftrl.kernels import inline, subroutine
from stream_ftrl.model import lanes
from stream_ftrl.model.index import ABSENT
from stream_ftrl.model.logit import bounded, interact, sigmoid
from stream_ftrl.model.table import Store
from stream_ftrl.model.tuning import LINEAR, UNKNOWN_FIELD
from stream_ftrl.model.workspace import Scratch

NO_PROBES = np.zeros(0, np.float32)
_PROBES = 2**16  # fields are left out of this many examples, then of every second, and so on


def probe_weights(before: int, weights: Floats) -> Floats:
    """What each example stands for, after `before` others. 0 for one that is not probed."""
    numbers = np.arange(before, before + len(weights))
    strides = 1 + numbers // _PROBES
    return np.where(numbers % strides, 0, strides * weights).astype(np.float32)


@inline
def is_probed(scratch: Scratch, example: int) -> bool:
    return len(scratch.probed) > 0 and scratch.probed[example] > 0


@subroutine
def leave_fields_out(
    store: Store,
    batch: LabelledRows,
    scratch: Scratch,
    example: int,
    count: int,
    linear: float,
) -> None:
    """Predict as a scorer would for an event that lacks the field, for each field in turn."""
    features, clicked = batch.features, batch.labels[example]
    terms, probes = scratch.terms, scratch.probes
    first, stop = features.starts[example], features.starts[example + 1]
    pairs, total = interact(store, terms, count)
    interacting, entry, vector, found = 0, first, 0, 0
    for each in range(first, stop):
        interacting += features.interacts[each]
    while entry < stop:
        field, number, own_linear, others = features.fields[entry], 0, 0.0, interacting
        rest, own_pairs = total, 0.0
        while entry < stop and features.fields[entry] == field:
            others -= features.interacts[entry]
            if scratch.rows[entry] != ABSENT:
                number = int(store.rows[scratch.rows[entry]].field)
                w = store.tuner.scales[number, LINEAR].value * terms[entry - first].w
                own_linear += w * features.values[entry]
                if scratch.vectors[entry] != ABSENT:
                    product = lanes.load(terms[vector].v) * terms[vector].x
                    rest, vector = rest - product, vector + 1
                    own_pairs += lanes.total(rest * product)
            entry += 1
        if number:
            logit = bounded(linear - own_linear + (pairs - own_pairs) / max(others, 1))
            probes[found].field, probes[found].wrong = number, -logit if clicked else logit
            found += 1
    prediction = np.float32(sigmoid(linear + pairs / max(interacting, 1)))
    whole = np.float32(prediction if clicked else 1 - prediction)
    _add_losses(scratch, found, whole, scratch.probed[example])


@inline
def _add_losses(scratch: Scratch, count: int, whole: np.float32, weight: float) -> None:
    """`whole` is the label's chance with all fields. Calls overlap only in loops this short."""
    probes = scratch.probes
    for at in range(count):
        probes[at].wrong = np.exp(probes[at].wrong)
    for at in range(count):
        added = np.log(whole * (np.float32(1) + probes[at].wrong))
        scratch.left_out[probes[at].field] += weight * added
    scratch.left_out[UNKNOWN_FIELD] += weight
