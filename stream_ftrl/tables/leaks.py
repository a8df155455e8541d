"""Finds columns that give the label away, such as the time spent after a click."""

from collections.abc import Sequence

from stream_ftrl.tables.table import SqlTable

_ROWS, _FEWEST, _LEFT = 10_000, 10, 0.1


def leaking_columns(table: SqlTable, label: str, names: Sequence[str]) -> list[str]:
    """Those that leave under a tenth of the label's entropy, in the first rows.

    Rare values count as one, so an id explains nothing, and a number that only clicks have does.
    """
    texts = ", ".join(table.cells[name].text for name in names)
    left = table.rows(
        f"""WITH cells AS (
            SELECT {table.cell(label).label()} AS label,
                unnest(range({len(names) + 1})) AS place, unnest([{texts}, '']) AS value
            FROM (FROM source LIMIT {_ROWS})
        ), counts AS (
            SELECT place, value, count(*) AS n, sum(label) AS k FROM cells GROUP BY ALL
        ), pooled AS (
            SELECT place, sum(n) AS n, sum(k) AS k FROM counts
            GROUP BY place, n < {_FEWEST}, CASE WHEN counts.n >= {_FEWEST} THEN value END
        )
        SELECT sum(n * ln(n) - k * ln(greatest(k, 1)) - (n - k) * ln(greatest(n - k, 1))),
            least(sum(k), sum(n - k))
        FROM pooled GROUP BY place ORDER BY place"""
    )
    *entropies, (whole, rarer) = left  # the last column is a constant
    if rarer < _FEWEST:
        return []
    return [name for name, (rest, _) in zip(names, entropies, strict=True) if rest < _LEFT * whole]
