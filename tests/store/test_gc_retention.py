"""`gc` evicts only what can be recomputed, and `delete_runs` releases the rest."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from asking_operator import build_ask_recipe, write_corpus
from fixtures.format_1 import ARCHIVE
from polling import wait_until
from repository import build_python_path
from rerun_operations import Inflate, snapshot_directory
from retention_operations import (
    AddNoise,
    AddOffsetFile,
    AddToFile,
    IngestDoubled,
    Sample,
    SampleAndTotal,
    SampleTwice,
    WriteConfig,
    WriteFile,
    WriteUncachedFile,
)
from sample_operations import Add, get_counts, read_numbers

from artisan_dagster import (
    IngestData,
    IngestPipelineStep,
    IngestRows,
    InputError,
    Merge,
    PipelineManager,
    RowTable,
    StoreError,
    build_recipe,
    delete_runs,
    gc,
    verify,
)
from artisan_dagster.cli.main import main
from artisan_dagster.examples import DataGenerator
from artisan_dagster.execution import collector
from artisan_dagster.store.schemas import open_table


@pytest.fixture
def run_step(new_pipeline):
    """Run a pipeline of one step, and finalize it."""

    def run(operation, inputs=None, params=None, **settings):
        with new_pipeline(**settings) as pipeline:
            return pipeline.run(operation, inputs, params)

    return run


@pytest.fixture
def run_on_item(new_pipeline, ingest):
    """Ingest the item `a`, run one step on it, and finalize."""

    def run(operation, params=None, a=1, **settings):
        with new_pipeline(**settings) as pipeline:
            return pipeline.run(operation, ingest(pipeline, a=a), params)

    return run


@pytest.fixture
def run_command(delta_root, capsys):
    def run(*arguments, exit_code=0):
        capsys.readouterr()
        assert main([*arguments, "--store", str(delta_root)]) == exit_code
        captured = capsys.readouterr()
        return captured.out + captured.err

    return run


@pytest.fixture
def assert_retained(run_on_item, delta_root):
    """Assert that `results` survive a newer run and `gc`, and are removed with their runs."""

    def assert_reason(reason, *results, role="data"):
        def read_contents():
            return [a.read_content() for result in results for a in result.artifacts(role)]

        expected = read_contents()
        assert expected
        run_on_item(Add)
        report = gc(delta_root, apply=True)
        assert read_contents() == expected
        assert report.retained_bytes_by_reason[reason] > 0
        run_ids = [result.record.run_id for result in results]
        assert set(run_ids) <= set(report.retained_runs)

        deletion = delete_runs(delta_root, report.retained_runs, apply=True)
        assert deletion.irreplaceable_bytes == report.retained_bytes
        with pytest.raises((StoreError, FileNotFoundError)):
            read_contents()
        assert (gc(delta_root).retained_bytes, verify(delta_root).problems) == (0, [])

    return assert_reason


def rewrite_table(path, transform):
    table = open_table(path)
    table.replace_files(list(table.list_files()), table.read(transform))


@pytest.mark.parametrize("size", [10, 1_100_000], ids=["inline", "blob"])
@pytest.mark.parametrize("source", ["present", "overwritten", "deleted"])
def test_ingested_data_is_retained(run_step, assert_retained, delta_root, tmp_path, source, size):
    path = tmp_path / "day.bin"
    path.write_bytes(b"x" * size)
    result = run_step(IngestData, [path])
    if source == "overwritten":
        path.write_bytes(b"y" * size)
    elif source == "deleted":
        path.unlink()
    run_step(DataGenerator)
    report = gc(delta_root)
    assert (report.artifacts, report.retained_artifacts, report.retained_bytes) == (0, 1, size)
    assert_retained("ingested", result)


def test_converted_files_are_retained(run_step, write_items, assert_retained):
    assert_retained("ingested", run_step(IngestDoubled, write_items(b=50)))


def test_a_step_copied_from_another_store_is_retained(
    run_step, run_on_item, assert_retained, tmp_path
):
    run_on_item(Add, a=50, delta_root=tmp_path / "other")
    params = {"source_delta_root": tmp_path / "other", "source_step": "add"}
    assert_retained("ingested", run_step(IngestPipelineStep, params=params))


def test_ingested_rows_are_retained_and_mapped_rows_are_evicted(run_step, delta_root, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("text\na\tb\nc\n")
    recipe = {"content_columns": ["text"], "steps": ["normalize_whitespace@1"]}
    mapped = run_step(build_recipe(recipe), [path])
    path.write_text("text\nd\ne f\n")
    steps = [{"operator": "length_band@1", "params": {"min_length": 2}}]
    filtered = run_step(build_recipe(recipe | {"steps": steps}), [path])
    path.write_text("text\ng\n")
    run_step(IngestRows, [path], {"content_columns": ["text"]})

    assert list(gc(delta_root, apply=True).retained_bytes_by_reason) == ["ingested"]
    assert [shard.is_hydrated for shard in mapped.artifacts("rows")] == [False]
    assert RowTable.of(filtered).to_polars()["text"].to_list() == ["e f"]
    ingested = RowTable.stored(delta_root, "recipe.ingest_rows", run=mapped.record.run_id)
    assert ingested.to_polars()["text"].to_list() == ["a\tb", "c"]


@pytest.mark.parametrize("operation", [Sample, SampleTwice, WriteUncachedFile])
def test_uncacheable_outputs_are_retained(run_on_item, assert_retained, operation):
    assert_retained("uncached", run_on_item(operation))


@pytest.mark.slow
def test_outputs_that_differ_between_executions_are_retained(run_on_item, assert_retained):
    results = run_on_item(AddNoise), run_on_item(AddNoise, skip_cache=True)
    assert_retained("nondeterministic", *results)


def test_generated_outputs_are_retained(run_step, assert_retained):
    assert_retained("generated", run_step(DataGenerator), role="datasets")


@pytest.mark.slow
def test_model_outputs_are_retained(run_step, assert_retained, model_server, tmp_path):
    endpoints = {"generation": model_server.settings()}
    result = run_step(
        build_ask_recipe("ask@1"), [write_corpus(tmp_path, ["a"])], endpoints=endpoints
    )
    assert_retained("model_output", result, role="rows")


def test_outputs_of_a_file_param_are_retained(run_on_item, assert_retained, tmp_path):
    (path := tmp_path / "offset.txt").write_text("40")
    assert_retained("file_param", run_on_item(AddOffsetFile, {"offset_file": path}))


def test_outputs_of_a_file_reference_are_retained(new_pipeline, write_items, assert_retained):
    with new_pipeline() as pipeline:
        references = pipeline.run(Merge, write_items(b=50)).output("merged")
        result = pipeline.run(AddToFile, references)
    assert_retained("input_not_stored", result)


def test_held_intermediates_are_retained_and_their_total_is_evicted(run_on_item, delta_root):
    result = run_on_item(SampleAndTotal)
    run_on_item(Add)
    report = gc(delta_root, apply=True)
    assert list(report.retained_bytes_by_reason) == ["uncached"]
    assert open_table(delta_root / "staging/held/contents").read(lambda rows: rows).height == 1
    delete_runs(delta_root, result.record.run_id, apply=True)
    assert open_table(delta_root / "staging/held/contents").read(lambda rows: rows).height == 0


def test_the_first_stored_descendant_of_missing_content_is_retained(
    new_pipeline, ingest, run_on_item, delta_root
):
    with new_pipeline() as pipeline:
        results = [pipeline.run(Add, ingest(pipeline, a=50))]
        for _ in range(2):
            results.append(pipeline.run(Add, results[-1].output("data")))
    is_kept = ~pl.col("content").is_in([b"v\n50\n", b"v\n51\n"])
    rewrite_table(delta_root / "contents", lambda rows: rows.filter(is_kept))
    run_on_item(Add)
    report = gc(delta_root, apply=True)
    assert report.retained_bytes_by_reason == {"input_not_stored": 5}
    assert [result.artifacts("data")[0].is_hydrated for result in results] == [False, True, False]


def test_a_config_keeps_an_artifact_of_a_deleted_run(run_on_item, delta_root):
    target = run_on_item(Add, a=50)
    config = run_on_item(WriteConfig, {"reference_id": target.artifacts("data").ids[0]})
    run_on_item(Add)
    delete_runs(delta_root, target.record.run_id, apply=True)
    gc(delta_root, apply=True)
    assert read_numbers(target) == [51]
    assert delete_runs(delta_root, config.record.run_id, apply=True).artifacts == 2


def test_outputs_that_no_step_lists_need_an_explicit_deletion(
    new_pipeline, ingest, run_on_item, delta_root, run_command, monkeypatch
):
    monkeypatch.setattr(collector, "COMMIT_SECONDS", 0)

    class AddUncached(Add):
        name, cacheable = "add_uncached", False

    with new_pipeline(failure_policy="fail_fast") as pipeline:
        inputs = ingest(pipeline, a=50, b=60)
        pipeline.run(AddUncached, inputs, {"fail_on": [60]}, execution={"max_workers": 1})
    run_on_item(Add)
    assert gc(delta_root, apply=True).retained_bytes_by_reason == {"ingested": 10, "unrecorded": 5}
    assert "artisan delete --unrecorded" in run_command("gc")
    run_command("delete", "--unrecorded", "--apply")
    assert gc(delta_root).retained_bytes_by_reason == {"ingested": 10}
    assert verify(delta_root).problems == []


def test_a_format_1_store_loses_only_recomputable_content(run_on_item, delta_root):
    shutil.unpack_archive(ARCHIVE, delta_root)
    with PipelineManager.resume(delta_root, name="flow") as pipeline:
        ingested, added, *_, total = pipeline
    run_on_item(Add, a=50, name="flow")
    gc(delta_root, apply=True)
    # `add` has string params, and this format does not record whether they name files.
    assert (read_numbers(ingested), read_numbers(added)) == ([1, 2, 3], [2, 4])
    assert not total.artifacts("data")[0].is_hydrated
    assert verify(delta_root).problems == []
    assert gc(delta_root).retained_bytes_by_reason["file_param"] > 0


def test_the_preview_shows_what_is_retained_and_how_to_release_it(run_on_item, run_command):
    old, _ = run_on_item(Add, a=50), run_on_item(Add)
    output = run_command("gc")
    assert "Would evict the content of 1 artifacts (5 B" in output
    assert "cannot be recomputed: the content of 1 artifacts (5 B)" in output
    assert f"`artisan delete RUN...` on '{old.record.run_id}'" in output
    assert json.loads(run_command("gc", "--json"))["retained_bytes_by_reason"] == {"ingested": 5}


@pytest.mark.slow
def test_deleting_a_run_spares_shared_content_and_keeps_history(
    new_pipeline, ingest, delta_root, run_command
):
    def run(**items):
        with new_pipeline() as pipeline:
            return pipeline.run(Add, ingest(pipeline, **items))

    first, second = run(a=10, b=20), run(b=20, c=30)
    first_id, second_id = first.record.run_id, second.record.run_id
    before = snapshot_directory(delta_root)
    preview = delete_runs(delta_root, second_id[-8:])
    assert (preview.runs, preview.dependent_runs) == ((second_id,), (first_id,))
    assert (preview.content_bytes, preview.irreplaceable_bytes, preview.spared_bytes) == (10, 5, 10)
    assert "of which 5 B cannot be recomputed" in run_command("delete", second_id)
    assert snapshot_directory(delta_root) == before

    assert delete_runs(delta_root, second_id, apply=True) == replace(preview, applied=True)
    assert [artifact.is_hydrated for artifact in second.artifacts("data")] == [True, False]
    assert (read_numbers(first), verify(delta_root).problems) == ([11, 21], [])
    assert PipelineManager.list_runs(delta_root)["pipeline_run_id"].to_list() == [first_id]
    runs = json.loads(run_command("runs", "--deleted", "--json"))
    assert [run["status"] for run in runs] == ["deleted", "succeeded"]
    assert gc(delta_root).kept_runs == (first_id,)
    assert first_id in run_command("why", "a")
    assert first_id in run_command("status", f"{second_id}~1")
    assert second_id in run_command("why", "c", "--run", second_id)
    assert "c.csv" in run_command("lineage", "c", "--run", second_id, "--step", "add")
    with pytest.raises(InputError, match="has no run"):
        PipelineManager.resume(delta_root, pipeline_run_id=second_id)

    rerun = run(b=20, c=30)
    assert (get_counts(rerun), read_numbers(rerun)) == ((1, 1, 0), [21, 31])
    run_command("delete", first_id, rerun.record.run_id, "--apply")
    assert open_table(delta_root / "contents").read(lambda rows: rows).is_empty()
    assert "was deleted" in run_command("status", exit_code=2)


@pytest.mark.parametrize("by_id", [False, True], ids=["wired", "given by id"])
def test_a_deleted_run_keeps_what_another_runs_outputs_are_computed_from(
    run_on_item, run_step, delta_root, by_id
):
    upstream = run_on_item(Add, a=50)
    inputs = upstream.artifacts("data").ids if by_id else upstream.output("data")
    downstream = run_step(Add, {"data": inputs})
    run_on_item(Add)
    gc(delta_root, apply=True)
    report = delete_runs(delta_root, upstream.record.run_id, apply=True)
    assert report.dependent_runs == (downstream.record.run_id,)
    gc(delta_root, apply=True)
    contents = open_table(delta_root / "contents").read(lambda rows: rows)["content"]
    assert set(contents) == {b"v\n1\n", b"v\n2\n", b"v\n51\n" if by_id else b"v\n50\n"}
    assert delete_runs(delta_root, downstream.record.run_id, apply=True).irreplaceable_bytes == 5


def test_deletion_refuses_live_runs_and_ambiguous_names(run_on_item, pipeline, ingest, delta_root):
    finished_id, live_id = run_on_item(Add, a=50).record.run_id, pipeline.config.pipeline_run_id
    ingest(pipeline)
    before = snapshot_directory(delta_root)
    for runs, message in [
        ([finished_id, live_id], "Cannot delete the live run"),
        ([finished_id, "absent"], "has no run 'absent'"),
        ("latest", "not a run id"),
        ("test", "not a run id"),
        ("", "not a run id"),
        ("test_", "Several runs"),
        ([], "at least one run"),
    ]:
        with pytest.raises(InputError, match=message):
            delete_runs(delta_root, runs, apply=True)
    assert snapshot_directory(delta_root) == before


KILLED_DELETION = """
import os, signal, sys
from artisan_dagster import delete_runs
from artisan_dagster.store import eviction

setattr(eviction, sys.argv[2], lambda *_: os.kill(os.getpid(), signal.SIGKILL))
delete_runs("delta", sys.argv[1], apply=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kill_at", ["_record_eviction", "delete_path", "_delete_contents"])
def test_gc_completes_a_killed_deletion(run_on_item, delta_root, tmp_path, kill_at):
    kept, deleted = run_on_item(Add), run_on_item(Inflate, a=50)
    command = [sys.executable, "-c", KILLED_DELETION, deleted.record.run_id, kill_at]
    assert subprocess.run(command, cwd=tmp_path).returncode == -9
    assert verify(delta_root).problems == []
    assert gc(delta_root, apply=True).retained_bytes == 0
    assert open_table(delta_root / "contents").read(lambda rows: rows).height == 2
    assert (list(delta_root.glob("blobs/*/*")), read_numbers(kept)) == ([], [2])
    assert get_counts(run_on_item(Inflate, a=50)) == (1, 0, 0)


def read_results(files_root):
    return sorted(int(path.read_text().split()[1]) for path in files_root.rglob("result.csv"))


@pytest.mark.parametrize("as_text", [False, True], ids=["reference", "path in content"])
def test_a_files_directory_is_evicted_with_the_artifact_that_refers_to_it(
    run_on_item, delta_root, as_text
):
    for amount in (10, 20):
        run_on_item(WriteFile, {"amount": amount, "as_text": as_text})
    preview = gc(delta_root)
    assert (preview.artifacts, read_results(delta_root)) == (1, [11, 21])
    assert gc(delta_root, apply=True) == replace(preview, applied=True)
    assert read_results(delta_root) == [21]
    assert len(list(delta_root.rglob("result.index"))) == len(list(delta_root.glob("files/*"))) == 1
    assert get_counts(run_on_item(WriteFile, {"amount": 10, "as_text": as_text})) == (1, 0, 0)
    assert (read_results(delta_root), verify(delta_root).problems) == ([11, 21], [])


@pytest.mark.parametrize(
    ("has_staging_root", "age_days", "expected"),
    [(True, 29, [1, 51]), (True, 31, [1]), (False, 29, [1])],
)
def test_an_unreferenced_files_directory_is_kept_for_30_days_under_a_staging_root(
    run_on_item, delta_root, tmp_path, has_staging_root, age_days, expected
):
    run_on_item(WriteFile, staging_root=tmp_path / "scratch" if has_staging_root else None)
    (parent,) = delta_root.glob("files/*")
    # What a unit leaves if its coordinator dies before the commit.
    (unreferenced := parent / ("0" * 24)).mkdir()
    (unreferenced / "result.csv").write_text("v\n51\n")
    modified_at = time.time() - age_days * 86_400
    os.utime(parent, (modified_at, modified_at))
    gc(delta_root, apply=True)
    assert read_results(delta_root) == expected


def test_a_moved_store_keeps_its_files_and_deletes_ownerless_ones(
    run_on_item, delta_root, tmp_path
):
    run_on_item(WriteUncachedFile)
    moved = shutil.copytree(delta_root, tmp_path / "moved")
    shutil.rmtree(delta_root)
    for name in ("0" * 24, f"{'1' * 24}.deleted", "notes"):
        (moved / "files" / name).mkdir()
        (moved / "files" / name / "result.csv").write_text(f"v\n{len(name)}\n")
    gc(moved, apply=True)
    assert read_results(moved) == [1, len("notes")]


PAUSED_WRITER = """
from artisan_dagster import IngestData, PipelineManager
from retention_operations import WriteFile

with PipelineManager.create("paused", "delta", files_root="bulk") as pipeline:
    data = pipeline.run(IngestData, ["items"]).output("data")
    pipeline.run(WriteFile, data, {"amount": 70, "pause_file": "paused"})
"""


def test_a_units_files_stay_while_it_runs_and_go_after_a_crash(run_on_item, delta_root, tmp_path):
    files_root, other = tmp_path / "bulk", tmp_path / "other"
    run_on_item(WriteFile, delta_root=other, files_root=files_root)
    environment = os.environ | {"PYTHONPATH": build_python_path(__file__)}
    with subprocess.Popen(
        [sys.executable, "-c", PAUSED_WRITER], cwd=tmp_path, env=environment
    ) as writer:
        try:
            wait_until((tmp_path / "paused").exists)
            gc(delta_root, apply=True)
        finally:
            writer.kill()
    gc(other, apply=True)
    assert read_results(files_root) == [1, 71]
    assert gc(delta_root, apply=True).leftover_bytes == len("v\n71\nindex")
    assert read_results(files_root) == [1]


@pytest.mark.parametrize("operation", [Inflate, WriteFile])
@pytest.mark.parametrize("is_copy", [False, True], ids=["second store", "copy"])
def test_stores_that_share_a_files_root_keep_each_others_files(
    run_on_item, delta_root, tmp_path, operation, is_copy
):
    files_root, other = tmp_path / "bulk", tmp_path / "other"
    result = run_on_item(operation, files_root=files_root)
    if is_copy:
        shutil.copytree(delta_root, other)
    for value in (1, 2):
        run_on_item(operation, a=value, delta_root=other, files_root=files_root)
    gc(other, apply=True)
    delete_runs(other, PipelineManager.list_runs(other)["pipeline_run_id"], apply=True)
    assert result.artifacts("data")[0].read_content().startswith(b"v\n1\n")
    assert len([*files_root.glob("blobs/*/*"), *files_root.glob("files/*/*")]) == 1
    assert verify(delta_root).problems == verify(other).problems == []


def test_files_stay_while_a_registered_store_cannot_be_opened(run_on_item, delta_root, tmp_path):
    files_root, other = tmp_path / "bulk", tmp_path / "other"
    run_on_item(Inflate, delta_root=other, files_root=files_root)
    for value in (1, 2):
        run_on_item(Inflate, a=value, files_root=files_root)
    shutil.rmtree(other)
    report = gc(delta_root, apply=True)
    assert (report.content_bytes, report.shared_bytes) == (0, 1_100_004)
    Path(*report.unreadable_stores).unlink()
    assert gc(delta_root, apply=True).content_bytes == 1_100_004
