"""Reads a formula's numbers, such as bids, from a request.

A name is looked for at the top of the candidate, in its features, and in its item if it is a
slate's. Then the same goes for the context.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bytes
from stream_ftrl.config.events import prefix_of
from stream_ftrl.events.candidates import Scanned
from stream_ftrl.events.canonical import NOWHERE, decimal_of, new_text, to_float
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.paths import find_nth, packed
from stream_ftrl.events.scanner import ALIAS, ARRAY, NULL, NUMBER, STRING, Tape
from stream_ftrl.kernels import kernel, subroutine

Numbers: TypeAlias = dict[str, NDArray[np.float64]]

# What came of reading one of a formula's numbers.
_VALID, _MISSING, _NULL, _NO_NUMBER, _NOT_FINITE = range(5)
_CAUSES = {
    _MISSING: "it has no {!r}, which the score needs",
    _NULL: "its {!r} is null or not finite",
    _NO_NUMBER: "its {!r} is not a number",
    _NOT_FINITE: "its {!r} is not finite",
}


def read_numbers(
    request: Scanned, names: Sequence[str], specs: Sequence[FeatureSpec]
) -> tuple[Numbers, dict[int, str]]:
    """Return a column for each name, and by index the reason why a candidate lacks a number.

    Like a candidate's index, a column leaves out the first context.
    """
    columns: Numbers = {}
    errors: dict[int, str] = {}
    features = tuple(spec.path for spec in specs)
    slates = tuple(spec.each for spec in specs if spec.each)
    for name in names:
        values = np.empty(request.events.size)
        outcomes = np.empty(request.events.size, np.uint8)
        text = new_text(len(request.events.data))
        _read(request, *_paths(name, features, slates), text, values, outcomes)
        columns[name] = values[1:]
        for index in outcomes[1:].nonzero()[0].tolist():
            errors.setdefault(index, _CAUSES[outcomes[index + 1]].format(name))
    return columns, errors


@lru_cache
def _paths(name: str, features: tuple[str, ...], slates: tuple[str, ...]) -> tuple[Blobs, Blobs]:
    """Return the paths at which a number is looked for, in order, and those of the slates."""
    prefixes = dict.fromkeys(["", *map(prefix_of, features + slates)])
    return packed([prefix + name for prefix in prefixes]), packed(list(dict.fromkeys(slates)))


@kernel
def _read(
    request: Scanned,
    paths: Blobs,
    slates: Blobs,
    text: Bytes,
    values: NDArray[np.float64],
    outcomes: Bytes,
) -> None:
    """Read one number of each event. A context's own outcome is no error, and counts as valid."""
    data = request.events.data
    of_context = math.nan, _MISSING
    for record in range(len(values)):
        value, outcome = math.nan, _MISSING
        if request.roots[record] != NOWHERE:
            tape = request.tape[request.roots[record] :]
            node = _first_found(data, tape, paths, slates, text)
            if node != NOWHERE:
                kind = tape[node].kind
                outcome = _NULL if kind == NULL else _NO_NUMBER
                size = decimal_of(data, tape[node], text) if NUMBER <= kind <= STRING else 0
                if size:
                    value, outcome = to_float(text, size), _NOT_FINITE
        if request.is_context[record]:
            of_context = value, outcome
        elif outcome == _MISSING:
            value, outcome = of_context
        values[record] = value
        outcomes[record] = _VALID if math.isfinite(value) or request.is_context[record] else outcome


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
