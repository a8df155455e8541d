"""Runs the routes on Uvicorn. The port opens only once there are weights and compiled kernels."""

import gc
import logging
import math
import os
import signal
import socket
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import uvicorn
from starlette.applications import Starlette
from uvicorn.supervisors import Multiprocess

from stream_ftrl.batches import Blobs
from stream_ftrl.config.loading import load_settings
from stream_ftrl.config.monitoring import LogSettings
from stream_ftrl.events.faults import Fault
from stream_ftrl.events.listing import fields_at
from stream_ftrl.monitoring import logs
from stream_ftrl.scoring.http.access import token
from stream_ftrl.scoring.http.metrics import SHARED_FOLDER
from stream_ftrl.scoring.http.routes import Guards, Routes
from stream_ftrl.scoring.source import FollowingSource, ModelSource
from stream_ftrl.weights.file import read_weights

log = logging.getLogger(__name__)

_PLAN = "STREAM_FTRL_SERVE_PLAN"
_DRAIN_SECONDS = 20


class Plan(msgspec.Struct):
    """All that a worker needs to know. It travels to them in the environment."""

    weights: str | None
    config: str | None
    overrides: list[str]
    max_body_bytes: int
    max_candidates: int

    def open(self) -> tuple[ModelSource, str]:
        """A source that is ready, and the model's name."""
        if self.config:
            settings = load_settings(Path(self.config), self.overrides)
            logs.configure(settings.logs)
            log.info(
                "waiting for weights in %s. A first start then compiles for a while.",
                settings.topic("weights"),
            )
            source: ModelSource = FollowingSource(
                settings.topic("weights"), settings.client, math.inf
            )
            name = settings.name
        else:
            logs.configure(LogSettings())
            path = Path(self.weights or "")
            source, name = ModelSource(read_weights(path)), path.stem
        model = source.model
        model.rank(Blobs.of([b"{}", b"[]", b"{}"]))  # with faults, so no request compiles a kernel
        model.rank_logged(b"{}")
        model.cause(Fault.MISSING_FEATURES, b"{}")
        dict(fields_at(rb'{"\n": 0}'))  # an escape, as a sampled event may have
        return source, name

    def application(self, source: ModelSource, name: str) -> Starlette:
        guards = Guards(token(), self.max_body_bytes, self.max_candidates)
        gc.freeze()  # a walk through all of Numba would stall a request
        sys.setswitchinterval(0.0005)
        return Routes(source, name, guards).application()


def serve(plan: Plan, host: str, port: int, workers: int) -> None:
    # Uvicorn drains, and then passes the signal on to this handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    source, name = plan.open()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        closing(source),
        socket.create_server((host, port), family=family, backlog=2048) as listener,
    ):
        config = uvicorn.Config(
            f"{__name__}:worker" if workers > 1 else lambda: plan.application(source, name),
            factory=True,
            workers=workers,
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
            timeout_worker_healthcheck=60,
        )
        log.info("serving http://%s:%d/v1/rank", host, listener.getsockname()[1])
        if workers == 1:
            uvicorn.Server(config).run([listener])
            return
        source.close()
        with TemporaryDirectory(prefix="stream-ftrl-") as folder:
            os.environ |= {SHARED_FOLDER: folder, _PLAN: msgspec.json.encode(plan).decode()}
            Multiprocess(config, sockets=[listener]).run()


def worker() -> Starlette:
    plan = msgspec.json.decode(os.environ[_PLAN], type=Plan)
    return plan.application(*plan.open())
