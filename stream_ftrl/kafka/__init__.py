"""Topics as sources of records and as snapshot logs."""
