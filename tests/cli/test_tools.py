"""`produce`, `compare`, `check` and `demo`."""

import json
import re
import subprocess
import sys

import pytest

from stream_ftrl.config.loading import load_settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.tables.labelled import Columns
from stream_ftrl.tables.table import Table
from stream_ftrl.tools.simulate.labelled_csv import LabelledCsv
from tests.cli.replaying import replay
from tests.golden import GOLDEN
from tests.harness import cli

MINIMAL = GOLDEN.parents[1] / "config/minimal.yaml"


def test_help_loads_no_heavy_library():
    code = "import sys, stream_ftrl.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "numba", "pydantic", "confluent_kafka"} & set(loaded)
    assert "snapshots" in cli("--help").stdout


@pytest.mark.new_interpreter
def test_the_demo_learns_restores_and_finds_a_good_new_ad():
    printed = cli("demo").stdout
    figures = r"Restored ([\d,]+) examples.* is (\S+): a constant guess gives (\S+), .* is (\S+)\."
    restored, *losses = re.search(figures, printed).groups()
    loss, constant, floor = map(float, losses)
    assert restored != "0"
    assert loss - floor < 0.5 * (constant - floor)
    found = re.fullmatch(r"The new ad was found: it gets (\d+)% .*", printed.splitlines()[-1])
    assert found and int(found[1]) > 50, printed
    assert "\x1b" not in printed


def test_a_csv_log_goes_through_kafka_with_its_labels(deployment):
    rows = [
        f'{n},2024-01-01 00:{n // 60:02}:{n % 60:02},"é,{n % 3}",{int(n % 7 == 0)}'
        for n in range(700)
    ]
    (log := deployment.directory / "log.csv").write_text(
        "\r\n".join([",at,ad,click", *rows, ""]), "utf-8-sig"
    )
    assert (
        "700 impressions and 100 clicks"
        in deployment.cli("produce", "--csv", log, "--time", "at").stdout
    )
    report = deployment.replay("--flush")
    assert (
        report["impressions"]["positive"],
        report["impressions"]["negative"],
        report["features"],
    ) == (100, 600, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"clicked,t\n1,1700000000", "no column 'click'"),
        (b"click,t\nmaybe,1700000000", "row 1: the label 'maybe' is not"),
        (b"click,t\n1,1700000000\n1", "line 3 has 1 cells, and the header on line 1 has 2"),
        (b"click,t\n1,14102100", "row 1: the time is not ISO 8601"),
        (b"click,t\n1,1700009000\n0,1700000000", "row 2: the time goes back"),
        (b"click,t,a\n1,1700000000,caf\xe9", "not UTF-8"),
    ],
)
def test_a_bad_csv_is_refused_before_anything_is_written(text, message, tmp_path):
    (tmp_path / "log.csv").write_bytes(text)
    with pytest.raises(SettingsError, match=message):
        LabelledCsv(
            Table(tmp_path / "log.csv"), Columns("click", "t"), load_settings(MINIMAL), 1, 0
        )


def test_a_csv_whose_ids_repeat_is_refused(tmp_path):
    (log := tmp_path / "log.csv").write_text("id,click\na,0\nb,0\na,1\n")
    files = "--impressions", tmp_path / "i", "--clicks", tmp_path / "c"
    refused = cli("produce", "-c", MINIMAL, "--csv", log, "--id", "id", *files, code=2)
    assert "row 3: the id 'a' repeats" in refused.stderr


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    directory = tmp_path_factory.mktemp("simulated")
    files = "--impressions", directory / "impressions", "--clicks", directory / "clicks"
    cli("produce", "-c", MINIMAL, "--events", 20_000, *files)
    return files


def compare(files, directory, *arguments):
    cli(
        "compare",
        "-c",
        MINIMAL,
        *files,
        "--flush",
        "--report",
        directory / "table.json",
        *arguments,
    )
    return json.loads((directory / "table.json").read_text())


def test_a_variant_of_a_grid_is_the_model_that_a_replay_gives(simulated, tmp_path):
    grid = "--vary", "sampling.negative_rate=1,0.2", "--vary", "model.factors=0,8"
    rows = compare(simulated, tmp_path, *grid, "--curves", tmp_path / "curves.svg")
    for row, rate in ((rows[1], 1), (rows[3], 0.2)):
        report = replay(
            tmp_path,
            *simulated[1::2],
            "--flush",
            "--set",
            f"sampling.negative_rate={rate}",
            config=MINIMAL,
        )
        assert (row["features"], row["nonzero_weights"]) == (
            report["features"],
            report["nonzero_weights"],
        )
    assert "sampling.negative_rate=0.2 model.factors=8" in (tmp_path / "curves.svg").read_text()


def test_the_sweep_makes_each_optimiser_sparser(simulated, tmp_path):
    rows = compare(simulated, tmp_path, "--plot", tmp_path / "sweep.png")
    for family in ("ftrl", "rda", "fobos", "truncated-gradient", "truncation", "count-threshold"):
        sizes = [row["nonzero_weights"] for row in rows if row["family"] == family]
        assert sizes[0] > 5 * sizes[-1]
    assert (tmp_path / "sweep.png").stat().st_size > 10_000
