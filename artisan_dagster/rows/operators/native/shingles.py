"""Splits texts into shingles (overlapping word or character n-grams), and hashes each to 64 bits.

Case, whitespace and Unicode composition are normalized. In scripts without spaces between words, each
character counts as a word.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from artisan_dagster.rows.operators.native import characters
from artisan_dagster.rows.operators.native.characters import TextBlock, compute_offsets
from artisan_dagster.rows.operators.native.texts import (
    collapse_whitespace,
    edit_where,
    has_non_ascii,
)

_UNSPACED_SCRIPTS = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_COMPOSABLE = r"[\p{M}\u1100-\u11ff]"
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply the SplitMix64 finalizer, a bijection on 64-bit integers."""
    values = values.copy()
    values += _GOLDEN_GAMMA
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    values ^= values >> np.uint64(31)
    return values


@dataclass(frozen=True)
class TextHashes:
    """The concatenated token or shingle `hashes` of several texts, and their `counts` per text."""

    hashes: np.ndarray
    counts: np.ndarray

    def get_text_indices(self) -> np.ndarray:
        """Return the index of the text that each hash belongs to."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def hash_shingles(self, size: int) -> TextHashes:
        """Hash each window of `size` tokens. A shorter text has one shingle, an empty text none."""
        padding = np.where(self.counts > 0, np.maximum(size - self.counts, 0), 0)
        tokens, lengths = self.hashes, self.counts + padding
        if padding.any():
            tokens = np.insert(tokens, np.repeat(np.cumsum(self.counts), padding), 0)
        counts, total = np.maximum(lengths - size + 1, 0), max(len(tokens) - size + 1, 0)
        rolled = tokens[:total].copy()
        for step in range(1, size):
            rolled *= _GOLDEN_GAMMA
            rolled += tokens[step : step + total]
        within_text = np.tile([True, False], len(counts))
        within_text = np.repeat(within_text, np.column_stack([counts, lengths - counts]).ravel())
        return TextHashes(mix_bits(rolled[within_text[:total]]), counts)


def tokenize_words(texts: pl.Series, *, ignore_punctuation: bool = False) -> Iterator[TextHashes]:
    """Yield the word hashes of `texts`, one block of texts at a time."""
    separators = r"[^\p{L}\p{N}\p{M}\x00-\x7f]" if ignore_punctuation else r"[\s&&[^\x00-\x7f]]"

    def normalize_separators(subset: pl.Series) -> pl.Series:
        return (
            _normalize_nfc(subset)
            .str.replace_all(separators, " ")
            .str.replace_all(_UNSPACED_SCRIPTS, " $0 ")
        )

    for block in characters.iter_blocks(
        edit_where(texts, has_non_ascii(texts), normalize_separators).str.to_lowercase()
    ):
        if ignore_punctuation:
            in_word = characters.is_ascii_alnum(block.data) | (block.data >= 0x80)
        else:
            in_word = characters.is_not_space(block.data)
        yield TextHashes(*characters.hash_words(block, in_word))


def tokenize_characters(
    texts: pl.Series, *, ignore_punctuation: bool = False
) -> Iterator[TextHashes]:
    """Yield the character hashes of `texts`, one block of texts at a time."""
    texts = _normalize_nfc(texts)
    if ignore_punctuation:
        texts = texts.str.replace_all(r"[^\p{L}\p{N}\p{M} ]", " ")
    for block in characters.iter_blocks(collapse_whitespace(texts).str.to_lowercase()):
        points = characters.decode_code_points(block.data).astype(np.uint64)
        yield TextHashes(mix_bits(points), block.count_flags(block.data & 0xC0 != 0x80))


def _normalize_nfc(texts: pl.Series) -> pl.Series:
    return edit_where(
        texts, texts.str.contains(_COMPOSABLE), lambda subset: subset.str.normalize("NFC")
    )


def count_distinct_hashes(text_hashes: TextHashes) -> np.ndarray:
    """Count the distinct hashes of each text."""
    return _count_flags_per_text(text_hashes, _sort_and_diff(_build_sort_keys(text_hashes)) != 0)


def compute_jaccard(text_hashes: TextHashes) -> np.ndarray:
    """Return the Jaccard similarity of texts 0 and 1, of texts 2 and 3, and so on."""
    pairs = TextHashes(text_hashes.hashes, text_hashes.counts[::2] + text_hashes.counts[1::2])
    sides = np.repeat(np.arange(len(text_hashes.counts), dtype=np.uint64) & 1, text_hashes.counts)
    diffs = _sort_and_diff(_build_sort_keys(pairs) & ~np.uint64(1) | sides)
    similarity: np.ndarray = _count_flags_per_text(pairs, diffs == 1) / _count_flags_per_text(
        pairs, diffs > 1
    )
    return similarity


def _build_sort_keys(text_hashes: TextHashes) -> np.ndarray:
    """Replace the high bits of each hash with its text's index, so that one sort covers all texts."""
    bits = np.uint64(max(len(text_hashes.counts), 1).bit_length())
    prefixes = np.arange(len(text_hashes.counts), dtype=np.uint64) << np.uint64(64) - bits
    keys = np.repeat(prefixes, text_hashes.counts)
    keys |= text_hashes.hashes >> bits
    return keys


def _sort_and_diff(keys: np.ndarray) -> np.ndarray:
    """Sort `keys` in place, and return the XOR of each key with its predecessor."""
    keys.sort()
    diffs = np.full_like(keys, 2)
    np.bitwise_xor(keys[1:], keys[:-1], out=diffs[1:])
    return diffs


def _count_flags_per_text(text_hashes: TextHashes, flags: np.ndarray) -> np.ndarray:
    return TextBlock(flags, compute_offsets(text_hashes.counts)).count_flags(flags)
