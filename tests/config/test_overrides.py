"""`--set` and `--vary` give what the same settings give as plain data."""

import pytest

from stream_ftrl.config.loading import build_settings, load_settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.tools.compare.variants import grid

FEATURES = {"*": "category", "user.age": "number", "tags": "list", "slot.kind": "category"}
BASE = {"name": "m", "features": FEATURES, "clicks": {"where": {"is.not": "a"}}}


def load(*overrides):
    return build_settings(BASE, overrides)


@pytest.mark.parametrize(
    ("override", "name", "entry"),
    [
        ("user.country=ignore", "user.country", "ignore"),
        ("user.age.buckets=[18,30]", "user.age", {"kind": "number", "buckets": [18, 30]}),
        ("tags.explore=true", "tags", {"kind": "list", "explore": True}),
        ("ad.id.explore=true", "ad.id", {"explore": True}),
        ("imp[0].w=number", "imp[0].w", "number"),
        ("params[key=page].value=list", "params[key=page].value", "list"),
        ("kind=number", "kind", "number"),
        ("ad.kind=number", "ad", "number"),
        ("slot.kind=ignore", "slot.kind", "ignore"),
        ("slot.kind.kind=ignore", "slot.kind", "ignore"),
        ('"ad.kind"=ignore', "ad.kind", "ignore"),
        ('"ad.kind".explore=true', "ad.kind", {"explore": True}),
        ("ad.kind={kind: list}", "ad.kind", "list"),
        ("user.buckets=number", "user.buckets", "number"),
    ],
)
def test_a_feature_is_named_with_its_dots(override, name, entry):
    assert load(f"features.{override}") == build_settings(
        BASE | {"features": FEATURES | {name: entry}}
    )


@pytest.mark.parametrize(
    ("override", "where"),
    [
        ("device.type=[a, b]", {"device.type": ("a", "b")}),
        ("user.bot.not=true", {"user.bot": {"not": "true"}}),
        ("user.bot={not: true}", {"user.bot": {"not": "true"}}),
        ("params[key=a.b].value=x=y", {"params[key=a.b].value": "x=y"}),
        ("is.not=b", {"is.not": "b"}),
        ('"was.not"=b', {"was.not": "b"}),
        ("not=b", {"not": "b"}),
    ],
)
def test_a_condition_is_named_with_its_dots(override, where):
    assert load(f"clicks.where.{override}").clicks.where == {"is.not": "a"} | where
    assert load(f"only_if.where.{override}").only_if.where


@pytest.mark.parametrize(
    "text",
    ["%y", "*", "*a", "@x", "#a", "a #b", "|", ",", "007", "a: b", "-", "!a", "&a", "~", "'"],
)
def test_text_is_taken_as_it_is_typed(text, monkeypatch):
    monkeypatch.setenv("VALUE", text)
    for typed in (text, f'"{text}"', "${VALUE}"):
        assert load(f"clicks.where.a={typed}").clicks.where["a"] == text
    assert load(f"kafka.sasl.password={text}").kafka["sasl.password"] == text


@pytest.mark.parametrize("pattern", ["%y%m%d%H", "%d/%m/%Y %H:%M", "[%d/%b/%Y:%H:%M:%S %z]"])
@pytest.mark.parametrize("side", ["impressions", "only_if"])
def test_a_time_format_needs_no_quotes(side, pattern):
    for typed in (pattern, f"'{pattern}'"):
        assert getattr(load(f"{side}.time_format={typed}"), side).time_format == pattern


def test_any_character_is_a_separator():
    for separator in map(chr, range(32, 127)):
        assert load(f"features.tags.separator={separator}").features["tags"].separator == separator


def test_null_is_no_text_but_in_quotes_or_a_client_property():
    assert load("clicks.request_id=null").clicks.request_id is None
    assert load("clicks.request_id='null'").clicks.request_id == "null"
    assert load("kafka.sasl.password=null").kafka["sasl.password"] == "null"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("join.window", "expected KEY=VALUE"),
        ("clicks.where.a=[b, c", "not valid YAML"),
        ("clicks.where.a=[b, @c]", "put quotes around"),
        ("clicks.where.a=\u201cb\u201d", "curly quotes"),
        ("clicks.where.a=b\u200b", r"U\+200B"),
        ("features.user.age.bukets=[1]", r"features\.user\.age\.bukets: "),
        ("features.user.age={bukets: [1]}", "did you mean buckets"),
        ("only_if.windw=1m", "did you mean window"),
        ("nothing.at.all=1", "nothing: no such setting"),
    ],
)
def test_a_wrong_override_is_named(override, message):
    with pytest.raises(SettingsError, match=message):
        load(override)


@pytest.mark.parametrize("text", ["%y%m%d%H", "*", "*hunter2", "!hunter2", "@hunter2", ","])
def test_a_file_is_told_to_quote_what_yaml_refuses(text, tmp_path):
    (tmp_path / "c.yaml").write_text(f"kafka:\n  sasl.password: {text}\n")
    with pytest.raises(SettingsError, match=r"line 2.*put quotes around") as caught:
        load_settings(tmp_path / "c.yaml")
    assert "hunter2" not in str(caught.value)


def varied(axis, name):
    return [each.settings.features[name] for each in grid([axis], lambda more: load(*more))]


def test_vary_splits_outside_brackets_and_quotes():
    ages = varied("features.user.age.buckets=[18,30], [21]", "user.age")
    assert [each.buckets for each in ages] == [(18, 30), (21,)]
    tags = varied("""features.tags.separator=|,",",'[',"\\"",#""", "tags")
    assert [each.separator for each in tags] == ["|", ",", "[", '"', "#"]
    pages = varied("features.params[key=page].value=ignore,list", "params[key=page].value")
    assert [each.kind for each in pages] == ["ignore", "list"]
    with pytest.raises(SettingsError, match="a value is empty"):
        varied("features.tags.separator=,", "tags")
