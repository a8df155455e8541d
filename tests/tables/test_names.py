"""However a table names and nests its columns, it gives the model of the plain one."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import stream_ftrl
from stream_ftrl.errors import SettingsError

ALL, LISTED = {"*": "category"}, {"site": "category", "user.os": "category"}


def plain():
    rng, size = np.random.default_rng(0), 300
    return pd.DataFrame(
        {
            "impression_id": [f"i{n}" for n in range(size)],
            "timestamp": 1_700_000_000_000 + 1000 * rng.permutation(size),
            "site": rng.choice(["news", "sport"], size),
            "user.os": rng.choice(["x", "y"], size),
            "click": rng.random(size) < 0.3,
        }
    )


def events():
    rows = plain().to_dict("records")
    for row in rows:
        row["features"] = {"site": row.pop("site"), "user": {"os": row.pop("user.os")}}
        row["host"] = "no feature"
    return rows


def fit(table, features=ALL, impressions=(), **options):
    settings = {"name": "t", "features": features, "impressions": dict(impressions)}
    settings["metrics"] = {"slices": ["site"]}
    return stream_ftrl.fit(settings, table, **{"label": "click"} | options)


def as_text():
    return pd.DataFrame(events()).assign(features=lambda frame: frame.features.map(json.dumps))


FORMS = {
    "dicts": lambda: pd.DataFrame(events()),
    "structs": lambda: pa.Table.from_pylist(events()),
    "flattened": lambda: pd.json_normalize(events()),
    "half flattened": lambda: pd.json_normalize(events(), max_level=1),
    "text": as_text,
    "upper": lambda: plain().rename(columns=str.upper),
    "upper text": lambda: as_text().rename(columns=str.upper),
    "upper flattened": lambda: pd.json_normalize(events()).rename(columns=str.upper),
}


@pytest.mark.parametrize("features", [ALL, LISTED])
@pytest.mark.parametrize("form", FORMS)
def test_a_form_is_learnt_and_scored_as_live_events(form, features):
    clean, found = fit(plain(), features), fit(FORMS[form](), features)
    assert found.report == clean.report
    assert list(found.predictions["impression_id"]) == list(clean.predictions["impression_id"])
    live = clean.scorer.predict_batch(events())
    assert len(set(live)) > 1
    assert found.scorer.predict_batch(FORMS[form]()) == pytest.approx(live, abs=1e-9)


@pytest.mark.parametrize("form", ["struct", "jsonl", "csv"])
def test_the_label_time_and_id_may_lie_within_a_column(form, tmp_path):
    rows = plain().to_dict("records")
    for row in rows:
        time = row.pop("timestamp")
        row["meta"] = {
            "ids": [{"key": "own", "value": row.pop("impression_id")}],
            "TS": pd.Timestamp(time, unit="ms") if form == "struct" else time,
            "outcome": {"click": row.pop("click")},
        }
    table = tmp_path / f"t.{form}"
    if form == "struct":
        table = pa.Table.from_pylist(rows)
    elif form == "jsonl":
        table.write_text("\n".join(map(json.dumps, rows)))
    else:
        pd.DataFrame(rows).assign(meta=lambda f: f.meta.map(json.dumps)).to_csv(table, index=False)
    digest, label = fit(plain()).report["model_digest"], "meta.outcome.click"
    by_settings = fit(table, ALL, {"id": "meta.ids[0].value", "time": "meta.ts"}, label=label)
    by_option = fit(table, ALL, {"id": "meta.ids[key=own].value"}, label=label, time="meta.ts")
    assert by_settings.report["model_digest"] == by_option.report["model_digest"] == digest
    with pytest.raises(SettingsError, match=r"no column 'meta\.when'"):
        fit(table, label=label, time="meta.when")


def test_case_is_ignored_only_where_one_column_can_be_meant(tmp_path):
    clean, titled = fit(plain(), LISTED), plain().rename(columns=str.title)
    assert fit(titled, LISTED).report == clean.report
    assert (clean.scorer.predict_batch(titled) == clean.scorer.predict_batch(plain())).all()
    plain().assign(Site="other").to_csv(path := tmp_path / "t.csv", index=False)
    assert fit(path, LISTED).report == clean.report
    titled.assign(SITE="other").to_csv(path, index=False)
    with pytest.raises(SettingsError, match="no column 'site', and both 'SITE' and 'Site'"):
        fit(path, LISTED)


def test_names_stay_in_upper_case_where_the_settings_have_them_so():
    table, own = plain().rename(columns=str.upper), {"id": "IMPRESSION_ID", "time": "TIMESTAMP"}
    result = stream_ftrl.fit(
        {"name": "t", "features": ALL, "impressions": own}, table, label="click"
    )
    assert set(result.report["field_importance"]) == {"SITE", "USER.OS"}


def test_a_part_without_the_request_keeps_the_rest_of_its_column(tmp_path):
    def digest(no_request):
        for part in 0, 1:
            rows = (
                {"click": n % 7 == 0, "meta": {"os": n % 3} | ({"req": n} if part else no_request)}
                for n in range(50)
            )
            (tmp_path / f"{part}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        settings = {"name": "t", "features": ALL}
        result = stream_ftrl.fit(settings, tmp_path, label="click", request="meta.req")
        return result.report["model_digest"]

    assert digest({}) == digest({"req": None})


def test_a_listed_array_stays_a_feature_when_a_path_goes_into_it():
    table = plain().assign(tags=lambda frame: [[each, "x"] for each in frame.impression_id])
    by_path, by_name = (
        fit(table, LISTED | {"tags": "list"}, request=r) for r in ("tags[0]", "impression_id")
    )
    assert by_path.report["model_digest"] == by_name.report["model_digest"]
