"""A world's description, and the impressions that it shows, with the truth about each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Ints, Span
from stream_ftrl.config.base import DAY, HOUR, MINUTE, SECOND

if TYPE_CHECKING:
    from benchmarks.scenarios.streams import Fault

Reals: TypeAlias = NDArray[np.float64]
Texts: TypeAlias = NDArray[np.bytes_]

PLATFORMS = ("android", "ios", "web")
CAMPAIGNS = 12
MOST_RATE = 0.95
_SITES = 8
_NEVER = Span(0, 0)
_LONGEST_DELAY = 8  # in the world's mean delays


@dataclass
class Impressions:
    """What really happened, with a row for each impression, in time order."""

    ids: Texts
    times: Ints
    platforms: Ints
    sites: Ints
    campaigns: Ints
    positions: Ints
    seen: Bools
    """Whether it came into view. Only those are clicked, and are to be learnt."""
    rates: Reals
    """The true chance of a click, if it is seen."""
    draws: Reals
    click_times: Ints
    """When it is clicked, if it is."""
    appeals: Reals
    """By campaign: its factor in the true rate."""
    fields: dict[str, Ints] = field(default_factory=dict)
    """Further features, as the ad server has them."""
    overwritten: dict[str, Ints] = field(default_factory=dict)
    """What the log has in place of some of those."""

    @property
    def size(self) -> int:
        return len(self.times)

    @property
    def clicked(self) -> Bools:
        return self.seen & (self.draws < self.rates)


Volume: TypeAlias = Callable[[Ints], Reals]
"""Gives the traffic at each time, in any unit."""
Behaviour: TypeAlias = Callable[[Impressions, Generator], None]
"""Changes what is shown, how often it is clicked, or when."""
Part: TypeAlias = Callable[[Impressions], Bools]
"""Picks some of the impressions."""


def steady(times: Ints) -> Reals:
    return np.ones(len(times))


def everything(shown: Impressions) -> Bools:
    return np.ones(shown.size, np.bool_)


class ClosedLoop(NamedTuple):
    """A `Chooser` picks the campaigns from `since` on, and a new one joins them at `launch`."""

    since: int
    launch: int
    factor: float
    """The new campaign's click rate, over that of the best old one."""


@dataclass(frozen=True)
class World:
    """Simulated traffic, the pipeline that carries it, and what the trainer should make of it."""

    name: str
    behaviour: Sequence[Behaviour] = ()
    faults: Sequence["Fault"] = ()
    part: Part = everything
    """The affected part of the traffic, whose served rate is also judged on its own."""
    cause: str | None = None
    """In a broken world, a regular expression that a refusal's message must match."""
    undecidable: str | None = None
    """Why no rule can tell this world from a sound one."""
    broken_since: int = 0
    """What is served before this time is no part of a broken world's verdict."""
    most_harm: float | None = None
    """In a broken world, a factor that the served rate must stay within, gate shut or not."""
    surprises: Sequence[int] = ()
    """When the true rates jump. The guards may delay each jump for `max_hold`."""
    is_calm: bool = False
    """Whether nothing changes, so that nothing may be held once a version is out."""
    most_loss: float = 0.05
    """In a sound world, the share by which the loss may exceed that of the true rates."""
    first_version_by: int | None = None
    """In a sound world. None: by the middle of the run."""

    kills: Sequence[int] = ()
    """When the trainer dies, and starts again from its last checkpoint."""
    restarts: Sequence[int] = ()
    """When it is stopped cleanly, and started again."""
    accepts: Sequence[int] = ()
    """When the operator accepts the labels as they are."""
    closed_loop: ClosedLoop | None = None
    has_fresh_layer: bool = False

    duration: int = 4 * HOUR
    tick: int = 2 * MINUTE
    """How often the trainer gets the records that have arrived, and may publish."""
    closed: Span = _NEVER
    """A break without traffic, in which a tick is a day."""
    volume: Volume = steady
    clicks_a_day: int = 20_000
    click_rate: float = 0.05
    """It holds on average, as `clicks_a_day` does, before any `behaviour`."""
    delay: int = 20 * SECOND
    """The mean time to a click. Each campaign has its own, around this."""
    slate: int = 1
    """How many impressions a request has."""
    seen: float | None = None
    """The share of impressions that come into view and send a beacon. None: no beacons."""
    partitions: int = 2

    window: int = 10 * MINUTE
    negative_rate: float = 1.0
    features: dict[str, Any] = field(default_factory=dict)
    """The entries of `features` that are no plain categories."""

    @property
    def is_sound(self) -> bool:
        return not (self.cause or self.undecidable or self.most_harm)

    def ticks(self) -> list[int]:
        """Return the time at which each tick ends."""
        times = np.arange(self.tick, self.duration + 1, self.tick)
        quiet = Span(self.closed.start + HOUR, self.closed.stop)
        return times[~quiet.holds(times) | (times % DAY == 0)].tolist()

    def settings(self) -> dict[str, Any]:
        """Return the defaults, with what this world's events need."""
        settings: dict[str, Any] = {
            "name": "world",
            "features": {"*": "category", **self.features},
            "join": {"window": f"{self.window // SECOND}s"},
            "sampling": {"negative_rate": self.negative_rate},
            "fresh": {"enabled": self.has_fresh_layer},
        }
        if not self.kills:
            settings["checkpoints"] = {"interval": "30d"}  # they take time, and change no result
        if self.closed_loop:
            settings["features"]["campaign"] = {"explore": True}
        if self.slate > 1:
            settings["impressions"] = {
                "each": "items",
                "id": "items.impression_id",
                "features": "items.features",
            }
            settings["features"]["slot"] = "position"
        if self.seen is not None:
            settings["only_if"] = {"topic": "beacons"}
        return settings

    def impressions(self, random: Generator) -> Impressions:
        """Draw the world's impressions and their clicks."""
        times = self._request_times(random).repeat(self.slate)
        size = len(times)
        requests = size // self.slate
        platforms = random.integers(len(PLATFORMS), size=requests).repeat(self.slate)
        sites = random.integers(_SITES, size=requests).repeat(self.slate)
        campaigns = random.integers(CAMPAIGNS, size=size)
        positions = np.arange(size) % self.slate

        appeals, rates = draw_tastes(campaigns, sites, platforms, random)
        rates /= (1 + positions) ** 0.7
        rates *= self.click_rate / rates.mean()

        mean_delays = self.delay * random.permutation(np.geomspace(0.4, 2, CAMPAIGNS))
        delays = random.exponential(mean_delays[campaigns]) % (_LONGEST_DELAY * self.delay)
        shown = Impressions(
            ids=uuids(size, random),
            times=times,
            platforms=platforms,
            sites=sites,
            campaigns=campaigns,
            positions=positions,
            seen=random.random(size) < (self.seen or 1),
            rates=rates,
            draws=random.random(size),
            click_times=times + delays.astype(np.int64),
            appeals=appeals,
        )
        if self.slate > 1:
            shown.fields["slot"] = positions
        for change in self.behaviour:
            change(shown, random)
        shown.rates = shown.rates.clip(max=MOST_RATE)
        return shown

    def _request_times(self, random: Generator) -> Ints:
        clicks_a_request = self.click_rate * self.slate * (self.seen or 1)
        seconds = np.arange(0, self.duration, SECOND)
        seconds = seconds[~self.closed.holds(seconds)]
        requests = round(self.clicks_a_day * len(seconds) * SECOND / DAY / clicks_a_request)
        volume = self.volume(seconds)
        counts = random.multinomial(requests, volume / volume.sum())
        return np.sort(seconds.repeat(counts) + random.integers(SECOND, size=requests))


def draw_tastes(
    campaigns: Ints, sites: Ints, platforms: Ints, random: Generator
) -> tuple[Reals, Reals]:
    """Return each campaign's appeal and each impression's click rate, in any unit."""
    appeals = np.exp(random.normal(0, 0.4, CAMPAIGNS))
    effects = random.normal(0, 0.3, _SITES)[sites]
    effects += random.normal(0, 0.1, len(PLATFORMS))[platforms]
    return appeals, appeals[campaigns] * np.exp(effects)


def uuids(size: int, random: Generator) -> Texts:
    """Return random UUIDs, in lower case."""
    digits = np.frombuffer(b"0123456789abcdef", np.uint8)
    characters = digits[random.integers(16, size=(size, 36), dtype=np.uint8)]
    characters[:, [8, 13, 18, 23]] = ord("-")
    characters[:, 14] = ord("4")
    characters[:, 19] = ord("a")
    return characters.view("S36").ravel()
