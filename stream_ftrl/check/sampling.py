"""Takes a sample of both sides, from topics or from files. It writes nothing."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Bools, Ints, Records, Side
from stream_ftrl.config.base import HOUR
from stream_ftrl.config.events import as_tuple
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.files.opening import expand
from stream_ftrl.files.source import FileSource
from stream_ftrl.kafka.inputs import InputTopics, TopicOffsets
from stream_ftrl.schemas.transcoder import Transcoder

LOOK_BACK = 2 * HOUR
_MOST = (100_000, 1_000_000)  # records of each side
_MOST_SHARED, _MOST_FILE_BYTES, _COMPARED = 300_000, 2**28, 5000


class SourceSample(NamedTuple):
    name: str
    partitions: int | None
    """None for files."""
    retention: int | None
    records: Records
    """As JSON, the oldest first."""
    undecodable: Bools
    whole: bool
    """Whether it runs to the end of the source."""

    def decoded(self) -> Records:
        return self.records.take(np.flatnonzero(~self.undecodable))


class Samples(NamedTuple):
    sides: list[SourceSample]
    shared: str | None
    """A topic or file that is on both sides."""
    from_start: bool


def sample_topics(settings: Settings) -> Samples:
    cluster = InputTopics.connect(settings.client)
    both = [
        cluster.extent(settings.events(side).topics, stable=True)
        for side in (Side.IMPRESSIONS, Side.CLICKS)
    ]
    if (newest := cluster.newest_time(both[0])) < 0:
        raise StreamFtrlError(f"the topic {both[0].topic} is empty, so there is nothing to check.")
    since = newest - max(LOOK_BACK, 3 * settings.join.window)
    starts = [cluster.offsets_at(each, since) for each in both]
    formats = [settings.events(side).format for side in (Side.IMPRESSIONS, Side.CLICKS)]

    def read(side: Side, most: int) -> SourceSample:
        sample = _read_topic(cluster, both[side], starts[side], most, formats[side] != "json")
        if formats[side] == "json":
            return sample
        transcoder = Transcoder(formats[side], settings.schema_registry)
        records, faults = transcoder.to_json(sample.records)
        return sample._replace(records=records, undecodable=faults != 0)

    if both[0].topic == both[1].topic and formats[0] == formats[1]:
        sides = [read(Side.IMPRESSIONS, _MOST_SHARED)] * 2
    else:
        sides = [read(side, _MOST[side]) for side in (Side.IMPRESSIONS, Side.CLICKS)]
    common = set(as_tuple(settings.impressions.topic)) & set(as_tuple(settings.clicks.topic))
    shared = f"the topic {min(common)}" if common else _copied(sides)
    return Samples(sides, shared, not both[0].firsts.any() and not starts[0].any())


def sample_files(impressions: Sequence[Path], clicks: Sequence[Path]) -> Samples:
    if not (impressions and clicks):
        raise SettingsError("give both --impressions and --clicks. One file may be on both sides.")
    paths = [expand(impressions), expand(clicks)]
    shown, clicked = ({path.resolve(): path for path in each} for each in paths)
    if shown.keys() == clicked.keys():
        sides = [_read_files(paths[0], _MOST_SHARED)] * 2
    else:
        sides = [_read_files(paths[side], _MOST[side]) for side in (Side.IMPRESSIONS, Side.CLICKS)]
    if not sides[0].records.size:
        raise StreamFtrlError(f"{sides[0].name} is empty, so there is nothing to check.")
    common = (str(path) for real, path in shown.items() if real in clicked)
    return Samples(sides, next(common, None) or _copied(sides), True)


def _read_topic(
    cluster: InputTopics, extent: TopicOffsets, starts: Ints, most: int, schema_headers: bool
) -> SourceSample:
    """Every partition gives the same share of its records, so all reach about the same time."""
    starts, ends = starts[extent.slots], extent.ends[extent.slots]
    share = min(most / max((ends - starts).sum(), 1), 1)
    batches = [Records.none()]
    with closing(cluster.source(extent.topic, len(starts), keys=True, bounded=True)) as source:
        source.schema_headers = schema_headers
        source.add(extent.slots, starts, starts + np.ceil((ends - starts) * share).astype(np.int64))
        while not source.exhausted.all():
            batches.append(source.read(0.1))
    records = Records.joined(batches)
    records = records.take(np.argsort(records.timestamps, kind="stable"))
    sound, retention = np.zeros(records.size, np.bool_), cluster.retention(extent.topic)
    return SourceSample(extent.topic, len(starts), retention, records, sound, bool(share == 1))


def _read_files(paths: list[Path], most: int) -> SourceSample:
    """The head of each file."""
    batches, count, size = [Records.none()], 0, 0
    with closing(FileSource(*paths)) as source:
        while not source.exhausted.all() and count < most and size < _MOST_FILE_BYTES:
            batches.append(source.read(0))
            count, size = count + batches[-1].size, size + len(batches[-1].values.data)
        whole = bool(source.exhausted.all())
    name = str(paths[0]) + (f" and {len(paths) - 1:,} more" if paths[1:] else "")
    return SourceSample(name, None, None, Records.joined(batches), np.zeros(count, np.bool_), whole)


def _copied(sides: list[SourceSample]) -> str | None:
    """Two copies of one stream are one source too."""
    shown, clicked = (
        set(map(side.records.values.item, range(min(side.records.size, _COMPARED))))
        for side in sides
    )
    same = len(shown & clicked) > max(len(shown), len(clicked)) / 2
    return f"{sides[0].name}, which has the same records as {sides[1].name}," if same else None
