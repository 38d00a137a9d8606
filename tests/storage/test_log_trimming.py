"""A table's log stays short, and every reader still sees every row."""

import polars as pl
import pytest

from artisan_dagster.core.records import Status
from artisan_dagster.store.store import Store


@pytest.mark.slow
def test_a_long_history_keeps_a_short_log_and_all_its_rows(delta_root, read_table):
    writer, idle = Store.create(delta_root), Store.create(delta_root)
    idle.end_run("first", "test", Status.SUCCEEDED)
    for number in range(200):
        writer.end_run(str(number), "test", Status.SUCCEEDED)
    idle.end_run("last", "test", Status.SUCCEEDED)

    expected = sorted(["first", "last", *map(str, range(200))])
    assert len(list(delta_root.glob("runs/_delta_log/*.json"))) < 100
    assert sorted(read_table("runs")["run_id"]) == expected
    for store in (writer, idle, Store(delta_root)):
        runs = store.catalog.read("runs", lambda rows: rows.select(pl.col("run_id")))
        assert sorted(runs["run_id"]) == expected
