"""Columns from Arrow's C stream, against DuckDB's own rows."""

from contextlib import closing

import pandas as pd
import pytest

from stream_ftrl.batches import Blobs
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.tables.table import SqlTable


@pytest.fixture
def table():
    with closing(SqlTable(pd.DataFrame({"a": [1]}))) as opened:
        yield opened


def values(column):
    if isinstance(column, Blobs):
        return [column.item(row).decode() for row in range(column.size)]
    return column.tolist()


@pytest.mark.parametrize(("size", "batch"), [(0, 5), (1, 5), (100, 13), (135_000, 8191)])
def test_batches_hold_the_rows_of_the_query(table, size, batch):
    query = f"""SELECT -n, hash(n), n / 7, n % 3 = 0, n::INT, repeat('é', n % 9), ''
        FROM range({size}) AS numbers(n)"""
    batches = table.batches(query, batch)
    rows = [row for columns in batches for row in zip(*map(values, columns), strict=True)]
    assert rows == table.rows(query)


def test_a_null_is_not_read_as_a_value(table):
    with pytest.raises(ValueError, match="NULL"):
        list(table.batches("SELECT nullif(range, 3) FROM range(5)"))


def test_a_failure_after_the_first_rows_does_not_pass_for_the_end(table):
    query = "SELECT if(range = 2900000, error('torn'), range) FROM range(3000000)"
    with pytest.raises(SettingsError, match="cannot read the table: torn"):
        list(table.batches(query))


def test_a_sort_without_disk_space_says_so(table):
    table.rows("SET memory_limit = '4MB'; SET max_temp_directory_size = '1MB'")
    with pytest.raises(StreamFtrlError, match="no room to sort"):
        list(table.batches("FROM range(5000000) ORDER BY hash(range)"))
