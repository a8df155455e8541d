"""The join's rules over whole logs, in plain Python. It shares no code with the joiner."""

from collections import namedtuple
from itertools import pairwise

Event = namedtuple("Event", "id time request malformed", defaults=(0, False))
Stamped = namedtuple("Stamped", "clock partition offset event")
MASK = 2**64 - 1


def stamp(log):
    """Every sound record with its clock, a list for each partition."""
    stamped = []
    for number, partition in enumerate(log):
        sound = [(offset, event) for offset, event in enumerate(partition) if not event.malformed]
        stamped.append([])
        for place, (offset, event) in enumerate(sound):
            least = min(ahead.time for _, ahead in sound[place : place + 4])
            clock = max(least, stamped[-1][-1].clock) if place else least
            stamped[-1].append(Stamped(clock, number, offset, event))
    return stamped


def outages(clicks, grace):
    for partition in clicks:
        steps = [(a.clock, b.clock) for a, b in pairwise(partition)]
        for place, (began, ended) in enumerate(steps):
            small = [10 * (b - a) <= grace for a, b in steps[max(place - 32, 0) : place]]
            if ended - began > grace and sum(small) >= 24:
                yield began, ended


def draw(bits):
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & MASK
    return ((bits ^ bits >> 31) >> 11) / 2**53


def join(impressions, clicks, window, grace, rate=1.0, guard=True):
    """(stamped impression, outcome, weight) in release order, for a log that is complete."""
    clicks = stamp(clicks)
    gaps = list(outages(clicks, grace)) if guard else []
    clicks = [click for partition in clicks for click in partition]
    results, kept = [], []
    for shown in sorted(record for partition in stamp(impressions) for record in partition):
        event, closes = shown.event, shown.event.time + window + grace
        timely = [
            click.event
            for click in clicks
            if event.time - grace <= click.event.time <= event.time + window
            and click.clock <= closes
        ]
        weight = 1.0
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
