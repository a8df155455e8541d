"""Follows a path into a column of structs, maps, lists or JSON. The events' scanner reads JSON."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_ftrl.batches import Blobs, Bytes, Ints
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.canonical import unescape
from stream_ftrl.events.scanner import ARRAY, NULL, OBJECT, STRING, Tape, new_tape, scan
from stream_ftrl.kernels import copy_bytes, kernel
from stream_ftrl.tables import columns
from stream_ftrl.tables.columns import Array, Column, Kind, blobs_of, is_set, json_of

_ELEMENT = re.compile(r"\[(\d+)\]|\.(\d+)(?=[.[]|$)|\[([^]=]+)=([^]]*)\]")


class Match(NamedTuple):
    name: str
    rest: str
    """What is left of the path, from its dot or bracket on."""


@lru_cache(2**14)
def starts_of(path: str) -> tuple[str, ...]:
    """Return the path and its parents, longest first."""
    return path, *reversed([path[: step.start()] for step in re.finditer(r"[.[]", path)])


def match_among(names: Collection[str], path: str) -> Match | None:
    """Return the longest name that the path starts with. Only if none does is case ignored."""
    for start in starts_of(path):
        if start in names:
            return Match(start, path[len(start) :])
    for start in starts_of(path):
        similar = [name for name in names if name.lower() == start.lower()]
        if len(similar) > 1:
            raise SettingsError(
                f"the table has no column {start!r}, and both {similar[0]!r} and {similar[1]!r} "
                "differ from it only in case. Rename the one that is meant."
            )
        if similar:
            return Match(similar[0], path[len(start) :])
    return None


class Members(NamedTuple):
    """The members of each row's object, or the elements of its array, one row after another."""

    offsets: Ints
    keys: Array
    """Dictionary-encoded."""
    values: Column
    parse_errors: Bytes

    @property
    def rows(self) -> Ints:
        return np.arange(len(self.parse_errors)).repeat(np.diff(self.offsets))

    @property
    def names(self) -> list[str]:
        return list(self.keys.dictionary.to_pylist())

    def named(self, names: Collection[str]) -> dict[str, Column]:
        """Return a column for each of these names that some row has."""
        found = [name for name in self.names if name in names]
        codes = pc.index_in(self.keys, pa.array(found, columns.TEXT)).fill_null(len(found))
        places = np.full((len(found) + 1, len(self.parse_errors)), -1)  # the last is for all others
        places[codes.to_numpy(), self.rows] = np.arange(len(codes))
        return {name: self.values.take(places[code]) for code, name in enumerate(found)}

    def first(self, chosen: Ints) -> Column:
        """Return each row's first of the chosen members."""
        places = np.full(len(self.parse_errors), -1)
        places[self.rows[chosen][::-1]] = chosen[::-1]
        return self.values.take(places)


def members(column: Column, of: int = OBJECT) -> Members:
    # The scanner reads only objects, so each value is put in one.
    return scanned(blobs_of(columns.objects({"": column}, len(column.values))), 1, of)


def scanned(records: Blobs, node: int = 0, of: int = OBJECT) -> Members:
    """Return the members of a node of each record, where it is the kind that `of` says."""
    size = int(records.lengths.sum())
    out = np.empty(size, np.uint8)
    bounds = np.zeros(size + 1, np.int64)
    offsets = np.zeros(records.size + 1, np.int64)
    parse_errors = np.empty(records.size, np.uint8)
    _copy_members(records, node, of, new_tape(records.longest), out, bounds, offsets, parse_errors)
    bounds = bounds[: 2 * offsets[-1] + 1]
    texts = Column(columns.texts_of(out, bounds), Kind.JSON)
    keys = np.arange(0, len(bounds) - 1, 2)
    values = texts.take(np.where(bounds[keys + 1] < bounds[keys + 2], keys + 1, -1))
    return Members(offsets, texts.take(keys).values.dictionary_encode(), values, parse_errors)


@kernel
def _copy_members(
    records: Blobs,
    root: int,
    of: int,
    tape: Tape,
    out: Bytes,
    bounds: Ints,
    offsets: Ints,
    parse_errors: Bytes,
) -> None:
    """Copy each member's key and then its JSON, which is left empty for a null."""
    data = records.data
    count = 0
    size = 0
    for row in range(len(parse_errors)):
        parse_errors[row] = scan(data, records.starts[row], records.ends[row], tape)
        is_container = not parse_errors[row] and tape[0].after > root and tape[root].kind == of
        at = root + 1
        while is_container and at < tape[root].after:
            node = tape[at]
            if of == OBJECT:
                size = unescape(data, node.name_start, node.name_end, out, size)
            bounds[2 * count + 1] = size
            if node.kind != NULL:
                quote = node.kind == STRING
                size = copy_bytes(data, node.start - quote, node.end + quote, out, size)
            bounds[2 * count + 2] = size
            count += 1
            at = node.after
        offsets[row + 1] = count


def _member(column: Column, path: str) -> tuple[Match, Column] | None:
    """Return the member that a path starts with. A struct's keeps its type."""
    if pa.types.is_struct(column.values.type):
        fields = columns.fields_of(column.values)
        found = match_among(fields, path)
        return found and (found, fields[found.name])
    inner = members(column)
    found = match_among(inner.names, path)
    return found and (found, inner.named([found.name])[found.name])


def follow(column: Column, path: str) -> Column:
    """Return the values at a path, which starts with a dot or a bracket."""
    if not path:
        return column
    if path[0] == "." and (found := _member(column, path[1:])):
        match, inner = found
        return follow(inner, match.rest)
    if not (step := _ELEMENT.match(path)):
        return Column(pa.nulls(len(column.values)))
    elements = members(column, ARRAY)
    if index := step[1] or step[2]:
        chosen = np.arange(len(elements.keys)) - elements.offsets[elements.rows] == int(index)
    else:
        chosen = is_set(pc.equal(columns.text_of(follow(elements.values, f".{step[3]}")), step[4]))
    return follow(elements.first(np.flatnonzero(chosen)), path[step.end() :])


def without(column: Column, path: str) -> Column:
    """Return objects without the member at a path. A path into an array takes the whole array."""
    if path[:1] != ".":
        return Column(pa.nulls(len(column.values)))
    inner = members(column)
    if not (found := match_among(inner.names, path[1:])):
        texts = json_of(column)
        return Column(columns.only(texts, columns.matches(texts, r"\s*\{.*")), Kind.JSON)
    is_found = pc.equal(inner.keys, found.name)
    less = without(Column(columns.only(inner.values.values, is_found), Kind.JSON), found.rest)
    values = Column(pc.if_else(is_found, json_of(less), inner.values.values), Kind.JSON)
    keys = inner.keys.dictionary_decode()
    return Column(columns.maps(inner.offsets, keys, values, column.values), Kind.JSON)
