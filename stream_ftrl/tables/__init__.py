"""Files and data frames of rows, read with DuckDB and turned into events."""
