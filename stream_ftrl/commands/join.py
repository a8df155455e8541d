from contextlib import nullcontext

from stream_ftrl.commands.options import AcceptGap, ConfigFile, From, Overrides


def join(
    config: ConfigFile,
    overrides: Overrides = None,
    start: From = None,
    accept_gap: AcceptGap = False,
) -> None:
    """Be one of any number of workers that write examples for `train`."""
    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.config.times import parse_bounds, wall_time
    from stream_ftrl.monitoring.service import service
    from stream_ftrl.workers.early import making_early_examples
    from stream_ftrl.workers.worker import Worker

    settings, span = load_settings(config, overrides), parse_bounds(start, None, wall_time())
    with service(settings, "join") as (holder, stop):
        worker = Worker(settings, span.start, accept_gap, holder)
        with (
            making_early_examples(settings, span.start) if settings.fresh.enabled else nullcontext()
        ):
            worker.run(stop)
