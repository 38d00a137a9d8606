"""Appends compact a table and checkpoint its log."""

import json

import pytest
from sample_operations import Add

from artisan_dagster import (
    gc,
)
from artisan_dagster.store.schemas import open_table


@pytest.mark.slow
def test_tables_are_compacted_and_checkpointed(pipeline, ingest, delta_root, read_table):
    data = ingest(pipeline)
    for _ in range(40):
        pipeline.run(Add, data)
    assert len(open_table(delta_root / "steps").list_files()) <= 16
    checkpoint = json.loads((delta_root / "steps/_delta_log/_last_checkpoint").read_text())
    assert checkpoint["version"] > 30
    assert gc(delta_root, apply=True).leftover_bytes > 0
    assert len(list(delta_root.glob("steps/*.parquet"))) <= 16
    assert sorted(read_table("steps")["step_number"]) == list(range(41))
