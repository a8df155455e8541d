"""Applies the setting `where`, which says which events count.

Each condition has a path and a list of values. An event counts if it has a listed value at every
path, or for a `not`, none. Values are compared by the hashes of their canonical forms, as
categories are. A condition with bounds also needs a number within them. Numbers are compared digit
by digit, so no rounding moves one across a bound.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import Blobs, Bytes, Hashes
from stream_ftrl.config.events import BOUNDS, EventSettings, as_tuple, canonical_number
from stream_ftrl.events.canonical import NOWHERE, decimal_of, hash_value
from stream_ftrl.events.paths import find_nth, packed
from stream_ftrl.events.scanner import ARRAY, MINUS, NULL, POINT, Tape
from stream_ftrl.events.xxh64 import NO_SEED, hash_text
from stream_ftrl.kernels import inline, subroutine

_CONDITION = np.dtype(
    [
        ("first_value", "i8"),  # its part of the filter's `values`
        ("values_end", "i8"),
        ("negated", "?"),
        ("bounded", "?"),
    ],
    align=True,
)
_ABOVE, _AT_LEAST, _AT_MOST, _BELOW = range(len(BOUNDS))


class Filter(NamedTuple):
    """The conditions, in the form that kernels read."""

    paths: Blobs
    conditions: Any
    values: Hashes
    bounds: Blobs
    """For each condition, a plain decimal for each of `BOUNDS`. One that is not set is empty."""
    needs_a_field: bool
    """Whether an event without any field is left out."""

    @classmethod
    def of(cls, settings: EventSettings) -> Self:
        rows = []
        values: list[int] = []
        bounds = []
        for test in settings.where.values():
            negated = isinstance(test, dict)
            operators = test if isinstance(test, dict) else {}
            first_value = len(values)
            for text in as_tuple(test.get("not", ()) if isinstance(test, dict) else test):
                values += map(hash_text, _canonical_forms(text))
            own_bounds = [str(operators.get(name, "")) for name in BOUNDS]
            bounds += own_bounds
            rows.append((first_value, len(values), negated, any(own_bounds)))
        conditions = np.array(rows, _CONDITION)
        return cls(
            paths=packed(list(settings.where)),
            conditions=conditions,
            values=np.array(values, np.uint64),
            bounds=packed(bounds),
            needs_a_field=any(bounds) or not conditions["negated"].all(),
        )


def _canonical_forms(text: str) -> set[str]:
    """Return the canonical forms of the values that a setting may stand for.

    Settings keep scalars as text, so `7.0` and `True` may also mean a number and a boolean.
    """
    forms = {text}
    if text in ("True", "False"):
        forms.add(text.lower())
    if "." in text:
        forms.add(canonical_number(text) or text)
    return forms


@subroutine
def passes(where: Filter, data: Bytes, tape: Tape, text: Bytes) -> bool:
    """Return whether a scanned event meets every condition. An array matches by any item."""
    for number in range(len(where.conditions)):
        condition = where.conditions[number]
        at = find_nth(data, tape, where.paths, number, text)
        listed = False
        within = not condition.bounded
        if at != NOWHERE:
            item = at + 1 if tape[at].kind == ARRAY else at
            while item < tape[at].after:
                node = tape[item]
                if NULL < node.kind < ARRAY:
                    listed = listed or _is_listed(where.values, condition, data, node, text)
                    within = within or _is_within(where.bounds, number, data, node, text)
                item = node.after
        if listed == condition.negated or not within:
            return False
    return True


@inline
def _is_listed(values: Hashes, condition: Any, data: Bytes, node: Any, text: Bytes) -> bool:
    """Return whether a scalar is one of a condition's values."""
    value = hash_value(data, node, text, NO_SEED)
    listed = False
    for at in range(condition.first_value, condition.values_end):
        listed |= values[at] == value
    return listed


@subroutine
def _is_within(bounds: Blobs, number: int, data: Bytes, node: Any, text: Bytes) -> bool:
    """Return whether a scalar is a number within the bounds of condition `number`."""
    size = decimal_of(data, node, text)
    if not size:
        return False
    for bound in range(len(BOUNDS)):
        at = number * len(BOUNDS) + bound
        if bounds.ends[at] > bounds.starts[at]:
            order = _compare(text[:size], bounds.data[bounds.starts[at] : bounds.ends[at]])
            if order > 0 and bound in (_AT_MOST, _BELOW):
                return False
            if order < 0 and bound in (_ABOVE, _AT_LEAST):
                return False
            if order == 0 and bound in (_ABOVE, _BELOW):
                return False
    return True


@inline
def _compare(one: Bytes, other: Bytes) -> int:
    """Return a number with the sign of `one - other`, which are shortest plain decimals."""
    sign = -1 if one[0] == MINUS else 1
    if (one[0] == MINUS) != (other[0] == MINUS):
        return sign
    longer_by = _point(one) - _point(other)
    if longer_by:
        return sign * longer_by
    for at in range(min(len(one), len(other))):
        if one[at] != other[at]:
            return sign if one[at] > other[at] else -sign
    return sign * (len(one) - len(other))


@inline
def _point(decimal: Bytes) -> int:
    """Return where a plain decimal's whole part ends."""
    at = 0
    while at < len(decimal) and decimal[at] != POINT:
        at += 1
    return at
