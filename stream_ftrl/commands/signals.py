"""Ends a command that has nothing to save, so that it leaves no file behind."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Ctrl-C and SIGTERM unwind the stack, and exit with the code that a shell would give."""
    received = []

    def handle(number: int, _frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:  # DuckDB and Numba turn the exception into ones of their own
            raise SystemExit(128 + received[0]) from None
