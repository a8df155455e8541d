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
from stream_ftrl.serving.weights_rows import _salts
print(_salts(np.ones(1, np.uint64), 1)[0, 0], len(_salts.stats.cache_hits))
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
