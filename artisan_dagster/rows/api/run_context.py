"""`RunContext`: the interface through which an operator accesses its run."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api import events
from artisan_dagster.rows.api.events import Events, Rows
from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.table import keys
from artisan_dagster.rows.table.columns import IDENTITY, ROW_KEY, require_columns

BATCH_ROWS = 10_000
"""The maximum row count of one call to a row-scope operator."""


@dataclass(frozen=True, kw_only=True)
class OperatorRuntime:
    """The settings and services that a run or a preview provides to an operator."""

    seed: int = 0
    sample: bool = False
    endpoint: Any = None
    cache_dir: Path | None = None
    scratch_directory: Path | None = None
    cancelled: Callable[[], bool] | None = None
    on_progress: Callable[[int, int | None], None] | None = None


class InputReader:
    """The entire input of a dataset-scope operator. It can be read repeatedly."""

    def __init__(
        self, schema: pa.Schema, num_rows: int, read: Callable[[list[str]], Iterator[pa.Table]]
    ) -> None:
        self.schema, self.num_rows, self._read = schema, num_rows, read

    def __call__(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield the rows in order, in batches. The identity columns are always included."""
        names = self.schema.names if columns is None else [*dict.fromkeys([*columns, *IDENTITY])]
        require_columns(self.schema.names, names)
        return (batch for batch in self._read(names) if batch.num_rows)

    def __iter__(self) -> Iterator[pa.Table]:
        return self()

    def read_all(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Return `columns` and the identity columns of all rows as one table."""
        names = self.schema.names if columns is None else [*dict.fromkeys([*columns, *IDENTITY])]
        empty = pa.Table.from_batches([], self.schema)
        return pa.concat_tables([*self(columns), empty.select(names)])

    @classmethod
    def from_table(cls, table: pa.Table) -> InputReader:
        def read(names: list[str]) -> Iterator[pa.Table]:
            starts = range(0, table.num_rows, BATCH_ROWS)
            return (table.select(names).slice(start, BATCH_ROWS) for start in starts)

        return cls(table.schema, table.num_rows, read)

    def map_batches(self, transform: Callable[[pa.Table], pa.Table]) -> InputReader:
        """Return a reader that applies `transform` to each batch."""
        schema = transform(pa.Table.from_batches([], self.schema)).schema
        return InputReader(schema, self.num_rows, lambda names: map(transform, self._read(names)))


class SingleRowRequired(BaseException):
    """Raised when `rng` is accessed for a multi-row batch, to restart with one row per call."""


class RunContext:
    """Seeded random numbers, cancellation, progress, and the methods that create events.

    In the event methods, `rows` is a table with the identity columns, or one row as a dict. Every
    other argument is a scalar for all rows, or a column. Return the events in `OperatorResult`.
    """

    def __init__(
        self,
        manifest: OperatorManifest,
        content_columns: Sequence[str],
        runtime: OperatorRuntime,
        source: pa.Table | InputReader,
    ) -> None:
        self.manifest, self.content_columns = manifest, list(content_columns)
        self.seed, self.sample = runtime.seed, runtime.sample
        self.cache_dir = runtime.cache_dir
        self.event_count = 0
        self._runtime, self._source = runtime, source
        self._temp_directory: tempfile.TemporaryDirectory[str] | None = None

    @property
    def endpoint(self) -> Any:
        """The model endpoint for the manifest's `endpoint_role`."""
        role = self.manifest.resources.endpoint_role
        if role is None:
            message = f"{self.manifest.ref} must declare resources.endpoint_role to call a model."
            raise OperatorError("endpoint_role_missing", message)
        if self._runtime.endpoint is None:
            raise OperatorError("endpoint_unconfigured", f"No endpoint has the role {role!r}.")
        return self._runtime.endpoint

    @property
    def input_reader(self) -> InputReader:
        """The entire input, for a dataset-scope operator."""
        if not isinstance(self._source, InputReader):
            message = f"{self.manifest.ref} has row scope. Only dataset scope has an input_reader."
            raise OperatorError("operator_invalid_manifest", message)
        return self._source

    @property
    def tmp_dir(self) -> Path:
        """An empty directory that is deleted after the call."""
        if self._temp_directory is None:
            self._temp_directory = tempfile.TemporaryDirectory(dir=self._runtime.scratch_directory)
        return Path(self._temp_directory.name)

    def close(self) -> None:
        if self._temp_directory is not None:
            self._temp_directory.cleanup()

    @cached_property
    def rng(self) -> np.random.Generator:
        """A seeded random number generator.

        In row scope it is seeded per row, so that batching cannot change a result. An operator
        that uses it there is called once per row; `draws` is the vectorized alternative.
        """
        seeds: list[object] = [self.seed, self.manifest.name]
        if not isinstance(self._source, InputReader):
            if self._source.num_rows > 1:
                raise SingleRowRequired
            seeds += events.get_identities(self._source).row(0)
        return np.random.default_rng(int.from_bytes(hashlib.sha256(repr(seeds).encode()).digest()))

    def draws(self, rows: Rows, seed: int | str = 0) -> np.ndarray:
        """Return a uniform number in [0, 1) per row, determined by its identity and the seeds."""
        return keys.draw_uniform(events.get_identities(rows), self.seed, self.manifest.name, seed)

    def check_cancel(self) -> None:
        """Raise `cancelled` if the run or the preview was cancelled."""
        if self._runtime.cancelled and self._runtime.cancelled():
            raise OperatorError("cancelled", f"{self.manifest.ref} was cancelled.")

    def progress(self, done: int, total: int | None = None) -> None:
        """Report that `done` of `total` rows are processed, and check for cancellation."""
        self.check_cancel()
        if self._runtime.on_progress:
            self._runtime.on_progress(done, total)

    def _count_events(self, created: Events) -> Events:
        self.event_count += len(created)
        return created

    def drop(
        self,
        rows: Rows,
        reason_code: Any = None,
        reason: Any = None,
        *,
        statistic_name: Any = None,
        statistic_value: Any = None,
        statistic_text: Any = None,
        threshold: float | None = None,
        comparator: str | None = None,
        related: Rows | None = None,
    ) -> Events:
        """Create drop events for `rows`. For duplicates, `related` holds the rows that are kept."""
        created = Events.from_rows(
            events.DROPPED,
            rows,
            related,
            reason_code=reason_code,
            reason=reason,
            statistic_name=statistic_name,
            statistic_value=statistic_value,
            statistic_text=statistic_text,
            threshold=events.encode_threshold(threshold, comparator),
        )
        return self._count_events(created)

    def change(
        self,
        rows: Rows,
        reason_code: Any = None,
        reason: Any = None,
        *,
        statistic_name: Any = None,
        statistic_value: Any = None,
        statistic_text: Any = None,
    ) -> Events:
        """Create change events for `rows`. Keep their identity columns: validation re-keys them."""
        created = Events.from_rows(
            events.CHANGED,
            rows,
            reason_code=reason_code,
            reason=reason,
            statistic_name=statistic_name,
            statistic_value=statistic_value,
            statistic_text=statistic_text,
        )
        return self._count_events(created)

    def add(
        self,
        rows: Rows,
        reason_code: Any = None,
        reason: Any = None,
        *,
        parents: Rows | None = None,
    ) -> Events:
        """Create events for the rows of `OperatorResult.added`. `parents` has one row for each."""
        table = to_arrow_table([rows] if isinstance(rows, Mapping) else rows)
        new_keys = keys.compute_row_keys(table, self.content_columns)
        created = Events.from_rows(
            events.ADDED,
            new_keys.to_frame(ROW_KEY).with_columns(pl.lit(None).alias(IDENTITY[1])),
            parents,
            reason_code=reason_code,
            reason=reason,
            new_row_key=new_keys,
        )
        parent = pl.col("related_row_key")
        created.frame = created.frame.with_columns(
            parent_keys=pl.when(parent.is_not_null()).then(pl.concat_list(parent))
        )
        return self._count_events(created)

    def assign_split(
        self, rows: Rows, split: Any, reason_code: Any = None, reason: Any = None
    ) -> Events:
        """Create events that assign `rows` to `split`."""
        created = Events.from_rows(
            events.SPLIT_ASSIGNED, rows, split=split, reason_code=reason_code, reason=reason
        )
        return self._count_events(created)


def to_arrow_table(rows: Any) -> pa.Table:
    """Convert an Arrow table, a Polars or pandas frame, or a list of dicts to an Arrow table."""
    if isinstance(rows, pl.DataFrame):
        return rows.to_arrow()
    if isinstance(rows, list):
        names = dict.fromkeys(name for row in rows for name in row)
        return pa.table({name: [row.get(name) for row in rows] for name in names})
    return rows if isinstance(rows, pa.Table) else pa.table(rows)
