"""Adapts a task to its node, and validates the node's environment against the coordinator's."""

import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path

from artisan_dagster.backends.slurm.array_protocol import ArrayJobSpec, TaskFiles
from artisan_dagster.core import identity
from artisan_dagster.fingerprint.libraries import get_library_version
from artisan_dagster.worker.runner import Runner
from artisan_dagster.worker.task import LoadError, Task, get_file_state


def get_python_version() -> str:
    return "{}.{}".format(*sys.version_info)


def load_runner(spec: ArrayJobSpec, by_value: bool, files: TaskFiles, sandbox_root: Path) -> Runner:
    """Load a task of `spec`. Raise LoadError if this node's environment differs."""
    _validate_version("Python", get_python_version(), spec.versions["Python"])
    task: Task = pickle.loads(spec.tasks[by_value])
    sys.path[:0] = task.sys_path
    for name in spec.versions.keys() - {"Python"}:
        _validate_version(name, get_library_version(name) or "absent", spec.versions[name])
    if not task.files_root.parent.is_dir():
        raise LoadError(f"{task.files_root.parent} is missing. It must be on a shared mount.")
    watched, hashes = {}, dict(spec.files)
    for path, state in task.watched_files.items():
        watched[path] = get_file_state(path)
        if not watched[path]:
            raise LoadError(f"{path} is missing. Install it there, or put it on a shared mount.")
        # Device numbers differ between nodes. The other fields identify a shared file without I/O.
        if watched[path][1:] != state[1:] and identity.file_hash(path) != hashes[path]:
            raise LoadError(f"The content of {path} differs from the coordinator's.")
    task = replace(
        task,
        staging=files.directory,
        watched_files=watched,
        environ=dict(os.environ),
        sys_path=tuple(sys.path),
        cwd=task.cwd if os.path.isdir(task.cwd) else str(sandbox_root),
        working_root=Path(spec.working_root or sandbox_root.parent),
    )
    runner = Runner(task, sandbox_root, files.unit_log)

    def get_content_hash(path: Path) -> str | None:
        return hashes.get(str(path)) or (identity.file_hash(path) if path.is_file() else None)

    for invoker, expected in zip([runner.head, *runner.followers], spec.tooling, strict=True):
        invoker.operation.check_tooling()
        for kind, parts in invoker.operation.get_tooling_parts(get_content_hash).items():
            for label, value in parts.items():
                if value != expected[kind].get(label):
                    # The message omits both values, which may be environment variables.
                    raise LoadError(f"{kind}.{label} on this node differs from the coordinator's.")
    return runner


def _validate_version(name: str, actual: str, expected: str) -> None:
    if actual != expected:
        raise LoadError(
            f"Its Python environment ({sys.executable}) differs from the coordinator's: {name} is "
            f"{actual} on this node; expected {expected}. Use one environment, on a shared mount."
        )
