"""Which label events a worker reads for its impressions, and how many of the clicks are its own.

A click may lie in any partition, so a worker reads them all. With `join.copartitioned`, the user
promises that label events lie in the partition of their impression's number, and it reads only
those. Of that promise, only the numbers of partitions can be checked.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Ints
from stream_ftrl.errors import SettingsError
from stream_ftrl.metrics.outcomes import JoinStats
from stream_ftrl.sources.kafka.source import partition_at
from stream_ftrl.sources.kafka.topics import TopicOffsets


def check_copartitioned(extents: Sequence[TopicOffsets]) -> None:
    """Refuse inputs whose topics differ in their number of partitions."""
    counts: dict[str, int] = {}
    for extent in extents:
        counts.update(Counter(partition_at(extent.topic, slot)[0] for slot in extent.slots))
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{topic} has {count}" for topic, count in counts.items())
        raise SettingsError(
            f"join.copartitioned is set, but the topics differ in their partitions: {found}. "
            "Give them the same number, or set join.copartitioned=false."
        )


class Assignment(NamedTuple):
    """A worker's partitions of the impressions."""

    slots: Ints
    copartitioned: bool
    starts: Ints
    """Where every worker's partitions stood at the time from which this one reads, by slot."""

    def label_slots(self, impressions: TopicOffsets, labels: TopicOffsets) -> Ints:
        """Return the slots of the clicks, or of the confirmations, that the worker must read."""
        if not self.copartitioned:
            return labels.slots
        own = {partition_at(impressions.topic, slot)[1] for slot in self.slots}
        return labels.slots[[partition_at(labels.topic, slot)[1] in own for slot in labels.slots]]

    def own_stats(self, stats: JoinStats, impressions: TopicOffsets) -> JoinStats:
        """Return the counts with only this worker's part of the clicks due.

        One that reads all clicks cannot tell a lost one from another worker's. It takes as large a
        part of them as it has of the impressions, so that the workers' parts add up to the whole.
        """
        if self.copartitioned:
            return stats
        slots = min(len(impressions.ends), len(self.starts))  # the topic may just have grown
        records = impressions.ends[:slots] - self.starts[:slots]
        own = records[self.slots[self.slots < slots]]
        part = own.sum() / max(records.sum(), 1)
        return replace(stats, clicks_due=round(stats.clicks_due * float(np.clip(part, 0, 1))))

    def topic_stats(self, stats: JoinStats, impressions: TopicOffsets) -> JoinStats:
        """Return the counts with the whole topic's clicks due, which is what the metric means."""
        if not self.copartitioned:
            return stats
        part = len(self.slots) / len(impressions.slots)
        return replace(stats, clicks_due=round(stats.clicks_due / part))
