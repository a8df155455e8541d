"""One scored search for the kinds of event, their ids and their order.

A *funnel* is impressions and their clicks, perhaps with a third kind between them that confirms
impressions, as a win notice does. Every funnel whose kinds are linked is a candidate. What the
sample shows rules out most, and the names of the kinds choose among the rest. If that leaves
several, the search has a doubt.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import combinations, permutations, product
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Side
from stream_ftrl.config.events import ClickSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.sources.samples import Samples
from stream_ftrl.tools.check.fields import groups_of
from stream_ftrl.tools.check.kinds import FEWEST_EVENTS, Kind, whole_source
from stream_ftrl.tools.check.links import Link, find_link, slates
from stream_ftrl.tools.check.roles import variation
from stream_ftrl.tools.check.vocabulary import Word, ends_with, means, own_name, words

_MOST_TYPES = 3  # fields that are tried as the type
_FEW_KINDS = 6
_NEARLY_ALL = 0.98
_ARE_CLICKS = "are clicks: set clicks.where"
_ARE_IMPRESSIONS = "are impressions: set impressions.where"
_REMEDY = "set only_if.where and only_if.id, or `only_if: null` if every impression was shown"


class Funnel(NamedTuple):
    """Kinds of event in their roles, with the links between them."""

    shown: Kind
    clicked: Kind
    link: Link
    """To the clicks: from the impressions, or from the confirmations if `by_label`."""
    confirming: Kind | None = None
    confirmation: Link | None = None
    by_label: bool = False
    coverage: float = 1
    """The share of the clicked impressions that are confirmed."""

    @property
    def first(self) -> Link:
        """The link that starts from the impressions."""
        return self.confirmation or self.link


# What makes one funnel of the same clicks better than another, from the weightiest on. Each has the
# share by which a funnel may fall short of the best, and still be judged by the next.
_MERITS: list[tuple[Callable[[Funnel], float], float]] = [
    (lambda f: f.link.containment, 0.3),
    (lambda f: max(map(_shown_merit, (f.shown, f.confirming))), 0),
    (lambda f: f.first.earlier.size, 0.2),  # a page's items, and not the page
    (lambda f: f.shown.richness(f.first.each), 0),  # what has the features, and not its notice
    (lambda f: f.confirming is not None, 0),
    (lambda f: f.coverage, 0.1),
    (lambda f: _confirming_merit(f.confirming), 0),
    (lambda f: _shown_merit(f.shown), 0),
]


class Search:
    """The kinds of event in a sample, and the links between them."""

    def __init__(self, settings: Settings, samples: Samples) -> None:
        self._settings = settings
        self._samples = samples
        events = list(map(settings.events, settings.sides))
        self._given = {path for each in events for path in each.id_parts}
        self._bounded = {
            path for each in events for path, test in each.where.items() if type(test) is dict
        }
        self._link = cache(self._find_link)
        self._read = cache(self._read_source)
        self._type = cache(self._find_type)
        self._unsure: list[Funnel] = []
        self.doubts: list[str] = []
        """What could not be worked out, each with its remedy."""

    def whole(self, side: Side) -> Kind:
        """Return all the events that a side reads under the given settings."""
        events = self._settings.events(side)
        if events.where or {"time", "time_format"} & events.model_fields_set:
            return self._read(self._samples.first_with(side), side)
        return self._read(self._samples.first_with(side), None)

    def best(self) -> Funnel | None:
        """Return the likeliest funnel, and note the doubts about it."""
        funnels = list(self._funnels())
        if not funnels:
            return None
        funnels = _leading(funnels, lambda f: f.link.is_unique and f.first.is_unique)
        funnels = _leading(funnels, lambda f: f.clicked.is_click)
        self._doubt([f.clicked for f in funnels], _ARE_CLICKS)
        clicked = max(funnels, key=lambda f: f.link.reach).clicked
        candidates = [funnel for funnel in funnels if funnel.clicked is clicked]
        funnels = [
            f for f in candidates if not any(_is_better_cut(other, f) for other in candidates)
        ]
        for merit, tolerance in _MERITS:
            funnels = _leading(funnels, merit, tolerance)
        self._doubt([f.shown for f in funnels], _ARE_IMPRESSIONS)
        self._doubt([f.confirming for f in funnels], "confirm an impression: set only_if.where")
        best = funnels[0]
        self._doubt_merged_clicks(best)
        self._doubt_other_impressions(best, candidates)
        self._doubt_slates(best)
        if not best.confirming:
            self._doubt_all_were_shown(best)
        elif not (self._settings.only_if or best.by_label) and best.first.spread > _NEARLY_ALL:
            return Funnel(best.shown, best.clicked, best.link)  # the notices would change nothing
        return best

    # The candidates

    def _read_source(self, source: Side, side: Side | None) -> Kind:
        """Return a source's events as a side reads them, or else all of them."""
        events = ClickSettings() if side is None else self._settings.events(side)
        return whole_source(self._samples.sides[source].decoded(), source, events)

    def _find_link(self, earlier: Kind, later: Kind, given: tuple[str, ...] = ()) -> Link | None:
        events = self._settings.impressions
        fields = earlier.timed(None)
        is_set = events.each in fields or (not events.each and "each" in events.model_fields_set)
        arrays = [events.each] if is_set else [None, *slates(fields)]
        return find_link(earlier, later, {*self._given, *given}, arrays)

    def _find_type(self, source: Side) -> str | None:
        """Return the path of a source's type. If it has both sides, that links the most events."""
        whole = self._read(source, None)
        fields = [field for field in whole.types() if field.path not in self._bounded]
        evident = [field.path for field in fields if whole.is_split_by(field)]
        if not self._samples.shared:
            return next(iter(evident), None)

        def linked(path: str) -> float:
            kinds = whole.split(path)
            links = ((later, self._link(one, later)) for one, later in permutations(kinds, 2))
            found = ((len(k.rows), link) for k, link in links if link and link.is_unique)
            return max((size * link.containment * link.score for size, link in found), default=0)

        others = [field.path for field in fields if len(field.texts) <= _FEW_KINDS]
        called = [path for path in evident if any(k.is_click for k in whole.split(path))]
        for paths in called, evident, others:
            if paths and linked(best := max(paths[:_MOST_TYPES], key=linked)):
                return best
        return None

    def _parts(self, whole: Kind) -> list[Kind]:
        parts = whole.split(path) if (path := self._type(whole.source)) else []
        return parts if len(parts) > 1 else []

    def _funnels(self) -> Iterator[Funnel]:
        """Yield each funnel whose kinds are linked."""
        shown = self.whole(Side.IMPRESSIONS)
        clicked = self.whole(Side.CLICKS)
        parts = [kind for kind in self._parts(clicked) if kind.is_typed]
        if not shown.overlaps(clicked):
            # A source of clicks is cut only by a field that is named as a type, unless that is set.
            is_set = "where" in self._settings.clicks.model_fields_set
            parts = [
                k for k in parts if means(own_name(list(k.where)[-1]), Word.TYPE) and not is_set
            ]
        # Where a type is called a click, no other may stand in for it.
        called = [kind for kind in parts if kind.is_click]
        others = [kind for kind in parts if not kind.is_called(Word.WON, Word.LOST, Word.BID)]
        clicks = called or (others if parts and shown.overlaps(clicked) else [clicked])
        for first, last in product([shown, *self._parts(shown)], clicks):
            if first.overlaps(last) or first.is_called(Word.LOST):
                continue
            direct = self._link(first, last)
            if direct and not self._settings.only_if:
                yield Funnel(first, last, direct)
            for middle in self._between(first, last):
                funnel = self._chain(first, middle, last)
                if funnel and (self._settings.only_if or self._confirms(funnel, direct)):
                    yield funnel

    def _between(self, shown: Kind, clicked: Kind) -> list[Kind]:
        """Return the kinds that may confirm these impressions."""
        if self._settings.only_if:
            whole = self.whole(Side.ONLY_IF)
            return [whole, *filter(_may_confirm, self._parts(whole))]
        if "only_if" in self._settings.model_fields_set or _shown_merit(shown) < 0:
            return []
        return list(filter(_may_confirm, self.others(shown, clicked)))

    def others(self, shown: Kind, clicked: Kind) -> list[Kind]:
        """Return the other kinds in the sources of these two."""
        wholes = (self._read(source, None) for source in sorted({shown.source, clicked.source}))
        kinds = (kind for whole in wholes for kind in self._parts(whole) if kind.is_typed)
        return [kind for kind in kinds if not (kind.overlaps(shown) or kind.overlaps(clicked))]

    def _chain(self, shown: Kind, confirming: Kind, clicked: Kind) -> Funnel | None:
        """Link three kinds. The clicks name the impression, or else an id of the confirmation."""
        if not (first := self._link(shown, confirming)):
            return None
        if not (second := self._link(confirming, clicked, first.paths(1))) or second.each:
            return None
        direct = self._link(shown, clicked, first.paths(0))
        coverage = min(second.containment / direct.containment, 1) if direct else 1
        funnel = Funnel(shown, clicked, second, confirming, first, by_label=True, coverage=coverage)
        for link, end in (direct, 0), (second, 1):
            if link and set(link.paths(0)) == set(first.paths(end)):
                theirs = {earlier.path: later for earlier, later in link.pairs}
                pairs = tuple((pair[0], theirs[pair[end].path]) for pair in first.pairs)
                link = link._replace(each=first.each, pairs=pairs)
                return funnel._replace(link=link, by_label=False)
        return funnel

    def _confirms(self, funnel: Funnel, direct: Link | None) -> bool:
        """Return whether the third kind names some impressions once, and all the clicked ones."""
        assert funnel.confirming
        first = funnel.first
        is_finer = np.count_nonzero(first.named >= 0) > 1.5 * first.reach
        is_named = _confirming_merit(funnel.confirming) > 0
        if not first.is_unique or (is_finer and not is_named):
            return False
        if not direct:
            return True
        if first.reach < 1.1 * direct.reach:  # it follows the clicks, as a purchase does
            return False
        if first.spread > _NEARLY_ALL:
            richness = funnel.shown.richness(first.each)
            return richness > funnel.confirming.richness(None)
        if 1 - funnel.coverage > min(0.2, (1 - first.spread) / 2):
            if is_named:
                self._unsure.append(funnel)
            return False
        return is_named or first.delay < direct.delay

    # The choice, and its doubts

    def _doubt(self, kinds: Iterable[object], question: str) -> None:
        rivals = dict.fromkeys(map(str, kinds))
        if len(rivals) > 1:
            self.doubts.append(f"which of {' and '.join(rivals)} {question}")

    def _doubt_merged_clicks(self, funnel: Funnel) -> None:
        """Doubt clicks that are of several kinds, such as clicks and their purchases."""
        if "where" in self._settings.clicks.model_fields_set or self.doubts:
            return
        clicks = funnel.clicked.timed(None)
        ids = funnel.link.pairs[0][1].codes
        shown = funnel.first.earlier
        for field in (clicks[each.path] for each in funnel.clicked.types() if each.path in clicks):
            kinds = [rows for rows in groups_of(field.codes) if len(rows) >= FEWEST_EVENTS]
            named = [set(funnel.link.named[rows].tolist()) - {-1} for rows in kinds[:_FEW_KINDS]]
            is_repeat = any(
                len(a & b) > max(min(len(a), len(b)) / 2, 5) for a, b in combinations(named, 2)
            )
            is_own = not any(field.distinct <= other.distinct for other in shown.values())
            is_type = (
                means(field.name, Word.TYPE)
                or (field.path in shown and len(shown[field.path].texts) == 1)
                or any("click" in text.lower() for text in field.texts)
                or any(not ids[rows].any() for rows in kinds)
            )
            if is_repeat or (is_own and is_type):
                self._doubt(funnel.clicked.split(field.path), _ARE_CLICKS)
                return

    def _doubt_other_impressions(self, best: Funnel, others: list[Funnel]) -> None:
        """Doubt impressions that lack some clicks, if another kind has those."""
        for other in others:
            gained = np.mean((other.link.named >= 0) & (best.link.named < 0))
            is_rival = not (other.confirming or best.confirming) and _shown_merit(other.shown) >= 0
            if is_rival and gained > 0.02 and not other.shown.overlaps(best.shown):
                self._doubt([best.shown, other.shown], _ARE_IMPRESSIONS)

    def _doubt_slates(self, funnel: Funnel) -> None:
        """Doubt impressions with an array, if their clicks seem to be of different items."""
        arrays = slates(funnel.shown.timed(None))
        if funnel.first.each or "each" in self._settings.impressions.model_fields_set or not arrays:
            return
        repeats = groups_of(funnel.link.named + 1)
        clicks = funnel.clicked.timed(None)
        for field in funnel.clicked.id_fields(None):
            if variation(field, repeats) > 0.9 and len(field.texts) < clicks.size / 2:
                self.doubts.append(
                    f"which item of {arrays[0]!r} a click's {field.path!r} names: set "
                    "impressions.each and both ids, or `each: null` if that is no list of items"
                )
                return

    def _doubt_all_were_shown(self, funnel: Funnel) -> None:
        """Doubt impressions without confirmations, if something says that not all were shown."""
        if "only_if" in self._settings.model_fields_set:
            return
        unsure = (f for f in self._unsure if (f.shown, f.clicked) == (funnel.shown, funnel.clicked))
        has_losses = any(k.is_called(Word.LOST) for k in self.others(funnel.shown, funnel.clicked))
        are_bids = has_losses or funnel.shown.is_called(Word.BID)
        if other := next(unsure, None):
            self.doubts.append(f"whether only what {other.confirming} names was shown: {_REMEDY}")
        elif are_bids and not _confirming_merit(funnel.shown) and not winners(funnel):
            self.doubts.append(
                f"which of {funnel.shown} won, since no win notice names them: {_REMEDY}"
            )


def winners(funnel: Funnel) -> dict[str, str]:
    """Return the condition for bids that say themselves that they won, if some did not."""
    named = funnel.first.named
    for field in funnel.shown.timed(funnel.first.each).values():
        if field.is_scalar and 1 < len(field.texts) <= _FEW_KINDS:
            value, *others = {field.cell_texts[row] or "" for row in named[named >= 0].tolist()}
            if not others and (ends_with(field.name, Word.WON) or means(words(value), Word.WON)):
                return {field.path: value}
    return {}


def _leading(
    funnels: list[Funnel], merit: Callable[[Funnel], float], within: float = 0
) -> list[Funnel]:
    """Return the funnels with the most merit, or `within` a share of it."""
    merits = list(map(merit, funnels))
    least = max(merits) * (1 - within)
    return [funnel for funnel, own in zip(funnels, merits, strict=True) if own >= least]


def _is_better_cut(one: Funnel, other: Funnel) -> bool:
    """Return whether one funnel beats another whose impressions are a part of its own, or more.

    The part is better if it has all the clicks, and the rest would have had some by chance.
    """
    if one.shown is other.shown or not one.shown.overlaps(other.shown):
        return False
    part, whole = sorted((one, other), key=lambda funnel: len(funnel.shown.rows))
    expected = part.first.reach * (len(whole.shown.rows) / len(part.shown.rows) - 1)
    has_all = part.first.reach >= 0.99 * whole.first.reach
    is_apart = expected >= 10 or _shown_merit(part.shown) > 0
    return one is (part if has_all and is_apart else whole)


def _shown_merit(kind: Kind | None) -> int:
    """Return how much a kind's name suggests impressions: below 0 if it suggests something else."""
    if not kind or kind.is_called(Word.CLICK):
        return -1
    if kind.is_called(Word.IMPRESSION):
        return 2
    if kind.is_called(Word.PAGE):
        return -1
    return 1 if kind.is_called(Word.SEEN) else -kind.is_called(Word.OUTCOME, Word.GESTURE)


def _confirming_merit(kind: Kind | None) -> int:
    """Rank a click first, for a model of purchases, then what was seen, then what was won."""
    if not kind:
        return 0
    signs = kind.is_called(Word.WON), _shown_merit(kind) > 0, kind.is_called(Word.CLICK)
    return max(rank * sign for rank, sign in enumerate(signs, 1))


def _may_confirm(kind: Kind) -> bool:
    if kind.is_called(Word.LOST, Word.GESTURE):
        return False
    return _confirming_merit(kind) > 0 or not kind.is_called(Word.OUTCOME, Word.BID)
