"""Chooses what `check` and a draft look at: a table, files of events, or the topics."""

from typing import Any

from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.sources.samples import Samples, sample_files, sample_topics
from stream_ftrl.tools.check.table import TableSample, sample_table
from stream_ftrl.tools.inputs import LogSpan

DEFAULT_SETTINGS = {"name": "clicks", "features": {"*": "category"}}


def take_sample(
    settings: Settings,
    table: Any,
    label: str | None,
    time: str | None,
    request: str | None,
    span: LogSpan,
    guess: bool,
) -> tuple[Settings, TableSample | Samples]:
    """Return the settings as they apply to the input, and a sample of it.

    With `guess`, a table's time and id are looked for too.
    """
    has_files = bool(span.impressions or span.clicks or span.only_if)
    if table is not None:
        if has_files:
            raise SettingsError("give either a table, or --impressions and --clicks")
        return settings, sample_table(settings, table, label, time, request, guess)
    if label or time or request:
        raise SettingsError("--label, --time and --request name columns, so give a table too")
    if has_files:
        settings = settings.for_files(only_if_given=bool(span.only_if))
        return settings, sample_files(span.impressions, span.clicks, span.only_if)
    return settings, sample_topics(settings)
