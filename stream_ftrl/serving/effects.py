"""What a model has learnt of each value in some events: the table of `Scorer.effects`.

An effect is a centred partial dependence (Friedman 2001) of the logit. Each row's *part* in a field
is tried beside the *rest* of every row:

    logit = linear(part) + linear(rest)
            + (pairs(part) + <vector(part), vector(rest)> + pairs(rest)) / (m(part) + m(rest))

For a given m(part), the mean over all rests is three numbers and a vector, so no two rows are ever
put together. A value's effect is the mean of that over the rows that have it, less the mean over
all rows.
"""

import math
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Features, Ints
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec, field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.history import is_history
from stream_ftrl.events.names import Names
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.serving.history import PublishedHistory
from stream_ftrl.snapshots.weights.file import Header, Version
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights

_Reals: TypeAlias = NDArray[np.float64]
_Effect: TypeAlias = tuple[str, str | None, int, float]
_COLUMNS = {"field": object, "value": object, "count": np.int64, "effect": np.float64}


class _ByField:
    """Hashed events, of which one field can be taken without a pass over the others."""

    def __init__(self, features: Features, spec: FeatureSpec) -> None:
        self.features = features
        owners = features.fields.copy()
        for name, history in zip(spec.with_history, spec.histories, strict=True):
            owners[owners == field_id(history)] = field_id(name)  # a value brings its history along
        order = np.argsort(owners, kind="stable")
        fields, firsts = np.unique(owners[order], return_index=True)
        self.entries = dict(zip(fields.tolist(), np.split(order, firsts)[1:], strict=True))
        """By a field's id."""

    def only(self, field: int | None) -> Features:
        """Return all the rows, with only this field's entries, or with none."""
        starts = self.features.starts
        columns: tuple[Any, ...] = self.features[1:]
        entries = self.entries.get(field, starts[:0])
        return Features(entries.searchsorted(starts), *(column[entries] for column in columns))


class _Sums(NamedTuple):
    """What some of each row's entries add up to."""

    linear: _Reals
    vectors: _Reals
    squares: _Reals
    """Of the lengths of the entries' vectors."""
    interacting: _Reals

    @classmethod
    def of(cls, features: Features, weights: SortedWeights) -> Self:
        rows = np.flatnonzero(np.diff(features.starts))

        def by_row(terms: NDArray[Any]) -> _Reals:
            sums = np.zeros((features.size, *terms.shape[1:]))
            sums[rows] = np.add.reduceat(terms, features.starts[rows], dtype=np.float64)
            return sums

        keys, numbers = np.unique(features.keys, return_inverse=True)
        vectors = weights.factors.look_up(keys)[numbers]
        vectors *= (features.values * features.interacts)[:, None]
        return cls(
            linear=by_row(weights.served_linear(keys)[numbers] * features.values),
            vectors=by_row(vectors),
            squares=by_row(np.vecdot(vectors, vectors)),
            interacting=by_row(features.interacts & ~is_history(features)),
        )

    @property
    def pairs(self) -> _Reals:
        """The sum of the dot products of all pairs of a row's entries."""
        return np.asarray((np.vecdot(self.vectors, self.vectors) - self.squares) / 2)


def effects(header: Header, weights: SortedWeights, events: Blobs) -> dict[str, NDArray[Any]]:
    """Return the columns `field`, `value`, `count` and `effect`, for the values of valid events."""
    own = _hashed(Hasher(header.spec, header.first_places), events)
    scored = _ByField(PublishedHistory(Version(header, weights)).added_to(own), header.spec)
    spec = _with_ranges(header.spec)
    grouped = scored
    if spec != header.spec or header.first_places or spec.with_history:
        grouped = _ByField(_hashed(Hasher(spec), events), spec)
    names = Names(spec)
    names.learn_fields(events, grouped.features, most=math.inf)

    whole = _Sums.of(scored.only(None), weights)
    for field in scored.entries:
        whole = _Sums(*map(np.add, whole, _Sums.of(scored.only(field), weights)))

    table: list[_Effect] = []
    fields = {field_id(name): name for name in spec.listed} if events.size else {}
    fields |= {field: names.field(field) for field in sorted(grouped.entries, key=names.field)}
    for field, name in fields.items():
        dependence = _dependence(_Sums.of(scored.only(field), weights), whole)
        table += _of_field(spec, names, name, events, grouped.only(field), dependence)
    return {
        heading: np.fromiter((line[at] for line in table), kind, len(table))
        for at, (heading, kind) in enumerate(_COLUMNS.items())
    }


def _hashed(hasher: Hasher, events: Blobs) -> Features:
    features, parse_errors = hasher.hash(events)
    if parse_errors.any():
        raise StreamFtrlError(f"cannot list effects: {ParseError(parse_errors.max()).cause}.")
    return features


def _with_ranges(spec: FeatureSpec) -> FeatureSpec:
    """Return the spec in which every number without buckets has a key for its range."""
    fields = {n: f.model_copy(update={"transform": "auto"}) for n, f in spec.fields.items()}
    return spec.model_copy(update={"fields": fields})


def _dependence(part: _Sums, whole: _Sums) -> _Reals:
    """Return what the mean logit would gain if all rows had each row's part. Its mean is 0."""
    rest = _Sums(*map(np.subtract, whole, part))
    own_pairs = part.pairs
    other_pairs = rest.pairs
    logits = part.linear.copy()
    for interacting in np.unique(part.interacting):
        rows = part.interacting == interacting
        shares = 1 / np.maximum(rest.interacting + interacting, 1) / len(logits)
        logits[rows] += own_pairs[rows] * shares.sum()
        logits[rows] += part.vectors[rows] @ (shares @ rest.vectors)
        logits[rows] += shares @ other_pairs
    return np.asarray(logits - logits.mean())


def _of_field(
    spec: FeatureSpec,
    names: Names,
    name: str,
    events: Blobs,
    features: Features,
    dependence: _Reals,
) -> list[_Effect]:
    """Return a field's lines: ranges ascend, other values go by count, and absence is last."""
    entries, rows = names.entries(name, features)
    keys, firsts, numbers, counts = np.unique(
        features.keys[entries], return_index=True, return_inverse=True, return_counts=True
    )
    means = np.bincount(numbers, dependence[rows]) / counts
    field = spec.fields.get(name) or spec.fields[ALL_OTHERS]
    if field.kind == "cross":
        values = _crossed(spec, field.of, events.take(rows[firsts]))
    else:
        values = names.values(name, keys, events.take(rows[firsts]))
    order: Ints = np.argsort(-counts, kind="stable")
    if field.buckets or field.has_resolutions:
        order = np.argsort([float(value.partition("..")[0] or -math.inf) for value in values])
    lines = [(name, values[at], counts[at], means[at]) for at in order]
    absent = np.delete(dependence, rows)
    if len(absent):
        lines.append((name, None, len(absent), absent.mean()))
    return lines


def _crossed(spec: FeatureSpec, parts: tuple[str, ...], events: Blobs) -> list[str]:
    """Return each event's value of a cross, such as `news * 16..24`."""
    fields = {}
    for part in parts:
        own = spec.fields.get(part) or spec.fields.get(ALL_OTHERS) or FeatureSettings()
        has_ranges = own.buckets or (own.has_resolutions and part in spec.fields)
        fields[part] = own if has_ranges else FeatureSettings()
    alone = spec.model_copy(update={"fields": fields})
    features, _ = Hasher(alone).hash(events)
    names = Names(alone)
    columns = [names.column(part, events, features) for part in parts]
    return [" * ".join(values) for values in zip(*columns, strict=True)]
