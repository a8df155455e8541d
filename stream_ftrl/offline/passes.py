"""One pass over a table or a log, with the files and the saved model that it leaves."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from stream_ftrl.batches import LabelledRows, Span
from stream_ftrl.compare import plots
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import format_time, parse_bounds, parse_span, wall_time
from stream_ftrl.errors import SettingsError
from stream_ftrl.evaluation.quality import Quality
from stream_ftrl.evaluation.served import ServedLoss
from stream_ftrl.events.features import ALL_OTHERS
from stream_ftrl.feed.log_feed import Bounds
from stream_ftrl.feed.protocol import Feed
from stream_ftrl.feed.replayed import bounded_feed
from stream_ftrl.feed.table import table_feed
from stream_ftrl.files.opening import expand
from stream_ftrl.files.outputs import check_outputs
from stream_ftrl.monitoring.status import Status
from stream_ftrl.tables.table import table_files
from stream_ftrl.training import replay as replaying
from stream_ftrl.training.learner import Learner
from stream_ftrl.training.pipeline import Observer, Pipeline
from stream_ftrl.training.skips import check_over
from stream_ftrl.weights.file import write_weights
from stream_ftrl.weights.header import Header

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PassOutputs:
    report: Path | None = None
    predictions: Path | None = None
    weights: Path | None = None
    plot: Path | None = None
    fields_plot: Path | None = None
    name: str | None = None
    """Of the model that will be saved."""
    config: Path | None = None
    """The settings file, which no output may replace."""
    observers: Sequence[Observer] = ()

    def check(self, settings: Settings, inputs: Sequence[Path]) -> None:
        files = [self.report, self.predictions, self.weights, self.plot, self.fields_plot]
        check_outputs(files, [self.config, *inputs])
        for path in filter(None, (self.plot, self.fields_plot)):
            plots.check_plot(path)
        if self.name:
            replaying.check_name_is_free(settings.renamed(self.name))


@dataclass(frozen=True, kw_only=True)
class LogSpan:
    """What a replay reads: files if they are given, and else topics."""

    start: str | None = None
    stop: str | None = None
    impressions: Sequence[Path] = ()
    clicks: Sequence[Path] = ()
    examples: bool = False
    flush: bool = False
    skips: Sequence[str] = ()
    force: bool = False


class FinishedPass(NamedTuple):
    settings: Settings
    """Under the name that the model is saved as."""
    pipeline: Pipeline
    status: Status
    digest: str
    report: dict[str, Any]
    unread: Sequence[str]
    """Columns that the weights are to ignore."""

    def write_weights(self, path: Path) -> None:
        model, clock = self.pipeline.settled().model, self.pipeline.feed.clock
        features = (
            dict.fromkeys(self.unread, FeatureSettings(kind="ignore")) | self.settings.features
        )
        settings = self.settings.model_copy(update={"features": features})
        header = Header.of(settings, 0, clock, model.stats().examples, wall_time())
        write_weights(path, header, model.weights())

    def save(self) -> None:
        replaying.save_as(self.settings, self.pipeline)


def fit_table(
    settings: Settings,
    data: Any,
    label: str,
    time: str | None,
    request: str | None,
    outputs: PassOutputs,
) -> FinishedPass:
    outputs.check(settings, table_files(data))
    with closing(table_feed(settings, data, label, time, request)) as feed:
        if outputs.name:
            _check_run_can_go_on(feed.last_time, settings)
        # Under "*", a scorer that is handed the same table would take these for features.
        unread = feed.reserved if ALL_OTHERS in settings.features else []
        return _learn(settings, feed, outputs, unread=unread)


def _check_run_can_go_on(last: int | None, settings: Settings) -> None:
    if last is None:
        raise SettingsError("--as needs --time, since `run` goes on from the table's last time")
    if last > wall_time() + settings.join.grace:
        raise SettingsError(
            f"the table ends in the future, at {format_time(last)}, and `run` would learn nothing "
            "until then. Times without an offset are read as UTC."
        )


def replay_log(
    settings: Settings, span: LogSpan, served: bool, outputs: PassOutputs
) -> FinishedPass:
    now, files = wall_time(), (span.impressions, span.clicks)
    bounds = Bounds(parse_bounds(span.start, span.stop, now), span.flush)
    skips = [parse_span(text, now) for text in span.skips]
    if outputs.name and not span.force:
        check_over(skips, now)
    outputs.check(settings, expand([*span.impressions, *span.clicks]))
    early = None
    if served and settings.fresh.enabled:
        early = _early_rows(
            bounded_feed(settings.early(), bounds, *files), Learner(settings, skips)
        )
    serving = ServedLoss(settings, early) if served else None
    feed = bounded_feed(settings, bounds, *files, span.examples)
    return _learn(settings, feed, outputs, skips, serving)


def _early_rows(feed: Feed, learner: Learner) -> Iterator[LabelledRows]:
    with closing(feed):
        while (examples := feed.next()) is not None:
            if examples.size and (rows := learner.rows_of(examples)).size:
                yield rows


def _learn(
    settings: Settings,
    feed: Feed,
    outputs: PassOutputs,
    skips: Sequence[Span] = (),
    serving: ServedLoss | None = None,
    unread: Sequence[str] = (),
) -> FinishedPass:
    settings, curve = settings.renamed(outputs.name or settings.name), plots.Curve()
    observers = list(outputs.observers)
    if outputs.plot:
        observers.append(curve.observe)
    if serving:
        observers.append(lambda batch: serving.observe(batch.rows))
    with ExitStack() as stack:
        if outputs.predictions:
            file = stack.enter_context(outputs.predictions.open("wb"))
            observers.append(replaying.prediction_writer(settings, file))
        pipeline, status = replaying.replay(settings, feed, observers, skips)

    _warn_if_worse_than_constant(settings, status.quality)
    if serving:
        status = replace(status, served=serving.result())
    digest = pipeline.settled().model.digest()
    done = FinishedPass(
        settings, pipeline, status, digest, replaying.report(status, digest), unread
    )
    if outputs.report:
        outputs.report.write_text(json.dumps(done.report, indent=2) + "\n")
    if outputs.weights:
        done.write_weights(outputs.weights)
    if outputs.plot:
        plots.learning_curves({settings.name: curve.points()}, outputs.plot)
    if outputs.fields_plot:
        plots.field_bars(status.importance, outputs.fields_plot)
    return done


def _warn_if_worse_than_constant(settings: Settings, quality: Quality | None) -> None:
    if quality and quality.normalized_entropy > 1:
        raw = ", ".join(
            repr(name)
            for name, each in settings.features.items()
            if each.kind == "number" and each.transform == "none" and not each.buckets
        )
        scale = f"If the numbers in {raw} are large, give them `transform: log` or `buckets`. "
        log.warning(
            "the model predicts worse than a constant click rate: its normalised entropy is %.3f. "
            "%sIt may need more than these %s clicks, or features that say more about them.",
            *(quality.normalized_entropy, scale if raw else "", f"{quality.clicks:,}"),
        )
