"""The schema of the weights, as the arrays that `forms` walks.

A *member* is a record's field, a union's branch or an enum's symbol. One hash table finds them all,
by the hash of a name that is seeded with its type's number. Within an object such as `ext`, the
seed is higher by the count of types, so that nothing there passes for the record's own field.
"""

import re
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from stream_ftrl.batches import Bytes
from stream_ftrl.config.events import prefix_of
from stream_ftrl.events.schema import ROOT, SAME_RECORD, Schema, Type, value_type, without_default
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.kernels import inline
from stream_ftrl.serving.reading.scalar_forms import KINDS
from stream_ftrl.snapshots.weights.file import Header

PLAIN = -1
"""In place of a type's number: the value is copied as it is."""
UNKNOWN = -1
MORE_FIELDS = -2
"""In place of a member's number: there is none, or the name is an alias of `SAME_RECORD`."""

_TYPE = np.dtype(
    [
        ("kind", "i8"),
        ("scale", "i8"),
        ("items", "i8"),
        ("first", "i8"),  # its first member
        ("tracked", "i8"),  # how many of a record's fields have or hold defaults. They come first.
    ]
)
_MEMBER = np.dtype(
    [
        ("type", "i8"),
        ("start", "i8"),  # in `text`: a field's name and colon, or a symbol
        ("default", "i8"),  # then its default, if it has one
        ("end", "i8"),
    ]
)
_CELL = np.dtype([("name", "u8"), ("member", "i8")])


class FormTable(NamedTuple):
    """A schema for kernels."""

    types: Any
    members: Any
    by_name: Any
    """A `_CELL` for each name of each member, with linear probing."""
    text: Bytes
    root: int

    @classmethod
    def of(cls, header: Header) -> Self:
        schema = _as_needed(header)
        numbers = {name: number for number, name in enumerate(schema)}
        with_defaults = _holders_of_defaults(schema)
        types = []
        members: list[tuple[int, ...]] = []
        by_name: dict[int, int] = {}
        text = bytearray()
        for number, own in enumerate(schema.values()):
            first = len(members)
            tracked = [
                name
                for name, inner in own.members.items()
                if own.kind == "record"
                and (name in own.defaults or value_type(schema, inner) in with_defaults)
            ]
            items = numbers.get(own.items, PLAIN) if own.items else PLAIN
            types.append((KINDS.index(own.kind), own.scale, items, first, len(tracked)))

            names = {
                name: first + at for at, name in enumerate(dict.fromkeys([*tracked, *own.members]))
            }
            for name in names:
                inner = own.members[name]
                start = len(text)
                text += _json(inner) if own.kind == "enum" else _json(name) + b":"
                default = len(text)
                text += _json(own.defaults[name]) if name in own.defaults else b""
                members.append((numbers.get(inner, PLAIN), start, default, len(text)))
            by_name |= _hashed_names(own, names, number, len(schema))
        return cls(
            types=np.array(types, _TYPE),
            members=np.array(members, _MEMBER),
            by_name=_hash_table(by_name),
            text=np.frombuffer(bytes(text), np.uint8),
            root=numbers.get(ROOT, PLAIN),
        )


_json = msgspec.json.encode


def _hashed_names(own: Type, members: dict[str, int], number: int, types: int) -> dict[int, int]:
    """Return a type's members by the hashes of all their names. It is `number` of all `types`."""
    by_name = {}
    for alias, name in own.aliases.items():
        outer, _, inner = alias.partition(".")
        member = MORE_FIELDS if name == SAME_RECORD else members.get(name, UNKNOWN)
        if inner and own.aliases.get(outer) == SAME_RECORD:
            by_name[hash_text(inner, types + number)] = member
        else:
            by_name[hash_text(alias, number)] = member
    return by_name | {hash_text(name, number): member for name, member in members.items()}


def _as_needed(header: Header) -> Schema:
    """Return the schema without the types and defaults of the fields that the model does not read.

    It goes by a field's own name alone, so it may keep some more. A position that scorers fill in
    has no default.
    """
    spec = header.spec
    paths = [spec.path, spec.each or "", *spec.id, *spec.inputs]
    steps = {step for path in paths for step in re.split(r"[.\[\]=]", path)}
    schema = header.schema
    for position in header.first_places:
        schema = without_default(schema, prefix_of(spec.path) + position)
    needed = dict(schema)
    for name, own in schema.items():
        if own.kind == "record":
            read = {f for f in own.members if spec.takes_others or steps.issuperset(f.split("."))}
            needed[name] = msgspec.structs.replace(
                own,
                members={
                    field: inner if field in read else "?" for field, inner in own.members.items()
                },
                defaults={field: value for field, value in own.defaults.items() if field in read},
            )
    return needed


def _holders_of_defaults(schema: Schema) -> set[str]:
    """Return the records that have a default, or hold a record that does."""
    inner_types = {
        name: {value_type(schema, inner) for inner in own.members.values()}
        for name, own in schema.items()
        if own.kind == "record"
    }
    found = {name for name in inner_types if schema[name].defaults}
    while more := {name for name, inner in inner_types.items() if inner & found} - found:
        found |= more
    return found


def _hash_table(members: dict[int, int]) -> Any:
    size = 4 << len(members).bit_length()
    cells = [(0, UNKNOWN)] * size
    for name, member in members.items():
        at = name % size
        while cells[at][0]:
            at = (at + 1) % size
        cells[at] = name, member
    return np.array(cells, _CELL)


@inline
def member_named(table: FormTable, name: np.uint64) -> int:
    """Return the number of the member whose name has this hash, or else `UNKNOWN`."""
    mask = np.uint64(len(table.by_name) - 1)
    at = name
    while table.by_name[at & mask].name and table.by_name[at & mask].name != name:
        at += np.uint64(1)
    return int(table.by_name[at & mask].member)
