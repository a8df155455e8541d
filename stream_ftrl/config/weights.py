"""What is published for serving, and when."""

from pydantic import Field

from stream_ftrl.config.base import SECOND, Duration, Section


class WeightsSettings(Section):
    topic: str | None = None
    """Defaults to `NAME.weights`."""
    interval: Duration = Field(30 * SECOND, gt=0)
    """Wall time between published versions."""
