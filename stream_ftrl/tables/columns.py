"""Arrow's values as the JSON of a live event. A null is absent.

`events/canonical.py` gives equal values equal keys. So an adapter need only write each value as
some JSON that means it. This is the adapter for Arrow, as `sources/objects.py` is for Python.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from stream_ftrl.batches import Blobs, Bools, Bytes, Ints
from stream_ftrl.kernels import WIDTH, copy_bytes, inline, kernel
from stream_ftrl.sources.objects import to_json, to_lines
from stream_ftrl.sources.schemas.values import close, put, write_bytes

Array: TypeAlias = Any
TEXT = pa.large_string()
ABSENT = "", "\\N", "NULL", "null", "NaN", "nan"
MISSING = "NA", "<NA>", "#N/A"
"""These are absent among numbers, but NA is Namibia too."""
_OPEN, _CLOSE, _COMMA = b"{},"
_SHORT = 32  # bytes
_LONGEST_ESCAPE = len(r"\u0000")


class Kind(Enum):
    TYPED = auto()
    CELLS = auto()  # the text of a CSV file or of a folder's name, which has no type
    JSON = auto()


class Column(NamedTuple):
    values: Array
    kind: Kind = Kind.TYPED

    @property
    def is_text(self) -> bool:
        return self.kind != Kind.JSON and self.values.type == TEXT

    def take(self, rows: Ints) -> "Column":
        """Return these rows. A negative one gives null."""
        return Column(self.values.take(pa.array(rows, mask=rows < 0)), self.kind)


Batch: TypeAlias = Mapping[str, Column]


def from_arrow(values: Array) -> Column:
    """Return an array as a column, in which text has one type."""
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    type_ = values.type
    if types.is_dictionary(type_):
        return from_arrow(values.dictionary_decode())
    if types.is_run_end_encoded(type_):
        return from_arrow(pc.run_end_decode(values))
    if types.is_duration(type_):  # Python's have no nanoseconds
        return Column(values.cast(pa.duration("us"), safe=False))
    if isinstance(type_, pa.FixedShapeTensorType):
        return Column(values.storage)
    if isinstance(type_, pa.BaseExtensionType):
        if type_.extension_name == "arrow.json":
            return Column(values.storage.cast(TEXT), Kind.JSON)
        is_of_pandas = type_.extension_name.startswith("pandas.")  # Arrow has its inner numbers
        return from_objects(values.to_pandas() if is_of_pandas else values.to_pylist())
    if type_ in (pa.string(), pa.string_view()):
        return Column(values.cast(TEXT))
    if "binary" in str(type_) and not types.is_nested(type_):
        values = values.cast(pa.large_binary())
        try:
            return Column(values.cast(TEXT))
        except pa.ArrowInvalid:
            return Column(quoted(values.view(TEXT)), Kind.JSON)
    if types.is_float16(type_):
        return Column(_every_float16().take(values.view(pa.uint16())), Kind.JSON)
    return Column(values)


def from_objects(values: Iterable[Any]) -> Column:
    texts = pa.array(to_lines(list(values)).splitlines(), TEXT)
    return Column(without_words(texts, ["null"]), Kind.JSON)


@cache
def _every_float16() -> Array:
    """Return the JSON of each float16, by its bits. Arrow would print 4.3 as 4.30078125."""
    return from_objects(np.arange(2**16, dtype=np.uint16).view(np.float16)).values


def _text_or_json(column: Column) -> Column:
    values = column.values
    type_ = values.type
    if type_ == TEXT:
        return column
    if types.is_floating(type_):  # Arrow prints the shortest decimal that reads back the same
        values = only(values, pc.is_finite(values))
    if types.is_floating(type_) or _is_exact(type_):
        return Column(values.cast(TEXT), Kind.JSON)
    if types.is_date(type_):
        return Column(values.cast(TEXT))
    if types.is_timestamp(type_):
        return Column(_iso_8601(values))
    if types.is_struct(type_):
        return Column(only(objects(fields_of(values), len(values)), values.is_valid()), Kind.JSON)
    if types.is_map(type_):
        keys = text_of(from_arrow(values.keys))
        return Column(maps(values.offsets, keys, from_arrow(values.items), values), Kind.JSON)
    if types.is_nested(type_) and not types.is_union(type_):  # a list of some kind
        offsets = np.append(0, pc.list_value_length(values).fill_null(0)).cumsum()
        items = json_of(from_arrow(values.flatten())).fill_null("null")
        return Column(only(_bracketed("[]", offsets, items), values.is_valid()), Kind.JSON)
    return from_objects(values.to_pylist())


def _is_exact(type_: Any) -> bool:
    return types.is_integer(type_) or types.is_decimal(type_) or type_ in (pa.bool_(), pa.null())


def _iso_8601(moments: Array) -> Array:
    """Return timestamps as a `datetime` is written. Zoned ones are in UTC."""
    texts = moments.cast(pa.timestamp("us"), safe=False).cast(TEXT)
    texts = pc.replace_substring(pc.replace_substring(texts, " ", "T"), ".000000", "")
    return joined(texts, "Z") if moments.type.tz else texts


def fields_of(structs: Array) -> dict[str, Column]:
    names = [field.name for field in structs.type]
    return dict(zip(names, map(from_arrow, structs.flatten()), strict=True))


def maps(offsets: Any, keys: Array, values: Column, rows: Array) -> Array:
    """Return an object of the keys and values between each two offsets, where `rows` has one."""
    members = joined(quoted(keys), ":", json_of(values).fill_null("null"))
    return only(_bracketed("{}", np.asarray(offsets), members), rows.is_valid())


def _bracketed(brackets: str, offsets: Ints, items: Array) -> Array:
    inner = pc.binary_join(pa.LargeListArray.from_arrays(offsets, items), pa.scalar(",", TEXT))
    return joined(brackets[0], inner, brackets[1])


def json_of(column: Column) -> Array:
    column = _text_or_json(column)
    return column.values if column.kind == Kind.JSON else quoted(column.values)


def text_of(column: Column) -> Array:
    """Return each value as text: a string without its quotes, and any other as its JSON."""
    values, kind = _text_or_json(column)
    if kind == Kind.JSON and pc.starts_with(values, '"').true_count:
        return each_distinct(values, lambda text: json.loads(text) if text[0] == '"' else text)
    return values


def quoted(texts: Array) -> Array:
    members = objects({"": Column(texts)}, len(texts))
    return only(pc.utf8_slice_codeunits(members, len('{"":'), -1), texts.is_valid())


def objects(members: Batch, size: int, last: tuple[str, Batch] | None = None) -> Array:
    """Return a JSON object for each row, of the members that are not null.

    `last` has the name and the members of an object within it, which so needs no copy.
    """
    last_name, inner = last or ("", {})
    columns = [_text_or_json(column) for column in (*members.values(), *inner.values())]
    stacked = pa.concat_arrays([pa.nulls(0, TEXT), *(column.values for column in columns)])
    cells = blobs_of(stacked)
    names = Blobs.of([to_json(name) + b":" for name in (*members, *inner, last_name)])
    is_text = np.array([column.kind != Kind.JSON for column in columns], np.bool_)
    around = len(names.data) + len('"",') * names.size + len("{{}}")
    out = np.empty(_LONGEST_ESCAPE * len(cells.data) + size * around + WIDTH, np.uint8)
    offsets = np.zeros(size + 1, np.int64)
    _write_objects(names, len(members), is_text, cells, is_set(stacked.is_valid()), out, offsets)
    return texts_of(out[: offsets[-1]], offsets)


@kernel
def _write_objects(
    names: Blobs, outer: int, is_text: Bools, cells: Blobs, given: Bools, out: Bytes, offsets: Ints
) -> None:
    """Write each row, and note where it ends. `cells` has one column after another."""
    rows = len(offsets) - 1
    size = 0
    for row in range(rows):
        size = put(_OPEN, out, size)
        for column in range(len(is_text)):
            if column == outer:
                size = put(_OPEN, out, _copy(names, len(is_text), out, size))
            cell = np.uint64(column * rows + row)
            if given[cell]:
                size = _copy(names, column, out, size)
                if is_text[column]:
                    size = write_bytes(cells.data, cells.starts[cell], cells.ends[cell], out, size)
                else:
                    size = _copy(cells, cell, out, size)
                size = put(_COMMA, out, size)
        if outer < len(is_text):
            size = close(_CLOSE, out, size)
        size = close(_CLOSE, out, size)
        offsets[row + 1] = size


@inline
def _copy(texts: Blobs, number: Any, out: Bytes, size: int) -> int:
    start = texts.starts[number]
    end = texts.ends[number]
    if end - start <= _SHORT <= len(texts.data) - start:
        copy_bytes(texts.data, start, start + _SHORT, out, size)  # a constant size needs no call
        return int(size + end - start)
    return copy_bytes(texts.data, start, end, out, size)


def blobs_of(texts: Array) -> Blobs:
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    bounds = bounds if bounds.flags.writeable else bounds.copy()  # or kernels would compile twice
    return Blobs(np.frombuffer(memoryview(data or b"").toreadonly(), "u1"), bounds[:-1], bounds[1:])


def texts_of(data: Any, offsets: Ints) -> Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(TEXT, len(offsets) - 1, buffers)


def is_set(mask: Array) -> Bools:
    flags: Bools = (mask.fill_null(False) if mask.null_count else mask).to_numpy(False, True)
    return flags


def only(values: Array, mask: Array) -> Array:
    """Return the values, with null wherever the mask is not true."""
    if mask.true_count == len(values):
        return values
    return pc.if_else(mask, values, pa.scalar(None, values.type))


def without_words(texts: Array, words: Iterable[str]) -> Array:
    return only(texts, pc.invert(pc.is_in(texts, pa.array(words, TEXT))))


def matches(texts: Array, pattern: str) -> Array:
    return pc.match_substring_regex(texts, f"(?s)^(?:{pattern})$")


def joined(*parts: Array | str) -> Array:
    texts = [pa.scalar(part, TEXT) if isinstance(part, str) else part for part in (*parts, "")]
    return pc.binary_join_element_wise(*texts)


def each_distinct(texts: Array, convert: Callable[[str], Any], type_: Any = TEXT) -> Array:
    """Convert texts in Python, with one call for each distinct one."""
    coded = texts.dictionary_encode()
    return pa.array(map(convert, coded.dictionary.to_pylist()), type_).take(coded.indices)
