"""Compares the names of two roles' items, to detect pairs that belong to different samples.

A key is the part of a name that identifies the sample. Keys are derived in several ways, and
those that overlap most between the roles are used. If none overlap, the names are unrelated.
"""

from collections.abc import Iterator

import polars as pl

_MIN_OVERLAP = 0.1
"""The fraction of keys that the roles must share. Less than this is taken as coincidence."""
_MIN_WORD_OVERLAP = 0.5
"""Higher, because unrelated names often share a single word."""
_MATE = r"^([^/]+)[._-]R{}(?:[._-][^/]*)?$"
_TOKEN = r"\p{N}+|\p{Lu}?\p{Ll}+|\p{L}+"
_WORD = r"[\p{L}\p{N}]+"

Keys = tuple[pl.Series, pl.Series]


def compare_names(left: pl.Series, right: pl.Series, pairs: pl.DataFrame) -> pl.Series | None:
    """Return whether the names of each pair match, or None if the names are unrelated.

    The columns `left` and `right` of `pairs` are indexes into the names `left` and `right`.
    """
    keys = derive_keys(left, right)
    if keys is None:
        return None
    left_keys, right_keys = keys
    one, other = pl.col("one"), pl.col("other")
    paired = pl.DataFrame(
        {"one": left_keys.gather(pairs["left"]), "other": right_keys.gather(pairs["right"])}
    )
    if (equal := paired["one"] == paired["other"]).all():
        return equal
    # `s2` matches `s2_rerun`, unless either has an exact match elsewhere.
    unmatched = ~one.is_in(right_keys.implode()) & ~other.is_in(left_keys.implode())
    extends = _extends_key(one, other) | _extends_key(other, one)
    return paired.select((one == other) | (unmatched & extends)).to_series()


def derive_keys(left: pl.Series, right: pl.Series) -> Keys | None:
    """Return a key for each name in `left` and in `right`, or None if the names are unrelated."""
    mate_keys = _extract_mate_keys(left, right)
    if mate_keys and _get_overlap(*mate_keys):
        return mate_keys
    # A prefix may differ by role, as in `fwd_a_R1` and `rev_a_R2`.
    return _find_overlapping_keys(left, right) or mate_keys


def find_first_unmatched(keys: pl.Series, other_keys: pl.Series) -> int | None:
    """Return the index of the first of `keys` that matches none of `other_keys`, if any."""
    spare = other_keys.filter(~other_keys.is_in(keys.implode())).to_frame("other")
    other = pl.col("other")
    for index in keys.is_in(other_keys.implode()).not_().arg_true():
        key = pl.col("key")
        pairs = spare.with_columns(key=pl.lit(keys[index]))
        if pairs.filter(_extends_key(key, other) | _extends_key(other, key)).is_empty():
            return int(index)
    return None


def _extends_key(key: pl.Expr, prefix: pl.Expr) -> pl.Expr:
    return key.str.starts_with(prefix) & key.str.strip_prefix(prefix).str.contains(r"^[\W_]")


def _extract_mate_keys(left: pl.Series, right: pl.Series) -> Keys | None:
    """If one role is all `R1` reads and the other all `R2`, return the text before that marker."""
    for mates in ("12", "21"):
        roles = list(zip((left, right), map(_MATE.format, mates), strict=True))
        if all(names.str.contains(pattern).all() for names, pattern in roles):
            one, other = (names.str.extract(pattern) for names, pattern in roles)
            # If names share a key, the text after the marker identifies the sample too.
            is_unique = one.n_unique() == left.n_unique() and other.n_unique() == right.n_unique()
            return (one, other) if is_unique else None
    return None


def _is_constant(left: pl.Series, right: pl.Series) -> bool:
    return left.n_unique() == right.n_unique() == 1


def _find_overlapping_keys(left: pl.Series, right: pl.Series) -> Keys | None:
    if _is_constant(left, right):
        return None
    best_keys, best_overlap = None, 0.0
    for keys in _iterate_keys(left, right):
        if (overlap := _get_overlap(*keys)) == 1:
            return keys
        if overlap > best_overlap:
            best_keys, best_overlap = keys, overlap
    if best_overlap >= _MIN_OVERLAP:
        return best_keys
    keys = _select_identifying_words(left, right)
    return keys if _get_overlap(*keys) > _MIN_WORD_OVERLAP else None


def _iterate_keys(left: pl.Series, right: pl.Series) -> Iterator[Keys]:
    yield left, right
    yield _remove_role_words(left, right)
    yield _strip_affixes(left), _strip_affixes(right)


def _get_overlap(left: pl.Series, right: pl.Series) -> float:
    left, right = left.unique(), right.unique()
    shared = left.is_in(right.implode()) & (left != "")
    return int(shared.sum()) / min(len(left), len(right))


def _split_words(names: pl.Series) -> pl.DataFrame:
    """Return a row for each word of each name: `index` and `word`."""
    words = names.str.extract_all(_WORD).to_frame("word").with_row_index()
    return words.explode("word").drop_nulls()


def _remove_role_words(left: pl.Series, right: pl.Series) -> Keys:
    """Remove the words that occur in every name of one role and in no name of the other."""

    def contains_word(names: pl.Series, word: str) -> pl.Series:
        return names.str.contains(rf"(?:^|[\W_]){word}(?:[\W_]|$)")

    def remove_words(names: pl.Series, others: pl.Series) -> pl.Series:
        text = "_" + names.str.replace_all(r"[\W_]+", "__") + "_"
        for word in names.head(1).str.extract_all(_WORD)[0]:
            if contains_word(names, word).all() and not contains_word(others, word).any():
                text = text.str.replace_all(f"_{word}_", "", literal=True)
        return text.str.strip_chars("_")

    return remove_words(left, right), remove_words(right, left)


def _strip_affixes(names: pl.Series) -> pl.Series:
    """Remove the leading and trailing tokens that all `names` share, letter case and zero padding."""
    tokens = names.str.replace_all(r"(^|\D)0+(\d)", "${1}${2}").str.extract_all(_TOKEN)
    lengths = tokens.list.len()
    limit, prefix_length, suffix_length = lengths.sort()[0] - 1, 0, 0
    while prefix_length < limit and tokens.list.get(prefix_length).n_unique() == 1:
        prefix_length += 1
    limit -= prefix_length
    while suffix_length < limit and tokens.list.get(-1 - suffix_length).n_unique() == 1:
        suffix_length += 1
    kept = pl.lit(tokens).list.slice(prefix_length, pl.lit(lengths - prefix_length - suffix_length))
    return pl.select(kept.list.join(" ").str.to_lowercase()).to_series()


def _select_identifying_words(left: pl.Series, right: pl.Series) -> Keys:
    """Key each name by its first word that occurs exactly once in each role, or else by itself."""
    word = pl.col("word")
    one, other = (
        _split_words(names).filter(word.is_unique() & ~word.str.contains(r"^\d{1,2}$"))
        for names in (left, right)
    )
    shared = one.join(other, on="word", maintain_order="left")
    for column in ("index", "index_right"):
        shared = shared.unique(column, keep="first", maintain_order=True)
    return (
        left.clone().scatter(shared["index"], shared["word"]),
        right.clone().scatter(shared["index_right"], shared["word"]),
    )
