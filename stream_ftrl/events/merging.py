"""Merges candidates over a context as JSON, object by object."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import TypeAlias

import msgspec

from stream_ftrl.events.faults import MAX_DEPTH

MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_Text: TypeAlias = bytes | msgspec.Raw
_Members: TypeAlias = dict[str, msgspec.Raw]
_Path: TypeAlias = tuple[str, ...]


def merged(context: bytes, candidate: bytes) -> bytes:
    return Underlay(context).under(candidate)


def empty_at(path: str) -> bytes:
    """An event with nothing but an empty object at this path."""
    event: object = {}
    for name in reversed(path.split(".") if path else []):
        event = {name: event}
    return msgspec.json.encode(event)


class Underlay:
    """A context, decoded once for all candidates. What is unsound is left for the scanner."""

    def __init__(self, text: _Text, depth: int = 0) -> None:
        self._size, self._depth = len(text), depth
        self._members = _members(text) if depth <= MAX_DEPTH else None
        self._objects: dict[str, Underlay] = {}

    def under(self, candidate: _Text) -> bytes:
        if self._members is None or (added := _members(candidate)) is None:
            return bytes(candidate)
        for name in added.keys() & self._members.keys():
            if _is_object(added[name]):
                added[name] = msgspec.Raw(self._inner(name).under(added[name]))
        return msgspec.json.encode(self._members | added)

    def batches(self, candidates: Mapping[int, bytes]) -> Iterator[tuple[list[int], set[_Path]]]:
        """The rows of each batch, and the members of the context that any of them replaces.

        A row needs a copy of the members that only others replace. A batch ends where those copies
        would outweigh another copy of the context.
        """
        alike = defaultdict(list)
        for row, candidate in candidates.items():
            alike[frozenset(self._replaced(candidate))].append(row)
        batch, contested, size, own = list[int](), set[tuple[_Path, int]](), 0, 0
        for replaced in sorted(alike, key=_weight):
            rows, weight = alike[replaced], _weight(replaced)
            size, own = size + _weight(replaced - contested), own + weight * len(rows)
            if size * (len(batch) + len(rows)) - own > self._size:
                yield batch, {path for path, _ in contested}
                batch, contested, size, own = [], set(), weight, weight * len(rows)
            batch += rows
            contested |= replaced
        yield batch, {path for path, _ in contested}

    def parted(self, paths: Collection[_Path]) -> tuple[bytes, bytes]:
        """The context without the members at these paths, and with them alone."""
        rest, taken, tails = dict(self._members or {}), {}, defaultdict(list)
        for path in paths:
            tails[path[0]].append(path[1:])
        for name, inner in tails.items():
            if all(inner):
                rest[name], taken[name] = map(msgspec.Raw, self._inner(name).parted(inner))
            else:
                taken[name] = rest.pop(name)
        return msgspec.json.encode(rest), msgspec.json.encode(taken)

    def _replaced(self, candidate: _Text, parent: _Path = ()) -> Iterator[tuple[_Path, int]]:
        """The path and the size of each member that the candidate replaces."""
        members, added = self._members or {}, _members(candidate) or {}
        for name in added.keys() & members.keys():
            if _is_object(added[name]) and self._inner(name)._members is not None:
                yield from self._inner(name)._replaced(added[name], (*parent, name))
            else:
                yield (*parent, name), len(name) + len(members[name]) + len('"":,')

    def _inner(self, name: str) -> "Underlay":
        if name not in self._objects:
            self._objects[name] = Underlay((self._members or {})[name], self._depth + 1)
        return self._objects[name]


def _members(text: _Text) -> _Members | None:
    try:
        return MEMBERS.decode(text)
    except (ValueError, RecursionError):
        return None


def _is_object(value: msgspec.Raw) -> bool:
    return memoryview(value)[0] == ord("{")


def _weight(members: Collection[tuple[_Path, int]]) -> int:
    return sum(size for _, size in members)
