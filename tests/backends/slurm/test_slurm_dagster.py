"""Dagster jobs whose steps run on the real Slurm."""

import signal
import subprocess
import sys

import dagster as dg
import pytest
from polling import wait_until
from sample_operations import Add, get_counts
from scripted_operations import (
    Scripted,
    build_environment,
    wait_until_blocked,
)
from slurm_commands import (
    create_ssh_resource,
    get_task_states,
    run_slurm,
)

from artisan_dagster import IngestData, SlurmCluster, build_definitions

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]


@pytest.fixture
def items(write_items):
    return write_items(a=1, b=2, c=3)[0].parent


def build_job(function, delta_root, **settings):
    defs = build_definitions(function, name="p", delta_root=delta_root, **settings)
    return defs.resolve_job_def("p")


def get_asset_metadata(result, step):
    (event,) = result.asset_materializations_for_node(f"p__{step}")
    return event.metadata


def build_branched_job(root):
    def define_branches(pipeline):
        for name in "ab":
            data = pipeline.run(IngestData, [f"{root}/items/{name}.csv"], name=f"read_{name}")
            params = {"markers": f"{root}/markers", "actions": {name: "wait"}}
            pipeline.run(Scripted, {"data": data.output("data")}, params, name=name)

    return build_job(define_branches, f"{root}/delta", backend="slurm")


@pytest.mark.parametrize(
    "create_cluster",
    [
        lambda: None,
        lambda: create_ssh_resource(partition="main"),
        lambda: SlurmCluster(
            resource=create_ssh_resource(), options={"comment": "x"}, setup=["true"]
        ),
    ],
    ids=["direct", "resource", "cluster"],
)
def test_a_job_runs_a_step_on_slurm(create_cluster, items, delta_root, new_pipeline, shim):
    def run_add(pipeline):
        data = pipeline.run(IngestData, [items]).output("data")
        return pipeline.run(Add, {"data": data}, execution={"max_workers": 1})

    if cluster := create_cluster():
        shim("sbatch", "exit 1")  # The SSH login has its own PATH.
    instance = dg.DagsterInstance.ephemeral()

    result = build_job(run_add, delta_root, backend="slurm", slurm=cluster).execute_in_process(
        instance=instance
    )

    (row,) = get_asset_metadata(result, "add")["slurm jobs"].records
    job = row.data["job_id"]
    assert run_slurm("squeue", "-h", "-t", "all", "-j", job, "-o", "%j") == "p.add"
    logged = [entry.user_message for entry in instance.all_logs(result.run_id)]
    assert f"Step 'add': submitted Slurm job {job}: 3 units in 1 task" in logged
    assert get_counts(run_add(new_pipeline())) == (0, 3, 0)


def test_the_launchpad_selects_the_backend_and_the_asset_shows_the_log(items, delta_root, markers):
    def run_allocation(pipeline):
        data = pipeline.run(IngestData, [items]).output("data")
        pipeline.run(
            Scripted, {"data": data}, {"markers": str(markers), "actions": {"b": "allocate 300"}}
        )

    launch = {
        "backend": "slurm",
        "resources": {"memory_gb": 0.25, "max_memory_gb": 0.25, "extra": {"comment": "x"}},
        "execution": {"units_per_worker": 1},
    }

    result = build_job(run_allocation, delta_root).execute_in_process(
        {"ops": {"p__scripted": {"config": launch}}}
    )

    metadata = get_asset_metadata(result, "scripted")
    assert (metadata["failed"].value, metadata["slurm jobs"].records[0].data["tasks"]) == (1, 3)
    assert "ran out of memory" in metadata["slurm tasks that ended early"].records[0].data["why"]
    assert "working on b" in metadata["slurm log"].value
    assert not all(check.passed for check in result.get_asset_check_evaluations())


def test_branches_run_concurrently_and_terminate_cancels_them(tmp_path, items, markers):
    script = (
        "import sys, dagster as dg\n"
        "job = dg.build_reconstructable_job(\n"
        "    'test_slurm_dagster', 'build_branched_job', (sys.argv[1],)\n"
        ")\n"
        "dg.execute_job(job, dg.DagsterInstance.get())\n"
    )
    (home := tmp_path / "home").mkdir()
    (home / "dagster.yaml").write_text("telemetry: {enabled: false}\n")
    variables = build_environment(__file__) | {"DAGSTER_HOME": str(home)}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], env=variables) as run:
        try:
            job_ids = [wait_until_blocked(markers, name)[1].partition("_")[0] for name in "ab"]
            run.send_signal(signal.SIGTERM)  # Dagster's Terminate sends this.
            wait_until(lambda: [get_task_states(job) for job in job_ids] == [["CANCELLED"]] * 2, 30)
            run.wait(30)
        finally:
            (markers / "go").touch()
            run.kill()
