"""Text that comes from the system, in the locale's encoding."""

import sys

from stream_ftrl.errors import SettingsError


def check_encoding(text: str, what: str) -> None:
    """Python keeps bytes that it cannot decode as surrogates, which match no name in UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SettingsError(
            f"{what} is not {sys.getfilesystemencoding()} text, as the locale says it should be. "
            "Spell it in UTF-8, and set PYTHONUTF8=1."
        ) from None
