"""Array submission by the `slurm` backend, and its diagnostics for a misconfigured cluster."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from polling import wait_until
from sample_operations import Add, OverItems, draft_item, get_counts, get_names
from scripted_operations import (
    Scripted,
    build_environment,
    count_calls,
    wait_until_blocked,
)
from slurm_commands import (
    create_ssh_resource,
    get_jobs,
    run_slurm,
)

from artisan_dagster import InputError, ResourceConfig, ToolSpec

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]
ARRAY_LIMIT = 5
ONE_UNIT_PER_TASK = {"units_per_worker": 1}


class WithTool(Add):
    name = "with_tool"
    tool: ToolSpec = ToolSpec(executable="custom-tool")


@pytest.fixture
def pipeline(new_pipeline):
    return new_pipeline(backend="slurm")


def build_items(count):
    return {f"i{number}": number for number in range(count)}


@pytest.mark.parametrize(
    "count", [1, ARRAY_LIMIT - 1, ARRAY_LIMIT, ARRAY_LIMIT + 1, 2 * ARRAY_LIMIT]
)
def test_each_task_runs_once_around_the_array_limit(pipeline, ingest, markers, count):
    inputs = {"data": ingest(pipeline, **build_items(count))}

    result = pipeline.run(Scripted, inputs, {"markers": str(markers)}, execution=ONE_UNIT_PER_TASK)

    assert get_names(result) == list(build_items(count))
    assert count_calls(markers) == dict.fromkeys(build_items(count), 1)
    sizes = [job["tasks"] for job in get_jobs(result)]
    assert (sum(sizes), len(sizes)) == (count, -(-count // ARRAY_LIMIT))


def test_a_step_with_nothing_to_do_submits_nothing(pipeline, ingest, shim):
    data = ingest(pipeline)
    pipeline.run(Add, {"data": data}, backend="local")
    empty_result = pipeline.run(Add, {"data": data}, {"fail_on": [1, 2, 3]}, backend="local")
    shim("sbatch", "exit 1")

    assert get_counts(pipeline.run(Add, {"data": data})) == (0, 3, 0)
    assert pipeline.run(Add, {"data": empty_result.output("data")}).status == "skipped"


def test_max_workers_holds_across_arrays(new_pipeline, ingest, markers):
    pipeline = new_pipeline(backend="slurm", slurm={"max_array_size": 3})
    params = {"markers": str(markers), "actions": dict.fromkeys(build_items(5), "overlap")}

    result = pipeline.run(
        Scripted,
        {"data": ingest(pipeline, **build_items(5))},
        params,
        execution=ONE_UNIT_PER_TASK | {"max_workers": 2},
    )

    spans = [list(map(float, path.read_text().split())) for path in markers.glob("*.span")]
    assert (len(spans), len(get_jobs(result))) == (5, 2)
    assert max(sum(a <= started_at < b for a, b in spans) for started_at, _ in spans) <= 2


def test_the_request_merges_the_resources_of_the_class_and_the_step(pipeline, ingest, markers):
    class WithResources(Scripted):
        name = "with_resources"
        resources: ResourceConfig = ResourceConfig(cpus=2, memory_gb=1.5, time_limit="00:07:00")

    future = pipeline.submit(
        WithResources,
        {"data": ingest(pipeline, a=1)},
        {"markers": str(markers), "actions": {"a": "wait"}},
        name="fold it",
        resources={"cpus": 3, "extra": {"comment": "$(x) 'y'", "partition": "urgent"}},
    )
    _, task = wait_until_blocked(markers, "a")
    requested = run_slurm("squeue", "-h", "-j", task, "-o", "%j|%C|%m|%l|%k|%P")
    (markers / "go").touch()

    assert requested == "test.fold it|3|1.50G|7:00|$(x) 'y'|urgent"
    assert future.result().success


def test_a_hidden_partition_gets_a_task_for_each_slot(pipeline, ingest):
    run_slurm("scontrol", "update", "PartitionName=urgent", "Hidden=YES")
    try:
        requested = {"time_limit": "00:05:00", "extra": {"partition": "urgent"}}
        result = pipeline.run(Add, ingest(pipeline), backend="slurm", resources=requested)
    finally:
        run_slurm("scontrol", "update", "PartitionName=urgent", "Hidden=NO")

    assert (result.success, get_jobs(result)[0]["tasks"]) == (True, 3)


@pytest.mark.parametrize(("partition", "minutes"), [("urgent", 5), ("main", 30)])
def test_the_resource_queue_supplies_the_defaults(
    new_pipeline, ingest, markers, partition, minutes
):
    resource = create_ssh_resource(
        partition=partition, time_limit=f"00:{minutes:02}:00", mem="512M", cpus=3
    )
    pipeline = new_pipeline(backend="slurm", slurm=resource)
    params = {"markers": str(markers), "actions": {"a": "wait"}}
    future = pipeline.submit(
        Scripted, {"data": ingest(pipeline, a=1)}, params, resources={"cpus": 1}
    )

    requested = run_slurm(
        "squeue", "-h", "-j", wait_until_blocked(markers, "a")[1], "-o", "%P|%l|%m|%C"
    )
    (markers / "go").touch()

    assert (requested, future.result().success) == (f"{partition}|{minutes}:00|512M|1", True)


@pytest.mark.parametrize(("resources", "memory"), [({}, "300M"), ({"memory_gb": 1}, "1G")])
def test_step_memory_overrides_the_queue_mem_per_cpu(
    new_pipeline, ingest, markers, resources, memory
):
    pipeline = new_pipeline(backend="slurm", slurm=create_ssh_resource(mem_per_cpu="300M", cpus=1))
    params = {"markers": str(markers), "actions": {"a": "wait"}}
    future = pipeline.submit(Scripted, {"data": ingest(pipeline, a=1)}, params, resources=resources)

    requested = run_slurm("squeue", "-h", "-j", wait_until_blocked(markers, "a")[1], "-o", "%m")
    (markers / "go").touch()

    assert (requested, future.result().success) == (memory, True)


def test_independent_branches_run_concurrently(pipeline, ingest, markers):
    params = {"markers": str(markers), "actions": {"a": "wait", "b": "wait"}}
    futures = [
        pipeline.submit(Scripted, {"data": ingest(pipeline, **{n: 1})}, params) for n in "ab"
    ]

    assert wait_until_blocked(markers, "a")[1] != wait_until_blocked(markers, "b")[1]
    (markers / "go").touch()
    assert all(future.result().success for future in futures)


def test_each_execution_names_its_job(pipeline, ingest, markers, read_table):
    inputs = {"data": ingest(pipeline, a=1, b=2)}
    result = pipeline.run(Scripted, inputs, {"markers": str(markers)}, execution=ONE_UNIT_PER_TASK)

    (job,) = get_jobs(result)
    rows = read_table("executions").sort("log").select("log", "metadata").rows()
    assert [(log, json.loads(metadata)["slurm_job"]) for log, metadata in rows] == [
        ("working on a\n", f"{job['job_id']}_0"),
        ("working on b\n", f"{job['job_id']}_1"),
    ]


def test_squeue_is_polled_at_most_once_a_second_for_all_tasks(pipeline, ingest, markers, shim):
    shim("squeue", f'echo >> {markers}/polls; exec $REAL "$@"')
    params = {"markers": str(markers), "actions": dict.fromkeys("abc", "wait")}
    started_at = time.monotonic()
    future = pipeline.submit(Scripted, {"data": ingest(pipeline)}, params)
    wait_until_blocked(markers, "c")
    time.sleep(2)
    (markers / "go").touch()

    assert future.result().success
    assert 1 <= len((markers / "polls").read_text()) <= time.monotonic() - started_at


def test_no_variable_of_the_caller_is_written_to_the_shared_disk(
    pipeline, ingest, markers, monkeypatch, delta_root
):
    monkeypatch.setenv("A_TOKEN", "not-for-the-disk")
    params = {"markers": str(markers), "actions": {"a": "wait"}}
    future = pipeline.submit(Scripted, {"data": ingest(pipeline, a=1)}, params)
    pid, _ = wait_until_blocked(markers, "a")

    (directory,) = (delta_root / "staging" / "slurm").iterdir()
    assert directory.stat().st_mode & 0o077 == 0
    assert not any(b"not-for-the-disk" in path.read_bytes() for path in directory.iterdir())
    assert b"A_TOKEN=not-for-the-disk" in Path(f"/proc/{pid}/environ").read_bytes()
    (markers / "go").touch()
    assert future.result().success


def test_code_that_a_node_cannot_import_is_sent_by_value(pipeline, ingest, tmp_path, monkeypatch):
    source = tmp_path / "only_here.py"
    source.write_text("def triple(value):\n    return 3 * value\n")
    monkeypatch.syspath_prepend(tmp_path)
    from only_here import triple

    class Triple(OverItems):
        name = "triple"

        def create_drafts(self, items):
            return [draft_item("tripled", triple(5))]

    source.unlink()
    inputs = {"data": ingest(pipeline, a=1)}

    assert pipeline.run(Triple, inputs).artifacts("data")[0].content == b"v\n15\n"
    assert get_counts(pipeline.run(Triple, inputs)) == (0, 1, 0)


def test_a_missing_tool_is_reported_before_anything_is_submitted(pipeline, ingest, shim, markers):
    shim("sbatch", f"touch {markers}/submitted")

    with pytest.raises(InputError, match="'custom-tool' is not on PATH"):
        pipeline.run(WithTool, {"data": ingest(pipeline)})
    assert not (markers / "submitted").exists()


def test_another_build_of_the_tool_on_the_node_is_rejected(new_pipeline, ingest, shim, tmp_path):
    shim("custom-tool", "echo one")
    (other := tmp_path / "custom-tool").write_text("#!/bin/sh\necho two\n")
    other.chmod(0o755)
    pipeline = new_pipeline(backend="slurm", slurm={"setup": [f"export PATH={tmp_path}:$PATH"]})

    result = pipeline.run(WithTool, {"data": ingest(pipeline, a=1)})

    assert "tool.executable on this node differs from the coordinator's" in result.metadata["error"]


def test_a_python_without_the_package_is_diagnosed(new_pipeline, ingest, shim):
    python = shim("bare-python", f'exec {sys.executable} -I -S "$@"')
    pipeline = new_pipeline(backend="slurm", slurm={"python": str(python)})

    result = pipeline.run(Add, {"data": ingest(pipeline)})

    assert result.status == "failed"
    assert f"Can the nodes run {python}" in result.metadata["error"]
    assert "No module named 'artisan_dagster'" in result.metadata["error"]


def test_another_version_of_a_library_is_diagnosed(new_pipeline, ingest, tmp_path):
    import tqdm

    class UsesLibrary(Add):
        name = "uses_library"

        def create_drafts(self, items):
            return super().create_drafts(list(tqdm.tqdm(items)))

    site = tmp_path / "site-packages"
    (site / "tqdm-0.1.dist-info").mkdir(parents=True)
    (site / "tqdm.py").touch()
    pipeline = new_pipeline(backend="slurm", slurm={"setup": [f"export PYTHONPATH={site}"]})

    result = pipeline.run(UsesLibrary, {"data": ingest(pipeline, a=1)})

    expected = f"tqdm is tqdm-0.1 on this node; expected tqdm-{tqdm.__version__}"
    assert expected in result.metadata["error"]


def test_a_missing_mount_is_diagnosed(pipeline, ingest, shim, delta_root):
    # The only node sees every directory, so redirect the job's log to a path that does not exist.
    shim("sbatch", 'exec $REAL "${@/#--output=/--output=/unmounted}"')

    result = pipeline.run(Add, {"data": ingest(pipeline)})

    assert f"Is {delta_root / 'staging'} mounted on the nodes?" in result.metadata["error"]
    assert result.duration_seconds < 30


def test_an_sbatch_error_is_reported(pipeline, ingest, delta_root):
    extra = {"extra": {"partition": "nowhere"}}

    result = pipeline.run(Add, {"data": ingest(pipeline)}, resources=extra)

    assert result.status == "failed"
    assert "invalid partition specified: nowhere" in result.metadata["error"]
    assert not list((delta_root / "staging" / "slurm").iterdir())


@pytest.mark.parametrize("backend", ["intra"], indirect=True)
def test_the_tasks_of_slurm_intra_end_with_their_coordinator(
    backend, write_items, delta_root, markers
):
    code = (
        "import sys; from artisan_dagster import IngestData, PipelineManager\n"
        "from scripted_operations import Scripted\n"
        "p = PipelineManager.create('p', sys.argv[1], backend='slurm_intra')\n"
        "data = p.run(IngestData, sys.argv[3:]).output('data')\n"
        "p.run(Scripted, data, {'markers': sys.argv[2], 'actions': {'a': 'wait'}})\n"
    )
    command = [sys.executable, "-c", code, delta_root, markers, *write_items(a=1)]
    with subprocess.Popen(command, env=build_environment(__file__)) as coordinator:
        try:
            wait_until_blocked(markers, "a")
            assert "p.scripted" in run_slurm("squeue", "--steps", "--format=%j")
        finally:
            coordinator.kill()

    wait_until(lambda: "p.scripted" not in run_slurm("squeue", "--steps", "--format=%j"), 20)


def test_slurm_intra_runs_steps_of_the_batch_job_that_it_is_in(tmp_path, delta_root, read_table):
    (tmp_path / "inside.py").write_text(
        "from artisan_dagster import PipelineManager\n"
        "from artisan_dagster.examples import DataGenerator, DataTransformer\n"
        f"with PipelineManager.create('p', {str(delta_root)!r}, backend='slurm_intra') as p:\n"
        "    datasets = p.run(DataGenerator, params={'count': 4}).output('datasets')\n"
        "    assert p.run(DataTransformer, {'dataset': datasets}).success\n"
    )
    options = ["--parsable", "--wait", "--ntasks=2", "--mem=2G", f"--chdir={tmp_path}"]

    job = run_slurm("sbatch", *options, f"--wrap={sys.executable} inside.py")

    steps = {json.loads(metadata)["slurm_job"] for metadata in read_table("executions")["metadata"]}
    assert steps == {f"{job}.{step}" for step in range(3)}
