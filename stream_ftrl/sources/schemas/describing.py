"""From Avro and Protobuf schemas to the `Schema` that the weights carry.

A type with a name of its own keeps its full name. The name of any other says all there is to know
of it, with signs that neither format allows in a name. So several schemas can share one map.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from stream_ftrl.events.schema import ROOT, SAME_RECORD, Kind, Schema, Type

PLAIN = "-"
"""The name of every type that has one form, such as text. It is not in the map."""

_EXT = "ext"
"""The object in which OpenRTB's JSON has a message's extensions, or their fields."""

_AVRO_KINDS: dict[str, Kind] = {
    "float": "float",
    "double": "double",
    "bytes": "latin1",
    "fixed": "latin1",
}
_AVRO_LOGICAL = {
    ("string", "uuid"): Type("uuid"),
    ("int", "date"): Type("date"),
    ("int", "time-millis"): Type("time", scale=3),
    ("long", "time-micros"): Type("time", scale=6),
    ("long", "timestamp-millis"): Type("timestamp", scale=3),
    ("long", "timestamp-micros"): Type("timestamp", scale=6),
    ("long", "local-timestamp-millis"): Type("local-timestamp", scale=3),
    ("long", "local-timestamp-micros"): Type("local-timestamp", scale=6),
}
_AVRO_PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")

# By their numbers in descriptor.proto, since Avro's users need not have Protobuf installed.
_DOUBLE, _FLOAT, _BOOL, _STRING, _BYTES = 1, 2, 8, 9, 12
_PROTOBUF_KINDS: dict[int, Kind] = {
    _DOUBLE: "double",
    _FLOAT: "float",
    _BOOL: "boolean",
    _BYTES: "base64",
}
_ZEROS: dict[int, bool | int | str] = {_BOOL: False, _STRING: "", _BYTES: ""}
_WRAPPED = ("Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes")
_WRAPPERS = {f"google.protobuf.{name}Value" for name in _WRAPPED}
_ONE_FORM = ("Duration", "FieldMask", "ListValue", "Struct", "Timestamp", "Value")
_AS_THEY_ARE = {f"google.protobuf.{name}" for name in _ONE_FORM}
_ANY = "google.protobuf.Any"
BARE_MESSAGES = {_ANY, *_WRAPPERS, *_AS_THEY_ARE}
"""The well-known types that Protobuf's JSON does not write as an object of their fields."""


class Description(msgspec.Struct, frozen=True):
    """The types of one registered schema, and the name of its records' own."""

    root: str
    types: Schema
    id: int | None = None
    """The schema's id in the registry. None if its records have a GUID."""


class SeenSchemas:
    """The schemas that valid impressions have had."""

    def __init__(self) -> None:
        self.descriptions: list[Description] = []
        """The newest of each root, from the oldest to the newest."""
        self.schema: Schema = {}
        self._added: list[Description] = []

    def add(self, new: Description) -> None:
        """Take in a schema. It is the newest, unless it is known or another's id is higher."""
        if new in self._added:
            return
        self._added.append(new)
        place = len(self.descriptions)
        if new.id is not None:
            later = (at for at, each in enumerate(self.descriptions) if (each.id or 0) > new.id)
            place = next(later, place)
        in_order = [*self.descriptions[:place], new, *self.descriptions[place:]]
        newest = {each.root: each for each in in_order}
        self.descriptions = [each for each in in_order if each is newest[each.root]]
        self.schema = united(self.descriptions)


def united(descriptions: Sequence[Description]) -> Schema:
    """Return the schema of events that may have any of these, which are given oldest first.

    The newest type of each name counts. The root has the fields of all roots.
    """
    types = {name: own for each in descriptions for name, own in each.types.items()}
    roots = [name for each in descriptions for name in _event_types(each.root, types)]
    branches = {
        branch: name
        for each in descriptions
        if each.root in types and types[each.root].kind == "union"
        for branch, name in types[each.root].members.items()
    }
    records = [types[name] for name in roots if types[name].kind == "record"]
    if not roots:
        return {}
    types[ROOT] = _merged(records) if records else types[roots[-1]]
    if branches:
        types["(any)"] = types[ROOT]
        types[ROOT] = Type("union", branches, items="(any)")
    return _reachable(types)


def _event_types(name: str, types: Schema) -> Iterator[str]:
    """Yield the types that an event may have, in a record that may be a union or a batch."""
    if name not in types:
        return
    own = types[name]
    if own.kind in ("union", "array"):
        for inner in own.members.values() or [own.items or PLAIN]:
            yield from _event_types(inner, types)
    elif own.kind in ("record", "map"):
        yield name


def _merged(records: list[Type]) -> Type:
    """Return a record with the fields of all of these, and the defaults that they all share."""
    members = {field: name for record in records for field, name in record.members.items()}
    aliases = {alias: field for record in records for alias, field in record.aliases.items()}
    defaults = {
        field: value
        for field, value in records[0].defaults.items()
        if all(repr(record.defaults.get(field)) == repr(value) for record in records)  # 0 == False
    }
    return Type("record", members, aliases=aliases, defaults=defaults)


def _reachable(types: Schema) -> Schema:
    """Return the types that the root leads to, sorted by name."""
    found: Schema = {}
    pending = [ROOT]
    while pending:
        name = pending.pop()
        if name in types and name not in found:
            own = found[name] = types[name]
            if own.kind != "enum":
                pending += own.members.values()
            if own.items:
                pending.append(own.items)
    return dict(sorted(found.items()))


def _add_scalar(own: Type, types: Schema) -> str:
    name = f"<{own.kind}{own.scale or ''}>"
    types[name] = own
    return name


def _add_collection(kind: Kind, items: str, types: Schema) -> str:
    if items == PLAIN:
        return PLAIN
    name = f"[{items}]" if kind == "array" else f"{{{items}}}"
    types[name] = Type(kind, items=items)
    return name


def describe_protobuf(message: Any) -> Description:
    """Return the description of a message's descriptor."""
    describer = _Protobuf()
    root = describer.message(message)
    while describer.pending:
        describer.define(describer.pending.pop())
    return Description(root, describer.types)


class _Protobuf:
    """Collects the types that a message leads to."""

    def __init__(self) -> None:
        self.types: Schema = {}
        self.pending: list[Any] = []
        """The messages that have been named, and are yet to be defined."""

    def message(self, message: Any) -> str:
        """Return the name of a message's type."""
        name: str = message.full_name
        if name == _ANY:  # the trainer does not unpack it
            return _add_scalar(Type("null"), self.types)
        if name in _AS_THEY_ARE:
            return PLAIN
        if name in _WRAPPERS:
            return self._value(message.fields[0])
        if name not in self.types:
            self.types[name] = Type("record")
            self.pending.append(message)
        return name

    def define(self, message: Any) -> None:
        fields = named_fields(message)
        extensions = {name: field for name, field in fields.items() if field.is_extension}
        aliases = {field.json_name: field.name for field in message.fields}
        aliases |= {f"[{field.full_name}]": name for name, field in extensions.items()}
        members = {name: self._field(field) for name, field in fields.items()}
        if extensions and _EXT not in fields:
            aliases[_EXT] = SAME_RECORD
            for name, extension in extensions.items():
                for inner, field in _flattened(extension).items():
                    members.setdefault(f"{name}.{inner}", self._field(field))
                    aliases.setdefault(f"{_EXT}.{inner}", f"{name}.{inner}")
            aliases |= {f"{_EXT}.{name}": name for name in extensions}
        self.types[message.full_name] = Type(
            "record",
            members=members,
            aliases={alias: name for alias, name in aliases.items() if alias not in fields},
            defaults={
                name: _zero(field)
                for name, field in fields.items()
                if not (field.has_presence or field.is_repeated)
            },
        )

    def _field(self, field: Any) -> str:
        if field.message_type and field.message_type.GetOptions().map_entry:
            values = self._value(field.message_type.fields_by_number[2])
            return _add_collection("map", values, self.types)
        value = self._value(field)
        return _add_collection("array", value, self.types) if field.is_repeated else value

    def _value(self, field: Any) -> str:
        if field.message_type:
            return self.message(field.message_type)
        if enum := field.enum_type:
            self.types[enum.full_name] = Type("enum", _symbols(enum))
            return str(enum.full_name)
        kind = _PROTOBUF_KINDS.get(field.type)
        return _add_scalar(Type(kind), self.types) if kind else PLAIN


def _flattened(extension: Any) -> dict[str, Any]:
    """Return the fields of an extension that may stand directly in `ext`, by their names."""
    message = extension.message_type
    if not message or extension.is_repeated or message.full_name.startswith("google.protobuf."):
        return {}
    return {field.name: field for field in message.fields}


def named_fields(message: Any) -> dict[str, Any]:
    """Return a message descriptor's fields and then its extensions, by their names in the JSON.

    An extension has its short name, or its full name if a field or another extension has that too.
    """
    named = {field.name: field for field in message.fields}
    extensions = message.file.pool.FindAllExtensions(message)
    uses = Counter(field.name for field in [*message.fields, *extensions])
    for extension in sorted(extensions, key=lambda field: field.number):
        name = extension.name if uses[extension.name] == 1 else extension.full_name
        if name in named:  # outside any package, the full name is the short one
            name = f"[{name}]"
        named[name] = extension
    return named


def _symbols(enum: Any) -> dict[str, str]:
    """Return an enum's symbols by their numbers. Of several for one number, the first counts."""
    symbols: dict[str, str] = {}
    for value in enum.values:
        symbols.setdefault(str(value.number), value.name)
    return symbols


def _zero(field: Any) -> bool | int | str:
    """Return what the transcoder writes for a field that is not set and has no presence."""
    if field.enum_type:
        return _symbols(field.enum_type).get("0", 0)
    return _ZEROS.get(field.type, 0)


def describe_avro(schema: Any, references: Iterable[Any] = ()) -> Description:
    """Return the description of a schema's decoded JSON. Each reference follows those it needs."""
    describer = _Avro()
    for reference in references:
        describer.value(reference, "")
    return Description(describer.value(schema, "").type, describer.types)


class _Branch(NamedTuple):
    """What Avro's JSON calls a type in a union, and its name in the map."""

    label: str
    type: str


class _Avro:
    """Collects the types that a schema defines."""

    def __init__(self) -> None:
        self.types: Schema = {}
        self._named: dict[str, _Branch] = {}

    def value(self, schema: Any, space: str) -> _Branch:
        """Add a type that stands in the namespace `space`."""
        if isinstance(schema, list):
            return _Branch("", self._union(schema, space))
        schema = schema if isinstance(schema, dict) else {"type": schema}
        kind = schema["type"]
        if not isinstance(kind, str):
            return self.value(kind, space)
        if kind == "array":
            items = self.value(schema["items"], space).type
            return _Branch(kind, _add_collection("array", items, self.types))
        if kind == "map":
            values = self.value(schema["values"], space).type
            return _Branch(kind, _add_collection("map", values, self.types))
        if kind in _AVRO_PRIMITIVES:
            return _Branch(kind, self._scalar(schema))
        if kind in ("record", "error", "enum", "fixed"):
            return self._define(schema, space)
        return self._named.get(f"{space}.{kind}") or self._named[kind]

    def _define(self, schema: Any, space: str) -> _Branch:
        name = schema["name"]
        if "." not in name and (space := schema.get("namespace", space)):
            name = f"{space}.{name}"
        if schema["type"] in ("enum", "fixed"):
            self._named[name] = _Branch(name, self._scalar(schema))
            return self._named[name]
        self._named[name] = _Branch(name, name)
        space = name.rpartition(".")[0]
        fields = {each["name"]: self.value(each["type"], space).type for each in schema["fields"]}
        self.types[name] = Type("record", fields)
        return self._named[name]

    def _union(self, schemas: list[Any], space: str) -> str:
        branches = dict(self.value(schema, space) for schema in schemas)
        branches.pop("null", None)
        names = list(branches.values())
        records = [own for label, own in branches.items() if own == label]
        bare = names if len(names) == 1 else records
        parts = (label if own in (PLAIN, label) else label + own for label, own in branches.items())
        name = f"({'|'.join(parts)})"
        self.types[name] = Type("union", branches, items=bare[0] if bare else None)
        return name

    def _scalar(self, schema: Any) -> str:
        own = avro_scalar(schema)
        return _add_scalar(own, self.types) if own else PLAIN


def avro_scalar(schema: Any) -> Type | None:
    """Return the type of an Avro value that has no members, or None if it has one form.

    A logical type that is unknown or invalid is ignored, as Avro's specification asks.
    """
    kind = _AVRO_KINDS.get(schema["type"])
    logical = str(schema.get("logicalType"))
    scale = schema.get("scale", 0)
    size = int(schema["size"]) if schema["type"] == "fixed" else None
    if (kind, logical) == ("latin1", "decimal") and isinstance(scale, int) and 0 <= scale < 2**31:
        return Type("decimal", scale=scale)
    if (logical, size) == ("uuid", 16):
        return Type("uuid", scale=16)
    if (logical, size) == ("duration", 12):
        return Type("duration")
    return _AVRO_LOGICAL.get((schema["type"], logical), Type(kind) if kind else None)
