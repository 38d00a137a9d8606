"""Opens a file or bytes, with transparent gzip decompression."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, cast

from artisan_dagster.core.errors import InputError

ByteSource = bytes | str | os.PathLike[str]
"""A file's content, or its path."""

_GZIP_SIGNATURE = b"\x1f\x8b"


@contextmanager
def open_decompressed(source: ByteSource, name: str) -> Iterator[BinaryIO]:
    """Open `source` as a binary stream, decompressed if it is gzip. Errors call it `name`."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as stream:
        if not has_signature(stream, _GZIP_SIGNATURE):
            yield stream
            return
        try:
            with gzip.open(stream) as decompressed:
                yield cast(BinaryIO, decompressed)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{name} is a damaged gzip file: {error}.") from None


def has_signature(stream: BinaryIO, signature: bytes) -> bool:
    """Return whether a newly opened `stream` starts with `signature`, and rewind it."""
    head = stream.read(len(signature))
    stream.seek(0)
    return head == signature
