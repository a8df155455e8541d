import json
import logging
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from dataclasses import replace

import pytest

from stream_ftrl.batches import Side
from stream_ftrl.config.loading import build_settings
from stream_ftrl.config.settings import LogSettings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.metrics import logs, service
from stream_ftrl.metrics.outcomes import CLICK_OUTCOMES, JoinStats
from stream_ftrl.metrics.service import serve
from stream_ftrl.metrics.status import STUCK_SECONDS, Phase, Status
from stream_ftrl.metrics.terminal import print_summary

SETTINGS = build_settings({"name": "m", "features": {"*": "category"}, "metrics": {"port": 0}})
STATUS = Status(settings=SETTINGS, role="run")


def get(port, path):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}") as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@pytest.mark.parametrize(
    ("phase", "stalled", "codes"),
    [
        (Phase.STARTING, False, [200, 503]),
        (Phase.RESTORING, True, [200, 200]),
        (Phase.HOLDING, False, [200, 200]),
        (Phase.DISCONNECTED, True, [200, 503]),
        (Phase.LEARNING, True, [503, 503]),
    ],
)
def test_only_a_stuck_loop_fails_the_health_check(phase, stalled, codes):
    status = replace(STATUS, phase=phase, heartbeat=time.monotonic() - stalled * 2 * STUCK_SECONDS)
    with serve(SETTINGS.metrics, lambda: status) as port:
        assert [get(port, path)[0] for path in ("/healthz", "/readyz")] == codes


def test_the_checks_name_the_state_and_no_other_path_is_served():
    stuck = replace(STATUS, phase=Phase.LEARNING, heartbeat=time.monotonic() - 2 * STUCK_SECONDS)
    with serve(SETTINGS.metrics, lambda: STATUS) as port:
        assert get(port, "/healthz?from=test") == (200, "starting\n")
        assert get(port, "/readyz") == (503, "starting\n")
        assert get(port, "/") == (404, "Try /metrics, /healthz or /readyz\n")
    with serve(SETTINGS.metrics, lambda: stuck) as port:
        assert get(port, "/healthz") == (503, "stuck\n")


def test_a_client_that_sends_nothing_is_dropped_quietly(monkeypatch, capsys):
    monkeypatch.setattr(service._HandlerWithTimeout, "timeout", 0.1)
    with (
        serve(SETTINGS.metrics, lambda: STATUS) as port,
        socket.create_connection(("127.0.0.1", port), 10) as client,
    ):
        assert client.recv(1) == b""
    assert "Traceback" not in capsys.readouterr().err


def test_counters_start_at_the_restore():
    origin = replace(STATUS, join=JoinStats().plus({"positive": 1000}, {}))
    status = replace(origin, join=origin.join.plus({"positive": 7}, {}), origin=origin)
    with serve(SETTINGS.metrics, lambda: status) as port:
        assert 'impressions_total{model="m",outcome="positive"} 7.0' in get(port, "/metrics")[1]


def test_confirmations_are_shown_only_with_only_if(capsys):
    def shown(status):
        print_summary(status, "digest", 1)
        with serve(SETTINGS.metrics, lambda: status) as port:
            return get(port, "/metrics")[1] + " ".join(capsys.readouterr().out.split())

    plain = shown(replace(STATUS, join=JoinStats()))
    assert not any(word in plain for word in ("only_if", "confirmations", "clicked_unconfirmed"))
    error = list(ParseError)[1]
    join = JoinStats(
        confirmations=dict.fromkeys(CLICK_OUTCOMES, 0),
        clicked_unconfirmed=2,
        malformed={(Side.ONLY_IF, error): 4},
    )
    outcomes = {"positive": 5, "negative": 10, "sampled_out": 15, "unconfirmed": 70, "late": 9}
    join = join.plus(outcomes, {}, {"matched": 30, "held": 6})
    settings = build_settings({"name": "m", "features": {"*": "category"}, "only_if": {}})
    page = shown(replace(STATUS, settings=settings, join=join))
    for line in (
        'confirmations_total{model="m",outcome="matched"} 30.0',
        'clicked_unconfirmed_total{model="m"} 2.0',
        'held_records{input="only_if",model="m"} 6.0',
        f'malformed_total{{input="only_if",model="m",reason="{error.name.lower()}"}} 4.0',
        "confirmations 36: 30 matched, 6 held",
        "30.0% of 100 impressions, 2 clicked but unconfirmed",
    ):
        assert line in page


def test_a_port_that_is_taken_is_named():
    with (
        serve(SETTINGS.metrics, lambda: STATUS) as port,
        pytest.raises(SettingsError, match=r"metrics\.port"),
    ):
        serve(SETTINGS.metrics.model_copy(update={"port": port}), lambda: STATUS).__enter__()


@pytest.mark.parametrize("format", ["text", "json"])
def test_users_text_cannot_forge_a_log_line(format, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    logs.configure(LogSettings(format=format))
    logging.getLogger("stream_ftrl.test").warning("%s", "a\nERROR b\x1b[2J")
    [line] = capsys.readouterr().err.splitlines()
    assert "\x1b" not in line
    assert format == "text" or json.loads(line)["message"] == "a\nERROR b\x1b[2J"


def test_the_server_binds_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with serve(SETTINGS.metrics.model_copy(update={"host": "::1"}), lambda: STATUS) as port:
        assert urllib.request.urlopen(f"http://[::1]:{port}/healthz").status == 200


STUCK = """
import os, signal, sys, time
from stream_ftrl.metrics import service
service.STOP_SECONDS = 1
with service.stop_on_signals():
    for _ in range(int(sys.argv[1])):
        signal.raise_signal(signal.SIGTERM)
    time.sleep(60)
"""


@pytest.mark.parametrize(("signals", "code"), [(1, 1), (2, 143)])
def test_a_stop_that_hangs_ends_by_itself_or_at_a_second_signal(signals, code):
    assert (
        subprocess.run([sys.executable, "-c", STUCK, str(signals)], timeout=50).returncode == code
    )
