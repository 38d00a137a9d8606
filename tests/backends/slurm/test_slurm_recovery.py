"""Recovery of the `slurm` backend from failures of tasks, nodes, disks and the coordinator."""

import shutil
import signal
import subprocess
import sys
import time

import pytest
from polling import wait_until
from sample_operations import get_counts, get_names, read_numbers
from scripted_operations import (
    Scripted,
    ScriptedWithFile,
    build_environment,
    count_calls,
    wait_until_blocked,
)
from slurm_commands import (
    get_artifact_ids,
    get_jobs,
    get_task_states,
    run_as_admin,
    run_slurm,
)

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]
ITEMS = {"a": 1, "b": 2, "c": 3, "d": 4}
LOW_MEMORY = {"memory_gb": 0.25}
COORDINATOR_SCRIPT = """
import sys
from artisan_dagster import IngestData, PipelineManager
from scripted_operations import Scripted

delta_root, markers, *paths = sys.argv[1:]
with PipelineManager.create("test", delta_root, backend="slurm") as pipeline:
    data = pipeline.run(IngestData, inputs=paths).output("data")
    params = {"markers": markers, "actions": {"b": "wait", "d": "wait"}}
    pipeline.run(Scripted, {"data": data}, params, execution={"units_per_worker": 2})
"""
FILE_COORDINATOR_SCRIPT = """
import sys
from artisan_dagster import IngestData, PipelineManager
from scripted_operations import ScriptedWithFile

delta_root, options, *paths = sys.argv[1:]
with PipelineManager.create("test", delta_root, backend="slurm") as pipeline:
    data = pipeline.run(IngestData, inputs=paths).output("data")
    pipeline.run(ScriptedWithFile, {"data": data}, **eval(options))
"""


@pytest.fixture
def submit(new_pipeline, ingest, markers):
    def submit_step(actions, per_task=4, slurm=None, items=ITEMS, execution=None, **options):
        pipeline = new_pipeline(backend="slurm", slurm=slurm)
        return pipeline.submit(
            Scripted,
            {"data": ingest(pipeline, **items)},
            {"markers": str(markers), "actions": actions},
            execution={"units_per_worker": per_task} | (execution or {}),
            **options,
        )

    return submit_step


@pytest.fixture
def coordinator(delta_root, markers, write_items):
    """Yield a coordinator process and its job id, once a and c are finished and b and d block."""
    with subprocess.Popen(
        [sys.executable, "-c", COORDINATOR_SCRIPT, delta_root, markers, *write_items(**ITEMS)],
        env=build_environment(__file__),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until_blocked(markers, "b")
            yield process, wait_until_blocked(markers, "d")[1].partition("_")[0]
        finally:
            process.kill()


def get_job_values(result, key):
    return [job[key] for job in get_jobs(result)]


def test_after_oom_only_unfinished_units_rerun_with_more_memory(submit, markers):
    result = submit({"c": "allocate 300"}, resources=LOW_MEMORY).result()

    assert (result.success, read_numbers(result)) == (True, [2, 3, 4, 5])
    assert (get_job_values(result, "memory_mb"), get_job_values(result, "units")) == (
        [256, 512],
        [4, 2],
    )
    assert count_calls(markers) == {"a": 1, "b": 1, "c": 2, "d": 1}
    assert "ran out of memory" in result.metadata["slurm"]["ended_early"][0]["why"]
    rerun = submit({"c": "allocate 300"}).result()
    assert (get_counts(rerun), get_artifact_ids(rerun)) == ((0, 4, 0), get_artifact_ids(result))


def test_a_tool_that_runs_out_of_memory_is_retried_with_more(submit):
    result = submit({"b": "allocate-in-tool 300"}, resources=LOW_MEMORY).result()

    assert (result.success, get_job_values(result, "memory_mb")) == (True, [256, 512])


def test_an_item_that_needs_more_than_the_cap_fails_alone(submit):
    result = submit({"b": "allocate 500"}, resources=LOW_MEMORY | {"max_memory_gb": 0.375}).result()

    assert get_names(result) == ["a", "c", "d"]
    assert get_job_values(result, "memory_mb") == [256, 384, 384]
    assert "384 MB, which is the cap (resources.max_memory_gb)" in result.failures[0].error


def test_after_a_time_limit_unfinished_units_rerun_with_more_time(submit, markers):
    future = submit({"c": "wait"}, resources={"time_limit": "10", "max_time_limit": "15"})
    _, task = wait_until_blocked(markers, "c")

    run_as_admin("scontrol", "update", f"JobId={task}", "EndTime=now+1")
    wait_until(lambda: count_calls(markers)["c"] == 2)  # Slurm checks time limits every 30 s.
    (markers / "go").touch()

    result = future.result()
    assert (result.success, get_job_values(result, "minutes")) == (True, [10, 15])
    assert count_calls(markers) == {"a": 1, "b": 1, "c": 2, "d": 1}


def preempt_jobs():
    run_slurm(
        "sbatch", "--partition=urgent", "--cpus-per-task=8", "--output=/dev/null", "--wrap=true"
    )


def fail_node():
    run_as_admin("scontrol", "update", "NodeName=localhost", "State=DOWN", "Reason=test")
    run_as_admin("scontrol", "update", "NodeName=localhost", "State=RESUME")


@pytest.mark.parametrize(
    ("inject_failure", "state"), [(preempt_jobs, "PREEMPTED"), (fail_node, "NODE_FAIL")]
)
def test_after_a_lost_task_only_unfinished_units_rerun(submit, markers, inject_failure, state):
    future = submit({"c": "wait"})
    wait_until_blocked(markers, "c")

    inject_failure()
    wait_until(lambda: count_calls(markers)["c"] == 2, 120)
    (markers / "go").touch()

    result = future.result()
    assert (result.success, get_job_values(result, "memory_mb")) == (True, [4096, 4096])
    assert result.metadata["slurm"]["ended_early"][0]["state"] == state
    assert count_calls(markers) == {"a": 1, "b": 1, "c": 2, "d": 1}


def test_resubmission_stops_after_max_resubmits_without_progress(submit, markers):
    future = submit({"a": "wait"}, execution={"max_resubmits": 0})
    wait_until_blocked(markers, "a")

    preempt_jobs()

    result = future.result()
    assert (get_counts(result), len(get_jobs(result))) == ((4, 0, 4), 1)
    assert "execution.max_resubmits" in result.failures[0].error


@pytest.mark.parametrize("sacct", [True, False])
def test_the_cause_is_diagnosed_when_squeue_no_longer_lists_the_job(submit, shim, sacct):
    shim("squeue", '$REAL "$@" | grep -E "RUNNING|PENDING|COMPLETING" || true')
    if sacct:  # Accounting lags by seconds, while a real squeue lists an ended job for minutes.
        ended = "^[0-9]+_0[|](FAILED|CANCELLED|COMPLETED).*/staging/"
        shim("sacct", f'until $REAL "$@" | grep -E "{ended}"; do sleep 0.5; done')
    else:
        shim("sacct", "echo Slurm accounting storage is disabled >&2; exit 1")

    result = submit({"c": "allocate 300"}, resources=LOW_MEMORY).result()

    assert (result.success, get_job_values(result, "memory_mb")) == (True, [256, 512])
    assert (result.metadata["slurm"]["ended_early"][0]["state"] == "UNKNOWN") != sacct


def test_a_scheduler_outage_loses_no_results(submit, shim, markers):
    squeue = shim("squeue", f"touch {markers}/go; echo Socket timed out >&2; exit 1")

    result = submit({"b": "wait"}).result()

    squeue.unlink()
    assert (get_counts(result), len(get_jobs(result))) == ((4, 0, 0), 1)


def test_one_failed_task_fails_only_its_items(submit, markers):
    future = submit({"b": "wait"}, per_task=3)
    _, task = wait_until_blocked(markers, "b")

    run_slurm("scancel", task)

    result = future.result()
    assert (result.status, result.success, get_names(result)) == ("partial", False, ["a", "d"])
    assert [failure.item for failure in result.failures] == ["b", "c"]
    assert f"Slurm job {task} ended as CANCELLED" in result.failures[0].error
    assert "working on b" in result.failures[0].log


def test_a_task_cancelled_while_pending_fails_only_its_items(submit, markers):
    future = submit({"a": "wait"}, 2, {"result_wait_seconds": 1}, execution={"max_workers": 1})
    job = wait_until_blocked(markers, "a")[1].partition("_")[0]

    run_slurm("scancel", f"{job}_1")
    (markers / "go").touch()

    result = future.result()
    assert (result.status, get_names(result), len(get_jobs(result))) == ("partial", ["a", "b"], 1)
    assert f"Slurm job {job}_1 " in result.failures[0].error


@pytest.fixture
def slow_disk(shim, tmp_path):
    """Run a task in a copy of its directory, and copy back a truncated result log."""
    copy = tmp_path / "copy"
    python = shim(
        "slow-python",
        f'cp -r "$3" {copy}; {sys.executable} "$1" "$2" {copy} "$4"; echo all done\n'
        f'cp {copy}/0.began "$3"; head -c -5 {copy}/0.pack > "$3/0.pack"',
    )
    return str(python), copy


def test_a_result_that_appears_late_is_accepted(submit, slow_disk, delta_root):
    python, copy = slow_disk
    future = submit({}, slurm={"python": python})
    result_log = wait_until(lambda: next(delta_root.glob("staging/slurm/*/0.pack"), None))
    wait_until(lambda: not run_slurm("squeue", "--noheader"))
    time.sleep(3)
    assert not future.done

    shutil.copyfile(copy / "0.pack", result_log)

    result = future.result()
    assert (result.success, read_numbers(result), len(get_jobs(result))) == (True, [2, 3, 4, 5], 1)


def test_a_result_that_stays_partial_names_its_job_and_shows_its_log(submit, slow_disk):
    result = submit({}, slurm={"python": slow_disk[0], "result_wait_seconds": 1}).result()

    assert (result.success, get_names(result)) == (False, ["a", "b", "c"])
    (failure,) = result.failures
    assert f"Slurm job {get_jobs(result)[0]['job_id']}_0 completed, but its result" in failure.error
    assert "all done" in failure.log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_cancels_the_array(coordinator, number, read_table):
    process, job = coordinator

    process.send_signal(number)
    assert process.wait(30) in (-number, 128 + number)

    wait_until(lambda: get_task_states(job) == ["CANCELLED"] * 2, 20)
    assert read_table("executions").height == 2


@pytest.mark.parametrize("finishes_before_rerun", [False, True])
def test_a_rerun_reattaches_and_submits_nothing_twice(
    coordinator, submit, markers, finishes_before_rerun, delta_root, read_table
):
    process, job = coordinator
    process.kill()
    process.wait()
    if finishes_before_rerun:
        (markers / "go").touch()
        wait_until(lambda: get_task_states(job) == ["COMPLETED"] * 2)

    future = submit({"b": "wait", "d": "wait"}, items={"new": 0, **ITEMS})
    wait_until(lambda: count_calls(markers)["new"])
    (markers / "go").touch()

    result = future.result()
    assert (result.success, read_numbers(result)) == (True, [1, 2, 3, 4, 5])
    assert count_calls(markers) == dict.fromkeys(["new", *ITEMS], 1)
    assert (get_jobs(result)[0]["job_id"], get_job_values(result, "reattached")) == (
        job,
        [True, False],
    )
    assert read_table("executions")["unit_key"].is_unique().all()
    assert not list((delta_root / "staging" / "slurm").iterdir())


def test_a_rerun_with_other_params_does_not_reattach(coordinator, submit, markers):
    process, job = coordinator
    process.kill()
    process.wait()

    result = submit({}).result()

    assert (get_counts(result), get_job_values(result, "reattached")) == ((4, 0, 0), [False])
    assert get_task_states(job) == ["RUNNING"] * 2


def test_a_rerun_reuses_only_the_unchanged_items_of_an_earlier_array(coordinator, submit, markers):
    process, _ = coordinator
    process.kill()
    process.wait()
    (markers / "go").touch()

    result = submit({"b": "wait", "d": "wait"}, items=ITEMS | {"b": 20}).result()

    assert read_numbers(result) == [2, 21, 4, 5]
    assert (count_calls(markers)["d"], get_job_values(result, "units")[-1]) == (1, 1)


def test_a_rerun_resubmits_the_units_of_a_cancelled_array(coordinator, submit, markers):
    process, job = coordinator
    process.kill()
    run_slurm("scancel", job)
    wait_until(lambda: get_task_states(job) == ["CANCELLED"] * 2)
    (markers / "go").touch()

    result = submit({"b": "wait", "d": "wait"}).result()

    assert (result.success, count_calls(markers)) == (True, {"a": 1, "b": 2, "c": 1, "d": 2})


@pytest.fixture
def orphan(delta_root, markers, write_items, new_pipeline, ingest):
    """Kill a coordinator of a and b once `ready()`, and return a function that reruns its step."""
    (markers / "file").write_text("one")

    def orphan_array(actions, ready, **options):
        params = {"markers": str(markers), "file": str(markers / "file"), "actions": actions}
        arguments = [delta_root, repr({"params": params, **options}), *write_items(a=1, b=2)]
        command = [sys.executable, "-c", FILE_COORDINATOR_SCRIPT, *arguments]
        with subprocess.Popen(command, env=build_environment(__file__)) as process:
            try:
                wait_until(ready)
            finally:
                process.kill()
        pipeline = new_pipeline(backend="slurm")
        data = ingest(pipeline, a=1, b=2)
        return lambda: pipeline.submit(ScriptedWithFile, {"data": data}, params)

    return orphan_array


def test_an_uncacheable_result_of_a_reattached_array_is_rerun(orphan, markers):
    rerun = orphan({"b": "wait"}, (markers / "b.waiting").exists, execution={"max_workers": 1})
    (markers / "file").write_text("two")
    (markers / "go").touch()
    wait_until(lambda: not run_slurm("squeue", "--noheader"))
    (markers / "file").write_text("one")

    assert (read_numbers(rerun().result()), count_calls(markers)) == ([2, 3], {"a": 1, "b": 2})


def test_a_failure_of_a_reattached_array_is_rerun(orphan, markers):
    actions = {"a": "wait", "b": "raise-once"}
    rerun = orphan(actions, (markers / "a.waiting").exists, execution={"max_workers": 1})
    (markers / "go").touch()

    assert (read_numbers(rerun().result()), count_calls(markers)) == ([2, 3], {"a": 1, "b": 2})


def test_pending_reattached_tasks_with_different_resources_are_replaced(orphan, markers):
    rerun = orphan(
        {"a": "wait"},
        (markers / "a.waiting").exists,
        execution={"max_workers": 1, "units_per_worker": 1},
        resources={"cpus": 2},
    )

    future = rerun()
    wait_until(lambda: count_calls(markers)["b"], 30)
    (markers / "go").touch()

    result = future.result()
    assert (read_numbers(result), count_calls(markers)) == ([2, 3], {"a": 1, "b": 1})
    assert get_job_values(result, "reattached") == [True, False]
    assert "ended_early" not in result.metadata["slurm"]
