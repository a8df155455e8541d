"""What each field is worth: the loss that an example would add without it."""

import numpy as np

from stream_ftrl.batches import Features, Floats, LabelledRows
from stream_ftrl.kernels import inline, subroutine
from stream_ftrl.model import lanes
from stream_ftrl.model.index import ABSENT
from stream_ftrl.model.lanes import Lanes
from stream_ftrl.model.logit import bounded, interact, sigmoid
from stream_ftrl.model.table import Store
from stream_ftrl.model.tuning import LINEAR, UNKNOWN_FIELD
from stream_ftrl.model.workspace import Scratch, entries_of, slots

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
    pairs, total = interact(store, terms, count)
    interacting = 0
    for entry in entries_of(features, example):
        interacting += features.interacts[entry]
    found = _take_shares(store, features, scratch, example, total)
    for at in slots(found):
        probe = probes[at]
        rest = (pairs - probe.pairs) / max(interacting - probe.interacting, 1)
        logit = bounded(linear - probe.linear + rest)
        probe.wrong = -logit if clicked else logit
    prediction = np.float32(sigmoid(linear + pairs / max(interacting, 1)))
    whole = np.float32(prediction if clicked else 1 - prediction)
    _add_losses(scratch, found, whole, scratch.probed[example])


@inline
def _take_shares(
    store: Store, features: Features, scratch: Scratch, example: int, total: Lanes
) -> int:
    """Fill a probe for each field that the model knows a value of, and return how many."""
    terms, last = scratch.terms, np.uint64(features.starts[example + 1] - 1)
    vector, found = 0, 0
    number, interacting, linear, pairs, rest = 0, 0, 0.0, 0.0, total
    for slot, entry in enumerate(entries_of(features, example)):
        interacting += features.interacts[entry]
        if scratch.rows[entry] != ABSENT:
            number = int(store.rows[np.uint32(scratch.rows[entry])].field)
            w = store.tuner.scales[np.uint8(number), LINEAR].value * terms[np.uint64(slot)].w
            linear += w * features.values[entry]
            if scratch.vectors[entry] != ABSENT:
                term = terms[np.uint64(vector)]
                product = lanes.load(term.v) * term.x
                rest, vector = rest - product, vector + 1
                pairs += lanes.total(rest * product)
        if entry == last or features.fields[entry + np.uint64(1)] != features.fields[entry]:
            probe = scratch.probes[np.uint64(found)]
            probe.field, probe.interacting = number, interacting
            probe.linear, probe.pairs = linear, pairs
            found += number != UNKNOWN_FIELD
            number, interacting, linear, pairs, rest = 0, 0, 0.0, 0.0, total
    return found


@inline
def _add_losses(scratch: Scratch, count: int, whole: np.float32, weight: float) -> None:
    """`whole` is the label's chance with all fields. Calls overlap only in loops this short."""
    probes = scratch.probes
    for at in slots(count):
        probes[at].wrong = np.exp(probes[at].wrong)
    for at in slots(count):
        added = np.log(whole * (np.float32(1) + probes[at].wrong))
        scratch.left_out[probes[at].field] += weight * added
    scratch.left_out[UNKNOWN_FIELD] += weight
