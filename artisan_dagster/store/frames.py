"""Converts records to the rows of the store's tables, and step rows back to records."""

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from artisan_dagster.artifacts.builtin import decode_json_object
from artisan_dagster.core import identity
from artisan_dagster.core.records import Record, StepRecord, UnitResult
from artisan_dagster.core.redaction import redact_step_record
from artisan_dagster.store.schemas import SCHEMAS

_JSON_COLUMNS = ("params", "key_parts", "inputs", "implicit_inputs", "outputs", "metadata")
_EXACT_FLOAT = 2**53


def to_id_series(ids: Iterable[str] | pl.Series) -> pl.Series:
    """Return `ids` as a series named `artifact_id`."""
    if isinstance(ids, pl.Series):
        return ids.cast(pl.String).alias("artifact_id")
    return pl.Series("artifact_id", [ids] if isinstance(ids, str) else list(ids), pl.String)


def compute_stream_id(ids: pl.Series) -> str:
    blocks = range(0, len(ids), 1 << 16)
    return identity.compute_stream_id(
        ids.slice(start, 1 << 16).str.join("").item() for start in blocks
    )


def match_values(column: str, values: pl.Series) -> pl.Expr:
    return pl.col(column).is_in(values.implode())


def drop_duplicates(rows: pl.DataFrame) -> pl.DataFrame:
    """Drop duplicate rows. Comparing hashes first is several times faster when there are none."""
    return rows if rows.hash_rows().n_unique() == rows.height else rows.unique()


def _build_list_series(name: str, values: Iterable[Sequence[str]]) -> pl.Series:
    """Build a list column from joined text, which is many times faster than from Python lists."""
    joined = pl.Series(name, list(map("\0".join, values)), pl.String)
    lists = (
        pl.when(pl.first() == "")
        .then(pl.lit([], pl.List(pl.String)))
        .otherwise(pl.first().str.split("\0"))
    )
    return joined.to_frame().select(lists.alias(name)).to_series()


def _build_frame(table: str, rows: Sequence[Any], **columns: pl.Series) -> pl.DataFrame:
    """Build a table's rows from the attributes that are named like its columns."""

    def build_column(name: str, kind: pl.DataType) -> pl.Series:
        values = map(attrgetter(name), rows)
        return (
            _build_list_series(name, values)
            if isinstance(kind, pl.List)
            else pl.Series(name, list(values), kind)
        )

    schema = SCHEMAS[table].items()
    return pl.DataFrame(
        [columns[n].alias(n) if n in columns else build_column(n, k) for n, k in schema]
    )


def build_artifact_rows(records: Sequence[Record]) -> pl.DataFrame:
    return _build_frame("artifacts", records)


def build_discarded_rows(records: Sequence[Record]) -> pl.DataFrame:
    return _build_frame("discarded", records)


def build_location_rows(records: Sequence[Record]) -> pl.DataFrame:
    now = pl.repeat(
        datetime.now(UTC), len(records), dtype=SCHEMAS["locations"]["seen_at"], eager=True
    )
    return _build_frame("locations", records, seen_at=now)


def build_execution_rows(results: Sequence[UnitResult]) -> pl.DataFrame:
    finished = pl.Series([int(result.finished_at * 1e6) for result in results], dtype=pl.Int64)
    return _build_frame(
        "executions",
        results,
        unit_key=pl.Series([result.key for result in results], dtype=pl.String),
        roles=_build_list_series("", (result.ports for result in results)),
        outputs=_build_list_series(
            "", ([r.artifact_id for r in result.records] for result in results)
        ),
        finished_at=finished.cast(SCHEMAS["executions"]["finished_at"]),
    )


def build_failure_rows(results: Sequence[UnitResult]) -> pl.DataFrame:
    owners = [result for result in results for _ in result.failures]
    return _build_frame(
        "failures",
        [failure for result in results for failure in result.failures],
        unit_key=pl.Series([result.key for result in owners], dtype=pl.String),
        recipe=pl.Series([result.recipe for result in owners], dtype=pl.String),
    )


def flatten_metric(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a metric's keys and values, with nested keys joined by dots."""
    for key, value in values.items():
        if type(value) is dict and value:
            yield from flatten_metric(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def build_metric_rows(records: Sequence[Record]) -> pl.DataFrame:
    """Return a row for each value. A list, or an integer too large for a float, is JSON text."""
    ids: list[str] = []
    keys: list[str] = []
    numbers: list[float | None] = []
    texts: dict[int, str] = {}
    booleans: dict[int, bool] = {}
    for record in records:
        content = Path(record.path or "").read_bytes() if record.content is None else record.content
        for key, value in flatten_metric(decode_json_object(content)):
            value_type = type(value)
            if value_type is bool:
                booleans[len(keys)] = value
            elif value_type is str:
                texts[len(keys)] = value.encode(errors="replace").decode()
            elif value_type in (list, dict) or (value_type is int and abs(value) > _EXACT_FLOAT):
                texts[len(keys)] = json.dumps(value)
            numbers.append(
                value if value_type is float else float(str(value)) if value_type is int else None
            )
            ids.append(record.artifact_id)
            keys.append(key if key.isascii() else key.encode(errors="replace").decode())
    others = [list(map(by_index.get, range(len(keys)))) for by_index in (texts, booleans)]
    return pl.DataFrame([ids, keys, numbers, *others], SCHEMAS["metrics"], orient="col")


def build_stream_rows(stream: str, ids: pl.Series) -> pl.DataFrame:
    position = pl.int_range(pl.len(), dtype=pl.Int64)
    return ids.to_frame("artifact_id").with_columns(stream_id=pl.lit(stream), position=position)


def build_step_rows(records: Sequence[StepRecord]) -> pl.DataFrame:
    encoded = {
        name: pl.Series(
            [json.dumps(msgspec.to_builtins(getattr(record, name))) for record in records]
        )
        for name in _JSON_COLUMNS
    }
    return _build_frame(
        "steps", records, status=pl.Series([str(r.status) for r in records]), **encoded
    )


def decode_step_records(frame: pl.DataFrame) -> list[StepRecord]:
    """Decode rows of `steps`. Those of store format 1 may hold secrets, so each is redacted."""
    records = (
        msgspec.convert(row | {name: json.loads(row[name]) for name in _JSON_COLUMNS}, StepRecord)
        for row in frame.iter_rows(named=True)
    )
    return list(map(redact_step_record, records))
