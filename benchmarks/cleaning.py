"""The cleaning job of the row benchmarks, as recipe steps and in plain Python."""

import re

MIN_LENGTH, MAX_LENGTH, MIN_RATIO = 100, 5000, 0.55

STEPS = [
    {"operator": "normalize_whitespace@1"},
    {"operator": "length_band@1", "params": {"min_length": MIN_LENGTH, "max_length": MAX_LENGTH}},
    {"operator": "alnum_ratio@1", "params": {"min_ratio": MIN_RATIO}},
    {"operator": "dedup_exact@1"},
]

_NONSTANDARD_WHITESPACE = re.compile("[\t\x84\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufffc]")


def normalize_whitespace(text: str) -> str:
    return _NONSTANDARD_WHITESPACE.sub(" ", text).strip()


def passes_filters(text: str) -> bool:
    return (
        MIN_LENGTH <= len(text) <= MAX_LENGTH
        and sum(map(str.isalnum, text)) / len(text) >= MIN_RATIO
    )
