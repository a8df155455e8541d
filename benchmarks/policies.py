"""How right and how fast `Chooser.evaluate` is, and what arms cost a server.

    python -m benchmarks.policies coverage | speed | arms | obp

`obp` needs that package, whose estimators it runs on the same decisions.
"""

import json
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from benchmarks.ranking import cpu_seconds
from stream_ftrl import Chooser, fit
from tests.serving import decisions as market
from tests.serving.server import serving

RUNS = 100
RUN_SIZE = 3000
POOLED = 20, 50  # runs that are also judged as one log
LOGGER = 3000  # the impressions that its model has learnt
CHALLENGER = 20_000  # and those of the model that is compared with obp


def coverage() -> None:
    """Judge policies of known value on the logs of a chooser that explores."""
    logger = market.chooser(LOGGER, uniform=0.2)
    for count in (1, 3):
        logs = [market.closed_loop(logger, RUN_SIZE, count, seed) for seed in range(RUNS)]
        logged = market.true_value(logger, count, explore=True, repeats=400)
        challengers = [market.chooser(size, knows_sites=True) for size in range(800, 2700, 50)]
        gains = np.array([market.true_value(each, count) / logged - 1 for each in challengers])
        policies = {
            "the logger, greedy": (market.chooser(LOGGER), False),
            "a challenger": (challengers[abs(gains - 0.1).argmin()], False),
            "the logger itself": (logger, True),
        }
        for name, (policy, explore) in policies.items():
            truth = logged if policy is logger else market.true_value(policy, count)
            results = [policy.evaluate(log, explore) for log in logs]
            gain = truth - logged
            print(
                f"count {count}, {name} ({gain / logged:+.1%}): of {RUNS} runs, "
                f"{sum(r.low <= truth <= r.high for r in results)} cover the value and "
                f"{sum(r.difference_low <= gain <= r.difference_high for r in results)} the gain. "
                f"The mean is off by {np.mean([r.value for r in results]) / truth - 1:+.1%}."
            )
            for runs in POOLED:
                pools = (chain(*logs[at : at + runs]) for at in range(0, RUNS, runs))
                verdicts = [policy.evaluate(log, explore).verdict for log in pools]
                print(f"  on {runs * RUN_SIZE:,} decisions: {', '.join(verdicts)}", flush=True)


def obp() -> None:
    """Print our estimates beside those of obp, to which each shown item is a round."""
    from obp.ope.estimators import DoublyRobust, SelfNormalizedInverseProbabilityWeighting

    policy = market.chooser(CHALLENGER, knows_sites=True)
    predicted = market.predictions(market.learnt(CHALLENGER, knows_sites=True))
    for count in (1, 3):
        log = market.closed_loop(market.chooser(LOGGER, uniform=0.2), 20_000, count, seed=0)
        of_rounds = predicted[[each["request"] for each in log]].repeat(count, axis=0)
        slates = np.argsort(-of_rounds, kind="stable")[:, :count]
        rounds = {
            "reward": np.ravel([each["rewards"] for each in log]),
            "action": np.ravel([each["chosen"] for each in log]),
            "pscore": np.ravel([each["place_propensities"] for each in log]),
            "position": np.tile(np.arange(count), len(log)),
            "action_dist": np.eye(market.CANDIDATES)[slates].transpose(0, 2, 1),
            "estimated_rewards_by_reg_model": of_rounds[:, :, None].repeat(count, axis=2),
        }
        ours = policy.evaluate(log)
        robust = count * DoublyRobust().estimate_policy_value(**rounds)
        normalised = SelfNormalizedInverseProbabilityWeighting().estimate_policy_value(**rounds)
        interval = DoublyRobust().estimate_interval(**rounds, n_bootstrap_samples=2000)
        _, low, high = (count * each for each in interval.values())
        print(f"count {count}: ours, then obp's")
        print(f"  {ours.value:.12f} {ours.self_normalised:.12f} {ours.low:.4f} {ours.high:.4f}")
        print(f"  {robust:.12f} {count * normalised:.12f} {low:.4f} {high:.4f}")


def wide_models(directory: Path, rng: np.random.Generator) -> dict:
    """Save two models of 22 fields, and return them by their names."""
    features = {f"f{field}": "category" for field in range(21)} | {"f21": {"explore": True}}
    scorers = {}
    for name in ("click", "buy"):
        columns = {field: rng.integers(300, size=50_000) for field in features}
        table = pa.table(columns | {"y": rng.random(50_000) < columns["f21"] / 3000})
        settings = {"name": name, "features": features}
        scorers[name] = fit(settings, table, label="y", served=False).scorer
        scorers[name].save(directory / name)
    return scorers


def wide_request(rng: np.random.Generator, candidates: int) -> dict:
    """Return a context of 14 fields, and candidates of 8 and a bid."""

    def features(fields: range) -> dict:
        return {f"f{field}": int(rng.integers(300)) for field in fields}

    return {
        "context": {"user": f"u{rng.integers(10**9)}", "features": features(range(14))},
        "candidates": [
            {"bid": round(rng.uniform(0.5, 2), 2), "features": features(range(14, 22))}
            for _ in range(candidates)
        ],
    }


def speed() -> None:
    """Time 100,000 decisions of 50 candidates, in Python and as a whole command."""
    rng = np.random.default_rng(0)
    requests = [wide_request(rng, 50) for _ in range(2000)]
    log = [
        requests[at % len(requests)]
        | {"chosen": [chosen], "propensities": [0.02], "rewards": [int(rng.random() < 0.05)]}
        for at, chosen in enumerate(rng.integers(50, size=100_000).tolist())
    ]
    with TemporaryDirectory() as folder:
        scorers = wide_models(directory := Path(folder), rng)
        with (directory / "log.jsonl").open("w") as file:
            file.writelines(json.dumps(each) + "\n" for each in log)
        for names, explore in (["click"], False), (["click"], True), (["click", "buy"], False):
            score = " * ".join(["bid", *names])
            chooser = Chooser({name: scorers[name] for name in names}, score)
            chooser.evaluate(log[:10], explore)
            started = time.perf_counter()
            assert chooser.evaluate(log, explore).decisions == len(log)
            between = time.perf_counter()
            command = ["stream-ftrl", "evaluate", "log.jsonl", "--score", score]
            command += [f"--model={name}={name}" for name in names] + ["--explore"] * explore
            subprocess.run(command, cwd=directory, check=True, capture_output=True)
            print(
                f"{score}, {explore=}: {between - started:.1f} s from dicts, "
                f"{time.perf_counter() - between:.1f} s by the command",
                flush=True,
            )


def ask(server, bodies: list[str]) -> None:
    """Send requests on one connection, as an ad server does."""
    with closing(HTTPConnection(server.address)) as connection:
        for body in bodies:
            connection.request("POST", "/v1/choose", body.encode())
            assert json.load(connection.getresponse())["chosen"]


def arms() -> None:
    """Time a request with and without arms. Two servers take turns, so that both meet any noise."""
    rng = np.random.default_rng(0)
    with TemporaryDirectory() as folder:
        wide_models(directory := Path(folder), rng)
        split = {"unit": "user", "arms": {"control": {"share": 0.5}, "new": {"share": 0.5}}}
        (directory / "split.yaml").write_text(json.dumps({"experiment": split}))
        flags = "--model", f"click={directory / 'click'}", "--score", "bid * click"
        (directory / "other").mkdir()
        with (
            serving(directory, *flags) as plain,
            serving(directory / "other", *flags, "--experiment", directory / "split.yaml") as armed,
        ):
            for candidates, explore in (2, False), (50, False), (50, True):
                bodies = [
                    json.dumps(wide_request(rng, candidates) | {"explore": explore})
                    for _ in range(200)
                ]
                spent = np.zeros(2)
                for turn in range(-1, 100):
                    for at, server in enumerate((plain, armed)):
                        before = cpu_seconds(server)
                        ask(server, bodies)
                        spent[at] += (cpu_seconds(server) - before) * (turn >= 0)
                without, with_arms = 1e6 * spent / (100 * len(bodies))
                print(
                    f"{candidates} candidates, {explore=}: {without:.0f} µs of CPU, "
                    f"and {with_arms:.0f} with arms ({with_arms / without - 1:+.1%})",
                    flush=True,
                )


if __name__ == "__main__":
    {"coverage": coverage, "obp": obp, "speed": speed, "arms": arms}[sys.argv[1]]()
