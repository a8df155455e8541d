"""The `model` section of the settings: the model's shape, learning rates and memory."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, WrapValidator, model_validator

from stream_ftrl.config.base import DAY, MINUTE, Duration, Section, Size, parse_duration

_MIB = 2**20
_GIB = 2**30


def _auto_or_duration(value: object, validate: Any) -> object:
    """Check a half-life, with one error. Pydantic would give one for each choice of the union."""
    if value not in ("auto", None) and parse_duration(value) < MINUTE:
        raise ValueError("expected `auto`, `null` or at least 1m")
    return validate(value)


class LinearSettings(Section):
    """How FTRL-Proximal learns the linear weights. The names are those of its paper."""

    alpha: float = Field(default=0.08, ge=1e-6, le=100)
    """Scale of the linear weights' learning rate."""
    beta: float = Field(default=0.5, ge=1e-6, le=1e6)
    """Damps a linear weight's first steps."""
    l1: float = Field(default=0.1, ge=0, le=1e9)
    """L1 penalty. More gives fewer non-zero linear weights."""
    l2: float = Field(default=0.1, ge=0, le=1e9)
    """L2 penalty on the linear weights."""


class InteractionSettings(Section):
    """How the factor vectors are learnt, whose dot products are the features' interactions."""

    alpha: float = Field(default=0.3, ge=1e-6, le=100)
    """Scale of the factors' learning rate."""
    beta: float = Field(default=0.1, ge=1e-6, le=1e6)
    """Damps a factor's first steps."""
    l1: float = Field(default=0.01, ge=0, le=1e9)
    """Penalty on a vector's length. More sends more vectors to zero, each as a whole."""
    l2: float = Field(default=0.7, ge=0, le=1e9)
    """L2 penalty on the factors."""
    deviation: float = Field(default=0.05, ge=1e-6, le=1)
    """Standard deviation of a new vector's random start."""
    min_count: int = Field(default=2, ge=1, le=10**9)
    """How many examples a feature must be learnt from before it gets a vector."""
    dropout: float = Field(default=0.0, ge=0, le=0.9)
    """The chance that a feature sits out the interactions of a training step."""


class AdmissionSettings(Section):
    """When a feature that the model has not seen gets a weight."""

    kind: Literal["all", "bloom", "poisson"] = "all"
    """Which new features enter the model: all, those seen often enough, or a random share."""
    min_count: int = Field(default=3, ge=1, le=255)
    """With `bloom`: the sighting at which a feature enters."""
    filter_size: Size = Field(default=8 * _MIB, ge=1024, le=4 * _GIB)
    """With `bloom`: the filter's size. It remembers about one recent feature for every 12 bytes."""
    probability: float = Field(default=0.1, gt=0, le=1)
    """With `poisson`: the chance that a sighting lets a feature enter."""

    @property
    def filter_bytes(self) -> int:
        """The memory that the Bloom filter takes, or 0 if there is none."""
        return self.filter_size if self.kind == "bloom" else 0


class ModelSettings(Section):
    """The factorization machine: its size, how it learns, and what it forgets."""

    factors: int = Field(default=8, ge=0, le=64)
    """Length of a feature's factor vector. 0 gives logistic regression."""
    self_tuning: bool = True
    """Let each field learn a scale for its linear weights and one for its factors."""
    linear: LinearSettings = LinearSettings()
    interactions: InteractionSettings = InteractionSettings()
    admission: AdmissionSettings = AdmissionSettings()
    memory_budget: Size = Field(default=_GIB, ge=_MIB, le=64 * _GIB)
    """The most that the model may take. Near it, the least useful features are evicted."""
    expiry: Duration | None = Field(default=30 * DAY, ge=MINUTE)
    """Forget a feature that has not been seen for this long in event time, of which a gap counts
    as a day at most. `null`: never."""
    half_life: Annotated[Duration | Literal["auto"] | None, WrapValidator(_auto_or_duration)] = (
        "auto"
    )
    """Event time in which past gradients lose half their hold on learning rates. With `auto`, each
    field learns its own. `null`: never."""

    @property
    def fixed_half_life(self) -> int | None:
        """The half-life that every field has, or None if it is `auto` or `null`."""
        return None if self.half_life == "auto" else self.half_life

    @model_validator(mode="after")
    def _filter_fits_the_budget(self) -> Self:
        if 2 * self.admission.filter_bytes > self.memory_budget:
            raise ValueError("admission.filter_size may be at most half of memory_budget")
        return self
