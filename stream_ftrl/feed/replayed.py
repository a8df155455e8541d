"""The feed of a replay: files if they are given, and else topics."""

from collections.abc import Sequence
from pathlib import Path

from stream_ftrl.config.events import KEY, TIMESTAMP
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.feed.dead_letters import DeadLetters
from stream_ftrl.feed.decoding import json_decoder
from stream_ftrl.feed.joined import JoinedFeed
from stream_ftrl.feed.log_feed import Bounds, Origin
from stream_ftrl.feed.protocol import Feed
from stream_ftrl.feed.topics import JoinedTopics, MergedTopics
from stream_ftrl.files.opening import expand
from stream_ftrl.files.source import FileSource
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.kafka.inputs import InputTopics


def bounded_feed(
    settings: Settings,
    bounds: Bounds,
    impressions: Sequence[Path] = (),
    clicks: Sequence[Path] = (),
    only_if: Sequence[Path] = (),
    examples: bool = False,
    quiet: bool = False,
) -> Feed:
    """`quiet` is for a second feed of a span, whose start the first has remarked on."""
    if not (impressions or clicks or only_if):
        topics = MergedTopics if examples else JoinedTopics
        feeds = topics(settings, InputTopics.connect(settings.client), bounds)
        return (feeds.at if quiet else feeds.start)(bounds.span)
    if not (impressions and clicks) or examples:
        raise SettingsError("give both --impressions and --clicks, and not --examples with them")
    settings = settings.for_files(only_if_given=bool(only_if))
    inputs = map(settings.events, settings.sides)
    if any(KEY in each.id_parts or each.time == TIMESTAMP for each in inputs):
        raise SettingsError(f"files have no {KEY} or {TIMESTAMP}: set `id` and `time` to fields")
    joiner = Joiner(settings, bounds.span)
    files = [expand(paths) for paths in (impressions, clicks, only_if) if paths]
    settings.check_sides_differ(
        [[str(path.resolve()) for path in paths if path.stat().st_size] for paths in files]
    )
    sources = [FileSource(*paths) for paths in files]
    for queue, source in zip(joiner.queues, sources, strict=True):
        queue.extend(source.positions)
    decoders = [json_decoder(settings, side) for side in settings.sides]
    return JoinedFeed(
        joiner, sources, decoders, DeadLetters(settings, copy=False), bounds, Origin()
    )
