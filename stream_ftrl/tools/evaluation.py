"""`evaluate`: judges a chooser on files of decisions, whose clicks may come through the join."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from stream_ftrl.batches import Examples, Features, Hashes, Ints, LabelledRows, Records, Span
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.events import TIMESTAMP, ImpressionSettings
from stream_ftrl.config.settings import SamplingSettings, Settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.join.diagnosis import Diagnosis, refuse_nothing_learnt
from stream_ftrl.join.feed import Bounds
from stream_ftrl.join.interfaces import Feed
from stream_ftrl.join.label_watch import PassWatch
from stream_ftrl.metrics.outcomes import JoinStats
from stream_ftrl.metrics.recent import RecentExamples
from stream_ftrl.serving.offline.estimators import Estimate
from stream_ftrl.serving.offline.evaluation import Evaluation, Labels
from stream_ftrl.sources.files import LineSource, expand, open_lines
from stream_ftrl.tools.inputs import LogSpan, bounded_feed


def add_files(evaluation: Evaluation, patterns: Sequence[Path]) -> None:
    """Add each line of some JSON Lines files as a decision."""
    for path in expand(patterns):
        with ExitStack() as stack:
            _, content = open_lines(path, stack)
            lines = LineSource(str(path), content)
            while not lines.exhausted.all():
                records = lines.read()
                for row, number in enumerate(records.offsets.tolist()):
                    evaluation.add(records.values.item(row), f"{path}, line {number}")


def join_labels(settings: Settings, log: LogSpan, ids: Hashes, times: Ints) -> Labels:
    """Join the log of some chosen items' time, and return what it says of them.

    An item that has no impression was not shown, and so not clicked. But that is known only for a
    time in which the join has labelled other impressions.
    """
    settings = settings.model_copy(update={"sampling": SamplingSettings()})
    grace = settings.join.grace
    bounds = Bounds(Span(int(times.min()) - grace, int(times.max()) + settings.lag), log.flush)
    decoder = Decoder(
        ImpressionSettings(id=settings.impressions.id, time=TIMESTAMP, request_id=None)
    )
    wanted, of_item = np.unique(ids, return_inverse=True)
    is_labelled = np.zeros(len(wanted), np.bool_)
    is_clicked = np.zeros(len(wanted), np.bool_)
    seconds = [np.zeros(0, np.int64)]
    with closing(bounded_feed(settings, bounds, log.impressions, log.clicks, log.only_if)) as feed:
        for examples in _trusted_examples(settings, feed):
            found = _ids_of(examples, decoder)
            rows = wanted.searchsorted(found).clip(max=len(wanted) - 1)
            is_wanted = wanted[rows] == found
            is_labelled[rows[is_wanted]] = True
            is_clicked[rows[is_wanted & examples.labels]] = True
            seconds.append(np.unique(examples.watermarks // SECOND))
    if not is_labelled.any():
        raise StreamFtrlError(
            "none of the decisions' `impression_ids` is that of a labelled impression. Check that "
            "they are what impressions.id names, and each decision's `timestamp`."
        )
    labelled_times = np.unique(np.concatenate(seconds)) * SECOND
    gaps = np.diff(labelled_times, prepend=-np.inf, append=np.inf)
    is_amid_labels = gaps[labelled_times.searchsorted(times, "right")] <= grace
    was_shown = is_labelled[of_item]
    return Labels(was_shown, is_clicked[of_item], is_known=was_shown | is_amid_labels)


def _ids_of(examples: Examples, decoder: Decoder) -> Hashes:
    records = Records.of(examples.values)._replace(keys=examples.keys)
    return decoder.decode(records, now=0).ids


def _trusted_examples(settings: Settings, feed: Feed) -> Iterator[Examples]:
    """Yield a feed's examples. Raise, as a replay would, if their clicks are plainly lost."""
    recent = RecentExamples()
    watch = PassWatch(settings, recent, feed.evidence)
    for examples in iter(feed.next, None):
        yield examples
        for part in map(examples.take, watch.parts(examples.size)):
            no_features = Features.empty(0, 0)._replace(starts=np.zeros(part.size + 1, np.int64))
            rows = LabelledRows.of(part, no_features)
            recent.add(rows)
            watch.add(part.values, rows)
    Diagnosis(JoinStats()).review_pass(feed, final=True)
    feed.dead_letters.finish()
    watch.finish()
    refuse_nothing_learnt(feed.stats(), from_files=not feed.topics)


def summary(result: Estimate) -> str:
    """Return an estimate as lines of text."""
    lines = {"verdict": ": ".join(filter(None, [result.verdict, result.reason]))}
    if result.decisions:
        share = f" ({result.difference / abs(result.logged):+.1%})" if result.logged else ""
        lines |= {
            "value": f"{result.value:.4g}, 95% interval {result.low:.4g} to {result.high:.4g}",
            "self-normalised": f"{result.self_normalised:.4g}",
            "logged": f"{result.logged:.4g}",
            "difference": f"{result.difference:+.3g}{share}, 95% interval "
            f"{result.difference_low:+.3g} to {result.difference_high:+.3g}",
            "decisions": f"{result.decisions:,}, with an effective sample size of "
            f"{result.effective_sample_size:,.0f} and a coverage of {result.coverage:.2f}",
        }
    if result.not_shown:
        lines["not shown"] = f"{result.not_shown:,} chosen items, which have no impression"
    left_out = {
        "malformed": result.malformed,
        "already learnt": result.already_learnt,
        "unlabelled": result.unlabelled,
    }
    if counts := [f"{count:,} {why}" for why, count in left_out.items() if count]:
        lines["left out"] = ", ".join(counts)
    return "\n".join(f"{name:<17}{text}" for name, text in lines.items())
