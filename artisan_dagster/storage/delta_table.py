"""A Delta table with filtered reads, appends and automatic compaction."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import polars as pl

from artisan_dagster.core.errors import StoreError
from artisan_dagster.storage.key_index import KeyIndex

if TYPE_CHECKING:
    from deltalake import DeltaTable

Query = Callable[[pl.LazyFrame], pl.LazyFrame]

_CONFIGURATION = {
    "delta.checkpointInterval": "16",
    "delta.dataSkippingNumIndexedCols": "0",
    "delta.deletedFileRetentionDuration": "interval 1 hours",
    "delta.logRetentionDuration": "interval 1 days",
}
_ROW_GROUP_BYTES = 8 << 20
_SMALL_FILE_BYTES = 1 << 20
_TINY_FILE_BYTES = 64 << 10
_MAX_SMALL_FILES = 16
_KEPT_VERSIONS = 64
_SMALL_ROWS_BYTES = 4 << 20
_CACHE_BYTES = 16 << 20
_LARGE_SUFFIX = ".full.parquet"
"""Marks a file whose rows are large in memory, even if it is small on disk. It is never merged."""


@dataclass(frozen=True)
class TableSpec:
    """A table's schema, and the columns that lookups by value are optimized for.

    `key_column` holds hashes, and gets a `KeyIndex`. Compaction sorts by `sort_column`, and only a
    table that has one gets Parquet statistics.
    """

    schema: Mapping[str, pl.DataType]
    key_column: str | None = None
    sort_column: str | None = None


class RowSource(Protocol):
    """A table that can be queried and appended to."""

    def read(self, query: Query) -> pl.DataFrame: ...

    def find(self, keys: pl.Series, query: Query) -> pl.DataFrame:
        """Run `query` on the rows whose column `keys.name` has one of the values `keys`."""

    def append(self, frame: pl.DataFrame) -> None: ...

    def is_empty(self) -> bool: ...

    def iter_chunks(self, keys: pl.Series) -> Iterator[pl.DataFrame]: ...


class MemoryTable:
    """Rows that are not stored: a curator's file references, or the results of a dry run."""

    def __init__(self, load: Callable[[], pl.DataFrame]) -> None:
        self._load = load
        self._lock = threading.Lock()

    @cached_property
    def _frame(self) -> pl.DataFrame:
        return self._load()

    def read(self, query: Query) -> pl.DataFrame:
        return query(self._frame.lazy()).collect()

    def find(self, keys: pl.Series, query: Query) -> pl.DataFrame:
        return self.read(lambda rows: _filter_by_keys(query(rows), keys))

    def iter_chunks(self, keys: pl.Series) -> Iterator[pl.DataFrame]:
        yield self._frame.filter(_match_keys(keys))

    def is_empty(self) -> bool:
        return self._frame.is_empty()

    def append(self, frame: pl.DataFrame) -> None:
        with self._lock:
            self._frame = pl.concat([self._frame, frame.select(self._frame.columns)])


class Table:
    """A Delta table. Writers must hold the store's lock.

    Polars reads and writes the Parquet files, and delta-rs maintains the log. That is several
    times faster than passing rows through delta-rs, and keeps content out of the log's statistics.
    """

    def __init__(self, path: Path, spec: TableSpec) -> None:
        self.path, self.schema, self._sort_column = path, dict(spec.schema), spec.sort_column
        self._delta: DeltaTable | None = None
        self._files: dict[str, int] = {}
        self._cached_frames: dict[str, pl.DataFrame] = {}
        self._listed_version = -1
        self._lock = threading.RLock()
        self._key_column, self._index = spec.key_column, KeyIndex()

    @contextmanager
    def _convert_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except (Exception, pl.exceptions.PanicException) as error:
            self._delta, self._listed_version = None, -1
            raise StoreError(
                f"Cannot {action} the table {self.path}: {error}. Nothing committed was changed."
            ) from error

    def create(self) -> None:
        from deltalake import DeltaTable, Schema

        with self._convert_errors("create"):
            fields = [_build_delta_field(name, dtype) for name, dtype in self.schema.items()]
            schema = Schema.from_json(json.dumps({"type": "struct", "fields": fields}))
            self._delta = DeltaTable.create(
                self.path, schema, "ignore", configuration=_CONFIGURATION
            )

    def _get_log_path(self, version: int) -> str:
        return f"{self.path}/_delta_log/{version:020}.json"

    def _load_latest(self) -> DeltaTable:
        # Imported lazily: a worker may load a user's module that imports this one.
        from deltalake import DeltaTable

        if self._delta is None or not os.path.exists(self._get_log_path(self._delta.version())):
            self._delta, self._listed_version = DeltaTable(self.path), -1
        else:
            self._delta.update_incremental()
        if self._listed_version != self._delta.version():
            added = self._delta.get_add_actions()
            paths, sizes = (added.column(name).to_pylist() for name in ("path", "size_bytes"))
            self._files, self._listed_version = (
                dict(zip(paths, sizes, strict=True)),
                self._delta.version(),
            )
        return self._delta

    def list_files(self) -> dict[str, int]:
        """Return the size in bytes of each data file of the latest version, by file name."""
        with self._lock, self._convert_errors("read"):
            # Two `stat` calls detect a new version, whereas delta-rs would list the entire log.
            last_entry, next_entry = (
                self._get_log_path(self._listed_version),
                self._get_log_path(self._listed_version + 1),
            )
            if os.path.exists(next_entry) or not os.path.exists(last_entry):
                self._load_latest()
            return self._files

    def is_empty(self) -> bool:
        return not self.list_files()

    def get_version(self) -> int:
        self.list_files()
        return self._listed_version

    def scan(self, files: Sequence[str], **options: Any) -> pl.LazyFrame:
        if not files:
            return pl.LazyFrame(schema=self.schema)
        paths = [f"{self.path}/{name}" for name in files]
        return pl.scan_parquet(
            paths, schema=self.schema, glob=False, hive_partitioning=False, **options
        )

    def _scan_cached(self, names: Sequence[str], files: dict[str, int]) -> pl.LazyFrame:
        """Return the rows of the files `names`. Tiny files are cached: opening dominates a query."""
        tiny = {name for name in names if _is_tiny(name, files)}
        cached = {name: rows for name, rows in self._cached_frames.items() if name in files}
        if new := sorted(tiny - cached.keys()):
            loaded = self.scan(new, include_file_paths="file").collect()
            parts = loaded.partition_by("file", include_key=False, as_dict=True)
            cached |= {Path(path).name: rows for (path,), rows in parts.items()}
        self._cached_frames = cached
        if not (kept := [cached[name] for name in names if name in cached]):
            return self.scan(names)
        others = [name for name in names if name not in cached]
        rows = pl.concat(kept).lazy()
        return pl.concat([self.scan(others), rows]) if others else rows

    def list_unreferenced_files(self) -> list[Path]:
        """Return the data files that the latest version does not reference."""
        files = self.list_files()
        return [path for path in self.path.glob("part-*.parquet") if path.name not in files]

    def read(self, query: Query, file_names: Sequence[str] | None = None) -> pl.DataFrame:
        """Run `query` on the table, or on the data files `file_names`."""
        if file_names is None:
            return self._read_with_retry(query, list)
        return self._read_with_retry(
            query, lambda files: [n for n in file_names if n in files or (self.path / n).exists()]
        )

    def find(self, keys: pl.Series, query: Query) -> pl.DataFrame:
        return self._read_with_retry(
            lambda rows: _filter_by_keys(query(rows), keys),
            lambda files: self._find_candidate_files(files, keys),
        )

    def _find_candidate_files(self, files: dict[str, int], keys: pl.Series) -> list[str]:
        """Return the files that may contain `keys`: all small ones, and the matching large ones."""

        def read(name: str) -> pl.Series:
            return self.scan([name]).select(keys.name).collect().to_series()

        large = [name for name, size in files.items() if _is_large(name, size)]
        if keys.name != self._key_column or not large:
            return list(files)
        # Statistics skip most of a sorted table, which is cheaper than reading its keys.
        should_index = len(large) > 1 and self._sort_column is None
        matching = self._index.find_candidate_files(large, keys, read if should_index else None)
        excluded = set(large).difference(matching)
        return [name for name in files if name not in excluded]

    def _read_with_retry(
        self, query: Query, select_files: Callable[[dict[str, int]], list[str]]
    ) -> pl.DataFrame:
        while True:
            files = self.list_files()
            try:
                with self._convert_errors("read"):
                    return query(self._scan_cached(select_files(files), files)).collect()
            except StoreError:
                if self.list_files() == files:  # Otherwise `gc` replaced a file during the read.
                    raise

    def iter_chunks(self, keys: pl.Series) -> Iterator[pl.DataFrame]:
        """Yield the rows that match `keys`: those of all small files, then one large file at a time.

        This bounds memory use for tables with large values. Files without a match are not read.
        """
        where = _match_keys(keys)
        while True:
            files = self.list_files()
            small = [name for name, size in files.items() if not _is_large(name, size)]
            try:
                with self._convert_errors("read"):
                    large = [
                        name
                        for name in self._find_candidate_files(files, keys)
                        if name not in small
                    ]
                    for names in filter(None, (small, *([name] for name in large))):
                        yield self._scan_cached(names, files).filter(where).collect()
                return
            except StoreError:
                if self.list_files() == files:
                    raise

    def append(self, frame: pl.DataFrame) -> None:
        if frame.is_empty():
            return
        self.replace_files([], frame)
        small = [name for name, size in self.list_files().items() if not _is_large(name, size)]
        if len(small) > _MAX_SMALL_FILES:
            self._compact_files(small)

    def _compact_files(self, small: list[str]) -> None:
        """Merge small files, and delete the files that earlier merges replaced."""
        sizes = self.list_files()
        small.sort(key=sizes.__getitem__)
        # A file is merged only into one at least twice its size, so a row is rewritten few times.
        while len(small) > 2 and sizes[small[-1]] > sum(sizes[name] for name in small[:-1]):
            small.pop()
        with self._convert_errors("compact"):
            merged = self.scan(small).collect()
        if self._sort_column:
            merged = merged.sort(self._sort_column, maintain_order=True)
        self.replace_files(small, merged, data_change=False)
        with self._lock, self._convert_errors("compact"):
            self._load_latest().vacuum(dry_run=False)
            self._trim_log()

    def _trim_log(self) -> None:
        """Delete the log entries before an old checkpoint, since opening a table lists its log."""
        entries = sorted(self.path.glob("_delta_log/[0-9]*"))
        checkpoints = (
            int(path.name[:20]) for path in entries if path.name.endswith(".checkpoint.parquet")
        )
        first = max(
            (
                version
                for version in checkpoints
                if version <= self._listed_version - _KEPT_VERSIONS
            ),
            default=0,
        )
        for path in entries:
            if int(path.name[:20]) < first:
                path.unlink()

    def replace_files(
        self, old_files: Sequence[str], frame: pl.DataFrame, *, data_change: bool = True
    ) -> None:
        """Commit one transaction that adds `frame` and removes the files `old_files`."""
        from deltalake.transaction import AddAction, RemoveAction

        frame = frame[list(self.schema)] if frame.height else frame
        suffix = _LARGE_SUFFIX if frame.estimated_size() > _SMALL_ROWS_BYTES else ".parquet"
        name, now = f"part-{os.urandom(16).hex()}{suffix}", int(time.time() * 1000)
        path = self.path / name
        with self._lock, self._convert_errors("write"):
            delta = self._load_latest()
            actions: list[Any] = [
                RemoveAction(removed, data_change, now, self._files[removed], {})
                for removed in old_files
            ]
            try:
                if frame.height:
                    self._write_parquet(frame, path)
                    if self._key_column and _is_large(name, path.stat().st_size):
                        self._index.add_file(name, frame[self._key_column])
                    statistics = f'{{"numRecords":{frame.height}}}'
                    actions.append(
                        AddAction(name, path.stat().st_size, {}, now, data_change, statistics)
                    )
                delta.create_write_transaction(actions, "append", delta.schema())
                kept = {file: size for file, size in self._files.items() if file not in old_files}
                self._files = kept | ({name: actions[-1].size} if frame.height else {})
                self._listed_version += 1
                self._cache_frame(name, frame)
            except Exception:
                self._delta, self._listed_version = None, -1
                files = self.list_files()
                is_committed = name in files if frame.height else not files.keys() & set(old_files)
                if (
                    not is_committed
                ):  # An error can follow the commit, for example from a checkpoint.
                    path.unlink(missing_ok=True)
                    raise

    def _cache_frame(self, name: str, frame: pl.DataFrame) -> None:
        """Cache `frame` for the next steps, and evict the oldest files beyond `_CACHE_BYTES`."""
        cached, free_bytes = self._cached_frames | {name: frame}, float(_CACHE_BYTES)
        for file in [file for file in reversed(cached) if not _is_tiny(file, self._files)]:
            if (free_bytes := free_bytes - cached[file].estimated_size()) < 0:
                del cached[file]
        self._cached_frames = cached

    def _write_parquet(self, frame: pl.DataFrame, path: Path) -> None:
        row_group_size = frame.height * _ROW_GROUP_BYTES // max(int(frame.estimated_size()), 1)
        with open(path, "wb") as file:
            frame.write_parquet(
                file,
                compression_level=1,
                statistics=self._sort_column is not None,
                row_group_size=min(max(row_group_size, 1), 1 << 17),
            )


def _match_keys(keys: pl.Series) -> pl.Expr:
    return pl.col(keys.name).is_in(keys.implode())


def _filter_by_keys(rows: pl.LazyFrame, keys: pl.Series) -> pl.LazyFrame:
    if len(keys) < 1000:
        return rows.filter(_match_keys(keys))
    return rows.join(keys.to_frame().lazy(), on=keys.name, how="semi")


def _is_tiny(name: str, files: dict[str, int]) -> bool:
    return files.get(name, _TINY_FILE_BYTES) < _TINY_FILE_BYTES and not name.endswith(_LARGE_SUFFIX)


def _is_large(name: str, size: int) -> bool:
    return size >= _SMALL_FILE_BYTES or name.endswith(_LARGE_SUFFIX)


def _build_delta_field(name: str, dtype: pl.DataType) -> dict[str, Any]:
    names = {
        pl.String: "string",
        pl.Int64: "long",
        pl.Float64: "double",
        pl.Boolean: "boolean",
        pl.Binary: "binary",
        pl.Datetime: "timestamp",
        pl.List: {"type": "array", "elementType": "string", "containsNull": True},
    }
    return {"name": name, "type": names[type(dtype)], "nullable": True, "metadata": {}}
