import pytest

from stream_ftrl.config.loading import load_settings
from stream_ftrl.config.times import parse_span, parse_time
from stream_ftrl.errors import SettingsError

BASE = 'name: m\nfeatures: {"*": category}\n'


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(tmp_path / "config.yaml", overrides)

    return load


def test_variables_units_and_overrides(load, monkeypatch):
    monkeypatch.setenv("SECRET", "007: #no")
    text = (
        BASE
        + "kafka: {sasl.password: '${SECRET}', client.id: '${UNSET:-no}'}\njoin: {window: 1h30m}"
    )
    settings = load(
        text, "kafka.fetch.wait.max.ms=5", "model.memory_budget=2GiB", "metrics.port=null"
    )
    assert settings.kafka == {
        "sasl.password": "007: #no",
        "client.id": "no",
        "fetch.wait.max.ms": "5",
    }
    assert (settings.join.window, settings.model.memory_budget) == (5_400_000, 2**31)
    assert (settings.metrics.port, settings.topic("weights")) == (None, "m.weights")
    assert "007" not in repr(settings) + str(settings.without_secrets())


def test_a_byte_order_mark_and_crlf_change_nothing(load):
    assert load(b"\xef\xbb\xbf" + BASE.replace("\n", "\r\n").encode()) == load(BASE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "join: {windw: 5m}", r"join\.windw: no such setting; did you mean window"),
        (BASE + "join: {window: 600}", r"join\.window: expected a number with a unit"),
        (BASE + "sampling: {negative_rate: 0}", r"sampling\.negative_rate: .*greater than 0"),
        (BASE + "name: again", "line 3.*'name' is set twice"),
        (BASE + "kafka: {a: '${NOT_SET_ANYWHERE}'}", "NOT_SET_ANYWHERE is not set"),
        (BASE + "weights: {topic: impressions}", "named for two purposes"),
        (BASE + "clicks: {format: avro}", r"need schema_registry\.url"),
        ("name: m", "features: Field required"),
        ("name: m\nfeatures: {a: text}", r"features\.a\.kind: .*'category'"),
        ("name: m\nfeatures: {a: {buckets: [1]}}", "buckets needs `kind: number`"),
        ("name: m\nfeatures: {a: list, x: {kind: cross, of: [a, b]}}", "a must be a category"),
        ("- a list", "must hold settings"),
        (b"name: caf\xe9", "not UTF-8"),
    ],
)
def test_a_wrong_setting_is_named(load, text, message):
    with pytest.raises(SettingsError, match=message):
        load(text)


def test_broken_yaml_is_not_quoted_since_it_may_hold_a_password(load):
    with pytest.raises(SettingsError, match="line 3") as caught:
        load(BASE + "kafka: sasl.password: hunter2")
    assert "hunter2" not in str(caught.value)


def test_times_are_iso_8601_or_ages():
    assert parse_time("1970-01-02T01:00+01:00", 0) == 86_400_000
    assert parse_time("1970-01-02", 0) == 86_400_000
    assert parse_span("3d..90m", 10**9) == (10**9 - 259_200_000, 10**9 - 5_400_000)
    for text in ("yesterday", "1700000000"):
        with pytest.raises(SettingsError, match="is not a time"):
            parse_time(text, 0)
    with pytest.raises(SettingsError, match="ends before it starts"):
        parse_span("1h..2h", 0)


BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(9)
)


@pytest.mark.parametrize(
    "text", ["a: " + "[" * 5000 + "]" * 5000, "a: &a [*a]", "&a {*a : 1}", BOMB]
)
def test_yaml_that_has_no_end_is_refused(text, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(SettingsError, match=r"refers to itself|over 200,000 values"):
        load_settings(tmp_path / "c.yaml")


def test_fixed_words_have_any_case_and_names_keep_theirs(load):
    text = """
name: Auto
features: {List: Position, b: {kind: NUMBER, transform: Log}}
impressions: {format: JSON, where: {Type: {NOT: All}}}
model: {half_life: Auto, memory_budget: 2GIB}
join: {window: 1H}
"""
    plain = """
name: Auto
features: {List: position, b: {kind: number, transform: log}}
impressions: {where: {Type: {not: All}}}
model: {memory_budget: 2GiB}
join: {window: 1h}
"""
    assert load(text).model_dump() == load(plain).model_dump()
    assert load(text).name == "Auto"
    assert load(text).impressions.where == {"Type": {"not": "All"}}


@pytest.mark.parametrize("space", "\xa0\u2009\u202f\u3000")
def test_other_spaces_part_values_and_stay_within_them(load, space):
    text = "name: m \nfeatures:\n  a: number # why\njoin: {window: 5 m}\n"
    assert load(text.replace(" ", space)) == load(text)
    within = load(f"{BASE}clicks: {{where: {{a: x{space}y, b: '{space}z'}}}}")
    assert within.clicks.where == {"a": f"x{space}y", "b": f"{space}z"}


@pytest.mark.parametrize(("name", "cause"), [("a\u200b", r"U\+200B"), ("\u201c*\u201d", "curly")])
def test_what_cannot_be_seen_is_named_with_its_line(load, name, cause):
    with pytest.raises(SettingsError, match=f"line 3.*{cause}"):
        load(f"name: m\nfeatures:\n  {name}: category\n")


def test_a_line_that_only_looks_empty_is_named(load):
    with pytest.raises(SettingsError, match=r"line 2.*U\+200B"):
        load(BASE.replace("\n", "\n\u200b\n", 1))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_with_a_byte_order_mark_is_read(load, encoding):
    text = BASE + "clicks:\xa0{where: {größe: x}}"
    assert load(f"\ufeff{text}".encode(encoding)) == load(text)


def test_a_pasted_block_may_be_indented_with_other_spaces(load):
    pasted = "kafka:\n  ssl.ca.pem: | # why\n    first\n    second".replace(" ", "\xa0")
    assert load(f"{BASE}{pasted}\xa0line\n").kafka == {"ssl.ca.pem": "first\nsecond\xa0line\n"}


def test_straight_quotes_let_any_character_through(load):
    assert "\u201ca\u200b" in load("name: m\nfeatures: {'\u201ca\u200b': category}").features
