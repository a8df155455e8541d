"""SQL that turns lists and objects into JSON, from the text of Python, NumPy or PostgreSQL."""

from stream_ftrl.tables.sql import let, literal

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
