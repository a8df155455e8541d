"""Logs on standard error, as text or JSON, and the progress line."""

import json
import logging
import math
import re
import sys
from datetime import UTC, datetime, timedelta
from typing import Any, TextIO

from rich.filesize import decimal

from stream_ftrl.config.settings import LogSettings
from stream_ftrl.config.times import format_time
from stream_ftrl.metrics.causes import Cause, Level
from stream_ftrl.metrics.status import Status

log = logging.getLogger(__name__)

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def configure(settings: LogSettings) -> None:
    """Send our messages from INFO up, and other libraries' warnings, to standard error."""
    handler = _StandardError()
    handler.setFormatter(_Json() if settings.format == "json" else _Text())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("stream_ftrl").setLevel(logging.INFO)
    logging.captureWarnings(True)


def log_progress(status: Status) -> None:
    """Log one line on how the work stands, and what is wrong. JSON logs get its figures too."""
    line = progress_line(status)
    troubles = [trouble for trouble in status.troubles if trouble.cause is not Cause.HEALTHY]
    for cause, _, since in troubles:
        line += f". Since {format_time(since)}, {cause.meaning} ({cause})"
    is_critical = any(trouble.cause.level is Level.CRITICAL for trouble in troubles)
    if is_critical and status.weights:
        line += ". `stream-ftrl status` says what to do"
    level = logging.WARNING if is_critical else logging.INFO
    log.log(level, "%s", line, extra={"figures": _figures(status)})


def progress_line(status: Status) -> str:
    """Return the phase and the figures that are known, as one line for a person."""
    figures = _figures(status)
    parts = [show(figures[name]) for name, show in _SHOWN.items() if name in figures]
    return f"{status.phase}: {', '.join(parts)}"


def format_seconds(seconds: float) -> str:
    """Return a duration as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


def escaped(text: str) -> str:
    """Escape control characters, so that users' records cannot forge a line or steer a terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


# How the progress line writes each figure, in its order.
_SHOWN: dict[str, Any] = {
    "progress": "{:.0%} done".format,
    "eta_seconds": lambda seconds: f"{format_seconds(seconds)} left",
    "impressions": "{:,} impressions".format,
    "examples": "{:,} examples".format,
    "events_per_second": "{:,.0f} events/s".format,
    "log_loss": "log loss {:.4f}".format,
    "auc": "AUC {:.3f}".format,
    "calibration": "calibration {:.2f}".format,
    "features": "{:,} features".format,
    "model_bytes": decimal,
    "delay_seconds": lambda seconds: f"delay {format_seconds(seconds)}",
    "served_version": "version {}".format,
    "served_age_seconds": lambda seconds: f"published {format_seconds(seconds)} ago",
    "gate_shut": "gate shut ({})".format,
}


def _figures(status: Status) -> dict[str, Any]:
    """Return the figures that are known by now, under their names in JSON logs."""
    join = status.join
    model = status.model
    quality = status.quality
    weights = status.weights
    published_at = weights and weights.published_at
    worst = next(iter(status.troubles), None)
    figures = {
        "model": status.settings.name,
        "state": status.phase,
        "health": worst and worst.cause,
        "health_since": worst and format_time(worst.since),
        "progress": status.progress,
        "eta_seconds": status.eta_seconds,
        "impressions": join and sum(join.impressions.values()),
        "examples": model and model.examples,
        "events_per_second": status.events_per_second,
        "log_loss": quality and quality.log_loss,
        "auc": quality and quality.auc,
        "calibration": quality and quality.calibration,
        "features": model and model.features,
        "model_bytes": model and model.bytes,
        "delay_seconds": status.delay_seconds,
        "served_version": weights and weights.version,
        "served_age_seconds": (status.clock.now() - published_at) / 1000 if published_at else None,
        "gate_shut": weights and weights.refusal,
    }
    return {
        name: value
        for name, value in figures.items()
        if value is not None and (not isinstance(value, float) or math.isfinite(value))
    }


def _timestamp(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _StandardError(logging.StreamHandler[TextIO]):
    """Writes to whatever `sys.stderr` is at the moment."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr  # a live view swaps it, to print above itself
        super().emit(record)


class _Text(logging.Formatter):
    """Writes the time, the level and the message, with control characters escaped."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{_timestamp(record)} {record.levelname:<7} {escaped(record.message)}"


class _Json(logging.Formatter):
    """Writes each record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _timestamp(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "figures", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)
