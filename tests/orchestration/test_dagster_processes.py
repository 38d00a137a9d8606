"""The multiprocess executor, re-execution, concurrent runs and termination."""

import signal
import subprocess
import sys

import dagster as dg
import psutil
import pytest
from dagster_samples import (
    build_collapsed_job,
    build_graph_job,
    build_job,
    build_reconstructable_job,
    build_run_config,
    build_screen_job,
    get_kept_values,
    get_metadata,
    screen,
)
from polling import wait_until
from repository import SUPPORT_DIRECTORY
from sample_operations import Add, get_counts

from artisan_dagster import IngestData


@pytest.mark.slow
def test_the_multiprocess_executor_gives_a_scripts_ids(tmp_path, items, instance, new_pipeline):
    result = dg.execute_job(
        build_reconstructable_job(build_screen_job, tmp_path, multiprocess=True), instance
    )
    assert result.success
    screen(script := new_pipeline(), items)
    assert [get_counts(step) for step in script[1:3]] == [(0, 3, 0)] * 2
    assert (
        script[3].record.outputs["passthrough"].stream_id == get_metadata(result, "keep")["stream"]
    )


@pytest.mark.slow
def test_a_collapsed_composite_takes_an_item_through_one_process(
    tmp_path, items, instance, read_table
):
    assert dg.execute_job(
        build_reconstructable_job(build_collapsed_job, tmp_path), instance
    ).success
    stored = [content.split()[2:] for content in read_table("contents")["content"]]
    assert sorted(map(len, stored)) == [0, 0, 0, 2, 2, 2]
    assert all(len(set(processes)) <= 1 for processes in stored)


@pytest.mark.slow
def test_a_graphs_inner_edges_cross_processes(tmp_path, items, instance, read_table):
    assert dg.execute_job(build_reconstructable_job(build_graph_job, tmp_path), instance).success
    stored = sorted(int(content.split()[1]) for content in read_table("contents")["content"])
    assert stored == [1, 2, 3, 4, 5]
    assert read_table("artifacts").filter(artifact_type="data").height == 6


@pytest.mark.slow
def test_reexecution_reads_the_failed_runs_streams(tmp_path, items, instance):
    job = build_reconstructable_job(build_screen_job, tmp_path)
    first = build_run_config(
        add={"params": {"amount": 10}}, score={"params": {"fail_on": [11, 12, 13]}}
    )
    run = dg.execute_job(job, instance, run_config=first)
    assert not run.success
    build_screen_job(tmp_path).execute_in_process(instance=instance)
    for run_config in (first, build_run_config()):
        options = dg.ReexecutionOptions.from_failure(run.run_id, instance)
        run = dg.execute_job(job, instance, run_config=run_config, reexecution_options=options)
    assert [event.step_key for event in run.get_step_success_events()] == ["p__score", "p__keep"]
    assert get_metadata(run, "keep")["first item"].records[0].data == {"v": "11"}


@pytest.mark.slow
def test_a_concurrent_run_does_not_change_a_runs_result(tmp_path, items):
    concurrent_results = []

    @dg.success_hook
    def start_concurrent_run(context):
        """After each step of the first run, a second run replaces the latest materializations."""
        other = build_run_config(add={"params": {"amount": 10}}, score={"params": {"factor": -1}})
        concurrent_results.append(
            get_kept_values(build_screen_job(tmp_path).execute_in_process(other))
        )

    job = build_job(
        lambda pipeline: screen(pipeline, items), tmp_path, hooks={start_concurrent_run}
    )
    assert (get_kept_values(job.execute_in_process()), concurrent_results) == ([3, 4], [[]] * 4)


def test_a_retry_runs_only_unfinished_items(tmp_path, items):
    (marker := tmp_path / "markers" / "c").parent.mkdir()
    marker.touch()

    class Clearing(dg.RetryPolicy):
        def calculate_delay(self, attempt_num):
            marker.unlink()
            return 0

    def add_with_failure(pipeline):
        data = pipeline.run(IngestData, [items]).output("data")
        params, serial = {"markers": str(marker.parent)}, {"max_workers": 1}
        pipeline.run(Add, data, params, execution=serial, failure_policy="fail_fast")

    result = build_job(add_with_failure, tmp_path, retry_policy=Clearing(1)).execute_in_process()
    assert get_metadata(result, "add")["summary"] == "succeeded: 3 items, 1 executed, 2 cached"


@pytest.mark.slow
def test_a_long_step_shows_progress_and_terminate_stops_its_workers(
    tmp_path, items, home, instance
):
    script = (
        "import sys, dagster as dg, dagster_samples as samples\n"
        "job = samples.build_reconstructable_job(samples.build_gated_job, sys.argv[1])\n"
        "dg.execute_job(job, dg.DagsterInstance.from_config(sys.argv[2]))\n"
    )
    path = f"import sys; sys.path[:0] = {[str(SUPPORT_DIRECTORY)]}\n"
    with subprocess.Popen([sys.executable, "-c", path + script, tmp_path, home]) as run:
        try:
            key = dg.AssetKey(["p", "step", "data"])
            wait_until(lambda: list(tmp_path.glob("*.pid")))
            observations = wait_until(lambda: instance.fetch_observations(key, 1).records)
            assert (
                observations[0].asset_observation.metadata["progress"].value == "0 of 3 items done"
            )
            workers = [psutil.Process(int(path.stem)) for path in tmp_path.glob("*.pid")]
            run.send_signal(signal.SIGTERM)
            assert not psutil.wait_procs(workers, timeout=5)[1]
            run.wait(30)
        finally:
            (tmp_path / "open").touch()
            run.kill()
    assert instance.get_runs()[0].is_finished and not instance.get_runs()[0].is_success
