"""Pieces of SQL: users' names and paths, and a cell as the JSON that a live event has for it.

NULL is absent. Parquet, JSON and data frames have types, which are kept. A CSV has only text: here
each cell is judged by itself, which suits ids, and `survey` judges features by their whole column.
"""

import glob
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from stream_ftrl.config.events import FeatureSettings

PACKED = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def literals(texts: Iterable[str]) -> str:
    return ", ".join(map(literal, texts))


def pointer(key: str) -> str:
    """The JSON pointer to a member, whatever its name holds."""
    return literal("/" + key.replace("~", "~0").replace("/", "~1"))


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def path_list(paths: Iterable[Path]) -> str:
    return f"[{literals(glob.escape(str(path.absolute())) for path in paths)}]"


def packing(path: Path) -> str:
    """The options by which DuckDB takes a text file as it is named, and its folders as nothing."""
    return f"compression = '{PACKED.get(path.suffix, 'uncompressed')}', hive_partitioning = false"


def let(name: str, value: str, body: str) -> str:
    """The body, in which the name stands for a value that is computed once."""
    return f"list_transform([{value}], lambda {name}: {body})[1]"


UNTYPED = "UNTYPED"
ABSENT = literals(["", "\\N", "NULL", "null", "NaN", "nan"])
TRUTHS = literals(["True", "TRUE", "False", "FALSE"])
NO_NUMBER = literals(["", "\\n", "null", "na", "n/a", "#n/a", "<na>", "none"])  # NA is Namibia too
# Only what a float is printed as. `007`, `+49` and `1e5` are more likely ids.
FLOAT = r"-?((0|[1-9]\d*)\.\d*|\.\d+)([eE][-+]?\d{1,3})?|-?[1-9][eE][-+]\d{2,3}"

# Lists and objects, in the text of Python, NumPy or PostgreSQL.
_QUOTED = r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"'
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_NULLS = "'None', 'NULL', 'null', 'nan', 'NaN', '<NA>'"
_SCALAR = f"(?:{_QUOTED}|{_NUMBER}|True|False|true|false|None|NULL|null|nan|NaN)"
# NumPy 2 prints `np.int64(7)` within a list. Quoted text is matched first, so that it is kept.
_WRAPPED = (
    rf"({_QUOTED})|\b(?:np\.\w+|Decimal)\(({_SCALAR})\)"
    rf"|\barray\((\[(?:{_QUOTED}|[^\]])*\])(?:,\s*dtype=[^)]*)?\)"
)
_BETWEEN_SPACES = literal(rf"{_QUOTED}|\S+")
_BETWEEN_COMMAS = literal(rf"{_QUOTED}|[^,\s](?:[^,]*[^,\s])?")
_TOKENS = literal(rf"{_QUOTED}|[\w<>]+|(?s:.)")
LIST = r"(?s)\[.*\]|\{.*\}|\(.*\)|array\(.*\)"
PLAINLY_A_LIST = rf"\[\s*(?:(?:{_SCALAR}|np\.\w+\({_SCALAR}\))(?:,\s*|\s+|\]$))*\]?"
OBJECT = rf"(?s)\{{\s*(?:(?:{_QUOTED})\s*:.*)?\}}"
SHORTENED = rf"\[\s*(?:{_SCALAR},?\s+){{3}}\.\.\.(?:,?\s+{_SCALAR}){{3}}\s*\]"


class Cell(NamedTuple):
    sql: str
    type: str
    """DuckDB's name for it, or UNTYPED."""
    listed: bool = False
    """Whether the settings name it as one field, which cannot be an object."""

    @property
    def is_moment(self) -> bool:
        return self.type == "DATE" or (self.type.startswith("TIMESTAMP") and "[" not in self.type)

    @property
    def is_text(self) -> bool:
        return self.type in (UNTYPED, "VARCHAR", "BLOB")

    @property
    def may_be_text(self) -> bool:
        return self.is_text or self.type == "JSON" or self.type.startswith("ENUM")

    @property
    def text(self) -> str:
        if self.type == "BLOB":
            return blob_text(self.sql)
        return f"({self.sql} ->> '$')" if self.type == "JSON" else f"({self.sql}::VARCHAR)"

    def feature(self, field: FeatureSettings) -> str:
        text = self.text
        if field.kind == "number" and self.is_text:
            return (
                f"CASE WHEN lower({text}) NOT IN ({NO_NUMBER}) THEN {number_json(text, text)} END"
            )
        if field.kind == "dot" and self.is_text:
            return Cell(text, "VARCHAR")._vector()
        if field.separator and self.type == UNTYPED:
            return f"CASE WHEN {text} NOT IN ({ABSENT}) THEN {as_json(text)} END"
        return self.category()

    def _vector(self) -> str:
        """From text as JSON, NumPy or PostgreSQL prints it. The hasher refuses other text."""
        inner = rf"regexp_extract({self.sql}, '(?s)^\s*[\[{{]\s*(.*?)\s*[\]}}]\s*$', 1)"
        items = rf"regexp_split_to_array({inner}, '\s*,\s*|\s+')"
        number = f"""CASE WHEN lower(item) NOT IN ({NO_NUMBER}) THEN
            coalesce(to_json(try_cast(item AS DOUBLE)), to_json(item)) END"""
        return rf"""CASE
            WHEN lower({self.sql}) IN ({NO_NUMBER}, 'nan', '[]', '{{}}') THEN NULL
            WHEN {inner} = '' THEN {as_json(self.sql)}
            ELSE {as_json(f"list_transform({items}, lambda item: {number})")} END"""

    def category(self) -> str:
        if self.is_moment and self.type != "DATE":  # ISO 8601, as a datetime in a dict is
            text = f"strftime({self.sql}::TIMESTAMP, '%Y-%m-%dT%H:%M:%S.%f')"
            zone = "Z" if "TZ" in self.type or "ZONE" in self.type else ""
            return as_json(f"replace({text}, '.000000', '') || '{zone}'")
        cell = self.sql
        if self.type.endswith(("INT", "INTEGER")) or self.type in ("BOOLEAN", "JSON"):
            return f"{cell}::VARCHAR"
        if self.type in ("FLOAT", "DOUBLE"):  # as text, a 32-bit 0.1 gains no digits
            return f"CASE WHEN isfinite({cell}) THEN {cell}::VARCHAR END"
        if self.type.startswith("DECIMAL") and self.type.endswith(")"):
            return float_json(self.text)
        if self.type != UNTYPED:
            return as_json(_as_events_have_it(cell, self.type))
        return f"""CASE
            WHEN {cell} IN ({ABSENT}) THEN NULL
            WHEN {cell} IN ({TRUTHS}) THEN lower({cell})
            WHEN regexp_full_match({cell}, '{FLOAT}') THEN {float_json(cell)}
            ELSE {as_json(cell)} END"""

    def time(self) -> str:
        if self.is_moment:
            return f"epoch_ms({self.sql}::TIMESTAMP)::VARCHAR"
        return as_json(self.text) if self.is_text else self.category()

    def label(self) -> str:
        """1, 0, or -1 for what is no label."""
        if self.type == "BOOLEAN" or self.type.endswith(("INT", "INTEGER")):  # needs no text
            return f"CASE {self.sql}::DOUBLE WHEN 1 THEN 1 WHEN 0 THEN 0 WHEN -1 THEN 0 ELSE -1 END"
        return f"""CASE try_cast({self.text} AS DOUBLE) WHEN 1 THEN 1 WHEN 0 THEN 0 WHEN -1 THEN 0
            ELSE CASE WHEN lower({self.text}) IN ('true', 't', 'yes', 'y', '1,0', '1,00') THEN 1
                WHEN lower({self.text}) IN ('false', 'f', 'no', 'n', '0,0', '0,00') THEN 0
                ELSE -1 END END"""


def as_json(sql: str) -> str:
    return f"to_json({sql})::VARCHAR"


def float_json(text: str) -> str:
    """JSON wants a digit on both sides of the point. No float is made, so long ids stay whole."""
    return rf"regexp_replace(regexp_replace({text}, '^(-?)\.', '\10.'), '\.($|[eE])', '\1')"


def number_json(plain: str, text: str) -> str:
    """Text that is no number goes on, for the hasher to refuse by the field's name."""
    return f"coalesce(to_json(try_cast({plain} AS DOUBLE)), to_json({text}))::VARCHAR"


def blob_text(blob: str) -> str:
    """Bytes that are not UTF-8 become base64, as in a dict given to a scorer."""
    return f"coalesce(try(decode({blob})), to_base64({blob}))"


def _as_events_have_it(sql: str, type_name: str) -> str:
    """At any depth, bytes become text, and a 32-bit 0.1 gains no digits."""
    import duckdb

    def plain(sql: str, type_: Any) -> str:
        if not re.search("FLOAT|BLOB", str(type_)):
            return sql
        match type_.id:
            case "float":
                return f"{sql}::VARCHAR::DOUBLE"
            case "blob":
                return blob_text(sql)
            case "list" | "array":
                return f"list_transform({sql}, lambda x: {plain('x', type_.children[0][1])})"
            case "map":
                key, value = (plain(f"x.{name}", child) for name, child in type_.children)
                entries = f"list_transform(map_entries({sql}), lambda x: ({key}, {value}))"
                return f"map_from_entries({entries})"
            case "struct":
                members = (
                    f"{identifier(name)} := {plain(f'({sql}).{identifier(name)}', child)}"
                    for name, child in type_.children
                )
                return f"CASE WHEN {sql} IS NOT NULL THEN struct_pack({', '.join(members)}) END"
        return sql

    return plain(sql, duckdb.sqltype(type_name)) if re.search("FLOAT|BLOB", type_name) else sql


def list_json(text: str) -> str:
    """Items are split at commas, or at spaces if all are numbers or quoted, as NumPy's are."""
    inner = rf"regexp_extract({_unwrapped(text)}, '(?s)^.\s*(.*?)\s*.$', 1)"
    spaced = literal(rf"{_SCALAR}(?:\s+{_SCALAR})*")
    split = rf"""CASE WHEN regexp_full_match(items, {spaced})
        THEN regexp_extract_all(items, {_BETWEEN_SPACES})
        ELSE regexp_extract_all(items, {_BETWEEN_COMMAS}) END"""
    # Other numbers have the key of their text, which keeps 1.10 from 1.1.
    item = rf"""CASE WHEN regexp_full_match(item, {literal(_QUOTED)}) THEN {_string("item")}
        WHEN item IN ({_NULLS}) THEN 'null'
        WHEN item IN ('True', 'False') THEN lower(item)
        WHEN regexp_full_match(item, '-?(0|[1-9]\d*)\.0*') THEN split_part(item, '.', 1)
        WHEN regexp_full_match(item, '-?\d(\.\d*)?e[-+]\d\d') THEN item::DOUBLE::VARCHAR
        WHEN regexp_full_match(item, '-?(0|[1-9]\d*)(\.\d*[1-9])?') THEN item
        ELSE to_json(item)::VARCHAR END"""
    items = f"list_transform({let('items', inner, split)}, lambda item: {item})"
    return f"""CASE WHEN {text}[1] = '[' AND json_valid({text}) THEN {text}
        ELSE '[' || array_to_string({items}, ',') || ']' END"""


def object_json(text: str) -> str:
    """JSON as it is, or a Python dict or list. Other text gives NULL."""
    tokens = f"regexp_extract_all({_unwrapped(text)}, {_TOKENS})"
    token = f"""CASE WHEN token[1] IN ('''', '"') THEN {_string("token")}
        WHEN token IN ({_NULLS}) THEN 'null' WHEN token IN ('True', 'False') THEN lower(token)
        WHEN token = '(' THEN '[' WHEN token = ')' THEN ']' ELSE token END"""
    joined = f"array_to_string(list_transform({tokens}, lambda token: {token}), '')"
    checked = let("joined", joined, "CASE WHEN json_valid(joined) THEN joined END")
    return f"CASE WHEN json_valid({text}) THEN {text} ELSE {checked} END"


def _unwrapped(text: str) -> str:
    return rf"regexp_replace({text}, {literal(_WRAPPED)}, '\1\2\3', 'g')"


def _string(quoted: str) -> str:
    body = f"{quoted}[2:-2]"
    escapes = {"\\\\": "\\u005c", "\\'": "'", '\\"': '"', '"': '\\"', "\\x": "\\u00"}
    for printed, in_json in (escapes | {"\n": "\\n", "\r": "\\r", "\t": "\\t"}).items():
        body = f"replace({body}, {literal(printed)}, {literal(in_json)})"
    return f"""coalesce(try_cast('"' || {body} || '"' AS JSON), to_json({quoted}[2:-2]))::VARCHAR"""
