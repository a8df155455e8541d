"""Runs the routes on Uvicorn. The port opens only once there are weights and compiled kernels.

With workers, only the supervisor reads a topic or a file. It stores each version in a temporary
folder, from which they map it.

A server that listens beyond loopback needs a bearer token, or else `--no-token`.
"""

import gc
import logging
import math
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import uvicorn
from starlette.applications import Starlette
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from stream_ftrl.batches import Blobs
from stream_ftrl.config.experiment import ExperimentSettings
from stream_ftrl.config.loading import load_settings
from stream_ftrl.config.settings import LogSettings, Settings
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.listing import fields_at
from stream_ftrl.metrics import logs
from stream_ftrl.serving import exploration, uncertainty
from stream_ftrl.serving.arms import Arms
from stream_ftrl.serving.chooser import decide
from stream_ftrl.serving.http.connection import IDLE_SECONDS, Connection, listen
from stream_ftrl.serving.http.metrics import SHARED_FOLDER, ServerMetrics
from stream_ftrl.serving.http.routes import Guards, Routes
from stream_ftrl.serving.source import FollowingSource, MappedSource, ModelSource, store_mapped
from stream_ftrl.snapshots.weights.file import Version, read_weights

log = logging.getLogger(__name__)

TOKEN = "STREAM_FTRL_TOKEN"
_ORDERS = "STREAM_FTRL_WORKER_ORDERS"
_DRAIN_SECONDS = 20


def token() -> str:
    """Empty if none is set. A secret made from a file ends in a newline, which no header can."""
    if TOKEN not in os.environ:
        return ""
    if not (text := os.environ[TOKEN].strip()):
        raise SettingsError(f"{TOKEN} is empty. Give it a value, or unset it.")
    if not text.isprintable():
        raise SettingsError(f"{TOKEN} must be one line of printable characters.")
    return text


def check_access(host: str, no_token: bool) -> None:
    if token() and no_token:
        raise SettingsError(f"give either {TOKEN} or --no-token")
    if not (token() or no_token or _is_loopback(host)):
        raise SettingsError(
            f"--host {host} would answer anyone who can reach it. Set {TOKEN}, "
            "or pass --no-token if something else keeps strangers out."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Model(msgspec.Struct):
    name: str | None
    """None for the name in the settings, or else that of the file."""
    file: str
    follows: bool
    """Whether the file holds settings, and not weights."""


class Plan(msgspec.Struct):
    models: list[Model]
    score: str | None
    uniform: float
    experiment: dict[str, Any]
    """The section of the settings, as plain data."""
    overrides: list[str]
    max_body_bytes: int
    max_candidates: int

    def origins(self) -> dict[str, Settings | Path]:
        """Where each model comes from, by its name."""
        origins: dict[str, Settings | Path] = {}
        for model in self.models:
            path = Path(model.file)
            settings = load_settings(path, self.overrides) if model.follows else None
            if (name := model.name or (settings.name if settings else path.stem)) in origins:
                raise SettingsError(f"two models are named {name!r}")
            origins[name] = settings or path
        return origins

    def arms(self, models: Iterable[str]) -> Arms:
        """Return the arms over these models, or refuse a wrong formula or experiment."""
        return Arms(ExperimentSettings.model_validate(self.experiment), self.score, list(models))

    def application(
        self, sources: Mapping[str, ModelSource], arms: Arms, labels: dict[str, str]
    ) -> Starlette:
        guards = Guards(token(), self.max_body_bytes, self.max_candidates)
        gc.freeze()  # a walk through all of Numba would stall a request
        sys.setswitchinterval(0.0005)
        return Routes(sources, arms, self.uniform, guards, ServerMetrics(labels)).application()


def metric_labels(origins: Mapping[str, Settings | Path]) -> dict[str, str]:
    """Return each model's label in the metrics: its trainer's name, or for a file its own.

    A file never takes a followed model's label, or that model would seem to be behind.
    """
    followed = {name: each.name for name, each in origins.items() if isinstance(each, Settings)}
    return {
        name: followed.get(name, f"{name} (file)" if name in followed.values() else name)
        for name in origins
    }


class _Orders(msgspec.Struct):
    """All that a worker needs to know. It travels to them in the environment."""

    plan: Plan
    paths: dict[str, str]
    """Where each model is stored, by its name."""
    labels: dict[str, str]
    folder: str
    logs: str


def serve(plan: Plan, host: str, port: int, workers: int) -> None:
    """Whatever is wrong is refused before any wait for weights."""
    # Uvicorn drains, and then passes the signal on to this handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    origins = plan.origins()
    arms = plan.arms(origins)
    labels = metric_labels(origins)
    followed = (each.logs for each in origins.values() if isinstance(each, Settings))
    logs.configure(log_settings := next(followed, LogSettings()))
    if numbers := dict.fromkeys(name for formula in arms.formulas for name in formula.numbers):
        log.info("the score takes %s from each request", ", ".join(numbers))
    for arm in arms.arms:
        log.info("the arm %r chooses by %r", arm.name, arm.formula.text)
    with ExitStack() as stack:
        paths = {}
        if workers > 1:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="stream-ftrl-")))
            (weights := folder / "weights").mkdir()
            paths = {name: str(weights / str(index)) for index, name in enumerate(origins)}
            orders = _Orders(plan, paths, labels, str(weights), log_settings.model_dump_json())
        files_first = sorted(origins, key=lambda name: isinstance(origins[name], Settings))
        opened = {
            name: stack.enter_context(closing(_open(origins[name], paths.get(name))))
            for name in files_first
        }
        sources = {name: opened[name] for name in origins}
        _warm_up(sources, arms)  # workers then find the kernels compiled
        listener = stack.enter_context(listen(host, port))
        config = uvicorn.Config(
            f"{__name__}:worker"
            if workers > 1
            else lambda: plan.application(sources, arms, labels),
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
        os.environ |= {SHARED_FOLDER: str(folder), _ORDERS: msgspec.json.encode(orders).decode()}
        (supervisor := Multiprocess(config, sockets=[listener])).run()
        if any(each.exitcode == STARTUP_FAILURE for each in supervisor.processes):
            raise StreamFtrlError("a worker could not start.")


def worker() -> Starlette:
    orders = msgspec.json.decode(os.environ[_ORDERS], type=_Orders)
    threading.Thread(target=_end_with_supervisor, args=[orders.folder], daemon=True).start()
    logs.configure(LogSettings.model_validate_json(orders.logs))
    try:
        sources = {name: MappedSource(Path(path)) for name, path in orders.paths.items()}
    except OSError as error:
        log.error("cannot map the weights: %s", error)
        sys.exit(STARTUP_FAILURE)  # ends the server, whose port would accept and never answer
    arms = orders.plan.arms(sources)
    _warm_up(sources, arms)
    return orders.plan.application(sources, arms, orders.labels)


def _end_with_supervisor(weights_folder: str) -> None:
    """Even with one that was killed, and so could neither tell its workers nor clear up."""
    if supervisor := multiprocessing.parent_process():
        supervisor.join()
        shutil.rmtree(weights_folder, ignore_errors=True)
        os.kill(os.getpid(), signal.SIGTERM)


def _open(origin: Settings | Path, shared_path: str | None) -> ModelSource:
    def keep(version: Version) -> Version:
        try:
            return store_mapped(version, Path(shared_path)) if shared_path else version
        except OSError as error:
            raise StreamFtrlError(
                f"cannot write {shared_path} for the workers: {error.strerror}. "
                "Set TMPDIR to a folder with room for the weights twice."
            ) from error

    if isinstance(origin, Path):
        return ModelSource(keep(read_weights(origin)))
    topic = origin.topic("weights")
    log.info("waiting for weights in %s. A first start then compiles for a while.", topic)
    return FollowingSource(topic, origin.client, math.inf, keep)


def _warm_up(sources: Mapping[str, ModelSource], arms: Arms) -> None:
    """Score valid and malformed events once, so that no request compiles a kernel."""
    models = {name: source.model for name, source in sources.items()}
    for formula in arms.formulas:
        decide(formula, models, Blobs.of([b"{}", b"[]", b"{}"]), 1, True, None, 0.0)
    for model in models.values():
        model.score_logged(b"{}")
        model.prepare()
    dict(fields_at(rb'{"\n": 0}'))  # an escape, as a sampled event may have
    exploration.prepare_sampling()
    uncertainty.prepare_uncertainty()
    arms.prepare()
