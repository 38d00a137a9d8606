"""Indexes the lines of a JSON Lines file by byte offset, without parsing them."""

import codecs
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from artisan_dagster.formats.json_rows.parser import is_json_lines

_SCAN_BYTES = 1 << 19  # Small enough to stay in the processor's cache.
_MAX_BLANK_LINE_BYTES = 64


class LineIndex(NamedTuple):
    """The number, offset and length of each line that is not blank."""

    lines: NDArray[np.int64]
    offsets: NDArray[np.int64]
    lengths: NDArray[np.int64]


@lru_cache(maxsize=4)
def build_line_index(path: Path, version: Any) -> LineIndex | None:
    """Index a file, or return None if it is not plain lines. `version` is for the cache key."""
    buffer = bytearray(_SCAN_BYTES)
    view = np.frombuffer(buffer, np.uint8)
    ends, maybe_blank, size = [], [], 0
    with open(path, "rb", buffering=0) as file:
        head = file.read(_SCAN_BYTES).removeprefix(codecs.BOM_UTF8)
        if not (head.lstrip().startswith(b"{") and is_json_lines(head)) or b"\0" in head:
            return None
        if b"\r" in head and b"\n" not in head:
            return None
        file.seek(0)
        while count := file.readinto(buffer):
            newlines = np.flatnonzero(view[:count] == ord("\n"))
            ends.append(newlines + size)
            # A line that ends with `}` is not blank, so only the other lines are read again.
            tails = view[np.maximum(newlines - 1, 0)], view[np.maximum(newlines - 2, 0)]
            maybe_blank.append((newlines < 2) | ((tails[0] != ord("}")) & (tails[1] != ord("}"))))
            size += count
        stops = np.concatenate([*ends, [size]])
        offsets = np.concatenate([[0], stops[:-1] + 1])
        lengths = stops - offsets
        non_blank = lengths > 0
        needs_check = np.concatenate([*maybe_blank, [True]]) | (lengths < 2)
        for index in np.flatnonzero(non_blank & needs_check & (lengths <= _MAX_BLANK_LINE_BYTES)):
            file.seek(offsets[index])
            non_blank[index] = bool(file.read(lengths[index]).strip())
    return LineIndex(np.flatnonzero(non_blank) + 1, offsets[non_blank], lengths[non_blank])
