"""Takes a sample of each side, from topics or from files. It writes nothing."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Ints, Records, Side
from stream_ftrl.config.base import HOUR
from stream_ftrl.config.events import as_tuple
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.arrays import OPEN_ARRAY, split_arrays
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.sources.files import FileSource, expand
from stream_ftrl.sources.kafka.source import partition_at
from stream_ftrl.sources.kafka.topics import InputTopics, TopicOffsets
from stream_ftrl.sources.schemas.transcoder import Transcoder

LOOK_BACK = 2 * HOUR
_MOST = (100_000, 1_000_000, 300_000)  # records of each side
_MOST_SHARED = 300_000
_MOST_BYTES = 2**26  # of each side
_COMPARED = 5000


class SourceSample(NamedTuple):
    name: str
    partitions: int | None
    """None for files."""
    retention: int | None
    records: Records
    """As JSON, the oldest first. Each element of an array is a record here."""
    undecodable: Bools
    whole: bool
    """Whether it runs to the end of the source."""
    cause: str = ParseError.UNDECODABLE.cause
    """Why most of the undecodable records are so."""

    def decoded(self) -> Records:
        return self.records.take(np.flatnonzero(~self.undecodable))


class Samples(NamedTuple):
    sides: list[SourceSample]
    origins: list[set[str]]
    """What each side reads: its topics or files, by names that fit in a sentence."""
    from_start: bool

    @property
    def shared(self) -> bool:
        """Whether impressions and clicks come from one topic or file."""
        return bool(self.origins[Side.IMPRESSIONS] & self.origins[Side.CLICKS])

    def first_with(self, side: Side) -> Side:
        """The first side that has the very sample of this one."""
        return next(other for other in Side if self.sides[other] is self.sides[side])

    def with_only_if(self, side: Side) -> "Samples":
        """For confirmations that are found in the source of that side."""
        sides, origins = [*self.sides, self.sides[side]], [*self.origins, self.origins[side]]
        return Samples(sides, origins, self.from_start)


def sample_topics(settings: Settings) -> Samples:
    cluster, inputs = (
        InputTopics.connect(settings.client),
        list(map(settings.events, settings.sides)),
    )
    extents = [cluster.extent(events.topics, stable=True) for events in inputs]
    if (newest := cluster.newest_time(extents[0])) < 0:
        raise StreamFtrlError(
            f"the topic {extents[0].topic} is empty, so there is nothing to check."
        )
    since = newest - max(LOOK_BACK, 3 * settings.join.window, 3 * settings.only_if_window)
    starts = [cluster.offsets_at(each, since) for each in extents]

    def read(side: int, most: int) -> SourceSample:
        format = inputs[side].format
        sample = _read_topic(cluster, extents[side], starts[side], most, format != "json")
        if format == "json":
            return sample
        topics = [partition_at(sample.name, slot)[0] for slot in extents[side].slots]
        return _as_json(sample, Transcoder(format, settings.schema_registry), topics)

    sides = _each_once([(events.topics, events.format) for events in inputs], read)
    origins = [{f"the topic {name}" for name in as_tuple(events.topic)} for events in inputs]
    from_start = not extents[0].firsts.any() and not starts[0].any()
    return Samples(sides, _with_copies(origins, sides), from_start)


def _as_json(sample: SourceSample, transcoder: Transcoder, topics: list[str]) -> SourceSample:
    """Return the sample as JSON, without its newest records if that is too large."""
    rest = sample.records
    batches = [Records.none()]
    undecodable = [np.zeros(0, np.bool_)]
    causes: Counter[str] = Counter()
    while rest.size and sum(batch.memory for batch in batches) < _MOST_BYTES:
        records, parse_errors = transcoder.to_json(rest, topics)
        batches.append(records._replace(keys=Blobs.blank(records.size)))
        undecodable.append(parse_errors != 0)
        causes += transcoder.causes
        rest = rest.take(slice(records.size, None))
    records = Records.joined(batches)
    return sample._replace(
        records=records._replace(keys=sample.records.keys.take(slice(records.size))),
        undecodable=np.concatenate(undecodable),
        whole=sample.whole and not rest.size,
        cause=causes.most_common(1)[0][0] if causes else sample.cause,
    )


def sample_files(
    impressions: Sequence[Path], clicks: Sequence[Path], only_if: Sequence[Path]
) -> Samples:
    if not (impressions and clicks):
        raise SettingsError("give both --impressions and --clicks. One file may be on both sides.")
    paths = [expand(each) for each in (impressions, clicks, only_if) if each]
    names = {path.resolve(): str(path) for each in paths for path in each}
    origins = [{names[path.resolve()] for path in each} for each in paths]
    sides = _each_once(origins, lambda side, most: _read_files(paths[side], most))
    if not sides[0].records.size:
        raise StreamFtrlError(f"{sides[0].name} is empty, so there is nothing to check.")
    return Samples(sides, _with_copies(origins, sides), True)


def _each_once(
    sources: Sequence[object], read: Callable[[int, int], SourceSample]
) -> list[SourceSample]:
    """Sides that have the same source get the same sample."""
    samples: list[SourceSample] = []
    for side, source in enumerate(sources):
        first, most = (
            sources.index(source),
            _MOST_SHARED if sources.count(source) > 1 else _MOST[side],
        )
        samples.append(samples[first] if first < side else _by_element(read(side, most)))
    return samples


def _by_element(sample: SourceSample) -> SourceSample:
    """Return the sample with each array's elements in its place."""
    records, rows, empty = split_arrays(sample.records)
    data, starts, ends = records.values
    filled = np.flatnonzero((starts < ends) & ~empty)
    nested = filled[data[starts[filled]] == OPEN_ARRAY]
    nested = nested[starts[nested] != sample.records.values.starts[rows[nested]]]
    ends[nested] = starts[nested] + 1  # an array in an array is malformed, and must not be split
    return sample._replace(records=records, undecodable=sample.undecodable[rows])


def _read_topic(
    cluster: InputTopics, extent: TopicOffsets, all_starts: Ints, most: int, schema_headers: bool
) -> SourceSample:
    """Read up to `most` records, or fewer if they are large.

    Every partition gives the same share of its records, so all reach about the same time.
    """
    starts = all_starts[extent.slots]
    ends = extent.ends[extent.slots]
    share = min(most / max((ends - starts).sum(), 1), 1)
    batches = [Records.none()]
    size = 0
    with closing(cluster.source(extent.topic, len(starts), keys=True, bounded=True)) as source:
        source.schema_headers = schema_headers
        source.add(extent.slots, starts, starts + np.ceil((ends - starts) * share).astype(np.int64))
        while not source.exhausted.all() and size < _MOST_BYTES:
            batches.append(source.read(0.1))
            size += len(batches[-1].values.data)
        fitting = sum(batch.size for batch in batches)
        is_too_large = not source.exhausted.all()
    if is_too_large and fitting > 2 * len(starts):
        batches.clear()
        return _read_topic(cluster, extent, all_starts, fitting // 2, schema_headers)
    records = Records.joined(batches)
    records = records.take(np.argsort(records.timestamps, kind="stable"))
    valid, retention = np.zeros(records.size, np.bool_), cluster.retention(extent.topic)
    whole = bool(share == 1) and not is_too_large
    return SourceSample(extent.topic, len(starts), retention, records, valid, whole)


def _read_files(paths: list[Path], most: int) -> SourceSample:
    """The head of each file."""
    batches, count, size = [Records.none()], 0, 0
    with closing(FileSource(*paths)) as source:
        while not source.exhausted.all() and count < most and size < _MOST_BYTES:
            batches.append(source.read(0))
            count, size = count + batches[-1].size, size + len(batches[-1].values.data)
        whole = bool(source.exhausted.all())
    name = str(paths[0]) + (f" and {len(paths) - 1:,} more" if paths[1:] else "")
    return SourceSample(name, None, None, Records.joined(batches), np.zeros(count, np.bool_), whole)


def _with_copies(origins: list[set[str]], sides: list[SourceSample]) -> list[set[str]]:
    """Two copies of one stream are one source too."""
    heads = [
        set(map(side.records.values.item, range(min(side.records.size, _COMPARED))))
        for side in sides
    ]
    for a, b in combinations(range(len(sides)), 2):
        same = len(heads[a] & heads[b]) > max(len(heads[a]), len(heads[b])) / 2
        if same and not origins[a] & origins[b]:
            name = f"{sides[a].name}, which has the same records as {sides[b].name},"
            origins[a], origins[b] = origins[a] | {name}, origins[b] | {name}
    return origins
