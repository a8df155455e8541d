"""The commands that a page of the docs shows."""

import re
import shlex

_COMMAND = r"^(?:stream-ftrl|curl) (?:'[^']*'|\\\n|[^\n'&])*"


def commands_of(page):
    """Each `stream-ftrl` and `curl` that starts a line, as its words."""
    shell = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    found = re.findall(_COMMAND, shell, re.MULTILINE)
    return [shlex.split(command.replace("\\\n", " "), comments=True) for command in found]
