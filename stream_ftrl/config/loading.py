"""Turns a YAML file, the environment and `--set` into checked settings.

The file is parsed into plain data whose scalars are all text. Each `--set KEY=VALUE` replaces a
branch of it, `${VAR}` is substituted, and pydantic gives the values their types and checks them.
Whatever goes wrong becomes a `SettingsError` that names the line or the key, and never quotes
what may be a password.
"""

import difflib
import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from stream_ftrl.config.events import KINDS, OPERATORS, FeatureSettings
from stream_ftrl.config.experiment import ArmSettings, ExperimentSettings
from stream_ftrl.config.settings import CLIENT_SECTIONS, Settings
from stream_ftrl.errors import SettingsError

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")  # ${NAME} or ${NAME:-default}

_OVERRIDE = re.compile(r"((?:[^=[]|\[[^]]*\])+)=(.*)", re.DOTALL)  # a key may have `[a=b]`
_NULL_OR_QUOTED = re.compile(r"""|null|Null|NULL|".*"|'.*'""", re.DOTALL)
_YAML_SIGNS = "%*@!,`"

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
    return build_settings(_read_tree(path), overrides)


def load_experiment(path: Path, overrides: Sequence[str] | None = None) -> ExperimentSettings:
    """Read and check the `experiment` of a settings file, which need hold nothing else."""
    tree = _read_tree(path)
    for override in overrides or ():
        tree = _override(tree, override)
    any_model = {"name": "any", "features": {"*": "category"}}
    experiment = build_settings(any_model | {"experiment": tree.get("experiment")}).experiment
    if not experiment.arms:
        raise SettingsError(f"{path} has no experiment.arms")
    return experiment


def _read_tree(path: Path) -> dict[str, Any]:
    try:
        tree = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    if not isinstance(tree, dict):
        raise SettingsError(f"{path} must hold settings as `key: value` lines")
    return tree


def build_settings(tree: Mapping[str, Any], overrides: Sequence[str] | None = None) -> Settings:
    """Check plain data as settings, with `KEY=VALUE` overrides and `${VAR:-default}` applied."""
    # A section whose lines are all commented out reads as null.
    tree = {key: value for key, value in tree.items() if value is not None}
    for override in overrides or ():
        tree = _override(tree, override)
    try:
        return Settings.model_validate(_expand(tree))
    except ValidationError as error:
        problems = (_describe(problem) for problem in error.errors())
        raise SettingsError("wrong settings:\n  " + "\n  ".join(problems)) from None


def split_override(override: str) -> tuple[str, str] | None:
    """Return the key and the value of `KEY=VALUE`, or None if it has another form."""
    match = _OVERRIDE.fullmatch(override)
    return (match[1], match[2]) if match else None


def _override(tree: Mapping[str, Any], override: str) -> Any:
    """Return a copy of the tree with one `KEY=VALUE` applied."""
    pair = split_override(override)
    if not pair:
        key = override.partition("=")[0]
        raise SettingsError(f"--set {key!r}: expected KEY=VALUE, as in join.window=5m")
    key, text = pair
    section, _, name = key.partition(".")
    if section in CLIENT_SECTIONS and name:  # a password may be any text, even `null`
        return _replace(tree, [section, name], text)
    path = _path_of(tree, key, text)
    return _replace(tree, path, _value_of(path, text))


def _path_of(tree: Mapping[str, Any], key: str, text: str) -> list[str]:
    """Return the steps from the top of the tree to the setting that a key names.

    A name in `features` or `where` may have dots. Its last part is an option or an operator if it
    is called like one, unless the whole name is listed or quoted, or the value suits only an entry.
    """
    steps = key.split(".")
    if steps[0] == "features" and steps[1:]:
        start = 1
        is_kind = text.strip(" '\"").lower() in KINDS
        options = ["kind"] if is_kind else list(FeatureSettings.model_fields)
    elif steps[1:2] == ["where"] and steps[2:]:
        start = 2
        options = list(OPERATORS)
    else:
        return steps
    entries: Any = tree
    for step in steps[:start]:
        entries = entries.get(step) if isinstance(entries.get(step), Mapping) else {}
    whole = ".".join(steps[start:])
    name, _, last = whole.rpartition(".")
    is_mapping = re.fullmatch(r"\s*\{.+", text, re.DOTALL)
    if name and last.lower() in options and whole not in entries and not is_mapping:
        return [*steps[:start], name.strip('"'), last.lower()]
    return [*steps[:start], whole.strip('"')]


def _value_of(path: list[str], typed: str) -> Any:
    """Return an override's value: the text as it was typed, unless it is `null` or quoted.

    Where the setting is not only text, it may also be a `[list]` or a `{mapping}` in YAML.
    """
    origin = f"--set {'.'.join(path)}"
    text = typed.strip() or typed  # a space may be a separator
    field = _fields_at(path[:-1]).get(path[-1])
    only_text = field and field.annotation in (str, str | None)
    if _NULL_OR_QUOTED.fullmatch(text) or (text.startswith(("[", "{")) and not only_text):
        return _parse(text, origin)
    if problem := _pasting_problem(text):
        raise SettingsError(f"{origin}: {problem}")
    return text


def _replace(tree: Any, path: list[str], value: Any) -> Any:
    """Return a copy of the tree that has the value at the path."""
    if not path:
        return value
    if isinstance(tree, str) and path[0] in FeatureSettings.model_fields:
        tree = {"kind": tree}  # `price: number` stays a number when it gets an option
    branch = tree if isinstance(tree, Mapping) else {}
    return {**branch, path[0]: _replace(branch.get(path[0]), path[1:], value)}


def _parse(source: bytes | str, origin: str) -> Any:
    """Return the plain data in YAML text. Errors call the text `origin`."""
    try:
        text = source if isinstance(source, str) else _decode(source)
        return yaml.load(_tidy_pasted_text(text), _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SettingsError(f"{origin}{line}: not valid YAML: {_explain(error)}") from None
    except RecursionError:
        raise SettingsError(f"{origin}: not valid YAML: {_TOO_DEEP}") from None
    except yaml.reader.ReaderError as error:
        raise SettingsError(f"{origin} is not UTF-8 text: {error.reason}") from None


def _explain(error: yaml.MarkedYAMLError) -> str:
    """Return what is wrong. The error's own text quotes the line, which may hold a password."""
    if "'\\t'" in str(error.problem):
        return f"{error.problem}. Use spaces in place of tabs"
    for mark in (error.problem_mark, error.context_mark):
        if mark and mark.buffer and mark.buffer[mark.pointer] in _YAML_SIGNS:
            return f"put quotes around text that starts with one of {' '.join(_YAML_SIGNS)}"
    return str(error.problem)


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
    """Refuse an unquoted name or value that only looks right."""
    if problem := _pasting_problem(text):
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=start)


def _pasting_problem(text: str) -> str | None:
    """Return a complaint if the text has an invisible character, or a curly quote first."""
    if invisible := _INVISIBLE.search(text):
        return f"it has the invisible character U+{ord(invisible[0]):04X}. Remove it"
    if text.startswith(_CURLY_QUOTES):
        return "it has curly quotes. Use straight ones"
    return None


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
        close = difflib.get_close_matches(location[-1], _fields_at(location[:-1]), n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        return f"{key}: no such setting{hint}"
    if key == "name" and problem["type"] == "string_pattern_mismatch":
        return f"name: use up to 200 ASCII letters, digits and . _ - (got {problem['input']!r})"
    message = f"{key}: {problem['msg'].removeprefix('Value error, ')}".removeprefix(": ")
    quotable = isinstance(problem["input"], str) and not key.startswith(CLIENT_SECTIONS)
    return f"{message} (got {problem['input']!r})" if quotable else message


def _fields_at(location: list[str]) -> dict[str, FieldInfo]:
    """Return the settings of the section at a location, or none if no section is there."""
    if len(location) == 2 and location[0] == "features":
        return FeatureSettings.model_fields
    if len(location) == 3 and location[:2] == ["experiment", "arms"]:
        return ArmSettings.model_fields
    fields = Settings.model_fields
    for part in location:
        inner = fields[part].annotation if part in fields else None
        section = (get_args(inner) or [inner])[0]  # a section may be optional
        if not (isinstance(section, type) and issubclass(section, BaseModel)):
            return {}
        fields = section.model_fields
    return fields
