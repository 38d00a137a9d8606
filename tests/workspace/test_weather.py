"""The weather example, checked against SQL over the same files."""

import os
import re
import shutil
import subprocess
import sys

import duckdb
import polars as pl
import pytest

from artisan_dagster import ArtifactStore, PipelineManager
from operators import weather

WETTEST_MONTHS_SQL = """
    select strftime(date, '%Y-%m') as month, round(sum(precipitation), 1) as rain_mm,
           count(*) filter (precipitation >= 1), max(precipitation), avg(temp_max)
    from read_csv(?) group by month having rain_mm > 200 order by rain_mm desc
"""


def run_pipeline(root):
    with PipelineManager.create(name="weather", delta_root=root) as pipeline:
        weather.wettest_months(pipeline)
    assert pipeline.finalize()["overall_success"]
    return {result.step_name: result for result in pipeline}


def check_table(steps, directory):
    (table,) = steps["rank"].artifacts("table")
    actual = pl.read_csv(table.content).rows()
    expected = duckdb.execute(WETTEST_MONTHS_SQL, [f"{directory}/*.csv"]).fetchall()
    assert [row[:4] for row in actual] == [row[:4] for row in expected]
    assert [row[4] for row in actual] == pytest.approx([row[4] for row in expected], abs=0.051)
    return [row[0] for row in actual]


def test_table_is_correct_from_any_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps = run_pipeline("delta")

    assert sum(month.row_count for month in steps["ingest"].artifacts("data")) == 1461
    ranked = check_table(steps, weather.MONTHS)
    assert ranked[0] == "2015-12"

    store = ArtifactStore("delta")
    (table_id,) = steps["rank"].artifacts("table").ids
    months = store.provenance.get_ancestor_ids(table_id, ancestor_type="data")
    assert {month.original_name for month in store.get_artifacts(months)} == set(ranked)


def test_only_the_edited_month_is_recomputed(tmp_path, monkeypatch):
    directory = shutil.copytree(weather.MONTHS, tmp_path / "months")
    monkeypatch.setattr(weather, "MONTHS", directory)
    run_pipeline(tmp_path / "delta")

    july = directory / "2013-07.csv"
    july.write_text(july.read_text().replace("2013/07/01,0.0", "2013/07/01,400.0"))
    steps = run_pipeline(tmp_path / "delta")

    assert (steps["summarise"].executed_count, steps["summarise"].cached_count) == (1, 47)
    assert check_table(steps, directory)[0] == "2013-07"


@pytest.mark.slow
def test_the_demo_prints_the_months_and_shares_the_cache_with_a_script(tmp_path):
    run_pipeline(tmp_path / "runs/delta")
    root = weather.MONTHS.parents[2]
    shutil.copy(root / "dagster.yaml", tmp_path)
    environment = os.environ | {"DAGSTER_HOME": str(tmp_path), "PYTHONPATH": str(root)}
    command = [sys.executable, "-m", "operators.demo"]
    stdout = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    expected = duckdb.execute(WETTEST_MONTHS_SQL, [f"{weather.MONTHS}/*.csv"]).fetchall()
    printed_rows = re.findall(r"^\| (\d{4}-\d\d) +\| ([\d.]+)", stdout, re.M)
    assert printed_rows == [(month, str(rain)) for month, rain, *_ in expected]
    assert "48 items, 48 cached" in stdout
