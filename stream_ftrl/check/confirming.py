"""Which impressions of a sample the events of `only_if` confirm."""

from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Bools, Events, Hashes, Ints, Side
from stream_ftrl.check.matching import Matching, match
from stream_ftrl.check.sampling import Samples
from stream_ftrl.config.settings import Settings


class Confirmation(NamedTuple):
    matching: Matching
    ids: Hashes
    """Of the impressions that are confirmed in time."""
    share: float
    clicked: int
    clicked_unconfirmed: int


def through_labels(clicks: Events, confirmations: Events) -> Events:
    """The clicks, each with the id of the impression whose confirmation it names."""
    sound = confirmations.faults == 0
    labels, first = np.unique(confirmations.requests[sound], return_index=True)
    places, found = _find(labels, clicks.ids)
    ids = ~clicks.ids  # no impression has these
    ids[found] = confirmations.ids[sound][first][places[found]]
    return clicks._replace(ids=ids)


def confirm(
    settings: Settings, samples: Samples, shown: Events, clicks: Events, confirmations: Events
) -> Confirmation:
    matching = match(shown, confirmations, samples.sides[0].whole, samples.from_start)
    ids, first = np.unique(shown.ids[shown.faults == 0], return_index=True)
    times, grace = shown.times[shown.faults == 0][first], settings.join.grace

    def named(events: Events, window: int) -> Bools:
        sound = events.faults == 0
        places, found = _find(ids, events.ids[sound])
        delays = events.times[sound][found] - times[places[found]]
        return np.isin(np.arange(len(ids)), places[found][(-grace <= delays) & (delays <= window)])

    confirmed = named(confirmations, settings.only_if_window)
    clicked = named(clicks, settings.join.window)
    # Where the sample is cut off, the confirmations of its last impressions are still to come.
    source, settled = samples.sides[Side.ONLY_IF], np.ones(len(ids), np.bool_)
    if confirmed.any() and (source.partitions or not source.whole):
        end = confirmations.times[confirmations.faults == 0].max()
        before = times <= end - np.percentile(matching.delays, 99)
        settled = before if before.any() else settled
    return Confirmation(
        matching._replace(noun="confirmations"),
        ids[confirmed],
        float(confirmed[settled].sum() / max(settled.sum(), 1)),
        int((clicked & settled).sum()),
        int((clicked & settled & ~confirmed).sum()),
    )


def _find(known: Hashes, wanted: Hashes) -> tuple[Ints, Bools]:
    """`known` is sorted."""
    return np.searchsorted(known, wanted), np.isin(wanted, known)
