"""Lists and objects that JSON, Python, NumPy or PostgreSQL printed as text, read back as JSON."""

import json
import re
from collections.abc import Callable
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.tables.columns import Array, Column, Kind, each_distinct, matches, only
from stream_ftrl.tables.nested import members

_QUOTED = r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"'
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_SCALAR = f"(?:{_QUOTED}|{_NUMBER}|True|False|true|false|None|NULL|null|nan|NaN)"
LIST = r"\[.*\]|\{.*\}|\(.*\)|array\(.*\)"
_ITEM = rf"(?:{_SCALAR}|np\.\w+\({_SCALAR}\))"
PLAINLY_A_LIST = rf"\[\s*(?:{_ITEM}(?:,\s*|\s+))*{_ITEM}?\]"
OBJECT = rf"\{{\s*(?:(?:{_QUOTED})\s*:.*)?\}}"
SHORTENED = rf"\[\s*(?:{_SCALAR},?\s+){{3}}\.\.\.(?:,?\s+{_SCALAR}){{3}}\s*\]"
# NumPy 2 prints `np.int64(7)` within a list. Quoted text is matched first, so that it is kept.
_WRAPPED = re.compile(
    rf"({_QUOTED})|\b(?:np\.\w+|Decimal)\(({_SCALAR})\)"
    rf"|\barray\((\[(?:{_QUOTED}|[^\]])*\])(?:,\s*dtype=[^)]*)?\)"
)
_IN_JSON = {"True": "true", "False": "false", "(": "[", ")": "]"}
_IN_JSON |= dict.fromkeys(["None", "NULL", "null", "nan", "NaN", "<NA>"], "null")


def lists(texts: Array) -> Array:
    """Return the JSON of texts that match `LIST`."""
    return _read(texts, _list, pc.starts_with(texts, "["))


def objects(texts: Array) -> Array:
    """Return the JSON of dicts and lists, and null for other text."""
    return _valid(_read(texts, _object, texts.is_valid()))


def _read(texts: Array, convert: Callable[[str], str], may_be_json: Array) -> Array:
    """Leave to Python only what is not JSON, nor differs from it by more than its quotes."""
    requoted = pc.replace_substring(texts, "'", '"')
    found = _valid(only(pc.if_else(matches(texts, r'[^"\\]*'), requoted, texts), may_be_json))
    return pc.coalesce(found, each_distinct(only(texts, found.is_null()), convert))


def _valid(texts: Array) -> Array:
    """Return only the texts that are JSON. One that is too long is left for the hasher to count."""
    errors = members(Column(texts, Kind.JSON)).parse_errors
    return only(texts, pa.array((errors == 0) | (errors == ParseError.TOO_LARGE)))


def _object(text: str) -> str:
    return re.sub(rf"{_QUOTED}|[\w<>]+|[()]", lambda found: _token(found[0]), _unwrapped(text))


def _list(text: str) -> str:
    """Split at commas, or at spaces if all items are numbers or quoted, as NumPy's are."""
    inner = _unwrapped(text)[1:-1].strip()
    is_spaced = re.fullmatch(rf"{_SCALAR}(?:\s+{_SCALAR})*", inner)
    items = re.findall(_QUOTED + (r"|\S+" if is_spaced else r"|[^,\s](?:[^,]*[^,\s])?"), inner)
    return f"[{','.join(map(_item, items))}]"


def _item(text: str) -> str:
    if re.fullmatch(r"-?((0|[1-9]\d*)(\.0*)?|(0|[1-9]\d*)?\.\d*[1-9]|\d(\.\d*)?e[-+]\d\d)", text):
        return str(Decimal(text))
    if re.fullmatch(_QUOTED, text) or (text in _IN_JSON and text not in "()"):
        return _token(text)
    return json.dumps(text)  # other numbers have the key of their text, so 1.10 is not 1.1


def _token(text: str) -> str:
    if text[0] not in "'\"":
        return _IN_JSON.get(text, text)
    # A backslash that starts no escape is doubled, and so stays.
    body = re.sub(r"""(\\[\\'"abfnrtvxuU])|\\""", lambda found: found[1] or r"\\", text[1:-1])
    escaped = body.encode("latin-1", "backslashreplace")
    return json.dumps(escaped.decode("unicode_escape", "replace"))


def _unwrapped(text: str) -> str:
    return _WRAPPED.sub(r"\1\2\3", text)
