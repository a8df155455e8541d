"""100 kills of the trainer and 5 of the broker, in mid-backfill. Exits with 1 on another digest."""

import random
import re
import time

from benchmarks.common import deployed
from tests.brokers.apache import apache_kafka

KILLS, BROKER_KILLS, EVENTS = 100, 5, 12_000_000


def main() -> None:
    rng = random.Random(0)
    with apache_kafka() as broker, deployed(broker) as deployment:
        keep, model = {"hourly": 0, "daily": 0}, {"memory_budget": "4MiB"}
        deployment.configure(
            checkpoints={"interval": "20ms", "keep": keep},
            features={"field_05": {"history": True}},
            model=model,
            sampling={"negative_rate": 0.5},
        )
        deployment.load(EVENTS, id_lifetime=500_000)
        report = deployment.replay("--flush")
        for kill in range(KILLS):
            trainer = deployment.start()
            trainer.says("restored checkpoint|starts from nothing")
            if kill % 4:  # the others fall before its first checkpoint
                trainer.until(lambda: trainer.has_progressed() or "learning: " in trainer.log, 0.01)  # noqa: B023
            time.sleep(rng.random() / 10)
            if kill % (KILLS // BROKER_KILLS) == 3:
                broker.stop()
                broker.start()
                written = trainer.log.count("wrote checkpoint")
                trainer.until(lambda: trainer.log.count("wrote checkpoint") > written + 1)  # noqa: B023
            trainer.kill()
        logs = "".join(process.log for process in deployment.processes)
        places = set(re.findall(r"restored checkpoint .* ([\d,]+) examples", logs))
        deployment.learns_all_of(deployment.start(), report)
        print(
            f"{KILLS} kills and {BROKER_KILLS} broker kills. Restored from {len(places)} places, "
            f"{logs.count('is incomplete')} times past an incomplete checkpoint. "
            f"The digest is the clean replay's: {report['model_digest']}."
        )


if __name__ == "__main__":
    main()
