"""Applies the setting `where`, which says which events count.

Each condition has a path and a list of values. An event counts if it has a listed value at every
path, or for a `not`, none. Values are compared by the hashes of their canonical forms, as
categories are.
"""

from contextlib import suppress
from decimal import Context, Decimal
from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Bytes, Hashes, Ints
from stream_ftrl.config.events import EventSettings, as_tuple
from stream_ftrl.events.canonical import MAX_EXPONENT, NOWHERE, hash_value
from stream_ftrl.events.paths import find_nth, packed
from stream_ftrl.events.scanner import ARRAY, NULL, Tape
from stream_ftrl.events.xxh64 import NO_SEED, hash_text
from stream_ftrl.kernels import inline, subroutine


class Filter(NamedTuple):
    """The conditions, in the form that kernels read."""

    paths: Blobs
    negated: Bools
    starts: Ints
    """Condition i has the values from `starts[i]` to `starts[i + 1]`."""
    values: Hashes

    @classmethod
    def of(cls, settings: EventSettings) -> Self:
        negated = []
        starts = [0]
        values: list[int] = []
        for test in settings.where.values():
            negated.append(isinstance(test, dict))
            for text in as_tuple(test.get("not", ()) if isinstance(test, dict) else test):
                values += map(hash_text, _canonical_forms(text))
            starts.append(len(values))
        return cls(
            paths=packed(list(settings.where)),
            negated=np.array(negated, np.bool_),
            starts=np.array(starts, np.int64),
            values=np.array(values, np.uint64),
        )


def _canonical_forms(text: str) -> set[str]:
    """Return the canonical forms of the values that a setting may stand for.

    Settings keep scalars as text, so `7.0` and `True` may also mean a number and a boolean.
    """
    forms = {text}
    if text in ("True", "False"):
        forms.add(text.lower())
    if "." in text:
        with suppress(ArithmeticError):
            number = Decimal(text)
            if abs(number.adjusted()) < MAX_EXPONENT:
                forms.add(f"{number.normalize(Context(prec=999)):f}")
    return forms


@subroutine
def passes(where: Filter, data: Bytes, tape: Tape, text: Bytes) -> bool:
    """Return whether a scanned event meets every condition. An array matches by any item."""
    for number in range(len(where.negated)):
        at = find_nth(data, tape, where.paths, number, text)
        listed = False
        if at != NOWHERE:
            item = at + 1 if tape[at].kind == ARRAY else at
            while item < tape[at].after:
                listed |= _is_listed(where, number, data, tape[item], text)
                item = tape[item].after
        if listed == where.negated[number]:
            return False
    return True


@inline
def _is_listed(where: Filter, number: int, data: Bytes, node: Any, text: Bytes) -> bool:
    """Return whether a node is one of the values of condition `number`."""
    if not NULL < node.kind < ARRAY:
        return False
    value = hash_value(data, node, text, NO_SEED)
    listed = False
    for at in range(where.starts[number], where.starts[number + 1]):
        listed |= where.values[at] == value
    return listed
