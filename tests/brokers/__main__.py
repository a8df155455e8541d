"""Run the test broker until interrupted, or for as long as a command runs.

python -m tests.brokers
python -m tests.brokers pytest -n 2
"""

import os
import signal
import subprocess
import sys

from tests.brokers import ADDRESS_VARIABLE, any_broker
from tests.brokers.base import NoBroker


def serve():
    try:
        with any_broker(port=9092) as broker:
            print(
                f"Kafka is at {broker.address}. Ctrl-C stops it and deletes its data.", flush=True
            )
            while True:
                signal.pause()
    except NoBroker as reason:
        return f"No Kafka: Docker does not run, and {reason}."


def run(command):
    try:
        with any_broker() as broker:
            return subprocess.call(command, env={**os.environ, ADDRESS_VARIABLE: broker.address})
    except NoBroker:
        return subprocess.call(command)  # the tests that need Kafka skip, and say why


signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    sys.exit(run(sys.argv[1:]) if sys.argv[1:] else serve())
except KeyboardInterrupt:
    sys.exit(130)
