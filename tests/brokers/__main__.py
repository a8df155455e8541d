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


def main(command):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with any_broker(port=None if command else 9092) as broker:
        if command:
            return subprocess.call(command, env={**os.environ, ADDRESS_VARIABLE: broker.address})
        print(f"Kafka is at {broker.address}. Ctrl-C stops it and deletes its data.", flush=True)
        while True:
            signal.pause()


try:
    sys.exit(main(sys.argv[1:]))
except NoBroker as reason:
    sys.exit(f"No Kafka: Docker does not run, and {reason}.")
except KeyboardInterrupt:
    sys.exit(130)
