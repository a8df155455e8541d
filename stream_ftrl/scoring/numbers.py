"""Reads a formula's numbers, such as bids, from a scanned request."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bytes
from stream_ftrl.config.events import WHOLE_EVENT
from stream_ftrl.events.candidates import Scanned
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.paths import find_nth, packed
from stream_ftrl.events.scanner import ALIAS, ARRAY, NULL, NUMBER, STRING, Tape
from stream_ftrl.events.spelling import NOWHERE, decimal_of, new_text, to_float
from stream_ftrl.kernels import kernel, subroutine

_SOUND, _MISSING, _NULL, _NO_NUMBER, _NOT_FINITE = range(5)
_CAUSES = {
    _MISSING: "it has no {!r}, which the score needs",
    _NULL: "its {!r} is null or not finite",
    _NO_NUMBER: "its {!r} is not a number",
    _NOT_FINITE: "its {!r} is not finite",
}


def read_numbers(
    request: Scanned, names: Sequence[str], specs: Sequence[FeatureSpec]
) -> tuple[dict[str, NDArray[np.float64]], dict[int, str]]:
    """A column for each name, and by place the reason why a candidate lacks a number.

    A name is looked for at the top of the candidate, in its features, and in its item if it is a
    slate's. Then the same goes for the context.
    """
    slates = list(dict.fromkeys(spec.each for spec in specs if spec.each))
    objects = [*(spec.path for spec in specs if spec.path != WHOLE_EVENT), *slates]
    prefixes = ["", *(f"{path}." for path in dict.fromkeys(objects))]
    size, text, arrays = request.events.size, new_text(request.events.longest), packed(slates)
    columns, errors = {}, dict[int, str]()
    for name in names:
        values, faults = np.empty(size), np.empty(size, np.uint8)
        _read(request, packed([prefix + name for prefix in prefixes]), arrays, text, values, faults)
        columns[name] = values[1:]
        for place in np.flatnonzero(faults[1:]).tolist():
            errors.setdefault(place, _CAUSES[faults[place + 1]].format(name))
    return columns, errors


@kernel
def _read(
    request: Scanned,
    paths: Blobs,
    slates: Blobs,
    text: Bytes,
    values: NDArray[np.float64],
    faults: Bytes,
) -> None:
    data = request.events.data
    for record in range(len(values)):
        value, fault = math.nan, _MISSING
        if request.roots[record] != NOWHERE:
            tape = request.tape[request.roots[record] :]
            node = _first_found(data, tape, paths, slates, text)
            if node != NOWHERE:
                kind = tape[node].kind
                fault = _NULL if kind == NULL else _NO_NUMBER
                size = decimal_of(data, tape[node], text) if NUMBER <= kind <= STRING else 0
                if size:
                    value, fault = to_float(text, size), _NOT_FINITE
        if record and fault == _MISSING:
            value, fault = values[0], faults[0]
        values[record], faults[record] = value, _SOUND if math.isfinite(value) else fault


@subroutine
def _first_found(data: Bytes, tape: Tape, paths: Blobs, slates: Blobs, text: Bytes) -> int:
    """A slate of one item stands for that item meanwhile, as it does for a model."""
    array = found = NOWHERE
    for slate in range(len(slates.starts)):
        at = find_nth(data, tape, slates, slate, text)
        filled = at != NOWHERE and tape[at].kind == ARRAY and tape[at].after > at + 1
        if filled and tape[at + 1].after == tape[at].after:
            array = at
    node = tape[max(array, 0)]
    kind, start = node.kind, node.start
    if array != NOWHERE:
        node.kind, node.start = ALIAS, array + 1
    for path in range(len(paths.starts)):
        if found == NOWHERE:
            found = find_nth(data, tape, paths, path, text)
    node.kind, node.start = kind, start
    return found
