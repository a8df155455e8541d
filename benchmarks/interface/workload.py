"""The inputs of one size. Each is made when it is first needed."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec
import yaml

from benchmarks.common import MINIMAL, STREAM_FTRL, Cost, delete_topics, deployed, run, scratch
from benchmarks.interface.shop import DURATION, FEATURES, START, Shop
from stream_ftrl import Scorer
from stream_ftrl.config.loading import load_settings
from stream_ftrl.snapshots.weights.file import Version, read_weights
from stream_ftrl.tools.simulate.messages import write_lines
from stream_ftrl.trainer.operations import list_weights
from tests.brokers.base import Broker
from tests.harness import Deployment, Process


class Sizes(NamedTuple):
    rows: int
    """Of a log or a table."""
    batch: int
    """Events in a call of `predict_batch`."""
    candidates: int


class Workload(ExitStack):
    def __init__(self, sizes: Sizes, broker: Callable[[], Broker]) -> None:
        super().__init__()
        self.sizes = sizes
        self.shop = Shop(sizes.rows)
        self.directory = self.enter_context(scratch())
        self._broker = broker
        self.config = self.directory / "shop.yaml"
        self.config.write_text(yaml.safe_dump({"name": "shop", "features": FEATURES}))

    # Files

    @cached_property
    def streams(self) -> dict[str, Path]:
        paths = {side: self.directory / f"{side}.jsonl" for side in ("impressions", "clicks")}
        write_lines(self.shop.batches(), *paths.values())
        return paths

    @property
    def files(self) -> list[str]:
        """The options that name the two streams."""
        return [f"--{side}={path}" for side, path in self.streams.items()]

    @cached_property
    def csv(self) -> Path:
        return self.shop.write_csv(self.directory / "rows.csv")

    @cached_property
    def parquet(self) -> Path:
        return self.shop.write_parquet(self.directory / "rows.parquet")

    @cached_property
    def weights(self) -> Path:
        path = self.directory / "weights.safetensors"
        self.command("replay", "--flush", *self.files, "--weights-out", path)
        return path

    def command(self, *words: object, config: Path | None = None) -> Cost:
        """Run a command with these settings, or by default with those for files."""
        return run([*STREAM_FTRL, *words, "-c", config or self.config])

    # Requests

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer.load(self.weights)

    @cached_property
    def protobuf_scorer(self) -> Scorer:
        header, weights = read_weights(self.weights)
        header = msgspec.structs.replace(header, schema=self.shop.protobuf_schema())
        return Scorer(Version(header, weights))

    @cached_property
    def events(self) -> list[dict]:
        return list(islice(self.shop.events(), self.sizes.batch))

    @cached_property
    def request(self) -> tuple[dict, list[dict]]:
        return self.shop.request(self.sizes.candidates)

    @cached_property
    def decisions(self) -> list[dict]:
        """Random choices for that request, with as many candidates in all as there are rows."""
        context, candidates = self.request
        size = len(candidates)
        return [
            {"context": context, "candidates": candidates, "chosen": [at % size]}
            | {"propensities": [1 / size], "rewards": [at % 7 == 0]}
            for at in range(self.sizes.rows // size)
        ]

    # Kafka

    @cached_property
    def topics(self) -> Deployment:
        return self.deploy(partitions=4)

    def deploy(self, partitions: int) -> Deployment:
        """Write the log to new topics with so many partitions each."""
        defaults = load_settings(MINIMAL)
        deployment = self.enter_context(deployed(self._broker()))
        self.callback(delete_topics, deployment)
        self.callback(deployment.close)  # or a trainer would make its topics again
        deployment.impressions = deployment.impressions._replace(partitions=partitions)
        deployment.clicks = deployment.clicks._replace(partitions=partitions)
        deployment.configure(
            features=FEATURES,
            checkpoints={"interval": f"{defaults.checkpoints.interval}ms"},
            weights={"interval": f"{defaults.weights.interval}ms"},
        )
        deployment.write(self.shop.batches())
        return deployment

    @cached_property
    def closed_topics(self) -> Deployment:
        """The same topics, with later clicks that let a live process label the whole log."""
        self.topics.close_clicks(START + DURATION)
        return self.topics

    @cached_property
    def trainer(self) -> Process:
        """A running trainer that has learnt the log, published it, and written a checkpoint."""
        trainer = self.closed_topics.start("run", "--set=weights.interval=1s")
        trainer.says("caught up with the log")
        trainer.until(lambda: list_weights(self.topics.settings))
        self.topics.cli("snapshots", "resume")  # every request is answered by a checkpoint
        return trainer
