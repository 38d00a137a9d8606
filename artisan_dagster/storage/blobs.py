"""Content-addressed files, for content that is too large for a table."""

import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from artisan_dagster.artifacts.base import verify_file_hash
from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core import identity
from artisan_dagster.core.records import INLINE_LIMIT, Record

_FILE_TYPES = [ArtifactTypes.LARGE_FILE, ArtifactTypes.FILE_REF]

IN_FILE = (pl.col("size_bytes") > INLINE_LIMIT) | pl.col("artifact_type").is_in(_FILE_TYPES)
"""True for the rows of `artifacts` whose content is in a file, and not in `contents`."""


def is_in_file(record: Record) -> bool:
    return record.size_bytes > INLINE_LIMIT or record.artifact_type in _FILE_TYPES


class Blobs:
    """Files named by their content hash. Each is created atomically."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def get_path(self, content_hash: str) -> str:
        return f"{self.root}/{content_hash[:2]}/{content_hash}"

    def __iter__(self) -> Iterator[Path]:
        return self.root.glob("??/*")

    def add(self, record: Record) -> None:
        target = Path(self.get_path(record.content_hash))
        if target.exists() and target.stat().st_size == record.size_bytes:
            return
        target.unlink(missing_ok=True)  # An existing file has the wrong size.
        target.parent.mkdir(parents=True, exist_ok=True)
        if record.staged and record.path:
            try:
                # Link, not move: if `gc` deletes the blob, it is added again from the staged file.
                return os.link(record.path, target)
            except FileExistsError:
                return
            except OSError as error:
                if error.errno not in (errno.EXDEV, errno.EPERM):
                    raise
        partial = target.with_suffix(f".{os.urandom(6).hex()}.partial")
        try:
            with open(partial, "wb") as file:
                if record.path:
                    verify_file_hash(
                        record.path, identity.file_hash(record.path, file), record.content_hash
                    )
                    shutil.copymode(record.path, partial)
                else:
                    file.write(record.content or b"")
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)
