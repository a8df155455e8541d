"""The server's metrics. With several workers, prometheus_client sums them through files."""

import os
from collections.abc import Iterable, Mapping
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
_PREFIX, _MOST_FIELDS, _LONGEST_NAME = "stream_ftrl_serve_", 255, 100
_SECONDS = 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.5


class ServerMetrics:
    def __init__(self, labels: Mapping[str, str]) -> None:
        """`labels` has each model's label, by its name in answers.

        What belongs to no one model, such as a request, is labelled with the first.
        """
        self._labels = labels
        self._model = model = next(iter(labels.values()))
        self._registry = CollectorRegistry()
        self._fields: set[str] = set()
        self._requests = self._counter("requests", "Requests by answer.", "route", "code")
        self._events = self._counter(
            "events", "Events that were `scored` or `malformed`.", "outcome"
        )
        self._values = self._counter(
            "values", "Sampled values, `known` or `unknown`.", "field", "kind"
        )
        self._choices = self._counter("choices", "Answers that chose something.").labels(model)
        self._changed = self._counter(
            "changed_choices", "Choices that exploration changed."
        ).labels(model)
        arms = self._counter("arm_requests", "Requests to choose, by their arm.", "arm")
        self._of_arm = cache(partial(arms.labels, model))  # finding a label is slow
        self._seconds = Histogram(
            f"{_PREFIX}request_seconds",
            "Time to answer.",
            ["model", "route"],
            registry=self._registry,
            buckets=_SECONDS,
        )
        self._version = self._gauge("version", "Of the weights in use.")
        self._age = self._gauge("age_seconds", "Time since they were published.")
        self.count_events(0, 0)

    def count_request(self, route: str, code: int, seconds: float) -> None:
        self._requests.labels(self._model, route, code).inc()
        self._seconds.labels(self._model, route).observe(seconds)

    def count_events(self, scored: int, bad: int) -> None:
        self._events.labels(self._model, "scored").inc(scored)
        self._events.labels(self._model, "malformed").inc(bad)

    def count_choice(self, changed: bool) -> None:
        self._choices.inc()
        self._changed.inc(changed)

    def count_arm(self, name: str | None) -> None:
        self._of_arm(name or "").inc()

    def count_values(self, model: str, values: Iterable[tuple[str, bool]]) -> None:
        for name, known in values:
            field = name[:_LONGEST_NAME].encode(errors="replace").decode()
            if len(self._fields) < _MOST_FIELDS:
                self._fields.add(field)
            label = field if field in self._fields else "*"
            self._values.labels(self._labels[model], label, "known" if known else "unknown").inc()

    def page(self, models: Mapping[str, tuple[int, float]]) -> bytes:
        """Return the metrics as text. `models` has the version and the age of each."""
        # Of two models with one label, the one that is further behind is set last.
        for model, (version, age) in sorted(models.items(), key=lambda named: -named[1][0]):
            self._version.labels(self._labels[model]).set(version)
            self._age.labels(self._labels[model]).set(age)
        if SHARED_FOLDER not in os.environ:
            return generate_latest(self._registry)
        MultiProcessCollector(together := CollectorRegistry())  # type: ignore[no-untyped-call]
        return generate_latest(together)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, meaning, ["model", *labels], registry=self._registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(
            _PREFIX + name,
            meaning,
            ["model"],
            registry=self._registry,
            multiprocess_mode="mostrecent",
        )
