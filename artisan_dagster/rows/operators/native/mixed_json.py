"""Reads and edits mixed-type JSON fields, which are stored as strings.

In such a field, a string that is valid JSON encodes that value: a turn's list of parts, or the string
"42" with its quotes. These strings are rare, and only they are processed one at a time in Python.
"""

from collections.abc import Callable
from typing import Any

import polars as pl

from artisan_dagster.formats.json_marks import decode_json_text, encode_json_text

TEXT_FIELDS = ("content", "value", "text")
"""The fields that may contain a chat turn's text."""

SeriesTransform = Callable[[pl.Series], pl.Series]

_MAYBE_JSON = r'^(?:[-\d"\[{]|true|false|null|NaN|Infinity)'


def decode_mixed(texts: pl.Series, *, flatten: bool) -> pl.Series:
    """Decode the JSON strings and nulls in `texts`. `flatten` also extracts list and object text."""

    def decode_text(text: str) -> str | None:
        value = decode_json_text(text)
        if flatten and isinstance(value, list | dict):
            return "\n".join(_collect_strings(value))
        return value if value is None or isinstance(value, str) else text

    return _map_json_candidates(texts, decode_text)


def encode_mixed(texts: pl.Series) -> pl.Series:
    """Encode plain `texts` for storage in a mixed-type field."""
    return _map_json_candidates(texts, encode_json_text)


def edit_mixed(texts: pl.Series, edit: SeriesTransform) -> pl.Series:
    """Apply `edit` to the strings inside the encoded values, preserving each value's JSON type."""
    edited, indices = encode_mixed(edit(texts)), texts.str.contains(_MAYBE_JSON).arg_true()
    old = texts.gather(indices).to_list()
    values = [decode_json_text(text) for text in old]
    edited_strings = iter(edit(pl.Series(_collect_strings(values), dtype=pl.String)))
    new = _map_strings(values, lambda _: next(edited_strings))
    encoded = [
        text if a == b else encode_json_text(b) for text, a, b in zip(old, values, new, strict=True)
    ]
    return edited.clone().scatter(indices, pl.Series(encoded, dtype=pl.String))


def _map_json_candidates(texts: pl.Series, transform: Callable[[str], str | None]) -> pl.Series:
    indices = texts.str.contains(_MAYBE_JSON).arg_true()
    return texts.clone().scatter(
        indices, pl.Series(map(transform, texts.gather(indices)), dtype=pl.String)
    )


def _map_strings(value: Any, transform: Callable[[str], Any]) -> Any:
    if isinstance(value, list):
        return [_map_strings(item, transform) for item in value]
    if isinstance(value, dict):
        return {k: _map_strings(v, transform) if k in TEXT_FIELDS else v for k, v in value.items()}
    return transform(value) if isinstance(value, str) else value


def _collect_strings(value: Any) -> list[str]:
    strings: list[str] = []
    _map_strings(value, strings.append)
    return strings
