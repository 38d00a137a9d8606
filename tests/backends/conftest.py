"""Fixtures for each backend, and for the test cluster of scripts/setup-slurm.sh."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from polling import wait_until
from slurm_commands import create_ssh_resource, run_slurm

CLUSTER_DIRECTORY = Path(os.environ.get("SLURM_TEST_DIR", "/var/tmp/artisan-dagster-slurm"))
SLURM_MODES = [pytest.param(mode, marks=pytest.mark.slurm) for mode in ("direct", "ssh", "intra")]


@pytest.fixture
def cluster(monkeypatch):
    """Point Slurm's commands at the test cluster only, and cancel its jobs afterwards."""
    message = "The test cluster is not running. Start it with scripts/setup-slurm.sh."
    if not (CLUSTER_DIRECTORY / "env").exists():
        pytest.fail(message, pytrace=False)
    for name in list(os.environ):
        if name.startswith(("SLURM_", "SBATCH_", "SALLOC_")):
            monkeypatch.delenv(name)
    for line in (CLUSTER_DIRECTORY / "env").read_text().splitlines():
        monkeypatch.setenv(*shlex.split(line)[1].split("=", 1))
    if subprocess.run(["scontrol", "ping"], capture_output=True).returncode:
        pytest.fail(message, pytrace=False)
    yield
    run_slurm("scancel", "--me")
    wait_until(lambda: not run_slurm("squeue", "--noheader"))


@pytest.fixture(params=["local", *SLURM_MODES])
def backend(request, monkeypatch):
    """Return the pipeline settings for each backend and Slurm submission mode."""
    if request.param == "local":
        return {"backend": "local"}
    request.getfixturevalue("cluster")
    if request.param == "ssh":
        return {"backend": "slurm", "slurm": create_ssh_resource()}
    if request.param == "intra":
        command = ["salloc", "--no-shell", "--ntasks=2"]
        stderr = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        monkeypatch.setenv("SLURM_JOB_ID", re.search(r"Granted job allocation (\d+)", stderr)[1])
        monkeypatch.setenv("SLURM_JOB_CPUS_PER_NODE", "2")
        return {"backend": "slurm_intra"}
    return {"backend": "slurm"}


@pytest.fixture
def shim(tmp_path, monkeypatch):
    """Shadow a command on PATH with a shell script, in which `$REAL` is the original command."""
    directory, path = tmp_path / "shims", os.environ["PATH"]
    directory.mkdir()
    monkeypatch.setenv("PATH", f"{directory}:{path}")

    def install_shim(name, body):
        real = f"$(PATH={shlex.quote(path)} command -v {name})"
        (directory / name).write_text(f"#!/bin/bash\nREAL={real}\n{body}\n")
        (directory / name).chmod(0o755)
        return directory / name

    return install_shim


@pytest.fixture
def markers(tmp_path, new_pipeline):
    """The directory in which `Scripted` records its calls.

    Blocked items are released before the pipelines close, so that a failed test ends promptly.
    """
    (tmp_path / "markers").mkdir()
    yield tmp_path / "markers"
    (tmp_path / "markers" / "go").touch()
