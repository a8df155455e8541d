import sys
from contextlib import closing
from typing import Annotated

import typer

from stream_ftrl.commands import options


def score(
    weights: options.WeightsFile = None,
    config: options.FollowedConfig = None,
    overrides: options.Overrides = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add what each field and pair adds.")
    ] = False,
) -> None:
    """Predict clicks for JSON Lines of impressions on standard input."""
    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.errors import SettingsError
    from stream_ftrl.files.source import LineSource
    from stream_ftrl.scoring.score_lines import score_lines
    from stream_ftrl.scoring.source import FollowingSource, ModelSource
    from stream_ftrl.weights.file import read_weights

    if config and not weights:
        settings = load_settings(config, overrides)
        source: ModelSource = FollowingSource(settings.topic("weights"), settings.client, timeout=0)
    elif weights and not config:
        source = ModelSource(read_weights(weights))
    else:
        raise SettingsError("give either --weights FILE or -c FILE")
    with closing(source):
        lines = LineSource("standard input", sys.stdin.buffer, eager=True)  # type: ignore[arg-type]
        if malformed := score_lines(source, lines, sys.stdout.buffer, explain):
            print(f"Malformed lines, which have an `error`: {malformed:,}", file=sys.stderr)
