"""Failures that a user can act on. The command line prints them without a traceback."""


class StreamFtrlError(Exception):
    """The message names the cause and, where there is one, the fix."""

    exit_code = 1


class SettingsError(StreamFtrlError):
    """A setting or an argument is wrong."""

    exit_code = 2


class FencedError(StreamFtrlError):
    """A newer writer has taken over this model's name."""

    exit_code = 3
