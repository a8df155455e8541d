"""Measures the verdicts on an experiment's arms in simulated days, and what arms cost a replay.

    python -m benchmarks.arms [errors] [power] [cost] [--runs N]

`tests/experiments.py` has the traffic. A *plain* test is the z-test of two click rates, read as
often: it shows what the days do to a test that takes impressions to be independent.
"""

import argparse
import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.common import MINIMAL, STREAM_FTRL, run
from stream_ftrl.tools.simulate.messages import write_lines
from stream_ftrl.tools.simulate.traffic import Traffic
from tests.experiments import EVEN, final, has_verdict, plain_z, ramp, readings, simulate

NAMED = {"unit": "user.id", "arms": EVEN}
SMALL_ARM = {"a": {"share": 0.98}, "b": {"share": 0.02}}
# The traffic, the share of negatives that is kept, and the settings under `experiment`.
EQUAL_ARMS = {
    "unit found": ({}, 1.0, {"arms": EVEN}),
    "unit found, sampled": ({}, 0.1, {"arms": EVEN}),
    "unit named": ({}, 1.0, NAMED),
    "unit named, sampled": ({}, 0.1, NAMED),
    "each user comes once": ({"users": 10**6, "requests": 60_000}, 0.1, {"arms": EVEN}),
    "40 users": ({"users": 40}, 0.1, {"arms": EVEN}),
    "slates of 5": ({"items": 5, "requests": 8000}, 0.1, {"arms": EVEN}),
    "an arm of 2%": ({"shares": lambda _: (0.98, 0.02)}, 0.1, {"arms": SMALL_ARM}),
    "4 arms": ({"shares": lambda _: (0.25,) * 4}, 0.1, {}),
    "10% to 50%, as the click rate triples": (ramp(0.1), 0.1, {}),
    "0% to 50%, as the click rate triples": (ramp(0.0), 0.1, {}),
}
LIGHT_USERS = {"users": 10**6}
LIFTS = {
    "10%, 3,000 clicks an arm": (LIGHT_USERS | {"requests": 120_000, "lift": 0.1}, 1.0),
    "10%, 5,000 clicks an arm": (LIGHT_USERS | {"requests": 200_000, "lift": 0.1}, 1.0),
    "the same, sampled": (LIGHT_USERS | {"requests": 200_000, "lift": 0.1}, 0.1),
    "the same, by better ads": (LIGHT_USERS | {"requests": 200_000, "better_ads": 0.36}, 0.1),
    "the same, from 20,000 users": ({"users": 20_000, "requests": 200_000, "lift": 0.1}, 0.1),
}


def errors(runs: int) -> None:
    """Print how often equal arms that are read every minute ever get a verdict, or an alarm."""
    print(f"| equal arms, {runs} days | a verdict | a broken split | a plain test |")
    for name, (traffic, negative_rate, experiment) in EQUAL_ARMS.items():
        counts = np.zeros(3)
        for seed in range(runs):
            examples = simulate(seed, **traffic).examples(negative_rate)
            results = list(readings(examples, **experiment))
            counts += [
                any(map(has_verdict, results)),
                any(result.split == "broken" for result in results),
                any(abs(plain_z(result)) > 1.96 for result in results),
            ]
        print(f"| {name} |", *(f"{count / runs:.1%} |" for count in counts), flush=True)


def power(runs: int) -> None:
    """Print how often a lift, or a broken split, is found by the end of the day."""
    print(f"| lift, {runs} days | found | the interval holds the truth |")
    for name, (traffic, negative_rate) in LIFTS.items():
        counts = np.zeros(2)
        for seed in range(runs):
            day = simulate(seed, **traffic)
            arm = final(day.examples(negative_rate), arms=EVEN).arms["b"]
            truth = 0.1 * day.labels[day.arms == 0].mean()
            counts += [arm.verdict == "better", arm.low <= truth <= arm.high]
        print(f"| {name} |", *(f"{count / runs:.0%} |" for count in counts), flush=True)
    for share in 0.47, 0.45:
        traffic = LIGHT_USERS | {"requests": 200_000, "shares": lambda _, b=share: (1 - b, b)}
        days = (simulate(seed, **traffic).examples(0.1) for seed in range(runs))
        found = sum(final(examples, arms=EVEN).split == "broken" for examples in days)
        print(f"| {share:.0%} of 200,000 impressions, for 50% | {found / runs:.0%} |", flush=True)


def cost(impressions: int = 1_000_000) -> None:
    """Print the best of three replays of one log: without the arm, and with it."""
    with TemporaryDirectory() as directory:
        plain, shown, clicks = (Path(directory, name) for name in ("plain", "shown", "clicks"))
        traffic = Traffic()
        write_lines((traffic.next(50_000) for _ in range(impressions // 50_000)), plain, clicks)
        users = np.random.default_rng(0).integers(100_000, size=impressions).tolist()
        with plain.open("rb") as lines, shown.open("wb") as out:
            for user, line in zip(users, lines, strict=False):
                out.write(b'{"user":%d,"arm":"%d",%s' % (user, user % 2, line[1:]))
        replay = [*STREAM_FTRL, "replay", "-c", MINIMAL, "--impressions", shown, "--clicks", clicks]
        arm = ["--set", "impressions.arm=arm"]
        named = [*arm, "--set", "experiment.unit=user"]
        for name, flags in {"no arm": [], "unit named": named, "unit found": arm}.items():
            best = min(run([*replay, "--flush", *flags]) for _ in range(3))
            print(f"{impressions:,} impressions, {name}: {best}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["errors", "power", "cost"])
    parser.add_argument("--runs", type=int, default=200)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    if "errors" in arguments.parts:
        errors(arguments.runs)
    if "power" in arguments.parts:
        power(arguments.runs)
    if "cost" in arguments.parts:
        cost()


if __name__ == "__main__":
    main()
