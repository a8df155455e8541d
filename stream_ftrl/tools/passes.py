"""One pass over a table or a log, with the files and the saved model that it leaves."""

import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import format_time, parse_span, wall_time
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.features import ALL_OTHERS
from stream_ftrl.metrics.experiment import Experiment
from stream_ftrl.metrics.logged import LoggedPredictions
from stream_ftrl.metrics.quality import Curve, Quality
from stream_ftrl.metrics.status import Status
from stream_ftrl.output_files import whole_file, write_whole
from stream_ftrl.snapshots.checkpoints import Checkpoints, CheckpointWriter
from stream_ftrl.snapshots.manifests import latest
from stream_ftrl.snapshots.weights.file import Header, Version, write_version
from stream_ftrl.sources.kafka.log import TopicLog
from stream_ftrl.sources.kafka.topics import Cluster
from stream_ftrl.sources.kafka.writer import Writer
from stream_ftrl.tools import plots
from stream_ftrl.tools.inputs import (
    ForkFrom,
    LogSpan,
    PassInput,
    SavedModel,
    TableRows,
    open_log,
    open_table,
    warn_of_known_rows,
)
from stream_ftrl.tools.outputs import PredictionColumns, PredictionLines, check_outputs, report
from stream_ftrl.tools.served import Wanted
from stream_ftrl.tools.trials import PassLearner, run_pass
from stream_ftrl.trainer.pipeline import Observer, Pipeline, snapshot
from stream_ftrl.trainer.requests import check_over

log = logging.getLogger(__name__)

_NO_IMPRESSION = "The input has no impression in this span, or after what a fork has learnt."
_HELD = " Those that are held could still be clicked: if the input is complete, give --flush."


def check_name_is_free(settings: Settings) -> None:
    """Refuse the name of a model that exists, which a pass would fence or bury."""
    topic = settings.topic("checkpoints")
    Cluster.connect(settings.client).ensure_topic(topic)
    with TopicLog(settings.client, topic) as topic_log:
        if topic_log.bounds()[1]:
            raise SettingsError(
                f"--as needs a new name: the model {settings.name} exists, in the topic {topic}."
            )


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
    columns: PredictionColumns | None = None
    """Set for a result in Python, which also has the weights and the learning curve."""

    def check(self, settings: Settings, inputs: Sequence[Path]) -> None:
        files = [self.report, self.predictions, self.weights, self.plot, self.fields_plot]
        check_outputs(files, [self.config, *inputs])
        for path in filter(None, (self.plot, self.fields_plot)):
            plots.check_plot(path)
        if self.name:
            check_name_is_free(settings.renamed(self.name))


class FinishedPass(NamedTuple):
    settings: Settings
    """Under the name that the model is saved as."""
    source: PassInput
    pipeline: Pipeline[PassLearner]
    status: Status
    digest: str
    report: dict[str, Any]
    unread: Sequence[str]
    """Columns that the weights are to ignore."""

    @property
    def was_served(self) -> bool:
        """Whether it has a served loss."""
        return bool(self.status.served and self.status.served.examples)

    @property
    def curves(self) -> dict[str, Curve]:
        """The learning curve by the model's name: of the served loss, or else the progressive."""
        learner = self.pipeline.learner
        score = learner.served if self.was_served else learner.progressive
        return {self.settings.name: score.curve}

    def check_model(self) -> None:
        """Refuse to hand out a model that has learnt no example, or only ever one label."""
        shown = self.report["impressions"]
        lacking = [label for label in ("positive", "negative") if not shown[label]]
        if len(lacking) == 2 or (lacking and not self.source.fork):
            what = "example" if len(lacking) == 2 else f"{lacking[0]} example"
            counts = ", ".join(f"{count:,} {outcome}" for outcome, count in shown.items() if count)
            cause = f"The impressions are: {counts}." if counts else _NO_IMPRESSION
            remedy = _HELD if shown["held"] else ""
            raise StreamFtrlError(f"no {what} was learnt, so there are no weights. {cause}{remedy}")

    def version(self) -> Version:
        """Return the final weights, rounded as published ones are."""
        learner = self.pipeline.settled()
        watermark = self.pipeline.feed.watermark
        features = (
            dict.fromkeys(self.unread, FeatureSettings(kind="ignore")) | self.settings.features
        )
        settings = self.settings.model_copy(update={"features": features})
        header = Header.of(settings, 0, watermark, learner.model.stats().examples, wall_time())
        return Version.of(header, learner.weights())

    def model(self) -> SavedModel:
        """Return a copy of all that learning can go on from."""
        state, info = snapshot(self.pipeline, self.settings)
        if self.source.is_table:
            # It may have no times, and its only skip is what the fork had learnt.
            clock = latest(info.clock, self.source.learnt_until)
            info = structs.replace(info, clock=clock, skips=[])
        return SavedModel(state, info)

    def save(self) -> None:
        """Write the first checkpoint of a new model."""
        settings = self.settings
        check_name_is_free(settings)
        topic = settings.topic("checkpoints")
        with Writer(settings.client, settings.name, topic) as writer:
            topic_log = writer.log(topic)
            found = Checkpoints(topic_log)
            checkpoints = CheckpointWriter(topic_log, found, settings.checkpoints.keep)
            checkpoints.save(*self.model(), wall_time())


def fit_table(
    settings: Settings,
    rows: TableRows,
    served: bool,
    outputs: PassOutputs,
    fork_from: ForkFrom = None,
) -> FinishedPass:
    from stream_ftrl.tables.table import table_files  # a replay does not wait for PyArrow

    outputs.check(settings, table_files(rows.data))
    feed, source = open_table(settings, rows, served, fork_from)
    with closing(feed):
        if outputs.name:
            _check_run_can_go_on(feed.last_time, settings)
        # Under "*", a scorer that is handed the same table would take these for features.
        unread = feed.reserved if ALL_OTHERS in settings.features else []
        return _learn(settings, source, outputs, unread)


def _check_run_can_go_on(last: int | None, settings: Settings) -> None:
    if last is None:
        raise SettingsError("--as needs --time, since `run` goes on from the table's last time")
    if last > wall_time() + settings.join.grace:
        raise SettingsError(
            f"the table ends in the future, at {format_time(last)}, and `run` would learn nothing "
            "until then. Times without an offset are read as UTC."
        )


def replay_log(
    settings: Settings,
    span: LogSpan,
    served: bool,
    outputs: PassOutputs,
    fork_from: ForkFrom = None,
) -> FinishedPass:
    if outputs.name and not span.force:
        check_over([parse_span(text, wall_time()) for text in span.skips], wall_time())
    outputs.check(settings, span.files)
    return _learn(settings, open_log(settings, span, served, fork_from), outputs)


def _learn(
    settings: Settings, source: PassInput, outputs: PassOutputs, unread: Sequence[str] = ()
) -> FinishedPass:
    settings = settings.renamed(outputs.name or settings.name)
    learner = _learner(settings, source, outputs)
    observers: list[Observer] = [outputs.columns.observe] if outputs.columns else []
    logged = None
    if path := settings.impressions.logged_prediction:
        logged = LoggedPredictions(path, 1)
        observers.append(lambda batch: logged.add(batch.learnt, batch.comparable, batch.strides))
    experiment = Experiment(settings) if settings.impressions.arm else None
    if experiment:
        observers.append(lambda batch: experiment.add(batch.learnt))
    with ExitStack() as stack:
        if outputs.predictions:
            file = stack.enter_context(whole_file(outputs.predictions))
            lines = PredictionLines(settings, file, source.served, source.is_table)
            observers.append(lines.observe)
        pipeline, status = run_pass(settings, source.feed, learner, observers)
    status = replace(
        learner.describe_whole_pass(status),
        logged=logged.overall() if logged else None,
        experiment=experiment.result() if experiment else None,
    )
    digest = learner.model.digest()
    done = FinishedPass(settings, source, pipeline, status, digest, report(status, digest), unread)

    if outputs.report:
        write_whole(outputs.report, json.dumps(done.report, indent=2).encode() + b"\n")
    warn_of_known_rows(source, done.report["impressions"])
    if outputs.weights or outputs.name or outputs.columns:
        done.check_model()
    if source.served and not done.was_served:
        warn_nothing_served(settings)
    served = status.served.quality if status.served and done.was_served else None
    _warn_if_worse_than_constant(served or status.quality)
    if outputs.weights:
        write_version(outputs.weights, done.version())
    if outputs.plot:
        plots.learning_curves(done.curves, outputs.plot, done.was_served)
    if outputs.fields_plot:
        plots.field_bars(status.importance, outputs.fields_plot)
    return done


def _learner(settings: Settings, source: PassInput, outputs: PassOutputs) -> PassLearner:
    """Return a learner that predicts and keeps no more than the outputs need."""
    predicts_all = bool(outputs.predictions or outputs.columns)
    wanted = Wanted.SCORES
    if predicts_all or settings.metrics.slices:  # a sample would have too little of a small slice
        wanted = Wanted.ALL
    elif settings.impressions.logged_prediction:
        wanted = Wanted.SAMPLE
    return PassLearner(
        settings,
        source.skips,
        source.restored(settings),
        source.schedule(settings, wanted=wanted),
        without_position=predicts_all,
        with_curves=bool(outputs.plot or outputs.columns),
    )


def warn_nothing_served(settings: Settings) -> None:
    log.warning(
        "no version could have been published and judged in this span, so it has no served loss. "
        "That takes %d clicks, then a window and a grace, and with positions an impression at the "
        "first place of all. --no-served judges by the progressive loss.",
        settings.weights.gate.min_clicks,
    )


def _warn_if_worse_than_constant(quality: Quality | None) -> None:
    if quality and quality.normalized_entropy > 1:
        log.warning(
            "the model predicts worse than a constant click rate: its normalised entropy is %.3f. "
            "It may need more than these %s clicks, or features that say more about them.",
            *(quality.normalized_entropy, f"{quality.clicks:,}"),
        )
