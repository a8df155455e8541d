"""Settles what values leave open, by learning the sample in both ways with the real model."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Examples, Features, LabelledRows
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
        ours = self._hashed({name: entries[name] for name in rivals})
        theirs = self._hashed(rivals)
        # Of two readings of noise the duller one is better, so a rival must beat no field too.
        without = _losses(_only(ours, ""))
        for name, rival in rivals.items():
            losses = _losses(_only(theirs, name))
            if (
                _excess(losses, without) < -_SLIGHT
                and _excess(losses, _losses(_only(ours, name))) < 0
            ):
                entries[name] = rival
        return entries

    def is_history_harmless(self, entries: Entries, marked: Entries) -> bool:
        """Return whether the sample shows that these entries with history do no harm."""
        if self.labels.sum() < _FEWEST_CLICKS:
            return False
        rows = self._hashed(entries)
        history = new_history(self._with(entries | marked))
        assert history
        return _excess(_losses(history.follow(rows)[0]), _losses(rows)) < _HARMLESS

    def are_unclicked(self, entries: Entries, doubtful: Bools) -> bool:
        """Return whether some of the clicked look like the unclicked, and unlike the rest."""
        clicked = self.labels & ~doubtful
        predictions = Model(_MODEL).learn(self._hashed(entries)._replace(labels=clicked))

        def distance(others: Bools) -> float:
            one, other = predictions[doubtful], predictions[others]
            error = np.sqrt(one.var() / len(one) + other.var() / len(other))
            return float((other.mean() - one.mean()) / max(error, 1e-9))

        if self.labels.mean() > 0.95:
            return True
        return distance(clicked) > 5 and abs(distance(~self.labels)) < 3

    def _with(self, entries: Entries) -> Settings:
        return self._settings.model_copy(update={"features": entries})

    def _hashed(self, entries: Entries) -> LabelledRows:
        hasher = StreamHasher(FeatureSpec.of(self._with(entries)), {})
        hashed = (Features.with_blanks(*hasher.hash_batch(each.values)) for each in self._examples)
        return LabelledRows.joined(list(map(LabelledRows.of, self._examples, hashed)))


def _only(rows: LabelledRows, name: str) -> LabelledRows:
    return rows._replace(features=rows.features.without(rows.features.fields != field_id(name)))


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
