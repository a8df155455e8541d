"""A score as arithmetic over names. Python parses the text, and nothing ever runs it."""

import ast
import math
import re
from collections.abc import Callable, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.errors import SettingsError

Columns: TypeAlias = Mapping[str, NDArray[np.float64]]
_Term: TypeAlias = Callable[[Columns], Any]
_LONGEST, _MOST_TERMS = 1000, 100
_NEAR_MISS = 0.8  # difflib's likeness: `clik` has 0.89 with `click`, and `click_bid` 0.71
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_SIGNS = {ast.UAdd: np.positive, ast.USub: np.negative}
_OPERATORS = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
}


class Formula:
    """Any name that is no model's is the path of a number in the request.

    Those cannot be known at the start. So a slip is caught by what it does to the models: no other
    name may be nearly a model's, and `check_all_used` finds a model that is left out.

    A model may have any name, such as `ads-ctr`, and that name always means the model.
    """

    def __init__(self, text: str | None, models: Sequence[str]) -> None:
        if not models:
            raise SettingsError("there is no model to choose with")
        if text is None and len(models) > 1:
            raise SettingsError(f"several models need a score, such as {' * '.join(models)!r}")
        self.text = models[0] if text is None else text.strip()
        self._names: list[str] = []
        self._terms = 0
        self._placeholders: dict[str, str] = {}
        """The models' names, by the identifiers that Python is shown in their places."""
        self._root = self._term(self._parsed(models))
        self.models = [name for name in models if name in self._names]
        self.numbers = [name for name in dict.fromkeys(self._names) if name not in models]
        self._check_names(models)

    def __call__(self, columns: Columns) -> NDArray[np.float64]:
        """What has no value, such as 0 / 0, comes out as not finite."""
        with np.errstate(all="ignore"):
            return np.asarray(self._root(columns))

    def _parsed(self, models: Sequence[str]) -> ast.expr:
        if len(self.text) > _LONGEST:
            raise SettingsError(f"the score is over {_LONGEST} characters long")
        text = self._with_placeholders(models)
        if "#" in text:  # Python would drop the rest
            raise self._refusal("has a '#'")
        try:
            return ast.parse(" ".join(text.split()), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._refusal("is not a formula, such as 'bid * click'") from None

    def _with_placeholders(self, models: Sequence[str]) -> str:
        """Return the text with an identifier in the place of each model's name."""
        prefix = "model_"
        while prefix in self.text:
            prefix += "_"
        text = self.text
        for start, end in reversed(self._model_spans(models)):
            placeholder = f"{prefix}{start}"
            self._placeholders[placeholder] = text[start:end]
            text = f"{text[:start]} {placeholder} {text[end:]}"
        return text

    def _model_spans(self, models: Sequence[str]) -> list[tuple[int, int]]:
        """Return where models are named. A name within a longer one, or in a number, is none."""
        whole_words = (
            rf"(?<![\w.])(?=({word})(?![\w.\[]))" for word in [*map(re.escape, models), _NUMBER]
        )
        found = {match.span(1) for word in whole_words for match in re.finditer(word, self.text)}
        spans = []
        last_start = 0
        last_end = 0
        for start, end in sorted(found, key=lambda span: (span[0], -span[1])):
            if end <= last_end:
                continue
            if start < last_end:
                raise self._refusal(
                    f"is ambiguous, since {self.text[last_start:last_end]!r} and "
                    f"{self.text[start:end]!r} overlap. Put spaces around the operator"
                )
            last_start = start
            last_end = end
            if self.text[start:end] in models:
                spans.append((start, end))
        return spans

    def _term(self, node: ast.expr) -> _Term:
        self._count_term()
        match node:
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                apply, first = _OPERATORS[type(operator)], self._term(left)
                second = self._term(right)
                return lambda columns: apply(first(columns), second(columns))
            case ast.UnaryOp(sign, operand) if type(sign) in _SIGNS:
                signed, inner = _SIGNS[type(sign)], self._term(operand)
                return lambda columns: signed(inner(columns))
            case ast.Constant(int() | float() as value) if not isinstance(value, bool):
                if not math.isfinite(number := float(str(value))):
                    raise self._refusal("has a number that is too large")
                return lambda _: number
        self._names.append(name := self._path(node))
        return lambda columns: columns[name]

    def _path(self, node: ast.expr) -> str:
        match node:
            case ast.Name(name):
                return self._placeholders.get(name, name)
            case ast.Attribute(parent, name):
                self._count_term()
                return f"{self._path(parent)}.{name}"
            case ast.Subscript(parent, ast.Constant(int(index))) if not isinstance(index, bool):
                self._count_term()
                return f"{self._path(parent)}[{index}]"
        raise self._refusal("may hold only names, numbers, brackets and + - * / **")

    def _count_term(self) -> None:
        self._terms += 1
        if self._terms > _MOST_TERMS:
            raise SettingsError(f"the score has over {_MOST_TERMS} names, numbers and operators")

    def _check_names(self, models: Sequence[str]) -> None:
        for model in models:
            for name in self.numbers:
                if SequenceMatcher(None, name.lower(), model.lower()).ratio() >= _NEAR_MISS:
                    raise self._refusal(
                        f"has {name!r}, which is no model. Did you mean {model!r}? "
                        "If it is a number of the request, give the model a name less like it"
                    )
        if not self.models:
            raise self._refusal(f"leaves out the model {models[0]!r}, and must use one")
        for model in models:
            if re.fullmatch(_NUMBER, model) and self._names.count(model) > 1:
                raise self._refusal(
                    f"is ambiguous, since each {model} may be the model or a number. "
                    "Give the model another name"
                )

    def _refusal(self, cause: str) -> SettingsError:
        return SettingsError(f"the score {self.text!r} {cause}.")


def check_all_used(models: Sequence[str], formulas: Sequence[Formula]) -> None:
    """Refuse a model that none of the formulas uses."""
    for model in models:
        if not any(model in formula.models for formula in formulas):
            texts = " or ".join(dict.fromkeys(repr(formula.text) for formula in formulas))
            raise SettingsError(
                f"the score {texts} leaves out the model {model!r}. Use it, or do not load it."
            )
