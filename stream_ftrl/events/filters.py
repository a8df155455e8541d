"""`where`: which events count. Values are compared by their hashes, as categories are."""

from contextlib import suppress
from decimal import Context, Decimal
from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Bytes, Hashes, Ints
from stream_ftrl.config.events import EventSettings, as_tuple
from stream_ftrl.events.canonical import NOWHERE, hash_value
from stream_ftrl.events.paths import find_nth, packed
from stream_ftrl.events.scanner import ARRAY, NULL, Tape
from stream_ftrl.events.xxh64 import NO_SEED, hash_text
from stream_ftrl.kernels import inline, subroutine


class Filter(NamedTuple):
    paths: Blobs
    negated: Bools
    starts: Ints
    """Condition i has the values from `starts[i]` to `starts[i + 1]`."""
    values: Hashes

    @classmethod
    def of(cls, settings: EventSettings) -> Self:
        tests = list(settings.where.values())
        listed = [
            as_tuple(test.get("not", ()) if isinstance(test, dict) else test) for test in tests
        ]
        values = [[hash_text(s) for text in texts for s in _spellings(text)] for texts in listed]
        return cls(
            packed(list(settings.where)),
            np.array([isinstance(test, dict) for test in tests], np.bool_),
            np.cumsum([0, *map(len, values)]),
            np.array([value for each in values for value in each], np.uint64),
        )


def _spellings(text: str) -> set[str]:
    """Settings keep scalars as text, so `7.0` and `True` may stand for a number and a boolean."""
    spellings = {text, text.lower() if text in ("True", "False") else text}
    with suppress(ArithmeticError):
        if "." in text and abs((number := Decimal(text)).adjusted()) < 400:
            spellings.add(f"{number.normalize(Context(prec=999)):f}")
    return spellings


@subroutine
def passes(where: Filter, data: Bytes, tape: Tape, text: Bytes) -> bool:
    """An array passes as a list of categories does: by any of its items."""
    for number in range(len(where.negated)):
        at, listed = find_nth(data, tape, where.paths, number, text), False
        if at != NOWHERE:
            item, stop = (at + 1 if tape[at].kind == ARRAY else at), tape[at].after
            while item < stop:
                listed |= _is_listed(where, number, data, tape[item], text)
                item = tape[item].after
        if listed == where.negated[number]:
            return False
    return True


@inline
def _is_listed(where: Filter, number: int, data: Bytes, node: Any, text: Bytes) -> bool:
    if not NULL < node.kind < ARRAY:
        return False
    value, listed = hash_value(data, node, text, NO_SEED), False
    for at in range(where.starts[number], where.starts[number + 1]):
        listed |= where.values[at] == value
    return listed
