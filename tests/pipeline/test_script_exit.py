"""A script that ends while submitted steps are unfinished."""

import signal
import subprocess
import sys

import pytest

from artisan_dagster import PipelineManager

SCRIPT = """
import atexit, os, sys, time
from pathlib import Path
from artisan_dagster import DataArtifact, IngestData, PipelineManager, operation

@operation
def generate(seconds: float = 0.2) -> str:
    Path("started").touch()
    time.sleep(seconds)
    return "abc"

@operation
def measure(data: DataArtifact) -> dict:
    return {"length": len(data.content)}

def submit_steps(**params):
    return pipeline.submit(measure, pipeline.submit(generate, params=params).output("data"))

def wait_until_started():
    while not Path("started").exists():
        time.sleep(0.01)

pipeline = PipelineManager.create("script", "delta")
"""


@pytest.fixture
def run_script(tmp_path):
    def run(ending):
        (tmp_path / "script.py").write_text(SCRIPT + ending)
        command = [sys.executable, "script.py"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


def get_run_status(delta_root):
    return PipelineManager.list_runs(delta_root).select("status", "step_count").row(0)


@pytest.mark.parametrize(
    ("ending", "exit_status"),
    [("submit_steps(); sys.exit(3)", 3), ("with pipeline: submit_steps(); sys.exit(0)", 0)],
)
@pytest.mark.slow
def test_sys_exit_waits_for_submitted_steps(run_script, delta_root, ending, exit_status):
    process = run_script(ending)
    assert (process.returncode, process.stderr) == (exit_status, "")
    assert get_run_status(delta_root) == ("succeeded", 2)


@pytest.mark.slow
def test_steps_finished_at_exit_are_cached(run_script, delta_root):
    process = run_script("submit_steps()")
    assert (process.returncode, process.stderr) == (0, "")
    assert get_run_status(delta_root) == ("succeeded", 2)
    assert run_script("print(submit_steps().result().cached_count)").stdout == "1\n"


def test_an_uncaught_exception_cancels_submitted_steps(run_script, delta_root):
    assert run_script("submit_steps(seconds=600); 1 / 0").returncode == 1
    assert get_run_status(delta_root) == ("cancelled", 2)


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGTERM]
)
def test_a_signal_at_exit_cancels_submitted_steps(run_script, delta_root, number):
    process = run_script(
        "import threading\n"
        "submit_steps(seconds=600)\n"
        f"threading.Thread(target=lambda: (wait_until_started(), os.kill(os.getpid(), {number:d}))).start()"
    )
    assert process.returncode == 128 + number
    assert get_run_status(delta_root) == ("cancelled", 2)


def test_an_unobserved_failure_sets_the_exit_status(run_script, tmp_path):
    process = run_script(
        "pipeline.submit(IngestData, ['absent.csv'])\n"
        "atexit.register(print, 'atexit')\n"
        "log = open('unclosed', 'w'); log.write('buffered')"
    )
    assert (process.returncode, process.stdout) == (1, "atexit\n")
    assert "absent.csv does not exist" in process.stderr
    assert (tmp_path / "unclosed").read_text() == "buffered"


@pytest.mark.slow
def test_a_handled_failure_leaves_the_exit_status(run_script):
    process = run_script(
        "try: pipeline.submit(IngestData, ['absent.csv']).result()\nexcept FileNotFoundError: pass"
    )
    assert process.returncode == 0
