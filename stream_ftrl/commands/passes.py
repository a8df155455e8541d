"""The flags, and the first and last steps, that `fit` and `replay` share."""

import ctypes
import platform
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_ftrl.commands.options import output

if TYPE_CHECKING:
    from stream_ftrl.offline.passes import FinishedPass

ReportFile = Annotated[Path | None, output("--report", "Write counts and quality as JSON.")]
PredictionsFile = Annotated[Path | None, output("--predictions", "Write them as JSON Lines.")]
WeightsFile = Annotated[Path | None, output("--weights-out", "Write a file to score with.")]
PlotFile = Annotated[Path | None, output("--plot", "Draw the learning curve.")]
FieldsPlotFile = Annotated[Path | None, output("--fields-plot", "Draw which fields matter.")]
SaveAs = Annotated[
    str | None, typer.Option("--as", metavar="NAME", help="Save a new model for `run`.")
]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_freed_memory() -> None:
    """glibc would give each batch's memory back to the system, which zeroes it for the next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**27)


def conclude(done: "FinishedPass", started: float, name: str | None, command: str = "run") -> None:
    from stream_ftrl.monitoring import terminal

    terminal.print_summary(done.status, done.digest, time.monotonic() - started)
    if name:
        done.save()
        print(f"Saved. Continue with: stream-ftrl {command} -c YOUR_SETTINGS --set name={name}")
