"""Settles what values leave open, by learning the sample in both ways with the real model."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Examples, Features, Floats, LabelledRows
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import FeatureSpec, field_id
from stream_ftrl.events.stream_hasher import StreamHasher
from stream_ftrl.model.history import new_history
from stream_ftrl.model.model import Model
from stream_ftrl.tools.check.readings import Reading

Entries: TypeAlias = dict[str, FeatureSettings]
_Numbers: TypeAlias = NDArray[np.float64]
_MODEL = ModelSettings(factors=0)
_FEWEST_CLICKS = 200
# Shares of the log loss.
_HARMLESS = 0.003
_SLIGHT = 0.0005


class Trials:
    """The labelled events of a sample, on which entries of `features` are tried."""

    def __init__(self, settings: Settings, examples: list[Examples]) -> None:
        self._settings = settings.model_copy(update={"model": _MODEL})
        self._examples = examples
        self.labels = np.concatenate([batch.labels for batch in examples])

    def choose(self, readings: dict[str, Reading]) -> Entries:
        """Return each field's entry, or its rival if the field then predicts clearly better."""
        entries = {name: reading.entry for name, reading in readings.items()}
        rivals = {name: reading.rival for name, reading in readings.items() if reading.rival}
        if not rivals:
            return entries
        ours = _by_field(self._hashed({name: entries[name] for name in rivals}))
        theirs = _by_field(self._hashed(rivals))
        # Of two readings of noise the duller one is better, so a rival must beat no field too.
        without = _losses(ours(""))
        for name, rival in rivals.items():
            losses = _losses(theirs(name))
            if _excess(losses, without) < -_SLIGHT and _excess(losses, _losses(ours(name))) < 0:
                entries[name] = rival
        return entries

    def never_recurring(self, entries: Entries) -> list[str]:
        """Return the categories and lists whose values hardly come again in another record."""
        only = _by_field(self._hashed(entries))
        records = np.concatenate([each.offsets << 16 | each.partitions for each in self._examples])
        found = []
        for name in (name for name, entry in entries.items() if entry.kind != "number"):
            starts, keys, *_ = only(name).features
            uses = keys + np.repeat(records, np.diff(starts)).view(np.uint64)
            if len(np.unique(keys)) >= 0.95 * len(np.unique(uses)):
                found.append(name)
        return found

    def is_history_harmless(self, entries: Entries, marked: Entries) -> bool:
        """Return whether the sample shows that these entries with history do no harm."""
        if self.labels.sum() < _FEWEST_CLICKS:
            return False
        rows = self._hashed(entries)
        history = new_history(self._with(entries | marked))
        assert history
        return _excess(_losses(history.follow(rows)[0]), _losses(rows)) < _HARMLESS

    def resemblance(self, clicked: Bools) -> tuple[bool, bool]:
        """Return whether the other positives could pass for these, and for the negatives."""
        rows = self._hashed(self._settings.features)._replace(labels=clicked)
        predictions = Model(_MODEL).learn(rows)
        doubtful = predictions[self.labels & ~clicked]

        def is_within(errors: float, others: Floats) -> bool:
            if min(len(doubtful), len(others)) < 2:
                return True
            error = np.sqrt(doubtful.var() / len(doubtful) + others.var() / len(others))
            return bool(abs(others.mean() - doubtful.mean()) <= errors * error)

        has_negatives = self.labels.mean() < 0.95
        return is_within(4, predictions[clicked]), has_negatives and is_within(
            3, predictions[~self.labels]
        )

    def _with(self, entries: Entries) -> Settings:
        return self._settings.model_copy(update={"features": entries})

    def _hashed(self, entries: Entries) -> LabelledRows:
        hasher = StreamHasher(FeatureSpec.of(self._with(entries)), {})
        hashed = (Features.with_blanks(*hasher.hash_batch(each.values)) for each in self._examples)
        return LabelledRows.joined(list(map(LabelledRows.of, self._examples, hashed)))


def _by_field(rows: LabelledRows) -> Callable[[str], LabelledRows]:
    """Return a function that gives the rows with only one field."""
    order = np.argsort(rows.features.fields, kind="stable")
    fields = rows.features.fields[order]

    def only(name: str) -> LabelledRows:
        field = np.uint32(field_id(name))
        entries = order[fields.searchsorted(field) : fields.searchsorted(field, "right")]
        own = rows.features.with_entries(entries.searchsorted(rows.features.starts), entries)
        return rows._replace(features=own)

    return only


def _losses(rows: LabelledRows) -> _Numbers:
    """Return the progressive log loss of each row in the second half, once much is learnt."""
    predictions = Model(_MODEL).learn(rows).astype(np.float64)
    return np.asarray(
        -np.log(np.where(rows.labels, predictions, 1 - predictions))[rows.size // 2 :]
    )


def _excess(losses: _Numbers, others: _Numbers) -> float:
    """Return by what share one loss may exceed another, allowing for chance."""
    changes = losses - others
    return float((changes.mean() + 2.5 * changes.std() / np.sqrt(len(changes))) / others.mean())
