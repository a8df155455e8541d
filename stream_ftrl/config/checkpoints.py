"""When checkpoints are written and how long they are kept."""

from pydantic import Field

from stream_ftrl.config.base import MINUTE, Duration, Section


class CheckpointSettings(Section):
    topic: str | None = None
    """Defaults to `NAME.checkpoints`."""
    interval: Duration = Field(5 * MINUTE, gt=0)
    """Wall time between checkpoints. One is also written at a clean stop."""
