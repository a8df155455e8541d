"""Resident memory of one replay of 50 million Kafka records: a simulated log, read in laps."""

from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.common import deployed, kafka, memory
from stream_ftrl.cli import main as command_line
from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.sources.kafka.source import TopicSource
from tests.traffic import Traffic

EVENTS, RATE, LAPS = 3_000_000, 1000, 17
LAP_TIME = EVENTS // RATE * SECOND + 20 * MINUTE


class Laps(TopicSource):
    """Each lap has later offsets and timestamps, so the join sees one long log."""

    def add(self, numbers, offsets, ends):
        self._lengths, self._laps = ends, np.zeros_like(ends)
        super().add(numbers, offsets, LAPS * ends)
        read = self._reader.read

        def read_in_laps(*arguments):
            records, notices = read(*arguments)
            laps = self._laps[records.partitions]
            records.offsets[:] += laps * ends[records.partitions]
            records.timestamps[:] += laps * LAP_TIME
            return records, notices

        self._reader.read = read_in_laps

    def read(self, timeout):
        records, before = super().read(timeout), self._laps
        self._laps = self.positions // self._lengths
        self._read_only(self._reading & (self._laps == before))
        if self._laps.min() > before.min() and self.name.endswith("impressions"):
            print(
                f"{self.positions.sum():>11,} impressions: resident {memory('VmRSS') >> 20} MiB, "
                f"peak so far {memory('VmHWM') >> 20} MiB",
                flush=True,
            )
        return records

    def _at(self, chosen, offsets):
        return super()._at(chosen, offsets % self._lengths)


def replay_in_laps(config: Path) -> None:
    times = [f"--set={side}.time=$timestamp" for side in ("impressions", "clicks")]
    arguments = ["stream-ftrl", "replay", "-c", str(config), "--no-served", *times]
    with patch("stream_ftrl.sources.kafka.topics.TopicSource", Laps), patch("sys.argv", arguments):
        command_line()


def main() -> None:
    with kafka() as broker, deployed(broker) as deployment:
        deployment.impressions = deployment.impressions._replace(partitions=6)
        deployment.clicks = deployment.clicks._replace(partitions=4)
        deployment.configure(sampling={"negative_rate": 0.1})
        traffic = Traffic(click_rate=0.02, events_per_second=RATE)
        deployment.write(traffic.batches(EVENTS))
        deployment.close_clicks(int(traffic.time_of(EVENTS)))
        replay_in_laps(deployment.config)


if __name__ == "__main__":
    main()
