"""Runs the routes on Uvicorn. The port opens only once there are weights and compiled kernels."""

import gc
import logging
import math
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import uvicorn
from starlette.applications import Starlette
from uvicorn.supervisors import Multiprocess

from stream_ftrl.batches import Blobs
from stream_ftrl.config.loading import load_settings
from stream_ftrl.config.monitoring import LogSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.faults import Fault
from stream_ftrl.events.listing import fields_at
from stream_ftrl.monitoring import logs
from stream_ftrl.scoring import thompson, uncertainty
from stream_ftrl.scoring.chooser import decide
from stream_ftrl.scoring.formula import Formula
from stream_ftrl.scoring.http.access import token
from stream_ftrl.scoring.http.connection import IDLE_SECONDS, Connection, listen
from stream_ftrl.scoring.http.metrics import SHARED_FOLDER
from stream_ftrl.scoring.http.routes import Guards, Routes
from stream_ftrl.scoring.source import FollowingSource, ModelSource
from stream_ftrl.weights.file import read_weights

log = logging.getLogger(__name__)

_PLAN = "STREAM_FTRL_SERVE_PLAN"
_DRAIN_SECONDS = 20


class Model(msgspec.Struct):
    name: str | None
    """None for the name in the settings, or else that of the file."""
    file: str
    follows: bool
    """Whether the file holds settings, and not weights."""


class Plan(msgspec.Struct):
    """All that a worker needs to know. It travels to them in the environment."""

    models: list[Model]
    score: str | None
    overrides: list[str]
    max_body_bytes: int
    max_candidates: int

    def open(self, stack: ExitStack) -> tuple[dict[str, ModelSource], Formula]:
        """Sources that are ready. Whatever is wrong is refused before any wait for weights."""
        origins: dict[str, Settings | Path] = {}
        for model in self.models:
            path = Path(model.file)
            settings = load_settings(path, self.overrides) if model.follows else None
            if (name := model.name or (settings.name if settings else path.stem)) in origins:
                raise SettingsError(f"two models are named {name!r}")
            origins[name] = settings or path
        formula = Formula(self.score, list(origins))
        followed = (each.logs for each in origins.values() if isinstance(each, Settings))
        logs.configure(next(followed, LogSettings()))
        if formula.numbers:
            log.info("the score takes %s from each request", ", ".join(formula.numbers))
        files_first = sorted(origins, key=lambda name: isinstance(origins[name], Settings))
        opened = {name: stack.enter_context(closing(_open(origins[name]))) for name in files_first}
        sources = {name: opened[name] for name in origins}
        self._warm_up(sources, formula)
        return sources, formula

    def _warm_up(self, sources: dict[str, ModelSource], formula: Formula) -> None:
        """With faults too, so that no request compiles a kernel."""
        models = {name: source.model for name, source in sources.items()}
        decide(formula, models, Blobs.of([b"{}", b"[]", b"{}"]), 1, True, None)
        for model in models.values():
            model.rank_logged(b"{}")
            model.cause(Fault.MISSING_FEATURES, b"{}")
        dict(fields_at(rb'{"\n": 0}'))  # an escape, as a sampled event may have
        thompson.prepare()
        uncertainty.prepare()

    def application(self, sources: dict[str, ModelSource], formula: Formula) -> Starlette:
        guards = Guards(token(), self.max_body_bytes, self.max_candidates)
        gc.freeze()  # a walk through all of Numba would stall a request
        sys.setswitchinterval(0.0005)
        return Routes(sources, formula, guards).application()


def _open(origin: Settings | Path) -> ModelSource:
    if isinstance(origin, Path):
        return ModelSource(read_weights(origin))
    topic = origin.topic("weights")
    log.info("waiting for weights in %s. A first start then compiles for a while.", topic)
    return FollowingSource(topic, origin.client, math.inf)


def serve(plan: Plan, host: str, port: int, workers: int) -> None:
    # Uvicorn drains, and then passes the signal on to this handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        opened = plan.open(following := stack.enter_context(ExitStack()))
        listener = stack.enter_context(listen(host, port))
        config = uvicorn.Config(
            f"{__name__}:worker" if workers > 1 else lambda: plan.application(*opened),
            factory=True,
            workers=workers,
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            http=Connection,
            ws="none",
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
            timeout_worker_healthcheck=60,
        )
        log.info("serving http://%s:%d/v1/rank", host, listener.getsockname()[1])
        if workers == 1:
            uvicorn.Server(config).run([listener])
            return
        following.close()
        with TemporaryDirectory(prefix="stream-ftrl-") as folder:
            os.environ |= {SHARED_FOLDER: folder, _PLAN: msgspec.json.encode(plan).decode()}
            Multiprocess(config, sockets=[listener]).run()


def _end_with_supervisor() -> None:
    """Even one that was killed, and so could not say."""
    if supervisor := multiprocessing.parent_process():
        supervisor.join()
        os.kill(os.getpid(), signal.SIGTERM)


def worker() -> Starlette:
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    plan = msgspec.json.decode(os.environ[_PLAN], type=Plan)
    return plan.application(*plan.open(ExitStack()))
