"""Numba's cache, in a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import stream_ftrl

SALT = """
import numpy as np
from stream_ftrl import Scorer
from stream_ftrl.snapshots.weights.sorted_weights import _mix_all, _salts
print(_salts(np.ones(1, np.uint64), 1)[0, 0], len(_mix_all.stats.cache_hits))
"""
USER = """
@kernel
def read():
    return STEP

print(read())
"""
READS = """
import numpy as np
from stream_ftrl.kernels import specials
from stream_ftrl.kernels import byte, copy_bytes, kernel, word

@kernel
def read(data, one, eight, mask, copy):
    found = byte(data, one) + word(data, eight, 8) + specials(data, mask)
    return found + copy_bytes(data, 0, 10, data, copy)

for step, at in [(0, 99), (0, 100), (0, -1), (1, 92), (1, 93), (2, 36), (2, 37), (3, 90), (3, 91)]:
    places = [10] * 4
    places[step] = at
    try:
        read(np.zeros(100, np.uint8), *places)
        print("ok")
    except IndexError:
        print("bad")
"""
CALLS = """
from stream_ftrl.kernels import inline, kernel, subroutine

@subroutine
def rare(n):
    return 3 * n

@inline
def common(n):
    return rare(n) + 1

@kernel
def whole(n):
    return common(n)

print(whole(2), *("alwaysinline" in "".join(f.inspect_llvm().values()) for f in (rare, common)))
"""


@pytest.fixture
def package(tmp_path):
    no_cache = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(
        Path(stream_ftrl.__file__).parent, tmp_path / "stream_ftrl", ignore=no_cache
    )


def salt(package, **variables):
    environment = os.environ | {"NUMBA_CACHE_DIR": "", **variables}
    command = [sys.executable, "-c", SALT]
    return subprocess.check_output(command, cwd=package.parent, env=environment, text=True).split()


def test_a_kernel_is_compiled_again_when_a_step_from_another_file_has_changed(package):
    value, _ = salt(package)
    assert salt(package) == [value, "1"]
    steps = package / "kernels.py"
    steps.write_text(steps.read_text().replace("np.uint64(31)", "np.uint64(30)"))
    assert salt(package)[0] != value


def test_the_scorer_loads_where_no_cache_folder_is_writable(package):
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()  # a file in its place stops root too
    nowhere = str(package / "__pycache__")
    assert salt(package, HOME=nowhere, XDG_CACHE_HOME=nowhere)[1] == "0"


def test_a_subroutine_is_not_copied_into_an_inline_caller(tmp_path):
    """A copy of it, and of all that it calls, at each call would double the time to compile."""
    (tmp_path / "calls.py").write_text(CALLS)
    printed = subprocess.check_output([sys.executable, tmp_path / "calls.py"])
    assert printed.split() == [b"7", b"False", b"True"]


def test_compiled_code_may_not_call_a_kernel(tmp_path):
    """A kernel from the cache has no IR to link with."""
    (tmp_path / "calls.py").write_text(CALLS.replace("@subroutine", "@kernel"))
    done = subprocess.run([sys.executable, tmp_path / "calls.py"], capture_output=True, check=False)
    assert b"compiled code cannot call the kernel rare" in done.stderr


def test_raw_reads_are_checked_when_bounds_are(tmp_path):
    """The fuzzer relies on it."""
    (tmp_path / "reads.py").write_text(READS)
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    printed = subprocess.check_output([sys.executable, tmp_path / "reads.py"], env=checked)
    assert printed.split() == b"ok bad bad ok bad ok bad ok bad".split()


IMPORTS = {
    "plain": ("import stream_ftrl.EXTRA.step\nSTEP = stream_ftrl.EXTRA.step.STEP", "step.py"),
    "renamed": ("import os, stream_ftrl.EXTRA.step as step\nSTEP = step.STEP", "step.py"),
    "indented": ("if True:\n    from stream_ftrl.EXTRA.step import STEP", "step.py"),
    "in_a_function": (
        "def f():\n    pass\n\n\ndef g():\n    from . import step\n    return step.STEP\n"
        "STEP = g()",
        "step.py",
    ),
    "relative": ("from ..EXTRA.step import STEP\nTEXT = '''\n\n\ndef f(): ...'''", "step.py"),
    "from_a_package": ("from stream_ftrl.EXTRA import STEP", "__init__.py"),
}


def test_no_form_of_import_lets_a_stale_kernel_load(package):
    """Each form has a subpackage of its own, so that one interpreter serves them all."""
    for form, (imports, _) in IMPORTS.items():
        (package / form).mkdir()
        user = f"from stream_ftrl.kernels import kernel\n{imports.replace('EXTRA', form)}\n{USER}"
        (package / form / "user.py").write_text(user)
    program = "; ".join(f"import stream_ftrl.{form}.user" for form in IMPORTS)
    command = [sys.executable, "-B", "-c", program]
    environment = os.environ | {"NUMBA_CACHE_DIR": ""}
    for step in (1, 2):
        for form, (_, file) in IMPORTS.items():
            (package / form / file).write_text(f"STEP = {step}")
        printed = subprocess.check_output(command, cwd=package.parent, env=environment)
        read = dict(zip(IMPORTS, map(int, printed.split()), strict=True))
        assert read == dict.fromkeys(IMPORTS, step)
