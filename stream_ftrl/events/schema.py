"""What the weights keep of the impressions' Avro or Protobuf schema.

The trainer reads each record as one JSON text. Each library writes its own JSON for the same
record, with other names, wrappers and spellings. This is what a scorer must know to undo those.
docs/formats.md says what each kind of type does to a request.
"""

from typing import Literal, TypeAlias

import msgspec

ROOT = ""
"""The name of the event's own type."""
SAME_RECORD = ""
"""As the field of an alias: the member is an object that holds more fields of the same record."""

Kind: TypeAlias = Literal[
    "record",
    "array",
    "map",
    "union",
    "enum",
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
    """The decimal places of a decimal or of a time, or the size of a UUID that is stored as bytes."""


Schema: TypeAlias = dict[str, Type]
"""The types by their names. Empty for JSON. A type that has one form, such as text, is left out."""
