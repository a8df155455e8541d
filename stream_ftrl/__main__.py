"""Where the `stream-ftrl` command and `python -m stream_ftrl` begin."""

import os
import signal

# Before any slow import. While they load, and while Python shuts down, there is nothing to undo.
signal.signal(signal.SIGINT, lambda number, _frame: os._exit(128 + number))

from stream_ftrl.cli import main  # noqa: E402

if __name__ == "__main__":
    main()
