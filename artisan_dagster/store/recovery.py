"""Commits the unit results that a dead process left in its result logs."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import polars as pl

from artisan_dagster.core.errors import StoreError
from artisan_dagster.core.records import MEMORY_BUDGET, Record, UnitResult
from artisan_dagster.store.commit_batch import CommitBatch
from artisan_dagster.worker import result_log


@dataclass(frozen=True)
class ResultLogReplayer:
    """Passes staged results to `commit`. What cannot be decoded or committed goes to `quarantine`."""

    commit: Callable[[CommitBatch], None]
    quarantine: Callable[[UnitResult | Path, BaseException], None]

    def replay_directory(self, directory: Path) -> None:
        """Commit the cacheable successes in the result logs of `directory`."""
        results: list[UnitResult] = []
        size_bytes = 0
        for path in list(directory.glob(f"*{result_log.SUFFIX}")):
            size_bytes += path.stat().st_size
            try:
                for result, _ in result_log.iter_results(path, 0):
                    if result.key and not result.failures and all(map(_is_intact, result.records)):
                        results.append(result)
            except msgspec.DecodeError as error:
                self.quarantine(path, error)
            if size_bytes > MEMORY_BUDGET:
                self._commit_or_quarantine(results)
                results, size_bytes = [], 0
        self._commit_or_quarantine(results)

    def _commit_or_quarantine(self, results: list[UnitResult]) -> None:
        """Commit `results`. If their content prevents that, isolate the invalid ones by bisection."""
        try:
            self.commit(CommitBatch(results=results))
        except StoreError, MemoryError:  # Not caused by the results, which stay for the next try.
            raise
        except (Exception, pl.exceptions.PanicException) as error:
            if len(results) == 1:
                return self.quarantine(results[0], error)
            for half in (results[: len(results) // 2], results[len(results) // 2 :]):
                self._commit_or_quarantine(half)


def _is_intact(record: Record) -> bool:
    """Return False if the staged file of `record` is missing or has the wrong size."""
    if not record.staged or record.path is None:
        return True
    return os.path.exists(record.path) and os.path.getsize(record.path) == record.size_bytes
