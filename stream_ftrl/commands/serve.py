from importlib.util import find_spec
from typing import Annotated

import typer

from stream_ftrl.commands import options
from stream_ftrl.errors import SettingsError
from stream_ftrl.scoring.http.access import check_access


def serve(
    weights: options.WeightsFile = None,
    config: options.FollowedConfig = None,
    overrides: options.Overrides = None,
    host: Annotated[str, typer.Option(help="In a container, use 0.0.0.0.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8080,
    no_token: Annotated[
        bool, typer.Option("--no-token", help="Answer anyone, even off loopback.")
    ] = False,
    workers: Annotated[int, typer.Option(min=1, help="Processes, each with its own weights.")] = 1,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="Of a request's body.")] = 2**20,
    max_candidates: Annotated[int, typer.Option(min=1, help="In a request.")] = 2000,
) -> None:
    """Rank candidates over HTTP. Off loopback, it needs a bearer token in STREAM_FTRL_TOKEN."""
    if bool(weights) == bool(config):
        raise SettingsError("give either --weights FILE or -c FILE")
    check_access(host, no_token)
    if not (find_spec("uvicorn") and find_spec("starlette")):
        raise SettingsError("serve needs its extra: pip install 'stream-ftrl[serve]'")
    from stream_ftrl.scoring.http import launch

    file, settings = (str(path) if path else None for path in (weights, config))
    plan = launch.Plan(file, settings, overrides or [], max_body_bytes, max_candidates)
    launch.serve(plan, host, port, workers)
