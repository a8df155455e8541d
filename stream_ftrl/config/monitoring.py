"""Metrics and logs."""

from typing import Literal

from pydantic import Field

from stream_ftrl.config.base import SECOND, Duration, Section


class MetricsSettings(Section):
    host: str = "127.0.0.1"
    """The address of /metrics, /healthz and /readyz. In a container, use `0.0.0.0` or `::`."""
    port: int | None = Field(default=8000, ge=0, le=65535)
    """The port to serve on. 0 takes any free port, and `null` serves nothing."""
    window: int = Field(default=100_000, ge=100)
    """How many recent examples the quality metrics cover."""
    slices: tuple[str, ...] = Field(default=(), max_length=10)
    """Features whose commonest values get figures of their own, and are watched by the gate."""


class LogSettings(Section):
    format: Literal["text", "json"] = "text"
    """One line of text or one JSON object for each message."""
    interval: Duration = Field(default=30 * SECOND, gt=0)
    """Wall time between progress lines."""
