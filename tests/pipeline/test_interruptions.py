"""Worker crashes and timeouts, cancellation, signals, a killed coordinator, and `resume`."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from polling import wait_until
from repository import build_python_path
from rerun_operations import AddAndScore, FailOnRequest, FailOnRequestIndependently, drain_call_log
from sample_operations import Add, Score, build_lower_bound, get_counts, get_names, read_numbers

from artisan_dagster import Filter, InputError, PipelineManager, Status, plan, verify

FOUR_ITEMS = {"a": 1, "b": 2, "c": 3, "d": 4}
ONE_WORKER = {"max_workers": 1}


@pytest.fixture
def inject_failures(tmp_path):
    """Write a failure mode for each item, and return the params with which `FailOnRequest` reads them."""

    def write_failure_modes(**failure_modes):
        for name, failure_mode in failure_modes.items():
            (tmp_path / name).write_text(failure_mode)
        return {"directory": str(tmp_path)}

    return write_failure_modes


def have_exited(pids):
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def wait_for_tool_pids(path):
    """Wait for a tool to start, and return the process ids of its parent and itself."""
    wait_until(path.exists)
    return list(map(int, path.read_text().split()))


@pytest.mark.parametrize(
    ("operation", "failure_mode", "error"),
    [
        (FailOnRequest, "segfault", "SIGSEGV"),
        (FailOnRequest, "exit", "EXIT(3)"),
        (FailOnRequest, "kill", "out of memory"),
        (FailOnRequest, "orphan", "SIGKILL"),
        (FailOnRequestIndependently, "segfault", "SIGSEGV"),
    ],
)
def test_a_worker_crash_fails_only_the_item_that_caused_it(
    pipeline, ingest, inject_failures, operation, failure_mode, error
):
    batch = {"artifacts_per_unit": 4 if operation.independent_items else 1}
    result = pipeline.run(
        operation, ingest(pipeline, **FOUR_ITEMS), inject_failures(c=failure_mode), execution=batch
    )
    (failure,) = result.failures
    assert (get_names(result), result.status, failure.item) == (
        ["a", "b", "d"],
        Status.PARTIAL,
        "c",
    )
    assert error in failure.error and "last output of c" in failure.log
    assert ("rerun_operations.py" in failure.log) == (failure_mode == "segfault")
    assert result.summary().startswith("partly failed")
    assert not pipeline.finalize()["overall_success"]


@pytest.mark.slow
@pytest.mark.parametrize("operation", [FailOnRequest, FailOnRequestIndependently])
def test_a_timeout_ends_the_item_and_its_tool(
    pipeline, ingest, inject_failures, tmp_path, operation
):
    limits = {"timeout_seconds": 1, "artifacts_per_unit": 3 if operation.independent_items else 1}
    result = pipeline.run(operation, ingest(pipeline), inject_failures(b="tool"), execution=limits)
    (failure,) = result.failures
    assert (get_names(result), failure.item) == (["a", "c"], "b")
    assert "Timed out after 1 s" in failure.error and "last output of b" in failure.log
    wait_until(lambda: have_exited(wait_for_tool_pids(tmp_path / "b.started")), 10)


def test_retries_are_counted_for_each_unit(pipeline, ingest, inject_failures, tmp_path):
    params = inject_failures(a="raise 2", b="exit 1", c="raise")
    result = pipeline.run(
        FailOnRequest, ingest(pipeline, **FOUR_ITEMS), params, execution={"retries": 2}
    )
    assert drain_call_log(tmp_path / "calls") == list("aaabbcccd")
    assert (get_names(result), get_counts(result), len(result.failures)) == (
        ["a", "b", "d"],
        (4, 0, 1),
        1,
    )


def test_skip_cache_executes_again(new_pipeline, ingest, inject_failures, tmp_path):
    first = new_pipeline()
    call = (FailOnRequest, ingest(first), inject_failures())
    first.run(*call)
    for rerun in (first.run(*call, skip_cache=True), new_pipeline(skip_cache=True).run(*call)):
        assert (get_counts(rerun), rerun.reasons) == ((3, 0, 0), ["skip_cache"])
    assert get_counts(first.run(*call)) == (0, 3, 0)
    assert drain_call_log(tmp_path / "calls") == list("aaabbbccc")


@pytest.mark.parametrize("preserve", [False, True])
def test_working_directories_remain_only_with_preserve_working(
    new_pipeline, ingest, tmp_path, preserve
):
    pipeline = new_pipeline(working_root=tmp_path / "working", preserve_working=preserve)
    pipeline.run(Add, ingest(pipeline), {"fail_on": [2]})
    kept = sorted(path.name for path in (tmp_path / "working").rglob("*") if path.is_file())
    assert kept == ["a.csv", "b.csv", "c.csv"] * preserve


def test_independent_branches_overlap(pipeline, ingest, inject_failures, tmp_path):
    params = inject_failures(a="wait", b="wait")
    left, right = (pipeline.submit(FailOnRequest, ingest(pipeline, **{n: 1}), params) for n in "ab")
    after = pipeline.submit(Add, [left.output("data"), right.output("data")])
    wait_until(lambda: len(list(tmp_path.glob("*.started"))) == 2)
    (tmp_path / "b").unlink()
    assert read_numbers(right.result()) == [2]
    assert (left.status, right.status, after.done) == ("running", "completed", False)
    with pytest.raises(TimeoutError):
        after.result(0.01)
    (tmp_path / "a").unlink()
    assert read_numbers(after.result()) == [3, 3]


def test_an_input_error_in_a_submitted_step_raises_and_fails_the_run(pipeline, ingest):
    data = ingest(pipeline)
    pipeline.submit(Score, data)
    kept = pipeline.submit(Filter, data, build_lower_bound(1, "w"))
    after = pipeline.submit(Add, kept.output("passthrough"))
    with pytest.raises(InputError, match="'w'"):
        kept.result()
    assert (kept.status, after.result().status) == ("failed", Status.SKIPPED)
    assert not pipeline.finalize()["overall_success"]


def test_cancel_stops_the_tools_and_keeps_finished_units(
    new_pipeline, ingest, inject_failures, tmp_path
):
    pipeline = new_pipeline()
    call = (FailOnRequest, ingest(pipeline), inject_failures(c="tool 1"))
    running = pipeline.submit(*call, execution=ONE_WORKER)
    pipeline.submit(Add, running.output("data"))
    pids = wait_for_tool_pids(tmp_path / "c.started")
    pipeline.cancel()
    summary = pipeline.finalize()
    assert [step["status"] for step in summary["steps"]] == ["succeeded", "cancelled", "cancelled"]
    assert summary["cancelled"] and not summary["overall_success"]
    wait_until(lambda: have_exited(pids), 10)
    rerun = new_pipeline().run(*call)
    assert (get_counts(rerun), rerun.reasons) == ((1, 2, 0), ["1 item left unfinished last time"])


def test_one_signal_cancels_every_pipeline_of_the_process(
    new_pipeline, ingest, inject_failures, tmp_path
):
    # A Dagster run in an earlier test may have left a SIGTERM handler that raises.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    params = inject_failures(a="wait", b="wait")
    for interrupted in (True, False):
        pipelines = [new_pipeline(name) for name in "ab"]
        for pipeline in pipelines:
            pipeline.submit(FailOnRequest, ingest(pipeline, **{pipeline.config.name: 1}), params)
        if interrupted:
            with pytest.raises(SystemExit, match="143"):
                signal.raise_signal(signal.SIGTERM)
        else:
            for name in "ab":
                (tmp_path / name).unlink()
        assert [pipeline.finalize()["cancelled"] for pipeline in pipelines] == [interrupted] * 2
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


FLOW = """
import signal
from artisan_dagster import IngestData
from rerun_operations import FailOnRequest
from sample_operations import Add

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.

def flow(pipeline):
    data = pipeline.run(IngestData, ["items"]).output("data")
    result = pipeline.run(FailOnRequest, data, {"directory": "."}, execution={"max_workers": 1})
    pipeline.run(Add, result.output("data"))
"""
SCRIPT = """
import flow, pathlib, signal, time
from artisan_dagster import IngestData, PipelineManager
from rerun_operations import FailOnRequest

with PipelineManager.create("flow", "delta") as pipeline:
    call = FailOnRequest, pipeline.run(IngestData, ["items"]).output("data"), {{"directory": "."}}
    {}
print("not interrupted")
"""


@pytest.fixture
def coordinator(tmp_path, write_items, monkeypatch):
    """Start `artisan run`, or a script, in a subprocess. `.flow` is the same pipeline function."""
    write_items(a=1, b=2, c=3)
    (tmp_path / "flow.py").write_text(FLOW)
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, "-m", "artisan_dagster.cli", "run", "flow.py:flow", "--store=delta"]
    variables, processes = os.environ | {"PYTHONPATH": build_python_path(__file__)}, []

    def start(script=None):
        arguments = [sys.executable, "-c", SCRIPT.format(script)] if script else command
        processes.append(
            subprocess.Popen(arguments, env=variables, stdout=subprocess.PIPE, text=True)
        )
        return processes[-1]

    exec(FLOW, namespace := {})
    start.flow = namespace["flow"]
    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow), signal.SIGKILL]
)
def test_a_signal_leaves_no_process_and_loses_no_finished_unit(
    coordinator, inject_failures, tmp_path, delta_root, new_pipeline, number
):
    inject_failures(c="child 1" if number == signal.SIGINT else "tool 1")
    process = coordinator()
    wait_for_tool_pids(tmp_path / "c.started")
    descendant_pids = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    process.send_signal(number)
    stdout = process.communicate(timeout=60)[0]
    wait_until(lambda: have_exited(descendant_pids), 10)
    actual = (process.returncode, PipelineManager.list_runs(delta_root)["status"][0])
    assert actual == ((-9, "unfinished") if number == signal.SIGKILL else (130, "cancelled"))
    assert ("was cancelled" in stdout) == (number != signal.SIGKILL)

    assert verify(delta_root).ok
    planned = plan(coordinator.flow, delta_root)[1]
    assert (planned.cached, planned.will_run) == (2, 1)
    coordinator.flow(rerun := new_pipeline("flow"))
    assert (read_numbers(rerun[-1]), drain_call_log(tmp_path / "calls")) == (
        [3, 4, 5],
        list("abcc"),
    )


@pytest.mark.parametrize(
    ("script", "number", "code"),
    [
        pytest.param("pipeline.run(*call)", signal.SIGINT, -signal.SIGINT, marks=pytest.mark.slow),
        ("pipeline.run(*call)", signal.SIGTERM, 143),
        pytest.param("pipeline.submit(*call)", signal.SIGTERM, 143, marks=pytest.mark.slow),
        ("pipeline.submit(*call); time.sleep(120)", signal.SIGINT, -signal.SIGINT),
        ("signal.signal(15, lambda *_: exit(7)); pipeline.run(*call)", signal.SIGTERM, 7),
    ],
)
def test_a_signal_ends_a_script_once_its_run_is_recorded(
    coordinator, inject_failures, tmp_path, delta_root, read_table, script, number, code
):
    inject_failures(a="wait")
    process = coordinator(script)
    wait_until((tmp_path / "a.started").exists)
    process.send_signal(number)
    assert (process.communicate(timeout=60)[0], process.returncode) == ("", code)
    assert sorted(read_table("steps")["status"]) == ["cancelled", "succeeded"]
    assert PipelineManager.list_runs(delta_root)["status"].to_list() == ["cancelled"]


def test_a_second_signal_ends_the_process(coordinator, inject_failures, tmp_path):
    inject_failures(a="wait")
    process = coordinator(
        "try: pipeline.run(*call)\n    finally: pathlib.Path('in_finally').touch(); time.sleep(120)"
    )
    for marker_name in ("a.started", "in_finally"):
        wait_until((tmp_path / marker_name).exists)
        process.send_signal(signal.SIGTERM)
    assert process.wait(30) == -signal.SIGTERM


@pytest.mark.parametrize("collapsed", [False, True])
def test_filter_sees_the_scores_of_a_resumed_run(new_pipeline, ingest, delta_root, collapsed):
    with new_pipeline() as first:
        if collapsed:
            first.run(AddAndScore, ingest(first), name="source")
        else:
            first.run(Score, first.run(Add, ingest(first), name="source").output("data"))
    with new_pipeline("other") as other:
        other.run(Score, first.output("source", "data"), {"factor": 100})

    with PipelineManager.resume(delta_root, name="test") as resumed:
        kept = resumed.run(Filter, resumed.output("source", "data"), build_lower_bound(2))
    assert (get_names(kept, "passthrough"), kept.step_number) == (["b", "c"], len(first))
    runs = PipelineManager.list_runs(delta_root).select("pipeline", "step_count", "status")
    assert runs.rows() == [("other", 1, "succeeded"), ("test", len(first) + 1, "succeeded")]
    assert verify(delta_root).ok


def test_resume_reports_an_unknown_run_or_pipeline(new_pipeline, ingest, delta_root):
    pipeline, other = new_pipeline(), new_pipeline("other")
    with pytest.raises(InputError, match="no run to resume"):
        PipelineManager.resume(delta_root)
    ingest(pipeline)
    ingest(other)
    run_id = pipeline.config.pipeline_run_id
    for arguments, message in [
        ({"name": "tset"}, "Did you mean 'test'"),
        ({"pipeline_run_id": "absent"}, run_id),
        ({"pipeline_run_id": run_id, "name": "other"}, "'other' has no run"),
    ]:
        with pytest.raises(InputError, match=message):
            PipelineManager.resume(delta_root, **arguments)
