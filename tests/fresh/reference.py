"""The fresh layer in plain Python, with a dictionary for its table. The formulas are its own."""

import math
from collections import defaultdict
from types import SimpleNamespace

import numpy as np


def sigmoid(logit):
    return 1 / (1 + math.exp(-logit))


def exceeds(one, other, factor):
    return one > factor * other and one - other > 4 * math.sqrt(one / 2)


class EarlyShare:
    def __init__(self, lag):
        self.width, self.number, self.clicks = math.ceil(2 * lag / 256), 0, 0
        self.early = self.exact = self.seen = self.predicted = 0.0
        self.recent = self.expected = self.unaided = 0.0
        self.stretches = defaultdict(lambda: SimpleNamespace(early=0, doubted=False))

    @property
    def value(self):
        if self.seen < 30:
            return 0.0
        return min((self.early + 200 * self.seen / self.predicted) / (self.exact + 200), 1)

    @property
    def implausible(self):
        return exceeds(self.unaided, self.recent, 1 / 0.7) or exceeds(self.recent, self.expected, 2)

    def count_early(self, clock, clicked):
        stretch = self.stretches[clock // self.width]
        stretch.early += clicked
        stretch.doubted |= self.implausible

    def compare(self, clicked, predicted, expected):
        if expected > 0:
            kept = math.exp(-(expected + clicked) / 200)
            self.unaided = kept * self.unaided + self.value * predicted
            self.recent, self.expected = (
                kept * self.recent + clicked,
                kept * self.expected + expected,
            )
        if not self.implausible:
            kept = 1 - clicked / 20_000
            self.seen, self.predicted = (
                kept * self.seen + clicked,
                kept * self.predicted + predicted,
            )

    def count_exact(self, clock, clicked):
        if clock // self.width > self.number:
            stretch = self.stretches.get(self.number)
            if stretch and (not stretch.doubted or self.implausible):
                kept = math.exp(-self.clicks / (200 if stretch.doubted else 20_000))
                self.early = kept * self.early + stretch.early
                self.exact = kept * self.exact + self.clicks
            self.number, self.clicks = clock // self.width, 0
        self.clicks += clicked


class Layer:
    """An entry is (key, field, x, w, n): w and n are the model's weight and its evidence."""

    def __init__(self, lag):
        self.tau, self.clock, self.share = lag / 2, 0, EarlyShare(lag)
        self.gain = self.heaviest = 0.0
        self.evidence, self.lambdas = defaultdict(lambda: np.zeros(2)), {}

    def correction(self, key, field, w, n):
        """d, lambda + h, and the lambda that applies."""
        (z, h), (usual, newcomer) = self.evidence[key], self.lambdas[field]
        own = newcomer if newcomer.value + n / 8 < usual.value else usual
        stiffness = min(usual.value, newcomer.value + n / 8) + h
        return np.clip((z - h * w) / stiffness, -2, 2), stiffness, own

    def predict(self, entries, alone):
        if not self.share.value or self.share.implausible or self.gain <= 0:
            return alone
        known = [entry for entry in entries if entry[0] in self.evidence]
        added = sum(
            x * round(128 * self.correction(k, f, w, n)[0]) / 128 for k, f, x, w, n in known
        )
        return sigmoid(math.log(alone / (1 - alone)) + added)

    def learn(self, entries, alone, clicked, weight, clock):
        self.share.count_early(clock, clicked)
        if alone == 0.5:
            return
        kept, self.clock = math.exp((self.clock - clock) / self.tau), clock
        self.gain *= kept
        for sums in self.evidence.values():
            sums *= kept
        for _, field, *_ in entries:
            starts = (2 * len(entries), 100_000), (2, 1000)
            new = [SimpleNamespace(value=value, most=most, squares=0) for value, most in starts]
            self.lambdas.setdefault(field, new)
        terms = [(k, x, w, *self.correction(k, f, w, n)) for k, f, x, w, n in entries]
        p = sigmoid(math.log(alone / (1 - alone)) + sum(x * d for _, x, _, d, _, _ in terms))
        q = (share := self.share.value) * p
        self.share.compare(clicked, weight * alone, weight * q)
        if not share or self.share.implausible:
            return
        slope = (1 - p) / (1 - q)
        g, u = weight * (clicked - q) * slope, weight * q * (1 - q) * slope**2
        self.gain += weight * math.log(
            q / (share * alone) if clicked else (1 - q) / (1 - share * alone)
        )
        self.heaviest = max(self.heaviest, weight)
        damping = 1 + u / weight * self.heaviest * sum(x * x / s for _, x, _, _, s, _ in terms)
        for key, x, w, d, stiffness, own in terms:
            signal = g * d * x * own.value / stiffness
            own.squares += signal**2
            step = math.exp(-0.3 * signal / math.sqrt(0.01 + own.squares))
            own.value = np.clip(own.value * step, 0.3, own.most)
            self.evidence[key] += np.array([g * x + u * x * x * (d + w), u * x * x]) / damping
