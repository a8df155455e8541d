"""Self-tuning over 50 million simulated events with one drift: scales, calibration and deltas."""

import numpy as np

from stream_ftrl.config.model import ModelSettings
from stream_ftrl.metrics.quality import Evaluator
from stream_ftrl.model.model import Model
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from tests.traffic import Traffic

EVENTS, STEP, RATE = 50_000_000, 2_500_000, 1000
VERSION = 25 * RATE  # events between published versions


class Run:
    def __init__(self, self_tuning: bool) -> None:
        self.model = Model(ModelSettings(self_tuning=self_tuning))
        self.evaluator, self.delta_rows, self._usual = Evaluator(STEP), [], 0

    def learn(self, rows, number: int) -> None:
        """Sorting a model is slow, so where no scale moves, only every 50th delta is measured."""
        scales = self.model.fields.scales()
        before = (
            self.model.weights() if self.model.settings.self_tuning or not number % 50 else None
        )
        predictions = self.model.learn(rows)
        self.evaluator.add(rows.labels, rows.weights, predictions)
        size, moved = self._usual, self.model.fields.scales() != scales
        if moved or not number % 50:
            size = (
                SortedWeights.of(self.model.weights()).changes_since(SortedWeights.of(before)).size
            )
        self._usual = self._usual if moved and number else size
        self.delta_rows.append(size)


def main() -> None:
    traffic = Traffic(11, events_per_second=RATE, drift_at=EVENTS // 2)
    tuned, fixed = Run(True), Run(False)
    for number, batch in enumerate(traffic.batches(EVENTS, VERSION, drain=False)):
        rows = batch.rows()
        for run in (tuned, fixed):
            run.learn(rows, number)
        if traffic.position % STEP == 0:
            ours, theirs = tuned.evaluator.recent(), fixed.evaluator.recent()
            scales = " ".join(f"{a:.2f}/{c:.2f}" for a, c in tuned.model.fields.scales().values())
            print(
                f"{traffic.position / 1e6:4.1f}M: loss {ours.log_loss:.4f} (fixed "
                f"{theirs.log_loss:.4f}), calibration {ours.calibration:.3f}, scales {scales}",
                flush=True,
            )
    ratio = np.mean(tuned.delta_rows) / np.mean(fixed.delta_rows)
    print(f"The mean delta has {ratio:.2f} times the rows that it has with fixed rates.")


if __name__ == "__main__":
    main()
