"""Detects a row file that is modified during or between the passes over it."""

import os
from pathlib import Path
from typing import BinaryIO, override

from artisan_dagster.formats.errors import build_file_error
from artisan_dagster.formats.text_decoding import TextFile, WarningHandler


class VersionCheckedFile(TextFile):
    """A text file that raises `unreadable_file` if it has changed since this object was created."""

    def __init__(
        self,
        path: Path,
        name: str,
        block_bytes: int = 1 << 20,
        on_warning: WarningHandler | None = None,
    ) -> None:
        super().__init__(path, name, block_bytes, on_warning)
        self.path, self._version = path, get_file_version(path)
        # Freeing an allocation this large raises glibc's mmap threshold. Otherwise each chunk's
        # memory would be returned to the kernel and paged in again.
        bytes(16 * self.block_bytes)

    @override
    def _read_chunk(self, stream: BinaryIO) -> bytes:
        chunk = super()._read_chunk(stream)
        if get_file_version(self.path) != self._version:
            raise build_file_error(self.name, "changed while it was being read. Try again.")
        return chunk


def get_file_version(path: Path) -> tuple[int, ...]:
    """Return the `stat` fields that change when a file is rewritten or replaced."""
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
