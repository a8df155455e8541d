"""How impressions are labelled and sampled."""

from pydantic import Field

from stream_ftrl.config.base import MINUTE, SECOND, Duration, Section


class JoinSettings(Section):
    window: Duration = Field(default=10 * MINUTE, gt=0)
    """How long after an impression a click still counts."""
    grace: Duration = Field(default=5 * MINUTE, gt=0)
    """How far out of order records may arrive."""
    idle_timeout: Duration = Field(default=30 * SECOND, gt=0)
    """How often to ask the broker whether partitions are idle."""
    outage_guard: bool = True
    """Hold training in an outage of clicks, and skip the span if they are lost."""


class SamplingSettings(Section):
    negative_rate: float = Field(default=1.0, gt=0, le=1)
    """The share of unclicked impressions to keep. Each gets the inverse as its weight."""
