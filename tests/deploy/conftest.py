import json
import subprocess
import urllib.error
import urllib.request
from pathlib import Path
from uuid import uuid4

import pytest

from tests.brokers.apache import free_ports
from tests.harness import until

CONFIG = Path(__file__).parents[2] / "deploy/prometheus/alertmanager.yml"


@pytest.fixture(scope="session")
def notified(program, tmp_path_factory):
    """Given the labels of some alerts, returns whom a real Alertmanager tells of which."""
    address = f"127.0.0.1:{free_ports(1)[0]}"

    def call(query="", alerts=None):
        body = alerts and json.dumps([{"labels": labels} for labels in alerts]).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://{address}/api/v2/alerts{query}", body, headers)
        with urllib.request.urlopen(request, timeout=30) as response:
            return json.loads(response.read() or "[]")

    def answers():
        try:
            return call() == []
        except (urllib.error.URLError, ConnectionError):
            return False

    def ask(alerts, expected):
        """It inhibits on a thread of its own, so this waits a little for the expected answer."""
        case = uuid4().hex
        call(alerts=[each | {"namespace": case + each.get("namespace", "")} for each in alerts])
        for _ in range(200):
            told = sorted(
                (each["receivers"][0]["name"], each["labels"]["alertname"])
                for each in call(f"?inhibited=false&filter=namespace=~{case}.*")
            )
            if told == sorted(expected):
                break
        return told

    flags = [
        f"--config.file={CONFIG}",
        f"--web.listen-address={address}",
        f"--storage.path={tmp_path_factory.mktemp('alertmanager')}",
        "--cluster.listen-address=",
    ]
    command = [program("prometheus-alertmanager"), *flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            until(answers)
            yield ask
        finally:
            server.kill()
