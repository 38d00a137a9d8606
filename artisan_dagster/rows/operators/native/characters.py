"""Vectorized counts and hashes over the UTF-8 bytes of many texts, far faster than a regex."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl
import polars_hash
import pyarrow as pa

from artisan_dagster.rows.operators.native.texts import edit_where, has_non_ascii

BLOCK_BYTES = 1 << 20
"""Bytes of text per block: enough to amortize Python's overhead, and small enough for the CPU cache."""


def partition_by_size(sizes: np.ndarray, limit: int) -> Iterator[slice]:
    """Partition a sequence into consecutive slices whose `sizes` sum to about `limit`."""
    parts = (np.cumsum(sizes) - sizes) // limit
    boundaries = [*np.flatnonzero(np.diff(parts, prepend=-1)).tolist(), len(sizes)]
    return (slice(start, end) for start, end in pairwise(boundaries))


def compute_offsets(counts: np.ndarray) -> np.ndarray:
    """Return the start offset of each consecutive part, followed by the end offset of the last."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


@dataclass(frozen=True)
class TextBlock:
    """Concatenated UTF-8 texts. Text `i` is `data[offsets[i] : offsets[i + 1]]`."""

    data: np.ndarray
    offsets: np.ndarray

    def count_flags(self, flags: np.ndarray) -> np.ndarray:
        """Count each text's flagged bytes."""
        non_empty, counts = np.diff(self.offsets) > 0, np.zeros(len(self.offsets) - 1, np.int64)
        starts = self.offsets[:-1][non_empty]
        counts[non_empty] = np.add.reduceat(flags.view(np.uint8), starts, dtype=np.uint32)
        return counts

    def flag_word_starts(self, in_word: np.ndarray) -> np.ndarray:
        """Flag the first byte of each `in_word` run. Runs do not cross text boundaries."""
        first = in_word.copy()
        first[1:] &= ~in_word[:-1]
        edges = self.offsets[self.offsets < len(first)]
        first[edges] = in_word[edges]
        return first


def iter_blocks(texts: pl.Series) -> Iterator[TextBlock]:
    """Yield `texts` in order, treating null as empty. Empty input yields one empty block."""
    texts = texts.fill_null("")
    for span in [*partition_by_size(texts.str.len_bytes().to_numpy(), BLOCK_BYTES)] or [
        slice(0, 0)
    ]:
        array = texts[span].rechunk().to_arrow()
        offsets = np.frombuffer(array.buffers()[1], np.int64)[array.offset :][: len(array) + 1]
        data = np.frombuffer(array.buffers()[2], np.uint8)[offsets[0] : offsets[-1]]
        yield TextBlock(data, offsets - offsets[0])


def _is_in_range(data: np.ndarray, low: str, high: str) -> np.ndarray:
    # A byte below `low` wraps around, so one comparison checks both bounds.
    in_range: np.ndarray = data - np.uint8(ord(low)) <= ord(high) - ord(low)
    return in_range


def is_ascii_alnum(data: np.ndarray) -> np.ndarray:
    flags = _is_in_range(data | 32, "a", "z")
    flags |= _is_in_range(data, "0", "9")
    return flags


def is_not_space(data: np.ndarray) -> np.ndarray:
    flags = _is_in_range(data, "\t", "\r")
    flags |= _is_in_range(data, "\x1c", " ")
    return ~flags


def decode_code_points(data: np.ndarray) -> np.ndarray:
    return np.frombuffer(data.tobytes().decode().encode("utf-32-le"), "<u4")


def count_alnum_characters(texts: pl.Series) -> np.ndarray:
    """Count the characters for which `str.isalnum` holds."""

    def count_block(block: TextBlock) -> np.ndarray:
        flags = is_ascii_alnum(block.data)
        if block.data.max(initial=0) >= 0x80:
            non_ascii = decode_code_points(block.data[block.data >= 0x80])
            flags[block.data >= 0xC0] = np.strings.isalnum(non_ascii.view("<U1"))
        return block.count_flags(flags)

    return np.concatenate([count_block(block) for block in iter_blocks(texts)])


def count_words(texts: pl.Series) -> np.ndarray:
    """Count each text's words, as `str.split` would."""
    normalized = edit_where(
        texts, has_non_ascii(texts), lambda subset: subset.str.replace_all(r"[\s&&[^ ]]", " ")
    )
    return np.concatenate(
        [b.count_flags(b.flag_word_starts(is_not_space(b.data))) for b in iter_blocks(normalized)]
    )


def hash_words(block: TextBlock, in_word: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the XXH3 hash of each `in_word` run, and the number of runs in each text."""
    first = block.flag_word_starts(in_word)
    last = in_word.copy()
    last[:-1] &= ~in_word[1:] | first[1:]
    starts = np.flatnonzero(first)
    # In one zero-copy Arrow array, words alternate with the gaps between them.
    bounds = np.full(2 * len(starts) + 1, len(in_word), np.int64)
    bounds[:-1:2], bounds[1::2] = starts, np.flatnonzero(last) + 1
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(block.data)]
    words = pl.Series(pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers))
    return hash_texts(words.gather_every(2)), np.diff(np.searchsorted(starts, block.offsets))


def hash_texts(values: pl.Series) -> np.ndarray:
    """Return the XXH3 hash of each text. Polars' built-in hash is not stable across versions."""
    hashed = values.to_frame("value").select(polars_hash.col("value").nchash.xxh3_64())
    return hashed.to_series().to_numpy()
