"""A store for dry runs, which commits to memory and writes nothing to disk."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from artisan_dagster.core.records import Record, StepRecord
from artisan_dagster.storage import leases
from artisan_dagster.storage.blobs import Blobs
from artisan_dagster.storage.delta_table import MemoryTable
from artisan_dagster.storage.leases import Lease
from artisan_dagster.store import frames
from artisan_dagster.store.catalog import Catalog, Layer
from artisan_dagster.store.commit_batch import AppendBuilder, Appends
from artisan_dagster.store.history import History
from artisan_dagster.store.layout import StrPath
from artisan_dagster.store.schemas import HELD_TABLES, SCHEMAS
from artisan_dagster.store.store import Store


class _DryRunBlobs(Blobs):
    """Blobs that a real run would store. The content stays in its record or its source file."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.records: dict[str, Record] = {}

    def add(self, record: Record) -> None:
        self.records.setdefault(record.content_hash, record)

    def get_path(self, content_hash: str) -> str:
        record = self.records.get(content_hash)
        return record.path if record and record.path else super().get_path(content_hash)


class _DryRunCatalog(Catalog):
    blobs: _DryRunBlobs

    def iter_records(self, ids: Iterable[str] | pl.Series, **options: bool) -> Iterator[Record]:
        for record in super().iter_records(ids, **options):
            if options.get("content", True) and (
                unwritten := self.blobs.records.get(record.content_hash)
            ):
                record.content, record.path = unwritten.content, record.path or unwritten.path
            yield record


class _DryRunAppendBuilder(AppendBuilder):
    def build_contents(self, records: Sequence[Record]) -> Appends:
        for record in records:
            self.catalog.blobs.add(record)
        hashes = pl.Series("content_hash", [record.content_hash for record in records], pl.String)
        yield (
            self.layer["contents"],
            hashes.to_frame().with_columns(content=pl.lit(None, pl.Binary)),
        )


class _NullLease(Lease):
    def __init__(self) -> None:
        pass

    def add(self, key: str) -> None:
        pass

    def release(self) -> None:
        pass

    def remove(self) -> None:
        pass


class DryRunStore(Store):
    """A store as it would be after a run. The real store, if it exists, is only read."""

    builder_class = _DryRunAppendBuilder

    def __init__(self, delta_root: StrPath, *, staging_root: StrPath | None = None) -> None:
        super().__init__(delta_root, staging_root=staging_root)
        self._memory = _create_memory_layer(SCHEMAS)
        self._held_memory = _create_memory_layer(HELD_TABLES)
        self.blobs = _DryRunBlobs(self.blobs.root)
        real: list[Layer] = [self.tables] if self.layout.marker.exists() else []
        self.catalog = _DryRunCatalog([*real, self._memory], self.blobs)
        self.history = History(self.catalog)
        for root in {self.staging, self.layout.staging}:
            for directory in leases.list_abandoned_directories(root):
                with suppress(FileNotFoundError):  # A real run has just recovered it.
                    self._replay_result_logs(directory)

    def _read_marker(self) -> dict[str, Any]:
        return super()._read_marker() if os.path.exists(self.layout.marker) else {}

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        yield

    def acquire_lease(self, keys: Iterable[str]) -> Lease:
        return _NullLease()

    def recover_staged_results(self) -> None:
        pass

    def _add_to_quarantine(self, staged: object, error: BaseException) -> None:
        pass

    def has_held(self) -> bool:
        return True

    def with_held(self) -> Catalog:
        real = self.catalog.with_layer(self.held_tables) if super().has_held() else self.catalog
        return real.with_layer(self._held_memory)

    def _get_writable_layers(self, create_held: bool) -> tuple[Layer, Layer]:
        return self._memory, self._held_memory

    def _add_steps(self, records: list[StepRecord]) -> int:
        self._memory["steps"].append(frames.build_step_rows(records))
        return 0


def _create_memory_layer(names: Iterable[str]) -> Layer:
    return {name: MemoryTable(partial(pl.DataFrame, schema=SCHEMAS[name])) for name in names}
