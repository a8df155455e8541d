"""Every metric of a trainer or a worker, declared once.

`CATALOGUE` lists the groups of metrics. `collector.py` makes /metrics from that list, and
`make docs` makes the tables of docs/metrics.md from it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from stream_ftrl import __version__
from stream_ftrl.batches import Side
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.metrics import health
from stream_ftrl.metrics.collector import Buckets, Group, Metric
from stream_ftrl.metrics.experiment import ExperimentResult
from stream_ftrl.metrics.logged import LoggedComparison
from stream_ftrl.metrics.outcomes import DELAY_BOUNDS, JoinStats
from stream_ftrl.metrics.quality import Quality
from stream_ftrl.metrics.status import FreshState, FreshStats, Phase, PublishStats, Status
from stream_ftrl.model.model import ModelStats

_VERDICTS = ("better", "worse", "cannot tell")


def _settled(outcomes: dict[str, int]) -> dict[str, int]:
    """Return the counts without `held`, which can fall, and so is no counter."""
    return {outcome: count for outcome, count in outcomes.items() if outcome != "held"}


def _by_arm(figure: str) -> Callable[[ExperimentResult], dict[str, float]]:
    """Return a reader of one figure of each arm that has it."""

    def read(experiment: ExperimentResult) -> dict[str, float]:
        values = {name: getattr(arm, figure) for name, arm in experiment.arms.items()}
        return {name: value for name, value in values.items() if value is not None}

    return read


def _arm_differences(experiment: ExperimentResult) -> dict[tuple[str, str], float]:
    """Return each arm's difference from the control, and its bounds."""
    return {
        (name, bound): value
        for bound, figure in {"mean": "difference", "low": "low", "high": "high"}.items()
        for name, value in _by_arm(figure)(experiment).items()
    }


def _held(join: JoinStats) -> dict[str, int]:
    """Return how many records of each input wait for their outcome."""
    sides = zip(Side, (join.impressions, join.clicks, join.confirmations), strict=True)
    return {side.label: outcomes["held"] for side, outcomes in sides if outcomes}


def _malformed(join: JoinStats, sides: tuple[Side, ...]) -> dict[tuple[str, str], int]:
    """Return the counts of malformed records, by input and parse error.

    Every reason is there from zero: Prometheus misses the step that creates a series.
    """
    return {
        (side.label, parse_error.name.lower()): join.malformed.get((side, parse_error), 0)
        for side in sides
        for parse_error in ParseError
        if parse_error
    }


def _click_delays(join: JoinStats) -> Buckets:
    bounds = (DELAY_BOUNDS / 1000).tolist()
    return Buckets(bounds, join.delay_counts, join.delay_sum_ms / 1000)


def _scales(status: Status) -> dict[tuple[str, str], float]:
    return {
        (field, kind): scale
        for field, pair in (status.scales or {}).items()
        for kind, scale in zip(("linear", "factors"), pair, strict=True)
    }


def _by_slice(figure: str) -> Callable[[Status], dict[tuple[str, str], float]]:
    """Return a reader of one figure of `SliceQuality`, by field and value."""
    return lambda status: {
        (field, value): getattr(quality, figure)
        for field, values in status.slices.items()
        for value, quality in values.items()
    }


def _shifted(status: Status) -> dict[tuple[str, str], float]:
    """Return 1 for each slice whose click rate has jumped, and 0 for the others that are shown.

    The gate also watches the fields that are not in `metrics.slices`.
    """
    names = status.weights.shifted.values() if status.weights else ()
    return {**_by_slice("shifted")(status), **dict.fromkeys(names, 1)}


def _difference(comparison: LoggedComparison) -> dict[str, float]:
    """Return our loss minus the logged model's, and its interval if there is one."""
    gap = comparison.difference
    figures = {"mean": gap.difference, "low": gap.low, "high": gap.high}
    return {name: figure for name, figure in figures.items() if figure is not None}


def _age(status: Status, milliseconds: int) -> float:
    """Return the seconds since this wall time."""
    return (status.clock.now() - milliseconds) / 1000


class _Snapshot(NamedTuple):
    """What is shown of a checkpoint and of a version of the weights."""

    number: int
    age: float
    size: int
    seconds: float


def _snapshots(status: Status) -> dict[str, _Snapshot]:
    """Return the newest snapshot of each kind."""
    newest = {}
    if checkpoint := status.checkpoint:
        age = _age(status, checkpoint.written_at)
        newest["checkpoint"] = _Snapshot(
            checkpoint.generation, age, checkpoint.size, checkpoint.seconds
        )
    weights = status.weights
    if weights and weights.version is not None and weights.published_at is not None:
        age = _age(status, weights.published_at)
        newest["weights"] = _Snapshot(
            weights.version, age, weights.last_bytes, weights.last_seconds
        )
    return newest


def _by_snapshot(figure: Callable[[_Snapshot], float]) -> Callable[[Status], dict[str, float]]:
    """Return a reader of one figure of the newest snapshots, by kind."""
    return lambda status: {kind: figure(each) for kind, each in _snapshots(status).items()}


# fmt: off
HEALTH = Group[Status]("Health", lambda status: status, [
    Metric("gauge", "info", "Always 1. The labels give the command and the release.",
           lambda s: {(s.role, __version__): 1}, ("role", "version")),
    Metric("gauge", "health",
           "A series for each thing that is wrong: 2 if critical, and 1 for a warning. "
           "0 if the process is healthy.",
           lambda s: {(t.cause, t.cause.meaning): t.cause.level for t in health.current(s)},
           ("reason", "meaning")),
    Metric("gauge", "health_duration_seconds", "For how long that has been so.",
           lambda s: {t.cause: _age(s, t.since) for t in health.current(s)}, ("reason",)),
    Metric("gauge", "state", "1 for the current state and 0 for the others.",
           lambda s: {phase: phase == s.phase for phase in Phase}, ("state",)),
    Metric("gauge", "delay_seconds", "How far learning is behind, beyond window plus grace.",
           lambda s: s.delay_seconds),
    Metric("gauge", "lag_records", "Records not read yet. A healthy trainer lags by a window.",
           lambda s: s.lag, ("input",)),
    Metric("gauge", "retention_headroom_seconds",
           "How long the reader could stand still before retention deletes what it needs.",
           lambda s: s.retention_headroom_seconds),
    Metric("gauge", "backfill_remaining_seconds", "Estimated time until a backfill is caught up.",
           lambda s: s.eta_seconds),
    Metric("counter", "malformed_total", "Malformed records by reason.",
           lambda s: _malformed(s.join, s.settings.sides) if s.join else None, ("input", "reason")),
])

QUALITY = Group[Quality]("Quality", lambda status: status.quality, [
    Metric("gauge", "log_loss", "Log loss of the predictions made before learning.",
           lambda q: q.log_loss),
    Metric("gauge", "normalized_entropy",
           "Log loss over that of always predicting the click rate. Under 1 is better than that.",
           lambda q: q.normalized_entropy),
    Metric("gauge", "auc", "Area under the ROC curve.", lambda q: q.auc),
    Metric("gauge", "calibration_ratio",
           "Clicks that the served version predicts over observed clicks. 1 is right.",
           lambda q: q.calibration),
    Metric("gauge", "click_ratio", "The share of impressions that were clicked.",
           lambda q: q.click_rate),
    Metric("gauge", "evaluated_clicks", "Clicks behind these figures. With few, they are noise.",
           lambda q: q.clicks),
])

MODEL = Group[ModelStats]("Model", lambda status: status.model, [
    Metric("counter", "examples_total", "Examples learnt.", lambda m: m.examples),
    Metric("gauge", "features", "Features held.", lambda m: m.features),
    Metric("gauge", "nonzero_linear_weights", "Features whose linear weight is not zero.",
           lambda m: m.nonzero_linear),
    Metric("gauge", "factor_vectors", "Features that have earned a factor vector.",
           lambda m: m.factor_vectors),
    Metric("gauge", "nonzero_factor_vectors", "Factor vectors that are not zero.",
           lambda m: m.nonzero_factors),
    Metric("gauge", "model_bytes", "Memory that the model takes.", lambda m: m.bytes),
    Metric("gauge", "model_budget_bytes", "Memory that the model may take.",
           lambda m: m.budget_bytes),
    Metric("counter", "features_removed_total", "Features `evicted` for room or `expired` as idle.",
           lambda m: {"evicted": m.evicted, "expired": m.expired}, ("reason",)),
    Metric("gauge", "history_values", "Values that have a history.", lambda m: m.history_values),
    Metric("counter", "history_evicted_total", "Values whose history was evicted for room.",
           lambda m: m.history_evicted),
])

FIELDS = Group[Status]("Fields", lambda status: status if status.scales else None, [
    Metric("gauge", "field_scale",
           "What a field's `linear` weights or `factors` are multiplied by. It starts at 1.",
           _scales, ("field", "kind")),
    Metric("gauge", "field_half_life_seconds",
           "The half-life that a field has learnt. It starts at 7 days.",
           lambda s: s.half_lives, ("field",)),
    Metric("gauge", "feature_missing", "1 for a listed feature or slice that recent examples lack.",
           lambda s: s.missing, ("field",)),
])

SLICES = Group[Status]("Slices", lambda status: status, [
    Metric("gauge", "slice_impressions", "Recent impressions of one of the 20 commonest values.",
           _by_slice("impressions"), ("field", "value")),
    Metric("gauge", "slice_clicks", "Their clicks.", _by_slice("clicks"), ("field", "value")),
    Metric("gauge", "slice_log_loss", "Their log loss.", _by_slice("log_loss"), ("field", "value")),
    Metric("gauge", "slice_calibration_ratio",
           "Clicks that the served version predicts for them over observed clicks.",
           _by_slice("calibration"), ("field", "value")),
    Metric("gauge", "slice_shifted", "1 while the gate finds that their click rate has jumped.",
           _shifted, ("field", "value")),
])

LOGGED = Group[LoggedComparison]("Logged predictions", lambda status: status.logged, [
    Metric("gauge", "logged_prediction_log_loss",
           "Of `logged` predictions and `ours`, on the same events.",
           lambda both: {name: q.log_loss for name, q in both.qualities.items()}, ("source",)),
    Metric("gauge", "logged_prediction_calibration_ratio",
           "Likewise, predicted over observed clicks.",
           lambda both: {name: q.calibration for name, q in both.qualities.items()},
           ("source",)),
    Metric("gauge", "logged_prediction_examples", "How many recent examples have both.",
           lambda both: both.qualities["ours"].examples),
    Metric("gauge", "logged_prediction_difference",
           "Our served log loss minus theirs: its `mean`, and a 95% interval, `low` to `high`.",
           _difference, ("bound",)),
    Metric("gauge", "logged_prediction_verdict",
           "1 for what ours is: `better`, `worse` or `cannot tell`.",
           lambda both: {each: each == both.difference.verdict for each in _VERDICTS},
           ("verdict",)),
])

EXPERIMENT = Group[ExperimentResult]("Experiment", lambda status: status.experiment, [
    Metric("gauge", "experiment_info",
           "Always 1, with the experiment's name, its control and the unit of its intervals.",
           lambda e: {(e.name, e.control or "", e.unit): 1}, ("experiment", "control", "unit")),
    Metric("gauge", "experiment_split_broken",
           "1 while the arms' sizes do not fit their shares. Absent without `experiment.arms`.",
           lambda e: None if e.split == "untested" else e.split == "broken"),
    Metric("gauge", "experiment_uncounted_impressions",
           "Impressions `without_arm`, or `in_other_arms` than those that there is room for.",
           lambda e: {"without_arm": e.without_arm, "in_other_arms": e.in_other_arms}, ("reason",)),
    Metric("gauge", "arm_impressions", "An arm's impressions since the experiment began.",
           _by_arm("impressions"), ("arm",)),
    Metric("gauge", "arm_clicks", "Their clicks.", _by_arm("clicks"), ("arm",)),
    Metric("gauge", "arm_click_rate", "Their click rate.", _by_arm("click_rate"), ("arm",)),
    Metric("gauge", "arm_difference",
           "Its click rate minus the control's: the `mean`, and an always valid 95% interval, "
           "`low` to `high`.",
           _arm_differences, ("arm", "bound")),
    Metric("gauge", "arm_verdict", "1 for what the arm is: `better`, `worse` or `cannot tell`.",
           lambda e: {(name, each): each == arm.verdict
                      for name, arm in e.arms.items() for each in _VERDICTS},
           ("arm", "verdict")),
])

# The workers export these, and a sum over a model's processes must not count them twice.
JOIN = Group[JoinStats]("Join", lambda status: None if status.role == "train" else status.join, [
    Metric("counter", "impressions_total", "Impressions by outcome.",
           lambda j: _settled(j.impressions), ("outcome",)),
    Metric("counter", "clicks_total", "Clicks by outcome.",
           lambda j: _settled(j.clicks), ("outcome",)),
    Metric("counter", "confirmations_total", "Events of `only_if` by outcome, if that is set.",
           lambda j: _settled(j.confirmations), ("outcome",)),
    Metric("counter", "clicked_unconfirmed_total",
           "Impressions that were clicked and are `unconfirmed`: a confirmation was lost or late.",
           lambda j: j.clicked_unconfirmed if j.confirmations else None),
    Metric("gauge", "held_records", "Records that are read and wait for their outcome.",
           _held, ("input",)),
    Metric("counter", "after_quiet_total",
           "Records dated before a time at which their partition was taken to be idle.",
           lambda j: j.after_quiet),
    Metric("counter", "clicks_due_total", "Clicks whose time the join has passed.",
           lambda j: j.clicks_due),
    Metric("counter", "clicks_covered_total",
           "Due clicks that had found their impression. Covered over due is the click coverage.",
           lambda j: j.clicks_covered),
    Metric("histogram", "click_delay_seconds", "Time from an impression to its matched click.",
           _click_delays),
    Metric("gauge", "join_bytes", "Memory that the join takes.", lambda j: j.bytes),
])

SNAPSHOTS = Group[Status]("Snapshots", lambda status: status if status.weights else None, [
    Metric("gauge", "snapshot_version",
           "Generation of the newest `checkpoint`, and version of the served `weights`.",
           _by_snapshot(lambda newest: newest.number), ("kind",)),
    Metric("gauge", "snapshot_age_seconds", "Time since it was written.",
           _by_snapshot(lambda newest: newest.age), ("kind",)),
    Metric("gauge", "snapshot_size_bytes", "Its size on the topic.",
           _by_snapshot(lambda newest: newest.size), ("kind",)),
    Metric("gauge", "snapshot_duration_seconds", "How long it took to write.",
           _by_snapshot(lambda newest: newest.seconds), ("kind",)),
    Metric("gauge", "snapshot_interval_seconds", "How often one is due, from the settings.",
           lambda s: {"checkpoint": s.settings.checkpoints.interval / 1000,
                      "weights": s.settings.weights.interval / 1000}, ("kind",)),
])

SERVING = Group[PublishStats]("Serving", lambda status: status.weights, [
    Metric("counter", "published_bytes_total", "Bytes of weights published as `full` or `delta`.",
           lambda w: w.bytes_by_kind, ("kind",)),
    Metric("gauge", "served_weights", "Non-zero weights in the served version.",
           lambda w: w.nonzero),
    Metric("gauge", "clipped_weights", "Served weights that q2.13 cannot hold, and so are float32.",
           lambda w: w.clipped),
    Metric("counter", "gate_refusals_total", "Versions that the gate held back.",
           lambda w: w.refusals, ("reason",)),
    Metric("gauge", "gate_shut", "1 for the reason that the newest version is held back, if it is.",
           lambda w: {reason: reason == w.refusal for reason in w.refusals}, ("reason",)),
    Metric("gauge", "frozen", "1 while `snapshots freeze` or `pin` stops publishing.",
           lambda w: w.frozen),
])

FRESH = Group[FreshStats]("Fresh layer", lambda status: status.fresh, [
    Metric("gauge", "fresh_state", "1 for `on`, or for the reason that the layer is not served.",
           lambda f: {state: state == f.state for state in FreshState}, ("state",)),
    Metric("gauge", "fresh_age_seconds", "Age of the newest impression that it has learnt.",
           lambda f: f.age_seconds),
    Metric("gauge", "fresh_corrections", "Weights that it corrected in the last version offered.",
           lambda f: f.corrections),
    Metric("gauge", "fresh_early_click_ratio",
           "The share of clicks that come in `fresh.window`. With `only_if` it can exceed 1, "
           "if what is confirmed early is clicked much more than the rest.",
           lambda f: f.early_share),
    Metric("gauge", "fresh_gain_ratio", "The share of the loss on exact labels that it saves.",
           lambda f: f.gain),
])
# fmt: on

CATALOGUE: list[Group[Any]] = [
    HEALTH,
    QUALITY,
    SLICES,
    LOGGED,
    EXPERIMENT,
    MODEL,
    FIELDS,
    JOIN,
    SNAPSHOTS,
    SERVING,
    FRESH,
]
