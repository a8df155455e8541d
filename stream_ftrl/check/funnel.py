"""Finds the kind of event that stands between an impression and its click, such as a win notice.

Such a kind names only some of the impressions, but nearly all of those that are clicked.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stream_ftrl.check import kinds
from stream_ftrl.check.choosing import choose_features
from stream_ftrl.check.fields import Flat, item_rows, spell, with_sole_elements
from stream_ftrl.check.kinds import EventKind
from stream_ftrl.check.linking import Link, find_link, timed, unwrapped
from stream_ftrl.check.timing import TimeField, find_time
from stream_ftrl.config.events import TIMESTAMP, WHOLE_EVENT, EventSettings, ImpressionSettings

_NEARLY_ALL, _MOST = 0.98, 0.8
_REMEDY = "set only_if.where and only_if.id, or `only_if: null` if every impression was shown"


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
        if kinds.is_outcome(other.kind):
            continue
        longer = chain(other, found.shown, found.clicked, given)
        if not (longer and (link := longer.confirmation)):
            continue
        theirs = _features(other, link)
        if theirs - own and (len(theirs) >= len(own) or kinds.is_bid(other.kind)):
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
        if not kinds.may_confirm(other.kind):
            continue
        longer = chain(found.shown, other, found.clicked, given)
        verdict = _confirms(longer, found) if longer else None
        if longer and verdict:
            sure.append(longer)
        elif verdict is None and kinds.confirmation_hint(other.kind):
            unsure += [other] if longer or find_link(found.shown.rows, other.rows, given) else []
    if sure:
        return choose(sure)
    if unsure:
        return found, [f"whether only what {unsure[0]} names was shown: {_REMEDY}"]
    lost = any(kinds.is_loss(other.kind) for other in others) and not found.shown.kind.hint
    if (lost or kinds.is_bid(found.shown.kind)) and not kinds.winners(found.shown.rows):
        return found, [f"which of {found.shown} won, since no win notice names them: {_REMEDY}"]
    return found, []


def choose(funnels: list[Funnel]) -> tuple[Funnel, list[str]]:
    """By the names of their kinds, and with a doubt if these do not settle it."""

    def merit(funnel: Funnel) -> tuple[int, ...]:
        assert funnel.confirming
        hint = kinds.confirmation_hint(funnel.confirming.kind)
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
    return bool(kinds.confirmation_hint(funnel.confirming.kind)) or _precedes(funnel)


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
    return {tuple(spell(row.get(path)) for path in paths): row[TIMESTAMP] for row in rows[::-1]}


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
