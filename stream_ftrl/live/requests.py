"""Operators' requests on the trainer's side. A checkpoint marks them done, so each applies once."""

import logging
from collections.abc import Callable

from msgspec import structs

from stream_ftrl.errors import FencedError, StreamFtrlError
from stream_ftrl.kafka.failures import UnreachableError
from stream_ftrl.store.manifests import CheckpointInfo, Request

log = logging.getLogger(__name__)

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
