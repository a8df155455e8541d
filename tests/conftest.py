import gc
import os
import re
import shutil
import subprocess
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# As the command does, and before NumPy loads: idle threads would spin on the other tests' cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tests.brokers import ADDRESS_VARIABLE, any_broker
from tests.brokers.apache import JAVA, apache_kafka, jars
from tests.brokers.base import NoBroker
from tests.forks import Fork
from tests.harness import Deployment

# The same examples on every run, and no verdict that depends on the machine's speed.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Long tests go first, so that quick ones fill the workers up to the end."""
    long = "system", "workers", "serving", "test_hasher.py", "test_fresh.py", "test_scenarios.py"
    items.sort(key=lambda item: set(item.path.parts[-2:]).isdisjoint(long))


def pytest_collection_finish():
    """Spare the garbage collector its walks through the modules, and through lists of events."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def quick_starts(request):
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("new_interpreter"):
            patch.setattr("tests.harness.launch", Fork)
        yield


def unavailable(reason):
    """Skip a test that this machine cannot run. CI must run them all."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def broker():
    """Real Kafka, shared by all tests: use unique topic names and leave it running."""
    with ExitStack() as stack:
        try:
            running = stack.enter_context(any_broker())
        except NoBroker as reason:
            unavailable(f"no Kafka: {ADDRESS_VARIABLE} is unset, Docker does not run, and {reason}")
        yield running


@pytest.fixture(scope="module")
def private_broker():
    with ExitStack() as stack:
        try:
            running = stack.enter_context(apache_kafka())
        except NoBroker as reason:
            unavailable(f"no private broker: {reason}")
        yield running


@pytest.fixture
def own_broker(private_broker):
    """Kafka with passwords and ACLs, to stop and freeze. The tests of one file take turns."""
    private_broker.revive()
    return private_broker


@pytest.fixture
def unique_name(request):
    """A name for topics and models that no other test has."""
    return f"{re.sub(r'[^a-z0-9]+', '-', request.node.name.lower())[:40]}-{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def program():
    """Look up a program on PATH that the test cannot do without."""
    return lambda name: shutil.which(name) or unavailable(f"{name} is not on PATH")


@pytest.fixture(scope="session")
def shared_data():
    """Real click logs, which are not ours to distribute."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the real click logs are not in ../shared/data")
    return directory


@pytest.fixture
def deployment(broker, unique_name, tmp_path):
    with closing(Deployment(broker, unique_name, tmp_path)) as made:
        yield made
        print(*(process.log for process in made.processes), sep="\n")


@pytest.fixture
def private_deployment(own_broker, unique_name, tmp_path):
    with closing(Deployment(own_broker, unique_name, tmp_path)) as made:
        yield made
        print(*(process.log for process in made.processes), sep="\n")


@pytest.fixture(scope="session")
def kafka_classpath():
    try:
        return f"{jars()}/*"
    except NoBroker as reason:
        unavailable(str(reason))


@pytest.fixture(scope="session")
def java_scorer(program, kafka_classpath, tmp_path_factory):
    """The Java scorer's command line. The broker's jars hold all that it needs."""
    folder = tmp_path_factory.mktemp("java")
    classes = folder / "classes"
    sources = (Path(__file__).parents[1] / "deploy/java/src/main/java").rglob("*.java")
    javac = [program("javac"), "-J-XX:TieredStopAtLevel=1", "-J-XX:+UseSerialGC", "-proc:none"]
    subprocess.run([*javac, "-cp", kafka_classpath, "-d", classes, *sources], check=True)

    # An archive of the loaded classes halves each start. It needs them in a jar.
    jar = shutil.make_archive(folder / "scorer", "zip", classes)
    scorer = ["-Xlog:disable", "-cp", f"{jar}{os.pathsep}{kafka_classpath}", "streamftrl.Score"]
    archive = folder / "classes.jsa"
    weights = Path(__file__).with_name("golden") / "weights-1-float32.safetensors"
    first_run = [*JAVA, f"-XX:ArchiveClassesAtExit={archive}", *scorer, weights]
    subprocess.run(first_run, input=b'{"features": {"a": 1}}\n', capture_output=True, check=False)
    return [*JAVA, f"-XX:SharedArchiveFile={archive}", *scorer]  # a missing one is ignored


@pytest.fixture
def few_records_for_layouts(monkeypatch):
    """In a scenario, each tick's scorer learns the layout of slates anew. That only takes time."""
    monkeypatch.setattr("stream_ftrl.events.layouts._MOST_LEARNT", 2)
