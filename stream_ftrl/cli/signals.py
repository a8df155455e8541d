"""How Ctrl-C and SIGTERM end a command: quietly, with no file left behind, and a shell's code.

A command that has something to save, such as `run`, puts its own handlers over these.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_KILLED_BY_SIGNAL = 128  # a shell's exit code is this plus the signal's number
_RESEND_SECONDS = 0.01


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Make a signal unwind the stack, and then exit."""
    received = []
    report_unraisable = sys.unraisablehook

    def handle(number: int, _frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    def resend(unraisable: Any) -> None:
        """Repeat a signal that came in a finaliser or a callback of LLVM's, which cannot raise."""
        if not received:
            report_unraisable(unraisable)
        elif unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(_RESEND_SECONDS, signal.raise_signal, received[:1]).start()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    sys.unraisablehook = resend
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:  # Numba and imports turn the exception into ones of their own
            raise SystemExit(_KILLED_BY_SIGNAL + received[0]) from None
        sys.unraisablehook = report_unraisable
