"""From an Avro schema to the nodes that `avro.transcode` runs.

Only what shapes the bytes is read. Defaults and aliases serve readers with a schema of their own.
"""

import json
from typing import Any

import numpy as np

from stream_ftrl.events.schema import Type
from stream_ftrl.sources.schemas import avro, values
from stream_ftrl.sources.schemas.describing import Description, avro_scalar, describe_avro
from stream_ftrl.sources.schemas.nodes import MAX_NESTING, Table, new_keys
from stream_ftrl.sources.schemas.registry import RegisteredSchema

_PRIMITIVES = {
    "string": (avro.STRING, avro.SIZED),
    "bytes": (avro.BYTES, avro.SIZED),
    "int": (avro.LONG, 0),
    "long": (avro.LONG, 0),
    "boolean": (avro.BOOLEAN, 1),
    "float": (avro.FLOAT, 4),
    "double": (avro.FLOAT, 8),
}
_TEMPORAL = {
    "date": values.DATE,
    "time": values.TIME,
    "timestamp": values.TIMESTAMP,
    "local-timestamp": values.LOCAL_TIMESTAMP,
}


class Reader:
    transcode = staticmethod(avro.transcode)

    def __init__(self) -> None:
        self.table = Table()
        self._named: dict[str, dict[str, int]] = {}  # the node that reads each named type
        self.descriptions: dict[int, Description] = {}  # by the first node

    def scratch(self) -> tuple[Any, ...]:
        return np.empty((MAX_NESTING, 4), np.int64), new_keys()

    def entry(self, schema: RegisteredSchema, _rest: bytes) -> tuple[int, int] | None:
        """The first node for a record, and how many bytes after the schema's id chose it."""
        self._named.clear()
        decoded: list[Any] = []
        start = self._program(schema, set(), decoded)
        self.descriptions[start] = describe_avro(decoded[-1], references=decoded[:-1])
        return start, 0

    def _program(self, schema: RegisteredSchema, seen: set[int], decoded: list[Any]) -> int:
        """Add the nodes of a schema, after those of its references, and return its first."""
        for reference in schema.references.values():
            if id(reference) not in seen:
                seen.add(id(reference))
                self._program(reference, seen, decoded)
        start = len(self.table.nodes)
        decoded.append(json.loads(schema.text))
        self._value(decoded[-1], "", "")
        self.table.add(avro.RETURN)
        return start

    def _value(self, schema: Any, space: str, before: str) -> None:
        """Add the nodes that write `before`, and then one value."""
        if isinstance(schema, list):
            return self._union(schema, space, before)
        schema = schema if isinstance(schema, dict) else {"type": schema}
        kind = schema["type"]
        if not isinstance(kind, str):
            if not isinstance(kind, list | dict):
                raise ValueError(f"{kind!r} is no type")
            return self._value(kind, space, before)
        if kind in ("array", "map"):
            return self._collection(schema, space, before)
        if kind == "null":
            before, node = before + "null", {"kind": avro.JUMP, "target": len(self.table.nodes) + 1}
        elif kind in _PRIMITIVES:
            node = _scalar(schema, *_PRIMITIVES[kind])
        elif kind in ("record", "error", "enum", "fixed"):
            node = self._define(schema, space)
        elif not (node := self._named.get(f"{space}.{kind}") or self._named.get(kind, {})):
            raise ValueError(f"the type {kind!r} is neither defined nor among its references")
        self.table.add(text=before, **node)
        return None

    def _define(self, schema: Any, space: str) -> dict[str, int]:
        name, add = schema["name"], self.table.add
        if "." not in name and (space := schema.get("namespace", space)):
            name = f"{space}.{name}"
        past = add(avro.JUMP)  # a definition is not run where it stands
        if schema["type"] == "fixed":
            if not 0 <= (size := int(schema["size"])) < 2**31:
                raise ValueError(f"{name!r} has the size {size}")
            self._named[name] = node = _scalar(schema, avro.BYTES, size)
        elif schema["type"] == "enum":
            symbols = [add(avro.ENUM, json.dumps(symbol)) for symbol in schema["symbols"]]
            self._named[name] = node = {
                "kind": avro.ENUM,
                "target": past + 1,
                "count": len(symbols),
            }
        else:
            self._named[name] = node = {"kind": avro.CALL, "target": past + 1}
            for index, field in enumerate(schema["fields"]):
                before = f"{',' if index else '{'}{json.dumps(field['name'])}:"
                self._value(field["type"], name.rpartition(".")[0], before)
            add(avro.RETURN, "}" if schema["fields"] else "{}")
        self._lead_here(past)
        return node

    def _union(self, branches: list[Any], space: str, before: str) -> None:
        add = self.table.add
        add(avro.UNION, before, target=len(self.table.nodes) + 1, count=len(branches))
        ways_in, ways_out = [add(avro.JUMP) for _ in branches], []
        for way_in, branch in zip(ways_in, branches, strict=True):
            self._lead_here(way_in)
            self._value(branch, space, "")
            if way_in != ways_in[-1]:
                ways_out.append(add(avro.JUMP))
        self._lead_here(*ways_out)

    def _collection(self, schema: Any, space: str, before: str) -> None:
        add, keyed = self.table.add, schema["type"] == "map"
        add(avro.OPEN, before + ("{" if keyed else "["))
        item = add(avro.ITEM, closer=ord("}" if keyed else "]"))
        if keyed:
            add(avro.KEY)
        self._value(schema["values" if keyed else "items"], space, ":" if keyed else "")
        add(avro.JUMP, ",", target=item)
        self._lead_here(item)

    def _lead_here(self, *indexes: int) -> None:
        for index in indexes:
            self.table.nodes[index]["target"] = len(self.table.nodes)


def _scalar(schema: Any, kind: int, count: int) -> dict[str, int]:
    """Return the members of the node that reads a stored type, given its logical type."""
    match avro_scalar(schema):
        case Type(kind=meaning, scale=scale) if meaning in _TEMPORAL:
            return {"kind": avro.TEMPORAL, "count": 10**scale, "target": _TEMPORAL[meaning]}
        case Type(kind="decimal", scale=scale):
            return {"kind": avro.DECIMAL, "count": count, "target": scale}
        case Type(kind="duration"):
            kind = avro.DURATION
        case Type(kind="uuid", scale=size):
            kind = avro.FIXED_UUID if size else avro.UUID
    return {"kind": kind, "count": count}
