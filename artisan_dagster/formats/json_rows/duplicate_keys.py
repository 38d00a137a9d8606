"""Detects duplicate JSON keys with different values, of which a parser would keep the last."""

import json
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np


def may_have_duplicate_keys(raw: bytes, values: list[dict[str, Any]]) -> bool:
    """Check cheaply whether `raw` may have more keys than the `values` parsed from it."""
    key_count = _count_keys(raw)
    with suppress(RecursionError):
        return key_count != sum(map(len, values)) and key_count != _count_keys(
            msgspec.json.encode(values)
        )
    return True


def find_duplicate_key(raw: bytes) -> str | None:
    """Return a key that has different values within one object, at any depth."""
    duplicates: list[str] = []

    def record_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(last := dict(pairs)) < len(pairs):
            duplicates.extend(key for key, value in pairs if repr(value) != repr(last[key]))
        return last

    with suppress(RecursionError):
        json.loads(raw.decode("utf-8-sig").strip(), object_pairs_hook=record_duplicates)
    return next(iter(duplicates), None)


def _count_keys(raw: bytes) -> int:
    """Count the colons that follow whitespace or an unescaped quote, as every key's colon does."""
    text = np.frombuffer(raw, np.uint8)
    index = np.flatnonzero(text[3:] == ord(":")) + 2
    spaced = (text[index] <= ord(" ")) & (
        (text[index - 1] <= ord(" ")) | (text[index - 1] == ord('"'))
    )
    escaped = (text[index - 1] == ord("\\")) & (text[index - 2] != ord("\\"))
    return int(np.count_nonzero(spaced | ((text[index] == ord('"')) & ~escaped)))
