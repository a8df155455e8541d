"""Simulated trackers with random names: each draft gives the true labels, or names a doubt."""

import json
import random
import string
from datetime import UTC, datetime

import pytest

import stream_ftrl

START = 1_767_225_600_000
TIMES = [
    lambda ms: ms,
    lambda ms: ms // 1000,
    lambda ms: datetime.fromtimestamp(ms / 1000, UTC).isoformat(),
]


class Tracker:
    """Logs requests, their items and clicks, and perhaps events that could pass for those."""

    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.names = {}
        self.is_shared = draw.random() < 0.5
        self.items = draw.choice([1, 1, 4])
        self.is_array = self.items > 1 and draw.random() < 0.5
        self.has_own_ids = not self.is_array and draw.random() < 0.6
        self.keeps_names = draw.random() < 0.5
        self.copied = [name for name in ("user", "device", "topic") if draw.random() < 0.5]
        self.others = {
            kind for kind in ("visit", "purchase", "win", "zero", "hover") if draw.random() < 0.15
        }
        self.is_serial = draw.random() < 0.3
        self.is_nested = draw.random() < 0.4
        self.time = draw.choice(TIMES)
        self.events = []
        self.positive = self.negative = 0
        users = [self.token() for _ in range(draw.choice([40, 3000]))]
        for number in range(1200 // self.items):
            time = START + number * 4000 * self.items + draw.randrange(1000)
            self.request(number + 1, time, draw.choice(users))

    @property
    def is_plain(self):
        """Whether the log has only one reading."""
        return not self.others

    def name(self, role):
        if role not in self.names:
            self.names[role] = "q" + "".join(self.draw.choices(string.ascii_lowercase, k=5))
        return self.names[role]

    def token(self):
        return f"{self.draw.getrandbits(60):015x}"

    def log(self, kind, time, fields):
        owner = "" if self.keeps_names else kind
        own = {self.name(owner + role): value for role, value in fields.items()}
        event = {self.name("body"): own} if self.is_nested else own
        event |= {self.name("time"): self.time(time), self.name("message"): self.token()}
        event[self.name("type")] = self.name(f"kind {kind}")
        self.events.append((time, kind, event))

    def request(self, number, time, user):
        draw = self.draw
        context = {"user": user, "device": draw.choice(["phone", "tablet", "desktop"])}
        context["request"] = number if self.is_serial else self.token()
        if "visit" in self.others and draw.random() < 0.5:
            self.log("visit", time - 700, {"user": user, "path": f"/{draw.randrange(9)}"})
        items = [
            {"item": f"i{k}", "topic": f"t{k % 4}"} for k in draw.sample(range(40), self.items)
        ]
        if self.is_array:
            named = [{self.name(role): item[role] for role in item} for item in items]
            self.log("shown", time, context | {"items": named})
        for item in items:
            fields = context | item | ({"impression": self.token()} if self.has_own_ids else {})
            if not self.is_array:
                self.log("shown", time, fields)
            ids = ["impression"] if self.has_own_ids else ["request", "item"][: self.items]
            self.react(time, item["topic"] == "t0", {k: fields[k] for k in ids + self.copied})

    def react(self, time, is_liked, fields):
        draw = self.draw
        if "win" in self.others:
            if draw.random() < 0.5:
                return
            self.log("win", time + draw.randrange(1000, 1900), fields)
        if "hover" in self.others and draw.random() < 0.3:
            self.log("hover", time + 2000, fields)
        is_clicked = draw.random() < (0.6 if is_liked else 0.08)
        self.positive += is_clicked
        self.negative += not is_clicked
        time += draw.randrange(3000, 40_000)
        if "zero" in self.others and (is_clicked or draw.random() < 0.5):
            self.log("click", time, fields | {"reward": int(is_clicked)})
        elif is_clicked:
            self.log("click", time, fields)
        if is_clicked and "purchase" in self.others and draw.random() < 0.3:
            self.log("purchase", time + 9000, fields | {"total": round(draw.uniform(1, 90), 2)})

    def files(self, folder):
        sides = {"impressions": folder / "a", "clicks": folder / ("a" if self.is_shared else "b")}
        lines = {path: [] for path in sides.values()}
        for _, kind, event in sorted(self.events, key=lambda each: each[0]):
            side = "impressions" if kind in ("shown", "visit") else "clicks"
            lines[sides[side]].append(json.dumps(event) + "\n")
        for path, own in lines.items():
            path.write_text("".join(own))
        return sides


@pytest.mark.parametrize("seed", range(40))
def test_a_draft_is_right_or_names_a_doubt(seed, tmp_path):
    tracker = Tracker(seed)
    files = tracker.files(tmp_path)
    drafted = stream_ftrl.draft(**files)
    if drafted.problems:
        assert not tracker.is_plain, drafted
        return
    files |= {"only_if": files["clicks"]} if "only_if" in drafted else {}
    counts = stream_ftrl.replay(drafted, **files, flush=True, served=False).report["impressions"]
    assert (counts["positive"], counts["negative"]) == (tracker.positive, tracker.negative), drafted
    topic = tracker.names.get("showntopic") or tracker.names["topic"]
    assert any(name.endswith(topic) for name in drafted["features"])
