"""Row events: the record of each row that was dropped, changed, added or assigned a split."""

import json
from collections.abc import Mapping
from typing import Any

import polars as pl
import pyarrow as pa

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.core.redaction import redact_value
from artisan_dagster.rows.table.columns import IDENTITY, OCCURRENCE, ROW_KEY

DROPPED, CHANGED, ADDED, SPLIT_ASSIGNED = "dropped", "changed", "added", "split_assigned"

EVENT_COLUMNS = pl.Schema(
    {
        "kind": pl.String(),
        "row_key": pl.String(),
        "occurrence": pl.Int32(),
        "new_row_key": pl.String(),
        "new_occurrence": pl.Int32(),
        "related_row_key": pl.String(),
        "related_occurrence": pl.Int32(),
        "parent_keys": pl.List(pl.String),
        "split": pl.String(),
        "reason_code": pl.String(),
        "reason": pl.String(),
        "statistic_name": pl.String(),
        "statistic_value": pl.Float64(),
        "statistic_text": pl.String(),
        "threshold": pl.String(),
    }
)
NO_EVENTS = pl.DataFrame(schema=EVENT_COLUMNS)
_NULLS = pl.DataFrame([[None]] * len(EVENT_COLUMNS), EVENT_COLUMNS, orient="col")

type Rows = pa.Table | pa.RecordBatch | pl.DataFrame | Mapping[str, Any]
"""Rows with their identity columns, or one row as a dict."""

_REQUIRED_FIELDS = {
    DROPPED: ("statistic_name",),
    CHANGED: ("statistic_name",),
    ADDED: (),
    SPLIT_ASSIGNED: ("split",),
}


def create_event_error(message: str) -> OperatorError:
    return OperatorError("event_invalid", message)


def get_identities(rows: Rows) -> pl.DataFrame:
    """Return the two identity columns of `rows`."""
    try:
        if isinstance(rows, Mapping):
            identity_columns = [pl.Series(name, [_unwrap_scalar(rows[name])]) for name in IDENTITY]
        else:
            identity_columns = [pl.Series(name, rows[name]) for name in IDENTITY]
    except KeyError, TypeError, IndexError, pl.exceptions.ColumnNotFoundError:
        raise create_event_error(
            f"`rows` must be a table, or one row as a dict, with the columns {ROW_KEY} and "
            f"{OCCURRENCE}. This {type(rows).__name__} does not have them."
        ) from None
    return pl.DataFrame([identity_columns[0].cast(pl.String), identity_columns[1].cast(pl.Int32)])


def filter_by_kind(events: pl.DataFrame, kind: str, *, exclude: bool = False) -> pl.DataFrame:
    """Return the events of `kind`, or with `exclude` the rest. Usually all or none match."""
    mask = events["kind"] != kind if exclude else events["kind"] == kind
    count = mask.sum()
    return events if count == events.height else events.filter(mask) if count else events[:0]


def encode_threshold(value: float | None, comparator: str | None) -> str | None:
    return None if value is None else json.dumps({"comparator": comparator, "value": value})


def _unwrap_scalar(value: Any) -> Any:
    return value.as_py() if isinstance(value, pa.Scalar) else value


def _build_column(name: str, value: Any, count: int) -> pl.Series:
    data_type, value = EVENT_COLUMNS[name], _unwrap_scalar(value)
    if value is None:
        return _NULLS[name].new_from_index(0, count)
    is_scalar = isinstance(value, str) or not hasattr(value, "__len__")
    try:
        column = pl.Series(name, [value] if is_scalar else value, strict=False)
        column = column if column.dtype == data_type else column.cast(data_type)
    except (TypeError, pl.exceptions.PolarsError) as error:
        raise create_event_error(f"{name} cannot be cast to {data_type}: {error}") from None
    if not is_scalar and len(column) != count:
        raise create_event_error(f"{name} has {len(column):,} values for {count:,} rows.")
    return column.new_from_index(0, count) if is_scalar else column


def _is_blank(value: Any, column: pl.Series) -> bool:
    if value is None or isinstance(value, str):
        return not (value or "").strip()
    return column.has_nulls() or not column.str.contains(r"\S").all()


class Events:
    """Events of one kind. Each of `values` is a scalar for all rows, or a column.

    Raises `event_invalid` if `reason_code` or `reason` is blank, or if a drop or a change has no
    `statistic_name`.
    """

    def __init__(self, kind: str, count: int, **values: Any) -> None:
        if kind not in _REQUIRED_FIELDS:
            raise create_event_error(
                f"`kind` must be one of {list(_REQUIRED_FIELDS)}, not {kind!r}."
            )
        values["kind"] = kind
        if isinstance(values.get("reason"), str):
            values["reason"] = redact_value(values["reason"])
        self.frame = pl.DataFrame(
            [_build_column(name, values.get(name), count) for name in EVENT_COLUMNS]
        )
        for name in ("reason_code", "reason", *_REQUIRED_FIELDS[kind]):
            if _is_blank(values.get(name), self.frame[name]):
                raise create_event_error(f"Every {kind!r} event requires a {name}.")

    @classmethod
    def from_rows(cls, kind: str, rows: Rows, related: Rows | None = None, **values: Any) -> Events:
        """Create one event for each of `rows`."""
        key, occurrence = get_identities(rows)
        if related is not None:
            related_identities = get_identities(related)
            is_single_row = isinstance(related, Mapping)
            values["related_row_key"], values["related_occurrence"] = (
                related_identities.row(0) if is_single_row else related_identities
            )
        return cls(kind, len(key), row_key=key, occurrence=occurrence, **values)

    def __len__(self) -> int:
        return self.frame.height
