"""The fresh layer in plain Python, with a dictionary for its table. The formulas are its own."""

import math
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np


def sigmoid(logit):
    return 1 / (1 + math.exp(-logit))


def loss(p, clicked):
    return -math.log(p if clicked else 1 - p)


def mix(bits):
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> shift) * multiplier % 2**64
    return bits ^ bits >> 31


def tune(own, benefit, stiffness):
    hypergradient = benefit * own.value / stiffness
    own.squares += hypergradient**2
    step = math.exp(-0.3 * hypergradient / math.sqrt(0.01 + own.squares))
    own.value = np.clip(own.value * step, 0.3, own.most)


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

    def count_early(self, watermark, clicked):
        stretch = self.stretches[watermark // self.width]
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

    def comparable(self, number):
        return number in self.stretches and (not self.stretches[number].doubted or self.implausible)

    def count_exact(self, watermark, clicked):
        if watermark // self.width > self.number:
            if self.comparable(self.number):
                stretch = self.stretches[self.number]
                kept = math.exp(-self.clicks / (200 if stretch.doubted else 20_000))
                self.early = kept * self.early + stretch.early
                self.exact = kept * self.exact + self.clicks
            self.number, self.clicks = watermark // self.width, 0
        self.clicks += clicked


class DelayedValidation:
    """For rows whose watermarks all differ."""

    def __init__(self, width):
        self.width, self.clicks, self.rows = width, defaultdict(set), defaultdict(dict)
        self.gain = self.squares = self.loss = self.late = self.found = 0.0

    def cell_and_fingerprint(self, entries, watermark):
        bits = mix((mix(watermark) + sum(key for key, *_ in entries)) % 2**64)
        return (watermark // self.width, bits % 2048), bits >> 32 | 1

    def decay(self, kept):
        for name in ("gain", "loss", "late", "found", "squares", "squares"):
            setattr(self, name, kept * getattr(self, name))

    def judge(self, cell, fingerprint, clicked, late, weight):
        if fingerprint < max(self.rows[cell], default=0):
            return
        early_weight, alone, served = self.rows[cell].get(fingerprint, (0, None, None))
        self.late, self.found = self.late + late, self.found + late * early_weight
        if alone:
            if late:
                weight = early_weight * (self.late + 30) / (self.found + 30)
            gain = weight * (loss(alone, clicked) - loss(served, clicked))
            self.loss += weight * loss(alone, clicked)
            self.gain, self.squares = self.gain + gain, self.squares + gain**2

    @property
    def harm(self):
        return max(-self.gain - 2 * math.sqrt(self.squares), 0)


class Layer:
    """An entry is (key, field, x, w, n): w and n are the model's weight and squared gradients."""

    def __init__(self, lag):
        self.tau, self.watermark, self.share = lag / 2, 0, EarlyShare(lag)
        self.gain = self.heaviest = 0.0
        self.sums, self.timing = (defaultdict(lambda: np.zeros(2)) for _ in range(2))
        self.lambdas, self.missed = {}, Counter()
        self.validation = DelayedValidation(self.share.width)

    def meet(self, entries):
        for _, field, *_ in entries:
            starts = (2 * len(entries), 100_000), (2, 1000), (20, 100_000)
            new = [SimpleNamespace(value=value, most=most, squares=0) for value, most in starts]
            self.lambdas.setdefault(field, new)

    def earliness(self, key, field):
        """e, and mu + early_h."""
        z, h = self.timing[key]
        return z / (self.lambdas[field][2].value + h), self.lambdas[field][2].value + h

    def own_share(self, entries):
        total = sum(x * self.earliness(key, field)[0] for key, field, x, *_ in entries)
        return min(self.share.value * math.exp(np.clip(total, -5, 5)), 1)

    def trusted(self, key, field, w, n):
        timed = min((self.timing[key][1] + 1) / (self.missed[key] + 1), 1)
        return self.correction(key, field, w, n)[0] * timed**2

    def correction(self, key, field, w, n):
        """d, lambda + h, and the lambda that applies."""
        (z, h), (usual, newcomer, mu) = self.sums[key], self.lambdas[field]
        own = newcomer if newcomer.value + n / 8 < usual.value else usual
        stiffness = min(usual.value, newcomer.value + n / 8) + h
        e, precision = self.earliness(key, field)
        d = (z - h * (w + e)) / stiffness
        noise = (2 / stiffness + (2 + 6 * abs(e)) / precision) * n / (n + 500)
        noise /= 1 + (mu.value / 10) ** 2
        d = d and d * max(1 - noise / d**2, 0)
        return np.clip(d, -2, 2), stiffness, own

    def predict(self, entries, alone):
        share = self.share
        if not share.value or share.implausible or self.gain <= self.validation.harm:
            return alone
        added = sum(
            x * round(128 * self.trusted(k, f, w, n)) / 128
            for k, f, x, w, n in entries
            if k in self.sums
        )
        return sigmoid(math.log(alone / (1 - alone)) + added)

    def learn_exact(self, entries, clicked, weight, watermark):
        share, validation = self.share, self.validation
        elapsed = (watermark // share.width - share.number) * share.width
        validation.decay(math.exp(-elapsed / self.tau))
        share.count_exact(watermark, clicked)
        if not share.comparable(watermark // share.width):
            return
        cell, fingerprint = validation.cell_and_fingerprint(entries, watermark)
        known = clicked and fingerprint >= max(validation.clicks[cell], default=0)
        early = fingerprint in validation.clicks[cell]
        validation.judge(cell, fingerprint, clicked, known and not early, weight)
        if not (known and share.value):
            return
        self.meet(entries)
        own, terms = self.own_share(entries), [(*e, *self.earliness(*e[:2])) for e in entries]
        damping = 1 + own * sum(x * x / stiffness for _, _, x, _, stiffness in terms)
        for key, field, x, e, stiffness in terms:
            tune(self.lambdas[field][2], (early - own) * e * x, stiffness)
            u = own * x * x / damping
            self.timing[key] += (early - own) * x / damping + u * e, u
            self.timing[key] /= 1 + u / 1000

    def learn_early(self, entries, alone, clicked, weight, watermark):
        self.share.count_early(watermark, clicked)
        cell, fingerprint = self.validation.cell_and_fingerprint(entries, watermark)
        if clicked:
            self.validation.clicks[cell].add(fingerprint)
        if alone != 0.5:
            served = self.learn_rate(entries, alone, clicked, weight, watermark)
            self.validation.rows[cell][fingerprint] = weight, alone, served
        elif clicked:
            self.meet(entries)
            self.missed.update(key for key, *_ in entries)

    def learn_rate(self, entries, alone, clicked, weight, watermark):
        kept, self.watermark = math.exp((self.watermark - watermark) / self.tau), watermark
        self.gain *= kept
        for z_and_h in self.sums.values():
            z_and_h *= kept
        self.meet(entries)
        for key, *_, n in entries:
            if not self.sums[key][1]:
                self.missed[key] = min(max(self.missed[key], n / 4), 100)
        terms = [
            (k, x, w + self.earliness(k, f)[0], *self.correction(k, f, w, n))
            for k, f, x, w, n in entries
        ]
        logit = math.log(alone / (1 - alone))
        p = sigmoid(logit + sum(x * d for _, x, _, d, _, _ in terms))
        q = (share := self.own_share(entries)) * p
        self.share.compare(
            clicked, weight * alone * (share / self.share.value if share else 1), weight * q
        )
        if not share or self.share.implausible:
            return alone
        added = (self.gain > 0) * sum(x * self.trusted(k, f, w, n) for k, f, x, w, n in entries)
        slope = (1 - p) / (1 - q)
        g, u = weight * (clicked - q) * slope, weight * q * (1 - q) * slope**2
        self.gain += weight * (loss(share * alone, clicked) - loss(q, clicked))
        self.heaviest = max(self.heaviest, weight)
        damping = 1 + u / weight * self.heaviest * sum(x * x / s for _, x, _, _, s, _ in terms)
        for key, x, w_and_e, d, stiffness, own in terms:
            tune(own, g * d * x, stiffness)
            self.sums[key] += np.array([g * x + u * x * x * (d + w_and_e), u * x * x]) / damping
        return sigmoid(logit + added)
