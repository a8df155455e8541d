import sys
from pathlib import Path
from typing import Annotated

import typer

from stream_ftrl.commands.options import ClicksFile, ImpressionsFile, OnlyIfFile, Overrides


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
) -> None:
    """Sample your topics or files and say what is in them. Writes nothing."""
    from stream_ftrl.check import drafting, report, sampling
    from stream_ftrl.config.events import OnlyIfSettings
    from stream_ftrl.config.loading import build_settings, load_settings
    from stream_ftrl.errors import SettingsError, StreamFtrlError
    from stream_ftrl.monitoring import logs

    defaults = {"name": "clicks", "features": {"*": "category"}}
    settings = load_settings(config, overrides) if config else build_settings(defaults, overrides)
    logs.configure(settings.logs)
    if impressions or clicks or only_if:
        if settings.only_if and not only_if:
            raise SettingsError(
                "the settings have `only_if`, so give its events with --only-if FILE"
            )
        if only_if and not settings.only_if:
            settings = settings.model_copy(update={"only_if": OnlyIfSettings()})
        samples = sampling.sample_files(impressions or [], clicks or [], only_if or [])
    else:
        samples = sampling.sample_topics(settings)
    if draft:
        text, problems = drafting.draft(settings, samples)
        sys.stdout.buffer.write(text.encode())  # settings are UTF-8 in every locale
    else:
        problems = report.print_findings(settings, samples)
    if problems:
        lead = "the draft needs an edit: " if draft else ""
        raise StreamFtrlError(lead + ";\n  ".join(problems) + ".")
