"""One pass over a table or a log, with the files and the saved model that it leaves."""

import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import format_time, parse_span, wall_time
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.features import ALL_OTHERS
from stream_ftrl.metrics.logged import LoggedPredictions
from stream_ftrl.metrics.quality import Curve, Quality
from stream_ftrl.metrics.status import Status
from stream_ftrl.output_files import whole_file, write_whole
from stream_ftrl.snapshots.checkpoints import Checkpoints, CheckpointWriter
from stream_ftrl.snapshots.manifests import CheckpointManifest
from stream_ftrl.snapshots.weights.file import Header, write_weights
from stream_ftrl.sources.kafka.log import TopicLog
from stream_ftrl.sources.kafka.topics import Cluster
from stream_ftrl.sources.kafka.writer import Writer
from stream_ftrl.tables.table import table_files
from stream_ftrl.tools import plots
from stream_ftrl.tools.inputs import LogSpan, PassInput, TableRows, open_log, open_table
from stream_ftrl.tools.outputs import PredictionLines, check_outputs, report
from stream_ftrl.tools.served import Wanted
from stream_ftrl.tools.trials import PassLearner, run_pass
from stream_ftrl.trainer.learner import LearntBatch
from stream_ftrl.trainer.pipeline import Observer, Pipeline, snapshot
from stream_ftrl.trainer.requests import check_over

log = logging.getLogger(__name__)


def check_name_is_free(settings: Settings) -> None:
    """Refuse the name of a model that exists, which a pass would fence or bury."""
    topic = settings.topic("checkpoints")
    Cluster.connect(settings.client).ensure_topic(topic)
    with TopicLog(settings.client, topic) as topic_log:
        if topic_log.bounds()[1]:
            raise SettingsError(
                f"--as needs a new name: the model {settings.name} exists, in the topic {topic}."
            )


def save_as(settings: Settings, pipeline: Pipeline[PassLearner]) -> CheckpointManifest:
    check_name_is_free(settings)
    topic = settings.topic("checkpoints")
    with Writer(settings.client, settings.name, topic) as writer:
        topic_log = writer.log(topic)
        checkpoints = CheckpointWriter(topic_log, Checkpoints(topic_log), settings.checkpoints.keep)
        return checkpoints.save(*snapshot(pipeline, settings), wall_time())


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
            check_name_is_free(settings.renamed(self.name))


class FinishedPass(NamedTuple):
    settings: Settings
    """Under the name that the model is saved as."""
    pipeline: Pipeline[PassLearner]
    status: Status
    digest: str
    report: dict[str, Any]
    unread: Sequence[str]
    """Columns that the weights are to ignore."""

    def write_weights(self, path: Path) -> None:
        learner, watermark = self.pipeline.settled(), self.pipeline.feed.watermark
        features = (
            dict.fromkeys(self.unread, FeatureSettings(kind="ignore")) | self.settings.features
        )
        settings = self.settings.model_copy(update={"features": features})
        header = Header.of(settings, 0, watermark, learner.model.stats().examples, wall_time())
        write_weights(path, header, learner.weights())

    def save(self) -> None:
        save_as(self.settings, self.pipeline)


def fit_table(
    settings: Settings, rows: TableRows, served: bool, outputs: PassOutputs
) -> FinishedPass:
    outputs.check(settings, table_files(rows.data))
    feed, source = open_table(settings, rows, served)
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
    settings: Settings, span: LogSpan, served: bool, fork_from: str | None, outputs: PassOutputs
) -> FinishedPass:
    if outputs.name and not span.force:
        check_over([parse_span(text, wall_time()) for text in span.skips], wall_time())
    outputs.check(settings, span.files)
    return _learn(settings, open_log(settings, span, served, fork_from), outputs)


def _learn(
    settings: Settings, source: PassInput, outputs: PassOutputs, unread: Sequence[str] = ()
) -> FinishedPass:
    settings = settings.renamed(outputs.name or settings.name)
    has_lines = bool(outputs.predictions or outputs.observers)
    wanted = Wanted.SCORES
    if has_lines or settings.metrics.slices:  # a sample would have too little of a small slice
        wanted = Wanted.ALL
    elif outputs.plot or settings.impressions.logged_prediction:
        wanted = Wanted.SAMPLE
    schedule = source.schedule(settings, wanted=wanted)
    learner = PassLearner(settings, source.skips, source.restored(settings), schedule, has_lines)
    curve = Curve()
    observers = list(outputs.observers)
    logged = None
    if path := settings.impressions.logged_prediction:
        logged = LoggedPredictions(path, 1)
        observers.append(lambda batch: logged.add(batch.learnt, batch.comparable, batch.strides))
    if outputs.plot:
        observers.append(partial(_add_to_curve, curve, source.served))
    with ExitStack() as stack:
        if outputs.predictions:
            file = stack.enter_context(whole_file(outputs.predictions))
            observers.append(PredictionLines(settings, file, source.served).observe)
        pipeline, status = run_pass(settings, source.feed, learner, observers)
    status = replace(
        learner.describe_whole_pass(status), logged=logged.overall() if logged else None
    )

    served = status.served.quality if status.served and status.served.examples else None
    if status.served and not served:
        warn_nothing_served(settings)
    _warn_if_worse_than_constant(served or status.quality)
    digest = learner.model.digest()
    done = FinishedPass(settings, pipeline, status, digest, report(status, digest), unread)
    if outputs.report:
        write_whole(outputs.report, json.dumps(done.report, indent=2).encode() + b"\n")
    if outputs.weights:
        done.write_weights(outputs.weights)
    if outputs.plot:
        plots.learning_curves({settings.name: curve.points()}, outputs.plot, source.served)
    if outputs.fields_plot:
        plots.field_bars(status.importance, outputs.fields_plot)
    return done


def _add_to_curve(curve: Curve, served: bool, batch: LearntBatch) -> None:
    """Add the examples that the served loss covers, or else the progressive one."""
    predictions = batch.comparable if served else batch.predictions
    known = ~np.isnan(predictions)
    strides = None if batch.strides is None else batch.strides[known]
    curve.add(batch.learnt.labels[known], batch.learnt.weights[known], predictions[known], strides)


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
