"""What a model has learnt about each field: its scales, its half-life and its importance."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from stream_ftrl.config.model import ModelSettings
from stream_ftrl.model import tuning
from stream_ftrl.model.history import History
from stream_ftrl.model.table import Table
from stream_ftrl.model.tuning import DECAY, LINEAR, OTHER_FIELDS, UNKNOWN_FIELD
from stream_ftrl.model.workspace import Hyperparameters


class Fields:
    """A model's fields. Figures are by a field's id, and None stands for all past the limit."""

    def __init__(
        self, settings: ModelSettings, table: Table, bias: Any, history: History | None
    ) -> None:
        self._settings = settings
        self._table = table
        self._bias = bias
        self._history = history
        self.added_loss = np.zeros(OTHER_FIELDS + 1)
        """By a field's number: the loss that its ablations have added. The kernels sum it."""

    def reserve(self, field_ids: Iterable[int]) -> None:
        """Give these fields and the histories their own scales, before any that merely turn up."""
        tuner = self._table.store.tuner
        for field_id in field_ids:
            tuning.register(tuner, field_id, 1)
        histories = self._history.ids if self._history else {}
        tuning.set_histories(tuner, histories, self._settings.self_tuning)

    @property
    def share_scales(self) -> bool:
        """Whether there are fields past the limit."""
        return bool(self._table.store.tuner.progress["fields"][0] == OTHER_FIELDS)

    def ids(self) -> tuple[int, ...]:
        """Return the ids of the model's fields, or none at all unless every one is known.

        Some are not if they are past the limit, or came from a checkpoint that had no fields.
        """
        ids = self._numbers().keys()
        if None in ids or (self._table.rows["field"] == UNKNOWN_FIELD).any():
            return ()
        return tuple(each for each in ids if each is not None)

    def scales(self) -> dict[int | None, tuple[float, float]]:
        """Return each field's scale of linear weights, and that of factors."""
        scales = self._table.store.tuner.scales["value"][:, :DECAY].tolist()
        return {field: tuple(scales[number]) for field, number in self._numbers().items()}

    def half_lives(self) -> dict[int | None, float]:
        """Return each field's half-life in seconds, or nothing if they are not learnt."""
        if not Hyperparameters.of(self._settings).learns_decay:
            return {}
        hourly_rates = self._table.store.tuner.scales["value"][:, DECAY]
        seconds = (3600 * np.log(2) / hourly_rates).tolist()
        return {field: seconds[number] for field, number in self._numbers().items()}

    def importance(self) -> dict[int | None, float]:
        """Return the mean log loss that leaving each field out has added to the ablated rows."""
        ids = self._table.store.tuner.field_ids
        total_weight = self.added_loss[UNKNOWN_FIELD]
        added = self.added_loss[1:] / max(total_weight, 1)
        return {
            field: float(added[ids[1:] == ids[number]].sum())  # over a number's resolutions
            for field, number in self._numbers().items()
        }

    def gradient_shares(self, field_id: int) -> dict[int, float]:
        """Return, for each key of the field, its n over that of the bias.

        That is its share of all squared gradients, which is about its share of the clicks.
        """
        number = self._numbers().get(field_id)
        if number is None:
            return {}
        rows = self._table.rows[self._table.rows["field"] == number]
        shares = (rows["root_n"] / (self._bias["root_n"][0] or 1)) ** 2
        return dict(zip(rows["key"].tolist(), shares.tolist(), strict=True))

    def _numbers(self) -> dict[int | None, int]:
        """Return each field's number in the tuner.

        Of a field's parts, the tuned one with the largest linear scale stands for it.
        """
        tuner = self._table.store.tuner
        ids = [*tuner.field_ids[:OTHER_FIELDS].tolist(), None]
        linear = tuner.scales[:, LINEAR]
        is_tuned = linear["past_squares"] != linear["past_squares"][UNKNOWN_FIELD]
        sizes = (linear["value"] * is_tuned).tolist()
        numbers: dict[int | None, int] = {}
        for number in range(1, tuner.progress["fields"][0] + 1):
            largest = numbers.setdefault(ids[number], number)
            if sizes[number] > sizes[largest]:
                numbers[ids[number]] = number
        return numbers
