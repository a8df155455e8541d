"""Works out from a `Status` what is wrong with a running process, and since when.

One fault should give one trouble. So each of a few questions gives only its first answer, and a
mere consequence of another trouble is left out.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

from stream_ftrl.config.base import HOUR, MINUTE, SECOND
from stream_ftrl.metrics.causes import Cause, Level
from stream_ftrl.metrics.logs import format_seconds
from stream_ftrl.metrics.status import Phase, PublishStats, Silence, Status, Trouble

_LEAST_HEADROOM = HOUR
_LONGEST_PAUSE = 15 * MINUTE  # of the impressions
_LONGEST_START = 15 * MINUTE
_MISSED_CLICKS = 10  # which chance does not explain
_MARKS_STOPPED = MINUTE  # a worker that waits still writes its marks
_ENOUGH_CLICKS = 500  # for the quality figures to be more than noise
_MOST_ENTROPY = 1.01  # a model whose features tell nothing is a hair over 1
_CLICKS_IN_BURSTS = (Cause.LATE_CLICKS, Cause.SLOW_CLICKS)  # with silences between
_MISSED_INTERVALS = 3
_CHECKPOINT_SLACK = 5 * MINUTE
_WEIGHTS_SLACK = 30 * MINUTE


class _Finding(NamedTuple):
    cause: Cause
    detail: str = ""
    since: int | None = None
    """A wall time, if the status tells it. Or else it is when the finding was first made."""


def review(status: Status) -> tuple[Trouble, ...]:
    """Return the troubles, the most urgent first. Those that the status has keep their start."""
    now = status.clock.now()
    began = {trouble.cause: trouble.since for trouble in status.troubles}
    troubles = [
        Trouble(cause, detail, began.get(cause, since or now))
        for cause, detail, since in list(_findings(status, now)) or [_Finding(Cause.HEALTHY)]
    ]
    return tuple(sorted(troubles, key=lambda trouble: -trouble.cause.level))


def current(status: Status) -> tuple[Trouble, ...]:
    """Return the status's troubles as of now. A process that hangs cannot say so itself."""
    if not status.troubles:
        return ()
    now = status.clock.now()
    if not status.alive:
        still_for = int((time.monotonic() - status.heartbeat) * SECOND)
        return (Trouble(Cause.STUCK, "", now - still_for),)
    cause, _, since = status.troubles[0]
    if cause is Cause.STARTING and now - since > _LONGEST_START:
        return (Trouble(Cause.DISCONNECTED, "the process is still starting", since),)
    return status.troubles


def time_allowed(interval: int, slack: int) -> int:
    """Return the time after which a snapshot that is due at every `interval` is overdue."""
    return _MISSED_INTERVALS * interval + slack


def _findings(status: Status, now: int) -> Iterator[_Finding]:
    """Yield what is wrong. Among equally urgent findings, a cause comes before its effects."""
    if status.phase in (Phase.STARTING, Phase.RESTORING, Phase.STOPPING):
        yield _Finding(Cause.STARTING, status.phase.meaning)
        return
    if status.phase is Phase.DISCONNECTED:
        yield _Finding(Cause.DISCONNECTED)
    else:
        publishing = status.weights and _publishing(status, status.weights)
        explains_silence = publishing and publishing.cause in _CLICKS_IN_BURSTS
        learning = None if explains_silence and status.silence else _learning(status, now)
        yield from filter(None, [publishing, learning, _checkpoints(status, now)])
        if status.weights and not (learning or publishing):
            yield from filter(None, [_waiting(status, status.weights, now)])
    headroom = status.retention_headroom_seconds
    if headroom is not None and headroom * SECOND < _LEAST_HEADROOM:
        yield _Finding(Cause.RETENTION, f"{max(headroom, 0) / 60:.0f} minutes are left")


def _learning(status: Status, now: int) -> _Finding | None:
    """Return why the newest traffic is not being learnt."""
    if status.silence:
        return _why_silent(status, status.silence, now)
    if status.impressions_came_at and now - status.impressions_came_at > _LONGEST_PAUSE:
        return _Finding(Cause.NO_TRAFFIC, since=status.impressions_came_at)
    if status.stalled_at and status.is_behind:
        return _Finding(Cause.STALLED, f"waiting for {status.stalled_at}")
    if status.left_out and status.left_out.reason == Cause.CONFIRMATIONS_LOST:
        return _Finding(Cause.CONFIRMATIONS_LOST, status.left_out.detail)
    if status.phase is Phase.SKIPPING:
        return _Finding(Cause.SKIPPING)
    if status.left_out and status.left_out.reason == Cause.OUTAGE:
        return _Finding(Cause.OUTAGE, status.left_out.detail)
    if status.phase is Phase.BACKFILLING or status.is_behind:
        delay = status.delay_seconds
        return _Finding(Cause.BEHIND, f"by {format_seconds(delay)}" if delay else "")
    return None


def _why_silent(status: Status, silence: Silence, now: int) -> _Finding:
    """Return what a silence means. It is a fault once a whole window has gone unanswered."""
    detail = f"waiting for {silence.place}"
    quiet_for = now - (status.impressions_came_at or now)
    if status.role == "train":
        if quiet_for > _MARKS_STOPPED:
            return _Finding(Cause.NO_WORKERS, detail)
        return _Finding(Cause.INPUT_SILENT, "the workers' progress lines say what they wait for")
    window = status.settings.join.window
    clicks_missed = silence.unanswered * _click_rate(status)
    if silence.unanswered_for >= window and clicks_missed >= _MISSED_CLICKS:
        return _Finding(Cause.INPUT_STOPPED, detail)
    is_quiet = quiet_for > min(window, _LONGEST_PAUSE)
    return _Finding(Cause.NO_TRAFFIC if is_quiet else Cause.INPUT_SILENT, detail)


def _click_rate(status: Status) -> float:
    """Return the share of all impressions so far that were clicked. With none, it is 1."""
    if not status.join:
        return 1
    impressions = status.join.impressions
    settled = sum(impressions.values()) - impressions["held"]
    return (impressions["positive"] + 1) / (settled + 1)


def _publishing(status: Status, weights: PublishStats) -> _Finding | None:
    """Return why what is learnt is not served, or should not be."""
    if weights.frozen:
        return _Finding(Cause.FROZEN, since=weights.published_at)
    if weights.cause and weights.cause.level is Level.CRITICAL:
        # A jump is given its time to be looked at, so it counts from when it was found.
        since = None if weights.cause is Cause.LABEL_SHIFT else weights.published_at
        return _Finding(weights.cause, weights.detail, since)
    if weights.shifted:
        names = [f"{field} = {value!r}" for field, value in weights.shifted.values() if field]
        return _Finding(Cause.LABEL_SHIFT, f"it has jumped for {', '.join(names) or 'a slice'}")
    return _quality(status)


def _quality(status: Status) -> _Finding | None:
    """Return that the model is worse than none, if it is."""
    quality = status.quality
    if not (quality and status.model):
        return None
    # Every model begins by guessing, and its first examples stay in the figures for a while.
    is_settled = status.model.examples >= 2 * quality.examples and quality.clicks >= _ENOUGH_CLICKS
    if is_settled and quality.normalized_entropy > _MOST_ENTROPY:
        detail = f"its normalised entropy is {quality.normalized_entropy:.3f}"
        return _Finding(Cause.WORSE_THAN_CONSTANT, detail)
    return None


def _waiting(status: Status, weights: PublishStats, now: int) -> _Finding | None:
    """Return what a trainer with no other trouble lacks for its next version."""
    if weights.published_at is None and weights.cause is not Cause.WORSE:
        return _Finding(Cause.WARMING_UP, weights.detail)
    if weights.cause:
        return _Finding(weights.cause, weights.detail, weights.published_at)
    allowed = time_allowed(status.settings.weights.interval, _WEIGHTS_SLACK)
    if weights.published_at and now - weights.published_at > allowed:
        return _Finding(Cause.NO_EXAMPLES, since=weights.published_at)
    return None


def _checkpoints(status: Status, now: int) -> _Finding | None:
    """Return that a trainer's checkpoint is overdue, if it is. Its own start counts as one."""
    if status.started_at is None:
        return None
    last = max(status.started_at, status.checkpoint.written_at if status.checkpoint else 0)
    allowed = time_allowed(status.settings.checkpoints.interval, _CHECKPOINT_SLACK)
    return _Finding(Cause.STALE_CHECKPOINT, since=last) if now - last > allowed else None
