"""A broker of its own, to freeze, kill and log in to."""

import re
import threading
import time
from contextlib import closing

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.sources.kafka.acls import acls
from stream_ftrl.sources.kafka.client import Sender
from stream_ftrl.sources.kafka.member import GroupMember
from stream_ftrl.sources.kafka.topics import Cluster
from tests.brokers.apache import free_ports
from tests.harness import until
from tests.system.topics import live_traffic


def test_a_frozen_and_a_restarted_broker_lead_to_no_false_label(private_deployment):
    deployment, broker = private_deployment, private_deployment.broker
    deployment.configure(join={"outage_guard": False})  # quietness alone must get this right
    with live_traffic(deployment, idle_timeout="8s"):
        trainer = deployment.start().reaches("learning")
        broker.freeze()
        frozen_at = time.monotonic()
        trainer.reaches("disconnected")
        time.sleep(60 - (time.monotonic() - frozen_at))
        assert trainer.get("/healthz") == "disconnected\n"
        broker.thaw()
        trainer.reaches("learning")
        broker.stop()
        trainer.reaches("disconnected")
        broker.start()
        trainer.reaches("learning")
    deployment.learns_all_of(trainer, deployment.replay("--flush"))
    assert trainer.metric("after_quiet_total") == 0
    trainer.stop()


def allow(deployment, rows):
    kinds = {
        "topic": ResourceType.TOPIC,
        "group": ResourceType.GROUP,
        "transactional id": ResourceType.TRANSACTIONAL_ID,
        "cluster": ResourceType.BROKER,
    }
    bindings = [
        AclBinding(
            kinds[resource],
            name.removesuffix(" (prefixed)"),
            ResourcePatternType.PREFIXED if "prefixed" in name else ResourcePatternType.LITERAL,
            *(deployment.broker.principal, "*"),
            *(
                AclOperation[re.sub(r"\B(?=[A-Z])", "_", operation).upper()],
                AclPermissionType.ALLOW,
            ),
        )
        for resource, name, operations, _ in rows
        for operation in operations.split(", ")
    ]
    for answer in deployment.cluster.client.create_acls(bindings).values():
        answer.result()


def test_each_missing_permission_is_named_and_the_listed_ones_suffice(private_deployment):
    deployment, name = private_deployment, private_deployment.name
    deployment.load(30_000, events_per_second=10)
    deployment.configure(kafka=deployment.broker.login())
    rows = acls(deployment.settings)

    def refusal():
        return deployment.cli("run", code=1).stderr

    assert f"denies permission on the topic {name}.impressions" in refusal()
    allow(deployment, [row for row in rows if row[0] == "topic"])
    until(lambda: f"{name}.checkpoints does not exist and cannot be created" in refusal())
    for kind in ("checkpoints", "weights"):
        deployment.cluster.ensure_topic(f"{name}.{kind}")
    assert f"denies permission on the group stream-ftrl.{name}" in refusal()
    allow(deployment, [row for row in rows if row[0] == "group"])
    until(lambda: f"denies permission on the transactional id stream-ftrl.{name}" in refusal())
    allow(deployment, rows)

    trainer = deployment.start()
    deployment.learns_all_of(trainer, deployment.replay("--flush"))
    stored = [
        m.value() or b""
        for kind in ("checkpoints", "weights")
        for m in deployment.read(f"{name}.{kind}")
    ]
    assert deployment.broker.password.encode() not in b"".join([*stored, trainer.stop().encode()])


@pytest.mark.parametrize("pause", [0, 1])  # the refusal comes after the record, or before it
def test_a_sender_that_may_not_write_idempotently_is_told(private_deployment, pause):
    deployment, topic = private_deployment, private_deployment.name
    every = AclBindingFilter(
        *(ResourceType.ANY, None, ResourcePatternType.ANY, None, None),
        *(AclOperation.ANY, AclPermissionType.ANY),
    )
    deployment.cluster.client.delete_acls([every])[every].result()
    allow(deployment, [("topic", topic, "Describe", "")])
    deployment.cluster.ensure_topic(topic)
    sender = Sender(deployment.broker.login(), topic, message_timeout_ms=0)
    time.sleep(pause)
    with pytest.raises(StreamFtrlError, match=rf"topic {topic}, .*WriteDataIdempotently\) on the"):
        sender.send(b"key", b"value")
        sender.flush()


def test_a_worker_is_told_each_permission_that_it_lacks(private_deployment):
    deployment, name = private_deployment, private_deployment.name
    topics = f"{name}.in", f"{name}.out"
    allow(deployment, [("topic", f"{name} (prefixed)", "Read", "")])
    for topic in topics:
        deployment.cluster.ensure_topic(topic, config={})

    def refusal():
        member = GroupMember(deployment.broker.login(), name, *topics)
        with closing(member), pytest.raises(StreamFtrlError) as raised:
            until(lambda: member.take_assignment(threading.Event()))
            until(lambda: member.send(iter([(0, None, b"example")])), seconds=20)
        return str(raised.value)

    read = "Read (in MSK's IAM: DescribeGroup, AlterGroup)"
    assert f"group {name}: this user needs {read}" in refusal()
    allow(deployment, [("group", name, "Read", "")])
    until(lambda: "DescribeTransactionalId, AlterTransactionalId" in refusal(), seconds=20)
    allow(deployment, [("transactional id", f"{name} (prefixed)", "Write", "")])
    until(lambda: f"{name}.out: this user needs Read on the first and Write" in refusal(), 20)


def test_a_user_who_may_not_see_a_topics_settings_is_told(private_deployment, caplog):
    deployment, topic = private_deployment, f"{private_deployment.name}.checkpoints"
    allow(deployment, [("topic", topic, "Describe", "")])
    deployment.cluster.ensure_topic(topic)
    Cluster(deployment.broker.login()).ensure_topic(topic)
    assert f"whether {topic} is compacted: this user lacks DescribeConfigs" in caplog.text


@pytest.mark.parametrize("wrong", ["password", "address", "protocol"])
def test_a_wrong_login_or_address_is_named(private_deployment, wrong):
    login = private_deployment.broker.login("not-the-password")
    if wrong == "address":
        login["bootstrap.servers"] = f"127.0.0.1:{free_ports(1)[0]}"
    elif wrong == "protocol":
        login["security.protocol"] = "PLAINTEXT"
    private_deployment.configure(kafka=login)
    error = private_deployment.cli("run", code=1).stderr
    assert (
        "refused the login" if wrong == "password" else "cannot reach Kafka at 127.0.0.1"
    ) in error
    assert "not-the-password" not in error
