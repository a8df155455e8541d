"""Writes the simulated files of docs/funnel.md: `python -m tests.cli.funnel`."""

import json
import random
from collections import Counter
from pathlib import Path

START, REQUESTS, SPAN = 1_767_225_600_000, 200_000, 4 * 86_400_000
CLICKED = {"mobile": 0.13, "desktop": 0.07}
SEEN = {"top": 0.77, "footer": 0.3}
BOUGHT = {"top": 0.05, "footer": 0.2}


def write(folder):
    """Returns how many impressions reached each step."""
    rng, reached = random.Random(0), Counter()
    topics = {name: [] for name in ("requests", "seen", "clicks", "purchases")}

    def emit(topic, time, median, longest, **fields):
        time += int(1000 * min(median * rng.lognormvariate(0, 1.2), longest))
        arrival = time + min(rng.expovariate(1 / 5000), 60_000)
        topics[topic].append((arrival, json.dumps(fields | {"timestamp": time})))
        reached[topic] += 1
        return time

    for number in range(REQUESTS):
        ad, shown = rng.choice(list(SEEN)), {"impression_id": f"i{number}"}
        features = {"ad": ad, "device": rng.choice(list(CLICKED))}
        time = emit("requests", START + number * SPAN // REQUESTS, 0, 0, **shown, features=features)
        if rng.random() < SEEN[ad]:
            time = emit("seen", time, 2 if ad == "top" else 30, 280, **shown)
            if rng.random() < CLICKED[features["device"]]:
                click = {"click_id": f"c{reached['clicks']}"}
                time = emit("clicks", time, 20, 300, **shown, **click)
                if rng.random() < BOUGHT[ad]:
                    emit("purchases", time, 3600, 80_000, **click)
    for name, records in topics.items():
        (folder / f"{name}.jsonl").write_text("".join(f"{line}\n" for _, line in sorted(records)))
    return reached


if __name__ == "__main__":
    write(Path())
