"""A closed loop with 300 simulated ads that come and go: each policy's share of the best clicks."""

from itertools import product

import numpy as np

from tests.scoring.market import share_of_best

SEEDS = range(10, 13)

if __name__ == "__main__":
    for click_rate, negative_rate in product((0.05, 0.01), (1, 0.1)):
        shares = {
            policy: np.array([share_of_best(policy, click_rate, negative_rate, s) for s in SEEDS])
            for policy in ("explore", "plain", "random")
        }
        wins = np.sum(shares["explore"] > np.maximum(shares["plain"], shares["random"]))
        means = ", ".join(f"{policy} {each.mean():.3f}" for policy, each in shares.items())
        print(f"{click_rate:.0%}, r = {negative_rate}: {means}. Best in {wins} seeds", flush=True)
