"""Learnt half-lives beside fixed ones, over 180 simulated days, and what they cost in time."""

import time

from tests.model.drifting import DRIFTING, STEADY, months, sampled
from tests.model.reference import log_loss, model, progressively
from tests.traffic import Traffic

FIXED = "1d", "3d", "7d", "30d", None


def losses(name: str, memories: tuple, rate: float) -> None:
    rows, found = sampled(months(memories)[0], rate), {}
    for half_life in (*FIXED, "auto"):
        learner = model(half_life=half_life)
        found[half_life] = log_loss(rows.labels, progressively(learner, rows))
    best = min(FIXED, key=found.get)
    days = ", ".join(f"{each / 86_400:.1f}" for each in learner.fields.half_lives().values())
    print(
        f"{name}, r = {rate}: {found['auto'] / found[best] - 1:+.2%} against {best}. Days: {days}",
        flush=True,
    )


def cost() -> None:
    rows, seconds = Traffic().next(200_000).rows(), {"auto": [], None: []}
    for half_life in [*seconds] * 7:
        learner, started = model(half_life=half_life), time.thread_time()
        learner.learn(rows)
        seconds[half_life].append(time.thread_time() - started)
    auto, none = (min(each) / rows.size * 1e6 for each in seconds.values())
    print(f"Learning takes {auto:.2f} µs a row, and {none:.2f} without: {auto / none - 1:+.0%}")


if __name__ == "__main__":
    cost()
    for rate in (1, 0.1):
        losses("drifting", DRIFTING, rate)
        losses("steady", STEADY, rate)
