"""Which feature names the item that is shown, so that a draft can have it explored.

A wrong mark would spend traffic on draws that teach nothing, so in doubt there is none.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from stream_ftrl.check.fields import RECORD, Flat, columns, spell, words
from stream_ftrl.config.events import ImpressionSettings

# An ad is never the context. A product may be, and content often is: the ad stands beside it.
_ADS = r"(ad|advert|advertisement|creative|banner)s?( id)?|(creative|banner|cr)id|bid adid"
_GOODS = r"(item|product|sku|listing|offer|promotion|promo)s?( ?id)?"
_CONTENT = r"(post|article|video|story|content|doc|document|track|job)s?( ?id)?"
_PEOPLE = r"users?|userid|uid|viewer|visitor|customer|member|profile|device"
_OTHERS = (
    rf"{_PEOPLE}|session|page|site|app|publisher|referr?er|query|seed|anchor|source|current"
    r"|context|last|prev\w*|recent\w*|history|cart|basket"
)
_PLACES = r"imp|impression|tag(id)?|slot|placement|zone|unit|pos|position|rank|index"
_LEAST_GROUPS = 20


def item_path(paths: Iterable[str], rows: list[Flat], events: ImpressionSettings) -> str | None:
    """One of the `paths`, which are categories of the impressions in `rows`."""
    each, request = events.each, RECORD if events.each else events.request_id
    values = {path: set(map(spell, column)) for path, column in columns(rows).items()}
    people = [path for path in values if re.fullmatch(rf"({_PEOPLE})( id)?", _name(path))]
    varies = {
        path: _varies_within(request, path, rows)
        for path in paths
        if (not each or path == each or path.startswith(f"{each}."))
        and (path in events.id_parts or re.fullmatch(f"{_ADS}|{_GOODS}|{_CONTENT}", _name(path)))
        and not _mentions(path.removeprefix(each or ""), _OTHERS)
        and len(values[path]) > 2  # `ad: true` marks a kind of item
        # A phone's advertising id is often called an ad id.
        and all(_varies_within(person, path, rows) is not False for person in people)
    }
    own = [path for path in varies if varies[path] is not False]
    in_lists = [path for path in own if varies[path]]

    def called(pattern: str, among: list[str]) -> list[str]:
        return [path for path in among if re.fullmatch(pattern, _name(path))]

    # A click names its item by a part of the id, unless that part only counts the slate's places.
    longest = max(Counter(row[RECORD] for row in rows).values(), default=0)
    clicked = [
        path
        for path in in_lists
        if each and path in events.id_parts and len(values[path]) > 2 * longest
        if not any(re.fullmatch(_PLACES, word) for word in _name(path).split())
    ]
    if len(clicked) == 1:
        return clicked[0]
    if found := called(_ADS, own) or called(f"{_GOODS}|{_CONTENT}", in_lists):
        return max(found, key=lambda path: len(values[path]))  # the finest is new most often
    goods = called(_GOODS, own)
    return goods[0] if len(goods) == 1 else None


def _name(path: str) -> str:
    """In words, with the object's name where the field's own says too little."""
    own = words(path)
    return " ".join(words(path.rpartition(".")[0]) + own if own in (["id"], ["adid"]) else own)


def _mentions(path: str, pattern: str) -> bool:
    return any(re.fullmatch(pattern, word) for part in path.split(".") for word in words(part))


def _varies_within(group: str | None, path: str, rows: list[Flat]) -> bool | None:
    """Whether impressions that share `group` differ in `path`. None if too few share one."""
    groups = defaultdict(list)
    for row in rows:
        if group in row and path in row:
            groups[spell(row[group])].append(spell(row[path]))
    mixed = [len(set(values)) > 1 for values in groups.values() if len(values) > 1]
    return sum(mixed) > len(mixed) / 10 if len(mixed) >= _LEAST_GROUPS else None
