"""A store that format version 1 wrote stays usable, and the manual describes every column."""

import re
import shutil

import pytest
from fixtures.format_1 import ARCHIVE, run_flow
from repository import ROOT
from sample_operations import get_counts, read_numbers

from artisan_dagster import ArtifactStore, PipelineManager, RowTable, gc, verify
from artisan_dagster.store.schemas import SCHEMAS


@pytest.fixture
def old_store(delta_root):
    shutil.unpack_archive(ARCHIVE, delta_root)
    return delta_root


def test_a_version_1_store_is_fully_readable(old_store):
    report = verify(old_store)
    assert report.problems == []
    assert [name for name, rows in report.rows.items() if not rows] == []
    with PipelineManager.resume(old_store, name="flow") as pipeline:
        ingest, add, score, _, keep, total = pipeline
    assert (read_numbers(ingest), read_numbers(add), read_numbers(total)) == (
        [1, 2, 3],
        [2, 4],
        [336],
    )
    assert [(f.item, f.log) for f in add.failures] == [("b", "looking at b\n")]
    assert [metric.values for metric in score.artifacts("metrics")] == [{"v": 2}, {"v": 4}]
    assert keep.artifacts("data")[0].read_content() == b"v\n4\n"
    parents = ArtifactStore(old_store).get_ancestor_artifact_ids(total.artifacts("data").ids[0])
    assert sorted(parents) == sorted(ingest.artifacts("data").ids)


def test_a_version_1_store_keeps_its_rows_and_events(old_store):
    table = RowTable.stored(old_store, run="curated")
    assert table.to_polars().select("text", "_dw_occurrence").rows() == [("a b", 1), ("a b", 0)]
    assert table.events().select("kind", "new_occurrence").rows() == [
        ("changed", 1),
        ("dropped", None),
    ]


def test_a_version_1_store_recomputes_once(old_store, write_items, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_items(a=1, b=2, c=3, d=4)
    with PipelineManager.create("flow", old_store) as pipeline:
        run_flow(pipeline)
    assert [pipeline[index].cached_count for index in (1, 2, 4, 5)] == [0, 0, 0, 0]
    assert pipeline[1].reasons[0] == "artisan-dagster's cache format 1 -> 2"
    with PipelineManager.create("flow", old_store) as pipeline:
        run_flow(pipeline)
    assert [get_counts(pipeline[index]) for index in (1, 2)] == [(1, 3, 1), (0, 3, 0)]
    assert read_numbers(pipeline[5]) == [450]
    gc(old_store, apply=True)
    assert verify(old_store).problems == []


def test_the_manual_describes_every_column():
    page = (ROOT / "docs/store.md").read_text()
    described = {}
    for name, text in re.findall(r"^### (\w+)\n(.*?)(?=^##)", page, re.M | re.S):
        cells = re.findall(r"^\| (`[^|]*)\|", text, re.M)
        described[name] = set(re.findall(r"\w+", " ".join(cells)))
    assert described == {name: set(columns) for name, columns in SCHEMAS.items()}
