"""What all sections share: strictness, and the units that people write."""

import re
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, model_validator

SECOND, MINUTE, HOUR, DAY = 1000, 60_000, 3_600_000, 86_400_000
_MILLISECONDS = {"d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 1}
_BYTES = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6, "KiB": 2**10, "kB": 1000, "B": 1}


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _words_in_any_case(cls, entry: Any) -> Any:
        return cls._with_plain_words(entry)

    @classmethod
    def _with_plain_words(cls, entry: Any) -> Any:
        """Only the fixed words that a setting chooses from. Names and paths keep their case."""
        if not isinstance(entry, dict):
            return entry
        return entry | {
            name: value.lower()
            for name, field in cls.model_fields.items()
            if isinstance(value := entry.get(name), str)
            and value.lower() in _words(field.annotation)
        }


def _words(annotation: Any) -> list[Any]:
    parts = get_args(annotation)
    if get_origin(annotation) is Literal:
        return list(parts)
    return [word for part in parts for word in _words(part)]


def _parse(value: object, units: dict[str, int], example: str) -> int:
    text = "".join(str(value).split())
    # A capital M could mean months, and a small b bits.
    spellings = {unit.upper(): unit for unit in units if unit != "m"} | {"KB": "kB"}
    text = re.sub(r"[A-Z]+", lambda unit: spellings.get(unit[0], unit[0]), text)
    term = rf"(\d+(?:\.\d+)?)({'|'.join(sorted(units, key=len, reverse=True))})"
    if text != "0" and not re.fullmatch(f"(?:{term})+", text):
        raise ValueError(f"expected a number with a unit ({', '.join(units)}), such as {example}")
    return round(sum(float(number) * units[unit] for number, unit in re.findall(term, text)))


def _format(amount: int, units: dict[str, int]) -> str:
    return next(f"{amount // size}{unit}" for unit, size in units.items() if amount % size == 0)


def parse_duration(value: object) -> int:
    """Milliseconds in `90s` or `1h30m`. A bare number is refused: its unit would be a guess."""
    return _parse(value, _MILLISECONDS, "10m")


def format_duration(milliseconds: int) -> str:
    return _format(milliseconds, _MILLISECONDS) if milliseconds else "0s"


def parse_size(value: object) -> int:
    return _parse(value, _BYTES, "512MiB")


def format_size(size: int) -> str:
    return _format(size, _BYTES)


Duration = Annotated[int, BeforeValidator(parse_duration), PlainSerializer(format_duration)]
Size = Annotated[int, BeforeValidator(parse_size), PlainSerializer(format_size)]
