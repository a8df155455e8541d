"""How far out of order a sample's records are, and what grace that asks for."""

from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Blobs, Events, Ints, Records, Side
from stream_ftrl.config.base import DAY, MINUTE, SECOND, format_duration
from stream_ftrl.join.joiner import LOOKAHEAD
from stream_ftrl.join.partitions import FOREVER, Partitions

_GRACES = [30 * SECOND] + [
    minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 20, 30, 45, 60, 90, 120, 240, 480, 720, 1440)
]
_MUCH, _MANY_WRONG_CLOCKS = 0.01, 0.05
NOUNS = ("impressions", "clicks", "confirmations")
_HARM = (
    "The join drops them, and predictions are too high if clicked ones arrive sooner",
    "Their impressions may be learnt as unclicked",
    "Their impressions may be left out as unconfirmed",
)


class Disorder(NamedTuple):
    side: Side
    lags: Ints
    """The grace that each record needs. Over a day is a wrong clock, which no grace should mend."""

    def beyond(self, grace: int) -> float:
        return np.count_nonzero(self.lags > grace) / max(len(self.lags), 1)

    def loses_much(self, grace: int) -> bool:
        return self.beyond(grace) - self.beyond(DAY) > _MUCH

    def suggested(self, grace: int) -> int:
        """No less than `grace`. It takes in 99%, and 99.9% unless those are a long tail."""
        lags = self.lags[self.lags <= DAY]
        if not len(lags):
            return grace
        most, nearly_all = np.quantile(lags, (0.99, 0.999), method="higher")
        if nearly_all <= grace:
            return grace
        # The margin is for the slowest records, of which a sample shows too few.
        needed = 1.25 * min(nearly_all, 3 * max(most, grace))
        return max(next((g for g in _GRACES if g >= needed), DAY), grace)

    def problems(self, graces: dict[str, int]) -> list[str]:
        """`graces` has the name and value of each setting that the records must keep to."""
        if (share := self.beyond(max(DAY, *graces.values()))) > _MANY_WRONG_CLOCKS:
            return [
                f"{share:.0%} of the {NOUNS[self.side]} are over a day out of order. Sort each "
                f"file by time, mend their producer's clock, or choose another "
                f"{self.side.label}.time"
            ]
        return [
            f"{self.beyond(grace):.1%} of the {NOUNS[self.side]} are out of order by more than "
            f"{name}, {format_duration(grace)}. {_HARM[self.side]}. "
            f"Set {name}: {format_duration(self.suggested(grace))}"
            for name, grace in graces.items()
            if self.loses_much(grace)
        ]


def measure_disorder(side: Side, records: Records, events: Events, grace: int) -> Disorder:
    """Against the clock of each partition, which the join's own queues keep."""
    order = np.lexsort((events.items, records.offsets, records.partitions))
    order = order[events.faults[order] == 0]
    if not len(order):
        return Disorder(side, order)
    blank = Blobs.blank(len(order))
    queues = Partitions(LOOKAHEAD, grace, runs=FOREVER)
    queues.extend(np.zeros(records.partitions.max() + 1, np.int64))
    queues.push(
        records.take(order)._replace(keys=blank, values=blank),
        Events._make(column[order] for column in events),
    )
    queues.finish(np.ones(len(queues.table), np.bool_))
    queues.refresh(0)
    nodes = queues.lists.nodes[: queues.size]
    nodes = nodes[np.argsort(nodes["clock"], kind="stable")]
    nodes = nodes[np.unique(nodes["id"], return_index=True)[1]]  # a late repeat is no loss
    behind = nodes["clock"] - nodes["time"]
    # An impression that is dated ahead is dropped too. Such a click still counts.
    return Disorder(side, np.abs(behind) if side is Side.IMPRESSIONS else behind.clip(min=0))
