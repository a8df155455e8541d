"""Everything that can be wrong with a running model: how urgent it is, and what to do.

`status`, the progress line, the dashboard and the alerts all take their words from this table, and
`make docs` makes docs/health.md from it.
"""

from enum import IntEnum, StrEnum, auto
from typing import NamedTuple


class Level(IntEnum):
    """How urgent a cause is. It is the value of the metric `health`."""

    HEALTHY = 0
    WARNING = 1
    CRITICAL = 2


class Cause(StrEnum):
    """What a model's health comes down to. Users see it as the `reason`."""

    HEALTHY = auto()
    OUTAGE = auto()
    NO_TRAINER = auto()
    STUCK = auto()
    DISCONNECTED = auto()
    INPUT_STOPPED = auto()
    CONFIRMATIONS_LOST = auto()
    UNMATCHED_CLICKS = auto()
    MALFORMED_CLICKS = auto()
    SLOW_CLICKS = auto()
    LATE_CLICKS = auto()
    LATE_IMPRESSIONS = auto()
    SAME_INPUTS = auto()
    LEAK = auto()
    NO_FEATURES = auto()
    NOT_FINITE = auto()
    LABEL_SHIFT = auto()
    WORSE_THAN_CONSTANT = auto()
    STALE_CHECKPOINT = auto()
    RETENTION = auto()
    FROZEN = auto()
    WORSE = auto()
    TOO_FEW_CLICKS = auto()
    NO_EXAMPLES = auto()
    SKIPPING = auto()
    BEHIND = auto()
    WARMING_UP = auto()
    STARTING = auto()

    @classmethod
    def of(cls, reason: str) -> "Cause":
        """Return the cause that a refusal's reason stands for."""
        renamed = {"click_coverage": cls.UNMATCHED_CLICKS, "calibration": cls.WORSE}
        return renamed.get(reason) or cls(reason)

    @property
    def level(self) -> Level:
        return ADVICE[self].level

    @property
    def meaning(self) -> str:
        return ADVICE[self].meaning


class Advice(NamedTuple):
    level: Level
    meaning: str
    steps: tuple[str, ...] = ()
    """What to do, in order. A command is in backticks, and lacks its settings."""


# Two steps depend on the model's checkpoints, so `status` fills them in.
SKIP = "{skip}"
"""Go back to before the trouble, and leave out all since."""
RELEARN = "{relearn}"
"""Go back to before the trouble, and learn all since again, under the mended settings."""

_CHECK = "`stream-ftrl check` shows what the topics hold."
_WIDER_GRACE = "Set join.grace as the detail says, and restart the trainer and any workers."

ADVICE = {
    Cause.HEALTHY: Advice(Level.HEALTHY, "all is well"),
    Cause.OUTAGE: Advice(
        Level.HEALTHY,
        "clicks or confirmations were lost for a while, so their impressions were left out",
        ("Find out why they were lost. The model needs nothing, since no label is wrong.",),
    ),
    Cause.NO_TRAINER: Advice(
        Level.CRITICAL,
        "no trainer is running, and scorers keep their version",
        (
            "Read its last log line, or look for a pod that is pending or evicted.",
            "Start it again: `stream-ftrl {role}`",
        ),
    ),
    Cause.STUCK: Advice(
        Level.CRITICAL,
        "the process runs, but its loop has stopped turning",
        ("Kill it, and start it again. It goes on from its last checkpoint.",),
    ),
    Cause.DISCONNECTED: Advice(
        Level.CRITICAL,
        "Kafka or the Schema Registry does not answer, so nothing is learnt",
        ("The log says which. Mend it or the network, and the process goes on by itself.",),
    ),
    Cause.INPUT_STOPPED: Advice(
        Level.CRITICAL,
        "an input has stopped, so nothing is learnt",
        (
            "Mend the pipeline that writes that topic. For the examples topic, see the workers.",
            "Let its backlog flow. Learning goes on by itself, without what lost its clicks.",
        ),
    ),
    Cause.CONFIRMATIONS_LOST: Advice(
        Level.CRITICAL,
        "confirmations are lost, so impressions that were shown are not learnt",
        (
            f"Compare their ids, shape and delays with the settings. {_CHECK}",
            "Mend their producer, or raise only_if.window and restart. No label is wrong.",
        ),
    ),
    Cause.UNMATCHED_CLICKS: Advice(
        Level.CRITICAL,
        "clicks do not find their impressions, so the labels are wrong and nothing is published",
        (f"Mend the ids that the clicks carry, or clicks.id. {_CHECK}", SKIP),
    ),
    Cause.MALFORMED_CLICKS: Advice(
        Level.CRITICAL,
        "clicks cannot be read, so the labels are wrong and nothing is published",
        (f"Mend the producer of the clicks. {_CHECK}", SKIP),
    ),
    Cause.SLOW_CLICKS: Advice(
        Level.CRITICAL,
        "clicks are dated after the window, so the labels are wrong and nothing is published",
        ("Set join.window as the detail says, and restart the trainer and any workers.", RELEARN),
    ),
    Cause.LATE_CLICKS: Advice(
        Level.CRITICAL,
        "clicks arrive after the grace, so the labels are wrong and nothing is published",
        (_WIDER_GRACE, RELEARN),
    ),
    Cause.LATE_IMPRESSIONS: Advice(
        Level.CRITICAL,
        "impressions arrive after the grace, so the labels are biased and nothing is published",
        (_WIDER_GRACE, RELEARN),
    ),
    Cause.SAME_INPUTS: Advice(
        Level.CRITICAL,
        "every impression is its own click, so nothing is published",
        ("Set `where` for impressions and clicks, and restart the trainer and workers.", RELEARN),
    ),
    Cause.LEAK: Advice(
        Level.CRITICAL,
        "a field gives the label away, so nothing is published",
        ("Set that field to `ignore` under `features`, and restart the trainer.", RELEARN),
    ),
    Cause.NO_FEATURES: Advice(
        Level.CRITICAL,
        "the examples have no features, so nothing is published",
        (f"Mend `features` or impressions.features, and restart the trainer. {_CHECK}", RELEARN),
    ),
    Cause.NOT_FINITE: Advice(
        Level.CRITICAL,
        "some weights are not finite, so nothing is published",
        ("Look for a huge number with `transform: none`. Mend it, and restart.", RELEARN),
    ),
    Cause.LABEL_SHIFT: Advice(
        Level.CRITICAL,
        "a click rate has jumped, as in a sale or a flood of bots, and the change is held for now",
        (
            "If the change is real, wait, or serve it now and stop here: "
            "`stream-ftrl snapshots accept`",
            "If it is not, freeze before the hold runs out: `stream-ftrl snapshots freeze`",
            "Stop the bots, or mend the fault.",
            SKIP,
            "Publish again: `stream-ftrl snapshots resume`",
        ),
    ),
    Cause.WORSE_THAN_CONSTANT: Advice(
        Level.CRITICAL,
        "the model predicts worse than a constant click rate",
        (
            "Look for a feature whose meaning has changed, a large number with `transform: none`, "
            "or learning rates that are too high. Mend it, and restart the trainer.",
            "Find a generation from before the loss rose: `stream-ftrl snapshots list`",
            "Serve it, and learn on from there: `stream-ftrl snapshots rollback GENERATION`",
        ),
    ),
    Cause.STALE_CHECKPOINT: Advice(
        Level.CRITICAL,
        "checkpoints are not being written",
        ("The log says why. Check quotas, and the in-sync replicas of the checkpoints topic.",),
    ),
    Cause.RETENTION: Advice(
        Level.CRITICAL,
        "retention may soon delete records that have not been learnt",
        ("Raise retention.ms of every input topic now.", "If learning is late, find out why."),
    ),
    Cause.FROZEN: Advice(
        Level.WARNING,
        "publishing is frozen until `snapshots resume`",
        (
            f"Only if it was frozen for wrong labels: stop their cause. {SKIP}",
            "Publish again: `stream-ftrl snapshots resume`",
        ),
    ),
    Cause.WORSE: Advice(
        Level.WARNING,
        "new versions predict worse than the served one, which stays",
        (
            "Wait, since this mostly passes. If it began with new settings, take them back.",
            "To serve the new model all the same: `stream-ftrl snapshots accept`",
        ),
    ),
    Cause.TOO_FEW_CLICKS: Advice(
        Level.WARNING, "the gate needs more clicks to judge a new version", ("Wait for them.",)
    ),
    Cause.NO_EXAMPLES: Advice(
        Level.WARNING,
        "no impression has been learnt lately, so there is nothing new to publish",
        (f"If there should be traffic, look at its producer and at impressions.where. {_CHECK}",),
    ),
    Cause.SKIPPING: Advice(
        Level.WARNING,
        "event time is in a skip, so nothing is learnt",
        (
            "Wait for its end. `stream-ftrl snapshots show` lists the skips.",
            "If it is a mistake: `stream-ftrl snapshots unskip FROM..TO`",
        ),
    ),
    Cause.BEHIND: Advice(
        Level.WARNING,
        "learning is behind the log",
        (
            "Wait if the delay falls. A trainer that has just started publishes once caught up.",
            "If the CPU is full, lower sampling.negative_rate, or add workers.",
            "If it is not, look for a producer's open transaction, or lower join.idle_timeout.",
        ),
    ),
    Cause.WARMING_UP: Advice(
        Level.WARNING,
        "the first version needs a window, a grace and enough clicks",
        (f"Wait. If that time has passed, {_CHECK}",),
    ),
    Cause.STARTING: Advice(Level.WARNING, "the process is starting or stopping", ("Wait.",)),
}
