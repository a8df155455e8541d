"""`check`: sample the input, and print findings or a draft of settings that fit it."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from stream_ftrl.cli.options import (
    ClicksFile,
    ImpressionsFile,
    OnlyIfFile,
    Overrides,
    RequestColumn,
    TimeColumn,
)

_TABLES = "A table of labelled rows, as for `fit`, in place of the topics."


def check(
    config: Annotated[
        Path | None,
        typer.Option("--config", "-c", metavar="FILE", help="Without one, the defaults apply."),
    ] = None,
    overrides: Overrides = None,
    impressions: ImpressionsFile = None,
    clicks: ClicksFile = None,
    draft: Annotated[
        bool, typer.Option("--draft", help="Print settings that fit the events.")
    ] = False,
    only_if: OnlyIfFile = None,
    tables: Annotated[list[Path] | None, typer.Argument(metavar="[TABLE]...", help=_TABLES)] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The table's column of 0 and 1.")
    ] = None,
    time: TimeColumn = None,
    request: RequestColumn = None,
) -> None:
    """Sample your topics, files or table and say what is in them. Writes nothing."""
    from stream_ftrl.config.loading import build_settings, load_settings
    from stream_ftrl.errors import SettingsError, StreamFtrlError
    from stream_ftrl.metrics import logs
    from stream_ftrl.tools.check import drafting, report, sampling, table

    defaults = {"name": "clicks", "features": {"*": "category"}}
    settings = load_settings(config, overrides) if config else build_settings(defaults, overrides)
    logs.configure(settings.logs)
    if tables and (impressions or clicks or only_if):
        raise SettingsError("give either a table, or --impressions and --clicks")
    if not tables and (label or time or request):
        raise SettingsError("--label, --time and --request name columns, so give a table too")
    if tables:
        sample = table.sample_table(settings, tables, label, time, request, guess=draft)
    elif impressions or clicks or only_if:
        settings = settings.for_files(only_if_given=bool(only_if))
        samples = sampling.sample_files(impressions or [], clicks or [], only_if or [])
    else:
        samples = sampling.sample_topics(settings)
    if draft:
        if tables:
            text, problems = drafting.draft_table(sample)
        else:
            text, problems = drafting.draft(settings, samples)
        sys.stdout.buffer.write(text.encode())  # settings are UTF-8 in every locale
    elif tables:
        problems = report.print_table_findings(sample)
    else:
        problems = report.print_findings(settings, samples)
    if problems:
        lead = "the draft needs an edit: " if draft else ""
        raise StreamFtrlError(lead + ";\n  ".join(problems) + ".")
