"""Reads complete results from an array's directory, and rebinds them to the current step."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from artisan_dagster.backends.slurm.arrays import Chunk
from artisan_dagster.core import identity
from artisan_dagster.core.records import UnitResult
from artisan_dagster.core.redaction import redact_unit_result
from artisan_dagster.worker.result_log import iter_results
from artisan_dagster.worker.task import Stage


def read_new_results(
    chunk: Chunk, stages: Sequence[Stage], workspace: Path
) -> Iterator[tuple[int, UnitResult, int]]:
    """Yield each new result that the step needs, with its position and its encoded size.

    A result log may become visible before the files that it names. Reading then stops at that
    result, until the next call.
    """
    manifest = chunk.array.manifest
    step_ids = dict(zip(manifest.step_ids, (stage.step_id for stage in stages), strict=True))
    step_numbers = dict(zip(manifest.step_numbers, (s.step_number for s in stages), strict=True))
    job_metadata = identity.encode_canonical_json({"slurm_job": chunk.job_id})
    for result, end in iter_results(chunk.files.result_log, chunk.offset):
        position, size = chunk.read_count, end - chunk.offset
        index = chunk.indexes[position]
        if index is not None and not _move_files(result, workspace):
            return
        chunk.read_count, chunk.offset = position + 1, end
        if index is None:
            continue
        result.index = index
        if result.failures:  # The supervisor logs a dead worker's output without knowing secrets.
            redact_unit_result(result)
        if result.metadata:
            metadata = json.loads(result.metadata)
            result.metadata = identity.encode_canonical_json(metadata | {"slurm_job": chunk.job_id})
        else:
            result.metadata = job_metadata
        if chunk.array.reattached:
            result.step_id = step_ids[result.step_id]
            result.failures = [replace(f, step_id=step_ids[f.step_id]) for f in result.failures]
            for record in result.records:
                record.step_number = step_numbers.get(record.step_number or 0, record.step_number)
        yield position, result, size


def _move_files(result: UnitResult, workspace: Path) -> bool:
    """Move the staged files of `result` to `workspace`. Return False if any is incomplete."""
    staged = [record for record in result.records if record.staged and record.path]
    try:
        if any(_read_file_size(record.path or "") != record.size_bytes for record in staged):
            return False
    except FileNotFoundError:
        return False
    for path in {record.path or "" for record in staged}:
        shutil.move(path, workspace / os.path.basename(path))
    for record in staged:
        record.path = str(workspace / os.path.basename(record.path or ""))
    return True


def _read_file_size(path: str) -> int:
    with open(path, "rb") as file:  # Unlike stat, open revalidates the NFS attribute cache.
        return os.fstat(file.fileno()).st_size
