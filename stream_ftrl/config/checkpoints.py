"""When checkpoints are written and how long they are kept."""

from pydantic import Field

from stream_ftrl.config.base import MINUTE, Duration, Section


class KeepSettings(Section):
    recent: int = Field(default=3, ge=2)
    """How many of the newest checkpoints stay."""
    hourly: int = Field(default=6, ge=0)
    """For how many of the last hours the hour's first checkpoint stays."""
    daily: int = Field(default=3, ge=0)
    """For how many of the last days the day's first checkpoint stays."""
    promotions: int = Field(default=3, ge=0)
    """For how many of the last promotions the checkpoint that was replaced stays."""


class CheckpointSettings(Section):
    topic: str | None = None
    """Defaults to `NAME.checkpoints`."""
    interval: Duration = Field(default=5 * MINUTE, gt=0)
    """Wall time between checkpoints. One is also written at a clean stop."""
    keep: KeepSettings = KeepSettings()
