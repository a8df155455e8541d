"""The model's shape, learning rates and memory."""

from pydantic import Field

from stream_ftrl.config.base import Section


class ModelSettings(Section):
    factors: int = Field(8, ge=0, le=64)
    """Length of a feature's factor vector. 0 gives logistic regression."""
