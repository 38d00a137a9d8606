"""An n-gram index of a benchmark's items, for measuring a text's overlap with them."""

import hashlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import polars as pl

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.operators.native.params import raise_invalid_param
from artisan_dagster.rows.operators.native.shingles import TextHashes, tokenize_words
from artisan_dagster.rows.operators.native.texts import flatten_text, get_text_columns
from artisan_dagster.rows.table.columns import get_user_columns, require_columns

MIN_SUBSTRING_WORDS = 8
"""Minimum word count for a substring match. A shorter item would match by chance, so it must
equal the entire text."""

_MAX_ITEMS_PER_GRAM = 20
"""Caps the items indexed per n-gram. A template shared by all items would make the join quadratic."""

_PREFILTER_BITS = 24


class Benchmark:
    """An index of the items that training rows must not contain. Ignores case and punctuation."""

    def __init__(self, items: pl.Series, n: int) -> None:
        self.items, self._n, self._sizes = items, n, {n}
        parts, start = [], 0
        for block in tokenize_words(items, ignore_punctuation=True):
            short_counts = block.counts[(block.counts >= MIN_SUBSTRING_WORDS) & (block.counts < n)]
            sizes = np.where(np.isin(block.counts, short_counts), block.counts, n)
            for size in {n, *short_counts.tolist()}:
                grams = block.hash_shingles(size)
                item_indices = grams.get_text_indices()
                has_size = sizes[item_indices] == size
                parts.append(
                    pl.DataFrame(
                        {"gram": grams.hashes[has_size], "item": item_indices[has_size] + start}
                    )
                )
                self._sizes.add(size)
            start += len(block.counts)
        item_grams = pl.concat(parts).unique().sort("item")
        item_grams = item_grams.filter(pl.int_range(pl.len()).over("gram") < _MAX_ITEMS_PER_GRAM)
        self._grams = item_grams.with_columns(item_gram_count=pl.len().over("item"))
        self._prefilter = np.zeros(1 << _PREFILTER_BITS, bool)
        self._prefilter[_compute_prefilter_slots(self._grams["gram"].to_numpy())] = True

    def compute_overlaps(self, texts: pl.Series) -> pl.DataFrame:
        """Return each text's `overlap` ratio and its best-matching `item`.

        `overlap` is the greater of two ratios: the text's n-grams that are in the benchmark, and one
        item's n-grams that are in the text.
        """
        matches = pl.concat(
            self._compute_block_overlaps(block)
            for block in tokenize_words(texts, ignore_punctuation=True)
        )
        return matches.with_columns(item=self.items.gather(matches["item"]))

    def _compute_block_overlaps(self, block: TextHashes) -> pl.DataFrame:
        hits = pl.concat(self._find_hits(block, size) for size in self._sizes)
        hits = hits.group_by("row", "gram", "is_full_size").len().join(self._grams, on="gram")
        full_size_hits = hits.filter("is_full_size").unique(["row", "gram"])
        hit_counts = full_size_hits.group_by("row").agg(pl.sum("len"))
        ratios = hits.group_by("row", "item").agg(ratio=pl.len() / pl.first("item_gram_count"))
        best = ratios.sort("ratio", "item", descending=[True, False]).unique("row", keep="first")
        rows = pl.DataFrame({"grams": np.maximum(block.counts - self._n + 1, 1)})
        rows = rows.with_columns(row=pl.int_range(pl.len()))
        for part in (hit_counts, best):
            rows = rows.join(part, on="row", how="left", maintain_order="left")
        return rows.select(
            "item", overlap=pl.max_horizontal(pl.col("len") / pl.col("grams"), "ratio", 0.0)
        )

    def _find_hits(self, block: TextHashes, size: int) -> pl.DataFrame:
        grams = block.hash_shingles(size)
        indices = np.flatnonzero(self._prefilter[_compute_prefilter_slots(grams.hashes)])
        rows = np.searchsorted(np.cumsum(grams.counts), indices, side="right")
        return pl.DataFrame({"row": rows, "gram": grams.hashes[indices]}).with_columns(
            is_full_size=size == self._n
        )


def _compute_prefilter_slots(hashes: np.ndarray) -> np.ndarray:
    return np.asarray(hashes >> np.uint64(64 - _PREFILTER_BITS)).view(np.int64)


def load_benchmark(path: str, column: str | None, n: int, sha256: str | None) -> Benchmark:
    """Load the benchmark at `path`. The index is cached by the file's SHA-256."""
    from artisan_dagster.rows.files.reading import require_file

    with require_file(path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if sha256 and sha256.lower() != digest:
        raise_invalid_param("sha256", f"{path} has changed: its SHA-256 is {digest}.")
    return _load_cached_benchmark(path, digest, column, n)


@lru_cache(maxsize=2)
def _load_cached_benchmark(path: str, digest: str, column: str | None, n: int) -> Benchmark:
    items = pl.concat([pl.Series(dtype=pl.String), *_read_items(path, column)])
    items = items.filter(items.str.contains(r"[\p{L}\p{N}]")).unique(maintain_order=True)
    if items.is_empty():
        raise OperatorError("benchmark_empty", f"The benchmark {path} contains no text.")
    return Benchmark(items, n)


def _read_items(path: str, column: str | None) -> Iterator[pl.Series]:
    from artisan_dagster.rows.files.reading import read_rows

    if path.lower().endswith(".txt"):
        try:
            yield pl.Series(Path(path).read_text("utf-8-sig").split("\n"))
        except UnicodeDecodeError as error:
            raise_invalid_param("benchmark", f"{path} is not UTF-8: {error}.")
        return
    for batch in read_rows(path):
        if batch.rows.num_rows:
            names = batch.rows.column_names
            try:
                require_columns(names, [column] if column else [])
                yield from map(
                    flatten_text, get_text_columns(batch.rows, column, get_user_columns(names))
                )
            except OperatorError as error:
                raise OperatorError(
                    error.code, f"In {path}: {error.message}", error.details
                ) from None
