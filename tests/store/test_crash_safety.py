"""An interrupted publish, a full disk and concurrent writers lose and duplicate nothing."""

import errno
import multiprocessing
import os
import resource
import shutil
import time
from enum import StrEnum
from itertools import count
from pathlib import Path

import polars as pl
import pytest
from deltalake import DeltaTable
from rerun_operations import FailOnRequest, Inflate, drain_call_log, snapshot_directory
from sample_operations import (
    FROM_DATA,
    Add,
    OverItems,
    draft_item,
    get_counts,
    read_number,
    read_numbers,
)

from artisan_dagster import (
    ArtifactResult,
    IngestData,
    MetricArtifact,
    OutputSpec,
    PipelineManager,
    StoreError,
    verify,
)
from artisan_dagster.storage.blobs import Blobs
from artisan_dagster.storage.delta_table import Table
from artisan_dagster.storage.locks import try_lock
from artisan_dagster.store.store import Store


class WriteAllKinds(FailOnRequest):
    """Outputs inline content, a blob for `c`, and a metric."""

    name = "every_kind"

    class OutputRole(StrEnum):
        data = "data"
        metrics = "metrics"

    outputs = OverItems.outputs | {
        "metrics": OutputSpec(artifact_type="metric", infer_lineage_from=FROM_DATA)
    }

    def postprocess(self, inputs):
        (output,) = inputs.memory_outputs
        padding = " " * (2 << 20 if output.original_name == "c" else 0)
        data = draft_item(output.original_name, f"{read_number(output)}{padding}")
        metric = MetricArtifact.draft({"v": read_number(output)}, f"{output.original_name}_v")
        return ArtifactResult(artifacts={"data": [data], "metrics": [metric]})


class Crash(BaseException):
    pass


def read_rows(store, table):
    return pl.read_delta(str(store / table))


def read_stable_rows(store):
    """Return the rows that must not depend on the store's history."""
    keys = {
        "contents": ["content_hash"],
        "artifacts": ["artifact_id", "parents"],
        "metrics": ["artifact_id", "key", "number"],
        "locations": ["artifact_id", "path"],
        "executions": ["unit_key", "outputs"],
        "streams": ["stream_id", "position", "artifact_id"],
    }
    return {name: sorted(read_rows(store, name).select(keys[name]).rows()) for name in keys}


@pytest.mark.slow
@pytest.mark.parametrize("is_committed", [False, True], ids=["before", "after"])
def test_a_publish_may_stop_at_any_write(tmp_path, write_items, monkeypatch, is_committed):
    paths, stages = write_items(a=1, b=2, c=3), []
    (tmp_path / "b").write_text("raise")

    def run_pipeline(store):
        with PipelineManager.create("test", store) as pipeline:
            data = pipeline.run(IngestData, paths).output("data")
            return pipeline.run(WriteAllKinds, data, {"directory": str(tmp_path)})

    def crash_at(crash_index, patch):
        """Simulate process death at the write `crash_index`: not even a handler writes afterwards."""
        writes = count()

        def patch_write(owner, write, get_label):
            def write_or_crash(self, *arguments, **options):
                index = next(writes)
                if index < crash_index or (index == crash_index and is_committed):
                    write(self, *arguments, **options)
                if index >= crash_index:
                    stages.extend([get_label(self)] * (index == crash_index))
                    raise Crash

            patch.setattr(owner, write.__name__, write_or_crash)

        patch_write(Table, Table.replace_files, lambda table: table.path.name)
        patch_write(Blobs, Blobs.add, lambda _: "blobs")

    reference, leases, acquire = run_pipeline(tmp_path / "reference"), [], Store.acquire_lease
    expected = read_stable_rows(tmp_path / "reference")
    monkeypatch.setattr(
        Store, acquire.__name__, lambda *arguments: leases.append(acquire(*arguments)) or leases[-1]
    )
    for crash_index in count():
        store = tmp_path / f"store-{crash_index}"
        drain_call_log(tmp_path / "calls")
        with monkeypatch.context() as patch:
            crash_at(crash_index, patch)
            try:
                run_pipeline(store)
                break
            except Crash:
                while leases:  # As the kernel does for a dead process.
                    leases.pop().release()
        assert verify(store).problems == [], stages
        rerun = run_pipeline(store)
        assert rerun.artifacts("data").ids == reference.artifacts("data").ids, stages
        assert (read_numbers(rerun), [f.item for f in rerun.failures]) == ([2, 4], ["b"])
        assert [name for name in drain_call_log(tmp_path / "calls") if name != "b"] == ["a", "c"], (
            stages
        )
        assert read_stable_rows(store) == expected, stages
        assert not read_rows(store, "failures").is_duplicated().any()
        assert verify(store).problems == [], stages
        assert not list(store.glob("staging/work-*"))
    assert set(stages) == {*expected, "blobs", "failures", "steps", "runs"}


def test_an_error_after_a_successful_commit_changes_nothing(
    new_pipeline, ingest, tmp_path, delta_root, monkeypatch
):
    def run_pipeline(store):
        pipeline = new_pipeline(delta_root=store)
        return pipeline.run(Add, ingest(pipeline))

    run_pipeline(tmp_path / "reference")
    commit = DeltaTable.create_write_transaction

    def commit_and_fail(*arguments):
        commit(*arguments)
        raise OSError("the reply was lost")

    monkeypatch.setattr(DeltaTable, "create_write_transaction", commit_and_fail)
    assert read_numbers(run_pipeline(delta_root)) == [2, 3, 4]
    assert read_stable_rows(delta_root) == read_stable_rows(tmp_path / "reference")
    assert verify(delta_root).ok


CONCURRENT_WRITERS = """
import os, sys
import artisan_dagster.pipeline.manager, deltalake
from artisan_dagster import IngestData, PipelineManager
from sample_operations import Add, read_numbers

read_end, write_end = os.pipe()
for index in range(16):
    if not os.fork():
        os.close(write_end)
        os.read(read_end, 1)
        with PipelineManager.create(f"writer{index}", "delta") as pipeline:
            data = pipeline.run(IngestData, ["items"]).output("data")
            added = pipeline.run(Add, data, {"amount": index % 4}, execution={"max_workers": 1})
            assert read_numbers(added) == [value + index % 4 for value in (1, 2, 3)]
        sys.exit()
os.close(write_end)
sys.exit(any([os.wait()[1] for _ in range(16)]))
"""


@pytest.mark.slow
def test_sixteen_processes_create_and_share_one_store(run_python, write_items, delta_root):
    write_items(a=1, b=2, c=3)
    run_python("-c", CONCURRENT_WRITERS)
    report = verify(delta_root)
    assert report.problems == []
    sizes = {"artifacts": 3 + 3 + 4 * 3, "contents": 6, "executions": 12, "steps": 32, "runs": 16}
    assert {name: report.rows[name] for name in sizes} == sizes
    assert set(PipelineManager.list_runs(delta_root)["status"]) == {"succeeded"}


def test_a_forked_child_does_not_keep_the_stores_lock(delta_root):
    store = Store.create(delta_root)
    with store.lock_for_writing():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
    try:
        assert try_lock(store.layout.lock)
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("damage", ["garbled commit", "missing commit", "no log", "garbled data"])
def test_a_damaged_table_raises_and_is_not_modified(new_pipeline, ingest, delta_root, damage):
    with new_pipeline() as first:
        for amount in (1, 2):
            first.run(Add, ingest(first), {"amount": amount})
    table = delta_root / "executions"
    commit = table / "_delta_log" / f"{1:020}.json"
    if damage == "missing commit":
        commit.unlink()
    elif damage == "no log":
        shutil.rmtree(commit.parent)
    else:
        for path in [commit] if damage == "garbled commit" else table.glob("*.parquet"):
            path.write_text("{garbled")
    before, rerun = snapshot_directory(table), new_pipeline()
    with pytest.raises(StoreError, match="executions"):
        rerun.run(Add, ingest(rerun, d=4))
    assert any("executions" in problem for problem in verify(delta_root).problems)
    assert snapshot_directory(table) == before


def test_a_filesystem_without_hard_links_is_rejected_on_creation(delta_root, monkeypatch):
    def reject_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", reject_link)
    with pytest.raises(StoreError, match=r"refuses hard links.*local disk"):
        PipelineManager.create("test", delta_root)
    assert [path.name for path in delta_root.iterdir()] == ["store.lock"]


def test_a_store_that_cannot_grow_loses_nothing(new_pipeline, ingest, delta_root):
    pipeline = new_pipeline()
    data, limits = ingest(pipeline), resource.getrlimit(resource.RLIMIT_FSIZE)
    added = pipeline.run(Add, data, execution={"max_workers": 1})  # Its worker has no limit.
    inflate = (Inflate, data, {"size": 900_000})
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        with pytest.raises(StoreError, match="File too large") as caught:
            pipeline.run(*inflate, execution={"max_workers": 1})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert verify(delta_root).ok and read_numbers(added) == [2, 3, 4]
    assert get_counts(new_pipeline().run(*inflate)) == (0, 3, 0)
    # Its traceback kept the step's objects alive until now, as a notebook's last error does.
    caught.match("Nothing committed was changed")


def test_a_full_working_directory_fails_no_item(new_pipeline, ingest, tmp_path, delta_root):
    (tmp_path / "c").write_text("full 1")
    pipeline = new_pipeline()
    call = (FailOnRequest, ingest(pipeline), {"directory": str(tmp_path)})
    with pytest.raises(StoreError, match="The disk is full"):
        pipeline.run(*call, execution={"max_workers": 1})
    assert verify(delta_root).rows["failures"] == 0
    assert get_counts(new_pipeline().run(*call)) == (1, 2, 0)


@pytest.mark.parametrize("full", ["staging", "working"])
def test_a_full_disk_on_mkdir_is_a_clear_error(new_pipeline, ingest, tmp_path, monkeypatch, full):
    pipeline = new_pipeline(staging_root=tmp_path / "staging", working_root=tmp_path / "working")
    data, original_mkdir = ingest(pipeline), Path.mkdir

    def mkdir(path, *arguments, **options):
        if path.is_relative_to(tmp_path / full):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        original_mkdir(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "mkdir", mkdir)
        with pytest.raises(StoreError, match=f"No space left.*{tmp_path / full}"):
            pipeline.run(Add, data)
    assert read_numbers(pipeline.run(Add, data)) == [2, 3, 4]
