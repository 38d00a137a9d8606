"""Calls Data-Juicer's operators. It runs in the engine's environment, without this package.

Each action takes one text column, and returns one row per input row. The library's executor is
not used: it skips an entire batch on an error, and tries to install torch.
"""

from collections.abc import Callable
from typing import Any

import adapter_imports
import pyarrow as pa
import regex

adapter_imports.install_import_hooks()

_STATS, _HASH = "__dj__stats__", "__dj__hash"
_ActionResult = tuple[Any, Any]


def _create_operator(name: str, params: dict[str, Any]) -> Any:
    return adapter_imports.import_operator_class(name)(text_key="text", **params)


def _map_distinct_texts(
    table: pa.Table, compute_values: Callable[[list[str]], list[Any]], name: str, dtype: pa.DataType
) -> _ActionResult:
    """Call `compute_values` once on the distinct texts. Nulls, which the library rejects, map to null."""
    texts = table.column(0).to_pylist()
    distinct = [text for text in dict.fromkeys(texts) if text is not None]
    results = dict(zip(distinct, compute_values(distinct), strict=True)) if distinct else {}
    return pa.Table.from_arrays([pa.array(list(map(results.get, texts)), dtype)], [name]), None


def compute_statistic(
    table: pa.Table, name: str, params: dict[str, Any], statistic: str
) -> _ActionResult:
    """Return a filter's `statistic` for each text."""
    operator = _create_operator(name, params)

    def compute_values(texts: list[str]) -> list[float]:
        batch = operator.compute_stats_batched({"text": texts, _STATS: [{} for _ in texts]})
        return [stats[statistic] for stats in batch[_STATS]]

    return _map_distinct_texts(table, compute_values, "value", pa.float64())


def apply_mapper(table: pa.Table, name: str, params: dict[str, Any]) -> _ActionResult:
    """Return a mapper's output for each text, or null where the text is unchanged."""

    def compute_values(texts: list[str]) -> list[str | None]:
        if operator.is_batched_op():
            edited = operator.process_batched({"text": texts.copy()})["text"]
        else:
            edited = [operator.process_single({"text": text})["text"] for text in texts]
        return [None if new == old else new for old, new in zip(texts, edited, strict=True)]

    try:
        operator = _create_operator(name, params)
        return _map_distinct_texts(table, compute_values, "text", pa.large_string())
    except regex.error as error:
        raise ValueError(f"The pattern or its replacement is not valid: {error}.") from error


def compute_hashes(table: pa.Table, name: str, params: dict[str, Any]) -> _ActionResult:
    """Return the hash by which a deduplicator compares each text."""
    operator = _create_operator(name, params)

    def compute_values(texts: list[str]) -> list[str]:
        return [operator.compute_hash({"text": text})[_HASH] for text in texts]

    return _map_distinct_texts(table, compute_values, "hash", pa.large_string())


def describe_operators(table: None, allowlist: dict[str, Any]) -> _ActionResult:
    import adapter_manifests

    return None, adapter_manifests.build_entries(allowlist)
