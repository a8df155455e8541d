"""A plain batch join of whole logs, which knows no outages. It shares no code with the joiner."""

from collections import namedtuple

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


def draw(bits):
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & MASK
    return ((bits ^ bits >> 31) >> 11) / 2**53


def join(impressions, clicks, window, grace, rate=1.0):
    """(stamped impression, outcome, weight) in release order, for a log that is complete."""
    clicks = sorted(click for partition in stamp(clicks, grace) for click in partition)
    results, kept = [], []
    for shown in sorted(record for partition in stamp(impressions, grace) for record in partition):
        event, closes = shown.event, shown.event.time + window + grace
        timely = [
            click.event
            for click in clicks
            if event.time - grace <= click.event.time <= event.time + window
            and click.watermark <= closes
        ]
        weight = 1.0
        if event.time < shown.watermark - grace:
            outcome = "late"
        elif event.time > shown.watermark + grace:
            outcome = "early"
        elif any(other.id == event.id and other.time >= shown.watermark - grace for other in kept):
            outcome = "duplicate"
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
    """As `join`. A confirmation's `request` is its label id."""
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
