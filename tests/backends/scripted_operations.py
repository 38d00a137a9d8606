"""Operations that fail, crash or block on chosen items, and functions that observe them."""

import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path

from polling import wait_until
from repository import build_python_path
from sample_operations import OverItems, draft_item, read_number

from artisan_dagster import LocalEnvironmentSpec, run_command

ALLOCATE_SCRIPT = "import sys, time; buffer = b'x' * (int(sys.argv[1]) << 20); time.sleep(3)"


class Scripted(OverItems):
    """Add 1, and record the call in `markers`. `actions` maps item names to what they do first."""

    name = "scripted"
    markers: str
    actions: dict[str, str] = {}

    def create_drafts(self, items):
        for artifact in items:
            name = artifact.original_name
            with open(Path(self.markers, "calls"), "a") as file:
                print(name, file=file)
            print(f"working on {name}")
            self.run_action(name, *self.actions.get(name, "nothing").split())
        return [draft_item(i.original_name, read_number(i) + 1, parents=[i]) for i in items]

    def run_action(self, name, action, argument=""):
        if action == "raise" or (action == "raise-once" and count_calls(self.markers)[name] == 1):
            raise ValueError(f"{name} is bad")
        if action == "signal":
            os.kill(os.getpid(), signal.Signals[argument])
        if action == "allocate":
            buffer = b"x" * (int(argument) << 20)
            time.sleep(3)
            del buffer
        if action == "allocate-in-tool":
            run_command(LocalEnvironmentSpec(), [sys.executable, "-c", ALLOCATE_SCRIPT, argument])
        if action == "overlap":
            started_at = time.time()
            time.sleep(0.7)
            Path(self.markers, f"{name}.span").write_text(f"{started_at} {time.time()}")
        if action == "wait":
            task = "{}_{}".format(*map(os.getenv, ["SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"]))
            Path(self.markers, f"{name}.tmp").write_text(f"{os.getpid()} {task}")
            Path(self.markers, f"{name}.tmp").rename(Path(self.markers, f"{name}.waiting"))
            wait_until(Path(self.markers, "go").exists, timeout=120)


class ScriptedBatches(Scripted):
    name = "scripted_batches"
    independent_items = True


class ScriptedWithFile(Scripted):
    name = "scripted_with_file"
    file: Path


def count_calls(markers):
    path = Path(markers, "calls")
    return Counter(path.read_text().splitlines() if path.exists() else ())


def wait_until_blocked(markers, name):
    """Wait until the item `name` blocks, and return its process id and its Slurm task id."""
    wait_until((markers / f"{name}.waiting").exists)
    pid, task = (markers / f"{name}.waiting").read_text().split()
    return int(pid), task


def build_environment(test_file):
    """Return the environment for a Python subprocess that imports this module or `test_file`."""
    paths = [build_python_path(test_file), str(Path(__file__).parent)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
