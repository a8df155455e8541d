from pathlib import Path
from time import monotonic
from typing import Annotated

import typer

from stream_ftrl.commands import options, passes
from stream_ftrl.commands.signals import exit_on_signals

_TABLES = "Parquet, CSV, TSV or JSON Lines (or .gz, .zst): files, globs or folders."


@exit_on_signals()
def fit(
    config: options.ConfigFile,
    tables: Annotated[list[Path], typer.Argument(metavar="TABLE...", help=_TABLES)],
    label: Annotated[str, typer.Option(metavar="COLUMN", help="The column of 0 and 1.")],
    time: options.TimeColumn = None,
    request: options.RequestColumn = None,
    overrides: options.Overrides = None,
    served: options.Served = True,
    report: passes.ReportFile = None,
    predictions: passes.PredictionsFile = None,
    weights_out: passes.WeightsFile = None,
    plot: passes.PlotFile = None,
    fields_plot: passes.FieldsPlotFile = None,
    name: passes.SaveAs = None,
) -> None:
    """Learn from a table of labelled rows, and report."""
    from stream_ftrl.config.loading import load_settings
    from stream_ftrl.monitoring import logs
    from stream_ftrl.offline.inputs import TableRows
    from stream_ftrl.offline.passes import PassOutputs, fit_table

    settings, started = load_settings(config, overrides), monotonic()
    logs.configure(settings.logs)
    passes.reuse_freed_memory()
    outputs = PassOutputs(report, predictions, weights_out, plot, fields_plot, name, config)
    rows = TableRows(tables, label, time, request)
    passes.conclude(fit_table(settings, rows, served, outputs), started, name)
