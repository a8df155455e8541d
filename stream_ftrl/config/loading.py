"""Turns a YAML file, the environment and `--set` into checked settings.

The file is parsed into plain data whose scalars are all text. Each `--set KEY=VALUE` replaces a
branch of it, `${VAR}` is substituted, and pydantic gives the values their types and checks them.
Whatever goes wrong becomes a `SettingsError` that names the line or the key, and never quotes
what may be a password.
"""

import difflib
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

import yaml
from pydantic import BaseModel, ValidationError

from stream_ftrl.config.settings import CLIENT_SECTIONS, Settings
from stream_ftrl.errors import SettingsError

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")  # ${NAME} or ${NAME:-default}

# What comes with text that is copied from a web page or a word processor.
_WIDE_AND_THIN_SPACES = "".join(map(chr, range(0x2000, 0x200B)))
_TO_PLAIN_SPACES = str.maketrans(
    dict.fromkeys("\xa0\u1680\u202f\u205f\u3000" + _WIDE_AND_THIN_SPACES, " ")
)
_INVISIBLE = re.compile("[\xad\u200b\u200e\u200f\u2060\ufeff]")
_CURLY_QUOTES = ("\u201c", "\u201d", "\u201e", "\u2018", "\u2019")
_AROUND_LINE_BREAK = re.compile(r"\s*[\r\n]\s*")

# Limits on a document with its aliases followed, far above what any settings need.
_MOST_NODES = 200_000
_DEEPEST = 32
_TOO_DEEP = f"it refers to itself, or is nested more than {_DEEPEST} deep"


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to type: YAML would misread `no` or a PIN `007`."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        """Build the document, unless an alias leads into itself or multiplies without end."""
        waiting = [(node, 0)]
        for _ in range(_MOST_NODES):
            if not waiting:
                return super().construct_document(node)
            inner, depth = waiting.pop()
            if depth > _DEEPEST:
                raise yaml.MarkedYAMLError(problem=_TOO_DEEP, problem_mark=inner.start_mark)
            if isinstance(inner, yaml.MappingNode):
                waiting += [(part, depth + 1) for pair in inner.value for part in pair]
            elif isinstance(inner, yaml.SequenceNode):
                waiting += [(part, depth + 1) for part in inner.value]
        raise yaml.MarkedYAMLError(problem=f"with its aliases it has over {_MOST_NODES:,} values")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Build a mapping, and refuse a key that is set twice. PyYAML would keep the last."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{key.value!r} is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_settings(path: Path, overrides: Sequence[str] | None = None) -> Settings:
    """Read and check a settings file, with `KEY=VALUE` overrides applied."""
    try:
        tree = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    if not isinstance(tree, dict):
        raise SettingsError(f"{path} must hold settings as `key: value` lines")
    return build_settings(tree, overrides)


def build_settings(tree: Mapping[str, Any], overrides: Sequence[str] | None = None) -> Settings:
    """Check plain data as settings, with `KEY=VALUE` overrides and `${VAR:-default}` applied."""
    # A section whose lines are all commented out reads as null.
    tree = {key: value for key, value in tree.items() if value is not None}
    for override in overrides or ():
        key, equals, text = override.partition("=")
        if not equals:
            raise SettingsError(f"--set {key!r}: expected KEY=VALUE, as in join.window=5m")
        section, _, rest = key.partition(".")
        if section in CLIENT_SECTIONS and rest:  # property names have dots, and values any text
            tree = _replace(tree, [section, rest], text)
        else:
            tree = _replace(tree, key.split("."), _parse(text, f"--set {key}"))
    try:
        return Settings.model_validate(_expand(tree))
    except ValidationError as error:
        problems = (_describe(problem) for problem in error.errors())
        raise SettingsError("wrong settings:\n  " + "\n  ".join(problems)) from None


def _parse(source: bytes | str, origin: str) -> Any:
    """Return the plain data in YAML text. Errors call the text `origin`."""
    try:
        text = source if isinstance(source, str) else _decode(source)
        return yaml.load(_tidy_pasted_text(text), _TextLoader)
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a password.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tab = ". Use spaces in place of tabs" if "'\\t'" in str(error.problem) else ""
        raise SettingsError(f"{origin}{line}: not valid YAML: {error.problem}{tab}") from None
    except RecursionError:
        raise SettingsError(f"{origin}: not valid YAML: {_TOO_DEEP}") from None
    except yaml.reader.ReaderError as error:
        raise SettingsError(f"{origin} is not UTF-8 text: {error.reason}") from None


def _decode(source: bytes) -> str:
    """Return a file's text. YAML's first token says whether it is in UTF-8 or UTF-16."""
    stream_start = cast(yaml.StreamStartToken, next(yaml.scan(source)))
    return source.decode(stream_start.encoding)


def _tidy_pasted_text(text: str) -> str:
    """Return the text with plain spaces between its tokens, and refuse what only looks right.

    Text that is copied from a page has no-break spaces and the like, which YAML takes for letters.
    Around a name or a value they become plain spaces. Within one they stay as they are.
    """
    if text.isascii():
        return text
    text = _AROUND_LINE_BREAK.sub(lambda gap: gap[0].translate(_TO_PLAIN_SPACES), text)
    spaced = text.translate(_TO_PLAIN_SPACES)
    tidy = list(spaced)
    for token in _checked_scalars(spaced):
        start = token.start_mark.index
        end = token.end_mark.index
        if token.style in ("|", ">"):  # a block's value starts on the next line
            start += len(text[start:end].splitlines()[0])
        tidy[start:end] = text[start:end]
    return "".join(tidy)


def _checked_scalars(text: str) -> Iterator[yaml.ScalarToken]:
    """Yield the names and values in YAML text, and check those that have no quotes."""
    try:
        for token in yaml.scan(text):
            if isinstance(token, yaml.ScalarToken):
                if token.plain:
                    _check_unquoted(token.value, token.start_mark)
                yield token
    except yaml.MarkedYAMLError as error:
        # An invisible character on a line that looks empty is taken for a key without a colon.
        if error.context_mark and error.problem == "could not find expected ':'":
            key = text[error.context_mark.index :].splitlines()[0]
            _check_unquoted(key, error.context_mark)
        raise


def _check_unquoted(text: str, start: yaml.Mark) -> None:
    """Refuse an unquoted name or value that has an invisible character or a curly quote first."""
    invisible = _INVISIBLE.search(text)
    if invisible:
        problem = f"it has the invisible character U+{ord(invisible[0]):04X}. Remove it"
    elif text.startswith(_CURLY_QUOTES):
        problem = "it has curly quotes. Use straight ones"
    else:
        return
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=start)


def _replace(tree: Any, path: list[str], value: Any) -> Any:
    """Return a copy of the tree that has the value at the path."""
    if not path:
        return value
    branch = tree if isinstance(tree, Mapping) else {}
    return {**branch, path[0]: _replace(branch.get(path[0]), path[1:], value)}


def _expand(node: Any) -> Any:
    """Substitute variables after parsing, so that their values are never read as YAML."""
    if isinstance(node, Mapping):
        return {key: _expand(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_expand(value) for value in node]
    return _VARIABLE.sub(_look_up, node) if isinstance(node, str) else node


def _look_up(match: re.Match[str]) -> str:
    """Return the value of `${NAME}` or `${NAME:-default}`, as a shell would."""
    name, default = match.groups()
    if default is not None:
        return os.environ.get(name) or default
    if name not in os.environ:
        raise SettingsError(f"the environment variable {name} is not set, and has no default")
    return os.environ[name]


def _describe(problem: Mapping[str, Any]) -> str:
    """Return one of pydantic's errors as a line for the user, which starts with the key."""
    # The alternatives of a union have names such as `tuple[str, ...]`, which mean nothing to users.
    location = [
        str(part) for part in problem["loc"] if not re.search(r"\[|^constrained-", str(part))
    ]
    key = ".".join(location)
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(location[-1], _keys_at(location[:-1]), n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        return f"{key}: no such setting{hint}"
    if key == "name" and problem["type"] == "string_pattern_mismatch":
        return f"name: use up to 200 ASCII letters, digits and . _ - (got {problem['input']!r})"
    message = f"{key}: {problem['msg'].removeprefix('Value error, ')}".removeprefix(": ")
    quotable = isinstance(problem["input"], str) and not key.startswith(CLIENT_SECTIONS)
    return f"{message} (got {problem['input']!r})" if quotable else message


def _keys_at(location: list[str]) -> Iterable[str]:
    """Return the keys of the section at a location, or none if it is not a plain section."""
    section: type[BaseModel] = Settings
    for part in location:
        inner = section.model_fields[part].annotation
        if not (isinstance(inner, type) and issubclass(inner, BaseModel)):
            return ()
        section = inner
    return section.model_fields
