"""Which events of a source may be the impressions, the clicks, or a third kind.

The third kind stands between an impression and its click, as a win notice does. It names only some
of the impressions, but nearly all of those that are clicked.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Side
from stream_ftrl.config.events import (
    BOUNDS,
    TIMESTAMP,
    WHOLE_EVENT,
    EventSettings,
    ImpressionSettings,
)
from stream_ftrl.tools.check.features import choose_features
from stream_ftrl.tools.check.fields import (
    RECORD,
    Flat,
    TimeField,
    canonical_text,
    columns,
    find_time,
    id_text,
    item_rows,
    with_sole_elements,
    words,
)
from stream_ftrl.tools.check.linking import Link, find_link, timed, unwrapped

_HINTS = (("impress", "view|show|display|serve|expos|seen|render"), ("click", r"tap|select"))
_TYPE_NAMES = r"(event )?(type|name|kind|action)|event|(event|detail|message) ?(type|name)|table"
# These match whole words of a type's name.
_OUTCOMES = (
    r"purchas\w*|order\w*|conver\w*|cart|basket|checkout|buy|bought|sale|transaction|pay\w*"
    r"|install\w*|signup|subscri\w*|refund\w*"
)
_WINS, _LOSSES = r"wins?|won|winnotice|[nb]url|bill\w*", r"loss\w*|los[et]|lurl|outbid|nobid"
_SIGHTS = r"imps?|impress\w*|(in)?view\w*|visib\w*|seen|render\w*|shown?|display\w*|expos\w*|beacon"
_GESTURES = r"hover\w*|mouse\w*|focus\w*|scroll\w*|dwell|quartile|midpoint|complete\w*"
_MOST_TYPES, _MOST_FIELDS, _MOST_TRIED, _MOST_OTHERS = 300, 4, 6, 12

_NEARLY_ALL, _MOST = 0.98, 0.8
_REMEDY = "set only_if.where and only_if.id, or `only_if: null` if every impression was shown"


class EventKind(NamedTuple):
    where: dict[str, Any]
    rows: list[Flat]
    hint: int = 0
    """How much its name suggests its side."""
    source: Side = Side.IMPRESSIONS
    """The first side whose sample has it."""

    @property
    def type_paths(self) -> list[str]:
        """The paths in `where` that may hold a type. One that has a bound holds an amount."""
        return [
            path
            for path, test in self.where.items()
            if not (isinstance(test, dict) and test.keys() & BOUNDS)
        ]

    def overlaps(self, other: "EventKind") -> bool:
        ours, theirs = ({row[RECORD] for row in kind.rows} for kind in (self, other))
        return self.source is other.source and not ours.isdisjoint(theirs)

    def is_called(self, pattern: str) -> bool:
        values = (value for value in self.where.values() if not isinstance(value, dict))
        name = re.sub(r"\W", " ", " ".join(map(str, values)))
        return any(re.fullmatch(pattern, word) for word in words(name))


def is_loss(kind: EventKind) -> bool:
    return kind.is_called(_LOSSES)


def is_outcome(kind: EventKind) -> bool:
    """What comes of an auction or a click is never the impression."""
    return is_loss(kind) or (kind.is_called(_OUTCOMES) and not kind.is_called(_SIGHTS))


def is_bid(kind: EventKind) -> bool:
    return kind.is_called(r"bid\w*") and not kind.is_called(f"{_WINS}|{_SIGHTS}")


def may_confirm(kind: EventKind) -> bool:
    return not (is_outcome(kind) or is_bid(kind) or kind.is_called(_GESTURES))


def confirmation_hint(kind: EventKind) -> int:
    """A click says most, for a model of purchases. What was seen says more than what was won."""
    if kind.is_called("page|screen"):
        return 0
    names = (_WINS, _SIGHTS, r"click\w*|tap\w*")
    return max((n + 1 for n, name in enumerate(names) if kind.is_called(name)), default=0)


def winners(rows: list[Flat]) -> dict[str, str]:
    """The condition for bids that say themselves whether they won, if some did not."""
    for path, values in columns(rows).items():
        if not all(type(value) in (str, int, bool) for value in values):
            continue
        seen = set(map(canonical_text, values))
        if re.fullmatch(r"((is|has|did|bid|auction) )?(won|win|winner)", " ".join(words(path))):
            won = {value for value in seen if value.lower() in ("true", "1", "yes")}
        else:
            lost = any(re.fullmatch(_LOSSES, value.lower()) for value in seen)
            won = {v for v in seen if lost and len(seen) < 6 and v.lower() in ("win", "won")}
        if len(won) == 1 and len(seen) > 1:
            return {path: won.pop()}
    return {}


def has_types(rows: list[Flat]) -> bool:
    return any(map(_is_type_name, _type_fields(rows)))


def of_any_type(rows: list[Flat], paths: list[str]) -> list[EventKind]:
    """Split by the fields that are known to be types, or else by one that is named so."""
    known = [path for path in paths if any(path in row for row in rows)]
    path = next(iter(known or filter(_is_type_name, _type_fields(rows))), None)
    if path is None:
        return [EventKind({}, rows)]
    return _split(rows, path, Side.IMPRESSIONS, _MOST_OTHERS) + _untyped(rows, path)


def inserts(rows: list[Flat]) -> EventKind:
    """In a database's change log only a new row is an event. An update repeats its id."""
    for path, values in columns(rows).items():
        if words(path) == ["op"] and (seen := set(map(canonical_text, values))) <= set("crudtm"):
            wanted = ["c", "r"] if "r" in seen else ["c"]
            kept = [row for row in rows if row.get(path) in wanted]
            return EventKind({path: wanted if wanted[1:] else "c"}, kept)
    return EventKind({}, rows)


def of_own_source(rows: list[Flat], side: Side) -> list[EventKind]:
    """A side's own source is taken whole, unless a type field names that side among others."""
    for path in _type_fields(rows):
        if _is_type_name(path) and ("." not in path or "event" in words(path)):
            kinds = _split(rows, path, side)
            if kinds[0].hint and not all(kind.hint == kinds[0].hint for kind in kinds):
                return [kind for kind in kinds if kind.hint]
    return [EventKind({}, rows)]


def of_shared_source(
    shown: list[Flat], clicked: list[Flat]
) -> Iterator[tuple[list[EventKind], list[EventKind]]]:
    """For each field that may be the type, the candidates of both sides. Likely ones come first."""
    splits = {path: _split(clicked, path, Side.CLICKS) for path in _type_fields(shown + clicked)}
    splits = {path: kinds for path, kinds in splits.items() if kinds}
    paths = sorted(splits, key=lambda p: (_is_type_name(p), splits[p][0].hint), reverse=True)
    # Where a type is called a click, no other type may stand in for it.
    telling = [path for path in paths if splits[path][0].hint]
    for path in (telling if any(map(_is_type_name, telling)) else paths)[:_MOST_FIELDS]:
        hinted = [kind for kind in splits[path] if kind.hint]
        first = _split(shown, path, Side.IMPRESSIONS) + _untyped(shown, path)
        second = [kind for kind in splits[path] if not kind.is_called(f"{_WINS}|{_LOSSES}")]
        yield [kind for kind in first if not is_outcome(kind)], hinted or second


def _untyped(rows: list[Flat], path: str) -> list[EventKind]:
    """Events that lack a type field, as a ranking lacks the type of an interaction."""
    if not (rest := [row for row in rows if path not in row]):
        return []
    for other in filter(_is_type_name, _type_fields(rows)):
        taken = {canonical_text(row[other]) for row in rows if path in row and other in row}
        kinds = _split(rest, other, Side.IMPRESSIONS)
        if taken and (own := [kind for kind in kinds if kind.where[other] not in taken]):
            return own
    names = sorted({canonical_text(row[path]) for row in rows if path in row})
    return [EventKind({path: {"not": names}}, rest)]


def _type_fields(rows: list[Flat]) -> list[str]:
    return [
        path
        for path, values in columns(rows).items()
        if (len(values) > len(rows) / 5 or (_is_type_name(path) and _names_clicks(values)))
        and all(type(value) in (str, int, bool) for value in values)
        and 1 < len(set(values)) <= min(_MOST_TYPES, len(values) / 2 + 1)
    ]


def _names_clicks(values: list[Any]) -> bool:
    return any(_hint(name, Side.CLICKS) for name in set(map(canonical_text, values)))


def _is_type_name(path: str) -> bool:
    return bool(re.fullmatch(_TYPE_NAMES, " ".join(words(path))))


def _split(rows: list[Flat], path: str, side: Side, most: int = _MOST_TRIED) -> list[EventKind]:
    groups = defaultdict(list)
    for row in rows:
        if path in row:
            groups[canonical_text(row[path])].append(row)
    kinds = [EventKind({path: name}, group, _hint(name, side)) for name, group in groups.items()]
    return sorted(kinds, key=lambda kind: (kind.hint, len(kind.rows)), reverse=True)[:most]


def _hint(name: str, side: Side) -> int:
    (strong, weak), name = _HINTS[side], name.lower()
    if side is Side.IMPRESSIONS and re.search(r"click|(page|screen).?view", name):
        return 0
    return (
        2 if strong in name else int(bool(re.search(rf"(?<![a-z])({weak})|({weak})(ed)?$", name)))
    )


class Stage(NamedTuple):
    kind: EventKind
    time: TimeField
    rows: list[Flat]
    """Those that have a time."""

    def __str__(self) -> str:
        return str(self.kind.where)


class Funnel(NamedTuple):
    shown: Stage
    clicked: Stage
    link: Link
    """To the clicks: from the impressions, or from the confirmations if `by_label`."""
    confirming: Stage | None = None
    confirmation: Link | None = None
    by_label: bool = False


def stages(candidates: Iterable[EventKind], events: EventSettings) -> list[Stage]:
    return [
        Stage(kind, time, timed(kind.rows, time))
        for kind in candidates
        if (time := find_time(kind.rows, events))
    ]


def chain(shown: Stage, confirming: Stage, clicked: Stage, given: set[str]) -> Funnel | None:
    """The clicks name the impression as the confirmations do, or else name a confirmation."""
    if confirming.kind.overlaps(shown.kind) or confirming.kind.overlaps(clicked.kind):
        return None
    if not (first := find_link(shown.rows, confirming.rows, given)):
        return None
    ours, theirs = _paths(first, 0), _paths(first, 1)
    direct = _ordered(find_link(shown.rows, clicked.rows, given | set(ours)), ours)
    if direct and direct.each == first.each:
        return Funnel(shown, clicked, direct, confirming, first)
    second = find_link(confirming.rows, clicked.rows, given)
    if not second or second.each:
        return None
    if same := _ordered(second, theirs):
        parts = tuple(zip(ours, _paths(same, 1), strict=True))
        direct = same._replace(each=first.each, parts=parts, request=None)
        return Funnel(shown, clicked, direct, confirming, first)
    return Funnel(shown, clicked, second, confirming, first, by_label=True)


def with_origin(found: Funnel, others: list[Stage], given: set[str]) -> Funnel:
    """What passed for the impressions may be mere notices, of events that have the features."""
    own = _features(found.shown, found.link)
    for other in others:
        if is_outcome(other.kind):
            continue
        longer = chain(other, found.shown, found.clicked, given)
        if not (longer and (link := longer.confirmation)):
            continue
        theirs = _features(other, link)
        if theirs - own and (len(theirs) >= len(own) or is_bid(other.kind)):
            named = _ids(found.shown, link, 1) & _ids(other, link, 0)
            if len(named) > _MOST * len(_ids(found.shown, found.link, 0)):
                return longer
    return found


def with_confirmation(
    found: Funnel, others: list[Stage], given: set[str]
) -> tuple[Funnel, list[str]]:
    """And the doubts."""
    sure, unsure = [], []
    for other in others:
        if len(other.rows) < 1.1 * found.link.matched:
            continue  # it follows the clicks, as a purchase does
        if not may_confirm(other.kind):
            continue
        longer = chain(found.shown, other, found.clicked, given)
        verdict = _confirms(longer, found) if longer else None
        if longer and verdict:
            sure.append(longer)
        elif verdict is None and confirmation_hint(other.kind):
            unsure += [other] if longer or find_link(found.shown.rows, other.rows, given) else []
    if sure:
        return choose(sure)
    if unsure:
        return found, [f"whether only what {unsure[0]} names was shown: {_REMEDY}"]
    lost = any(is_loss(other.kind) for other in others) and not found.shown.kind.hint
    if (lost or is_bid(found.shown.kind)) and not winners(found.shown.rows):
        return found, [f"which of {found.shown} won, since no win notice names them: {_REMEDY}"]
    return found, []


def choose(funnels: list[Funnel]) -> tuple[Funnel, list[str]]:
    """By the names of their kinds, and with a doubt if these do not settle it."""

    def merit(funnel: Funnel) -> tuple[int, ...]:
        assert funnel.confirming
        hint = confirmation_hint(funnel.confirming.kind)
        return funnel.clicked.kind.hint, hint, funnel.shown.kind.hint

    best = max(funnels, key=merit)
    rivals = dict.fromkeys(str(f.confirming) for f in funnels if merit(f) == merit(best))
    doubt = f"which of {' and '.join(rivals)} confirm an impression: set only_if.where"
    return best, [doubt] if len(rivals) > 1 else []


def _confirms(funnel: Funnel, plain: Funnel) -> bool | None:
    """False if the third kind would change nothing, and None if the sample leaves it open."""
    assert funnel.confirming
    assert funnel.confirmation
    shown = _ids(funnel.shown, funnel.confirmation, 0)
    confirmed = shown & _ids(funnel.confirming, funnel.confirmation, 1)
    share = len(confirmed) / len(shown)
    if share > _NEARLY_ALL:
        return False
    if funnel.by_label:
        covered = min(funnel.link.matched / plain.link.matched, 1)
    else:
        clicked = shown & _ids(funnel.clicked, funnel.link, 1)
        if len(confirmed) < 1.1 * len(clicked):
            return False
        covered = len(clicked & confirmed) / max(len(clicked), 1)
    if covered < _MOST or 1 - covered > (1 - share) / 2:
        return None
    return bool(confirmation_hint(funnel.confirming.kind)) or _precedes(funnel)


def _precedes(funnel: Funnel) -> bool:
    """Whether the confirmations come before the clicks."""
    assert funnel.confirming
    assert funnel.confirmation
    paths = _paths(funnel.link, 0) if funnel.by_label else _paths(funnel.confirmation, 1)
    before = _times(unwrapped(funnel.confirming.rows), paths)
    after = _times(unwrapped(funnel.clicked.rows), _paths(funnel.link, 1))
    return bool(np.mean([before[id_] < after[id_] for id_ in before.keys() & after] or 0) > 0.5)


def _paths(link: Link, end: int) -> tuple[str, ...]:
    return tuple(pair[end] for pair in link.parts)


def _ordered(link: Link | None, paths: tuple[str, ...]) -> Link | None:
    """The link with its parts in that order, if it starts from just those fields."""
    if not link or set(_paths(link, 0)) != set(paths):
        return None
    return link._replace(parts=tuple(sorted(link.parts, key=lambda pair: paths.index(pair[0]))))


def _times(rows: list[Flat], paths: tuple[str, ...]) -> dict[tuple[str, ...], int]:
    return {tuple(id_text(row.get(path)) for path in paths): row[TIMESTAMP] for row in rows[::-1]}


def _ids(stage: Stage, link: Link, end: int) -> set[tuple[str, ...]]:
    rows = stage.rows if end else item_rows(stage.rows, link.each)
    return set(_times(unwrapped(rows), _paths(link, end)))


def _features(stage: Stage, link: Link) -> set[str]:
    """Their own names, since two kinds may nest one field differently."""
    if not (rows := with_sole_elements(item_rows(stage.rows[:2000], link.each))):
        return set()
    events = ImpressionSettings(id=_paths(link, 0), each=link.each, features=WHOLE_EVENT)
    chosen = choose_features(rows, events, rows[0][TIMESTAMP], {stage.time.path})
    return {path.rpartition(".")[2] for path in chosen}
