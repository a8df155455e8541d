"""Kafka in a container, where Docker runs."""

import shutil
import subprocess
from contextlib import contextmanager

from tests.brokers.base import TEST_SETTINGS, Broker

IMAGE = "confluentinc/cp-kafka:7.9.0"


def docker_runs():
    if not shutil.which("docker"):
        return False
    return subprocess.run(["docker", "info"], capture_output=True).returncode == 0


@contextmanager
def container_kafka():
    from testcontainers.community.kafka import KafkaContainer

    container = KafkaContainer(IMAGE).with_kraft()
    for key, value in TEST_SETTINGS.items():
        container.with_env("KAFKA_" + key.upper().replace(".", "_"), str(value))
    with container:
        yield Broker(container.get_bootstrap_server())
