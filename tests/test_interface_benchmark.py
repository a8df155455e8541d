"""`benchmarks/interface` times all that is public."""

import inspect

import typer

import stream_ftrl
from benchmarks.interface.entries import ENTRIES
from stream_ftrl.cli import app

# These do no work of their own. `Scorer.follow` is timed with its `close`.
UNTIMED = {"stream_ftrl.StreamFtrlError", "Scorer.close"}


def commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name


def calls():
    for name in stream_ftrl.__all__:
        value = getattr(stream_ftrl, name)
        if inspect.isclass(value) and not issubclass(value, Exception):
            methods = inspect.getmembers(value, inspect.isroutine)
            yield from (f"{name}.{method}" for method, _ in methods if method[0] != "_")
        else:
            yield f"stream_ftrl.{name}"
    own = inspect.getmembers_static(stream_ftrl.FTRLClassifier, inspect.isfunction)
    yield from (each.__qualname__ for name, each in own if _is_ours(name, each))


def _is_ours(name, function):
    return name[0] != "_" and function.__module__.startswith("stream_ftrl")


def test_every_command_and_public_call_has_an_entry():
    public = {"--help", *commands(typer.main.get_command(app)), *calls()}
    assert {name.partition(",")[0] for name in ENTRIES} == public - UNTIMED


def test_a_yardstick_is_timed_before_the_entries_that_use_it():
    earlier = {None}
    for name, entry in ENTRIES.items():
        assert entry.beside in earlier, name
        earlier.add(name)
