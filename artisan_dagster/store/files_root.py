"""The layout of a `files_root`, which several stores may share, and its registry of stores."""

from pathlib import Path

from artisan_dagster.storage.locks import FileLock
from artisan_dagster.store.layout import Layout

REGISTRY = ".stores"
REGISTRY_LOCK = ".lock"
FILES = "files"
DETACHED_SUFFIX = ".detached"
"""Marks the `files_dir` directories of units whose results may be staged outside `gc`'s view."""


def get_store_key(layout: Layout) -> str:
    """Return a name that survives renaming the store's directory, and that a copy does not share."""
    return f"{layout.read_marker().get('id')}-{layout.root.stat().st_ino}"


def register_store(layout: Layout, files_root: Path) -> None:
    """Record in an external `files_root` that the store at `layout` keeps files there."""
    if files_root == layout.root:
        return
    entry = files_root / REGISTRY / get_store_key(layout)
    if entry.exists() and entry.read_bytes() == bytes(layout.root):
        return
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_name(REGISTRY_LOCK)):
        temporary = entry.with_name(".new")
        temporary.write_bytes(bytes(layout.root))
        temporary.replace(entry)


def prepare_files_directory(
    layout: Layout, files_root: Path, spec_digest: str, *, detached: bool
) -> Path:
    """Return the parent of one step's `files_dir` directories. Its name identifies their owner."""
    (files_root / FILES).mkdir(parents=True, exist_ok=True)
    suffix = DETACHED_SUFFIX if detached else ""
    return files_root / FILES / f"{get_store_key(layout)}.{spec_digest}{suffix}"
