"""Encodes content columns as the canonical JSON that a row key hashes, one column at a time.

The JSON has sorted keys, no whitespace, integral numbers without a fraction, and no null fields in
nested objects. Each string is normalized to NFC and LF line endings, and trimmed. A row's encoding
therefore does not depend on how other rows widened a column's type.
"""

import json
import math
import unicodedata
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.formats.json_marks import Mark, decode_json_text, get_text_paths
from artisan_dagster.rows.table.columns import is_text

SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))
"""The characters that `str.isspace` accepts. The Polars default omits U+001C to U+001F."""

_normalize_nfc = partial(unicodedata.normalize, "NFC")
_encode_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode


def encode_canonical_rows(content: pa.Table, prefix: str) -> pl.Series:
    """Encode each row as `prefix` and a JSON object. Unlike a null field, a null column is kept."""
    names = sorted(content.column_names)
    if is_plain_text(content):
        return prefix + _encode_text_objects({name: content[name] for name in names})
    parts: list[pl.Expr | pl.Series] = []
    for name in names:
        values = _encode_values(content[name], name, get_text_paths(content.schema.field(name)))
        parts += [
            pl.lit(f"{',' if parts else prefix + '{'}{_encode_json(name)}:"),
            values.fill_null("null"),
        ]
    return pl.select(pl.concat_str(*parts, pl.lit("}"))).to_series()


def is_plain_text(content: pa.Table) -> bool:
    return all(is_text(field.type) and not get_text_paths(field) for field in content.schema)


def _encode_text_objects(texts: dict[str, Any]) -> pl.Series:
    normalized = {name: _normalize_text(pl.Series(values)) for name, values in texts.items()}
    return pl.DataFrame(normalized).to_struct().struct.json_encode()


def _encode_values(
    values: Any, column: str, json_text_paths: set[Mark], path: Mark = ()
) -> pl.Series:
    """Encode the values at `path` within `column`. Nulls stay null."""
    data_type = values.type
    if is_text(data_type) and path not in json_text_paths:
        text = pl.first().str.strip_prefix('{"v":').str.strip_suffix("}")
        return (
            _encode_text_objects({"v": values})
            .to_frame()
            .select(_preserve_nulls(values, text))
            .to_series()
        )
    if pa.types.is_integer(data_type) or pa.types.is_boolean(data_type):
        return pl.Series(values).cast(pl.String)
    if pa.types.is_struct(data_type) and data_type.num_fields:
        fields = [
            pl.lit(f"{_encode_json(name)}:")
            + _encode_values(field, column, json_text_paths, (*path, name))
            for name, field in sorted(
                dict(zip(data_type.names, values.flatten(), strict=True)).items()
            )
        ]
        text = "{" + pl.concat_str(fields, separator=",", ignore_nulls=True) + "}"
        return pl.select(_preserve_nulls(values, text)).to_series()
    if pa.types.is_large_list(data_type) or pa.types.is_list(data_type):
        items = _encode_values(
            pc.list_flatten(values), column, json_text_paths, (*path, 0)
        ).fill_null("null")
        lengths = pl.Series(pc.list_value_length(values)).fill_null(0).to_numpy()
        offsets = pl.Series(np.cumulative_sum(lengths, dtype=np.int64, include_initial=True))
        lists = pl.Series(pa.LargeListArray.from_arrays(offsets.to_arrow(), items.to_arrow()))
        return pl.select(
            _preserve_nulls(values, "[" + pl.lit(lists).list.join(",") + "]")
        ).to_series()
    decoded = (
        map(decode_json_text, values.to_pylist()) if path in json_text_paths else values.to_pylist()
    )
    encoded = [
        None if value is None else _encode_json(_canonicalize_value(value, column))
        for value in decoded
    ]
    return pl.Series(encoded, dtype=pl.String)


def _preserve_nulls(values: Any, text: pl.Expr) -> pl.Expr:
    return pl.when(pl.Series(values.is_valid())).then(text) if values.null_count else text


def _normalize_text(texts: pl.Series) -> pl.Series:
    indices_to_normalize = (
        (texts.str.len_bytes() != texts.str.len_chars()) | texts.str.contains("\r", literal=True)
    ).arg_true()
    if len(indices_to_normalize):
        # Unlike Polars, Python has a fast path for text that is already in NFC.
        composed = list(map(_normalize_nfc, texts.gather(indices_to_normalize).to_list()))
        normalized = pl.Series(composed, dtype=pl.String).str.replace_all(r"\r\n?", "\n")
        texts = texts.scatter(indices_to_normalize, normalized)
    return texts.str.strip_chars(SPACES)


def _canonicalize_value(value: Any, column: str) -> Any:
    if isinstance(value, str):
        return _normalize_nfc(value).replace("\r\n", "\n").replace("\r", "\n").strip()
    if isinstance(value, dict):
        return {
            key: _canonicalize_value(item, column)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list | tuple):
        return [_canonicalize_value(item, column) for item in value]
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() else value
    raise OperatorError(
        "rowkey_unsupported_type",
        f"The content column {column!r} holds {value!r:.60}, which cannot be part of a row key. "
        "Content must be text, finite numbers, booleans, or lists and objects of those.",
        {"column": column},
    )
