"""The base class of every section of the settings, and the units of durations and sizes.

People write `90s` and `512MiB`. The code sees whole milliseconds and bytes.
"""

import re
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, model_validator

SECOND = 1000  # milliseconds
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

# Largest first, since an amount is written in the first unit that divides it.
_MILLISECONDS = {"d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 1}
_BYTES = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6, "KiB": 2**10, "kB": 1000, "B": 1}


class Section(BaseModel):
    """A part of the settings. It cannot change, and refuses keys that it does not know."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _words_in_any_case(cls, entry: Any) -> Any:
        return cls._with_plain_words(entry)

    @classmethod
    def _with_plain_words(cls, entry: Any) -> Any:
        """Return the entry with its fixed words, such as `Category`, in lower case.

        Only the words that a setting chooses from change. Names and paths keep their case.
        """
        if not isinstance(entry, dict):
            return entry
        lowered = {}
        for name, field in cls.model_fields.items():
            value = entry.get(name)
            if isinstance(value, str) and value.lower() in _words(field.annotation):
                lowered[name] = value.lower()
        return entry | lowered


def _words(annotation: Any) -> list[Any]:
    """Return the values of every `Literal` in a type, at any depth."""
    parts = get_args(annotation)
    if get_origin(annotation) is Literal:
        return list(parts)
    return [word for part in parts for word in _words(part)]


def _parse(value: object, units: dict[str, int], example: str) -> int:
    """Return the sum of terms such as `1h30m`, in the smallest unit. Spaces do not matter."""
    text = "".join(str(value).split())
    # Units may be in capitals. But a capital M could mean months, and a small b bits.
    canonical = {unit.upper(): unit for unit in units if unit != "m"} | {"KB": "kB"}
    text = re.sub(r"[A-Z]+", lambda unit: canonical.get(unit[0], unit[0]), text)
    longest_first = sorted(units, key=len, reverse=True)  # so that `ms` is not read as `m`
    term = rf"(\d+(?:\.\d+)?)({'|'.join(longest_first)})"
    if text != "0" and not re.fullmatch(f"(?:{term})+", text):
        raise ValueError(f"expected a number with a unit ({', '.join(units)}), such as {example}")
    return round(sum(float(number) * units[unit] for number, unit in re.findall(term, text)))


def _format(amount: int, units: dict[str, int]) -> str:
    """Return an amount as text, in the largest unit that divides it."""
    return next(f"{amount // size}{unit}" for unit, size in units.items() if amount % size == 0)


def parse_duration(value: object) -> int:
    """Return the milliseconds in `90s` or `1h30m`. A bare number other than 0 is refused."""
    return _parse(value, _MILLISECONDS, "10m")


def format_duration(milliseconds: int) -> str:
    """Return a duration as the settings write it, such as `90s`."""
    return _format(milliseconds, _MILLISECONDS) if milliseconds else "0s"


def parse_size(value: object) -> int:
    """Return the bytes in `512MiB` or `2GB`. A bare number other than 0 is refused."""
    return _parse(value, _BYTES, "512MiB")


def format_size(size: int) -> str:
    """Return a number of bytes as the settings write it, such as `512MiB`."""
    return _format(size, _BYTES)


Duration = Annotated[int, BeforeValidator(parse_duration), PlainSerializer(format_duration)]
Size = Annotated[int, BeforeValidator(parse_size), PlainSerializer(format_size)]
