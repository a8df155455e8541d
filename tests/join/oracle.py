"""The join's rules over whole logs, in plain Python. It shares no code with the joiner."""

import math
from collections import namedtuple

Event = namedtuple("Event", "id time request malformed", defaults=(0, False))
Stamped = namedtuple("Stamped", "clock partition offset event")
MASK = 2**64 - 1


def stamp(log, grace):
    """Every sound record with its clock, a list for each partition."""
    stamped = []
    for number, partition in enumerate(log):
        sound = [(offset, event) for offset, event in enumerate(partition) if not event.malformed]
        times, clock, frozen_to = [event.time for _, event in sound], None, 0
        stamped.append([])
        for place, (offset, event) in enumerate(sound):
            least = min(times[place : place + 4])
            if place >= frozen_to and clock is not None and least > clock + grace:
                run = "".join(
                    "<" if clock - grace <= t < least - grace else "."
                    for t in times[place:][:12_000]
                )
                frozen_to = place + run.find("<<<<")
            if place >= frozen_to:
                clock = least if clock is None else max(least, clock)
            stamped[-1].append(Stamped(clock, number, offset, event))
    return stamped


def marks_before(stream, grace):
    """(id, clock, distinct clicks so far, place) of the marks, and the count, before each click."""
    marks, count, last, result = [], 0, None, []
    for place, click in enumerate(stream):
        result.append((marks[-32:], count))
        if click.event.time <= click.clock + grace:
            if click.event.id != last and click.event.id not in [mark[0] for mark in marks[-32:]]:
                count += 1
                if not marks or 128 * (click.clock - marks[-1][1]) >= grace:
                    marks.append((click.event.id, click.clock, count, place))
            last = click.event.id
    return [*result, (marks[-32:], count)]


def silences(clicks, grace, keyed):
    """(began, ended, clicks in a usual grace) of each long silence of a dense stream."""
    topic = sorted(click for partition in clicks for click in partition)
    places = {click: place for place, click in enumerate(topic)}
    counts = [count for _, count in marks_before(topic, grace)]
    for stream in [topic, *(clicks if keyed else [])]:
        ends = [click.clock for click in stream[1:]] + [math.inf]
        for click, ended, (marks, count) in zip(
            stream, ends, marks_before(stream, grace), strict=False
        ):
            if ended - click.clock > grace and len(marks) == 32:
                _, since, count_then, place = marks[0]
                of_all = counts[places[click]] - counts[places[stream[place]] + 1]
                shared = stream is topic or of_all > count - count_then
                if shared and click.clock - since <= 2.5 * grace:
                    yield (
                        click.clock,
                        ended,
                        (count - count_then) * grace / max(click.clock - since, 1),
                    )


def is_outage(began, usual_clicks, unreleased, window, grace):
    def between(start, stop):
        return sum(start < shown.clock <= stop for shown in unreleased)

    usual = max(between(began - window - grace, began - window), between(began - grace, began), 1)
    return usual_clicks * between(began, began + grace) >= 10 * usual


def draw(bits):
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & MASK
    return ((bits ^ bits >> 31) >> 11) / 2**53


def join(impressions, clicks, window, grace, rate=1.0, guard=True, keyed=True):
    """(stamped impression, outcome, weight) in release order, for a log that is complete."""
    clicks = stamp(clicks, grace)
    doubts = list(silences(clicks, grace, keyed)) if guard else []
    clicks = [click for partition in clicks for click in partition]
    results, kept, gaps, first_clock = [], [], [], math.inf
    ordered = sorted(record for partition in stamp(impressions, grace) for record in partition)
    for place, shown in enumerate(ordered):
        event, closes = shown.event, shown.event.time + window + grace
        timely = [
            click.event
            for click in clicks
            if event.time - grace <= click.event.time <= event.time + window
            and click.clock <= closes
        ]
        weight = 1.0
        if abs(event.time - shown.clock) <= grace:
            first_clock = min(first_clock, shown.clock)
            for began, ended, usual in [doubt for doubt in doubts if doubt[0] <= closes]:
                doubts.remove((began, ended, usual))
                if began < first_clock or is_outage(began, usual, ordered[place:], window, grace):
                    gaps.append((began, ended))
        if event.time < shown.clock - grace:
            outcome = "late"
        elif event.time > shown.clock + grace:
            outcome = "early"
        elif any(other.id == event.id and other.time >= shown.clock - grace for other in kept):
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
