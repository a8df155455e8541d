"""CPU an event of a `join` worker and of `train`, on real Kafka: 2% clicked, r = 0.1."""

from benchmarks.common import cpu_seconds, deployed, kafka
from stream_ftrl.simulate.traffic import Traffic

EVENTS = 4_000_000


def main() -> None:
    with kafka() as broker, deployed(broker) as deployment:
        deployment.impressions = deployment.impressions._replace(partitions=6)
        deployment.configure(
            sampling={"negative_rate": 0.1},
            checkpoints={"interval": "5m"},
            weights={"interval": "30s"},
        )
        traffic = Traffic(click_rate=0.02, events_per_second=1000)
        deployment.write(traffic.batches(EVENTS))
        deployment.close_clicks(int(traffic.time_of(EVENTS)))
        for command, counter in (("join", "impressions_total"), ("train", "examples_total")):
            process = deployment.start(command)
            process.until(lambda: process.metric(counter))  # noqa: B023 - start-up is not counted
            cpu, count = cpu_seconds(process.child.pid), process.metric(counter)
            process.says("caught up")
            cpu, total = cpu_seconds(process.child.pid) - cpu, process.metric(counter)
            print(f"{command}: {1e6 * cpu / (total - count):.2f} µs CPU, {total:,.0f} read")
            process.reaches("learning").stop()


if __name__ == "__main__":
    main()
