"""The table of limits, against the constants that set them."""

import inspect
from pathlib import Path

from stream_ftrl.cli.serving import serve
from stream_ftrl.config import events as event_settings
from stream_ftrl.config.experiment import LONGEST_ARM_NAME, MOST_ARMS
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.events import arrays, parse_errors, units
from stream_ftrl.join import rules
from stream_ftrl.metrics.experiment import MOST_COUNTED_ARMS
from stream_ftrl.serving import formula
from stream_ftrl.serving.http import connection, routes
from stream_ftrl.serving.reading import requests
from stream_ftrl.sources.schemas import values
from stream_ftrl.tables import csv_files, labelled
from stream_ftrl.trainer import forgetting, learner

PAGE = Path(__file__).parents[1] / "docs" / "limits.md"


def size(count):
    power = (count.bit_length() - 1) // 10
    return f"{count / 1024**power:g} {' KMG'[power]}iB"


def bound(section, name):
    """Return the upper bound of a setting's value, or of its length."""
    checks = section.model_fields[name].metadata
    [found] = [
        getattr(each, key) for each in checks for key in ("le", "max_length") if hasattr(each, key)
    ]
    return found


def test_the_table_has_the_figures_of_the_code():
    flags = inspect.signature(serve).parameters
    feature = event_settings.FeatureSettings
    exponent = f"{parse_errors.MAX_NUMBER:.0e}".removeprefix("1e+")
    slate = size(parse_errors.MAX_SLATE_BYTES)
    expected = {
        "a record,": size(parse_errors.MAX_RECORD_BYTES),
        "a field's dotted name": f"{parse_errors.MAX_NAME_BYTES:,} bytes",
        "nesting": f"{parse_errors.MAX_DEPTH} levels",
        "features of an event": parse_errors.MAX_FEATURES,
        "a number,": "10" + "".join("⁰¹²³⁴⁵⁶⁷⁸⁹"[int(digit)] for digit in exponent),
        "items of a slate": parse_errors.MAX_ITEMS,
        "a slate,": slate,
        "events in an array": arrays._MOST_EVENTS,
        "an Avro decimal": f"{values._LONGEST_DECIMAL} bytes",
        "a dead letter": size(parse_errors.MAX_RECORD_BYTES),
        "a row of a CSV file": size(csv_files.LONGEST_ROW),
        "a line of a table": size(parse_errors.MAX_RECORD_BYTES),
        "a row's weight": int(labelled.MAX_WEIGHT),
        "parts of an id": bound(feature, "of"),
        "a feature's `buckets`": bound(feature, "buckets"),
        "a list's `max_items`": bound(feature, "max_items"),
        "`metrics.slices`": bound(Settings.model_fields["metrics"].annotation, "slices"),
        "`model.factors`": bound(ModelSettings, "factors"),
        "`model.memory_budget`": size(bound(ModelSettings, "memory_budget")),
        "kept impressions": rules.MOST_IDS,
        "values that a model": learner._MOST_FORGOTTEN,
        "combinations": forgetting._MOST_COMBINATIONS,
        "a request's headers": size(connection._MOST_HEAD_BYTES),
        "a request's body": size(flags["max_body_bytes"].default),
        "candidates": flags["max_candidates"].default,
        "a request's copies": f"{slate} plus {requests._GROWTH} times its size",
        "features of an event that": routes._MOST_EXPLAINED,
        "a [formula]": f"{formula._LONGEST:,} characters, {formula._MOST_TERMS} terms",
        "arms in": f"{MOST_ARMS}, with names of {LONGEST_ARM_NAME} characters",
        "arms that a trainer counts": MOST_COUNTED_ARMS,
        "fields among which": units.MOST_FIELDS,
    }
    rows = [line[2:].split(" | ") for line in PAGE.read_text().splitlines() if line[:2] == "| "]
    for (what, figure, _), (start, limit) in zip(rows[1:], expected.items(), strict=True):
        assert what.startswith(start)
        assert figure == (limit if isinstance(limit, str) else f"{limit:,}"), what
