"""The pass of `compare`: opens its input, and trains the variants on it."""

from collections.abc import Sequence
from contextlib import closing

from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.tools.compare.comparison import Comparison
from stream_ftrl.tools.compare.variants import Variant
from stream_ftrl.tools.inputs import (
    ForkFrom,
    LogSpan,
    TableRows,
    open_log,
    open_table,
    warn_of_known_rows,
)
from stream_ftrl.tools.passes import warn_nothing_served
from stream_ftrl.tools.trials import run_pass


def compare_variants(
    settings: Settings,
    variants: Sequence[Variant],
    rows: TableRows,
    span: LogSpan,
    served: bool,
    fork_from: ForkFrom,
) -> Comparison:
    """Train on the table if there is one, or else on the log, at the highest sampling rate."""
    if fork_from and any(variant.baseline for variant in variants):
        raise SettingsError("--fork-from needs --vary, and no baseline: they have no saved model")
    densest = max((each.settings.sampling for each in variants), key=lambda s: s.negative_rate)
    settings = settings.model_copy(update={"sampling": densest})
    if rows.data is None:
        source = open_log(settings, span, served, fork_from, [each.settings for each in variants])
    elif span.start or span.stop or span.examples or span.files:
        raise SettingsError("a table is read whole, and in place of impressions and clicks")
    else:
        specs = [FeatureSpec.of(variant.settings) for variant in variants]
        _, source = open_table(settings, rows, served, fork_from, specs)
    with closing(source.feed):
        comparison = Comparison(settings, variants, source)
        _, status = run_pass(settings, source.feed, comparison)
    if not comparison.examples:
        after = " after what the fork has learnt" if fork_from else ""
        raise StreamFtrlError(f"no impression got a label{after}, so there is nothing to compare.")
    assert status.join
    warn_of_known_rows(source, status.join.impressions)
    comparison.check()
    if source.served and not comparison.served:
        warn_nothing_served(settings)
    return comparison
