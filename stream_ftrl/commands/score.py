import sys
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
    from stream_ftrl.scoring.scorer import Scorer

    if config and not weights:
        settings = load_settings(config, overrides)
        scorer = Scorer.follow(settings.topic("weights"), settings.client, timeout=0)
    elif weights and not config:
        scorer = Scorer.load(weights)
    else:
        raise SettingsError("give either --weights FILE or -c FILE")
    with scorer:
        lines = LineSource("standard input", sys.stdin.buffer, eager=True)  # type: ignore[arg-type]
        if malformed := score_lines(scorer, lines, sys.stdout.buffer, explain):
            print(f"Malformed lines, which have an `error`: {malformed:,}", file=sys.stderr)
