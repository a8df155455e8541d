"""Real Kafka for the tests, from whatever this machine has."""

import os
from contextlib import nullcontext

from tests.brokers.apache import apache_kafka
from tests.brokers.base import Broker
from tests.brokers.container import container_kafka, docker_runs

ADDRESS_VARIABLE = "STREAM_FTRL_TEST_BROKER"


def any_broker(port=None):
    """A context manager of the broker in the environment, else a container, else Java's.

    A container chooses its own port.
    """
    if address := os.environ.get(ADDRESS_VARIABLE):
        return nullcontext(Broker(address))
    if docker_runs():
        return container_kafka()
    return apache_kafka(port)
