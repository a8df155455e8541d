"""What `check` refuses, and what `--draft` works out or admits that it cannot."""

from datetime import UTC, datetime

import pytest

from stream_ftrl.errors import StreamFtrlError

T = 1_767_225_600


def plain(count=600, step=5, delay=lambda n: 20, time=lambda t: t):
    shown = [
        {"impression_id": f"i{n}", "timestamp": time(T + n * step), "features": {"ad": n % 7}}
        for n in range(count)
    ]
    clicked = [
        {"impression_id": f"i{n}", "timestamp": time(T + n * step + delay(n))}
        for n in sorted(range(0, count, 3), key=lambda n: n * step + delay(n))
    ]
    return shown, clicked


def test_a_listed_feature_must_occur(run):
    with pytest.raises(StreamFtrlError, match=r"never occurs: 'AD' \(events have 'ad'\)"):
        run(*plain(), "features.AD=category")


def test_an_id_must_tell_impressions_apart(run):
    shown = [
        {"impression_id": f"r{n // 10}", "timestamp": T + n // 10, "features": {"ad": n % 23}}
        for n in range(600)
    ]
    clicked = [
        {"impression_id": f"r{n // 10}", "timestamp": T + n // 10 + 9, "ad": n % 23}
        for n in range(0, 600, 13)
    ]
    with pytest.raises(StreamFtrlError, match="shared by impressions that differ, so 90%"):
        run(shown, clicked)
    drafted = run(shown, clicked, draft=True)
    assert drafted["impressions"]["id"] == ["impression_id", "features.ad"]
    assert drafted["clicks"]["request_id"] == "impression_id"


def test_redeliveries_are_no_problem(run):
    shown, clicked = plain()
    assert "Suggested: 1m" in run(shown + shown, clicked)


def one_stream(*types):
    shown, clicked = plain()
    events = [event | {"k": types[0]} for event in shown]
    events += [event | {"k": name} for name in types[1:] for event in clicked]
    return sorted(events, key=lambda event: event["timestamp"])


def test_one_source_needs_conditions_that_exclude_each_other(run):
    events = one_stream("a", "b")
    with pytest.raises(StreamFtrlError, match="must tell them apart"):
        run(events, None)
    with pytest.raises(StreamFtrlError, match="600 records pass both"):
        run(events, None, "impressions.where={k: a}", "clicks.where={k: [a, b]}")
    with pytest.raises(StreamFtrlError, match=r"clicks\.where leaves out every"):
        run(events, None, "impressions.where={k: a}", "clicks.where={k: c}")
    printed = run(events, None, "impressions.where={k: a}", "clicks.where={k: b}")
    assert "usable: 600. filtered: 200." in printed


def test_a_field_with_a_bound_is_kept_and_is_no_type(run):
    shown, clicked = plain()
    played = [event | {"ms": 5} for event in clicked]
    played += [event | {"ms": 10 + n % 2} for n, event in enumerate(clicked[::2])]
    played.sort(key=lambda event: event["timestamp"])
    bound = "clicks.where.ms.above=5"
    assert "usable: 100. filtered: 200." in run(shown, played, bound)
    assert run(shown, played, bound, draft=True)["clicks"]["where"] == {"ms": {"above": "5"}}

    events = sorted(shown + played, key=lambda event: event["timestamp"])
    with pytest.raises(StreamFtrlError, match=r"set impressions\.where"):
        run(events, None, bound, draft=True)
    typed = [event | {"type": "play" if "ms" in event else "view"} for event in events]
    drafted = run(typed, None, bound, draft=True)
    assert drafted["clicks"]["where"] == {"ms": {"above": "5"}}
    assert drafted["impressions"]["where"] == {"type": "view"}
    assert "only_if" not in drafted


def test_types_are_found_by_their_ids_but_not_guessed(run):
    drafted = run(one_stream("a", "b"), None, draft=True)
    assert (drafted["impressions"]["where"], drafted["clicks"]["where"]) == ({"k": "a"}, {"k": "b"})
    with pytest.raises(StreamFtrlError, match=r"are clicks: set clicks\.where"):
        run(one_stream("a", "b", "c"), None, draft=True)
    settled = run(one_stream("a", "b", "c"), None, "clicks.where={k: c}", draft=True)
    assert (settled["impressions"]["where"], settled["clicks"]["where"]) == ({"k": "a"}, {"k": "c"})


@pytest.mark.parametrize(
    ("events", "why"),
    [(plain(30), "too small"), (plain(step=1, delay=lambda n: n * 37 % (600 - n)), "too short")],
)
def test_a_poor_sample_suggests_no_window(run, events, why):
    printed = run(*events)
    assert why in printed
    assert "Suggested" not in printed
    assert "join" not in run(*events, draft=True)


def test_day_and_month_are_never_guessed(run):
    def written(shift):
        form = "%d/%m/%Y %H:%M:%S"
        return plain(time=lambda t: datetime.fromtimestamp(t + shift, UTC).strftime(form))

    assert run(*written(20 * 86_400), draft=True)["clicks"]["time_format"] == "%d/%m/%Y %H:%M:%S"
    with pytest.raises(StreamFtrlError, match=r"could not work out whether .*time_format"):
        run(*written(86_400), draft=True)


def test_a_draft_admits_that_no_id_matches(run):
    shown, clicked = plain()
    clicked = [event | {"impression_id": f"other{n}"} for n, event in enumerate(clicked)]
    with pytest.raises(StreamFtrlError, match="could not work out the id"):
        run(shown, clicked, draft=True)


def test_features_get_a_fitting_kind(run):
    shown, clicked = plain()
    for n, event in enumerate(shown):
        event["features"] = {
            "zone": 1000 + n % 40,
            "ratio": n % 50 / 50,
            "price": 1.2 ** (n % 40),
            "age": 18 + n % 50,
            "tags": f"t{n % 5},t{n % 7}",
            "pairs": [{"key": "page", "value": n % 7}],
            "nonce": f"n{n}",
            "seen": T + n // 9,
            "version": 3,
            "objects": [{"a": n % 2}, {"a": 2}],
        }
    features = run(shown, clicked, draft=True)["features"]
    assert features == {
        "zone": "category",
        "ratio": "number",
        "price": "number",
        "age": "number",
        "tags": {"kind": "list", "separator": ","},
        "pairs[key=page].value": "category",
    }


def test_arrays_of_numbers_are_paired_or_left_out(run):
    shown, clicked = plain()
    for n, event in enumerate(shown):
        vector = [(n % 7 + k) / 8 for k in range(4)]
        event["features"] = {
            "user": {"taste": vector, "codes": [n % 5 - 9] * 8},
            "item": {"text": vector[::-1], "image": vector, "codes": [-9, n % 3] * 4},
            "alone": vector * 3,
            "prices": vector[: 2 + n % 2],
            "topics": [n % 5, n % 3, 7, 8],
        }
    assert run(shown, clicked, draft=True)["features"] == {
        "topics": "list",
        "user_codes_dot_item_codes": {"kind": "dot", "of": ["user.codes", "item.codes"]},
        "user_taste_dot_item_image": {"kind": "dot", "of": ["user.taste", "item.image"]},
        "user_taste_dot_item_text": {"kind": "dot", "of": ["user.taste", "item.text"]},
    }


def test_a_dot_that_never_occurs_names_its_arrays(run):
    shown, clicked = plain()
    for event in shown:
        event["features"] |= {"left": [0.5], "right": [0.5]}
    with pytest.raises(
        StreamFtrlError, match=r"'match', of 'left' and 'rigth' .events have 'right'"
    ):
        run(shown, clicked, "features={match: {kind: dot, of: [left, rigth]}, '*': category}")


@pytest.mark.parametrize("login", ["", "me:hunter2@"])
def test_a_draft_keeps_settings_and_no_secret(run, login):
    url = f"https://{login}registry.example"
    secrets = "kafka.sasl.password=hunter2", "schema_registry.basic.auth.user.info=me:hunter2"
    own = "join.window=7m", "sampling.negative_rate=0.5", "features={ad: {linear_only: true}}"
    drafted = run(*plain(), f"schema_registry.url={url}", *secrets, *own, draft=True)
    assert "hunter2" not in str(drafted)
    assert drafted.get("schema_registry") == (None if login else {"url": url})
    assert (drafted["join"], drafted["sampling"]) == ({"window": "7m"}, {"negative_rate": 0.5})
    assert drafted["features"] == {"ad": {"linear_only": True}}
