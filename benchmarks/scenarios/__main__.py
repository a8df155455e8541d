"""Prints Markdown tables of the worlds and the guards. Exits with 1 if a world fails."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from benchmarks.scenarios.catalogue import WORLDS
from benchmarks.scenarios.on_call import OnCall
from benchmarks.scenarios.results import MOST_COST, Result
from benchmarks.scenarios.running import UNGUARDED, run
from stream_ftrl.config.base import MINUTE

GUARDS = {
    "outage guard": "join.outage_guard=false",
    "gate": "weights.gate.enabled=false",
    "slice holds": "weights.gate.slices=warn",
}
"""With the setting that turns each off."""
_COLUMNS = ["loss", "guards' cost", "served/true", "worst", "learnt", "wrong labels", "held"]
_NEGLIGIBLE = MOST_COST / 20


class Report(NamedTuple):
    """What is printed of one world."""

    name: str
    cells: list[str]
    fails: bool
    notes: list[str]
    effects: dict[str, float]
    """By guard: what it adds to the loss of a sound world, or takes from that of a broken one."""
    fails_without: list[str]


def main() -> int:
    arguments = _parse_arguments()
    guards = [] if arguments.defaults else list(GUARDS)
    without = [f"no {guard}" for guard in guards]
    _print_header(["world", *_COLUMNS, "gate shut", "verdict", *without])
    reports = []
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for report in pool.map(partial(_judge, arguments, guards), arguments.names or WORLDS):
            _print_row([report.name, *report.cells])
            reports.append(report)
    if guards:
        print("\nWith a guard off, a cell has the loss, the worst ratio and the share learnt.\n")
        _print_header(["guard", "worlds that fail without it", "saves at most", "costs at most"])
        for guard in guards:
            _print_row([guard, *_balance(guard, reports)])
    failures = sum(report.fails for report in reports)
    notes = [note for report in reports for note in report.notes]
    print(f"\n{failures} of {len(reports)} worlds fail.", *notes, sep="\n\n")
    return 1 if failures else 0


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scenarios", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(WORLDS)}")
    parser.add_argument("--defaults", action="store_true", help="do not turn each guard off alone")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--messages", action="store_true", help="show why the gate was shut")
    parser.add_argument("--alerts", action="store_true", help="show the pages; needs promtool")
    parser.add_argument("--jobs", type=int, help="how many processes; by default one for each core")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in WORLDS]:
        parser.error(f"no such world: {', '.join(unknown)}. --help lists them.")
    return arguments


def _judge(arguments: argparse.Namespace, guards: list[str], name: str) -> Report:
    """Run a world as it is set, and without each of these guards."""
    world = WORLDS[name]
    run_with = partial(run, world, *arguments.set, seed=arguments.seed)
    on_call = OnCall(world) if arguments.alerts else None
    result = run_with(watch=on_call)
    if world.is_sound:
        result = replace(result, unguarded=run_with(*UNGUARDED))
        if abs(result.cost or 0) < _NEGLIGIBLE:
            guards = []  # together they cost nothing, so skip the runs
    others = {guard: run_with(GUARDS[guard]) for guard in guards}
    effects = {
        guard: (result.loss_over(other) if world.is_sound else _saving(result, other)) or 0
        for guard, other in others.items()
    }
    notes = []
    if world.undecidable:
        notes.append(f"`{name}` cannot be decided: {world.undecidable}.")
    if result.kept is not None:
        notes.append(f"In `{name}`, the new ad keeps at least {result.kept:.0%} of the traffic.")
    if arguments.messages:
        last = {refusal.reason: refusal.message for refusal in result.refusals}
        last.pop("too_few_clicks", None)  # every run begins with it
        notes += [f"`{name}`: {message}" for message in last.values()]
    if on_call:
        alerts, _ = on_call.signals()
        pages = [f"{each.reason} at {each.first // MINUTE} min" for each in alerts if each.is_page]
        notes.append(f"`{name}` pages for {', '.join(pages) or 'nothing'}.")
    fails = result.verdict.fails
    return Report(
        name=name,
        cells=[*_cells(result), *map(_summary, others.values())],
        fails=fails,
        notes=notes,
        effects=effects,
        fails_without=[guard for guard in others if others[guard].verdict.fails and not fails],
    )


def _saving(result: Result, without: Result) -> float:
    """Return the loss that a guard saves. If it lets no version out, that is all the excess."""
    return (without.excess_loss or 0) - (result.excess_loss or 0)


def _balance(guard: str, reports: list[Report]) -> list[str]:
    """Return the cells that say what a guard saves in broken worlds, and costs in sound ones."""
    sound = [report for report in reports if WORLDS[report.name].is_sound]
    broken = [report for report in reports if not WORLDS[report.name].is_sound]
    saved = sum(guard in report.fails_without for report in broken)
    return [f"{saved} of {len(broken)}", _largest(guard, broken), _largest(guard, sound)]


def _largest(guard: str, reports: list[Report]) -> str:
    effects = [(report.effects.get(guard, 0), report.name) for report in reports]
    effect, name = max(effects, default=(0, ""))
    return f"{effect:.2%} in `{name}`" if effect >= _NEGLIGIBLE else f"under {_NEGLIGIBLE:.2%}"


def _cells(result: Result) -> list[str]:
    return [
        _figure(result.excess_loss, "+.1%"),
        _figure(result.cost, "+.2%"),
        _figure(result.ratio, ".2f"),
        _figure(result.worst_ratio, ".2f"),
        f"{result.learnt:.1%}",
        f"{result.wrong_labels:,}",
        f"{result.longest_hold // MINUTE} min" if result.holds else "",
        ", ".join(f"{reason} {share:.0%}" for reason, share in result.reasons.items()),
        result.verdict,
    ]


def _summary(result: Result) -> str:
    loss = _figure(result.excess_loss, "+.1%")
    worst = _figure(result.worst_ratio, ".2f")
    fails = result.verdict.fails and not result.world.is_sound
    return f"{loss}, {worst}, {result.learnt:.0%}{': fails' if fails else ''}"


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _print_header(names: list[str]) -> None:
    _print_row(names)
    print("|---" * len(names) + "|", flush=True)


def _print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    sys.exit(main())
