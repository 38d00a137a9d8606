"""Writes a table, and its events, to files."""

from collections.abc import Sequence
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import Self

import polars as pl
import pyarrow as pa
from pydantic import BaseModel, Field

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import InputError
from artisan_dagster.operations.phases import PassthroughResult
from artisan_dagster.operations.specs import InputSpec, OutputSpec
from artisan_dagster.operations.table_operation import RunEnvironment, TableOperation
from artisan_dagster.rows.files.writing import write_rows
from artisan_dagster.rows.steps.table_step import ROWS
from artisan_dagster.rows.table import columns
from artisan_dagster.rows.table.row_table import RowTable
from artisan_dagster.store.artifact_store import ArtifactStore
from artisan_dagster.store.layout import StrPath


def export_rows(table: RowTable, path: StrPath, *, system_columns: bool = False) -> None:
    """Atomically write `table` as JSONL, CSV or Parquet, chosen by the extension of `path`.

    The split column is written if any row has a split, and the origin column if any row was
    generated, because neither can be recomputed. `system_columns` writes every system column.
    """
    names = table.schema.names
    if not system_columns:
        used = set()
        for batch in table.batches([columns.SPLIT, columns.ORIGIN]):
            split, origin = pl.DataFrame(batch)
            used |= {split.name} if split.is_not_null().any() else set()
            used |= {origin.name} if (origin != "source").any() else set()
        names = [*columns.get_user_columns(names), *(name for name in names if name in used)]
    schema = pa.schema(map(table.schema.field, names))
    write_rows((batch.select(names) for batch in table.batches()), schema, Path(path))


def export_events(table: RowTable, path: StrPath) -> None:
    """Write the events of every step that produced `table`, in the format of `path`'s extension."""
    batches = (events.to_arrow() for events in table.iter_event_batches())
    first = next(batches)
    write_rows(chain([first], batches), first.schema, Path(path))


class ExportRows(TableOperation):
    """Write a table to a file, and pass it through. Like any curator, it is never cached.

    Example:
        pipeline.run(ExportRows, inputs=clean.output("rows"), params={"path": "clean.parquet"})
    """

    name = "export_rows"
    description = "Write a table, and optionally its events, to files."

    class InputRole(StrEnum):
        rows = ROWS

    class OutputRole(StrEnum):
        rows = ROWS

    inputs = {ROWS: InputSpec(artifact_type=ArtifactTypes.ROWS)}
    outputs = {ROWS: OutputSpec(artifact_type=ArtifactTypes.ROWS)}

    class Params(BaseModel):
        path: str = Field(
            description="The file to write or replace. Its extension sets the format."
        )
        events: str | None = Field(default=None, description="A file for the events.")
        system_columns: bool = Field(default=False, description="Write every _dw_ column.")

    params: Params

    def get_associated_types(self, role: str) -> Sequence[str]:
        return ()

    def bind_run(self, environment: RunEnvironment) -> Self:
        bound = self.model_copy()
        bound.__dict__["_dry"] = environment.dry_run
        return bound

    def execute_curator(
        self, inputs: dict[str, pl.DataFrame], step_number: int, artifact_store: ArtifactStore
    ) -> PassthroughResult:
        assert artifact_store.scope is not None
        stream, *others = artifact_store.scope.wired
        if others:
            raise InputError(
                "ExportRows writes one table. To join tables, ingest their files together."
            )
        if not self.__dict__.get("_dry"):
            table = RowTable(artifact_store.catalog, stream, artifact_store.history)
            export_rows(table, self.params.path, system_columns=self.params.system_columns)
            if self.params.events:
                export_events(table, self.params.events)
        return PassthroughResult(passthrough={ROWS: inputs[ROWS]["artifact_id"].to_list()})
