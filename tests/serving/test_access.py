"""No test here opens a port: the weights file is missing, so a start that is allowed ends there."""

import pytest

from stream_ftrl.cli.serving import serve
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.serving.http import launch
from stream_ftrl.serving.http.launch import TOKEN

ALLOWED = "Cannot read"


@pytest.mark.parametrize(
    ("host", "token", "no_token", "outcome"),
    [
        *((host, None, False, "--no-token") for host in ("0.0.0.0", "::", "", "ads.example")),
        *((host, None, False, ALLOWED) for host in ("127.0.0.1", "::1", "localhost")),
        ("0.0.0.0", "s3cret\n", False, ALLOWED),
        ("0.0.0.0", None, True, ALLOWED),
        ("0.0.0.0", "s3cret", True, "either"),
        ("0.0.0.0", "\n", False, "is empty"),
        ("127.0.0.1", "", False, "is empty"),
        ("127.0.0.1", "two\nlines", False, "one line"),
    ],
)
def test_who_may_start_a_server(host, token, no_token, outcome, monkeypatch, tmp_path):
    monkeypatch.delenv(TOKEN, raising=False)
    if token is not None:
        monkeypatch.setenv(TOKEN, token)
    monkeypatch.setattr(launch, "serve", lambda plan, *_: launch.read_weights(tmp_path / "none"))
    with pytest.raises(StreamFtrlError, match=outcome):
        serve(tmp_path / "none", host=host, no_token=no_token)
