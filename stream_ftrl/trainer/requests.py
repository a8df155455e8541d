"""Operators' requests on the trainer's side. A checkpoint marks them done, so each applies once."""

import logging
from collections.abc import Callable, Sequence

from msgspec import structs

from stream_ftrl.batches import Span
from stream_ftrl.config.times import format_time
from stream_ftrl.errors import FencedError, SettingsError, StreamFtrlError, UnreachableError
from stream_ftrl.snapshots.manifests import CheckpointInfo, CheckpointManifest, Request

log = logging.getLogger(__name__)

# MERGED: The checks on spans that an operator wants left out.


def format_span(span: Span) -> str:
    return "..".join(map(format_time, span))


def check_over(skips: Sequence[Span], now: int) -> None:
    for span in skips:
        if span.stop > now:
            raise SettingsError(
                f"the skip {format_span(span)} ends in the future, and nothing would be learnt "
                "until then. Pass --force if that is what you want."
            )


def check_unlearnt(skips: Sequence[Span], manifest: CheckpointManifest) -> None:
    """Going back to a checkpoint cannot take out what it holds."""
    watermark, left_out = manifest.info.learnt_until, manifest.info.skips
    if watermark is None or not manifest.info.examples:
        return
    for span in skips:
        learnt = Span(span.start, min(span.stop, watermark + 1))
        covered = any(old.start <= learnt.start and learnt.stop <= old.stop for old in left_out)
        if span.start <= watermark and not covered:
            raise StreamFtrlError(
                f"checkpoint {manifest.generation} has learnt up to {format_time(watermark)}, which is "
                f"past the start of {format_span(span)}. Choose one with an earlier clock."
            )


def without(skips: Sequence[Span], unwanted: Sequence[Span]) -> list[Span]:
    """The skips that none of these spans overlaps."""
    left = [s for s in skips if not any(s.start < u.stop and u.start < s.stop for u in unwanted)]
    if len(left) == len(skips):
        raise StreamFtrlError("no skip overlaps that span. `snapshots show` lists them.")
    return left


_REMEMBERED_REFUSALS = 10


class Requests:
    def __init__(self, done: int = 0) -> None:
        """Those before the offset `done` have been applied."""
        self._done = self._read = done
        self._refusals: dict[int, str] = {}
        self.waiting: dict[int, Request | None] = {}

    def receive(self, found: tuple[dict[int, Request | None], int]) -> None:
        self.waiting, self._read = found
        if not self.waiting:
            self._done = self._read

    def apply(self, obey: Callable[[Request], None]) -> None:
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
        refusals = dict(list(self._refusals.items())[-_REMEMBERED_REFUSALS:])
        return structs.replace(info, requests_done=self._done, refusals=refusals)
