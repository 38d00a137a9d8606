"""Finds pairs of similar rows: MinHash LSH selects candidates, and exact Jaccard similarity verifies them.

Signatures stay in memory, at one or two bytes per row and permutation. Shingles are spilled to a file,
and read back only for candidate pairs.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
import polars as pl

from artisan_dagster.rows.api.row_operator import Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.operators.native import shingles
from artisan_dagster.rows.operators.native.characters import compute_offsets, partition_by_size
from artisan_dagster.rows.operators.native.input_batches import iter_input_batches
from artisan_dagster.rows.operators.native.params import declare_enum, declare_param, declare_ratio
from artisan_dagster.rows.operators.native.shingles import TextHashes, compute_jaccard, mix_bits
from artisan_dagster.rows.operators.native.texts import get_row_text

PARAMS = {
    "threshold": declare_ratio(
        "Threshold",
        "The Jaccard similarity of two rows' shingles from which they are near-copies.",
        default=0.8,
        minimum=0.4,
        hint="One word changed in 50 gives about 0.8",
    ),
    "shingle": declare_enum(
        "Shingle", "Compare runs of words, or of characters.", ["word", "char"], default="word"
    ),
    "size": declare_param(
        "integer", "Shingle size", "Words or characters in a run.", default=5, minimum=1, maximum=64
    ),
    "ignore_punctuation": declare_param(
        "boolean", "Ignore punctuation", "Read punctuation and symbols as spaces.", default=False
    ),
    "permutations": declare_param(
        "integer",
        "Permutations",
        "The length of a signature. A longer one proposes fewer pairs in vain.",
        default=128,
        minimum=96,
        maximum=512,
        advanced=True,
    ),
}

MAX_MISS_RATE = 1e-3
"""Maximum probability that a pair exactly at `threshold` shares no band."""

PAIR_SCHEMA = pl.Schema({"earlier": pl.Int64, "later": pl.Int64, "similarity": pl.Float64})

PairSelector = Callable[[np.ndarray, np.ndarray], Iterable[tuple[np.ndarray, np.ndarray]]]
"""Selects candidate pairs from `(rows sorted by bucket, start index of each row's bucket)`."""

_SIGNATURE_CHUNK_SHINGLES = 1 << 17
_COMPARISON_CHUNK_SHINGLES = 1 << 18
_PREFILTER_CHUNK_PAIRS = 1 << 14


def compute_band_width(threshold: float, permutations: int) -> int:
    """Return the widest band that satisfies `MAX_MISS_RATE`. Wider bands yield fewer false positives."""
    widths = range(1, permutations + 1)
    return max(w for w in widths if (1 - threshold**w) ** (permutations // w) <= MAX_MISS_RATE)


class MinhashIndex:
    """The MinHash signatures and shingles of rows, addressed by their index in the input."""

    def __init__(self, ctx: RunContext, params: Params, file: BinaryIO) -> None:
        row_count, permutations = ctx.input_reader.num_rows, params["permutations"]
        self._ctx, self._file, self._threshold = ctx, file, params["threshold"]
        self._band_width = compute_band_width(self._threshold, permutations)
        self._factors = mix_bits(np.arange(permutations, dtype=np.uint64)).astype(np.uint32) | 1
        # Each band has at least 32 bits, so that accidental collisions are rare.
        self._signatures = np.zeros(
            (row_count, permutations), np.uint8 if self._band_width > 3 else np.uint16
        )
        self._counts, self._starts = np.zeros(row_count, np.int64), np.zeros(row_count, np.int64)

    @classmethod
    @contextmanager
    def from_input(
        cls, ctx: RunContext, params: Params, mask: np.ndarray
    ) -> Iterator[MinhashIndex]:
        """Index the rows for which `mask` is true."""
        column, start = params.get("column"), 0
        tokenize = (
            shingles.tokenize_words if params["shingle"] == "word" else shingles.tokenize_characters
        )
        with (ctx.tmp_dir / "shingles").open("w+b") as file:
            index = cls(ctx, params, file)
            for batch in iter_input_batches(ctx, [column] if column else ctx.content_columns):
                indices = np.flatnonzero(mask[start : start + batch.num_rows])
                text = get_row_text(batch, column, ctx.content_columns).gather(indices)
                rows = indices + start
                for block in tokenize(text, ignore_punctuation=params["ignore_punctuation"]):
                    block_rows, rows = np.split(rows, [len(block.counts)])
                    index._add_rows(block_rows, block.hash_shingles(params["size"]))
                start += batch.num_rows
            file.flush()
            yield index

    def _add_rows(self, rows: np.ndarray, shingle_hashes: TextHashes) -> None:
        non_empty = shingle_hashes.counts > 0
        rows, counts = rows[non_empty], shingle_hashes.counts[non_empty]
        offsets = compute_offsets(counts)
        self._counts[rows], self._starts[rows] = counts, self._file.tell() + 8 * offsets[:-1]
        self._file.write(shingle_hashes.hashes.data)
        values = shingle_hashes.hashes.astype(np.uint32)
        for span in partition_by_size(counts, _SIGNATURE_CHUNK_SHINGLES):
            part = values[offsets[span.start] : offsets[span.stop]]
            starts, permuted = offsets[span] - offsets[span.start], np.empty_like(part)
            minima = np.empty((len(self._factors), len(starts)), np.uint32)
            for factor, out in zip(self._factors, minima, strict=True):
                np.minimum.reduceat(np.multiply(part, factor, out=permuted), starts, out=out)
            # The high bits of a minimum are mostly zero, so keep the low bits.
            self._signatures[rows[span]] = (minima ^ minima >> 8).astype(self._signatures.dtype).T

    def find_similar_pairs(
        self, rows: np.ndarray, select_pairs: PairSelector, groups: np.ndarray | None = None
    ) -> pl.DataFrame:
        """Return the pairs that `select_pairs` selects from any band and that reach the threshold.

        The result has `PAIR_SCHEMA`. A bucket preserves the order of `rows`, and never spans `groups`.
        """
        rows, row_count = rows[self._counts[rows] > 0], len(self._counts)
        salt = np.zeros(len(rows), np.uint64) if groups is None else groups[rows].astype(np.uint64)
        candidates = np.empty(0, np.int64)
        for start in range(0, len(self._factors) - self._band_width + 1, self._band_width):
            self._ctx.check_cancel()
            band = self._signatures[:, start : start + self._band_width][rows]
            pair_codes = [
                left * row_count + right
                for left, right in select_pairs(*_group_into_buckets(rows, band, salt))
            ]
            unique_codes = pl.Series(np.concatenate([candidates[:0], *pair_codes])).unique()
            new = unique_codes.filter(
                ~unique_codes.is_in(pl.Series(candidates).implode())
            ).to_numpy()
            candidates = np.concatenate(
                [candidates, new[self._prefilter_pairs(*np.divmod(new, row_count))]]
            )
        earlier, later = np.divmod(np.sort(candidates), max(row_count, 1))
        pairs = pl.DataFrame(
            [earlier, later, self._compute_similarity(earlier, later)], PAIR_SCHEMA, orient="col"
        )
        return pairs.filter(pl.col("similarity") >= self._threshold)

    def _prefilter_pairs(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Flag the pairs whose agreement is not more than 4 standard deviations below the threshold."""
        expected = self._threshold * len(self._factors)
        min_agreement = expected - 4 * np.sqrt(expected * (1 - self._threshold)) - 1
        plausible = np.empty(len(left), bool)
        for start in range(0, len(left), _PREFILTER_CHUNK_PAIRS):
            self._ctx.check_cancel()
            span = slice(start, start + _PREFILTER_CHUNK_PAIRS)
            matches = self._signatures[left[span]] == self._signatures[right[span]]
            plausible[span] = matches.view(np.uint8).sum(axis=1, dtype=np.uint16) >= min_agreement
        return plausible

    def _compute_similarity(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        pairs, similarity = np.column_stack([left, right]), np.empty(len(left))
        sizes = self._counts[pairs]
        # A minimum pair size of 64 bounds the pairs per chunk, leaving 49 bits of each hash to compare.
        for span in partition_by_size(
            np.maximum(sizes.sum(axis=1), 64), _COMPARISON_CHUNK_SHINGLES
        ):
            self._ctx.check_cancel()
            similarity[span] = compute_jaccard(
                TextHashes(self._read_shingles(pairs[span].ravel()), sizes[span].ravel())
            )
        return similarity

    def _read_shingles(self, rows: np.ndarray) -> np.ndarray:
        # mmap would avoid these system calls, but every page that it touched would stay resident.
        lengths_and_offsets = (8 * self._counts[rows]).tolist(), self._starts[rows].tolist()
        parts = map(os.pread, [self._file.fileno()] * len(rows), *lengths_and_offsets, strict=True)
        return np.frombuffer(b"".join(parts), np.uint64)


def _group_into_buckets(
    rows: np.ndarray, band: np.ndarray, salt: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows whose `band` is not unique, sorted by bucket, and each one's bucket start."""
    keys = salt.copy()
    for values in band.T:
        keys *= np.uint64(0x9E3779B97F4A7C15)
        keys += values
    # The low bits hold the row's index, which makes an unstable sort stable.
    bits = np.uint64(len(rows).bit_length())
    keys = np.sort(mix_bits(keys) << bits | np.arange(len(rows), dtype=np.uint64))
    buckets, first = keys >> bits, np.ones(len(rows) + 1, bool)
    first[1:-1] = buckets[1:] != buckets[:-1]
    shared = np.flatnonzero(~(first[:-1] & first[1:]))
    starts = np.maximum.accumulate(np.where(first[shared], np.arange(len(shared)), 0))
    return rows[keys[shared] - (buckets[shared] << bits)], starts
