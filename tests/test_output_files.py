"""An output is written whole or not at all. A limit on file sizes stands in for a full disk."""

import errno
import os
import resource
import subprocess
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import pytest

from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.output_files import whole_file, write_whole
from stream_ftrl.trainer import operations
from tests.harness import COMMAND, cli
from tests.trainer.rig import Rig

GOLDEN = Path(__file__).parent / "golden"
CONFIG = "-c", GOLDEN / "config.yaml"
LOG = *CONFIG, "--impressions", GOLDEN / "impressions.jsonl", "--clicks", GOLDEN / "clicks.jsonl"
ROOM = 100  # bytes


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["replay", *LOG, "--flush", "--weights-out"], "weights"),
        (["replay", *LOG, "--flush", "--report"], "report.json"),
        (["replay", *LOG, "--flush", "--predictions"], "predictions.jsonl"),
        (["replay", *LOG, "--flush", "--plot"], "plot.png"),
        (["compare", *LOG, "--flush", "--vary", "model.factors=0,8", "--report"], "report.json"),
        (["produce", *CONFIG, "--events", 500, "--clicks", "/dev/null", "--impressions"], "i.gz"),
    ],
)
def test_a_full_disk_leaves_the_old_file_and_is_named(tmp_path, arguments, name):
    path = tmp_path / name
    cli(*arguments, path)
    before = contents(tmp_path)
    result = subprocess.run(
        [*COMMAND, *map(str, arguments), path],
        capture_output=True,
        text=True,
        preexec_fn=partial(resource.setrlimit, resource.RLIMIT_FSIZE, (ROOM, ROOM)),
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"error: cannot write {path}: File too large" in result.stderr
    assert contents(tmp_path) == before


def test_a_full_disk_leaves_the_old_export(tmp_path, monkeypatch):
    rig = Rig("weights.gate.enabled=false", events_per_second=20).start().run(70)
    monkeypatch.setattr(operations, "log_if_any", lambda _, topic: nullcontext(rig.logs[topic]))
    (path := tmp_path / "weights").write_bytes(b"old")
    with pytest.raises(StreamFtrlError, match=f"cannot write {path}"), full_disk():
        operations.export_weights(rig.settings, path, None)
    assert contents(tmp_path) == {"weights": b"old"}


def test_a_failure_makes_no_new_file_and_keeps_its_own_error(tmp_path):
    with pytest.raises(FileNotFoundError), whole_file(tmp_path / "new") as file:
        file.write(b"half")
        (tmp_path / "input").read_bytes()
    assert not contents(tmp_path)


def test_a_link_stays_and_its_file_keeps_its_mode(tmp_path):
    (file := tmp_path / ("x" * 250)).write_bytes(b"old")
    file.chmod(0o640)
    (link := tmp_path / "link").symlink_to(file.name)
    with pytest.raises(StreamFtrlError, match=f"cannot write {link}"), full_disk():
        write_whole(link, bytes(2 * ROOM))
    assert file.read_bytes() == b"old"
    write_whole(link, b"new")
    assert link.is_symlink() and file.read_bytes() == b"new"
    assert file.stat().st_mode & 0o777 == 0o640


def test_a_pipe_is_written_at_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_whole(pipe, b"new")
        assert reader.read() == b"new"


def test_a_file_behind_a_descriptor_is_not_replaced(tmp_path):
    with (tmp_path / "redirected").open("w+b") as file:
        (link := tmp_path / "stdout").symlink_to(f"/dev/fd/{file.fileno()}")
        write_whole(link, b"new")
        assert file.read() == b"new"


def test_a_file_that_is_mounted_by_itself_is_rewritten(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(Path, "replace", refuse)
    (path := tmp_path / "mounted").write_bytes(b"old")
    write_whole(path, b"new")
    assert contents(tmp_path) == {"mounted": b"new"}
