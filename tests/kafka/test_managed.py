"""What managed Kafka does otherwise."""

import base64
import time
from concurrent.futures import Future

import pytest
from confluent_kafka import KafkaError, KafkaException

from stream_ftrl.errors import SettingsError
from stream_ftrl.kafka import client
from stream_ftrl.kafka.msk import with_msk_login
from tests.brokers.apache import free_ports

MSK = {"sasl.mechanism": "AWS_MSK_IAM", "aws.region": "eu-west-1"}


@pytest.fixture
def made_up_credentials(monkeypatch):
    """With these, AWS's signer works offline."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "MADEUP")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")


def test_the_iam_login_hands_librdkafka_a_signed_token(made_up_credentials):
    token, expiry = with_msk_login(MSK)["oauth_cb"]("")
    assert b"Credential=MADEUP" in base64.urlsafe_b64decode(token + "==")
    assert expiry - time.time() == pytest.approx(900, abs=60)
    nobody = {"bootstrap.servers": f"127.0.0.1:{free_ports(1)[0]}", "log_level": 0}
    client.producer(MSK | nobody)  # raises unless librdkafka takes the properties and the token


def test_a_signer_that_fails_is_named_without_its_text(monkeypatch):
    def fail(_region):
        raise RuntimeError("secret")

    monkeypatch.setattr("aws_msk_iam_sasl_signer.MSKAuthTokenProvider.generate_auth_token", fail)
    with pytest.raises(SettingsError, match=r"gave no token \(RuntimeError\)\. Check"):
        with_msk_login(MSK)


def test_a_topic_whose_settings_are_refused_is_made_compacted_all_the_same(deployment, monkeypatch):
    admin, topic = deployment.cluster.client, f"{deployment.name}.made"
    create = admin.create_topics

    def strict(topics, **options):
        if len(topics[0].config) == 1:
            return create(topics, **options)
        (refusal := Future()).set_exception(KafkaException(KafkaError(KafkaError.POLICY_VIOLATION)))
        return {topic: refusal}

    monkeypatch.setattr(admin, "create_topics", strict)
    deployment.cluster.ensure_topic(topic)
    assert deployment.cluster.config(topic)["cleanup.policy"] == "compact"


def test_the_newest_time_is_found_wherever_its_record_is(deployment):
    deployment.write([])
    cluster, topic = deployment.cluster, deployment.clicks.name
    assert cluster.newest_time(cluster.extent(topic)) == -1
    events = [{"impression_id": "a", "timestamp": 10**12 + n} for n in (5, 77, 76, 3)]
    deployment.send(topic, zip(events, (0, 1, 1, 1), strict=True))
    assert cluster.newest_time(cluster.extent(topic)) == 10**12 + 77
