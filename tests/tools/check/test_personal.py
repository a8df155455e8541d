"""Personal fields are told by their values, and their look-alikes stay."""

import pytest
import yaml

from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.tools.check.fields import RECORD, TIMESTAMP, Fields
from stream_ftrl.tools.check.personal import COMMON_NAMES, Personal, personal_fields

T = 1_767_225_600
GIVEN = ["Maria", "José", "Wei", "Tendai", "Priya", "John", "Oluwaseun"]
FAMILY = ["Müller", "Okonkwo", "Smith", "Haddad", "Lindqvist"]
CITIES = ["New York", "San Jose", "Austin", "Charlotte", "Berlin", "São Paulo", "Lyon", "Oslo"]
CITIES += ["Cape Town", "Leeds"]


def judged(name, value):
    rows = [{name: value(k), RECORD: k, TIMESTAMP: 0} for k in range(60)]
    return personal_fields(Fields(rows)).get(name)


@pytest.mark.parametrize(
    ("what", "value"),
    [
        (Personal.MAIL, lambda k: f"u{k}@example.com"),
        (Personal.MAIL, lambda k: ["news", f"U{k}@Example.org"]),
        (Personal.MAIL, lambda k: f"/p{k}" if k % 9 else f"/in?as=u{k}%40example.com"),
        (Personal.NAME, lambda k: f"{GIVEN[k % 7]} {FAMILY[k % 5]}"),
        (Personal.NAME, lambda k: sorted(COMMON_NAMES)[k].upper()),
        (Personal.SECRET, lambda k: f"eyJhbGciOiJIUzI1NiJ9.e30{k}.c2ln"),
        (Personal.SECRET, lambda k: f"theme=dark; sessionid=abcdef{k}"),
        (Personal.PHONE, lambda k: f"/call?to=%2B4477009000{k:02}"),
        (Personal.IP, lambda k: f"for=198.51.100.{k};proto=https"),
        (Personal.MAIL, lambda k: f"иван{k}@почта.рф"),
        (Personal.SECRET, lambda k: f"Bearer {k:020}"),
        (Personal.SECRET, lambda k: f"/reset?user=7&access_token=abcdef{k}"),
        (Personal.SECRET, lambda k: f"sk_test_{k:024}"),
        (Personal.PHONE, lambda k: f"+49170{k:07}"),
        (Personal.PHONE, lambda k: f"(415) 555-01{k:02}"),
        (Personal.PHONE, lambda k: f"415.555.01{k:02}"),
        (Personal.PHONE, lambda k: f"07700 9000{k:02}"),
        (Personal.PHONE, lambda k: f"077009000{k:02}"),
        (Personal.IP, lambda k: f"192.0.2.{k}"),
        (Personal.IP, lambda k: f"10.0.0.{4 * k}"),
        (Personal.IP, lambda k: f"198.51.100.{k}:443, 10.0.0.1"),
        (Personal.IP, lambda k: f"2001:db8::{k:x}"),
    ],
)
def test_values_give_a_field_away(what, value):
    assert judged("x", value) is what


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", lambda k: f"{k % 12}.{k % 7}.1.{4 * k}"),
        ("x", lambda k: f"{100 + k}.0.0.0"),
        ("app_version", lambda k: f"45.1.{k}.200"),
        ("x", lambda k: f"{k}.99"),
        ("x", lambda k: f"+52.5200{k:02}8"),
        ("x", lambda k: f"0.12345678{k}"),
        ("x", lambda k: f"0{k % 9 + 1}.03.2026"),
        ("x", lambda k: 4_155_550_100 + k),
        ("x", lambda k: f"{k:010}"),
        ("x", lambda k: f"logo{k}@2x.png"),
        ("x", lambda k: CITIES[k % 10]),
        ("name", lambda k: f"{['Red', 'Trail', 'Oak'][k % 3]} {['Shoe', 'Desk'][k % 2]}"),
        ("brand", lambda k: f"{GIVEN[k % 7]} {FAMILY[k % 5]}"),
        ("phone_model", lambda k: f"Pixel {k % 9}"),
        ("ip_country", lambda k: "DE" if k % 2 else "FR"),
        ("has_email", lambda k: k % 2 == 0),
        ("device_type_id", lambda k: k),
        ("x", lambda k: ["Calvin Klein", "Hugo Boss", "Michael Kors", "Zara"][k % 4]),
        ("artist", lambda k: f"{GIVEN[k % 7]} {FAMILY[k % 5]}"),
        ("email_client", lambda k: ["gmail", "outlook", "apple"][k % 3]),
        ("has_phone", lambda k: "yes" if k % 2 else "no"),
        ("phone", lambda k: ["iPhone", "Pixel"][k % 2]),
        ("plan", lambda k: ["Basic subscription", "Premium"][k % 2]),
        ("token_count", lambda k: 100_000 + k),
        ("email_hash", lambda k: f"{k * 2654435761 % 2**32:08x}"),
    ],
)
def test_look_alikes_stay(name, value):
    assert judged(name, value) is None


@pytest.mark.parametrize(
    ("name", "what", "value"),
    [
        ("password", Personal.SECRET, lambda k: f"hunter{k}"),
        ("session_token", Personal.SECRET, lambda k: f"{k * 2654435761:016x}"),
        ("telephone", Personal.PHONE, lambda k: f"138-1234-56{k:02}"),
        ("ip", Personal.IP, lambda k: 3_221_225_984 + k),
        ("mobile", Personal.PHONE, lambda k: 4_155_550_100 + k),
        ("first_name", Personal.NAME, lambda k: GIVEN[k % 7]),
    ],
)
def test_a_name_settles_what_the_values_leave_open(name, what, value):
    assert (judged(name, value), judged("x", value)) == (what, None)


def events():
    shown = []
    for n in range(900):
        k = n * 7 % 60
        user = {"mail": f"u{k}@example.com", "name": f"Person {k}", "city": CITIES[k % 10]}
        features = {
            "user": user,
            "a": f"192.0.2.{k}",
            "b": f"山田{k}",
            "likes": f"t{k}|t{k + 1}|t{k + 2}",
            "device_id": f"d{k}",
        }
        features |= {"pctr": n % 41 / 100, "seen": {f"u{k % 2}@example.com": n % 3}}
        shown.append({"impression_id": f"i{n}", "timestamp": T + 5 * n, "features": features})
    clicked = [{"impression_id": f"i{n}", "timestamp": T + 5 * n + 9} for n in range(0, 900, 7)]
    return shown, clicked


def test_the_draft_leaves_them_out_and_says_why_without_their_values(run):
    text = run(*events(), draft=True, text=True)
    drafted = yaml.safe_load(text)
    assert drafted["features"] == {
        "user.city": "category",
        "device_id": "category",
        "likes": {"kind": "list", "separator": "|"},
    }
    assert "'device_id' is an id of people or their devices. `stream-ftrl snapshots forget`" in text
    assert drafted["impressions"]["logged_prediction"] == "features.pctr"
    assert "'a' holds IP addresses" in text
    assert text.count("# Left out") == 8
    assert not [value for value in ("@example", "192.0", "Person ", "山田") if value in text]


def test_check_refuses_to_learn_them_unless_they_are_listed(run):
    with pytest.raises(StreamFtrlError, match=r"would learn 'user.mail' \(mail addresses\)"):
        run(*events())
    assert "@example" not in run(*events(), "features={a: category}")
