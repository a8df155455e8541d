from pathlib import Path
from typing import Annotated

import typer

from stream_ftrl.commands.options import Overrides

_DRAFT_HEAD = """\
# A draft. Keep only the features that your ad server has when it scores:
# a field that is filled in after the click would leak the label.
# Of the client properties only the address is copied, so add any credentials again.
"""


def check(
    config: Annotated[
        Path | None,
        typer.Option("--config", "-c", metavar="FILE", help="Without one, the defaults apply."),
    ] = None,
    overrides: Overrides = None,
    draft: Annotated[
        bool, typer.Option("--draft", help="Print settings that fit the topics.")
    ] = False,
) -> None:
    """Sample your topics and say what is in them. Writes nothing."""
    import yaml

    from stream_ftrl.check import sampling
    from stream_ftrl.check.report import print_findings
    from stream_ftrl.config.loading import build_settings, load_settings
    from stream_ftrl.errors import StreamFtrlError
    from stream_ftrl.monitoring import logs

    defaults = {"name": "clicks", "features": {"*": "category"}}
    settings = load_settings(config, overrides) if config else build_settings(defaults, overrides)
    logs.configure(settings.logs)
    findings = sampling.examine(settings)
    if draft:
        print(_DRAFT_HEAD + yaml.safe_dump(sampling.draft(findings), sort_keys=False), end="")
    elif problems := print_findings(settings, findings):
        raise StreamFtrlError("; ".join(problems) + ".")
