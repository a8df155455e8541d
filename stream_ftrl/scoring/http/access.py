"""Who may ask the server."""

import os
from ipaddress import ip_address

from stream_ftrl.errors import SettingsError

TOKEN = "STREAM_FTRL_TOKEN"


def token() -> str:
    """Empty if none is set. A secret made from a file ends in a newline, which no header can."""
    if TOKEN not in os.environ:
        return ""
    if not (text := os.environ[TOKEN].strip()):
        raise SettingsError(f"{TOKEN} is empty. Give it a value, or unset it.")
    if not text.isprintable():
        raise SettingsError(f"{TOKEN} must be one line of printable characters.")
    return text


def check_access(host: str, no_token: bool) -> None:
    if token() and no_token:
        raise SettingsError(f"give either {TOKEN} or --no-token")
    if not (token() or no_token or _is_loopback(host)):
        raise SettingsError(
            f"--host {host} would answer anyone who can reach it. Set {TOKEN}, "
            "or pass --no-token if something else keeps strangers out."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
