"""The artifacts that hold rows: a table's shards, and the events of a row step.

A shard is Parquet bytes plus a view: a row selection, and a few columns that override the stored
ones. A filter's output is its input's bytes with a different view, so a long recipe stores the text
once, and once more for each step that edits it.
"""

import io
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from artisan_dagster.artifacts import recent_shards
from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.formats.arrow_casts import conform_to_schema

if TYPE_CHECKING:
    import pyarrow as pa

POSITION = "_dw_position"
"""The view column that selects stored rows by index. Without it, all rows are selected."""

_ROW_GROUP_SIZE = 1024  # Small, so that sampling reads few rows.


def normalize_column_name(name: str) -> str:
    """Normalize a column name for comparison, ignoring case and surrounding whitespace."""
    return name.strip().casefold()


def write_parquet(table: pa.Table, sink: Any, **options: Any) -> None:
    """Write `table` optimized for speed: light compression, no dictionaries and no statistics.

    Equal rows produce equal bytes, regardless of chunking. Types round-trip exactly, including
    the name of a list's item field.
    """
    import pyarrow.parquet as pq

    fast_options = {
        "compression": "lz4",
        "row_group_size": _ROW_GROUP_SIZE,
        "use_dictionary": False,
    }
    options = fast_options | {"use_compliant_nested_type": False} | options
    pq.write_table(table.combine_chunks(), sink, write_statistics=False, **options)


def serialize_parquet(table: pa.Table, **options: Any) -> bytes:
    write_parquet(table, sink := io.BytesIO(), **options)
    return sink.getvalue()


def serialize_view(view: pa.Table) -> bytes:
    deltas = dict.fromkeys({POSITION} & set(view.column_names), "DELTA_BINARY_PACKED")
    return serialize_parquet(view, row_group_size=None, column_encoding=deltas)


class RowsArtifact(Artifact):
    """One shard of a table. `read()` returns its rows, and `content` the same rows as Parquet."""

    artifact_type: str = "rows"
    view: bytes | None = Field(default=None, repr=False)
    arrow_schema: bytes = Field(default=b"", repr=False)

    @property
    def row_count(self) -> int:
        return int(self.metadata["rows"])

    @cached_property
    def row_schema(self) -> pa.Schema:
        import pyarrow as pa

        return pa.ipc.read_schema(pa.py_buffer(self.arrow_schema))

    @property
    def columns(self) -> list[str]:
        return list(self.row_schema.names)

    def read_view(self) -> pa.Table:
        import pyarrow as pa
        import pyarrow.parquet as pq

        if self.view is None:
            return pa.Table.from_batches([], pa.schema([]))
        return pq.ParquetFile(pa.BufferReader(self.view)).read(use_threads=False)

    def read(
        self, columns: Sequence[str] | None = None, positions: pa.Array | None = None
    ) -> pa.Table:
        """Return the rows, optionally restricted to `columns` and to `positions`."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        schema = self.row_schema
        schema = schema if columns is None else pa.schema(map(schema.field, columns))
        view = self.read_view()
        if positions is not None and view.num_columns:
            view = view.take(positions)
        indices = view[POSITION] if POSITION in view.column_names else positions
        if (table := recent_shards.get_table(self.content_hash)) is not None:
            name_map = self._map_stored_columns(table.schema, view, schema)
            table = table.select(list(name_map))
        else:
            # `read_stored_content` verifies the file's hash.
            read_all_bytes = (
                columns is None and positions is None
            ) or self._finalize_content() is not None
            source = (
                pa.BufferReader(self.read_stored_content())
                if read_all_bytes
                else self._get_file_path()
            )
            with pq.ParquetFile(source) as file:
                name_map = self._map_stored_columns(file.schema_arrow, view, schema)
                if positions is None:
                    table = file.read(list(name_map), use_threads=False)
                else:
                    table, indices = _read_row_groups(file, list(name_map), indices)
        table = table if indices is None else table.take(indices)
        if (
            names := [name_map.get(name, name) for name in table.column_names]
        ) != table.column_names:
            table = table.rename_columns(names)
        for name in set(view.column_names) & set(schema.names):
            table = table.append_column(schema.field(name).with_type(view[name].type), view[name])
        return conform_to_schema(table, schema)

    def _map_stored_columns(
        self, file: pa.Schema, view: pa.Table, requested: pa.Schema
    ) -> dict[str, str]:
        """Map the stored columns to read (at least one) to their names in the table."""
        stored = set(file.names) - set(view.column_names)
        # The table may use another file's variant of a name, in case or whitespace.
        variants = {normalize_column_name(name): name for name in stored - set(self.columns)}
        name_map = {
            n if n in stored else variants.get(normalize_column_name(n)): n for n in requested.names
        }
        stored_name_map = {
            name: table_name for name, table_name in name_map.items() if name is not None
        }
        return stored_name_map or {name: name for name in sorted(stored)[:1]}

    def read_content(self) -> bytes:
        return serialize_parquet(self.read(), row_group_size=None, use_compliant_nested_type=True)

    def _materialize_content(self, directory: Path) -> Path:
        path = directory / self._get_safe_filename()
        path.write_bytes(self.read_content())
        return path


def _read_row_groups(file: Any, names: list[str], indices: Any) -> tuple[pa.Table, pa.Array]:
    """Read only the row groups that contain `indices`. Also return those rows' new indices."""
    import polars as pl

    group, offset = pl.Series(indices) // _ROW_GROUP_SIZE, pl.Series(indices) % _ROW_GROUP_SIZE
    table = file.read_row_groups(group.unique().sort().to_list(), names, use_threads=False)
    return table, ((group.rank("dense") - 1) * _ROW_GROUP_SIZE + offset).to_arrow()


class RowEventsArtifact(RowsArtifact):
    """The events of one step for one shard, with one row per event."""

    artifact_type: str = "row_events"


# The stored bytes may include dropped rows, so `content` never exposes them.
RowsArtifact.content = property(RowsArtifact.read_content)  # type: ignore[assignment]
