"""What the weights keep of the impressions' Avro or Protobuf schema.

The trainer reads each record as one JSON text. Each library writes its own JSON for the same
record, with other names, wrappers and spellings. This is what a scorer must know to undo those.
docs/formats.md says what each kind of type does to a request.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

import msgspec

from stream_ftrl.events.paths import member_names

ROOT = ""
"""The name of the event's own type."""
SAME_RECORD = ""
"""As the field of an alias: the member is an object that holds more fields of the same record.

Those have aliases too, such as `ext.zone`.
"""

Kind: TypeAlias = Literal[
    "record",
    "array",
    "map",
    "union",
    "enum",
    "null",
    "boolean",
    "float",
    "double",
    "base64",
    "latin1",
    "decimal",
    "uuid",
    "duration",
    "date",
    "time",
    "timestamp",
    "local-timestamp",
]


class Type(msgspec.Struct, frozen=True, omit_defaults=True):
    """One type of a schema. It refers to the others by their names."""

    kind: Kind
    members: dict[str, str] = {}
    """The types of a record's fields or a union's branches, or by number an enum's symbols."""
    items: str | None = None
    """The type of an array's or a map's values, or of a union's value that has no wrapper."""
    aliases: dict[str, str] = {}
    """A record's fields, by their other names."""
    defaults: dict[str, bool | int | str] = {}
    """What the trainer reads in a record's field that was not set, unless that is nothing."""
    scale: int = 0
    """The decimal places of a decimal or a time, or the size of a UUID that is held as bytes."""


Schema: TypeAlias = dict[str, Type]
"""The types by their names. Empty for JSON. A type that has one form, such as text, is left out."""


def default_at(schema: Schema, path: str) -> bool | int | str | None:
    """Return what the trainer reads at a path from the top of an event, where nothing was set."""
    steps = member_names(path)
    *_, holder = _holders(schema, steps)
    return None if holder is None else schema[holder].defaults.get(steps[-1])


def without_default(schema: Schema, path: str) -> Schema:
    """Return the schema with no default at a path. Other fields of the same type keep theirs."""
    types = dict(schema)

    def copied(name: str, steps: list[str]) -> str:
        """Add a copy of a type that lacks the default, and return its name."""
        if name not in types or not steps:
            return name
        own = types[name]
        step, *rest = steps
        if own.kind == "record" and step in own.members:
            members = own.members | {step: copied(own.members[step], rest)}
            defaults = {field: value for field, value in own.defaults.items() if field != step}
            own = msgspec.structs.replace(own, members=members, defaults=defaults)
        elif own.items:
            items = copied(own.items, rest if own.kind == "map" else steps)
            own = msgspec.structs.replace(own, items=items)
        copy = name if name == ROOT else f"{name} without {'.'.join(steps)}"
        types[copy] = own
        return copy

    copied(ROOT, member_names(path))
    return types


def names_along(schema: Schema, steps: Sequence[str]) -> list[list[str]]:
    """Return all the names that each step of a path may have in a request."""
    names = []
    for step, holder in zip(steps, _holders(schema, steps), strict=True):
        aliases = {} if holder is None else schema[holder].aliases
        names.append([step, *(alias for alias, field in aliases.items() if field == step)])
    return names


def value_type(schema: Schema, name: str | None) -> str | None:
    """Return the type of a value or of its items, whether or not it is optional or repeated."""
    while name in schema and schema[name].kind in ("array", "union"):
        name = schema[name].items
    return name if name in schema else None


def _holders(schema: Schema, steps: Sequence[str]) -> Iterator[str | None]:
    """Yield for each step the record or the map that it is a member of, if the schema has it."""
    holder = value_type(schema, ROOT)
    for step in steps:
        yield holder
        if holder is not None:
            own = schema[holder]
            holder = value_type(schema, own.items if own.kind == "map" else own.members.get(step))
