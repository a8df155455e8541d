"""Avro values as plain data, with numbers that are spelt as a JSON producer would spell them."""

import io
import json
from collections.abc import Callable
from functools import cache
from typing import Any

import fastavro
import numpy as np
from fastavro.read import LOGICAL_READERS

_OURS = "ours-"  # fastavro's table of logical types is global, so ours get names of their own


def reader(registry: Any) -> Callable[[bytes], Any]:
    def parse(schema: Any, named: dict[str, Any]) -> Any:
        for each in schema.references or ():
            parse(registry.get_version(each.subject, each.version, True).schema, named)
        own: dict[str, Any] = dict(named)
        parsed = fastavro.parse_schema(_tolerant(json.loads(schema.schema_str)), own)
        named |= own
        return parsed

    @cache
    def schema_of(schema_id: bytes) -> Any:
        return parse(registry.get_schema(int.from_bytes(schema_id)), {})

    def read(value: bytes) -> Any:
        body, schema = io.BytesIO(value[5:]), schema_of(value[1:5])
        return fastavro.schemaless_reader(body, schema, handle_unicode_errors="replace")

    return read


def _tolerant(schema: Any) -> Any:
    """The schema with our readers for floats and logical types."""
    if schema == "float":
        return {"type": "float", "logicalType": _OURS}
    if isinstance(schema, list):
        return list(map(_tolerant, schema))
    if not isinstance(schema, dict):
        return schema
    if schema["type"] == "float" and "name" not in schema:
        return _tolerant("float")
    inner = {key: _tolerant(schema[key]) for key in ("items", "values") if key in schema}
    if "fields" in schema:
        inner["fields"] = [
            {**field, "type": _tolerant(field["type"])} for field in schema["fields"]
        ]
    if "logicalType" in schema:
        inner["logicalType"] = _OURS + schema["logicalType"]
    return schema | inner


def _or_as_stored(read: Callable[..., Any]) -> Callable[..., Any]:
    """A date out of Python's range must not cost the record, which may not even use it."""

    def tolerant(stored: Any, *schemas: Any) -> Any:
        try:
            return read(stored, *schemas)
        except (ArithmeticError, ValueError):
            return stored

    return tolerant


LOGICAL_READERS.update(
    {
        name.replace("-", f"-{_OURS}", 1): _or_as_stored(read)
        for name, read in LOGICAL_READERS.items()
    }
)
LOGICAL_READERS[f"float-{_OURS}"] = lambda stored, *_: float(str(np.float32(stored)))
