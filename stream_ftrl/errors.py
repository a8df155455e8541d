"""Failures that a user can act on. The command line prints them without a traceback."""


class StreamFtrlError(Exception):
    """Any such failure. The message names the cause and, where there is one, the fix."""

    exit_code = 1


class SettingsError(StreamFtrlError):
    """A setting or an argument is wrong."""

    exit_code = 2


class NewerFormatError(StreamFtrlError):
    """Something was stored by a later release, in a format that this one cannot read."""

    def __init__(self, what: str, found: int, known: int) -> None:
        super().__init__(
            f"found {what} in format {found}, and this release reads up to format {known}. "
            "Upgrade stream-ftrl."
        )


class DamagedError(StreamFtrlError):
    """Stored bytes are not what was written."""


class UnreachableError(StreamFtrlError):
    """No broker answers. Trying again later may help."""


class RegistryAwayError(StreamFtrlError):
    """The Schema Registry does not answer. No record is to blame, and trying again may help."""

    def __init__(self, message: str, at_start: bool) -> None:
        super().__init__(message)
        self.at_start = at_start
        """Whether it has never answered, so that the settings may be wrong."""


class FencedError(StreamFtrlError):
    """A newer writer has taken over this model's name."""

    exit_code = 3


class GapError(StreamFtrlError):
    """The input no longer holds the records that a checkpoint continues from."""

    exit_code = 4

    def __init__(self, gap: str) -> None:
        super().__init__(f"{gap}. Pass --accept-gap to keep the model and go on with what is left.")
        self.gap = gap
