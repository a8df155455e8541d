"""The feed of a replay: two files if they are given, and else topics."""

from pathlib import Path

from stream_ftrl.batches import Side
from stream_ftrl.config.events import KEY, TIMESTAMP
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.feed.dead_letters import DeadLetters
from stream_ftrl.feed.decoding import json_decoder
from stream_ftrl.feed.joined import JoinedFeed
from stream_ftrl.feed.log_feed import Bounds
from stream_ftrl.feed.protocol import Feed
from stream_ftrl.feed.topics import JoinedTopics, MergedTopics
from stream_ftrl.files.source import FileSource
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.kafka.inputs import InputTopics


def bounded_feed(
    settings: Settings,
    bounds: Bounds,
    impressions: Path | None = None,
    clicks: Path | None = None,
    examples: bool = False,
) -> Feed:
    if not (impressions or clicks):
        topics = MergedTopics if examples else JoinedTopics
        return topics(settings, InputTopics.connect(settings.client), bounds).start(bounds.span)
    if not (impressions and clicks) or examples:
        raise SettingsError("give both --impressions and --clicks, and not --examples with them")
    if any(each.id == KEY or each.time == TIMESTAMP for each in map(settings.events, Side)):
        raise SettingsError(f"files have no {KEY} or {TIMESTAMP}: set `id` and `time` to fields")
    joiner = Joiner(settings.join, settings.sampling, bounds.span)
    sources = FileSource(impressions), FileSource(clicks)
    for queue, source in zip(joiner.queues, sources, strict=True):
        queue.extend(source.positions)
    decoders = [json_decoder(settings, side) for side in Side]
    return JoinedFeed(joiner, sources, decoders, DeadLetters(settings, copy=False), bounds)
