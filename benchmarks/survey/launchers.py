"""Times a pipeline through each interface that can launch it."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx2
import psutil

from benchmarks.measurement import Meter
from benchmarks.survey.projects import Project, Trial, get_executable

JOBS_QUERY = "{ repositoriesOrError { ... on RepositoryConnection { nodes { jobs { name } } } } }"
LAUNCH_MUTATION = """mutation { launchRun(executionParams: {selector: {
    repositoryLocationName: "definitions.py", repositoryName: "__repository__", jobName: "survey"
}}) { __typename ... on LaunchRunSuccess { run { runId } } } }"""
STATUS_QUERY = '{ runOrError(runId: "%s") { ... on Run { status } } }'
PRINT_NODE_COUNT = "print(len(defs.get_repository_def().get_job('survey').nodes))"
PLAIN_ASSETS = """
import dagster as dg
assets = [dg.asset(name=f"a{n + 1}", deps=[f"a{n}"])(lambda: None) for n in range(%d)]
defs = dg.Definitions(assets, jobs=[dg.define_asset_job("survey")])
"""


def time_script(project: Project) -> Trial:
    return project.first_run


def time_rerun(project: Project) -> Trial:
    assert project.first_run
    return project.time_pipeline(sys.executable, "script.py")


def time_artisan_run(project: Project) -> Trial:
    return project.time_pipeline(get_executable("artisan"), "run", "flow.py:survey", store="cli")


def time_artisan_curate(project: Project) -> Trial:
    arguments = ("curate", "recipe.json", "in", "--out", "out.jsonl")
    return project.time_pipeline(get_executable("artisan"), *arguments, store="cli")


def time_job(project: Project, executor: str = "in_process_executor") -> Trial:
    arguments = ("job", "execute", "-f", "definitions.py", "-j", "survey")
    return project.time_pipeline(
        get_executable("dagster"), *arguments, store=executor, EXECUTOR=executor
    )


def time_multiprocess_job(project: Project) -> Trial:
    return time_job(project, "multiprocess_executor")


def time_code_location(project: Project) -> Trial:
    """Time loading the definitions. The baseline is the same number of plain Dagster assets."""
    meter, steps = project.time_command(
        sys.executable, "-c", f"from definitions import defs; {PRINT_NODE_COUNT}"
    )
    baseline, assets = project.time_command(
        sys.executable, "-c", PLAIN_ASSETS % (project.scenario.size + 3) + PRINT_NODE_COUNT
    )
    return Trial(meter, steps, baseline.seconds, assets)


def time_ui_launch(project: Project) -> Trial:
    """Launch the job through the GraphQL API of `dagster dev`, as its UI does, and wait for it."""
    with _start_dagster_dev(project) as client, Meter() as meter:
        run_id, status = _post_query(client, LAUNCH_MUTATION)["launchRun"]["run"]["runId"], None
        while status not in ("SUCCESS", "FAILURE"):
            time.sleep(0.2)
            status = _post_query(client, STATUS_QUERY % run_id)["runOrError"]["status"]
    if status != "SUCCESS":
        sys.exit(f"The launch failed:\n{(project.directory / 'dev.log').read_text()[-4000:]}")
    return project.build_trial(meter, "ui")


def _post_query(client: httpx2.Client, query: str) -> Any:
    return client.post("/graphql", json={"query": query}).raise_for_status().json()["data"]


@contextmanager
def _start_dagster_dev(project: Project) -> Iterator[httpx2.Client]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    command = [
        get_executable("dagster"),
        "dev",
        "-f",
        "definitions.py",
        "-h",
        "127.0.0.1",
        "-p",
        port,
    ]
    with open(log := project.directory / "dev.log", "w") as file:
        server = psutil.Popen(
            command, env=project.prepare_environment("ui"), stdout=file, stderr=subprocess.STDOUT
        )
    try:
        address, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 180
        with httpx2.Client(base_url=address, timeout=60, trust_env=False) as client:
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(httpx2.TransportError):
                    if "survey" in str(_post_query(client, JOBS_QUERY)):
                        break
                time.sleep(0.2)
            else:
                sys.exit(f"dagster dev did not load the job:\n{log.read_text()[-4000:]}")
            yield client
    finally:
        with suppress(psutil.NoSuchProcess):
            process_tree = [server, *server.children(recursive=True)]
            for process in process_tree:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(process_tree, timeout=2)
