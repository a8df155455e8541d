"""One file a command: wiring, signals and exit codes."""
