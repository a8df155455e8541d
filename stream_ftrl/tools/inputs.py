"""What a pass reads, the model that it starts from, and whether it can say what was served."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stream_ftrl.batches import ALL_TIME, Span
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import format_time, parse_bounds, parse_span, wall_time
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.join.feed import Bounds
from stream_ftrl.join.inputs import event_topics, file_feed
from stream_ftrl.join.interfaces import Feed
from stream_ftrl.join.opening import FeedOpener
from stream_ftrl.join.workers.merger import examples_topic
from stream_ftrl.snapshots.checkpoints import Checkpoint
from stream_ftrl.sources.files import expand
from stream_ftrl.sources.kafka.topics import InputTopics
from stream_ftrl.sources.schemas.transcoder import Transcoder
from stream_ftrl.tables.feed import TableFeed, table_feed
from stream_ftrl.tools.served import PublishSchedule, Wanted
from stream_ftrl.trainer.learner import Restored
from stream_ftrl.trainer.restoring import load_named, restored

log = logging.getLogger(__name__)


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
    """Paths or a data frame, and the names of its columns."""

    data: Any
    label: str
    time: str | None = None
    request: str | None = None


class PassInput(NamedTuple):
    feed: Feed
    served: bool
    fork: Checkpoint | None
    skips: Sequence[Span] = ()
    has_early_labels: bool = False

    def restored(self, settings: Settings) -> Restored | None:
        return self.fork and restored(settings, self.fork, own_quality=False)

    def schedule(
        self, settings: Settings, with_layer: bool = True, wanted: Wanted = Wanted.SCORES
    ) -> PublishSchedule | None:
        """Return a new schedule for this input, or None if the pass has no served loss."""
        if not self.served:
            return None
        has_layer = with_layer and self.has_early_labels
        return PublishSchedule(settings, has_layer, _learnt_until(self.fork), wanted)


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
    fork_from: str | None,
    variants: Sequence[Settings] = (),
) -> PassInput:
    now = wall_time()
    files = span.impressions, span.clicks, span.only_if
    times = parse_bounds(span.start, span.stop, now)
    skips = [parse_span(text, now) for text in span.skips]
    fork = load_named(settings, fork_from) if fork_from else None
    if (learnt_until := _learnt_until(fork)) is not None:
        if (span.start and times.start <= learnt_until) or times.stop <= learnt_until:
            raise SettingsError(
                f"{fork_from} has learnt up to {format_time(learnt_until)}, so it would be judged "
                "on labels that it knows. Name a later span, or an older NAME@GENERATION."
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
    fork_from: str | None = None,
    variants: Sequence[FeatureSpec] = (),
) -> tuple[TableFeed, PassInput]:
    fork = load_named(settings, fork_from) if fork_from else None
    feed = table_feed(settings, *rows, variants)
    learnt_until = _learnt_until(fork)
    if feed.last_time is None:
        if served:
            log.warning(
                "the table has no times, so it has only the progressive loss, which flatters"
            )
        return feed, PassInput(feed, False, fork)
    if served and settings.fresh.enabled:
        _leave_layer_out("a table")
    known = [] if learnt_until is None else [Span(ALL_TIME.start, learnt_until + 1)]
    return feed, PassInput(feed, served, fork, known)


def _leave_layer_out(source: str) -> None:
    log.info("the served loss is without the fresh layer, since %s gives no early labels", source)


def _learnt_until(fork: Checkpoint | None) -> int | None:
    return fork.manifest.info.learnt_until if fork else None
