"""`gc` evicts older runs, and keeps the latest, live and unfinished ones."""

import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from polling import wait_until
from repository import build_python_path
from rerun_operations import AddAndScore, FailOnRequest, Inflate, snapshot_directory
from sample_operations import Add, Score, get_counts, read_numbers

from artisan_dagster import (
    ArtifactStore,
    InputError,
    PipelineManager,
    StoreError,
    gc,
    verify,
)
from artisan_dagster.backends.slurm.arrays import Array, Manifest
from artisan_dagster.backends.slurm.resource_request import ResourceRequest
from artisan_dagster.cli.main import main
from artisan_dagster.execution.run import Run
from artisan_dagster.store.store import Store


def measure_disk_usage(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("size", [400_000, 1_100_000], ids=["in a table", "in blobs"])
def test_gc_previews_frees_the_disk_and_keeps_lineage(run_finalized, delta_root, capsys, size):
    old, new = (run_finalized(Inflate, size=size, salt=salt) for salt in (1, 2))
    contents = [artifact.read_content() for artifact in old.artifacts("data")]
    before, used = snapshot_directory(delta_root), measure_disk_usage(delta_root)
    preview = gc(delta_root)
    assert (preview.artifacts, preview.content_bytes) == (3, sum(map(len, contents)))
    assert gc(delta_root, keep_runs=2).artifacts == 0
    assert main(["gc", "--store", str(delta_root)]) == 0
    assert "Would evict the content of 3 artifacts" in capsys.readouterr().out
    assert snapshot_directory(delta_root) == before

    assert gc(delta_root, apply=True) == replace(preview, applied=True)
    assert used - measure_disk_usage(delta_root) > 0.98 * preview.content_bytes
    assert (gc(delta_root).content_bytes, verify(delta_root).problems) == (0, [])
    store, evicted = ArtifactStore(delta_root), old.artifacts("data").ids[0]
    assert (
        store.get_ancestor_artifact_ids(evicted)
        == store.get_ancestor_artifact_ids(new.artifacts("data").ids[0])
        != []
    )
    assert get_counts(run_finalized(Inflate, size=size, salt=2)) == (0, 3, 0)
    rerun = run_finalized(Inflate, size=size, salt=1)
    assert "3 items whose outputs are no longer stored" in rerun.reasons
    assert [artifact.read_content() for artifact in rerun.artifacts("data")] == contents


def test_evicted_content_is_an_error_and_never_empty(run_finalized, new_pipeline, delta_root):
    old, _ = (run_finalized(Add, amount=amount) for amount in (10, 20))
    gc(delta_root, apply=True)
    with pytest.raises(StoreError):
        old.artifacts("data")[0].read_content()
    result = new_pipeline().run(Add, old.output("data"))
    assert result.failed_count == 3 and "`gc` evicted it" in result.failures[0].error


def test_gc_removes_expired_slurm_arrays(run_finalized, delta_root):
    run_finalized(Add)
    root, month_ago = delta_root / "staging" / "slurm", time.time() - 31 * 86_400
    arrays = {}
    for name in ("recent", "old", "watched", "unsent", "writing"):
        manifest = Manifest(ResourceRequest(1, 1), [], [], [])
        arrays[name] = array = Array.create(root, name, manifest, spec=None)
        (array.path / "0.log").write_bytes(b"x" * 999)
        if name not in ("unsent", "writing"):
            array.id_file.touch()
        if name in ("old", "watched"):
            os.utime(array.path, (month_ago, month_ago))
        if name not in ("watched", "writing"):
            array.release()

    assert gc(delta_root).leftover_bytes == 2000
    assert len(list(root.iterdir())) == 5
    assert gc(delta_root, apply=True).leftover_bytes == 2000
    assert {name for name in arrays if arrays[name].path.exists()} == {
        "recent",
        "watched",
        "writing",
    }


def test_gc_keeps_each_pipeline_and_partition(run_finalized, ingest, delta_root):
    def run_partition(key, amount):
        run = Run(store=Store.create(delta_root), run_id=f"{amount}", pipeline="p", partition=key)
        with PipelineManager(run) as pipeline:
            return pipeline.run(Add, ingest(pipeline), {"amount": amount})

    run_partition("x", 10)
    kept = [run_partition("y", 20), run_partition("x", 30), run_finalized(Add, amount=40)]
    assert gc(delta_root, apply=True).artifacts == 3
    assert [read_numbers(result)[0] for result in kept] == [21, 31, 41]
    with pytest.raises(InputError, match="at least 1"):
        gc(delta_root, keep_runs=0)


def test_gc_keeps_what_a_failed_run_never_replaced(run_finalized, delta_root):
    good = run_finalized(Add, amount=10)
    run_finalized(Add, amount=20, fail_on=[1, 2, 3])
    assert gc(delta_root, apply=True).artifacts == 0
    assert read_numbers(good) == [11, 12, 13]


def test_gc_keeps_a_run_that_was_resumed_last(run_finalized, delta_root):
    older, _ = (run_finalized(Add, amount=amount) for amount in (10, 20))
    with PipelineManager.resume(delta_root, pipeline_run_id=older.record.run_id) as resumed:
        last = resumed.run(Add, resumed.output("add", "data"), {"amount": 100})
    assert gc(delta_root, apply=True).kept_runs == (older.record.run_id,)
    assert read_numbers(last) == [111, 112, 113]


LIVE_RUN_SCRIPT = """
from artisan_dagster import IngestData, PipelineManager
from artisan_dagster.execution import collector
from rerun_operations import FailOnRequest
from sample_operations import Add

collector.COMMIT_SECONDS = 0
with PipelineManager.create("test", "delta") as pipeline:
    data = pipeline.run(IngestData, ["items"]).output("data")
    data = pipeline.run(Add, data, {"amount": 100}).output("data")
    pipeline.run(FailOnRequest, data, {"directory": "."}, execution={"max_workers": 1})
"""


@pytest.mark.slow
def test_gc_spares_a_live_run_and_then_its_unfinished_work(
    run_finalized, write_items, delta_root, tmp_path, read_table, run_python
):
    run_finalized(Add, amount=10)
    write_items(a=1, b=2, c=3, d=4)
    (tmp_path / "b").write_text("wait")
    variables = os.environ | {"PYTHONPATH": build_python_path(__file__)}
    with subprocess.Popen(
        [sys.executable, "-c", LIVE_RUN_SCRIPT], cwd=tmp_path, env=variables
    ) as live:
        try:
            wait_until((tmp_path / "b.started").exists)
            wait_until(lambda: read_table("executions").height == 3 + 4 + 1)
            run_finalized(Score)
            report = gc(delta_root, apply=True)
            assert (len(report.live_runs), report.artifacts) == (1, 3)
            assert verify(delta_root).problems == []
        finally:
            live.kill()
    # The dead run's finished outputs are evicted, unless they were ingested or a kept artifact has
    # the same content. The killed step's one output is kept for a rerun.
    assert gc(delta_root, apply=True).artifacts == 3
    (tmp_path / "b").unlink()
    run_python("-c", LIVE_RUN_SCRIPT)
    assert (tmp_path / "calls").read_text().split() == list("abbcd")


def test_gc_keeps_a_cancelled_steps_units(new_pipeline, ingest, tmp_path, delta_root):
    (tmp_path / "c").write_text("wait 1")
    with new_pipeline() as pipeline:
        call = (FailOnRequest, ingest(pipeline, a=10, b=20, c=30), {"directory": str(tmp_path)})
        pipeline.submit(*call, execution={"max_workers": 1})
        wait_until((tmp_path / "c.started").exists)
        pipeline.cancel()
    gc(delta_root, apply=True)
    assert get_counts(new_pipeline().run(*call)) == (1, 2, 0)


@pytest.mark.parametrize("intermediates", ["discard", "persist"])
def test_a_collapsed_composite_survives_gc(new_pipeline, ingest, delta_root, intermediates):
    def run(**items):
        with new_pipeline() as pipeline:
            return pipeline.run(AddAndScore, ingest(pipeline, **items), intermediates=intermediates)

    run(a=100, b=200)
    run(b=200)
    assert gc(delta_root, apply=True).artifacts >= 2
    assert verify(delta_root).problems == []
    rerun = run(a=100, b=200)
    assert (read_numbers(rerun), rerun.executed_count) == ([101, 201], rerun.cached_count)
