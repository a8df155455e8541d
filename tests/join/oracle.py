"""The join's rules over whole logs, in plain Python. It shares no code with the joiner."""

import math
from collections import namedtuple
from itertools import pairwise

Event = namedtuple("Event", "id time request malformed", defaults=(0, False))
Stamped = namedtuple("Stamped", "watermark partition offset event")
MASK = 2**64 - 1


def opening(times, grace):
    """The index and the time at which the log really starts, if its first records are ahead."""
    older, streak = 0, []
    for seen, time in enumerate(times[:12_000], 1):
        streak = [*streak, time] if time < min(times[:4]) - grace else []
        older += bool(streak)
        if len(streak) >= 4 and older >= seen / 2:
            return seen - len(streak), min(streak)
    return 0, None


def stamp(log, grace):
    """Every valid record with its watermark, a list for each partition."""
    stamped = []
    for number, partition in enumerate(log):
        valid = [(offset, event) for offset, event in enumerate(partition) if not event.malformed]
        times = [event.time for _, event in valid]
        frozen_to, watermark = opening(times, grace)
        stamped.append([])
        for index, (offset, event) in enumerate(valid):
            least = min(times[index : index + 4])
            if index >= frozen_to and watermark is not None and least > watermark + grace:
                run = "".join(
                    "<" if watermark - grace <= t < least - grace else "."
                    for t in times[index:][:12_000]
                )
                frozen_to = index + (run + "<<<" * (len(run) < 12_000)).find("<<<<")
            if index >= frozen_to:
                watermark = least if watermark is None else max(least, watermark)
            stamped[-1].append(Stamped(watermark, number, offset, event))
    return stamped


def missing_clicks(began, ended, unreleased, earlier_clicks, window, grace):
    waiting = [
        s for s in unreleased if s.watermark < ended and abs(s.event.time - s.watermark) <= grace
    ]
    missing = 0
    for shown in waiting:
        watermarks = [
            click.watermark
            for click in earlier_clicks
            if click.event.id == shown.event.id
            and -grace <= click.event.time - shown.event.time <= window
        ]
        if watermarks:
            due = [other.watermark + min(watermarks) - shown.watermark for other in waiting]
            missing += min(sum(began < t < ended for t in due) / sum(t <= began for t in due), 1)
    return missing


class Stream:
    """The whole clicks topic, or one partition."""

    def __init__(self, clicks):
        self.ends = {click: after.watermark for click, after in pairwise(clicks)}
        self.references, self.count, self.last = [], 0, None

    def note(self, click, topic, grace):
        if click.event.id not in [self.last, *(reference["id"] for reference in self.references)]:
            self.count += 1
            if (
                not self.references
                or 128 * (click.watermark - self.references[-1]["watermark"]) >= grace
            ):
                reference = {
                    "id": click.event.id,
                    "watermark": click.watermark,
                    "count": self.count,
                }
                self.references = [
                    *self.references,
                    reference | {"others": topic.count - self.count},
                ][-32:]
        self.last = click.event.id

    def outage_after(
        self, click, share, unreleased, earlier, first_watermark, last_watermark, window, grace
    ):
        """The outage's end, or None."""
        began, ended = click.watermark, self.ends.get(click, math.inf)
        if len(self.references) < 32:
            return None
        if (span := began - self.references[0]["watermark"]) > 2.5 * grace:
            return None
        if ended - began > min(max(span / 2, grace / 8), grace):
            stop = min(ended, began + grace + 1)
            if missing_clicks(began, stop, unreleased, earlier, window, grace) >= 20 / share:
                return ended
        if ended <= began + grace:
            return None
        if began < first_watermark:
            return ended

        def in_grace_to(stop):
            return sum(stop - grace < shown.watermark <= stop for shown in unreleased)

        later = [shown.watermark for shown in unreleased if shown.watermark > began + grace]
        clicks = (self.count - self.references[0]["count"]) * grace / max(span, 1)
        if ended == math.inf and clicks * (last_watermark - began) < 10 * grace:
            return None
        usual = max(in_grace_to(began), in_grace_to(began - window), 1)
        for until in (began + grace, min(later, default=math.inf) - 1 + grace):
            if ended > until and clicks * in_grace_to(until) >= 10 * usual:
                return ended
        return None


def outages_after(click, topic, own, keyed, *context):
    unreleased, earlier, _, _, window, grace = context
    ends = {topic: topic.outage_after(click, 1, *context)}
    last = click not in topic.ends
    if last and missing_clicks(click.watermark, math.inf, unreleased, earlier, window, grace) >= 10:
        ends[topic] = math.inf
    if (
        keyed
        and own.references
        and (others := topic.count - own.count - own.references[0]["others"]) > 0
    ):
        count = own.count - own.references[0]["count"]
        ends[own] = own.outage_after(click, count / (count + others), *context)
    for stream in (topic, own) if click.event.time <= click.watermark + grace else ():
        stream.note(click, topic, grace)
    for stream, ended in ends.items():
        if ended:
            stream.references = [
                reference | {"watermark": reference["watermark"] + ended - click.watermark}
                for reference in stream.references
            ]
            yield click.watermark, ended


def draw(bits):
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & MASK
    return ((bits ^ bits >> 31) >> 11) / 2**53


def join(impressions, clicks, window, grace, rate=1.0, guard=True, keyed=True):
    """(stamped impression, outcome, weight) in release order, for a log that is complete."""
    clicks = stamp(clicks, grace)
    streams, clicks = list(map(Stream, clicks)), sorted(click for each in clicks for click in each)
    topic, unseen = Stream(clicks), clicks[::-1] if guard else []
    results, kept, gaps, first_watermark = [], [], [], math.inf
    ordered = sorted(record for partition in stamp(impressions, grace) for record in partition)
    last_watermark = max((record.watermark for record in [*ordered, *clicks]), default=None)
    for index, shown in enumerate(ordered):
        event, closes = shown.event, shown.event.time + window + grace
        timely = [
            click.event
            for click in clicks
            if event.time - grace <= click.event.time <= event.time + window
            and click.watermark <= closes
        ]
        weight = 1.0
        if abs(event.time - shown.watermark) <= grace:
            first_watermark = min(first_watermark, shown.watermark)
            while unseen and unseen[-1].watermark <= closes:
                click = unseen.pop()
                earlier = clicks[: len(clicks) - len(unseen) - 1]
                context = ordered[index:], earlier, first_watermark, last_watermark, window, grace
                gaps += outages_after(click, topic, streams[click.partition], keyed, *context)
        if event.time < shown.watermark - grace:
            outcome = "late"
        elif event.time > shown.watermark + grace:
            outcome = "early"
        elif any(other.id == event.id and other.time >= shown.watermark - grace for other in kept):
            outcome = "duplicate"
        elif any(began <= closes and ended >= event.time - grace for began, ended in gaps):
            outcome = "skipped"
        elif any(click.id == event.id for click in timely):
            outcome = "positive"
        elif event.request and any(click.request == event.request for click in timely):
            outcome = "negative"
        elif draw(event.request or event.id) < rate:
            outcome, weight = "negative", 1 / rate
        else:
            outcome = "sampled_out"
        if outcome not in ("late", "early", "sampled_out"):
            kept.append(event)
        results.append((shown, outcome, weight))
    return results


def three_way(impressions, clicks, confirmations, windows, grace, rate, by_label):
    """As `join`, with no outages. A confirmation's `request` is its label id."""
    ordered, clicks, confirmations = (
        sorted(record for partition in stamp(log, grace) for record in partition)
        for log in (impressions, clicks, confirmations)
    )

    def timely(label_events, time, window):
        return [
            each.event
            for each in label_events
            if time - grace <= each.event.time <= time + window
            and each.watermark <= time + window + grace
        ]

    results, kept = [], []
    for shown in ordered:
        event, weight = shown.event, 1.0
        seen = [c for c in timely(confirmations, event.time, windows[1]) if c.id == event.id]
        names = {c.request for c in seen} if by_label else {event.id}
        clicked = timely(clicks, event.time, windows[0])
        if abs(event.time - shown.watermark) > grace:
            outcome = "late" if event.time < shown.watermark else "early"
        elif any(other.id == event.id and other.time >= shown.watermark - grace for other in kept):
            outcome = "duplicate"
        elif not seen:
            outcome = "unconfirmed"
        elif any(click.id in names for click in clicked):
            outcome = "positive"
        elif event.request and any(click.request == event.request for click in clicked):
            outcome = "negative"
        elif draw(event.request or event.id) < rate:
            outcome, weight = "negative", 1 / rate
        else:
            outcome = "sampled_out"
        if outcome in ("duplicate", "positive", "negative"):
            kept.append(event)
        results.append((shown, outcome, weight))
    return results
