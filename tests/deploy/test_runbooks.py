"""An operator takes the steps that `status` prints for a page, and ends with sound weights."""

import re
import shlex
from dataclasses import replace

import pytest

from benchmarks.scenarios.behaviour import unclicked
from benchmarks.scenarios.catalogue import FLOOD, IOS, OLD_CAMPAIGN, WEB, WORLDS, Uneven
from benchmarks.scenarios.faults import clicks, impressions, leak, mangle_ids, truncate, upload
from benchmarks.scenarios.on_call import ask_status
from benchmarks.scenarios.running import run
from stream_ftrl.config.base import HOUR, MINUTE
from stream_ftrl.config.times import parse_span, parse_time
from stream_ftrl.metrics.causes import Level

pytestmark = pytest.mark.usefixtures("few_records_for_layouts")

REACTION = 10 * MINUTE
CHECKPOINTS = "checkpoints.interval=10m"


class Operator:
    """Runs `status` some minutes into a critical trouble, and takes its steps in order."""

    def __init__(self, mended_at=0, is_real=False):
        """A producer, or the bots, take until `mended_at`. `is_real`: a jump is a true change."""
        self.mended_at, self.is_real = mended_at, is_real
        self.paged_at = self.item = self.steps = self.done_at = None
        self.commands, self.levels_since = [], []

    def __call__(self, simulation):
        level = simulation.status().troubles[0].cause.level
        self.last = simulation.status().troubles
        if self.done_at:
            self.levels_since.append(level)
            return
        if self.paged_at is None and level is Level.CRITICAL:
            self.paged_at = simulation.now
        if self.paged_at is None or simulation.now < self.paged_at + REACTION:
            return
        if not self.item:
            self.item = ask_status(simulation).items[0]
            self.steps = [step for step in self.item.steps if self.applies(step.text)]
        while self.steps and self.take(self.steps[0], simulation):
            self.steps.pop(0)
        self.done_at = None if self.steps else simulation.now

    def applies(self, text):
        return text.startswith("If the change is real") == self.is_real

    def take(self, step, simulation):
        """Return whether the step is done."""
        if step.command:
            self.commands.append(step.command)
            self.type(step.command, simulation)
        elif setting := re.match(r"Raise (\S+) as the message says", step.text):
            value = re.search(rf"Set {setting[1]} to (\w+)", self.item.detail)[1]
            self.restart(simulation, f"{setting[1]}={value}")
        elif step.text.startswith("Set that field to `ignore`"):
            assert "dwell" in self.item.detail
            self.restart(simulation, "features.dwell=ignore")
        else:
            assert step.text.startswith(("Mend ", "Stop the bots"))
            return simulation.now >= self.mended_at
        return True

    def restart(self, simulation, override):
        simulation.rig.trainer.stop()
        simulation.start(override)

    def type(self, command, simulation):
        rig = simulation.rig
        program, *words, flag, file = shlex.split(command)
        assert (program, flag, file) == ("stream-ftrl", "-c", "world.yaml")
        match words:
            case ["check"]:
                pass
            case ["snapshots", "delete"]:
                rig.crash()
                rig.logs.clear()
            case ["run"]:
                simulation.start()
            case ["run", "--from", time]:
                simulation.start(time=parse_time(time, rig.clock.now()))
            case ["snapshots", "rollback", generation, *skip]:
                skips = [parse_span(span, rig.clock.now()) for span in skip[1:]]
                assert rig.ask("rollback", int(generation), skips) is None
            case ["snapshots", action]:
                assert rig.ask(action) is None
            case _:
                raise AssertionError(command)


def broken(fault, **more):
    return Uneven("broken", faults=[fault], **{"duration": 5 * HOUR, "tick": 3 * MINUTE} | more)


AN_HOUR = {"since": 2 * HOUR, "lasting": HOUR}
CASES = {
    "all ids": ("unmatched_clicks", broken(mangle_ids(clicks(**AN_HOUR))), 3 * HOUR),
    "the web's ids": (
        "unmatched_clicks",
        broken(mangle_ids(clicks(WEB, **AN_HOUR)), part=WEB),
        3 * HOUR,
    ),
    "a third of the ids": (
        "unmatched_clicks",
        broken(mangle_ids(clicks(share=1 / 3, since=2 * HOUR, lasting=90 * MINUTE))),
        210 * MINUTE,
    ),
    "ids from the start": (
        "unmatched_clicks",
        broken(mangle_ids(clicks(WEB, lasting=HOUR)), part=WEB, duration=4 * HOUR),
        HOUR,
    ),
    "cut records": ("malformed_clicks", broken(truncate(clicks(share=0.5, **AN_HOUR))), 3 * HOUR),
    "slow": (
        "slow_clicks",
        replace(WORLDS["stamped-hourly"], duration=6 * HOUR, tick=4 * MINUTE),
        0,
    ),
    "late": ("late_clicks", replace(WORLDS["uploaded-hourly"], clicks_a_day=10_000), 0),
    "late impressions": (
        "late_impressions",
        broken(upload(impressions(unclicked(IOS), lasting=HOUR), every=30 * MINUTE), part=IOS),
        HOUR,
    ),
    "leak": ("leak", broken(leak("dwell", since=2 * HOUR), duration=4 * HOUR), 0),
    "bots": ("label_shift", broken(FLOOD, part=OLD_CAMPAIGN, duration=4 * HOUR), 160 * MINUTE),
}


def served_over_true(result, since):
    """Return the ratio for all traffic and for the affected part. NaN if nothing is served."""
    shown = result.shown
    recent = shown.times >= since
    parts = (recent, recent & result.world.part(shown))
    return [result.served[rows].sum() / shown.rates[rows].sum() for rows in parts]


@pytest.mark.parametrize("case", CASES)
def test_the_printed_steps_end_with_sound_weights(case):
    cause, world, mended_at = CASES[case]
    operator = Operator(mended_at)
    result = run(world, CHECKPOINTS, watch=operator)
    print(*operator.commands, operator.last, sep="\n")
    assert operator.item.cause == cause
    # Clicks that come by the hour leave the join waiting in between.
    at_rest = {"input_silent", "no_examples"} if case in ("slow", "late") else set()
    assert {trouble.cause for trouble in operator.last} <= {"healthy", *at_rest}
    assert Level.CRITICAL not in operator.levels_since
    assert served_over_true(result, world.duration - 30 * MINUTE) == pytest.approx([1, 1], abs=0.15)
    if any("rollback" in command for command in operator.commands):
        ever_since = served_over_true(result, operator.done_at + world.tick)
        assert ever_since == pytest.approx([1, 1], abs=0.15)


def test_a_real_change_that_is_accepted_is_served_before_its_hold_would_end():
    world = replace(WORLDS["rise"], duration=190 * MINUTE)
    operator = Operator(is_real=True)
    accepted = run(world, watch=operator)
    assert operator.commands == ["stream-ftrl snapshots accept -c world.yaml"]
    assert Level.CRITICAL not in operator.levels_since
    assert served_over_true(accepted, 170 * MINUTE)[0] > 0.75  # held, it would be 0.4
