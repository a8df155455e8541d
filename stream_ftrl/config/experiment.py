"""The settings of an experiment. The server splits by them, and the trainer judges by them."""

import math
from typing import Annotated, Self

from pydantic import Field, model_validator

from stream_ftrl.config.base import Section

MOST_ARMS = 8
LONGEST_ARM_NAME = 100
SHARE_STEPS = 10_000
"""A share is rounded to one of this many steps."""

_ROUNDING = 0.011  # thirds may be written as 0.33


class ArmSettings(Section):
    """One arm of an experiment."""

    share: float = Field(ge=0, le=1)
    """The share of the users that it gets. 0 ends the arm."""
    score: str | None = None
    """The formula that it chooses by. Defaults to the server's `--score`."""


ArmName = Annotated[str, Field(min_length=1, max_length=LONGEST_ARM_NAME)]


class ExperimentSettings(Section):
    """How traffic is split between arms."""

    name: str = ""
    """A new name splits the users anew, and starts the counts from zero."""
    unit: str | None = Field(default=None, pattern=r"^[^$].*$")
    """Path of the id by which traffic is split, such as the user's."""
    arms: dict[ArmName, ArmSettings] = Field(default={}, max_length=MOST_ARMS)
    """Each arm's `share` and `score`, by its name. The first is the control."""

    @model_validator(mode="after")
    def _shares_make_a_whole(self) -> Self:
        total = math.fsum(arm.share for arm in self.arms.values())
        if self.arms and (abs(total - 1) > _ROUNDING or min(self.shares.values()) < 0):
            raise ValueError(f"the arms' shares must add up to 1, and not to {total:g}")
        for name, arm in self.arms.items():
            if 0 < arm.share < 1 / SHARE_STEPS:
                raise ValueError(f"arms.{name}: a share is 0, or at least {1 / SHARE_STEPS}")
        return self

    @property
    def shares(self) -> dict[str, float]:
        """Each arm's share, by its name. The control has whatever the others leave."""
        steps = {name: round(arm.share * SHARE_STEPS) for name, arm in self.arms.items()}
        if steps:
            steps[next(iter(steps))] += SHARE_STEPS - sum(steps.values())
        return {name: count / SHARE_STEPS for name, count in steps.items()}
