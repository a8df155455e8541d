"""MSK's IAM login, with made-up credentials and a mock of STS on loopback."""

import base64
import os
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from urllib.parse import parse_qs, urlparse

import pytest

from stream_ftrl.errors import SettingsError
from stream_ftrl.sources.kafka import client
from stream_ftrl.sources.kafka.client import with_msk_login
from tests.brokers.apache import free_ports

MSK = {"sasl.mechanism": "AWS_MSK_IAM", "aws.region": "eu-west-1"}
ROLE = "arn:aws:iam::000000000000:role/made-up"
KEYS = "[default]\naws_access_key_id = {}\naws_secret_access_key = made-up\n"


class Sts(BaseHTTPRequestHandler):
    """Gives keys that are due for renewal at once, and notes the session's name for each."""

    def do_POST(self):
        asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        [action], key = asked["Action"], f"KEY{len(self.server.sessions)}"
        [self.server.sessions[key]] = asked["RoleSessionName"]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(
            f"<{action}Response><{action}Result><Credentials><AccessKeyId>{key}</AccessKeyId>"
            "<SecretAccessKey>made-up</SecretAccessKey><SessionToken>made-up</SessionToken>"
            f"<Expiration>{(datetime.now(UTC) + timedelta(seconds=30)).isoformat()}</Expiration>"
            f"</Credentials></{action}Result></{action}Response>".encode()
        )


@pytest.fixture(autouse=True)
def sessions(monkeypatch, tmp_path):
    """Keeps botocore from this machine's credentials, and from every host but the mock."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with HTTPServer(("127.0.0.1", 0), Sts) as sts:
        sts.sessions = {}
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{sts.server_port}")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            monkeypatch.setenv(name, str(tmp_path / name))
        threading.Thread(target=sts.serve_forever, args=[0.01]).start()
        yield sts.sessions
        sts.shutdown()


def key_of(token):
    url = base64.urlsafe_b64decode(token + "==").decode()
    return parse_qs(urlparse(url).query)["X-Amz-Credential"][0].partition("/")[0]


def test_librdkafka_gets_a_token_signed_with_the_keys_of_the_moment(tmp_path):
    (keys := tmp_path / "AWS_SHARED_CREDENTIALS_FILE").write_text(KEYS.format("FIRST"))
    tokens = with_msk_login(MSK)["oauth_cb"]
    token, expiry = tokens("")
    assert key_of(token) == "FIRST"
    assert expiry - time.time() == pytest.approx(900, abs=60)
    keys.write_text(KEYS.format("SECOND"))
    assert key_of(tokens("")[0]) == "SECOND"
    nobody = {"bootstrap.servers": f"127.0.0.1:{free_ports(1)[0]}", "log_level": 0}
    client.producer(MSK | nobody)  # raises unless librdkafka takes the properties and the token


@pytest.mark.parametrize("source", ["service account", "profile"])
def test_a_role_keeps_its_session_name_as_its_keys_change(source, sessions, monkeypatch, tmp_path):
    if source == "profile":
        (tmp_path / "AWS_SHARED_CREDENTIALS_FILE").write_text(KEYS.format("FIRST"))
        profile = f"[profile msk]\nrole_arn = {ROLE}\nsource_profile = default\n"
        (tmp_path / "AWS_CONFIG_FILE").write_text(profile)
        monkeypatch.setenv("AWS_PROFILE", "msk")
    else:
        (tmp_path / "token").write_text("made-up")
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
        monkeypatch.setenv("AWS_ROLE_ARN", ROLE)
    seconds = count(int(time.time()))  # botocore names a session after the second
    monkeypatch.setattr("time.time", lambda: next(seconds))
    tokens = with_msk_login(MSK)["oauth_cb"]
    keys = {key_of(tokens("")[0]) for _ in range(3)}
    assert len(keys) == 3
    assert len({sessions[key] for key in keys}) == 1


def test_missing_credentials_are_named():
    with pytest.raises(SettingsError, match="NoCredentialsError"):
        with_msk_login(MSK)


def test_a_signer_that_fails_is_named_without_its_text(monkeypatch):
    def fail(_session):
        raise RuntimeError("secret")

    monkeypatch.setattr("botocore.session.Session.get_credentials", fail)
    with pytest.raises(SettingsError, match=r"gave no token \(RuntimeError\)\. Check"):
        with_msk_login(MSK)
