"""`verify` detects each kind of damage to a table or a blob."""

import json
import os

import polars as pl
import pytest
from rerun_operations import AddAndScore, Inflate, snapshot_directory
from sample_operations import Total, get_counts

from artisan_dagster import (
    gc,
    verify,
)
from artisan_dagster.cli.main import main
from artisan_dagster.store.schemas import open_table


def drop_rows(column, value):
    return lambda rows: rows.filter(pl.col(column) != value)


def set_columns(**columns):
    return lambda rows: rows.with_columns(**columns)


DAMAGE = [
    ("contents", set_columns(content=pl.lit(b"{}")), "Contents that do not match their hash"),
    ("contents", lambda rows: rows.slice(1), "Artifacts whose content is missing"),
    ("artifacts", set_columns(name=pl.lit("x")), "Artifacts that do not match their id"),
    ("artifacts", drop_rows("artifact_type", "metric"), "Cached outputs that are missing"),
    ("artifacts", drop_rows("artifact_type", "file_ref"), "Parents that are missing"),
    ("artifacts", drop_rows("name", "total"), "Members of streams that are missing"),
    ("artifacts", lambda rows: pl.concat([rows, rows[0]]), "Repeated rows in artifacts"),
    ("metrics", set_columns(number=pl.lit(0.0)), "Metrics whose rows differ"),
    ("streams", set_columns(position=-pl.col("position")), "Streams that do not match their hash"),
    ("streams", drop_rows("position", 1), "Steps whose streams are missing or truncated"),
    ("streams", pl.DataFrame.clear, "Aggregated streams that are missing"),
    ("steps", drop_rows("step_name", "ingest"), "Steps that read from a step which is not"),
    ("discarded", pl.DataFrame.clear, "Parents that are missing"),
]


@pytest.mark.slow
def test_verify_finds_each_kind_of_damage_to_a_table(pipeline, ingest, delta_root, capsys):
    data = pipeline.run(AddAndScore, ingest(pipeline)).output("data")
    pipeline.run(Total, data)
    command = ["verify", "--store", str(delta_root)]
    for name, edit, problem in DAMAGE:
        table = open_table(delta_root / name)
        intact = table.read(lambda rows: rows)
        table.replace_files(list(table.list_files()), edit(intact))
        assert main(command) == 1
        assert problem in capsys.readouterr().out
        table.replace_files(list(table.list_files()), intact)
    before = snapshot_directory(delta_root)
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ok"]
    assert snapshot_directory(delta_root) == before
    assert main(["verify", "--store", str(delta_root / "absent")]) == 2


def test_verify_finds_damaged_blobs_and_a_rerun_repairs_them(run_finalized, delta_root):
    for salt in (0, 1):  # These blobs were evicted once, which must not hide their later loss.
        run_finalized(Inflate, salt=salt)
    gc(delta_root, apply=True)
    run_finalized(Inflate)
    gc(delta_root, apply=True)
    altered, short, lost = delta_root.glob("blobs/*/*")
    altered.write_bytes(altered.read_bytes()[::-1])
    os.truncate(short, 10)
    lost.unlink()
    unreadable, mismatched = verify(delta_root).problems
    assert "cannot be read (2)" in unreadable and "do not match their hash (2)" in mismatched
    altered.unlink()
    assert get_counts(run_finalized(Inflate)) == (3, 0, 0)
    assert verify(delta_root).problems == []
