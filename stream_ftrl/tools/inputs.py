"""What a pass reads, the model that it starts from, and whether it can say what was served."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from stream_ftrl.batches import ALL_TIME, Span, State
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import format_time, parse_bounds, parse_span, wall_time
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.join.feed import Bounds
from stream_ftrl.join.inputs import event_topics, file_feed
from stream_ftrl.join.interfaces import Feed
from stream_ftrl.join.opening import FeedOpener
from stream_ftrl.join.workers.merger import examples_topic
from stream_ftrl.snapshots.manifests import CheckpointInfo
from stream_ftrl.sources.files import expand
from stream_ftrl.sources.kafka.topics import InputTopics
from stream_ftrl.sources.schemas.transcoder import Transcoder
from stream_ftrl.tools.served import PublishSchedule, Wanted
from stream_ftrl.trainer.learner import Restored
from stream_ftrl.trainer.restoring import load_named, restored

if TYPE_CHECKING:
    from stream_ftrl.tables.feed import TableFeed

log = logging.getLogger(__name__)

WEIGHTS_CANNOT_LEARN = (
    "weights lack the optimiser's state, so learning cannot go on from them. Fork from the NAME "
    "of a model that `run` or --as has saved, or in Python from the result of `fit` or `replay`."
)
_IF_NEW = "If those rows are new to it, fit them together with the earlier ones, or without times."


@dataclass(frozen=True, kw_only=True)
class LogSpan:
    """What a replay reads: files if they are given, and else topics."""

    start: str | None = None
    stop: str | None = None
    impressions: Sequence[Path] = ()
    clicks: Sequence[Path] = ()
    only_if: Sequence[Path] = ()
    examples: bool = False
    flush: bool = False
    skips: Sequence[str] = ()
    force: bool = False

    @property
    def files(self) -> list[Path]:
        return expand([*self.impressions, *self.clicks, *self.only_if])


class TableRows(NamedTuple):
    """Paths or a data frame, and the names of its columns, or else values for a frame's rows."""

    data: Any
    label: Any
    time: Any = None
    request: Any = None
    weight: Any = None


class SavedModel(NamedTuple):
    """All that learning can go on from: a checkpoint's contents, or what a pass has left."""

    state: State
    info: CheckpointInfo


ForkFrom: TypeAlias = str | SavedModel | None
"""The model that a pass starts from. Text is `NAME` or `NAME@GENERATION`."""


class PassInput(NamedTuple):
    feed: Feed
    served: bool
    fork: SavedModel | None
    skips: Sequence[Span] = ()
    has_early_labels: bool = False
    is_table: bool = False

    @property
    def learnt_until(self) -> int | None:
        """The last time that the fork has learnt."""
        return _learnt_until(self.fork)

    def restored(self, settings: Settings) -> Restored | None:
        return self.fork and restored(settings, self.fork.state, self.fork.info, own_quality=False)

    def schedule(
        self, settings: Settings, with_layer: bool = True, wanted: Wanted = Wanted.SCORES
    ) -> PublishSchedule | None:
        """Return a new schedule for this input, or None if the pass has no served loss."""
        if not self.served:
            return None
        has_layer = with_layer and self.has_early_labels
        return PublishSchedule(settings, has_layer, self.learnt_until, wanted)


def bounded_feed(
    settings: Settings,
    bounds: Bounds,
    impressions: Sequence[Path] = (),
    clicks: Sequence[Path] = (),
    only_if: Sequence[Path] = (),
    examples: bool = False,
    variants: Sequence[Settings] = (),
    early: bool = False,
) -> Feed:
    """Open the feed of a replay: files if they are given, and else topics.

    With `early`, the examples of a join have early labels too.
    """
    if impressions or clicks or only_if:
        if not (impressions and clicks) or examples:
            raise SettingsError(
                "give both --impressions and --clicks, and not --examples with them"
            )
        return file_feed(settings, bounds, impressions, clicks, only_if, early)
    if examples:
        spec = examples_topic(settings, variants)
    else:
        spec = event_topics(settings, Transcoder, early)
    feeds = FeedOpener(spec, InputTopics.connect(settings.client), bounds)
    return feeds.start(bounds.span)


def open_log(
    settings: Settings,
    span: LogSpan,
    served: bool,
    fork_from: ForkFrom,
    variants: Sequence[Settings] = (),
) -> PassInput:
    now = wall_time()
    files = span.impressions, span.clicks, span.only_if
    times = parse_bounds(span.start, span.stop, now)
    skips = [parse_span(text, now) for text in span.skips]
    fork = _load_fork(settings, fork_from)
    _warn_if_repeats_are_unknown(fork, timed=True)
    if (learnt_until := _learnt_until(fork)) is not None:
        if (span.start and times.start <= learnt_until) or times.stop <= learnt_until:
            raise SettingsError(
                f"{_describe(fork)}, so it would be judged on labels that it knows. "
                "Name a later span, or an older NAME@GENERATION."
            )
        times = times._replace(start=max(times.start, learnt_until + 1))
    early = served and settings.fresh.enabled
    if early and span.examples:
        _leave_layer_out("the examples topic")
        early = False
    feed = bounded_feed(settings, Bounds(times, span.flush), *files, span.examples, variants, early)
    return PassInput(feed, served, fork, skips, early)


def open_table(
    settings: Settings,
    rows: TableRows,
    served: bool,
    fork_from: ForkFrom = None,
    variants: Sequence[FeatureSpec] = (),
) -> tuple["TableFeed", PassInput]:
    from stream_ftrl.tables.feed import table_feed  # a replay does not wait for PyArrow

    fork = _load_fork(settings, fork_from)
    feed = table_feed(settings, *rows, variants)
    if not (feed.positives or feed.negatives):
        raise SettingsError(f"each row of {feed.name} has a weight of 0 or fails impressions.where")
    if not (fork or (feed.positives and feed.negatives)):
        raise SettingsError(
            f"{feed.name} has {feed.positives:,} positives and {feed.negatives:,} negatives to "
            f"learn in {feed.columns.label!r}, and a model needs both. A positive is 1 or true. "
            "0, -1 and false are negatives."
        )
    if feed.last_time is None:
        refuse_history([FeatureSpec.of(settings), *variants], feed.name)
    learnt_until = _learnt_until(fork)
    _warn_if_repeats_are_unknown(fork, timed=feed.last_time is not None)
    if feed.last_time is None:
        if served:
            log.warning(
                "the table has no times, so it has only the progressive loss, which flatters"
            )
        return feed, PassInput(feed, False, fork, is_table=True)
    if learnt_until is not None and feed.last_time <= learnt_until:
        feed.close()
        raise SettingsError(f"{_describe(fork)}, and the table has no later row. {_IF_NEW}")
    if served and settings.fresh.enabled:
        _leave_layer_out("a table")
    known = [] if learnt_until is None else [Span(ALL_TIME.start, learnt_until + 1)]
    return feed, PassInput(feed, served, fork, known, is_table=True)


def refuse_history(
    specs: Sequence[FeatureSpec], source: str, remedy: str = "Name its column of times with --time"
) -> None:
    """Refuse a field with history, for a source whose rows have no times."""
    if names := [name for spec in specs for name in spec.with_history]:
        raise SettingsError(
            f"features.{names[0]}: history needs each row's time, to know which labels came "
            f"before it. {source} has none. {remedy}, or take `history` out."
        )


def _leave_layer_out(source: str) -> None:
    log.info("the served loss is without the fresh layer, since %s gives no early labels", source)


def _load_fork(settings: Settings, source: ForkFrom) -> SavedModel | None:
    if not isinstance(source, str):
        return source
    if not source:
        return None
    if os.sep in source or source.endswith(".safetensors") or Path(source).is_file():
        raise SettingsError(
            f"cannot fork from the file {source}: {WEIGHTS_CANNOT_LEARN} "
            "If a model has that name too, give NAME@GENERATION."
        )
    checkpoint = load_named(settings, source)
    return SavedModel(checkpoint.state, checkpoint.manifest.info)


def _learnt_until(fork: SavedModel | None) -> int | None:
    return fork.info.learnt_until if fork else None


def _describe(fork: SavedModel | None) -> str:
    """Say how far a model has learnt."""
    assert fork and fork.info.learnt_until is not None
    return f"{fork.info.settings['name']} has learnt up to {format_time(fork.info.learnt_until)}"


def _warn_if_repeats_are_unknown(fork: SavedModel | None, timed: bool) -> None:
    if fork and not (timed and fork.info.learnt_until is not None):
        log.warning(
            "without times, the examples that %s has learnt before cannot be told from new ones. "
            "If the input has any, they are learnt twice.",
            fork.info.settings["name"],
        )


def warn_of_known_rows(source: PassInput, outcomes: Mapping[str, int]) -> None:
    """Say how many of a table's rows were left out, since the fork had reached their time."""
    if source.is_table and (skipped := outcomes["skipped"]):
        known = _describe(source.fork)
        log.warning("%s, so rows up to then are skipped: %s. %s", known, f"{skipped:,}", _IF_NEW)
