"""Matches output names to a batch's inputs by the tokens that distinguish those inputs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

_TOKEN = re.compile(r"[^\W_]+")


def _tokenize(names: Iterable[str], max_counter: int) -> frozenset[str]:
    """Split `names` at separators.

    A number up to `max_counter` may be a loop counter, so it is qualified by the token before it:
    `sample_2` matches `trimmed_sample_2`, and does not match `part_2`.
    """
    return frozenset(
        f"{previous}_{token}" if token.isdecimal() and int(token) <= max_counter else token
        for name in names
        for previous, token in pairwise(["", *_TOKEN.findall(name)])
    )


def match_tokens(
    outputs: Sequence[Sequence[str]], candidates: Sequence[Sequence[str]]
) -> list[int | None]:
    """Return the index of each output's candidate, or None if that is ambiguous.

    Each output and candidate is a list of names. An output matches the only candidate that has all
    of the tokens that the output shares with any candidate.

    The operation itself may have added a token. So nothing matches if one candidate gets several
    outputs and another gets none. If one candidate's tokens are a subset of another's, as in `a`
    and `a_trimmed`, the matches must be one-to-one.
    """
    max_counter = max(len(outputs), len(candidates))
    candidate_tokens = [_tokenize(names, max_counter) for names in candidates]
    indexes_by_token: defaultdict[str, set[int]] = defaultdict(set)
    for index, tokens in enumerate(candidate_tokens):
        for token in tokens:
            indexes_by_token[token].add(index)

    def find_supersets(tokens: frozenset[str]) -> set[int]:
        index_sets = sorted((indexes_by_token[token] for token in tokens), key=len)
        return index_sets[0].intersection(*index_sets[1:]) if index_sets else set()

    matches: list[int | None] = []
    for names in outputs:
        shared = frozenset(filter(indexes_by_token.__contains__, _tokenize(names, max_counter)))
        indexes = find_supersets(shared)
        if len(indexes) > 1:
            indexes = {index for index in indexes if candidate_tokens[index] == shared}
        matches.append(indexes.pop() if len(indexes) == 1 else None)
    has_subsets = any(len(find_supersets(tokens)) > 1 for tokens in candidate_tokens)
    matched = [match for match in matches if match is not None]
    has_repeats, has_gaps = len(set(matched)) < len(matched), len(set(matched)) < len(candidates)
    is_ambiguous = (has_repeats or has_gaps) if has_subsets else (has_repeats and has_gaps)
    return [None] * len(matches) if is_ambiguous else matches
