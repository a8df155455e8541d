"""One node of real Apache Kafka on loopback, from jars that Maven fetches."""

import fcntl
import hashlib
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from tests.brokers.base import TEST_SETTINGS, Broker, NoBroker

POM = Path(__file__).with_name("pom.xml")
CACHE = Path(__file__).parents[2] / ".kafka"
CLUSTER_ID = "c3RyZWFtLWZ0cmwtdGVzdA"
START_SECONDS = 120

# A short-lived broker starts sooner without the optimising compiler and the concurrent collector.
JAVA = [
    "java",
    "-Xmx768m",
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
]


class ApacheKafka(Broker):
    """A broker that a test may stop, start, freeze and thaw.

    Clients of `address` may do anything. Clients with `login()` come in through a SASL/PLAIN
    listener as `principal`, and may do only what an ACL allows.
    """

    user = "trainer"
    password = "trainer-test-password"
    principal = f"User:{user}"

    def __init__(self, directory, port, java):
        plain, sasl, controller = free_ports(3)
        super().__init__(f"127.0.0.1:{port or plain}")
        self.sasl_address = f"127.0.0.1:{sasl}"
        self._classpath = f"{jars()}/*"
        self._config = directory / "server.properties"
        self._log = directory / "server.log"
        self._process, self._java_command = None, java

        settings = self._settings(directory / "data", f"127.0.0.1:{controller}")
        self._config.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        self._java("kafka.tools.StorageTool", "format", "-t", CLUSTER_ID, "-c", self._config).wait()

    def login(self, password=password):
        """librdkafka properties for the SASL listener."""
        return {
            "bootstrap.servers": self.sasl_address,
            "security.protocol": "SASL_PLAINTEXT",
            "sasl.mechanism": "PLAIN",
            "sasl.username": self.user,
            "sasl.password": password,
        }

    def start(self):
        """Start on the same ports and data as before; return once clients are served."""
        self._process = self._java("kafka.Kafka", self._config)
        admin = AdminClient({**self.properties, "reconnect.backoff.max.ms": 200, "log_level": 0})
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                if admin.list_topics(timeout=1).brokers:
                    return
            except KafkaException:
                continue
        raise RuntimeError(f"Kafka did not start:\n{self._log.read_text()[-4000:]}")

    def stop(self):
        """Kill the broker with no warning, as a crash would."""
        if self._process:
            self._process.kill()
            self._process.wait()

    def freeze(self):
        """Leave connections open and answer nothing."""
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def revive(self):
        """Undo whatever an earlier test left stopped or frozen."""
        if self._process.poll() is None:
            self.thaw()
        else:
            self.start()

    def _java(self, *arguments):
        with self._log.open("a") as log:
            return subprocess.Popen(
                [*self._java_command, "-cp", self._classpath, *arguments], stdout=log, stderr=log
            )

    def _settings(self, data, controller):
        clients = f"PLAINTEXT://{self.address},SASL_PLAINTEXT://{self.sasl_address}"
        return {
            **TEST_SETTINGS,
            "log.dirs": data,
            "node.id": 1,
            "process.roles": "broker,controller",
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"{clients},CONTROLLER://{controller}",
            "advertised.listeners": clients,
            "listener.security.protocol.map": (
                "PLAINTEXT:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT"
            ),
            # A killed broker cannot register again until its old session has run out.
            "broker.session.timeout.ms": 4000,
            "broker.heartbeat.interval.ms": 500,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_plaintext.plain.sasl.jaas.config": (
                "org.apache.kafka.common.security.plain.PlainLoginModule required "
                f'user_{self.user}="{self.password}";'
            ),
        }


@contextmanager
def apache_kafka(port=None, java=JAVA):
    with TemporaryDirectory(prefix="kafka-") as directory:
        broker = ApacheKafka(Path(directory), port, java)
        try:
            broker.start()
            yield broker
        finally:
            broker.stop()


def jars():
    """The directory of the broker's jars, fetched once for each version of the POM."""
    directory = CACHE / hashlib.sha256(POM.read_bytes()).hexdigest()[:12]
    needed = ["java"] if directory.exists() else ["java", "mvn"]
    if missing := [program for program in needed if not shutil.which(program)]:
        raise NoBroker(f"Apache Kafka needs {' and '.join(missing)} on PATH")

    CACHE.mkdir(exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not directory.exists():
            partial = directory.with_suffix(".partial")
            goal = ["dependency:copy-dependencies", f"-DoutputDirectory={partial}"]
            subprocess.run(["mvn", "--batch-mode", "--quiet", "--file", POM, *goal], check=True)
            partial.rename(directory)
    return directory


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]
