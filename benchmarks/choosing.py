"""A closed loop with 300 simulated ads that come and go: each policy's share of the best clicks."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import numpy as np

from tests.serving.market import share_of_best

SEEDS = range(10, 30)
POLICIES = "explore", "plain", "random"


def compare(pool: ProcessPoolExecutor, click_rate: float, negative_rate: float) -> None:
    shares = np.array(
        [
            list(pool.map(partial(share_of_best, policy, click_rate, negative_rate), SEEDS))
            for policy in POLICIES
        ]
    )
    means = ", ".join(map("{} {:.3f}".format, POLICIES, shares.mean(axis=1)))
    error = (shares[0] - shares[1:]).std(axis=1, ddof=1).max() / np.sqrt(len(SEEDS))
    print(
        f"{click_rate:.0%}, r = {negative_rate}: {means}. Best in "
        f"{np.sum(shares.argmax(axis=0) == 0)} seeds. A lead's standard error is {error:.3f}",
        flush=True,
    )


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        for rates in product((0.05, 0.01), (1, 0.1)):
            compare(pool, *rates)
