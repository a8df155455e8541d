"""Dates as people and spreadsheets spell them. The whole column says which number is the day."""

from stream_ftrl.errors import SettingsError
from stream_ftrl.tables.cells import Cell
from stream_ftrl.tables.sql import let, literal, literals
from stream_ftrl.tables.table import SqlTable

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


def read_dates(table: SqlTable, name: str, cell: Cell) -> Cell:
    """The cell in ISO 8601. What is no date stays as it is, for the decoder to read or refuse."""
    if not cell.may_be_text:
        return cell
    # Most tables spell times as events do, and are spared a pass.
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
