"""What is published for serving, and when."""

from typing import Literal, TypeAlias

from pydantic import Field

from stream_ftrl.config.base import SECOND, Duration, Section

Encoding: TypeAlias = Literal["float32", "q2.13"]


class GateSettings(Section):
    enabled: bool = True
    """Hold back versions that look wrong. Weights that are not finite are never published."""
    min_clicks: int = Field(default=50, ge=1)
    """How many clicks the recent examples must hold before a version can be judged."""
    min_coverage: float = Field(default=0.1, ge=0, le=1)
    """The least share of recent clicks that must have found their impression."""
    max_miscalibration: float = Field(default=1.5, gt=1)
    """The largest factor between predicted and observed clicks, in either direction."""
    max_loss_increase: float = Field(default=0.05, ge=0)
    """By what share a version's log loss may exceed that of the served one."""
    slices: Literal["hold", "warn", "shut"] = "hold"
    """When a slice's click rate jumps: `hold` its served rate, only `warn`, or `shut` the gate."""


class WeightsSettings(Section):
    topic: str | None = None
    """Defaults to `NAME.weights`."""
    interval: Duration = Field(default=30 * SECOND, gt=0)
    """Wall time between published versions."""
    encoding: Encoding = "float32"
    """`q2.13` stores a weight in 2 bytes, if it is between -4 and 4."""
    keep: int = Field(default=3, ge=0)
    """How many earlier full versions, one for each hour, stay in the topic for `snapshots pin`."""
    gate: GateSettings = GateSettings()
