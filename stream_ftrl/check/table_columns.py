"""What a table's columns are for, and which hold numbers or lists, before rows become events."""

import re
from contextlib import suppress
from typing import NamedTuple

from stream_ftrl.batches import Records
from stream_ftrl.check.choosing import is_amount, is_id
from stream_ftrl.check.fields import Flat, columns, flat_rows, named, words
from stream_ftrl.check.timing import find_time
from stream_ftrl.config.events import FeatureSettings, ImpressionSettings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.faults import MAX_NUMBER
from stream_ftrl.tables.cells import UNTYPED
from stream_ftrl.tables.layout import object_sql
from stream_ftrl.tables.survey import spell
from stream_ftrl.tables.table import SqlTable

_LABEL = r"((is|was|has) )?(click(ed)?|clk|label|target|y)"
_ID = r"((imp|impression|event) )?(id|uuid)|impid"
# Not `signup_date`: a wrong time would put the rows in a wrong order.
_TIME = (
    r"((event|imp|impression|shown|served|request|log|created) )?"
    r"(time|time ?stamp|date ?time|ts|at|date)( (utc|ms|millis|micros))?"
)
_PRINTED = re.compile(r"\[.*\]|\{[^:]*\}", re.DOTALL)
_WITH_COMMA = re.compile(r"[-+]?[\d.]+,[\d.]+")
_NUMBER, _LIST = FeatureSettings(kind="number"), FeatureSettings(kind="list")
_VECTOR = FeatureSettings(kind="dot", of=("", ""))
_SPREAD = 2000  # rows


class Numbers(NamedTuple):
    """Of a whole column."""

    only: bool
    fractions: bool


def find_label(table: SqlTable) -> str:
    """The one column that has nothing but labels, and is named as a label is."""
    tests = (f"min({table.cell(n).label()}), max({table.cell(n).label()})" for n in table.cells)
    [ends] = table.rows(f"SELECT {', '.join(tests)} FROM source")
    choices = [name for n, name in enumerate(table.cells) if ends[2 * n : 2 * n + 2] == (0, 1)]
    if len(plain := [name for name in choices if _is_called(name, _LABEL)]) == 1:
        return plain[0]
    known = f"These have only 0 and 1: {', '.join(map(repr, (plain or choices)[:30]))}."
    raise SettingsError(
        f"say which column of {table.name} is the label, with --label. "
        + (known if choices else f"None has just 0 and 1. {table.describe_columns()}")
    )


def find_id(table: SqlTable, events: ImpressionSettings) -> str | tuple[str, ...]:
    if "id" in events.model_fields_set or events.id in table.cells:
        return events.id
    for name in sorted(table.cells, key=len, reverse=True):
        if _is_called(name, _ID):
            unique = f"count(DISTINCT nullif({table.cell(name).category()}, 'null')) = count(*)"
            if table.rows(f"SELECT {unique} FROM source")[0][0]:
                return name
    return events.id


def spread_rows(table: SqlTable, size: int) -> list[Flat]:
    """A few from all over the table, with every cell as a category."""
    event = object_sql({name: table.cell(name).category() for name in table.cells})
    rows = "SELECT *, row_number() OVER () AS place FROM source"
    query = f"SELECT {event} FROM ({rows}) WHERE hash(place) % {size // _SPREAD + 1} = 0"
    return flat_rows(Records.of(table.texts(query)))


def with_time(events: ImpressionSettings, rows: list[Flat], given: bool) -> ImpressionSettings:
    """With the column of the time, unless that is `given`, and the pattern that events need."""
    paths = {events.time} | {p for p in columns(rows) if not given and _is_called(p, _TIME)}
    times = [{p: v for p, v in row.items() if p in paths or p[0] == "$"} for row in rows]
    if not (found := find_time(times, events)) or found.path not in paths:
        return events
    pattern = None if found.rival else found.pattern
    return events.model_copy(update={"time": found.path, "time_format": pattern})


def whole_columns(table: SqlTable, names: list[str], rows: list[Flat]) -> dict[str, Numbers]:
    """One word in a million rows makes a column a category, and one fraction makes it a number."""
    with_commas: dict[str, str] = {}
    for name, values in columns(rows).items():
        untyped = name in names and table.cell(name).type == UNTYPED
        if untyped and any(_WITH_COMMA.fullmatch(str(value)) for value in values):
            with suppress(SettingsError):  # what could be either of two numbers stays text
                with_commas |= spell(table, {name: _NUMBER})

    def tests(name: str) -> str:
        cell = table.cell(name)
        plain = cell.feature(_NUMBER) if cell.type == UNTYPED else cell.category()
        spelt = f"nullif({with_commas.get(name, plain)}, 'null')"
        number = f"try_cast({spelt} AS DOUBLE)"
        only = f"count({spelt}) = count({number}) AND max(abs({number})) <= {MAX_NUMBER}"
        if cell.type == UNTYPED:
            only += rf" AND NOT bool_or(regexp_matches({cell.text}, '^0\d+$'))"  # a code
        if cell.type == UNTYPED and not is_amount(name):
            # No program prints both 1.10 and 1.2 for numbers, so these are versions.
            places = rf"length(nullif(regexp_extract({cell.text}, '\.(\d+)$', 1), ''))"
            padded = rf"bool_or(regexp_matches({cell.text}, '\.\d+0$'))"
            only += f" AND NOT ({padded} AND min({places}) < max({places}))"
        return f"{only}, bool_or({number} <> floor({number}))"

    found = table.rows(f"SELECT {', '.join(map(tests, names))} FROM source")[0] if names else ()
    return {
        name: Numbers(bool(only) and not (is_id(name) or named(name, "version")), bool(fractions))
        for name, only, fractions in zip(names, found[::2], found[1::2], strict=True)
    }


def readings(numbers: dict[str, Numbers], rows: list[Flat]) -> dict[str, FeatureSettings]:
    """Entries for the columns whose text a live event would have as a number or an array."""
    fields = {
        name: _NUMBER
        for name, found in numbers.items()
        if found.only and (found.fractions or is_amount(name))
    }
    for name, values in columns(rows).items():
        printed = all(isinstance(value, str) and _PRINTED.fullmatch(value) for value in values)
        # A range such as [18-24] is a category.
        if (
            name in numbers
            and printed
            and any(re.search(r"""[,'"]|\d\.? +-?\d""", v) for v in values)
        ):
            if any(re.fullmatch(r".[-+\d\s,.eE]*\.[-+\d\s,.eE]*.", value) for value in values):
                fields[f"{name} squared"] = _VECTOR.model_copy(update={"of": (name, name)})
            else:
                fields[name] = _LIST
    return fields


def _is_called(name: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, " ".join(words(name.replace(".", "_")))))
