"""Prints a Markdown table of the worlds' results. Exits with 1 if one fails with the defaults."""

import argparse
import sys

from benchmarks.scenarios.catalogue import WORLDS
from benchmarks.scenarios.results import Result
from benchmarks.scenarios.running import run

GUARDS_OFF = {
    "no outage guard": "join.outage_guard=false",
    "no gate": "weights.gate.enabled=false",
    "slices not held": "weights.gate.slices=warn",
    "no fresh layer": "fresh.enabled=false",
}
_COLUMNS = ["loss", "served/true", "worst", "learnt", "wrong labels", "gate shut", "verdict"]


def main() -> int:
    arguments = _parse_arguments()
    worlds = [WORLDS[name] for name in arguments.names or WORLDS]
    guards_off = {} if arguments.defaults else GUARDS_OFF
    header = ["world", *_COLUMNS, *guards_off]
    _print_row(header)
    print("|---" * len(header) + "|")
    failures = []
    notes = []
    for world in worlds:
        result = run(world, *arguments.set, seed=arguments.seed)
        others = [
            run(world, *arguments.set, off, seed=arguments.seed) for off in guards_off.values()
        ]
        _print_row([world.name, *_cells(result), *map(_summary, others)])
        if result.verdict.fails:
            failures.append(world.name)
        if world.undecidable:
            notes.append(f"`{world.name}` cannot be decided: {world.undecidable}.")
        if arguments.messages:
            last = {refusal.reason: refusal.message for refusal in result.refusals}
            last.pop("too_few_clicks", None)  # every run begins with it
            notes += [f"`{world.name}`: {message}" for message in last.values()]
    if guards_off:
        notes.append("With a guard off, a cell has the loss, the worst ratio and the share learnt.")
    print(f"\n{len(failures)} of {len(worlds)} worlds fail.", *notes, sep="\n\n")
    return 1 if failures else 0


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scenarios", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(WORLDS)}")
    parser.add_argument("--defaults", action="store_true", help="do not turn each guard off")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--messages", action="store_true", help="show why the gate was shut")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in WORLDS]:
        parser.error(f"no such world: {', '.join(unknown)}. --help lists them.")
    return arguments


def _cells(result: Result) -> list[str]:
    return [
        _figure(result.excess_loss, "+.1%"),
        _figure(result.ratio, ".2f"),
        _figure(result.worst_ratio, ".2f"),
        f"{result.learnt:.1%}",
        f"{result.wrong_labels:,}",
        ", ".join(f"{reason} {share:.0%}" for reason, share in result.reasons.items()),
        result.verdict,
    ]


def _summary(result: Result) -> str:
    loss = _figure(result.excess_loss, "+.1%")
    worst = _figure(result.worst_ratio, ".2f")
    return f"{loss}, {worst}, {result.learnt:.0%}{' FAILS' if result.verdict.fails else ''}"


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    sys.exit(main())
