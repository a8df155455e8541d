"""McMahan et al. 2013, Algorithm 1, with Rendle's pairs written out. Plain NumPy, in float64."""

import math
from collections import Counter, defaultdict
from itertools import combinations

import numpy as np

from stream_ftrl.batches import EXEMPT, Features, LabelledRows
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import PredictionRequests

MASK = 2**64 - 1


class Coordinates:
    """One weight, or one vector whose L1 penalty is on its length."""

    def __init__(self, alpha, beta, l1, l2, start=(0.0,), **_):
        self.alpha, self.beta, self.l1, self.l2 = alpha, beta, l1, l2
        self.z, self.n = -np.array(start) * (beta / alpha + l2), np.zeros(len(start))
        if self.z.any():
            self.z *= 1 + l1 / np.linalg.norm(self.z)

    @property
    def w(self):
        if (length := np.linalg.norm(self.z)) <= self.l1:
            return np.zeros_like(self.z)
        return -(self.z - self.l1 * self.z / length) / (
            (self.beta + np.sqrt(self.n)) / self.alpha + self.l2
        )

    def update(self, g):
        sigma = (np.sqrt(self.n + g**2) - np.sqrt(self.n)) / self.alpha
        self.z, self.n = self.z + g - sigma * self.w, self.n + g**2


class DecayingWeight(Coordinates):
    """A linear weight. r and d are the derivatives of the weight and of sqrt(n) by log q."""

    r = d = hour = 0.0

    def decay_and_update(self, g, curvature, q, hour):
        t, w, root, self.hour = q * (hour - self.hour), self.w, math.sqrt(self.n[0]), hour
        kept = (1 + t + t**2 / 2 + t**3 / 6) ** -0.5
        new = math.hypot(root * kept, g)
        self.z, self.n = self.z + g - (new - root) / self.alpha * w, np.array([new**2])
        self.d = (self.d - root * t / 2) * kept * root * kept / new
        eta = 1 / ((self.beta + new) / self.alpha + self.l2)
        self.r = self.r * max(0, 1 - eta * curvature) + g * eta**2 * self.d / self.alpha


def start_of(key, factors, deviation):
    for _ in range(factors):
        key = key + 0x9E3779B97F4A7C15 & MASK
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & MASK
        key = (key ^ key >> 27) * 0x94D049BB133111EB & MASK
        key ^= key >> 31
        yield ((key >> 11) / 2**53 - 0.5) * math.sqrt(12) * deviation


class Scale:
    def __init__(self, highest):
        self.log, self.q, self.hypergradients, self.highest = 0.0, 0.01, [], highest
        self.value = 1.0

    def end_period(self, damping=1):
        if squares := sum(hypergradient**2 for hypergradient in self.hypergradients):
            self.q += squares
            step = 0.25 * damping * sum(self.hypergradients) / (math.sqrt(self.q) + 0.5 * squares)
            self.log, self.q = np.clip(self.log + step, -4, self.highest), 0.98 * self.q
            if abs(self.log - math.log(self.value)) > 0.05:
                self.value = math.exp(self.log)
        self.hypergradients = []


class Rate:
    def __init__(self):
        self.value, self.q, self.hypergradients, self.undecayed = math.log(2) / 168, 1e-12, [], 1.0

    def end_period(self, hours, share):
        if squares := sum(hypergradient**2 for hypergradient in self.hypergradients):
            self.undecayed = self.undecayed * math.exp(-self.value * hours) * (1 - share) + share
            self.q += squares
            step = np.clip(0.5 * sum(self.hypergradients) / (math.sqrt(self.q) + squares), -1, 1)
            self.value = math.exp(np.clip(math.log(self.value) + step, -12, 3))
            self.q *= 0.98
        self.hypergradients = []


def progressive(settings, rows, labels, weights, requests=None, minutes=None):
    """Each row is a list of (key, value, interacts). A key's field is its hundreds."""
    rates, pairing = dict(settings.linear), dict(settings.interactions)
    bias, seen, start = Coordinates(**rates | {"l1": 0, "l2": 0}), [0, 0], 0
    linear, vectors, counts = defaultdict(lambda: DecayingWeight(**rates)), {}, Counter()
    a, c = defaultdict(lambda: Scale(4)), defaultdict(lambda: Scale(2.3))
    q, period_start, minutes = defaultdict(Rate), 0, minutes or [0] * len(rows)
    inverse_rate = 1
    for number, (row, label, weight) in enumerate(zip(rows, labels, weights, strict=True)):
        active = max(sum(interacts for _, _, interacts in row), 1)
        shares = {key: a[key // 100].value * linear[key].w[0] * x for key, x, _ in row}
        terms = {
            key: c[key // 100].value * vectors[key].w * x
            for key, x, interacts in row
            if interacts and key in vectors
        }
        logit = start + bias.w[0] + sum(shares.values())
        logit += sum(one @ other for one, other in combinations(terms.values(), 2)) / active
        yield (prediction := 1 / (1 + math.exp(-logit)))

        inverse_rate = inverse_rate if label else recent_mean(inverse_rate, weight)
        error = corrected_error(prediction, label, weight, inverse_rate)
        bias.update(error)
        if min(seen) < 100:
            seen[int(label)] += weight
            start = math.log((seen[1] + 0.5) / (seen[0] + 0.5))
        hypergradients, of_rates = Counter(), Counter()
        for key, x, interacts in row:
            if settings.half_life == "auto":
                rate, scale = q[key // 100], a[key // 100].value
                of_rates[rate] -= error * x * scale * linear[key].r
                curvature = (
                    scale * error / (prediction - label) * prediction * (1 - prediction) * x * x
                )
                linear[key].decay_and_update(error * x, curvature, rate.value, minutes[number] / 60)
            else:
                linear[key].update(error * x)
            hypergradients[a[key // 100]] -= error * shares[key]
            counts[key] += interacts
            if key in terms:
                others = sum(term for other, term in terms.items() if other != key)
                vectors[key].update(error * x * c[key // 100].value * others / active)
                hypergradients[c[key // 100]] -= error * np.sum(terms[key] * others) / active
            elif settings.factors and interacts and counts[key] == pairing["min_count"]:
                random = list(start_of(key, settings.factors, pairing["deviation"]))
                vectors[key] = Coordinates(**pairing, start=random)

        sibling = requests is not None and 0 < requests[number] in requests[:number]
        if not sibling:
            given = {**of_rates, **(hypergradients if settings.self_tuning else {})}
            for tuned, hypergradient in given.items():
                tuned.hypergradients.append(hypergradient)
        length, hours = number + 1 - period_start, (minutes[number] - minutes[period_start]) / 60
        if length >= 256 and (length >= 0.02 * (number + 1) or hours >= 1):
            period_start = number + 1
            for rate in q.values():
                rate.end_period(hours, length / (number + 1))
            for field, scale in a.items():
                scale.end_period(q[field].undecayed ** 2)
            for scale in c.values():
                scale.end_period()


def as_features(rows):
    keys, values, interacts = zip(*(entry for row in rows for entry in row), strict=True)
    starts = np.cumsum([0, *map(len, rows)])
    columns = np.array(keys, np.uint64), np.array(values, np.float32), np.array(interacts)
    return Features(starts, *columns, np.array(keys, np.uint32) // 100)


def recent_mean(mean, weight):
    """Of the negatives' weights. It starts at the first that is not 1."""
    return float(weight) if mean == 1 else (255 * mean + float(weight)) / 256


def corrected_error(prediction, label, weight, inverse_rate):
    """Among the kept rows, the odds of a click are those of the prediction times 1 / r."""
    odds = inverse_rate * prediction / (1 - prediction)
    beyond_sampling = float(weight) / (1 if label else inverse_rate)
    return beyond_sampling * (odds / (1 + odds) - label)


def random_rows(seed, size=600):
    rng = np.random.default_rng(seed)
    rows = [
        [
            (int(100 * field + rng.integers(6)), float(rng.choice([1, 1, 0.5, -2])), field > 0)
            for field in range(rng.integers(1, 6))
        ]
        for _ in range(size)
    ]
    labels = np.array([rng.random() < 0.2 + 0.5 * (row[0][0] % 2) for row in rows])
    return rows, labels, np.where(labels, 1, rng.choice([1, 4], size)).astype(np.float32)


def model(**settings):
    return Model(ModelSettings.model_validate(settings))


def labelled(features, labels, weights=1, watermarks=0, requests=0):
    kinds = bool, np.float32, np.int64, np.uint64, np.float64
    given = zip(
        (labels, weights, watermarks, requests, np.where(labels, EXEMPT, 0)), kinds, strict=True
    )
    return LabelledRows(features, *(np.full(features.size, each, kind) for each, kind in given))


def progressively(learner, rows):
    """Predicts every row, and learns those that have a weight."""
    kept = np.flatnonzero(rows.weights)
    requests = PredictionRequests(rows, kept.searchsorted(np.arange(rows.size)))
    return learner.learn_and_predict(rows.take(kept), requests)[1].predictions


def teach(learner, batch, weights=None):
    if weights is None:
        return learner.learn(batch.rows())
    return progressively(learner, batch.rows()._replace(weights=weights))


def log_loss(labels, predictions):
    return -np.log(np.where(labels, predictions, 1 - predictions).astype(float)).mean()
