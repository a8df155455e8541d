import subprocess
import sys

import pytest

LEARNING = "model", "trainer", "join", "tools"


@pytest.mark.parametrize(
    "statement", ["from stream_ftrl import Scorer", "import stream_ftrl.serving.http.launch"]
)
def test_scoring_loads_nothing_that_learns(statement):
    program = f"import sys; {statement}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "stream_ftrl.serving.predictor" in loaded
    assert [name for name in LEARNING if f"stream_ftrl.{name}" in loaded] == []
