"""Simulated impressions, their confirmations and clicks, with the labels by arithmetic."""

import json
from typing import NamedTuple

import numpy as np

START = 1_700_000_000_000


class Funnel(NamedTuple):
    """A column each. Delays count from the impression, and are infinite for what never comes."""

    times: np.ndarray
    campaigns: np.ndarray
    confirmed_after: np.ndarray
    clicked_after: np.ndarray
    own_ids_from: float = np.inf
    """From this row on a confirmation has an id of its own, and the click names that."""

    def labels(self, confirmation_window, click_window):
        """By impression id."""
        rows = np.flatnonzero(self.confirmed_after <= confirmation_window).tolist()
        return {f"i{row}": int(self.clicked_after[row] <= click_window) for row in rows}

    def impressions(self):
        pairs = enumerate(zip(self.times.tolist(), self.campaigns.tolist(), strict=True))
        return [
            {
                "impression_id": f"i{row}",
                "timestamp": time,
                "features": {"campaign": f"c{campaign}", "site": f"s{row % 7}"},
            }
            for row, (time, campaign) in pairs
        ]

    def confirmations(self):
        return [
            {"kind": "seen", "impression_id": f"i{row}", "own": self._own(row), "timestamp": time}
            for row, time in self._in_order(self.confirmed_after)
        ]

    def clicks(self):
        return [
            {"kind": "click", "impression_id": self._own(row), "timestamp": time}
            for row, time in self._in_order(self.clicked_after)
        ]

    def files(self, directory):
        """As arguments of `stream_ftrl.replay`."""
        sides = {
            "impressions": self.impressions(),
            "clicks": self.clicks(),
            "only_if": self.confirmations(),
        }
        for name, events in sides.items():
            (directory / name).write_text("\n".join(map(json.dumps, events)))
        return {name: directory / name for name in sides}

    def _own(self, row):
        return f"own{row}" if row >= self.own_ids_from else f"i{row}"

    def _in_order(self, delays):
        times = self.times + delays
        rows = np.argsort(times, kind="stable")[: np.isfinite(times).sum()]
        return zip(rows.tolist(), times[rows].astype(np.int64).tolist(), strict=True)


def sometimes(rng, chances, delays):
    return np.where(rng.random(len(delays)) < chances, np.floor(delays), np.inf)
