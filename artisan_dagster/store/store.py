"""`Store`: opens a store, commits unit results to it, and publishes steps."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.records import Persistence, Record, Status, StepRecord, UnitResult
from artisan_dagster.core.thread_pool import prefetch_items
from artisan_dagster.storage import leases
from artisan_dagster.storage.blobs import Blobs, is_in_file
from artisan_dagster.storage.disk_errors import convert_disk_errors
from artisan_dagster.storage.leases import Lease
from artisan_dagster.storage.locks import FileLock
from artisan_dagster.store import frames, row_events
from artisan_dagster.store.catalog import Catalog, Layer
from artisan_dagster.store.commit_batch import AppendBuilder, CommitBatch
from artisan_dagster.store.files_root import prepare_files_directory, register_store
from artisan_dagster.store.history import History
from artisan_dagster.store.initialization import initialize_store
from artisan_dagster.store.layout import Layout, StrPath, resolve_local_path
from artisan_dagster.store.promotion import iter_promotion_batches
from artisan_dagster.store.quarantine import add_to_quarantine
from artisan_dagster.store.recovery import ResultLogReplayer
from artisan_dagster.store.schemas import HELD_TABLES, SCHEMAS, open_table


@dataclass
class PendingCommit:
    """A finished step that is not published yet.

    The step's record is the last of `records`. `promoted_ids` are the held artifacts that its
    outputs pass through, which must now be stored. `version` is the version of the `steps` table
    that contains the record, or None before `Store.publish`.
    """

    records: list[StepRecord]
    batch: CommitBatch = field(default_factory=CommitBatch)
    promoted_ids: pl.Series | None = None
    leases: list[Lease] = field(default_factory=list)
    version: int | None = None

    @property
    def record(self) -> StepRecord:
        return self.records[-1]


class Store:
    """A Delta store, opened for reading. `Store.create` also opens it for writing."""

    builder_class = AppendBuilder

    def __init__(
        self,
        delta_root: StrPath,
        *,
        files_root: StrPath | None = None,
        staging_root: StrPath | None = None,
    ) -> None:
        self.layout = Layout(resolve_local_path(delta_root))
        self.root = self.layout.root
        marker = self._read_marker()
        self.files_root = resolve_local_path(files_root or marker.get("files_root") or self.root)
        # Stores may share a `staging_root`, and must not recover each other's result logs.
        self.staging = (
            resolve_local_path(staging_root) / str(marker.get("id"))
            if staging_root
            else self.layout.staging
        )
        self.tables = {name: open_table(self.root / name) for name in SCHEMAS}
        self.held_tables = {name: open_table(self.layout.held / name) for name in HELD_TABLES}
        self.blobs = Blobs(self.files_root / "blobs")
        self.catalog = Catalog([self.tables], self.blobs)
        self.history = History(self.catalog)

    def _read_marker(self) -> dict[str, Any]:
        return self.layout.read_marker()

    @classmethod
    def create(
        cls,
        delta_root: StrPath,
        *,
        files_root: StrPath | None = None,
        staging_root: StrPath | None = None,
    ) -> Store:
        """Open a store for writing, creating it if needed, and recover dead runs' staged results."""
        layout = Layout(resolve_local_path(delta_root))
        with convert_disk_errors(layout.root):
            initialize_store(layout, resolve_local_path(files_root) if files_root else None)
            store = cls(delta_root, staging_root=staging_root)
            register_store(layout, store.files_root)
        store.recover_staged_results()
        return store

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        """Hold the store's write lock, which makes a check and the following append atomic."""
        with convert_disk_errors(self.root), FileLock(self.layout.lock):
            yield

    def with_held(self) -> Catalog:
        """Return a catalog that includes composites' held intermediates."""
        return self.catalog.with_layer(self.held_tables) if self.has_held() else self.catalog

    def has_held(self) -> bool:
        log = self.layout.held / HELD_TABLES[-1] / "_delta_log"
        return (log / f"{0:020}.json").exists() or (log / "_last_checkpoint").exists()

    def get_last_eviction_time(self) -> datetime:
        """Return the time of the last eviction, which may have removed any earlier step's outputs."""
        timestamp = self._read_marker().get("cleaned_at")
        return datetime.fromisoformat(timestamp) if timestamp else datetime.min.replace(tzinfo=UTC)

    def acquire_lease(self, keys: Iterable[str]) -> Lease:
        """Return a lease that protects `keys` (run ids, spec digests and stream ids) from `gc`."""
        with self.lock_for_writing():
            return Lease.create(self.layout.staging, keys)

    def acquire_workspace(self, lease: Lease) -> Lease:
        """Return the lease whose directory gets result logs: `lease`, or one in `staging_root`."""
        if self.staging == self.layout.staging:
            return lease
        with self.lock_for_writing():
            return Lease.create(self.staging, ())

    def prepare_files_directory(self, spec_digest: str, *, queued: bool) -> Path:
        """Return the parent of a step's `files_dir`s. `queued` units can outlive this process."""
        detached = queued or self.staging != self.layout.staging
        with convert_disk_errors(self.files_root):
            return prepare_files_directory(
                self.layout, self.files_root, spec_digest, detached=detached
            )

    def recover_staged_results(self) -> None:
        """Commit the finished units that dead runs left in staging."""
        with self.lock_for_writing():
            roots = {self.staging, self.layout.staging}
            abandoned = [lease for root in roots for lease in leases.acquire_abandoned_leases(root)]
        for lease in abandoned:
            self._replay_result_logs(lease.path)
            lease.remove()

    def _replay_result_logs(self, directory: Path) -> None:
        ResultLogReplayer(self.commit, self._add_to_quarantine).replay_directory(directory)

    def _add_to_quarantine(self, staged: UnitResult | Path, error: BaseException) -> None:
        with convert_disk_errors(self.root):
            add_to_quarantine(self.layout.quarantine, staged, error)

    def end_run(self, run_id: str, pipeline: str, status: Status) -> None:
        """Record a script run's final status. A run without one was killed, or is still running."""
        row = (run_id, pipeline, status.value, datetime.now(UTC))
        with self.lock_for_writing():
            self._get_writable_layers(False)[0]["runs"].append(
                pl.DataFrame([row], SCHEMAS["runs"], orient="row")
            )

    def commit(self, batch: CommitBatch) -> None:
        """Commit finished units. Rows that any writer has already committed are skipped."""
        records = batch.list_records()
        if records or batch.results or batch.streams or batch.file_hashes:
            with self._store_blobs_and_lock(records):
                self._append_batch(batch, records)

    @contextmanager
    def _store_blobs_and_lock(self, records: list[Record]) -> Iterator[None]:
        """Store the blobs of `records`, then hold the lock. Copying is slow, so it runs unlocked."""
        files = [record for record in records if is_in_file(record) and _needs_blob(record)]
        with convert_disk_errors(self.root):
            for record in files:
                self.blobs.add(record)
        with self.lock_for_writing():
            for record in files:  # `gc` may have deleted a blob before the lock was acquired.
                self.blobs.add(record)
            yield

    def _get_writable_layers(self, create_held: bool) -> tuple[Layer, Layer]:
        """Return the main tables and the held tables. With `create_held`, the latter exist."""
        if create_held and not self.has_held():
            self.held_tables = {name: open_table(self.layout.held / name) for name in HELD_TABLES}
            for table in self.held_tables.values():
                table.create()
        return self.tables, self.held_tables

    def _append_batch(self, batch: CommitBatch, records: list[Record]) -> None:
        """Append in dependency order, so that stopping at any point leaves a valid store."""
        by_persistence: dict[Persistence, list[Record]] = {
            persistence: [] for persistence in Persistence
        }
        for record in records:
            by_persistence[record.fate].append(record)
        stored, held, discarded = by_persistence.values()
        stored_layer, held_layer = self._get_writable_layers(bool(held))
        builder = self.builder_class(stored_layer, self.catalog)
        appends = chain(
            builder.build_file_hashes(batch.file_hashes),
            builder.build_discarded(held + discarded),
            builder.build_locations(stored + held),
            self.builder_class(held_layer, self.with_held()).build_artifacts(held) if held else (),
            builder.build_artifacts(stored),
            builder.build_executions(batch.results),
            builder.build_failures(batch.results),
            builder.build_streams(batch.streams),
        )
        for table, rows in prefetch_items(appends):
            table.append(rows)
        for stream_id, ids in batch.streams.items():
            self.catalog.cache_stream(stream_id, ids)

    def publish(self, pending: PendingCommit) -> int:
        """Commit a step's content, then its executions, then its record. This is idempotent.

        Return the version of the `steps` table that contains the record.
        """
        if pending.version is None:
            try:
                pending.version = self._commit_step(pending)
            except BaseException:
                # Released and not removed, so that a rerun in this process recovers the results.
                for lease in pending.leases:
                    lease.release()
                raise
            self.history.cache_records(pending.records)
            pending.batch = CommitBatch()
            for lease in pending.leases:
                lease.remove()
        return pending.version

    def _commit_step(self, pending: PendingCommit) -> int:
        records = pending.batch.list_records()
        if pending.promoted_ids is not None:
            self.commit(pending.batch)
            pending.batch, records = CommitBatch(), []
            for batch in iter_promotion_batches(
                pending.promoted_ids, self.catalog, self.with_held()
            ):
                self.commit(batch)
        with self._store_blobs_and_lock(records):
            self._append_batch(pending.batch, records)
            for rows in row_events.iter_uncommitted_rows(self.catalog, pending.records):
                self._get_writable_layers(False)[0]["row_events"].append(rows)
            return self._add_steps(pending.records)

    def _add_steps(self, records: list[StepRecord]) -> int:
        table = self.tables["steps"]
        if self.catalog.find_rows("steps", "step_id", pl.Series([records[-1].step_id])).is_empty():
            table.append(frames.build_step_rows(records))
        return table.get_version()


def _needs_blob(record: Record) -> bool:
    """Return whether the store copies the file of `record`. A user's file is only referenced."""
    is_external = record.artifact_type == ArtifactTypes.FILE_REF and not record.staged
    return record.fate != Persistence.DISCARDED and not is_external
