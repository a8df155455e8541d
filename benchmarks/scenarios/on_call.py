"""What the engineer on call sees of a world: `status`, the dashboard's first panel, and alerts.

The trainer's metrics are read at every tick, and `promtool` evaluates the shipped rules on them.
"""

import json
import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks.scenarios.running import Simulation
from benchmarks.scenarios.world import World
from stream_ftrl.config.base import SECOND
from stream_ftrl.metrics.catalogue import CATALOGUE
from stream_ftrl.metrics.collector import StatusCollector
from stream_ftrl.trainer.overview import Overview, overview
from stream_ftrl.trainer.reports import Report

DEPLOY = Path(__file__).parents[2] / "deploy"
RULES = DEPLOY / "prometheus/alerts.yaml"
_DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
_HEALTH_PANEL = _DASHBOARD["panels"][1]["targets"][0]["expr"].replace("$model", "world")
_USED = set(re.findall(r"stream_ftrl_\w+", RULES.read_text()))
_FIRING = 'ALERTS{alertstate="firing"}'


class Signal(NamedTuple):
    """An alert, or a tile of the panel, with the first and the last tick at which it shows."""

    labels: dict[str, str]
    first: int
    last: int

    @property
    def reason(self) -> str | None:
        return self.labels.get("reason")

    @property
    def is_page(self) -> bool:
        return self.labels.get("severity") == "critical"


class OnCall:
    """Watches a run. Pass it to `run` as `watch`."""

    def __init__(self, world: World) -> None:
        self.overviews: dict[int, Overview] = {}
        """What `status` shows, at each tick at which the troubles change."""
        self._tick = world.tick
        self._ticks = 0
        self._series: dict[str, dict[int, float]] = defaultdict(dict)
        self._causes: list[str] = []

    def __call__(self, simulation: Simulation) -> None:
        status = simulation.status()
        self._ticks += 1
        self._series['up{job="stream-ftrl"}'][self._ticks] = 1
        for family in StatusCollector(CATALOGUE, lambda: status).collect():
            for name, labels, value, *_ in family.samples:
                if name in _USED:
                    pairs = ",".join(f"{key}={json.dumps(text)}" for key, text in labels.items())
                    self._series[f"{name}{{{pairs}}}"][self._ticks] = value
        causes = [trouble.cause for trouble in status.troubles]
        if causes != self._causes:
            self._causes = causes
            self.overviews[simulation.now] = ask_status(simulation)

    def status_at(self, time: int) -> Overview:
        return self.overviews[max(each for each in self.overviews if each <= time)]

    def signals(self) -> tuple[list[Signal], list[Signal]]:
        """Return the alerts that have fired and the panel's tiles, each the earliest first."""
        every_tick = f"{self._ticks * self._tick - 1}ms:{self._tick}ms"
        queries = [
            f"{end}_over_time(timestamp({query})[{every_tick}])"
            for query in (_FIRING, _HEALTH_PANEL)
            for end in ("min", "max")
        ]
        alert_firsts, alert_lasts, tile_firsts, tile_lasts = self._evaluate(queries)
        return _signals(alert_firsts, alert_lasts), _signals(tile_firsts, tile_lasts)

    def _evaluate(self, queries: list[str]) -> list[dict[str, float]]:
        """Return each query's values at the last tick, by their labels."""
        series = [
            {"series": name, "values": " ".join(map(str, self._filled(values)))}
            for name, values in self._series.items()
        ]
        end = f"{self._ticks * self._tick}ms"
        # promtool prints a result only if it is not the expected one, so nothing is expected.
        tests = [{"expr": query, "eval_time": end} for query in queries]
        step = f"{self._tick}ms"
        group = {"interval": step, "input_series": series, "promql_expr_test": tests}
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
            json.dump(
                {"rule_files": [str(RULES)], "evaluation_interval": step, "tests": [group]}, file
            )
            file.flush()
            result = subprocess.run(
                ["promtool", "test", "rules", file.name], capture_output=True, text=True
            )
        printed = dict(re.findall(r'expr: (".*"), time: .*\s+exp: nil\s+got: (.*)', result.stderr))
        got = {json.loads(query): samples for query, samples in printed.items()}
        if queries[-1] not in got:  # the panel always shows something
            raise RuntimeError(result.stderr)
        return [
            {labels: float(value) for labels, value in re.findall(r"{(.*?)} ([\d.E+]+)", samples)}
            for samples in (got.get(query, "") for query in queries)
        ]

    def _filled(self, values: dict[int, float]) -> list[float | str]:
        """Return a value for every tick. Prometheus marks a series as stale when it is gone."""
        return [
            values.get(tick, "stale" if tick - 1 in values else "_")
            for tick in range(self._ticks + 1)
        ]


def ask_status(simulation: Simulation) -> Overview:
    """Return what `stream-ftrl status -c world.yaml` shows now."""
    sent = msgspec.json.encode(Report.of(simulation.status()))
    report = msgspec.json.decode(sent, type=Report)
    rig = simulation.rig
    checkpoints = rig.logs[rig.settings.topic("checkpoints")]
    weights = rig.logs[rig.settings.topic("weights")]
    return overview("world", report, checkpoints, weights, "-c world.yaml", rig.clock.now())


def _signals(firsts: dict[str, float], lasts: dict[str, float]) -> list[Signal]:
    signals = [
        Signal(
            labels=dict(re.findall(r'(\w+)="(.*?)"', labels)),
            first=round(seconds * SECOND),
            last=round(lasts[labels] * SECOND),
        )
        for labels, seconds in firsts.items()
    ]
    return sorted(signals, key=lambda signal: signal.first)
