"""The fresh layer: corrections from early labels, until the model has the exact ones."""

from pydantic import Field

from stream_ftrl.config.base import SECOND, Duration, Section


class FreshSettings(Section):
    enabled: bool = False
    """Add corrections from early clicks to the published weights."""
    window: Duration = Field(default=30 * SECOND, gt=0)
    """How long after an impression a click counts as early. Shorter than `join.window`."""
    grace: Duration = Field(default=10 * SECOND, gt=0)
    """How far out of order records may arrive, and still count for the layer."""
