"""Dates as people and spreadsheets write them. The whole column says which number is the day."""

import re
from collections.abc import Iterable

import pyarrow.compute as pc

from stream_ftrl.errors import SettingsError
from stream_ftrl.tables.columns import Array

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
_PART = rf"\d{{1,4}}|(?:{'|'.join(_MONTHS)})[a-z]*"
_IN_NUMBERS = rf"(?i)^{_WEEKDAY}(?P<date>\d\d?[-/. ] ?\d\d?[-/., ]+\d{{1,4}})"
_DATE = re.compile(
    rf"(?a){_WEEKDAY}(?P<first>{_PART})[-/. ] ?(?P<second>{_PART})(?:st|nd|rd|th)?"
    r"[-/., ]+(?P<third>\d{1,4})"
    r"(?:(?:[t:]|,? +(?:at )?)(?P<hour>\d\d?)[:.](?P<minute>\d\d)"
    r"(?:[:.](?P<seconds>\d\d(?:[.,]\d+)?))?[ \u202f]?(?P<half>[ap]m)?)?"
    r" ?(?:z|utc|gmt)?(?:(?P<zone>[-+]\d\d):?(?P<zone_minute>\d\d)?)?"
)
_YEAR_LAST = re.compile(r"^(\w+ \w+) +(\d+) ([\d:.]+(?: \S+)?) (\d{4})$")  # as `date` prints it


def is_day_first(batches: Iterable[Array], column: str) -> bool:
    examples: dict[str, str] = {}
    for texts in batches:
        [dates] = pc.extract_regex(texts, _IN_NUMBERS).flatten()
        for date in dates.unique().drop_null().to_pylist():
            first, second, year = re.findall(r"\d+", date)
            has_dots = date[len(first)] == "."
            signs = {
                "day": int(first) > 12,
                "month": int(second) > 12,
                "short year": len(year) < 4 and not has_dots,
                "both": int(first) != int(second) and not has_dots,
            }
            examples = {sign: date for sign, shows in signs.items() if shows} | examples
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


def as_iso_8601(text: str, day_first: bool) -> str:
    """Return a date in ISO 8601. Other text stays as it is, for the decoder to read or refuse."""
    if not (found := _DATE.fullmatch(_YEAR_LAST.sub(r"\1 \2 \4 \3", text.lower()))):
        return text
    first, second, third, hour, minute, seconds, half, zone, zone_minute = found.groups("")
    if len(first) == 4 and first.isdigit():
        year, month, day = first, second, third
    elif second.isalpha() or (first.isdigit() and day_first):
        day, month, year = first, second, third
    else:
        month, day, year = first, second, third
    if month.isalpha():
        month = str(_MONTHS.index(month[:3]) + 1)
    if half:
        hour = str(int(hour) % 12 + 12 * (half == "pm"))
    date = f"{'20' if len(year) == 2 else ''}{year}-{month:0>2}-{day:0>2}"
    offset = f"{zone}{zone_minute:0>2}" if zone else ""
    return f"{date}T{hour:0>2}:{minute:0>2}:{seconds:0>2}{offset}"
