"""What `compare` trains: a sweep of optimisers, or a grid of settings."""

import re
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from pydantic import ValidationError

from stream_ftrl.config.loading import split_override
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.tools.compare.baselines import BaselineSettings

FTRL = "ftrl"
_BASELINE = "baseline."
_VARIABLE = ("model.", "sampling.", "features.", _BASELINE)
_QUOTED_OR_CHARACTER = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|.""", re.DOTALL)
_LAMBDAS = [1e-8, 1e-7, 3e-7, 1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3]
_SWEEPS: dict[str, tuple[str, Sequence[float]]] = {
    "sgd": ("alpha", [0.1, 0.3, 1, 3]),
    "adaptive-sgd": ("encoding", ["float32", "q2.13"]),  # type: ignore[list-item]
    "count-threshold": ("min_count", [1, 2, 4, 8, 16, 32, 64, 128, 256]),
    "truncation": ("theta", [0.001, 0.003, 0.006, 0.01, 0.02, 0.03, 0.05]),
    "truncated-gradient": ("l1", _LAMBDAS),
    "fobos": ("l1", _LAMBDAS),
    "rda": ("l1", _LAMBDAS),
}
_FTRL_L1 = [0, 0.1, 0.25, 0.5, 1, 1.5, 2, 3, 4, 8, 16]


class Variant(NamedTuple):
    family: str
    """Variants of one family are joined by a line in the plot."""
    setting: str
    settings: Settings
    baseline: BaselineSettings | None = None
    """Set if it learns by that optimiser."""


def optimisers(settings: Settings) -> list[Variant]:
    """Linear models with the same learning rates, each swept over what makes it sparse."""
    linear, variants = settings.model.linear, []
    for l1 in _FTRL_L1:
        penalised = linear.model_copy(update={"l1": l1, "l2": 0})
        changes = {"factors": 0, "self_tuning": False, "half_life": None, "linear": penalised}
        own = settings.model_copy(update={"model": settings.model.model_copy(update=changes)})
        variants.append(Variant(FTRL, f"l1={l1}", own))
    for kind, (key, values) in _SWEEPS.items():
        shared = {"kind": kind, "alpha": linear.alpha, "beta": linear.beta}
        shared |= {"theta": 0.2} if kind == "truncated-gradient" else {}
        for value in values:
            baseline = BaselineSettings.model_validate({**shared, key: value})
            variants.append(Variant(kind, f"{key}={value}", settings, baseline))
    return variants


def grid(axes: Sequence[str], load: Callable[[list[str]], Settings]) -> list[Variant]:
    """Every combination of axes written `KEY=A,B,C`. `load` applies overrides to the settings."""
    choices = []
    for axis in axes:
        key, text = split_override(axis) or ("", "")
        if not key.startswith(_VARIABLE):
            raise SettingsError(
                f"--vary {axis!r}: expected KEY=A,B,C with a key that starts with "
                f"{' or '.join(_VARIABLE)}, as in model.factors=0,4,8"
            )
        values = _split(text)
        if "" in values:
            raise SettingsError(f"--vary {axis!r}: a value is empty. Put a comma in quotes.")
        choices.append([f"{key}={value}" for value in values])
    variants = []
    for chosen in product(*choices):
        settings = load([each for each in chosen if not each.startswith(_BASELINE)])
        own = [each.removeprefix(_BASELINE) for each in chosen if each.startswith(_BASELINE)]
        family = " ".join(chosen[:-1]) or ("baseline" if own else FTRL)
        variants.append(Variant(family, chosen[-1], settings, _baseline(own) if own else None))
    return variants


def _split(values: str) -> list[str]:
    """Split values at the commas that are outside brackets and quotes."""
    parts = [""]
    depth = 0
    for token in _QUOTED_OR_CHARACTER.findall(values):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def _baseline(overrides: list[str]) -> BaselineSettings:
    try:
        return BaselineSettings.model_validate(dict(each.split("=", 1) for each in overrides))
    except ValidationError as error:
        problem = error.errors()[0]
        raise SettingsError(f"--vary {_BASELINE}{problem['loc'][0]}: {problem['msg']}") from None
