"""The temporary directory tree of one unit."""

import itertools
import os
import resource
import shutil
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path

from artisan_dagster.artifacts.base import Artifact, split_filename
from artisan_dagster.artifacts.builtin import ExecutionConfigArtifact
from artisan_dagster.artifacts.registry import load_artifact
from artisan_dagster.core.errors import StepError
from artisan_dagster.core.records import Record


def _has_child_process() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


class DirectoryTree:
    """A root with subdirectories, each of which is created on first use."""

    def __init__(self, parent_directory: Path) -> None:
        self.root = tempfile.mkdtemp(prefix="unit-", dir=parent_directory)
        self._renamed_roots = map(f"{self.root}-{{}}".format, itertools.count())
        self._identities = {"": self._stat_directory("")}
        self._child_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        self._threads = set(threading.enumerate())

    def _stat_directory(self, name: str) -> tuple[int, ...]:
        status = os.lstat(f"{self.root}/{name}")
        return status.st_ino, status.st_mode, status.st_uid, status.st_gid

    def get_directory(self, name: str) -> Path:
        path = f"{self.root}/{name}"
        if name not in self._identities:
            os.mkdir(path)
            self._identities[name] = self._stat_directory(name)
        return Path(path)

    def reset_tree(self) -> bool:
        """Empty and rename the tree. Return False if it cannot be safely reused.

        A process or thread that the unit started may outlive it with one of the directories open.
        """
        if (
            resource.getrusage(resource.RUSAGE_CHILDREN) != self._child_usage
            or _has_child_process()
            or not self._threads.issuperset(threading.enumerate())
        ):
            return False
        try:
            os.rename(self.root, new_root := next(self._renamed_roots))
            self.root = new_root
            if any(self._stat_directory(name) != known for name, known in self._identities.items()):
                return False
            for name in os.listdir(self.root):
                if name not in self._identities:
                    return False
                for entry in os.listdir(f"{self.root}/{name}"):
                    os.unlink(f"{self.root}/{name}/{entry}")
        except OSError:  # The unit removed part of the tree, or left a subdirectory.
            return False
        return True


class Sandbox:
    """A unit's empty directories. Call `release_tree` or `preserve_tree` when the unit ends.

    No path or file is reused, so neither a leftover file nor a path that one unit saved can affect
    another. Deleting a directory costs several times what a small unit does, so `release_tree`
    passes the emptied, renamed tree to the next sandbox that has the same `spare_trees`.
    """

    def __init__(self, parent_directory: Path, spare_trees: list[DirectoryTree]) -> None:
        self._parent_directory, self._spare_trees = parent_directory, spare_trees
        self._tree: DirectoryTree | None = None
        self._directories: dict[str, Path] = {}
        self._name_counts: dict[str, int] = {}
        self._has_ended = False

    def get_directory(self, name: str) -> Path:
        """Return the unit's directory `name`, which is empty on the first call."""
        if name not in self._directories:
            if self._has_ended:
                raise StepError(f"The {name} directory was requested after its unit had ended.")
            if not self._tree:
                spares = self._spare_trees
                self._tree = spares.pop() if spares else DirectoryTree(self._parent_directory)
            self._directories[name] = self._tree.get_directory(name)
        return self._directories[name]

    def materialize_input(
        self, artifact: Artifact, extension: str | None, referenced: Mapping[str, Record]
    ) -> Path:
        """Write an input under its filename, in a numbered subdirectory if that name is in use."""
        directory = self.get_directory("inputs")
        stem = split_filename(artifact._get_safe_filename())[0].casefold()
        if duplicate_count := self._name_counts.get(stem, 0):
            directory = directory / f".{duplicate_count}"
            directory.mkdir(exist_ok=True)
        self._name_counts[stem] = duplicate_count + 1
        path = artifact.materialize_to(directory, format=extension)
        if artifact.artifact_type == "config" and isinstance(artifact, ExecutionConfigArtifact):
            self._resolve_references(artifact, path, referenced)
        return path

    def _resolve_references(
        self, config: ExecutionConfigArtifact, path: Path, referenced: Mapping[str, Record]
    ) -> None:
        def materialize_reference(artifact_id: str) -> Path:
            if artifact_id not in referenced:
                raise StepError(
                    f"{config.filename} refers to {artifact_id!r}, which is not stored."
                )
            return self.materialize_input(load_artifact(referenced[artifact_id]), None, referenced)

        if config.get_artifact_references():
            path.write_bytes(config.resolve_references(materialize_reference))

    def list_outputs(self) -> list[Path]:
        """Return the files below the execute directory, sorted."""
        directory = self._directories.get("execute")
        return _list_files(directory) if directory else []

    def release_tree(self) -> None:
        """Delete the unit's files."""
        self._has_ended = True
        if self._tree and self._tree.reset_tree():
            self._spare_trees.append(self._tree)
        elif self._tree:
            shutil.rmtree(self._tree.root, ignore_errors=True)

    def preserve_tree(self, directory: Path, name: str) -> None:
        """Move the tree below `directory` for inspection, with `name` as its prefix."""
        directory.mkdir(parents=True, exist_ok=True)
        destination = tempfile.mkdtemp(prefix=f"{name}-", dir=directory)
        self._has_ended = True
        if self._tree:
            os.replace(self._tree.root, destination)


def _list_files(directory: Path) -> list[Path]:
    files: list[Path] = []
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.is_file():
            files.append(directory / entry.name)
        elif entry.is_dir(follow_symlinks=False):
            files += _list_files(directory / entry.name)
    return files
