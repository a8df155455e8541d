"""Checks arguments and paths, which come from the system in the locale's encoding."""

import sys

from stream_ftrl.errors import SettingsError


def check_encoding(text: str, what: str) -> None:
    """Refuse text that the locale could not decode. The message calls it `what`.

    Python keeps such bytes as surrogates, which would match no name in UTF-8.
    """
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SettingsError(
            f"{what} is not {sys.getfilesystemencoding()} text, as the locale says it should be. "
            "Spell it in UTF-8, and set PYTHONUTF8=1."
        ) from None
