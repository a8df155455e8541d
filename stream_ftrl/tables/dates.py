"""Dates as people and spreadsheets write them. The whole column says which number is the day."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stream_ftrl.errors import SettingsError
from stream_ftrl.tables.columns import TEXT, Array, each_distinct, joined, matches

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_PART = rf"\d{{1,4}}|(?:{'|'.join(_MONTHS)})[a-z]*"
_DATE = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
    rf"(?P<first>{_PART})(?P<mark>[-/. ]) ?(?P<second>{_PART})(?:st|nd|rd|th)?"
    r"[-/., ]+(?P<third>\d{1,4})"
    r"(?:(?:[t:]|,? +(?:at )?)(?P<hour>\d\d?)[:.](?P<minute>\d\d)"
    r"(?:[:.](?P<seconds>\d\d(?:[.,]\d+)?))?[ \x{202f}]?(?P<half>[ap]m)?)?"
    r" ?(?:z|utc|gmt)?(?:(?P<zone>[-+]\d\d):?(?P<zone_minute>\d\d)?)?$"
)
_YEAR_LAST = r"^(\w+ \w+) +(\d+) ([\d:.]+(?: \S+)?) (\d{4})$"  # as `date` prints it
AS_EVENTS = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d[^aApPgG]*)?(\[.*\])?|[\d.]*\d{6}[\d.]*"
"""Times that the decoder reads as they are."""


def _parts(texts: Array) -> dict[str, Array]:
    texts = pc.replace_substring_regex(pc.ascii_lower(texts), _YEAR_LAST, r"\1 \2 \4 \3")
    found = pc.extract_regex(texts, _DATE)
    return {field.name: part for field, part in zip(found.type, found.flatten(), strict=True)}


def _dates(parts: dict[str, Array]) -> Array:
    """Return the dates alone, of which even a long column has few."""
    return joined(parts["first"], "|", parts["second"], "|", parts["third"], "|", parts["mark"])


def is_day_first(batches: Iterable[Array], column: str) -> bool:
    examples: dict[str, Any] = {}
    for texts in batches:
        dates = _dates(_parts(texts))
        for sign, pattern in {
            "day": r"(1[3-9]|[2-9]\d)\|\d+\|.*",
            "month": r"\d\d?\|(1[3-9]|[2-9]\d)\|.*",
            "short year": r"\d\d?\|\d+\|\d{1,3}\|[^.]",
        }.items():
            for example in texts.filter(matches(dates, pattern))[:1].to_pylist():
                examples.setdefault(sign, example)
        for example in texts.filter(each_distinct(dates, _reads_both_ways, pa.bool_()))[:1]:
            examples.setdefault("both", example.as_py())
    if "day" in examples and "month" in examples:
        cause = "has the day first in {day!r}, and the month first in {month!r}"
    elif "day" in examples and "short year" in examples:
        cause = "does not show whether the day or the year is first, as in {short year!r}"
    elif "both" in examples and not examples.keys() & {"day", "month"}:
        cause = "does not show whether the day or the month is first, as in {both!r}"
    else:
        return "month" not in examples  # with dots, the day is first wherever they are used
    raise SettingsError(
        f"{column} {cause.format_map(examples)}. Write it as ISO 8601, or set "
        "impressions.time_format, such as '%d/%m/%Y %H:%M:%S'."
    )


def _reads_both_ways(date: str) -> bool:
    first, second, _, mark = date.split("|")
    are_numbers = first.isdigit() and second.isdigit() and len(first) <= 2
    return are_numbers and int(first) != int(second) and mark != "."


def as_iso_8601(texts: Array, day_first: bool) -> Array:
    """Return dates in ISO 8601. Other text stays as it is, for the decoder to read or refuse."""
    parts = _parts(texts)
    dates = each_distinct(_dates(parts), lambda date: _iso_date(date, day_first))
    hours = each_distinct(joined(parts["hour"], "|", parts["half"]), _iso_hour)
    minutes, seconds, zone_minutes = (
        pc.utf8_lpad(parts[name], 2, "0") for name in ("minute", "seconds", "zone_minute")
    )
    has_zone = pc.not_equal(parts["zone"], "")
    zones = pc.if_else(has_zone, joined(parts["zone"], zone_minutes), pa.scalar("", TEXT))
    return pc.coalesce(joined(dates, "T", hours, ":", minutes, ":", seconds, zones), texts)


def _iso_date(date: str, day_first: bool) -> str:
    first, second, third, _ = date.split("|")
    if len(first) == 4 and first.isdigit():
        year, month, day = first, second, third
    elif second.isalpha() or (first.isdigit() and day_first):
        day, month, year = first, second, third
    else:
        month, day, year = first, second, third
    if month.isalpha():
        month = str(_MONTHS.index(month[:3]) + 1)
    return f"{'20' if len(year) == 2 else ''}{year}-{month:0>2}-{day:0>2}"


def _iso_hour(text: str) -> str:
    digits, half = text.split("|")
    hour = int(digits or 0)
    return f"{hour % 12 + 12 * (half == 'pm') if half else hour:02}"
