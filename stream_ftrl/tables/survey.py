"""Decides by the whole column how its cells are read, in one pass over the columns in use.

`1.10` is a price among `2.50`, and a version among `1.9`. So the pass notes which forms each column
holds, and the column gets SQL for those forms alone. Likewise for dates as people and spreadsheets
write them: the whole column says which number is the day.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import IntFlag, auto

from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.errors import SettingsError
from stream_ftrl.tables import sql
from stream_ftrl.tables.sql import (
    ABSENT,
    FLOAT,
    NO_NUMBER,
    TRUTHS,
    UNTYPED,
    Cell,
    as_json,
    float_json,
    let,
    literal,
    literals,
    number_json,
)
from stream_ftrl.tables.table import SqlTable


class Form(IntFlag):
    TEXT = auto()
    ABSENT = auto()
    LOOSE = auto()  # .5 or 5., which JSON does not take
    MISSING = auto()  # NA: absent among numbers, and else text
    TRUTH = auto()
    T = auto()
    F = auto()
    WHOLE = auto()
    TWO_DIGITS = auto()
    PADDED = auto()  # 08
    WHOLE_FLOAT = auto()  # 7.0
    FRACTION = auto()
    END_ZERO = auto()  # 1.10
    VERSION = auto()  # 1.2.3
    ROUNDED = auto()  # a float too large to hold each whole number
    LIST = auto()
    SHORTENED = auto()  # [0 1 2 ... 7 8 9]
    OBJECT = auto()
    POINT = auto()  # the decimal mark is surely a point
    COMMA = auto()
    EITHER_POINT = auto()  # 1.234
    EITHER_COMMA = auto()
    GROUPED = auto()  # 1,234.5


_MISSING = "'NA', '<NA>', '#N/A'"
_SPACES = r" '\x{a0}\x{202f}\x{2019}"  # between thousands
_FLOATS = Form.WHOLE_FLOAT | Form.FRACTION | Form.ROUNDED
_WHOLES = Form.WHOLE | Form.TWO_DIGITS


def _matches(pattern: str, cell: str = "cell") -> str:
    return f"regexp_full_match({cell}, {literal(pattern)})"


def _grouped(separators: str, decimal: str) -> str:
    return rf"[-+]?[1-9]\d{{0,2}}([{separators}]\d{{2,3}})*[{separators}]\d{{3}}([{decimal}]\d*)?"


_WITH_COMMA = rf"[-+]?\d*,\d+([eE][-+]?\d+)?|{_grouped('.' + _SPACES, ',')}"
_WITH_POINT = _grouped("," + _SPACES, ".")
_ROUNDED = r"-?\d\.\d+(e\+(1[6-9]|[23]\d)|E\+1\d)"  # by Python, or by a spreadsheet
_EITHER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
# The form of a `cell`, for each way to read a column. Cheap tests come first.
_FORMS = {
    "category": f"""CASE
        WHEN ascii(cell) BETWEEN 45 AND 57 THEN CASE
            WHEN NOT contains(cell, '.') THEN CASE
                WHEN {_matches("-?(0|[1-9][0-9]*)")} THEN
                    if(strlen(cell) = 2, {Form.TWO_DIGITS}, {Form.WHOLE})
                WHEN strlen(cell) = 2 AND {_matches("0[0-9]")} THEN {Form.PADDED}
                WHEN contains(cell, '-') OR contains(cell, '+') THEN
                    if({_matches(FLOAT)}, {Form.FRACTION}, {Form.TEXT})
                ELSE {Form.TEXT} END
            WHEN {_matches("-?(0|[1-9][0-9]*)[.][0-9]*[1-9]")} THEN {Form.FRACTION}
            WHEN {_matches("-?(0|[1-9][0-9]*)[.]0*")} THEN
                if(suffix(cell, '.'), {Form.WHOLE_FLOAT | Form.LOOSE}, {Form.WHOLE_FLOAT})
            WHEN {_matches(_ROUNDED)} THEN {Form.ROUNDED}
            WHEN {_matches("-?(0|[1-9][0-9]*)[.][0-9]+")} THEN {Form.FRACTION | Form.END_ZERO}
            WHEN {_matches(FLOAT)} THEN {Form.FRACTION | Form.LOOSE}
            ELSE {Form.TEXT | Form.VERSION} END
        WHEN ascii(cell) = 91 AND {_matches(sql.PLAINLY_A_LIST)} AND suffix(cell, ']')
            THEN {Form.LIST}
        WHEN ascii(cell) = 123 AND {_matches(sql.OBJECT)} THEN {Form.OBJECT}
        WHEN strlen(cell) > 5 THEN {Form.TEXT}
        WHEN cell IN ({ABSENT}) THEN {Form.ABSENT}
        WHEN cell IN ({_MISSING}) THEN {Form.MISSING}
        WHEN cell IN ({TRUTHS}, 'true', 'false') THEN {Form.TRUTH}
        WHEN cell = 't' THEN {Form.T} WHEN cell = 'f' THEN {Form.F}
        ELSE {Form.TEXT} END""",
    "number": f"""CASE
        WHEN try_cast(cell AS DOUBLE) IS NOT NULL THEN CASE WHEN NOT contains(cell, '.') THEN 0
            WHEN cell[-4] = '.' AND {_matches(_EITHER)} THEN {Form.EITHER_POINT}
            ELSE {Form.POINT} END
        WHEN {_matches(_EITHER)} THEN {Form.EITHER_COMMA}
        WHEN {_matches(_WITH_POINT)} THEN
            if(regexp_matches(cell, '[.,]'), {Form.GROUPED | Form.POINT}, {Form.GROUPED})
        WHEN {_matches(_WITH_COMMA)} THEN {Form.COMMA} ELSE 0 END""",
    "list": f"""CASE WHEN cell IN ({ABSENT}, {_MISSING}, 'None') THEN 0
        WHEN contains(cell, '...') AND {_matches(sql.SHORTENED)} THEN {Form.SHORTENED}
        WHEN {_matches(sql.LIST)} THEN {Form.LIST} ELSE {Form.TEXT} END""",
}

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_PART = rf"\d{{1,4}}|(?:{'|'.join(_MONTHS)})[a-z]*"
_DATE = (
    rf"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?({_PART})([-/. ]) ?({_PART})(?:st|nd|rd|th)?"
    r"[-/., ]+(\d{1,4})(?:(?:[t:]|,? +(?:at )?)(\d\d?)[:.](\d\d)(?:[:.](\d\d)([.,]\d+)?)?"
    r"[ \x{202f}]?([ap]m)?)? ?(?:z|utc|gmt)?(?:([-+]\d\d):?(\d\d)?)?$"
)
_NAMES = literals(
    ["a", "mark", "b", "c", "hour", "minute", "second", "fraction", "half", "zone", "zone_minute"]
)
_YEAR_LAST = r"^(\w+ \w+) +(\d+) ([\d:.]+(?: \S+)?) (\d{4})$"  # as `date` prints it
_AS_EVENTS = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d[^aApPgG]*)?(\[.*\])?|[\d.]*\d{6}[\d.]*"
_GLANCE = 2048


def feature_sqls(table: SqlTable, fields: Mapping[str, FeatureSettings]) -> dict[str, str]:
    """For each column, the SQL of the JSON that a live event has for its cell."""
    cells = {name: table.cell(name) for name in fields}
    ways = {name: _way(cells[name], field) for name, field in fields.items()}
    found = _survey(table, {name: (cells[name], way) for name, way in ways.items() if way})
    feature_sql = {}
    for name, cell in cells.items():
        forms, way = found.get(name, Form(0)), ways[name]
        if cause := _ambiguity(forms):
            raise SettingsError(f"{table.name}: the column {name!r} {cause}")
        if way == "category":
            feature_sql[name] = _category(
                cell, forms, Form.PADDED in forms and _is_folder(table, name)
            )
        elif way == "number":
            feature_sql[name] = _number(cell, forms)
        elif way == "list" and forms and (cell.type == UNTYPED or forms == Form.LIST):
            feature_sql[name] = f"""CASE WHEN {_matches(sql.LIST, cell.text)}
                THEN {sql.list_json(cell.text)}
                WHEN {"true" if Form.TEXT in forms else "false"} THEN {cell.category()} END"""
        else:
            feature_sql[name] = cell.feature(fields[name])
    return feature_sql


def unpack(table: SqlTable, names: Iterable[str]) -> None:
    """Makes JSON of those columns, which paths go into, that hold their objects as text."""
    for name in names:
        if not (cell := table.cell(name)).may_be_text:
            continue
        present = f"{cell.text} NOT IN ({ABSENT}, {_MISSING}, 'None')"
        start = literal(r'^"\s*[{[]' if cell.type == "JSON" else r"^\s*[{[]")
        packed = f"regexp_matches({cell.sql if cell.type == 'JSON' else cell.text}, {start})"
        if table.rows(f"SELECT {packed} FROM source WHERE {present} LIMIT 1") == [(True,)]:
            unpacked = f"(CASE WHEN {present} THEN {_object(name, cell)} END)::JSON"
            table.cells[name] = Cell(unpacked, "JSON")


def _is_folder(table: SqlTable, name: str) -> bool:
    [(file,)] = table.rows("SELECT file FROM source LIMIT 1")
    return f"/{name.lower()}=" in (file or "").lower()


def _object(name: str, cell: Cell) -> str:
    cause = literal(f"the column {name!r} has text that is not JSON")
    return f"""coalesce({sql.object_json(cell.text)},
        error({cause} || coalesce(', in ' || file, '')))"""


def _way(cell: Cell, field: FeatureSettings) -> str | None:
    """None if the type says all."""
    if field.kind == "dot" or field.separator:
        return None
    if field.kind in ("number", "list"):
        return field.kind if cell.is_text else None
    return {UNTYPED: "category", "DOUBLE": "float", "FLOAT": "float"}.get(cell.type)


def _survey(table: SqlTable, columns: Mapping[str, tuple[Cell, str]]) -> dict[str, Form]:
    """The columns are stacked, since DuckDB gives each expression buffers of its own."""
    stacks = defaultdict(list)
    for name, (cell, way) in sorted(columns.items(), key=lambda each: each[1][1]):
        stacks[cell.type if way == "float" else "text"].append(name)
    found = {}
    for type_, names in stacks.items():
        cells = ", ".join(
            columns[n][0].text if type_ == "text" else columns[n][0].sql for n in names
        )
        if type_ == "text":
            ends = {columns[name][1]: n for n, name in enumerate(names)}
            cases = " ".join(f"WHEN n <= {end} THEN {_FORMS[way]}" for way, end in ends.items())
            form = f"CASE {cases} END"
            places = f"CASE WHEN form & {_FLOATS} > 0 THEN strlen(cell) - strpos(cell, '.') END"
        else:
            form = f"""CASE WHEN NOT isfinite(cell) THEN 0
                WHEN abs(cell) > {2 ** (53 if type_ == "DOUBLE" else 24)} THEN {Form.ROUNDED}
                WHEN cell <> floor(cell) THEN {Form.FRACTION} ELSE 0 END"""
            places = "0"
        stacked = f"SELECT unnest([{cells}]) AS cell, unnest(range({len(names)})) AS n FROM source"
        for n, bits, even in table.rows(
            f"""SELECT n, bit_or(form), min(places) = max(places) FROM (
                SELECT n, form, {places} AS places FROM (
                    SELECT n, cell, {form} AS form FROM ({stacked}) WHERE cell IS NOT NULL)
            ) GROUP BY n"""
        ):
            # Where all have as many places, zeros at the end are padding, and no two values merge.
            found[names[n]] = Form(bits) & ~Form.END_ZERO if even else Form(bits)
    return found


def _ambiguity(forms: Form) -> str | None:
    if Form.ROUNDED in forms and not forms & (Form.FRACTION | Form.TEXT):
        return (
            "has whole numbers as floats that are too large to keep every digit, so ids may have "
            "merged. Give it as text or as integers (Int64 in pandas), or make it a `number`."
        )
    if Form.SHORTENED in forms:
        return "has lists that NumPy cut short with `...`. Write them as JSON, or use Parquet."
    point, comma = Form.POINT in forms, Form.COMMA in forms
    if (Form.EITHER_COMMA in forms and point == comma) or (
        Form.EITHER_POINT in forms and point and comma
    ):
        return (
            "has numbers such as 1,234 or 1.234, and its others do not show whether that is a "
            "decimal mark or a thousands mark. Write it with decimal points and no thousands marks."
        )
    return None


def _category(cell: Cell, forms: Form, padded_folder: bool) -> str:
    text, others = cell.sql, forms & ~(Form.MISSING | Form.ABSENT | Form.LOOSE)
    absent, value = f"{ABSENT}, {_MISSING}", as_json(text)
    if Form.T in forms and others in Form.T | Form.F | Form.TRUTH:
        value = f"(lower({text}[1]) = 't')::VARCHAR"
    elif padded_folder and others in Form.PADDED | _WHOLES:
        value = f"{text}::HUGEINT::VARCHAR"  # hour=08
    elif others and others in (Form.LIST if cell.listed else Form.LIST | Form.OBJECT):
        value = f"""CASE WHEN {text}[1] = '[' THEN {sql.list_json(text)}
            ELSE coalesce({sql.object_json(text)}, {value}) END"""
    elif others and others in _WHOLES | _FLOATS and Form.LOOSE not in forms:
        value = text
    else:
        numbers = others in _FLOATS | _WHOLES | Form.TRUTH
        if not (others and numbers):
            absent = ABSENT
        # Whole floats beside words are what `fillna("other")` leaves of integers.
        whole = not forms & (Form.FRACTION | Form.VERSION)
        if forms & _FLOATS and (numbers or whole):
            value = f"if({_matches(FLOAT, text)}, {float_json(text)}, {value})"
        if Form.TRUTH in forms:
            value = f"if({text} IN ({TRUTHS}), lower({text}), {value})"
    if not forms & (Form.ABSENT | Form.MISSING):
        return value
    return f"CASE WHEN {text} NOT IN ({absent}) THEN {value} END"


def _number(cell: Cell, forms: Form) -> str:
    text = plain = cell.text
    spaces = f"regexp_replace({text}, {literal(f'[{_SPACES}]')}, '', 'g')"
    if forms & (Form.GROUPED | Form.EITHER_COMMA):
        plain = f"if({_matches(_WITH_POINT, text)}, replace({spaces}, ',', ''), {plain})"
    if Form.COMMA in forms:
        plain = f"if({_matches(_WITH_COMMA, text)}, translate({spaces}, ',.', '.'), {plain})"
    return f"CASE WHEN lower({text}) NOT IN ({NO_NUMBER}) THEN {number_json(plain, text)} END"


def read_dates(table: SqlTable, name: str, cell: Cell) -> Cell:
    """The cell in ISO 8601. What is no date stays as it is, for the decoder to read or refuse."""
    if not cell.may_be_text:
        return cell
    # Most tables write times as events do, and need no pass.
    first = f"SELECT {cell.text} AS cell FROM source LIMIT {_GLANCE}"
    if not table.rows(f"FROM ({first}) WHERE NOT regexp_full_match(cell, '{_AS_EVENTS}') LIMIT 1"):
        return cell
    text = rf"regexp_replace(lower({cell.text}), '{_YEAR_LAST}', '\1 \2 \4 \3')"
    parts = f"regexp_extract({text}, {literal(_DATE)}, [{_NAMES}])"
    day_first = str(_is_day_first(table, name, cell, parts)).lower()
    year = "CASE length(p.c) WHEN 2 THEN '20' || p.c WHEN 4 THEN p.c END"
    date = f"""CASE WHEN regexp_full_match(p.a, '\\d{{4}}') THEN {_date("p.a", "p.b", "p.c")}
        WHEN p.b >= 'a' OR (p.a < 'a' AND {day_first}) THEN {_date(year, "p.b", "p.a")}
        ELSE {_date(year, "p.a", "p.b")} END"""
    hour = "('0' || p.hour)::INT"
    hour = f"CASE p.half WHEN '' THEN {hour} WHEN 'am' THEN {hour} % 12 ELSE {hour} % 12 + 12 END"
    iso = f"""{date} || printf('T%02d:%s:%s%s', {hour}, lpad(p.minute, 2, '0'),
        lpad(p.second, 2, '0'), p.fraction)
        || CASE WHEN p.zone = '' THEN '' ELSE p.zone || lpad(p.zone_minute, 2, '0') END"""
    return Cell(f"coalesce({let('p', parts, iso)}, {cell.text})", "VARCHAR")


def _date(year: str, month: str, day: str) -> str:
    number = (
        f"coalesce(try_cast({month} AS INT), list_position([{literals(_MONTHS)}], {month}[:3]))"
    )
    return f"try(make_date(({year})::INT, {number}::INT, {day}::INT))::VARCHAR"


def _is_day_first(table: SqlTable, name: str, cell: Cell, parts: str) -> bool:
    [(days, months, open_case, short_year)] = table.rows(
        f"""SELECT min(cell) FILTER (a > 12), min(cell) FILTER (b > 12),
            min(cell) FILTER (a <> b AND mark <> '.'), min(cell) FILTER (short AND mark <> '.')
        FROM (SELECT cell, try_cast(p.a AS INT) AS a, try_cast(p.b AS INT) AS b, p.mark AS mark,
            length(p.c) < 4 AS short FROM (SELECT {cell.text} AS cell, {parts} AS p FROM source))
        WHERE a < 100 AND b IS NOT NULL"""
    )
    if days and months:
        cause = f"has the day first in {days!r}, and the month first in {months!r}"
    elif days and short_year:
        cause = f"does not show whether the day or the year is first, as in {short_year!r}"
    elif open_case and not (days or months):
        cause = f"does not show whether the day or the month is first, as in {open_case!r}"
    else:
        return not months  # with dots, the day is first wherever they are used
    raise SettingsError(
        f"{table.name}: the column {name!r} {cause}. Write it as ISO 8601, or set "
        "impressions.time_format, such as '%d/%m/%Y %H:%M:%S'."
    )
