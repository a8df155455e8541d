"""Operators' requests on the trainer's side, and the checks on the spans that they skip.

A `snapshots` command leaves its request in the checkpoints topic. The trainer applies it, and the
next checkpoint records that, so each applies once.
"""

import logging
from collections.abc import Callable, Sequence

from msgspec import structs

from stream_ftrl.batches import Span
from stream_ftrl.config.times import format_time
from stream_ftrl.errors import FencedError, SettingsError, StreamFtrlError, UnreachableError
from stream_ftrl.snapshots.manifests import CheckpointInfo, CheckpointManifest, Request

log = logging.getLogger(__name__)

_REMEMBERED_REFUSALS = 10


def format_span(span: Span) -> str:
    return "..".join(map(format_time, span))


def check_over(skips: Sequence[Span], now: int) -> None:
    """Refuse a skip that ends in the future."""
    for span in skips:
        if span.stop > now:
            raise SettingsError(
                f"the skip {format_span(span)} ends in the future, and nothing would be learnt "
                "until then. Pass --force if that is what you want."
            )


def overlaps_learnt(span: Span, info: CheckpointInfo) -> bool:
    """Whether a checkpoint has passed a part of the span that its own skips leave in."""
    if info.learnt_until is None or not info.examples:
        return False
    start = span.start
    for skip in sorted(info.skips):
        if skip.start <= start:
            start = max(start, skip.stop)
    return start < span.stop and start <= info.learnt_until


def check_unlearnt(skips: Sequence[Span], manifest: CheckpointManifest) -> None:
    """Refuse a skip of which the checkpoint has learnt a part, since it cannot be taken out."""
    watermark = manifest.info.learnt_until
    for span in skips:
        if watermark is not None and overlaps_learnt(span, manifest.info):
            raise StreamFtrlError(
                f"checkpoint {manifest.generation} has learnt up to {format_time(watermark)}, "
                f"which is past the start of {format_span(span)}. "
                "Choose one with an earlier clock."
            )


def without(skips: Sequence[Span], unwanted: Sequence[Span]) -> list[Span]:
    """Return the skips that none of these spans overlaps."""
    left = [s for s in skips if not any(s.start < u.stop and u.start < s.stop for u in unwanted)]
    if len(left) == len(skips):
        raise StreamFtrlError("no skip overlaps that span. `snapshots show` lists them.")
    return left


class Requests:
    """Which requests wait, which are done, and why some were refused."""

    def __init__(self, done: int = 0) -> None:
        """Those before the offset `done` have been applied."""
        self._done = self._read = done
        self._refusals: dict[int, str] = {}
        self.waiting: dict[int, Request | None] = {}

    def receive(self, found: tuple[dict[int, Request | None], int]) -> None:
        """Take the new requests by their offsets, and the offset that was read to."""
        self.waiting, self._read = found
        if not self.waiting:
            self._done = self._read

    def apply(self, obey: Callable[[Request], None]) -> None:
        """Obey each waiting request, and remember the reason if one is refused."""
        for offset, request in self.waiting.items():
            try:
                if request is None:
                    raise StreamFtrlError("the running release does not understand it.")
                log.info("applying the request to %s", request.action)
                obey(request)
            except (FencedError, UnreachableError):
                raise
            except StreamFtrlError as error:
                log.error("a request was refused: %s", error)
                self._refusals[offset] = str(error)
        self.receive(({}, self._read))

    def recorded_in(self, info: CheckpointInfo) -> CheckpointInfo:
        """Return a checkpoint's info with the answers that `snapshots` commands wait for."""
        refusals = dict(list(self._refusals.items())[-_REMEMBERED_REFUSALS:])
        return structs.replace(info, requests_done=self._done, refusals=refusals)
