"""`RowTable`: reads a stored table and the events of the steps that produced it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa

from artisan_dagster.artifacts.registry import ArtifactTypes, load_artifact
from artisan_dagster.artifacts.shards import RowsArtifact
from artisan_dagster.core.errors import InputError
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.core.records import StepRecord, Stream
from artisan_dagster.core.thread_pool import map_in_threads
from artisan_dagster.execution.step_result import StepResult
from artisan_dagster.planning.wiring import FILE_ROLE
from artisan_dagster.rows.table.columns import require_columns
from artisan_dagster.store.artifact_store import Artifacts
from artisan_dagster.store.catalog import Catalog
from artisan_dagster.store.history import History
from artisan_dagster.store.layout import StrPath
from artisan_dagster.store.row_events import iter_step_events
from artisan_dagster.store.run_view import RunView


class RowTable:
    """The output table of a step. Rows are read lazily, a few shards at a time.

    Example:
        table = RowTable.of(pipeline.run(build_recipe("clean.yaml"), inputs=["corpus.jsonl"]))
        dropped = table.events().filter(kind="dropped")
    """

    def __init__(self, catalog: Catalog, stream: Stream, history: History | None = None) -> None:
        if not stream.count:
            raise OperatorError("input_not_found", f"Step {stream.step_name!r} produced no table.")
        self.catalog, self.stream, self.history = catalog, stream, history or History(catalog)

    @classmethod
    def of(cls, result: StepResult) -> Self:
        """Open the table of a row step or a recipe."""
        return cls(result.store.catalog, _get_table_stream(result.record), result.store.history)

    @classmethod
    def stored(
        cls, delta_root: StrPath, step: int | str | None = None, run: str | None = None
    ) -> Self:
        """Open the table of `step` (default: the last with a table) in `run` (default: latest)."""
        view = RunView.open(delta_root, run, step)
        if step is None:
            table_steps = [
                candidate
                for candidate in view.steps
                if any(map(_is_table, candidate.outputs.values()))
            ]
            if not table_steps:
                raise OperatorError("input_not_found", f"The run {view.run_id} has no table.")
        record = table_steps[-1] if step is None else view.get_step(step)
        return cls(view.catalog, _get_table_stream(record), view.store.history)

    @cached_property
    def _shard_ids(self) -> pl.Series:
        return self.catalog.read_stream(self.stream)

    @cached_property
    def _first_shard(self) -> RowsArtifact:
        (record,) = self.catalog.iter_records(self._shard_ids.head(1), content=False, strict=True)
        return load_artifact(record)  # type: ignore[return-value]

    @property
    def schema(self) -> pa.Schema:
        return self._first_shard.row_schema

    @property
    def content_columns(self) -> list[str]:
        return list(self._first_shard.metadata["content_columns"])

    @cached_property
    def shard_rows(self) -> list[int]:
        metadata = self.catalog.describe_artifacts(self._shard_ids, "metadata")["metadata"]
        return metadata.str.json_path_match("$.rows").cast(pl.Int64).to_list()

    @property
    def num_rows(self) -> int:
        return sum(self.shard_rows)

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield the rows in order, one shard at a time."""
        require_columns(self.schema.names, columns or ())
        return map_in_threads(
            lambda shard: shard.read(columns), Artifacts(self.catalog, self._shard_ids)
        )

    def to_arrow(self, columns: Sequence[str] | None = None) -> pa.Table:
        return pa.concat_tables(self.batches(columns))

    def to_polars(self, columns: Sequence[str] | None = None) -> pl.DataFrame:
        return pl.DataFrame(self.to_arrow(columns))

    def take(self, positions: Any, columns: Sequence[str] | None = None) -> pa.Table:
        """Return the rows at `positions`, in that order, reading only their row groups."""
        requested, ends = np.asarray(positions, dtype=np.int64), np.cumsum(self.shard_rows)
        if len(requested) and not 0 <= requested.min() <= requested.max() < ends[-1]:
            raise InputError(f"Each of `positions` must be at least 0 and below {ends[-1]:,}.")
        order = np.argsort(requested, kind="stable")
        ordered = requested[order]
        shards, first_indices = np.unique(
            np.searchsorted(ends, ordered, side="right"), return_index=True
        )
        shard_offsets = (
            pl.Series(part - (ends[index] - self.shard_rows[index])).to_arrow()
            for index, part in zip(shards, np.split(ordered, first_indices[1:]), strict=False)
        )
        pairs = zip(
            Artifacts(self.catalog, self._shard_ids.gather(shards)), shard_offsets, strict=True
        )
        parts = list(map_in_threads(lambda pair: pair[0].read(columns, pair[1]), pairs))
        if not parts:
            return pa.Table.from_batches([], self.schema).select(columns or self.schema.names)
        return pa.concat_tables(parts).take(pl.Series(np.argsort(order)).to_arrow())

    @cached_property
    def steps(self) -> list[StepRecord]:
        """The row steps that produced this table, starting with its ingest."""
        row_steps, input_streams = [], [self.stream]
        while len(input_streams) == 1 and (
            step := self.history.get_steps_by_id([input_streams[0].step_id]).get(
                input_streams[0].step_id
            )
        ):
            row_steps += [step] if "rows" in step.metadata else []
            input_streams = [] if FILE_ROLE in step.inputs else step.wired
        return row_steps[::-1]

    def funnel(self) -> list[dict[str, Any]]:
        """Return each step's name, operator, row counts, and drop counts by reason."""
        return [{"step": step.step_key, **step.metadata["rows"]} for step in self.steps]

    def reports(self) -> dict[str, Any]:
        """Return the operators' reports, by step key."""
        return {s.step_key: s.metadata["report"] for s in self.steps if "report" in s.metadata}

    def iter_event_batches(self, where: pl.Expr | None = None) -> Iterator[pl.DataFrame]:
        """Yield the events of every step in order, in batches of bounded size."""
        for step in self.steps:
            for events in iter_step_events(self.catalog, step, where):
                yield events.select(pl.lit(step.step_key).alias("step"), pl.all())

    def events(self, where: pl.Expr | None = None) -> pl.DataFrame:
        """Return the events of every step that produced this table, filtered by `where`."""
        return pl.concat(self.iter_event_batches(where))


def _is_table(stream: Stream) -> bool:
    return stream.artifact_type == ArtifactTypes.ROWS


def _get_table_stream(record: StepRecord) -> Stream:
    stream = next(filter(_is_table, record.outputs.values()), None)
    if stream is None or not stream.count:
        reason = record.metadata.get("error") or f"It {record.status.value}." * (stream is not None)
        message = f"Step {record.step_name!r} produced no table. {reason}"
        raise OperatorError("input_not_found", message.strip())
    return stream
