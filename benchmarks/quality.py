"""Progressive log loss of the default settings on simulated traffic, and on Avazu if present."""

import numpy as np

from benchmarks.common import ROOT
from stream_ftrl.batches import EXEMPT
from stream_ftrl.config.loading import load_settings
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.feed.log_feed import Bounds
from stream_ftrl.feed.replayed import bounded_feed
from stream_ftrl.join.sampling import importance
from stream_ftrl.model.evaluation import Evaluator, evaluate
from stream_ftrl.model.model import Model
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.serving.weights_rows import SortedWeights, rounded
from stream_ftrl.simulate.traffic import Traffic
from stream_ftrl.training.replay import replay

EVENTS = 2_000_000
AVAZU = ROOT.parent / "shared/data/avazu"


def simulated(fields: int, interactions: float) -> None:
    """Sampled-out examples are predicted too, so every loss is over all the traffic."""
    runs = {
        (rate, factors): (Model(ModelSettings(factors=factors)), Evaluator(1))
        for rate in (1.0, 0.1)
        for factors in (0, 8)
    }
    rng, floor = np.random.default_rng(0), 0.0
    for batch in Traffic(fields, interactions=interactions).batches(EVENTS, drain=False):
        features, draws = batch.features(), np.where(batch.labels, EXEMPT, rng.random(batch.size))
        floor += batch.losses().sum() / EVENTS
        for (rate, _), (model, evaluator) in runs.items():
            predictions = model.learn(features, batch.labels, importance(draws, rate), batch.times)
            evaluator.add(batch.labels, np.ones(batch.size, np.float32), predictions)
    for rate in (1.0, 0.1):
        linear, paired = (runs[rate, factors][1].overall() for factors in (0, 8))
        gain = linear.log_loss - paired.log_loss
        closed, cost = gain / (linear.log_loss - floor), -gain / linear.log_loss
        print(
            f"{fields} fields, r = {rate}: floor {floor:.4f}, linear {linear.log_loss:.4f}, "
            f"8 factors {paired.log_loss:.4f}, calibration {paired.calibration:.3f}, "
            + (
                f"planted gap closed by {closed:.0%}"
                if interactions
                else f"none planted {cost:+.2%}"
            ),
            flush=True,
        )


def avazu(*overrides: str) -> None:
    settings, batches = load_settings(AVAZU / "config.yaml", overrides), []
    files = AVAZU / "impressions.jsonl.gz", AVAZU / "clicks.jsonl.gz"
    feed = bounded_feed(settings, Bounds(flush=True), *files)
    pipeline, status = replay(settings, feed, [batches.append])
    loss, features = status.quality.log_loss, status.model.features
    print(f"Avazu {' '.join(overrides) or 'defaults'}: {loss:.4f} with {features:,} features")
    if not overrides:
        weights = SortedWeights.of(pipeline.settled().model.weights())
        labels = np.concatenate([batch.learnt.labels for batch in batches])
        losses = []
        for predictor in map(Predictor, (weights, rounded(weights)[0])):
            predictions = np.concatenate([predictor.predict(batch.features) for batch in batches])
            losses.append(
                evaluate(
                    labels, np.ones(len(labels), np.float32), predictions.astype(np.float32)
                ).log_loss
            )
        print(
            f"Avazu, the final weights in q2.13 against float32: {losses[1] / losses[0] - 1:+.5%}"
        )


if __name__ == "__main__":
    if AVAZU.is_dir():
        avazu()
        avazu("model.factors=0")
        avazu("model.admission.kind=bloom")
        avazu("model.admission.kind=bloom", "model.admission.min_count=2")
        avazu("model.admission.kind=poisson")
    for planted in (1.0, 0.0):
        for count in (6, 22, 40):
            simulated(count, planted)
