"""Notices when clicks have been silent for longer than their recent pace allows.

A *stream* is the whole clicks topic, or one partition of it. Confirmations have streams of their
own, and "click" here means either. To know its pace, a stream keeps 32 *reference clicks*, which
are spaced so that one burst does not fill them. Its *timeout* is half the time that they span.

A stream that has had no click for its timeout is *overdue*, and the join halts to have `outages`
judge the silence. That goes by the clicks' watermarks alone, so it is the same in every run.
"""

from typing import Any

import numpy as np

from stream_ftrl.join.watermarks import FOREVER, NEVER, NONE
from stream_ftrl.kernels import inline

TOPIC = 0
"""The number of the topic's stream. Partition p has the number p + 1."""
POSTPONED = -2
"""In place of a stream: it is time to judge a silence that was postponed."""
REFERENCE_CLICKS = 32
_REFERENCES_A_GRACE = 128  # at most
_SPARSE_SPAN = 6  # in graces

STREAM = np.dtype(
    [
        ("clicks", "<i8"),
        ("last", "<i8"),  # the watermark of the last click
        ("span", "<i8"),  # from the oldest reference to the last click
        ("deadline", "<i8"),  # it is overdue after this watermark,
        ("deadline_clicks", "<i8"),  # once the topic has had this many clicks
        ("judged", "<i8"),  # 1 if the silence since the last click has been judged
        ("clicks_at_outage", "<i8"),  # how many it had when its last outage began, or NEVER
        ("references", "<i8"),  # how many it has had. Number n is at n % REFERENCE_CLICKS below.
        ("watermarks", "<i8", REFERENCE_CLICKS),
        ("clicks_then", "<i8", REFERENCE_CLICKS),
        ("topic_clicks_then", "<i8", REFERENCE_CLICKS),
    ]
)
"""Checkpoints store this layout."""


def new_streams(count: int) -> Any:
    """Return streams that have had no click, and so cannot be overdue."""
    streams = np.zeros(count, STREAM)
    streams["deadline"] = FOREVER
    streams["last"] = NEVER
    streams["clicks_at_outage"] = NEVER
    return streams


@inline
def topic_deadline(streams: Any, has_next: bool, complete: bool) -> int:
    """Return the watermark after which the topic is overdue.

    The times before a log's first click and after its last are always judged, since an export of
    clicks may begin late, or be cut off.
    """
    topic = streams[TOPIC]
    is_opening = has_next and not topic.clicks
    is_end = complete and not has_next and topic.clicks
    return int(topic.last if (is_opening or is_end) and not topic.judged else topic.deadline)


@inline
def overdue_partition(streams: Any, click: Any, grace: int) -> int:
    """Return the stream of a partition that is overdue before this click, or NONE.

    It looks only before the topic's reference clicks, since there may be many partitions.
    """
    topic = streams[TOPIC]
    if _takes_reference(topic, click, grace):
        for number in range(TOPIC + 1, len(streams)):
            stream = streams[number]
            if stream.deadline < click.watermark and stream.deadline_clicks <= topic.clicks:
                return number
    return NONE


@inline
def note_click(streams: Any, click: Any, grace: int) -> None:
    """Count a click for the topic and for its partition, and move their deadlines on."""
    if click.time > click.watermark + grace:  # it is dated ahead
        return
    topic = streams[TOPIC]
    own = streams[click.partition + 1]
    _note(topic, topic, click, grace)
    _note(own, topic, click, grace)

    # A partition's silence means something only while the others go on getting clicks. It means
    # nothing if producers take the partitions in turn, as they do without keys. Nor is a sparse
    # partition worth holding up all the others for.
    oldest = own.references % REFERENCE_CLICKS
    own_clicks = own.clicks - own.clicks_then[oldest]
    others = topic.clicks - own.topic_clicks_then[oldest] - own_clicks
    own.deadline_clicks = topic.clicks + others // 2
    if not (click.has_key and others) or own.span > _SPARSE_SPAN * grace:
        own.deadline = FOREVER


@inline
def _note(stream: Any, topic: Any, click: Any, grace: int) -> None:
    """Count a click for one stream."""
    stream.clicks += 1
    stream.last = click.watermark
    stream.judged = 0
    if _takes_reference(stream, click, grace):
        at = stream.references % REFERENCE_CLICKS
        stream.references += 1
        stream.watermarks[at] = click.watermark
        stream.clicks_then[at] = stream.clicks
        stream.topic_clicks_then[at] = topic.clicks
    stream.deadline = FOREVER
    if stream.references >= REFERENCE_CLICKS:
        stream.span = stream.last - stream.watermarks[stream.references % REFERENCE_CLICKS]
        stream.deadline = stream.last + stream.span // 2


@inline
def _takes_reference(stream: Any, click: Any, grace: int) -> bool:
    """Whether the click is the first in its step of time.

    Steps are on a fixed grid, so that a start in mid-log soon has the same references.
    """
    step = max(grace // _REFERENCES_A_GRACE, 1)
    newest = stream.watermarks[(stream.references - 1) % REFERENCE_CLICKS]
    return bool(not stream.references or click.watermark // step > newest // step)
