"""Operations that log their calls, fail on request, or output large files."""

import ctypes
import errno
import os
import random
import signal
import subprocess
import time
from enum import StrEnum
from pathlib import Path

from polling import wait_until
from sample_operations import Add, OverItems, Score, Total, draft_item, read_number

from artisan_dagster import CompositeDefinition, DataArtifact, InputSpec, OutputSpec, run_command


def log_calls(call_log, items):
    with open(call_log, "a") as file:
        file.writelines(f"{artifact.original_name}\n" for artifact in items)


def drain_call_log(call_log):
    """Return the sorted names in `call_log`, and truncate it."""
    call_log = Path(call_log)
    names = call_log.read_text().split() if call_log.exists() else []
    call_log.write_text("")
    return sorted(names)


def snapshot_directory(directory):
    """Return the size and modification time of each path below `directory`."""
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in directory.rglob("*")}


class LoggedScore(Score):
    name = "logged_score"
    call_log: str

    def create_drafts(self, items):
        log_calls(self.call_log, items)
        return super().create_drafts(items)


class LoggedTotal(Total):
    name = "logged_total"
    call_log: str

    def create_drafts(self, items):
        log_calls(self.call_log, items)
        return super().create_drafts(items)


class FailOnRequest(OverItems):
    """Add 1, after the error that the file `<directory>/<name>` requests as `MODE [COUNT]`, if it exists.

    Calls are logged to `<directory>/calls`.
    """

    name = "fail_on_request"
    directory: str

    def create_drafts(self, items):
        directory = Path(self.directory)
        log_calls(directory / "calls", items)
        for artifact in items:
            request_file = directory / artifact.original_name
            if request_file.exists():
                print(f"last output of {artifact.original_name}")
                mode, _, remaining_count = request_file.read_text().partition(" ")
                if remaining_count:
                    request_file.write_text(f"{mode} {int(remaining_count) - 1}")
                if remaining_count != "0":
                    self.trigger_error(mode, request_file)
        return [draft_item(i.original_name, read_number(i) + 1, parents=[i]) for i in items]

    def trigger_error(self, mode, request_file):
        if mode in ("tool", "child"):
            script = ["sh", "-c", 'echo $PPID $$ > "$0.tmp"; mv "$0.tmp" "$0"; exec sleep 120']
            start = run_command if mode == "tool" else lambda _, cmd: subprocess.run(cmd)
            start(self.environments.current(), [*script, f"{request_file}.started"])
        elif mode == "wait":
            Path(f"{request_file}.started").touch()
            wait_until(lambda: not request_file.exists())
        elif mode == "segfault":
            ctypes.string_at(0)
        elif mode == "exit":
            os._exit(3)
        elif mode == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif mode == "orphan":  # As when a data loader's parent runs out of memory.
            if os.fork():
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600)
            os._exit(0)
        elif mode == "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(request_file))
        else:
            raise ValueError(mode)


class FailOnRequestIndependently(FailOnRequest):
    name = "fail_on_request_independently"
    independent_items = True


class Inflate(OverItems):
    """Pad each item with `size` bytes that do not compress."""

    name = "inflate"
    size: int = 1_100_000
    salt: int = 0

    def create_drafts(self, items):
        return [
            DataArtifact.draft(
                i.content + random.Random(f"{read_number(i)} {self.salt}").randbytes(self.size),
                i.filename,
                parents=[i],
            )
            for i in items
        ]


class AddAndScore(CompositeDefinition):
    name = "add_and_score"

    class InputRole(StrEnum):
        data = "data"

    inputs = {"data": InputSpec(artifact_type="data")}

    class OutputRole(StrEnum):
        data = "data"
        metrics = "metrics"

    outputs = {
        "data": OutputSpec(artifact_type="data"),
        "metrics": OutputSpec(artifact_type="metric"),
    }

    def compose(self, ctx):
        hidden = ctx.run(Add, {"data": ctx.input("data")}, {"amount": 10}).output("data")
        data = ctx.run(Add, {"data": hidden}, {"amount": -9}, name="back").output("data")
        ctx.output("data", data)
        ctx.output("metrics", ctx.run(Score, {"data": data}).output("metrics"))
