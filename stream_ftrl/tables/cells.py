"""SQL that spells a cell as the JSON that a live event has for the same value. NULL is absent.

Parquet, JSON and data frames have types, which are kept. A CSV has only text, so each cell is
judged by itself: a type guessed for a whole column would read the id `1e234567` as a number.
"""

from typing import NamedTuple

from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.tables.sql import literals

UNTYPED = "UNTYPED"
_ABSENT = literals(["", "\\N", "NULL", "null", "NaN", "nan"])
_TRUTHS = literals(["True", "TRUE", "False", "FALSE"])
_NO_NUMBER = literals(["", "\\n", "null", "na", "n/a", "#n/a", "<na>", "none"])  # NA is Namibia too
# Only what a float is printed as. `007`, `+49` and `1e5` are more likely ids.
_FLOAT = r"-?((0|[1-9]\d*)\.\d*|\.\d+)([eE][-+]?\d{1,3})?|-?[1-9][eE][-+]\d{2,3}"


class Cell(NamedTuple):
    sql: str
    type: str
    """DuckDB's name for it, or UNTYPED."""

    @property
    def is_moment(self) -> bool:
        return self.type == "DATE" or (self.type.startswith("TIMESTAMP") and "[" not in self.type)

    @property
    def text(self) -> str:
        return f"({self.sql} ->> '$')" if self.type == "JSON" else f"{self.sql}::VARCHAR"

    def feature(self, field: FeatureSettings) -> str:
        cell = self.sql
        if field.kind == "number" and self.type in (UNTYPED, "VARCHAR"):
            # Other text goes on, for the hasher to refuse by the field's name.
            return f"""CASE WHEN lower({cell}) NOT IN ({_NO_NUMBER}) THEN
                coalesce(to_json(try_cast({cell} AS DOUBLE)), to_json({cell}))::VARCHAR END"""
        if field.kind == "dot" and self.type in (UNTYPED, "VARCHAR"):
            return self._vector()
        if field.kind == "list" and self.type == UNTYPED:
            if field.separator:
                return f"CASE WHEN {cell} NOT IN ({_ABSENT}) THEN {_json(cell)} END"
            return f"coalesce({_json(f'try_cast({cell} AS VARCHAR[])')}, {self.category()})"
        return self.category()

    def _vector(self) -> str:
        """From text as JSON, NumPy or PostgreSQL prints it. The hasher refuses other text."""
        inner = rf"regexp_extract({self.sql}, '(?s)^\s*[\[{{]\s*(.*?)\s*[\]}}]\s*$', 1)"
        items = rf"regexp_split_to_array({inner}, '\s*,\s*|\s+')"
        number = f"""CASE WHEN lower(item) NOT IN ({_NO_NUMBER}) THEN
            coalesce(to_json(try_cast(item AS DOUBLE)), to_json(item)) END"""
        return rf"""CASE
            WHEN lower({self.sql}) IN ({_NO_NUMBER}, 'nan', '[]', '{{}}') THEN NULL
            WHEN {inner} = '' THEN {_json(self.sql)}
            ELSE {_json(f"list_transform({items}, lambda item: {number})")} END"""

    def category(self) -> str:
        cell = self.sql
        if self.type.endswith(("INT", "INTEGER")) or self.type in ("BOOLEAN", "JSON"):
            return f"{cell}::VARCHAR"
        if self.type in ("FLOAT", "DOUBLE"):  # as text, a 32-bit 0.1 gains no digits
            return f"CASE WHEN isfinite({cell}) THEN {cell}::VARCHAR END"
        if self.type != UNTYPED:
            return _json(cell)
        # JSON wants a digit on both sides of the point. No float is made, so long ids stay whole.
        number = rf"""regexp_replace(regexp_replace({cell}, '^(-?)\.', '\10.'),
            '\.($|[eE])', '\1')"""
        return f"""CASE
            WHEN {cell} IN ({_ABSENT}) THEN NULL
            WHEN {cell} IN ({_TRUTHS}) THEN lower({cell})
            WHEN regexp_full_match({cell}, '{_FLOAT}') THEN {number}
            ELSE {_json(cell)} END"""

    def time(self) -> str:
        if self.is_moment:
            return f"epoch_ms({self.sql})::VARCHAR"
        return _json(self.sql) if self.type == UNTYPED else self.category()

    def label(self) -> str:
        """1, 0, or -1 for what is no label."""
        if self.type == "BOOLEAN" or self.type.endswith(("INT", "INTEGER")):  # spares the text
            return f"CASE {self.sql}::DOUBLE WHEN 1 THEN 1 WHEN 0 THEN 0 WHEN -1 THEN 0 ELSE -1 END"
        return f"""CASE try_cast({self.text} AS DOUBLE) WHEN 1 THEN 1 WHEN 0 THEN 0 WHEN -1 THEN 0
            ELSE CASE lower({self.text}) WHEN 'true' THEN 1 WHEN 'false' THEN 0 ELSE -1 END END"""


def _json(sql: str) -> str:
    return f"to_json({sql})::VARCHAR"
