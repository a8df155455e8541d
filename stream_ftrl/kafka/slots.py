"""Several topics read as one. Their names are joined by commas, and their partitions interleaved.

Of T topics, partition p of topic t has the *slot* p T + t. Growing a topic moves no slot.
"""


def slot_of(topics: str, topic: str, partition: int) -> int:
    names = topics.split(",")
    return partition * len(names) + names.index(topic)


def partition_at(topics: str, slot: int) -> tuple[str, int]:
    names = topics.split(",")
    return names[slot % len(names)], int(slot) // len(names)
