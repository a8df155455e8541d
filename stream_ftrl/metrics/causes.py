"""Everything that can be wrong with a running model: how urgent it is, and what to do.

`status`, the progress line, the dashboard and the alerts all take their words from this table, and
`make docs` makes docs/health.md from it.
"""

from collections.abc import Sequence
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
    STALLED = auto()
    NO_WORKERS = auto()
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
    INPUT_SILENT = auto()
    NO_TRAFFIC = auto()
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


class Step(NamedTuple):
    """One thing to do."""

    text: str
    command: str = ""
    """What follows `stream-ftrl`, without the model's settings."""


class Advice(NamedTuple):
    level: Level
    meaning: str
    steps: Sequence[Step] = ()


# `status` fits these three to the model.
START = Step("Start it again", "run")
SKIP = Step(
    "Once that is done, go back to before the trouble, and leave out all since",
    "snapshots rollback GENERATION --skip FROM..now",
)
RELEARN = Step(
    "Once that is done, go back to before the trouble, and learn all since again",
    "snapshots rollback GENERATION",
)

_CHECK = Step("See what the topics hold", "check")
_ACCEPT = "snapshots accept"
_RESUME = Step("Publish again", "snapshots resume")

ADVICE = {
    Cause.HEALTHY: Advice(Level.HEALTHY, "all is well"),
    Cause.OUTAGE: Advice(
        Level.HEALTHY,
        "clicks or confirmations were lost for a while, so their impressions are left out",
        [Step("Find out why they were lost. The model needs nothing, since no label is wrong")],
    ),
    Cause.NO_TRAINER: Advice(
        Level.CRITICAL,
        "the trainer is down or out of reach, and scorers keep their version",
        [Step("Read its last log line, or look for a pod that is pending or is killed"), START],
    ),
    Cause.STUCK: Advice(
        Level.CRITICAL,
        "the process runs, but its loop has stopped turning",
        [Step("Kill it. Nothing is lost, since it goes on from what it last stored"), START],
    ),
    Cause.DISCONNECTED: Advice(
        Level.CRITICAL,
        "Kafka or the Schema Registry does not answer, so nothing is learnt",
        [Step("The log says which. Mend it or the network, and the process goes on by itself")],
    ),
    Cause.INPUT_STOPPED: Advice(
        Level.CRITICAL,
        "clicks or confirmations have stopped while impressions go on, so nothing is learnt",
        [
            Step("Mend the pipeline that writes that topic"),
            Step("Let its backlog flow. Learning goes on by itself, without what lost its clicks"),
        ],
    ),
    Cause.STALLED: Advice(
        Level.CRITICAL,
        "a partition cannot be read on, so nothing is learnt",
        [
            Step("Look for a producer's open transaction there, or a lost leader"),
            Step("Once that is ended or mended, learning goes on by itself"),
        ],
    ),
    Cause.NO_WORKERS: Advice(
        Level.CRITICAL,
        "the workers write no examples, so nothing is learnt",
        [Step("Read their last log lines"), Step("Start them again", "join")],
    ),
    Cause.CONFIRMATIONS_LOST: Advice(
        Level.CRITICAL,
        "confirmations are lost, so impressions that were shown are not learnt",
        [
            Step("Compare their ids, shape and delays with the settings", "check"),
            Step("Mend their producer, or raise only_if.window and restart. No label is wrong"),
            Step("Wait, since this may take half an hour to clear"),
        ],
    ),
    Cause.UNMATCHED_CLICKS: Advice(
        Level.CRITICAL,
        "clicks do not find their impressions, so the labels are wrong",
        [_CHECK, Step("Mend the ids that the clicks carry, or clicks.id"), SKIP],
    ),
    Cause.MALFORMED_CLICKS: Advice(
        Level.CRITICAL,
        "clicks cannot be read, so the labels are wrong",
        [_CHECK, Step("Mend the producer of the clicks"), SKIP],
    ),
    Cause.SLOW_CLICKS: Advice(
        Level.CRITICAL,
        "clicks are dated after the window, so the labels are wrong",
        [
            Step("Raise join.window as the message says, and restart the trainer and any workers"),
            RELEARN,
        ],
    ),
    Cause.LATE_CLICKS: Advice(
        Level.CRITICAL,
        "clicks arrive after the grace, so the labels are wrong",
        [
            Step("Raise join.grace as the message says, and restart the trainer and any workers"),
            RELEARN,
        ],
    ),
    Cause.LATE_IMPRESSIONS: Advice(
        Level.CRITICAL,
        "impressions arrive after the grace, so the labels are biased",
        [Step("Mend their producer's delay or clock, or do as the message says"), SKIP],
    ),
    Cause.SAME_INPUTS: Advice(
        Level.CRITICAL,
        "every impression is its own click",
        [
            Step("Set impressions.where and clicks.where, and restart the trainer and any workers"),
            RELEARN,
        ],
    ),
    Cause.LEAK: Advice(
        Level.CRITICAL,
        "a field gives the label away",
        [Step("Set that field to `ignore` under `features`, and restart the trainer"), RELEARN],
    ),
    Cause.NO_FEATURES: Advice(
        Level.CRITICAL,
        "the examples have no features",
        [_CHECK, Step("Mend `features` or impressions.features, and restart the trainer"), RELEARN],
    ),
    Cause.NOT_FINITE: Advice(
        Level.CRITICAL,
        "some weights are not finite",
        [Step("Take `transform: none` from any huge number, and restart the trainer"), RELEARN],
    ),
    Cause.LABEL_SHIFT: Advice(
        Level.CRITICAL,
        "a click rate has jumped, as in a sale or a flood of bots, and the change is held for now",
        [
            Step("If the change is real, wait, or serve it now, and do nothing more", _ACCEPT),
            Step("If it is not, freeze before weights.gate.max_hold runs out", "snapshots freeze"),
            Step("Stop the bots, or mend the fault"),
            SKIP,
            _RESUME,
        ],
    ),
    Cause.WORSE_THAN_CONSTANT: Advice(
        Level.CRITICAL,
        "the model predicts worse than a constant click rate",
        [
            Step(
                "Take `transform: none` from any large number, lower learning rates that were "
                "raised, or `ignore` a feature whose meaning has changed. Restart the trainer"
            ),
            RELEARN,
        ],
    ),
    Cause.STALE_CHECKPOINT: Advice(
        Level.CRITICAL,
        "checkpoints are not being written",
        [
            Step("The log says why. Check quotas, and the checkpoints topic's in-sync replicas"),
            Step("Once that is mended, take one", "snapshots checkpoint"),
        ],
    ),
    Cause.RETENTION: Advice(
        Level.CRITICAL,
        "retention may soon delete records that have not been learnt",
        [
            Step("Raise retention.ms of every input topic now. The trainer sees it within minutes"),
            Step("If learning is late, find out why"),
        ],
    ),
    Cause.FROZEN: Advice(
        Level.WARNING,
        "publishing is frozen",
        [
            Step("If all is well, publish again, and do nothing more", "snapshots resume"),
            Step("If it was frozen for wrong labels, stop their cause"),
            SKIP,
            _RESUME,
        ],
    ),
    Cause.WORSE: Advice(
        Level.WARNING,
        "new versions predict worse than the served one, which stays",
        [
            Step("Wait, since this mostly passes. If it began with new settings, take them back"),
            Step("Or serve the new model all the same", _ACCEPT),
        ],
    ),
    Cause.TOO_FEW_CLICKS: Advice(
        Level.WARNING, "the gate needs more clicks to judge a new version", [Step("Wait for them")]
    ),
    Cause.INPUT_SILENT: Advice(
        Level.WARNING,
        "clicks or confirmations are silent, and the join waits to see whether they are lost",
        [Step("Wait, if this is a quiet time. If not, look at the pipeline that writes them")],
    ),
    Cause.NO_TRAFFIC: Advice(
        Level.WARNING,
        "no impressions come",
        [Step("If there should be some, mend their producer. Learning goes on by itself")],
    ),
    Cause.NO_EXAMPLES: Advice(
        Level.WARNING,
        "no example has been ready lately, so there is nothing new to publish",
        [
            Step("Wait, if the traffic is sparse or its clicks come in batches"),
            Step("If not, see whether impressions are malformed or fail their `where`", "check"),
        ],
    ),
    Cause.SKIPPING: Advice(
        Level.WARNING,
        "event time is in a skip, so nothing is learnt",
        [
            Step("Wait for its end, which this shows", "snapshots show"),
            Step("Or, if the skip is a mistake, remove it", "snapshots unskip FROM..TO"),
        ],
    ),
    Cause.BEHIND: Advice(
        Level.WARNING,
        "learning is behind the log",
        [
            Step("Wait if the delay falls. A trainer that has just started publishes after that"),
            Step("If the CPU is full, lower sampling.negative_rate, or add workers"),
            Step("If not, lower join.idle_timeout"),
        ],
    ),
    Cause.WARMING_UP: Advice(
        Level.WARNING,
        "the first version needs a window, a grace and enough clicks",
        [Step("Wait. If that time has passed, see what the topics hold", "check")],
    ),
    Cause.STARTING: Advice(Level.WARNING, "the process is starting or stopping", [Step("Wait")]),
}
