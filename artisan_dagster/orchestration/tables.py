"""Loads artifacts for plain Dagster code, as the type that its input is annotated with."""

import gzip
import sys
from collections.abc import Mapping, Sequence
from typing import Any, get_origin

import polars as pl

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.builtin import JsonContentMixin
from artisan_dagster.artifacts.table_reader import read_frame
from artisan_dagster.artifacts.typed_tables import convert_to_pandas
from artisan_dagster.core.errors import InputError
from artisan_dagster.core.records import Stream
from artisan_dagster.store.artifact_store import Artifacts
from artisan_dagster.store.catalog import Catalog
from artisan_dagster.store.frames import flatten_metric, to_id_series

_LABELS = {"artifact_id": pl.String, "artifact_name": pl.String}


def load_streams(catalog: Catalog, streams: Mapping[str | None, Stream], annotation: Any) -> Any:
    """Load `streams`, keyed by partition (None if unpartitioned), as one value of `annotation`."""
    kind = get_origin(annotation) or annotation
    arrow = _is_class(kind, "pyarrow", "Table")
    if kind in (pl.DataFrame, pl.LazyFrame) or arrow or _is_class(kind, "pandas", "DataFrame"):
        is_multi_partition = len(streams) > 1
        tables = [
            _prepend_labels(
                build_artifact_table(Artifacts(catalog, stream)),
                partition=key if is_multi_partition else None,
            )
            for key, stream in streams.items()
        ]
        table = _concat_tables(tables)
        if kind is pl.LazyFrame:
            return table.lazy()
        if arrow:
            return table.to_arrow()
        return table if kind is pl.DataFrame else convert_to_pandas(table)
    ids = pl.concat([to_id_series([]), *map(catalog.read_stream, streams.values())])
    if kind in (Any, object, Artifacts, Sequence):
        return Artifacts(catalog, ids)
    if kind is list:
        return list(Artifacts(catalog, ids))
    raise InputError(
        f"Artifacts cannot be loaded as {getattr(kind, '__name__', kind)}. Annotate the input as "
        "polars.DataFrame, polars.LazyFrame, pyarrow.Table, pandas.DataFrame or list[Artifact], "
        "or omit the annotation for a lazy sequence."
    )


def _is_class(kind: Any, module: str, name: str) -> bool:
    """Test for `module.name` without importing it. An annotation that uses it already has."""
    return kind is getattr(sys.modules.get(module), name, False)


def build_artifact_table(artifacts: Artifacts) -> pl.DataFrame:
    """Return the rows of tabular files and one row per other artifact, with source label columns.

    A metric or config has one column per key. Any other artifact has the column `content`.
    """
    tables: list[pl.DataFrame] = []
    rows: list[dict[str, Any]] = []

    def flush_rows() -> None:
        if rows:
            tables.append(pl.DataFrame(rows, infer_schema_length=None, strict=False))
            rows.clear()

    for artifact in artifacts:
        labels = {"artifact_id": artifact.artifact_id, "artifact_name": artifact.original_name}
        if isinstance(artifact, JsonContentMixin):
            rows.append(labels | dict(flatten_metric(artifact.values)))
        elif (table := _read_tabular_file(artifact)) is not None:
            flush_rows()
            tables.append(_prepend_labels(table, **labels))
        else:
            rows.append(labels | {"content": artifact.read_content()})
    flush_rows()
    return _concat_tables(tables)


def _read_tabular_file(artifact: Artifact) -> pl.DataFrame | None:
    extension = (artifact.extension or "").lower()
    if extension.removesuffix(".gz") in (".csv", ".tsv", ".parquet"):
        table: pl.DataFrame = read_frame(artifact)
        return table
    if extension.removesuffix(".gz") not in (".jsonl", ".ndjson"):
        return None
    content = artifact.read_content()
    try:
        text = gzip.decompress(content) if extension.endswith(".gz") else content
        # By default Polars infers the schema from 100 rows and drops keys that appear later.
        return pl.read_ndjson(text, infer_schema_length=None) if text.strip() else pl.DataFrame()
    except (pl.exceptions.PolarsError, OSError, EOFError) as error:
        raise InputError(f"Cannot read {artifact.filename} as a table: {error}") from None


def _prepend_labels(table: pl.DataFrame, **labels: str | None) -> pl.DataFrame:
    """Prepend `labels` as constant columns, except those whose name is already in `table`."""
    new = [
        pl.repeat(value, table.height, dtype=pl.String, eager=True).alias(name)
        for name, value in labels.items()
        if value is not None and name not in table.columns
    ]
    return pl.DataFrame([*new, *table.get_columns()])


def _concat_tables(tables: list[pl.DataFrame]) -> pl.DataFrame:
    # A header-only file has string columns, which would cast the other files' numbers to strings.
    filled = [table for table in tables if table.height] or tables
    return pl.concat(filled, how="diagonal_relaxed") if filled else pl.DataFrame(schema=_LABELS)
