"""Where in its topics a feed starts: where a checkpoint left off, or at a time."""

import logging
from collections.abc import Sequence

import numpy as np

from stream_ftrl.batches import ALL_TIME, NO_TIMESTAMP, Ints, Side
from stream_ftrl.config.times import format_time, wall_time
from stream_ftrl.errors import GapError, SettingsError
from stream_ftrl.join.outages import MARKS
from stream_ftrl.join.partitions import Partitions
from stream_ftrl.kafka.inputs import InputTopics, TopicOffsets
from stream_ftrl.kafka.slots import partition_at

log = logging.getLogger(__name__)


def check_same_topics(
    saved: Sequence[tuple[str, str | None]], extents: Sequence[TopicOffsets]
) -> None:
    before, now = [name for name, _ in saved], [extent.topic for extent in extents]
    if any(old != new for old, new in zip(before, now, strict=False)):  # `only_if` may come or go
        raise GapError(f"the checkpoint read {' and '.join(before)}, not {' and '.join(now)}")
    for (name, saved_id), extent in zip(saved, extents, strict=False):
        if saved_id and extent.id and saved_id != extent.id:
            raise GapError(f"the topic {name} was deleted and made again since the checkpoint")


def check_offsets(extent: TopicOffsets, numbers: Sequence[int] | Ints, offsets: Ints) -> None:
    """Raise `GapError` unless the topic can be read on from these offsets."""
    for number, offset in zip(numbers, offsets.tolist(), strict=True):
        where = "partition {1} of {0}".format(*partition_at(extent.topic, number))
        if number >= len(extent.ends) or offset > extent.ends[number]:
            raise GapError(f"{where} ends before offset {offset}, to which it had been read")
        if offset < extent.firsts[number]:
            lost = f"offsets {offset} to {extent.firsts[number] - 1} of {where}"
            raise GapError(f"retention has deleted {lost}, which had not been learnt")


def continue_in(queue: Partitions, extent: TopicOffsets, saved: Ints | None = None) -> Ints:
    """Check a restored queue against its topic, and give it the partitions that are new.

    Returns their slots. Without `saved` ones, the queue's are the first.
    """
    offsets = queue.resume_offsets()
    slots = np.arange(len(offsets)) if saved is None else saved
    check_offsets(extent, slots, offsets)
    slots = np.append(slots, np.setdiff1d(extent.slots, slots))
    queue.extend(extent.firsts[slots])
    return slots


def seek(cluster: InputTopics, extent: TopicOffsets, side: Side, start: int, grace: int) -> Ints:
    """The offsets from which the join gives what it would give in mid-log at `start`."""
    if start == ALL_TIME.start:
        return extent.firsts
    offsets = cluster.offsets_at(extent, start - 2 * grace)
    if side is Side.IMPRESSIONS:
        return offsets
    # The start may lie in an outage, so go back to each partition's last clicks and their rate.
    found, back, wanted = (
        np.full_like(offsets, -1),
        grace,
        np.maximum(offsets - MARKS, extent.firsts),
    )
    while (found < 0).any():
        earlier = cluster.offsets_at(extent, start - 2 * grace - back)
        further = cluster.offsets_at(extent, start - 3 * grace - back)
        found, back = np.where((found < 0) & (earlier <= wanted), further, found), 2 * back
        if back > 2 * start:  # the first offsets are not records
            return np.where(found < 0, extent.firsts, found)
    return found


def lost_until(cluster: InputTopics, extent: TopicOffsets, made_again: bool) -> int | None:
    """The time before which records may have gone, with retention or with an earlier topic."""
    if not (made_again or extent.firsts.any()):
        return None
    oldest = cluster.oldest_times(extent)
    filled = oldest != NO_TIMESTAMP
    if (cut := filled & (extent.firsts > 0)).any():
        return int(oldest[cut].max())
    if filled.any():
        return int(oldest[filled].min())
    return wall_time() - (0 if made_again else cluster.retention(extent.topic) or 0)


def remark_on_start(
    cluster: InputTopics, extent: TopicOffsets, start: int, must_have_records: bool
) -> None:
    """Say so if a start that the user chose lies outside what the topic holds."""
    oldest, newest = cluster.oldest_times(extent), cluster.newest_time(extent)
    if newest < start:
        held = f"its newest record is from {format_time(newest)}" if newest >= 0 else "it is empty"
        message = f"{extent.topic} has nothing from {format_time(start)} on: {held}"
        if must_have_records:
            raise SettingsError(message)
        log.warning("%s. Waiting for later records.", message)
    elif (first := int(oldest[oldest >= 0].min())) > start:
        cause = (
            "retention has deleted what came before" if extent.firsts.any() else "it starts later"
        )
        log.warning(
            "%s has no records from %s: %s. Starting at its oldest, from %s.",
            *(extent.topic, format_time(start), cause, format_time(first)),
        )
