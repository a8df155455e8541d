"""Settles what values leave open, by learning the sample in both ways with the real model."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Examples, Features, LabelledRows
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.config.settings import ModelSettings, Settings
from stream_ftrl.events.features import FeatureSpec, field_id
from stream_ftrl.events.stream_hasher import StreamHasher
from stream_ftrl.model.history import new_history
from stream_ftrl.model.model import Model

Entries: TypeAlias = dict[str, FeatureSettings]
_Numbers: TypeAlias = NDArray[np.float64]
_MODEL = ModelSettings(factors=0, memory_budget="256MiB")
_FEWEST_CLICKS = 200
_HARMLESS = 0.003  # of the log loss


class Trials:
    """The labelled events of a sample, on which entries of `features` are tried."""

    def __init__(self, settings: Settings, examples: list[Examples]) -> None:
        self._settings = settings.model_copy(update={"model": _MODEL})
        self._examples = examples
        self.labels = np.concatenate([batch.labels for batch in examples])

    def winners(self, entries: Entries, rivals: Entries) -> Entries:
        """Return the rival entries with which their field alone predicts clearly better."""
        ours = self._hashed({name: entries[name] for name in rivals})
        theirs = self._hashed(rivals)
        winners = {}
        # Of two readings of noise the duller one is better, so a rival must beat no field too.
        without = self._losses(_only(ours, ""))
        for name, rival in rivals.items():
            losses = self._losses(_only(theirs, name))
            if _upper_bound(losses - without) < 0:
                if _upper_bound(losses - self._losses(_only(ours, name))) < 0:
                    winners[name] = rival
        return winners

    def is_history_harmless(self, entries: Entries, marked: Entries) -> bool:
        """Return whether the sample shows that these entries with history do no harm."""
        if self.labels.sum() < _FEWEST_CLICKS:
            return False
        rows = self._hashed(entries)
        history = new_history(self._with(entries | marked))
        assert history
        plain = self._losses(rows)
        return (
            _upper_bound(self._losses(history.follow(rows)[0]) - plain) < _HARMLESS * plain.mean()
        )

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

    def _losses(self, rows: LabelledRows) -> _Numbers:
        """Return the progressive log loss of each row in the second half, once much is learnt."""
        predictions = Model(_MODEL).learn(rows).astype(np.float64)
        return -np.log(np.where(rows.labels, predictions, 1 - predictions))[rows.size // 2 :]


def _only(rows: LabelledRows, name: str) -> LabelledRows:
    return rows._replace(features=rows.features.without(rows.features.fields != field_id(name)))


def _upper_bound(changes: _Numbers) -> float:
    """Return the mean, plus what chance could have taken from it."""
    return float(changes.mean() + 2.5 * changes.std() / np.sqrt(len(changes)))
