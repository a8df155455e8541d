"""The kernel cache heals itself: whatever is damaged, missing or stale is compiled again."""

import os
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

TINY = """
from stream_ftrl.kernels import kernel

FACTOR = {factor}

@kernel
def {name}(number):
    return FACTOR * number

def run(*numbers):
    print(*map({name}, numbers), "compiled" if {name}.stats.cache_misses else "loaded")
"""
PAIR = """
from collections import namedtuple
from tiny import first_of

Pair = namedtuple("Pair", "{fields}")

def run():
    print(first_of(Pair(first=1, second=2)))
"""
FIRST_OF = """
from stream_ftrl.kernels import kernel

@kernel
def first_of(pair):
    return pair.first
"""
SECTOR = 512


class Project:
    """A module with one tiny kernel, and a cache folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.cache = folder / "cache"
        self.release(factor=2)

    def release(self, factor, name="scale"):
        (self.folder / "tiny.py").write_text(TINY.format(factor=factor, name=name))

    def run(self, code="import tiny; tiny.run(7)", largest_file=None, **variables):
        if largest_file is not None:
            limit = f"{resource.RLIMIT_FSIZE}, ({largest_file}, {largest_file})"
            code = f"import resource; resource.setrlimit({limit}); {code}"
        code = f"import sys; sys.path.insert(0, {str(self.folder)!r}); {code}"
        environment = os.environ | {"NUMBA_CACHE_DIR": str(self.cache)} | variables
        command = [sys.executable, "-B", "-c", code]
        return subprocess.check_output(command, env=environment, text=True, umask=0o022).strip()

    def files(self):
        return sorted(path for path in self.cache.rglob("*") if path.is_file())


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """A project that has run once, and a copy of its folder as it was then."""
    project = Project(tmp_path_factory.mktemp("project"))
    assert project.run() == "14 compiled"
    return project, shutil.copytree(project.folder, tmp_path_factory.mktemp("saved") / "project")


@pytest.fixture
def compiled(first_run):
    """A project whose kernel is in its cache. It keeps its path, by which Numba finds that."""
    project, saved = first_run
    shutil.rmtree(project.folder)
    shutil.copytree(saved, project.folder)
    return project


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:SECTOR] + bytes(SECTOR) + data[2 * SECTOR :],
    ],
    ids=["emptied", "truncated", "a zeroed sector"],
)
def test_a_damaged_file_is_compiled_and_saved_anew(compiled, damage):
    file = max(compiled.files(), key=os.path.getsize)
    file.write_bytes(damage(file.read_bytes()))
    assert compiled.run() == "14 compiled"
    assert compiled.run() == "14 loaded"


def test_a_failure_to_save_is_harmless_and_leaves_nothing(project):
    assert project.run(largest_file=0) == "14 compiled"
    assert project.files() == []


def test_the_previous_release_does_not_run_after_a_failed_save(compiled):
    compiled.release(factor=3)
    assert compiled.run(largest_file=4 * SECTOR) == "21 compiled"
    assert compiled.run() == "21 compiled"


def test_a_whole_file_does_not_load_under_the_name_of_another(compiled):
    [old] = compiled.files()
    previous_release = old.read_bytes()
    compiled.release(factor=3)
    compiled.run()
    [new] = compiled.files()
    new.write_bytes(previous_release)
    assert compiled.run() == "21 compiled"


@pytest.mark.parametrize(
    "other",
    [
        {"NUMBA_CPU_NAME": "generic"},
        {"NUMBA_BOUNDSCHECK": "1"},
        {"code": "import tiny; tiny.run(7.0)"},
    ],
    ids=["cpu", "bounds checks", "signature"],
)
def test_each_variant_has_a_file_of_its_own(compiled, other):
    assert compiled.run(**other).endswith("compiled")
    assert len(compiled.files()) == 2
    assert compiled.run() == "14 loaded"


def test_another_numba_compiles_again(compiled):
    upgraded = "import numba; numba.__version__ += '.1'; import tiny; tiny.run(7)"
    assert compiled.run(upgraded) == "14 compiled"
    assert len(compiled.files()) == 1


def test_the_fields_of_a_named_tuple_are_part_of_the_signature(project):
    """The kernel's module does not import the tuple's, so its source does not tell."""
    (project.folder / "tiny.py").write_text(FIRST_OF)
    for fields in ("first second", "second first"):
        (project.folder / "pair.py").write_text(PAIR.format(fields=fields))
        assert project.run("import pair; pair.run()") == "1"


def test_processes_that_compile_at_once_lose_nothing(project):
    calls = [f"import tiny; tiny.run({number})" for number in ("7", "7", "7.0")]
    with ThreadPoolExecutor(len(calls)) as threads:
        printed = list(threads.map(project.run, calls))
    assert [line.split()[0] for line in printed] == ["14", "14", "14.0"]
    assert project.run("import tiny; tiny.run(7, 7.0)") == "14 14.0 loaded"
    assert len(project.files()) == 2


def test_old_files_go_and_those_of_others_stay(compiled):
    [old] = compiled.files()
    (compiled.folder / "neighbour.py").touch()
    outdated = [f"{old.name}.0123.part", "tiny.scale-6.py311.nbi", "removed.step.01.23.kernel"]
    staying = ["neighbour.step.01.23.kernel", "tiny.cpython-311.pyc"]
    for name in outdated + staying:
        old.with_name(name).touch()
    compiled.release(factor=2, name="renamed")
    compiled.run()
    [new] = {file.name for file in compiled.files()} - set(staying)
    assert "renamed" in new
    assert len(compiled.files()) == 1 + len(staying)


def test_a_writer_that_was_killed_leaves_nothing_for_good(compiled):
    [file] = compiled.files()
    file.rename(f"{file}.0123.part")
    assert compiled.run() == "14 compiled"
    assert compiled.files() == [file]


def test_a_copy_of_the_cache_serves_another_user(compiled):
    """The Dockerfile compiles as root, and deploy/start copies the result as another user."""
    assert all(file.stat().st_mode & 0o004 for file in compiled.files())
    copy = shutil.copytree(compiled.cache, compiled.folder / "copy", copy_function=shutil.copy)
    assert compiled.run(NUMBA_CACHE_DIR=str(copy)) == "14 loaded"
