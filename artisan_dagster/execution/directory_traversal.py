"""Walks directories and expands globs, following symlinks but visiting each directory once."""

import glob
import os
from collections import deque
from collections.abc import Iterable, Iterator

from artisan_dagster.core.errors import InputError


def list_files(root: str, excluded: tuple[str, ...] = ()) -> list[str]:
    """Return the non-hidden files below `root`, sorted by path component.

    `excluded` contains real directory paths with a trailing slash. A broken symlink is returned,
    so that reading it reports the error.
    """
    paths = [
        entry.path
        for _, entries in _walk_directories(root, excluded, ignore_errors=False)
        for entry in entries
        if _is_file_or_broken_link(entry)
    ]
    return sorted(paths, key=lambda path: path.replace("/", "\0"))


def expand_glob(pattern: str, excluded: tuple[str, ...] = ()) -> list[str]:
    """Return the sorted matches of `pattern`. Unlike `glob.glob`, `**` ends at a symlink cycle."""
    components = pattern.split("/")
    if "**" not in components:
        return sorted(glob.glob(pattern))
    index = components.index("**")
    prefix = "".join(f"{component}/" for component in components[:index])
    suffix = "/".join(components[index + 1 :]) if index + 1 < len(components) else "*"
    roots = deduplicate_paths(sorted(glob.glob(prefix))) if prefix else [""]
    matches = (
        match
        for root in roots
        for directory, _ in _walk_directories(root, excluded, ignore_errors=True)
        for match in expand_glob(os.path.join(glob.escape(directory), suffix.lstrip("/")), excluded)
    )
    return deduplicate_paths(sorted(matches))


def deduplicate_paths(paths: Iterable[str]) -> list[str]:
    """Keep one path per directory entry, preferring one with no symlink among its directories."""
    paths = list(dict.fromkeys(paths))
    directories = {os.path.dirname(path) for path in paths}
    real_paths = {directory: os.path.realpath(directory) for directory in directories}
    if len(set(real_paths.values())) == len(directories):
        return paths
    indirect = {path for path, real in real_paths.items() if os.path.abspath(path) != real}
    selected: dict[tuple[str, str], str] = {}
    for path in sorted(paths, key=lambda path: os.path.dirname(path) in indirect):
        directory, name = os.path.split(path)
        selected.setdefault((real_paths[directory], name), path)
    kept = set(selected.values())
    return [path for path in paths if path in kept]


def _is_file_or_broken_link(entry: os.DirEntry[str]) -> bool:
    if entry.is_symlink():
        return os.path.isfile(entry.path) or not os.path.exists(entry.path)
    return entry.is_file()


def _walk_directories(
    root: str, excluded: tuple[str, ...], *, ignore_errors: bool
) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """Yield each non-hidden directory below `root` once, with its non-hidden entries.

    Symlinks are followed last, so a directory is reached by its own path if it has one. A symlink
    to an ancestor of itself or of `root` is not followed.
    """
    real_root = _resolve_directory(root)
    queue, visited = deque([(root, real_root)]), set()
    while queue:
        directory, real_path = queue.popleft()
        if real_path in visited or real_path.startswith(excluded):
            continue
        visited.add(real_path)
        try:
            with os.scandir(directory or ".") as listing:
                entries = [entry for entry in listing if not entry.name.startswith(".")]
        except OSError as error:
            if ignore_errors:
                continue
            raise InputError(f"Cannot read the directory {directory}: {error.strerror}.") from error
        yield directory, entries
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.is_dir(follow_symlinks=False):
                queue.appendleft((os.path.join(directory, entry.name), f"{real_path}{entry.name}/"))
            elif entry.is_symlink() and os.path.isdir(entry.path):
                target = _resolve_directory(entry.path)
                if not (real_path.startswith(target) or real_root.startswith(target)):
                    queue.append((os.path.join(directory, entry.name), target))


def _resolve_directory(path: str) -> str:
    return os.path.join(os.path.realpath(path), "")
