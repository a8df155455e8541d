"""From a YAML file, the environment and `--set` to checked settings."""

import difflib
import os
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import BaseModel, ValidationError

from stream_ftrl.config.settings import CLIENT_SECTIONS, Settings
from stream_ftrl.errors import SettingsError

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_SPACES = frozenset("\xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B))))
_INVISIBLE = re.compile("[\xad\u200b\u200e\u200f\u2060\ufeff]")
_MOST_NODES, _DEEPEST = 200_000, 32
_TOO_DEEP = f"it refers to itself, or is nested more than {_DEEPEST} deep"


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to type: YAML would misread `no` or a PIN `007`."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def peek(self, index: int = 0) -> str:
        """Text that is copied from a page has spaces that YAML takes for letters.

        The scanner looks here for what parts tokens, and takes their text from elsewhere. So such
        a space counts as a plain one around a value, and stays as it is within one.
        """
        character: str = super().peek(index)
        return " " if character in _SPACES else character

    def construct_document(self, node: yaml.Node) -> Any:
        """An alias may lead into itself or multiply without end, so nodes are counted first."""
        waiting = [(node, 0)]
        for _ in range(_MOST_NODES):
            if not waiting:
                return super().construct_document(node)
            inner, depth = waiting.pop()
            if depth > _DEEPEST:
                raise yaml.MarkedYAMLError(None, None, _TOO_DEEP, inner.start_mark)
            if isinstance(inner, yaml.MappingNode):
                waiting += [(part, depth + 1) for pair in inner.value for part in pair]
            elif isinstance(inner, yaml.SequenceNode):
                waiting += [(part, depth + 1) for part in inner.value]
        raise yaml.MarkedYAMLError(
            None, None, f"with its aliases it has over {_MOST_NODES:,} values"
        )

    def scan_plain(self) -> yaml.ScalarToken:
        token: yaml.ScalarToken = super().scan_plain()
        if found := _INVISIBLE.search(token.value):
            problem = f"it has the invisible character U+{ord(found[0]):04X}. Remove it"
        elif token.value[0] in "\u201c\u201d\u201e\u2018\u2019":
            problem = "it has curly quotes. Use straight ones"
        else:
            return token
        raise yaml.MarkedYAMLError(None, None, problem, token.start_mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"{key.value!r} is set twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_settings(path: Path, overrides: Sequence[str] | None = None) -> Settings:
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
    try:
        return yaml.load(source, _TextLoader)
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a password.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tab = ". Use spaces in place of tabs" if "'\\t'" in str(error.problem) else ""
        raise SettingsError(f"{origin}{line}: not valid YAML: {error.problem}{tab}") from None
    except RecursionError:
        raise SettingsError(f"{origin}: not valid YAML: {_TOO_DEEP}") from None
    except yaml.reader.ReaderError as error:
        raise SettingsError(f"{origin} is not UTF-8 text: {error.reason}") from None


def _replace(tree: Any, path: list[str], value: Any) -> Any:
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
    name, default = match.groups()
    if default is not None:
        return os.environ.get(name) or default
    if name not in os.environ:
        raise SettingsError(f"the environment variable {name} is not set, and has no default")
    return os.environ[name]


def _describe(problem: Mapping[str, Any]) -> str:
    # The alternatives of a union have names such as `tuple[str, ...]`, which mean nothing to users.
    location = [
        str(part) for part in problem["loc"] if not re.search(r"\[|^constrained-", str(part))
    ]
    key = ".".join(location)
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(location[-1], _keys_at(location[:-1]), n=1)
        return f"{key}: no such setting" + "".join(f"; did you mean {name}?" for name in close)
    if key == "name" and problem["type"] == "string_pattern_mismatch":
        return f"name: use up to 200 ASCII letters, digits and . _ - (got {problem['input']!r})"
    message = f"{key}: {problem['msg'].removeprefix('Value error, ')}".removeprefix(": ")
    quotable = isinstance(problem["input"], str) and not key.startswith(CLIENT_SECTIONS)
    return f"{message} (got {problem['input']!r})" if quotable else message


def _keys_at(location: list[str]) -> Iterable[str]:
    section: type[BaseModel] = Settings
    for part in location:
        inner = section.model_fields[part].annotation
        if not (isinstance(inner, type) and issubclass(inner, BaseModel)):
            return ()
        section = inner
    return section.model_fields
