"""Moves the content of a unit's outputs out of its sandbox, inline or into `staging`."""

import os
import shutil
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from artisan_dagster.artifacts.base import verify_file_hash
from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core import identity
from artisan_dagster.core.records import INLINE_LIMIT, MEMORY_BUDGET, Record


def stage_outputs(
    outputs: Iterable[list[Record]],
    inputs: Iterable[list[Record]],
    staging: Path,
    sandbox: Path,
    files_dir: Path | None,
) -> None:
    """Inline each record's content if it is small, or else move or copy it to a staged file.

    A reference to a file outside `sandbox`, or to an input's blob, is left as a reference.
    """
    inline_bytes, blob_paths = 0, None
    staged: dict[str, str] = {}
    for record in chain.from_iterable(outputs):
        source = record.path
        if record.content is not None and type(record.content) is not bytes:
            record.content = bytes(record.content)  # The operation may modify its buffer later.
        if source is None and record.size_bytes <= INLINE_LIMIT:  # It is in memory already.
            continue
        if blob_paths is None:
            blob_paths = {other.path for other in chain.from_iterable(inputs) if _is_blob(other)}
        if source in blob_paths:
            continue
        real_path = Path(os.path.realpath(source)) if source else None
        is_temporary = real_path is not None and real_path.is_relative_to(sandbox)
        if record.artifact_type == ArtifactTypes.FILE_REF and not is_temporary:
            record.path = str(real_path) if Path(source or "").is_relative_to(sandbox) else source
            continue
        is_file_type = record.artifact_type in (ArtifactTypes.FILE_REF, ArtifactTypes.LARGE_FILE)
        if not is_file_type and record.size_bytes <= INLINE_LIMIT and inline_bytes < MEMORY_BUDGET:
            inline_bytes += record.size_bytes
            if source:
                record.content = Path(staged.get(record.content_hash, source)).read_bytes()
                record.path = None
                verify_file_hash(source, identity.content_hash(record.content), record.content_hash)
            continue
        if record.content_hash not in staged:
            target = staged[record.content_hash] = f"{staging}/{os.urandom(12).hex()}.blob"
            if real_path is None:
                Path(target).write_bytes(record.content or b"")
            # A file with another hard link can still be modified through it, so it is copied.
            elif (
                is_temporary or (files_dir and real_path.is_relative_to(files_dir))
            ) and real_path.stat().st_nlink == 1:
                shutil.move(real_path, target)
            else:
                with open(target, "wb") as file:
                    verify_file_hash(
                        str(real_path), identity.file_hash(real_path, file), record.content_hash
                    )
                shutil.copymode(real_path, target)
        record.content, record.path, record.staged = None, staged[record.content_hash], True


def _is_blob(record: Record) -> bool:
    return record.size_bytes > INLINE_LIMIT and (record.path or "").endswith(record.content_hash)
