"""Buffers a step's results as they arrive, and commits them by time and size."""

import time
from collections import Counter
from pathlib import Path

import polars as pl

from artisan_dagster.cache.lookup import OUTPUT_SCHEMA
from artisan_dagster.core.records import MEMORY_BUDGET, Failure, Persistence, Record, UnitResult
from artisan_dagster.core.redaction import redact_unit_result
from artisan_dagster.storage.blobs import is_in_file
from artisan_dagster.storage.leases import EVERYTHING
from artisan_dagster.store.store import PendingCommit, Store

COMMIT_SECONDS = 30.0
_RECORD_BYTES = 400


class Collector:
    """Buffers at most about `MEMORY_BUDGET`. The last `batch` is published with the step."""

    def __init__(self, store: Store, pending: PendingCommit) -> None:
        self.store, self.batch, self._leases = store, pending.batch, pending.leases
        self.failed_indexes: list[int] = []
        """The indexes of the units whose first operation failed."""
        self.failures_by_step: Counter[str] = Counter()
        self.first_failure: Failure | None = None
        self.reusable = True
        """Every result is cacheable, and none has content in an external file, which can be deleted."""
        self._outputs: list[pl.DataFrame] = []
        self._unindexed_results: list[UnitResult] = []
        self._log_paths: list[Path] = []
        self._buffered_bytes, self._committed_at = 0, time.monotonic()

    def add_results(self, results: list[UnitResult], log_path: Path | None = None) -> None:
        self.batch.results += results
        self._unindexed_results += results
        self._log_paths += [log_path] if log_path else []
        self._buffered_bytes += self._account_for_records(
            [record for result in results for record in result.records]
        )
        for result in results:
            if result.log or result.failures:
                redact_unit_result(result)  # A worker knows only its own operations' secrets.
            self._buffered_bytes += len(result.log)
            if result.key is None:
                self.reusable = False
            if result.failures:
                if result.failures[0].step_id == result.step_id:
                    self.failed_indexes.append(result.index)
                self.first_failure = self.first_failure or result.failures[0]
                self.failures_by_step.update(failure.step_id for failure in result.failures)
                self._buffered_bytes += sum(
                    len(f.traceback) + len(f.log) + _RECORD_BYTES for f in result.failures
                )
        self._commit_if_due()

    def add_records(self, records: list[Record]) -> None:
        """Add new artifacts. They are committed together, because one may be another's parent."""
        self.batch.records += records
        self._buffered_bytes += self._account_for_records(records)
        if self._buffered_bytes > MEMORY_BUDGET:
            self.commit_batch()

    def _account_for_records(self, records: list[Record]) -> int:
        """Return the memory size of `records`, and clear `reusable` if one is an external file."""
        size = 0
        for record in records:
            size += _RECORD_BYTES + len(record.content or b"")
            if record.path and record.fate != Persistence.DISCARDED and is_in_file(record):
                self.reusable = False
        return size

    def _commit_if_due(self) -> None:
        if (
            self._buffered_bytes > MEMORY_BUDGET
            or time.monotonic() - self._committed_at > COMMIT_SECONDS
        ):
            self.commit_batch()

    def commit_batch(self) -> None:
        self._index_outputs()
        uncached = (r for r in self.batch.results if r.records and (r.failures or not r.key))
        if self.batch.records or any(uncached):
            self._leases[0].add(EVERYTHING)
        self.store.commit(self.batch)
        self.batch.clear()
        for log_path in self._log_paths:
            log_path.unlink(missing_ok=True)
        self._log_paths, self._buffered_bytes, self._committed_at = [], 0, time.monotonic()

    def _index_outputs(self) -> None:
        results, self._unindexed_results = self._unindexed_results, []
        columns = [
            [result.index for result in results for _ in result.records],
            [port for result in results for port in result.ports],
            [record.artifact_id for result in results for record in result.records],
        ]
        self._outputs.append(
            pl.DataFrame(dict(zip(OUTPUT_SCHEMA, columns, strict=True)), OUTPUT_SCHEMA)
        )

    def get_outputs(self) -> pl.DataFrame:
        """Return a row for every output added so far, with the columns of `OUTPUT_SCHEMA`."""
        self._index_outputs()
        return pl.concat(self._outputs)
