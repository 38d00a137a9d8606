"""Result logs: the staged, append-only files that hold a chunk's results.

A log is a sequence of frames, one for each unit, appended when the unit ends. A frame has a length
and a checksum, so a reader of a truncated log gets only its complete frames. A unit with more than
`_FRAME_RECORDS` outputs has several frames, all but the last marked as continued.
"""

import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from msgspec import msgpack
from msgspec.structs import replace

from artisan_dagster.core.identity import checksum
from artisan_dagster.core.records import UnitResult

SUFFIX = ".pack"
_HEADER = struct.Struct("<QQ?")
_FRAME_RECORDS = 10_000
_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(UnitResult).decode


def append_result(file: BinaryIO, result: UnitResult) -> int:
    """Append `result` and return its byte count. In an unbuffered `file` it survives a crash."""
    if len(result.records) <= _FRAME_RECORDS:
        return _append_frame(file, result, False)
    size = 0
    for end in range(_FRAME_RECORDS, len(result.records) + _FRAME_RECORDS, _FRAME_RECORDS):
        part = slice(end - _FRAME_RECORDS, end)
        frame = replace(result, ports=result.ports[part], records=result.records[part])
        size += _append_frame(file, frame, end < len(result.records))
    return size


def _append_frame(file: BinaryIO, result: UnitResult, continued: bool) -> int:
    body = _encode(result)
    frame = _HEADER.pack(len(body), checksum(body), continued) + body
    written = file.write(frame)
    while written < len(frame):  # On a nearly full disk, a short write precedes the error.
        written += file.write(frame[written:])
    return written


def read_results(path: Path) -> list[UnitResult]:
    return [result for result, _ in iter_results(path, 0)]


def iter_results(path: Path, offset: int) -> Iterator[tuple[UnitResult, int]]:
    """Yield each complete result from the byte `offset` on, with the offset at which it ends."""
    partial: UnitResult | None = None
    with open(path, "rb") as file:
        length = os.fstat(file.fileno()).st_size
        remaining_bytes = length - file.seek(offset)
        while remaining_bytes >= _HEADER.size:
            size, expected_checksum, continued = _HEADER.unpack(file.read(_HEADER.size))
            remaining_bytes -= _HEADER.size + size
            if remaining_bytes < 0 or checksum(body := file.read(size)) != expected_checksum:
                break
            result = _decode(body)
            if partial or continued:
                _intern_strings(result)
            if partial:
                partial.ports += result.ports
                partial.records += result.records
                result = partial
            partial = result if continued else None
            if not continued:
                yield result, length - remaining_bytes


def _intern_strings(result: UnitResult) -> None:
    result.ports = list(map(sys.intern, result.ports))
    for record in result.records:
        record.artifact_type = sys.intern(record.artifact_type)
        record.extension = sys.intern(record.extension)
