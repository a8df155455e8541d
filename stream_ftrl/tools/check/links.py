"""Finds the id by which later events name earlier ones, and scores it.

An id is one or more pairs of fields, one of each kind of event. It is judged by

    containment   the share of the later events whose id an earlier one has
    uniqueness    how well it tells the earlier events apart
    time          whether the later events come soon after those that they name

This only ranks the candidates. The real joiner then says what the best one does.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

from stream_ftrl.batches import Hashes, Ints
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.events import KEY, POSITION
from stream_ftrl.join.audit import find
from stream_ftrl.join.zones import ZONE_STEP, zone_offset
from stream_ftrl.tools.check.fields import Field, Fields
from stream_ftrl.tools.check.kinds import Kind
from stream_ftrl.tools.check.vocabulary import Word, means, mentions, words

_Pair: TypeAlias = tuple[Field, Field]
_ANCHORS = 5  # pairs that may start an id
_PARTNERS = 20  # pairs that may complete it
_MOST_PARTS = 3
_ENOUGH_EVENTS = 30
_FIRST = 300  # later events that are judged, if hardly any lies within the earlier ones' span
_LEAST_SCORE = 0.02
_SKEW = 5 * SECOND  # by which an event may seem to come before the one that it names


class Link(NamedTuple):
    """An id, with how well it links the later events to the earlier ones."""

    each: str | None
    """The array whose elements are named."""
    pairs: tuple[_Pair, ...]
    earlier: Fields
    named: Ints
    """For each later event: the row of the earlier one that it names, or -1."""
    containment: float
    uniqueness: float
    score: float
    """The containment, in which events that come late or too early count for less."""
    delay: float
    """The median."""

    def paths(self, end: int) -> tuple[str, ...]:
        """Return the id's parts in the earlier events with 0, and in the later ones with 1."""
        return tuple(pair[end].path for pair in self.pairs)

    def id(self, end: int) -> str | tuple[str, ...]:
        """Return those parts as the setting `id` has them."""
        return self.paths(end) if self.pairs[1:] else self.paths(end)[0]

    @property
    def is_unique(self) -> bool:
        return self.uniqueness > 0.9

    @property
    def reach(self) -> int:
        """How many earlier events are named."""
        return len(np.unique(self.named[self.named >= 0]))

    @property
    def spread(self) -> float:
        """The share of the earlier events that are named."""
        return self.reach / self.earlier.size


def find_link(
    earlier: Kind, later: Kind, given: Collection[str], arrays: list[str | None]
) -> Link | None:
    """Return the best id, if any is good enough. The paths that are `given` win a tie.

    It is an id of the elements of one of the `arrays`, where None stands for the events themselves.
    """
    if not (earlier.times and later.times) or earlier.overlaps(later):
        return None
    links = [link for path in arrays for link in _links(earlier, later, path)]
    links = [link for link in links if link.is_unique] or links
    if earlier.source is later.source and not later.is_click:
        # Every click has its impression, so the reverse link is the less contained one.
        links = [link for link in links if link.spread < link.containment + 0.1]
        links = [link for link in links if link.delay >= 0]
    best = max((link.score for link in links), default=0)

    def merit(link: Link) -> tuple[float, ...]:
        return (
            link.each is not None,
            _rounded(link.uniqueness),
            -len(link.pairs),
            sum(field.path in given for pair in link.pairs for field in pair),
            sum(map(_likeness, link.pairs)),
            link.score,
        )

    return max((link for link in links if link.score > 0.9 * best), key=merit, default=None)


def slates(fields: Fields) -> list[str]:
    """Return the arrays that most events have, and that could be lists of shown items."""
    return [
        path
        for path, field in fields.items()
        if "[" not in path and path[0] != "$" and field.presence > 0.5 and not field.is_scalar
        if any(isinstance(value, list) and len(value) > 1 for value in field.values)
    ]


def _links(one: Kind, other: Kind, each: str | None) -> Iterator[Link]:
    """Yield the best id that starts from each of the pairs with the most values in common."""
    earlier = one.timed(each)
    later = other.timed(None)
    pairs = list(product(one.id_fields(each), other.id_fields(None)))
    common = {pair: len(pair[0].distinct & pair[1].distinct) for pair in filter(_may_pair, pairs)}
    pairs = [pair for pair in common if common[pair]]
    pairs.sort(key=lambda pair: (common[pair], _likeness(pair)), reverse=True)
    anchors = [pair for pair in pairs if len(pair[0].distinct) > earlier.size / 1000]
    partners = [pair for pair in pairs if common[pair] > 1]
    partners.sort(key=lambda p: (_is_in(each, p[0]), common[p] / len(p[1].distinct)), reverse=True)
    for anchor in anchors[:_ANCHORS]:
        link = _completed(earlier, later, anchor, partners[:_PARTNERS])
        if link.score > _LEAST_SCORE and (not each or _names_items(link, each)):
            yield link._replace(each=each)


def _names_items(link: Link, each: str) -> bool:
    """Return whether the later events choose among an array's elements, and not just echo one."""
    items = link.earlier
    chosen = [later for earlier, later in link.pairs if _is_in(each, earlier)]
    places = items[f"{each}.{POSITION}"].codes[link.named[link.named >= 0]]
    context = [field for field in items.values() if not _is_in(each, field)]
    # Beside an ad's id, an array describes the ad or the user.
    is_beside_ad = any(means(field.name, Word.AD) and field.texts[2:] for field in context)
    is_echo = any(
        own.name == other.name and own.distinct <= other.distinct
        for own in chosen
        for other in context
    )
    return bool(chosen) and len(set(places.tolist())) > 1 and not (is_beside_ad or is_echo)


def _completed(earlier: Fields, later: Fields, anchor: _Pair, partners: list[_Pair]) -> Link:
    """Add parts to an id while they tell more events apart, and lose hardly any match."""

    def merit(link: Link) -> tuple[float, ...]:
        return _rounded(link.uniqueness), link.containment, _likeness(link.pairs[-1])

    near = np.flatnonzero(np.isin(anchor[0].codes, anchor[1].codes[anchor[1].codes != 0][:1000]))
    link = _measure(earlier, later, near, (anchor,))
    while link.uniqueness < 0.98 and len(link.pairs) < _MOST_PARTS:
        used = {field for pair in link.pairs for field in pair}
        free = filter(used.isdisjoint, partners)
        longer = [_measure(earlier, later, near, (*link.pairs, pair)) for pair in free]
        longer = [each for each in longer if each.containment > 0.9 * link.containment]
        longer = [each for each in longer if each.uniqueness > 1.02 * link.uniqueness]
        if not longer:
            break
        link = max(longer, key=merit)
    whole = _measure(earlier, later, np.arange(earlier.size), link.pairs)
    return whole._replace(uniqueness=link.uniqueness)


def _measure(earlier: Fields, later: Fields, rows: Ints, pairs: tuple[_Pair, ...]) -> Link:
    """Score an id, on these rows of the earlier events."""
    rows = rows[pairs[0][0].codes[rows] != 0]
    ours = _joined([pair[0] for pair in pairs])[rows]
    theirs = _joined([pair[1] for pair in pairs])
    named = np.append(rows, -1)[find(theirs, ours)]
    # Those after the sample's end name events beyond it, so only a wrong id could match them.
    within = later.times <= earlier.times.max()
    judged = within if within.sum() >= _ENOUGH_EVENTS else np.arange(later.size) < _FIRST
    hits = np.flatnonzero(judged & (named >= 0))
    delays = later.times[hits] - earlier.times[named[hits]]
    if zone_offset(delays):  # the id is right, and `check` blames the times
        delays = (delays + _SKEW) % ZONE_STEP - _SKEW
    is_after = np.select([delays >= 0, delays >= -_SKEW], [1, 0.5])
    worth = is_after / (1 + np.log10(1 + np.abs(delays) / SECOND) / 5)
    # A code that all events repeat may equal some serial id by chance.
    is_varied = len(np.unique(theirs[hits])) > len(hits) / 4
    return Link(
        each=None,
        pairs=pairs,
        earlier=earlier,
        named=named,
        containment=len(hits) / judged.sum(),
        uniqueness=len(np.unique(ours)) / max(len(ours), 1),
        score=is_varied * worth.sum() / judged.sum(),
        delay=float(np.median(delays)) if len(hits) else 0,
    )


def _joined(parts: list[Field]) -> Hashes:
    """Return one code for each row's values of these fields."""
    codes = np.zeros(len(parts[0].cells), np.int64)
    for part in parts:
        codes = codes * 1_000_003 + part.codes
    return codes.view(np.uint64)


def _rounded(uniqueness: float) -> int:
    return round(20 * math.log(uniqueness))


def _is_in(each: str | None, field: Field) -> bool:
    return bool(each) and f"{field.path}.".startswith(f"{each}.")


def _may_pair(pair: _Pair) -> bool:
    """Return whether two fields may pair up. Any small number matches a position by chance."""
    ours, theirs = pair
    if not ours.path.endswith(POSITION):
        return True
    is_named = mentions(theirs.name, Word.POSITION, Word.RANK)
    return "0" in theirs.texts and (is_named or theirs.distinct == ours.distinct)


def _likeness(pair: _Pair) -> int:
    """Return how much the names of a pair speak for it."""
    ours, theirs = (Counter(words(field.path).split()) for field in pair)
    likeness = min((ours & theirs).total(), 2)
    for field in pair:
        likeness += 2 * mentions(field.name, Word.ID)
        likeness += 2 * mentions(field.name, Word.IMPRESSION, Word.REQUEST)
        likeness -= 3 * mentions(field.name, Word.USER, Word.SESSION)
        likeness -= field.path.endswith((KEY, POSITION))
    return likeness
