"""Finds events among the clicks that stand for no click, such as a reward of 0.

The impressions that such events name look like the unclicked ones, and unlike the rest.
"""

from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.config.settings import Settings
from stream_ftrl.join.rehearsal import examples_of
from stream_ftrl.sources.samples import Samples
from stream_ftrl.tools.check.fields import Field, Fields
from stream_ftrl.tools.check.links import Link
from stream_ftrl.tools.check.search import Funnel
from stream_ftrl.tools.check.shape import with_changes
from stream_ftrl.tools.check.trials import Trials
from stream_ftrl.tools.check.vocabulary import Word, means

_MOST_TRIED = 5
_FEW_VALUES = 4
_LEAST_SHARE = 0.02  # of the events
_NEARLY_ALL = 0.95
_NO = {"0", "false", "no"}
_REMEDY = "set clicks.where, to {} if all are"


class Rewards(NamedTuple):
    """What was found among the clicks."""

    where: dict[str, Any] = {}  # noqa: RUF012
    """The condition that leaves only clicks."""
    doubt: str | None = None


def find_rewards(settings: Settings, samples: Samples, shown: Fields, funnel: Funnel) -> Rewards:
    """Return what tells true clicks from the other events, if there are such."""
    is_each_reported = shown.labels.mean() > _NEARLY_ALL
    taken = {*settings.clicks.where, *settings.clicks.id_parts}
    own = [field for path, field in funnel.clicked.timed(None).items() if path not in taken]
    own.sort(key=lambda field: not means(field.name, Word.REWARD))
    free = (each for each in _conditions(own) if not _follows_impression(each[0], funnel.link))
    conditions = list(islice(free, _MOST_TRIED))
    is_sole = is_each_reported and sum(is_zero for *_, is_zero in conditions) == 1
    everything = cache(lambda: Trials(settings, examples_of(settings, samples)))
    for field, test, is_zero in conditions:
        where = {field.path: test}
        narrowed = with_changes(settings, [{}, {"where": settings.clicks.where | where}])
        clicked = Trials(narrowed, examples_of(narrowed, samples)).labels
        like_clicked, like_unclicked = everything().resemblance(clicked)
        is_named = is_zero and means(field.name, Word.REWARD)
        is_shown = (like_unclicked or is_sole) and not like_clicked
        if (is_zero and is_shown) or (is_named and (like_unclicked or is_each_reported)):
            return Rewards(where)
        if is_shown:
            return Rewards(doubt=f"whether only the events with {where} are clicks: {_REMEDY}")
    doubt = f"which events are clicks, since nearly every impression has one: {_REMEDY}"
    return Rewards(doubt=doubt if is_each_reported else None)


def _follows_impression(field: Field, link: Link) -> bool:
    """Return whether a field of the impressions decides one of the clicks, as if it were copied."""
    rows = np.flatnonzero(link.named >= 0)
    for other in link.earlier.values() if len(set(field.cell_texts)) > 1 else ():
        causes = other.codes[link.named[rows]].tolist()
        pairs = set(zip(causes, field.codes[rows].tolist(), strict=True))
        if len(pairs) <= 1.02 * len(set(causes)) < len(rows) / 3:
            return True
    return False


def _conditions(fields: list[Field]) -> Iterator[tuple[Field, Any, bool]]:
    """Yield fields with a condition that true clicks may meet, and whether the rest report 0."""
    for field in (field for field in fields if field.is_scalar):
        texts = field.cell_texts
        zeros = np.mean([text is None or text.lower() in _NO or text[:1] == "-" for text in texts])
        others = [text for text in field.texts if text.lower() not in _NO]
        is_named = means(field.name, Word.REWARD)
        if field.numbers is not None and zeros > _LEAST_SHARE and (zeros < 1 or is_named):
            yield field, {"above": "0"}, True
        elif zeros > _LEAST_SHARE and len(others) == 1 and field.numbers is None:
            yield field, others[0], True
        elif 1 < len(field.texts) <= _FEW_VALUES:
            yield from ((field, text, False) for text in field.texts)
