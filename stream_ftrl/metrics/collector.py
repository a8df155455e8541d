"""Makes /metrics from a `Status`, by the declarations in `catalogue.py`.

A `Metric` has a name, a meaning, and a function that reads its value from one part of the `Status`.
A `Group` holds the metrics of one part.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from prometheus_client import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from stream_ftrl.metrics.status import Status

PREFIX = "stream_ftrl_"

Part = TypeVar("Part")


class Buckets(NamedTuple):
    """A histogram. The last count, one more than there are bounds, is of all larger values."""

    bounds: Sequence[float]
    counts: Sequence[int]
    total: float


Reading: TypeAlias = float | Mapping[Any, float] | Buckets | None
"""One value, values by label (a tuple if there are several), a histogram, or nothing yet."""


@dataclass(frozen=True)
class Metric(Generic[Part]):
    """One metric. Its name lacks `PREFIX`, and its labels lack `model`, which all have."""

    kind: Literal["counter", "gauge", "histogram"]
    name: str
    meaning: str
    read: Callable[[Part], Reading]
    labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class Group(Generic[Part]):
    """The metrics of one part of the status. They are absent while that part is."""

    title: str
    part: Callable[[Status], Part | None]
    metrics: Sequence[Metric[Part]]


class _Series(NamedTuple):
    """What tells one of a metric's lines on the page from the others."""

    suffix: str
    labels: tuple[tuple[str, str], ...]


class StatusCollector(Collector):
    """Reads the status when it is scraped, so the hot path never touches a metric."""

    def __init__(self, groups: Iterable[Group[Any]], status: Callable[[], Status]) -> None:
        self._groups = groups
        self._status = status

    def collect(self) -> Iterator[Family]:
        """Yield each metric that has a value. All but gauges count from the status's `origin`."""
        status = self._status()
        for group in self._groups:
            for metric in group.metrics:
                values = _sample(group, metric, status)
                if values:
                    origin = None if metric.kind == "gauge" else status.origin
                    before = _sample(group, metric, origin)
                    values = {key: value - before.get(key, 0) for key, value in values.items()}
                    yield _family(metric, values, status.settings.name)


def _sample(
    group: Group[Part], metric: Metric[Part], status: Status | None
) -> dict[_Series, float]:
    """Return the value of each series of a metric, or nothing if the status lacks it."""
    part = group.part(status) if status else None
    reading = None if part is None else metric.read(part)
    if reading is None:
        return {}
    if isinstance(reading, Buckets):
        bounds = [*map(floatToGoString, reading.bounds), "+Inf"]
        pairs = zip(bounds, accumulate(reading.counts), strict=True)
        return {
            **{_Series("_bucket", (("le", bound),)): count for bound, count in pairs},
            _Series("_count", ()): sum(reading.counts),
            _Series("_sum", ()): reading.total,
        }
    if not isinstance(reading, Mapping):
        return {_Series("", ()): reading}
    return {_Series("", _labelled(metric.labels, key)): value for key, value in reading.items()}


def _labelled(names: tuple[str, ...], key: object) -> tuple[tuple[str, str], ...]:
    """Pair the names of labels with their values, which a reading's key holds."""
    values = key if isinstance(key, tuple) else (key,)
    return tuple(zip(names, map(str, values), strict=True))


def _family(metric: Metric[Any], values: Mapping[_Series, float], model: str) -> Family:
    """Return a metric and its values in the form that prometheus_client writes out."""
    name = PREFIX + metric.name
    family = Family(name.removesuffix("_total"), metric.meaning, metric.kind)
    for series, value in values.items():
        family.add_sample(name + series.suffix, {"model": model, **dict(series.labels)}, value)
    return family
