"""Which fields are positions, and what their first place is, going by what has been learnt.

A model that is not told an item's place predicts for some place far down. So scorers fill in the
first, which compares all candidates alike. It is read off the model, and needs no state of its own.
"""

import re
from collections.abc import Iterator, Mapping

from stream_ftrl.config.events import POSITION, FeatureSettings
from stream_ftrl.events.features import ALL_OTHERS, field_id
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.model.centring import Centring
from stream_ftrl.model.model import Model

_SURE_WORDS, _LIKELY_WORDS = {"position", "pos"}, {"rank", "slot", "index", "idx"}
_NUMBERED = 100
_COMMON = (
    0.1  # of the evidence for the busiest place. A stray 0 in a log that counts from 1 has less.
)
_USUAL = 0.8  # of all evidence. Where a field is absent more often, its absence says something.


def first_places(
    model: Model, centring: Centring, entries: Mapping[str, FeatureSettings], learnt: list[str]
) -> Iterator[tuple[str, int]]:
    """Each position's name, and the key of its first place. `learnt` names the model's fields."""
    parts = {part for entry in entries.values() for part in entry.of}
    for name in sorted({*entries, *parts, *learnt}):
        entry = entries.get(name) or entries.get(ALL_OTHERS) or FeatureSettings(kind="ignore")
        declared = entry.kind == "position" or name.endswith(POSITION)
        if not (entry.has_one_category and (declared or _sounds_like_one(name, entry))):
            continue
        places = [hash_text(str(place), hash_text(name)) for place in range(_NUMBERED)]
        if not (shares := model.evidence(field_id(name))):
            if name.endswith(POSITION) and name in parts and not entry.buckets:
                yield name, places[0]  # it is read for a cross alone
            continue
        busiest = max(shares, key=shares.__getitem__)  # among words, the one that draws most clicks
        common = (key for key in places if shares.get(key, 0) > _COMMON * shares[busiest])
        first = next(common, busiest)
        fits = entry.linear_only or first in places[:2]
        # Forgetting fades the evidence, and the sample of recent examples may be empty.
        usual = max(sum(shares.values()), centring.share_with(field_id(name))) >= _USUAL
        if declared or (fits and usual):
            yield name, first


def _sounds_like_one(name: str, entry: FeatureSettings) -> bool:
    """`ad_rank` may be a place and `user_rank` is none, so such names need `linear_only` too."""
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name.rpartition(".")[2])}
    likely = words & _LIKELY_WORDS and (entry.linear_only or len(words) == 1)
    return bool(words & _SURE_WORDS or likely)
