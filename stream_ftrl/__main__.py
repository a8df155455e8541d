"""`python -m stream_ftrl` is the `stream-ftrl` command."""

from stream_ftrl.cli import main

main()
