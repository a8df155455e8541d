"""One pass of `compare`."""

from collections.abc import Sequence
from contextlib import closing

from stream_ftrl.compare.comparison import Comparison
from stream_ftrl.compare.variants import Variant
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.feed.merged import MergedFeed
from stream_ftrl.offline.inputs import LogSpan, TableRows, open_log, open_table
from stream_ftrl.offline.passes import warn_nothing_served
from stream_ftrl.training.pass_learner import PassLearner
from stream_ftrl.training.replay import replay


def compare_variants(
    settings: Settings,
    variants: Sequence[Variant],
    rows: LogSpan | TableRows,
    served: bool,
    fork_from: str | None,
) -> Comparison:
    if fork_from and any(variant.baseline for variant in variants):
        raise SettingsError("--fork-from needs --vary, and no baseline: they have no saved model")
    densest = max((each.settings.sampling for each in variants), key=lambda s: s.negative_rate)
    settings = settings.model_copy(update={"sampling": densest})
    if isinstance(rows, TableRows):
        specs = [FeatureSpec.of(variant.settings) for variant in variants]
        source = open_table(settings, rows, served, fork_from, specs)[1]
    else:
        source = open_log(settings, rows, served, fork_from)
    with closing(source.feed):
        if isinstance(source.feed, MergedFeed):
            for variant in variants:
                source.feed.fields.also_for(variant.settings)
        comparison = Comparison(settings, variants, source)
        learner = PassLearner(settings, source.skips)
        replay(settings, source.feed, learner, [comparison.observe])
    if not learner.model.stats().examples:
        after = f" after what {fork_from} has learnt" if fork_from else ""
        raise StreamFtrlError(f"no impression got a label{after}, so there is nothing to compare.")
    comparison.finish()
    if source.served and not comparison.served:
        warn_nothing_served(settings)
    return comparison
