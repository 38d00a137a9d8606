"""Expands paths, directories and globs, and creates a file reference for each file."""

import glob
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from artisan_dagster.artifacts.base import split_filename
from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.cache.file_hasher import FileHasher
from artisan_dagster.core import identity
from artisan_dagster.core.errors import InputError, MissingFileError, format_choices
from artisan_dagster.core.records import Record
from artisan_dagster.execution.directory_traversal import deduplicate_paths, expand_glob, list_files
from artisan_dagster.worker.lineage import set_occurrence


def expand_paths(patterns: Iterable[str], ignore: Sequence[Path] = ()) -> list[str]:
    """Return unique absolute paths, in the order of `patterns`.

    A directory expands recursively to its files, and a glob to its matches. Both are sorted, and omit
    hidden files and the directories in `ignore`. An existing path is never treated as a glob.
    """
    excluded = tuple(f"{directory}/" for directory in ignore)
    paths: list[str] = []
    for pattern in patterns:
        if not pattern:
            raise InputError("An empty string is not a path.")
        path = os.path.expanduser(pattern) if pattern[0] == "~" else pattern
        if os.path.isfile(path):
            paths.append(_make_absolute(path))
            continue
        if os.path.isdir(path):
            files, message = (
                list_files(_make_absolute(path), excluded),
                "The directory {} holds no files.",
            )
        elif glob.escape(path) != path:
            files, message = _list_glob_files(path, excluded), "The glob {} matches no files."
        elif os.path.exists(path):
            raise InputError(f"{_make_absolute(path)} is not a regular file.")
        else:
            files, message = [], "The path {} does not exist."
        if not files:
            raise MissingFileError(
                f"{message.format(_make_absolute(path))}{_suggest_sibling_paths(_make_absolute(path))}"
            )
        paths += files
    return list(dict.fromkeys(paths))


def _make_absolute(path: str) -> str:
    # `link/..` is not the directory that contains the link, so only the filesystem can resolve it.
    if ".." in path:
        return os.path.join(
            os.path.realpath(os.path.dirname(path)), os.path.basename(path)
        ).removesuffix("/")
    return os.path.abspath(path)


def _list_glob_files(pattern: str, excluded: tuple[str, ...]) -> list[str]:
    real_paths: dict[str, str] = {}
    paths, expanded_directory = [], False
    for match in map(_make_absolute, expand_glob(pattern, excluded)):
        if os.path.isdir(match):
            if "**" not in pattern:
                paths += list_files(match, excluded)
                expanded_directory = True
            continue
        directory = os.path.dirname(match)
        if directory not in real_paths:
            real_paths[directory] = f"{os.path.realpath(directory)}/"
        if not real_paths[directory].startswith(excluded):
            paths.append(match)
    return deduplicate_paths(paths) if expanded_directory else paths


def _suggest_sibling_paths(path: str) -> str:
    directory, name = os.path.split(path)
    if os.path.isdir(path) or not os.path.isdir(directory):
        return ""
    names = sorted(other for other in os.listdir(directory) if not other.startswith("."))
    return f" {format_choices(name, names[:2000], limit=8)}" if names else ""


def create_file_records(paths: Sequence[str], hasher: FileHasher, step_number: int) -> list[Record]:
    """Create a file reference per path. Files with equal names and bytes get occurrence numbers."""
    occurrences: dict[str, int] = {}
    records = []
    for path, (digest, size) in zip(paths, hasher.hash_files(paths), strict=True):
        if not path.isascii() and path.encode(errors="replace").decode() != path:
            raise InputError(f"The path {path!a} is not valid UTF-8. Rename it.")
        identity_fields = (ArtifactTypes.FILE_REF, *split_filename(path), digest)
        base_id = identity.compute_artifact_id(*identity_fields, None, None, (), 0)
        record = Record(base_id, *identity_fields, size, None, None, step_number, None, path)
        occurrence = occurrences[base_id] = occurrences.get(base_id, -1) + 1
        set_occurrence(record, occurrence)
        records.append(record)
    return records
