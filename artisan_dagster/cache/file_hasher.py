"""Content hashes of input files, path params and tools."""

import os
import stat
import time
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from artisan_dagster.core import identity
from artisan_dagster.core.errors import InputError, MissingFileError
from artisan_dagster.core.records import INLINE_LIMIT
from artisan_dagster.store.catalog import Catalog
from artisan_dagster.worker.task import get_file_state

_MIN_FILE_AGE_NS = 2_000_000_000
"""A newer file could change again within its timestamps' resolution, so its hash is not stored."""


class FileHasher:
    """Hashes files. A large file is read again only if its size, timestamps or inode changed.

    `new_hashes` maps file states to content hashes, to be committed to the `file_hashes` table.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.new_hashes: dict[str, str] = {}

    def hash_files(self, paths: Sequence[str]) -> list[tuple[str, int]]:
        """Return each file's content hash and size."""
        try:
            results = [_hash_if_small(path) for path in paths]
            large_file_states = {
                index: _hash_file_state(paths[index])
                for index, (digest, _) in enumerate(results)
                if not digest
            }
            states = pl.Series(list(large_file_states.values()), dtype=pl.String)
            stored_hashes = dict(
                self._catalog.find_rows("file_hashes", "file_state", states, "content_hash").rows()
            )
            for index, state in large_file_states.items():
                digest = stored_hashes.get(state) or self._hash_large_file(paths[index], state)
                results[index] = (digest, results[index][1])
        except FileNotFoundError as error:
            raise MissingFileError(f"The path {error.filename} does not exist.") from error
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
        return results

    def _hash_large_file(self, path: str, state: str) -> str:
        age_ns = time.time_ns() - os.stat(path).st_ctime_ns
        digest = identity.file_hash(path)
        if _hash_file_state(path) != state:
            raise InputError(
                f"{path} changed while it was being read. Run again once it is fully written."
            )
        if age_ns > _MIN_FILE_AGE_NS:
            self.new_hashes[state] = digest
        return digest


def _hash_file_state(path: str) -> str:
    return identity.compute_digest("file", os.fsencode(path), str(get_file_state(path)))


def _hash_if_small(path: str) -> tuple[str, int]:
    """Return the hash and size of `path`. The hash is empty if the size exceeds `INLINE_LIMIT`."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a regular file.")
        if status.st_size > INLINE_LIMIT:
            return "", status.st_size
        content = os.read(descriptor, status.st_size + 1)
        if len(content) != status.st_size:  # The file is growing, or this was a short read.
            content = Path(path).read_bytes()
        return identity.content_hash(content), len(content)
    finally:
        os.close(descriptor)
