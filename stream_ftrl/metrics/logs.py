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
    """Log one line on how the work stands. JSON logs get its figures as fields too."""
    log.info("%s", progress_line(status), extra={"figures": _figures(status)})


def progress_line(status: Status) -> str:
    """Return the phase and the figures that are known, as one line for a person."""
    figures = _figures(status)
    parts = [show(figures[name]) for name, show in _SHOWN.items() if name in figures]
    return f"{status.phase}: {', '.join(parts)}"


def format_seconds(seconds: float) -> str:
    """Return a duration as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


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
    "gate_shut": "gate shut ({})".format,
}


def _figures(status: Status) -> dict[str, Any]:
    """Return the figures that are known by now, under their names in JSON logs."""
    join = status.join
    model = status.model
    quality = status.quality
    figures = {
        "model": status.settings.name,
        "state": status.phase,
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
        "gate_shut": status.weights and status.weights.refusal,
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
        # Messages quote users' records, which must not forge a line or steer the terminal.
        message = _CONTROL.sub(lambda match: repr(match[0])[1:-1], record.message)
        return f"{_timestamp(record)} {record.levelname:<7} {message}"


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
