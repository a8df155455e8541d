import time

from stream_ftrl.commands import options, passes


def replay(
    config: options.ConfigFile,
    overrides: options.Overrides = None,
    start: options.From = None,
    stop: options.To = None,
    impressions: options.ImpressionsFile = None,
    clicks: options.ClicksFile = None,
    only_if: options.OnlyIfFile = None,
    examples: options.FromExamples = False,
    flush: options.Flush = False,
    skips: options.Skips = None,
    force: options.Force = False,
    served: options.Served = True,
    fork_from: options.ForkFrom = None,
    report: passes.ReportFile = None,
    predictions: passes.PredictionsFile = None,
    weights_out: passes.WeightsFile = None,
    plot: passes.PlotFile = None,
    fields_plot: passes.FieldsPlotFile = None,
    name: passes.SaveAs = None,
) -> None:
    """Learn from a span of the topics, or from files, and report."""
    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.monitoring import logs
    from stream_ftrl.offline.inputs import LogSpan
    from stream_ftrl.offline.passes import PassOutputs, replay_log

    settings, started = load_settings(config, overrides), time.monotonic()
    logs.configure(settings.logs)
    passes.reuse_freed_memory()
    span = LogSpan(
        start=start,
        stop=stop,
        impressions=impressions or (),
        clicks=clicks or (),
        only_if=only_if or (),
        examples=examples,
        flush=flush,
        skips=skips or (),
        force=force,
    )
    outputs = PassOutputs(report, predictions, weights_out, plot, fields_plot, name, config)
    command = f"train --set examples.topic={settings.topic('examples')}" if examples else "run"
    passes.conclude(replay_log(settings, span, served, fork_from, outputs), started, name, command)
