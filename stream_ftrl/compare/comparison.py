"""Trains many variants on one pass of examples. All are judged on the same ones."""

import logging
import math
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, pairwise
from typing import Any, Protocol

import numpy as np

from stream_ftrl.compare.trained import TrainedVariant
from stream_ftrl.compare.variants import Variant
from stream_ftrl.config.settings import Settings
from stream_ftrl.evaluation.timetable import Round, Timetable
from stream_ftrl.evaluation.verdict import Difference
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.model.workspace import Questions
from stream_ftrl.training.field_names import FieldNames
from stream_ftrl.training.leaks import LeakWatch
from stream_ftrl.training.learner import LearntBatch, Restored

log = logging.getLogger(__name__)

NEAR = 1.005  # a loss within this factor of the best counts as reaching it
_MOST_CURVES = 10


class Start(Protocol):
    def restored(self, settings: Settings) -> Restored | None: ...

    def timetable(self, settings: Settings, with_layer: bool) -> Timetable | None: ...


class _SameFeatures:
    """Variants that share their hashed rows."""

    def __init__(
        self, trained: list[TrainedVariant], hasher: Hasher | None, timetable: Timetable | None
    ) -> None:
        self._trained, self._hasher, self._timetable = trained, hasher, timetable
        self.name, self.checksum, self.unreadable = trained[0].variant.setting, 0, 0
        if hasher:  # the pass itself looks for leaks in the features that it hashes
            settings = trained[0].variant.settings
            self._names = FieldNames(hasher, settings.features)
            self._leaks = LeakWatch(settings, self._names.of)

    def observe(self, batch: LearntBatch) -> None:
        rows = batch.rows
        if self._hasher:
            features, faults = self._hasher.hash(batch.learnt.values)
            rows = rows._replace(features=features.with_blanks(faults))
            self.unreadable += int(np.count_nonzero(faults))
            self._names.observe(batch.learnt.values, rows.features)
            self._leaks.follow(rows)
        for column in (rows.features.keys, rows.features.values, rows.features.interacts):
            self.checksum = zlib.crc32(column.data, self.checksum)
        if self._timetable:
            self._play(self._timetable.rounds(rows))
        else:
            each = np.ones(rows.size, np.bool_)
            self._play([Round(rows, Questions(rows, np.arange(rows.size)), ~each, each)])

    def finish(self) -> None:
        if self._hasher:
            self._leaks.finish()
        self._play(self._timetable.last_rounds() if self._timetable else ())

    def _play(self, rounds: Iterable[Round]) -> None:
        with ThreadPoolExecutor(4) as threads:
            for each in rounds:
                list(threads.map(TrainedVariant.play, self._trained, [each] * len(self._trained)))


class Comparison:
    def __init__(self, settings: Settings, variants: Sequence[Variant], start: Start) -> None:
        # A baseline has neither recentring nor a fresh layer, so beside one nobody gets them.
        whole = not any(variant.baseline for variant in variants)
        specs = [FeatureSpec.of(variant.settings) for variant in variants]
        trained: dict[int, TrainedVariant] = {}
        self._groups = []
        for first in sorted(set(map(specs.index, specs))):
            spec, timetable = specs[first], start.timetable(variants[first].settings, whole)
            own = {
                at: TrainedVariant(variant, start.restored(variant.settings), timetable, whole)
                for at, variant in enumerate(variants)
                if specs[at] == spec
            }
            hasher = None if spec == FeatureSpec.of(settings) else Hasher(spec)
            self._groups.append(_SameFeatures(list(own.values()), hasher, timetable))
            trained |= own
        self._trained = [trained[at] for at in range(len(variants))]

    @property
    def served(self) -> bool:
        """Whether variants are judged by the served loss."""
        return self._trained[0].was_served

    def observe(self, batch: LearntBatch) -> None:
        for group in self._groups if batch.learnt.size else ():
            group.observe(batch)

    def finish(self) -> None:
        for group in self._groups:
            group.finish()
        self._warn()

    def _warn(self) -> None:
        if rates := [each.stored_rate for each in self._trained if each.stored_rate]:
            log.warning(
                "the examples were stored at sampling.negative_rate=%.3g, so %d variants with a "
                "higher rate have learnt at that one",
                *(rates[0], len(rates)),
            )
        if unreadable := max((group.unreadable for group in self._groups), default=0):
            log.warning(
                "%d examples do not fit a variant's kinds of features, and had none there",
                unreadable,
            )
        for one, other in combinations(self._groups, 2):
            if one.checksum == other.checksum != 0:
                log.warning(
                    "%s and %s give the same features on these events. "
                    "Check the field's name: `stream-ftrl check` lists those that events have.",
                    *(one.name, other.name),
                )

    def results(self) -> list[dict[str, Any]]:
        """Each variant's figures, and its difference from the first."""
        first, *others = self._trained
        return [
            first.result() | dict.fromkeys(Difference._fields),
            *(each.result() | each.difference_from(first)._asdict() for each in others),
        ]

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        """Every variant's learning curve, or if there are too many, that of each family's best."""
        shown = self._trained
        if len(shown) > _MOST_CURVES:
            worst_first = sorted(shown, key=lambda each: -each.loss)
            best = {each.variant.family: each for each in worst_first}
            shown = list(best.values())[-_MOST_CURVES:]
        return {
            f"{each.variant.family} {each.variant.setting}": each.curve.points() for each in shown
        }

    def sweeps(self) -> dict[str, list[tuple[float, float]]]:
        """Each family's (non-zero weights, log loss), from the sparsest up."""
        families: dict[str, list[tuple[float, float]]] = {}
        for each in self._trained:
            point = each.result()["nonzero_weights"], each.loss
            families.setdefault(each.variant.family, []).append(point)
        return {family: sorted(points) for family, points in families.items()}


def size_to_reach(points: Sequence[tuple[float, float]], loss: float) -> int | None:
    """The fewest non-zero weights at which a sweep has this loss, read off its line in the plot."""
    if points[0][1] <= loss:
        return round(points[0][0])
    for (small, worse), (large, better) in pairwise(points):
        if better <= loss:
            share, small = (worse - loss) / (worse - better), max(small, 1)
            return round(small * math.exp(share * math.log(max(large, 1) / small)))
    return None
