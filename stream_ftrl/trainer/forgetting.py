"""`snapshots forget`: takes values and their crosses out of a model, and keeps them out."""

import logging
import math
from collections.abc import Iterator, Mapping

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Bytes, Features, Hashes
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.events.canonical import hash_buffer
from stream_ftrl.events.features import FeatureSpec, field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.kernels import kernel
from stream_ftrl.model.model import Model
from stream_ftrl.snapshots.manifests import Forgotten

log = logging.getLogger(__name__)

_MOST_COMBINATIONS = 2**22


def all_keys(forgotten: Forgotten) -> Hashes:
    return np.unique(np.array([key for keys in forgotten.values() for key in keys], np.uint64))


def among(keys: Hashes, ascending: Hashes) -> Bools:
    """Return which of the keys are in an ascending array."""
    if not len(ascending):
        return np.zeros(len(keys), np.bool_)
    found: Bools = ascending.take(ascending.searchsorted(keys), mode="clip") == keys
    return found


def traces(
    forgotten: Forgotten, fields: Mapping[str, FeatureSettings], model: Model, held: Hashes
) -> Hashes:
    """Return the forgotten keys, and those of their crosses that are `held`, ascending."""
    found = [all_keys(forgotten)]
    crosses = {name: cross.of for name, cross in fields.items() if forgotten.keys() & cross.of}
    if not crosses:
        return found[0]
    held = np.sort(held)
    unknown = held[~among(held, np.sort(model.keys()))]
    for name, parts in crosses.items():
        for field in forgotten.keys() & parts:
            values = _other_values(name, fields[name], field, forgotten, model, unknown)
            for keys in _crossings(name, parts, field, forgotten[field], values):
                found.append(keys[among(keys, held)])
    return np.unique(np.concatenate(found))


def _outlives_parts(cross: FeatureSettings, model: Model) -> bool:
    """Return whether the model may hold the cross for values of a part that it lacks."""
    admission = model.settings.admission.kind
    lacks_values = admission != "all" or model.stats().evicted > 0
    return admission == "poisson" or (cross.history and lacks_values)


def _other_values(
    name: str,
    cross: FeatureSettings,
    field: str,
    forgotten: Forgotten,
    model: Model,
    unknown: Hashes,
) -> dict[str, Hashes]:
    """Return the keys to try for each part of a cross but `field`, since its key tells none.

    They are the model's, the forgotten ones, and if that is cheap the `unknown` ones: keys of any
    field that the model lacks, such as those that have expired since a version was published.
    """
    learnt = {part: model.keys(field_id(part)) for part in cross.of if part != field}
    gone = {part: np.array(forgotten.get(part, ()), np.uint64) for part in learnt}
    known = {part: np.union1d(keys, gone[part]) for part, keys in learnt.items()}
    sizes = list(map(len, known.values()))
    are_too_many = math.prod(sizes) > max([_MOST_COMBINATIONS, *sizes])
    if are_too_many or not all(map(len, learnt.values())) or _outlives_parts(cross, model):
        log.warning(
            "the cross %s may hold forgotten values of %s until they expire, since the model lacks "
            "values of its other parts, or has too many to try.",
            name,
            field,
        )
    if are_too_many:
        return {part: keys[:0] for part, keys in learnt.items()}
    widened = math.prod(size + len(unknown) for size in sizes)
    if widened * len(forgotten[field]) > _MOST_COMBINATIONS:
        return known
    return {part: np.union1d(keys, unknown) for part, keys in known.items()}


def _crossings(
    name: str, parts: tuple[str, ...], field: str, keys: list[int], others: dict[str, Hashes]
) -> Iterator[Hashes]:
    """Yield, for each of a field's keys, its crosses with all values of the other parts."""
    values = others | {field: np.zeros(1, np.uint64)}
    rows = np.stack(np.meshgrid(*map(values.__getitem__, parts)), -1).reshape(-1, len(parts))
    for key in keys:
        rows[:, np.array(parts) == field] = key
        crossed = np.empty(len(rows), np.uint64)
        _hash_rows(rows.view(np.uint8), np.uint64(hash_text(name)), crossed)
        yield crossed


@kernel
def _hash_rows(rows: Bytes, seed: np.uint64, keys: Hashes) -> None:
    for row in range(len(keys)):
        keys[row] = hash_buffer(rows[row], rows.shape[1], seed)


def purge(forgotten: Forgotten, fields: Mapping[str, FeatureSettings], model: Model) -> None:
    """Take features, their crosses and their history out of the model."""
    held = np.append(model.keys(), model.history.keys()) if model.history else model.keys()
    model.forget(traces(forgotten, fields, model, held))


class Blocklist:
    """Keeps forgotten features, and the crosses that they are part of, from being learnt again."""

    def __init__(self, spec: FeatureSpec, forgotten: Forgotten) -> None:
        self._keys = all_keys(forgotten)
        self._crosses: dict[int, list[int]] = {}
        """By a forgotten field's id: those of its crosses."""
        parts = {}
        for name, cross in spec.fields.items():
            for part in forgotten.keys() & cross.of:
                self._crosses.setdefault(field_id(part), []).append(field_id(name))
                parts[part] = FeatureSettings()
        # A part need not be a feature itself, so the row may not show it.
        self._parts = Hasher(spec.model_copy(update={"fields": parts})) if parts else None

    def strip(self, events: Blobs, features: Features, parse_errors: Bytes) -> Features:
        """Return the rows of the valid events without what is forgotten."""
        if not len(self._keys):
            return features
        to_delete = among(features.keys, self._keys)
        if self._parts:
            parts, part_parse_errors = self._parts.hash(events.take(parse_errors == 0))
            parts = parts.with_blanks(part_parse_errors)
            for part, crosses in self._crosses.items():
                entries, rows = parts.of_field(part)
                theirs = rows[among(parts.keys[entries], self._keys)]
                for cross in crosses if len(theirs) else ():
                    entries, rows = features.of_field(cross)
                    to_delete[entries[np.isin(rows, theirs)]] = True
        return features.without(to_delete)
