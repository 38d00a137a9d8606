"""Staged results that cannot be committed. They are moved aside, so that the store still opens."""

import os
from pathlib import Path

from artisan_dagster.core.records import UnitResult
from artisan_dagster.worker import result_log

_REASON_SUFFIX = ".txt"
_MAX_REASON_LENGTH = 500


def add_to_quarantine(directory: Path, staged: UnitResult | Path, error: BaseException) -> None:
    """Keep a result whose commit raised `error`, or a file of results whose decoding did."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{os.urandom(8).hex()}{result_log.SUFFIX}"
    if isinstance(staged, Path):
        subject = staged.name
        staged.move(path)
    else:
        subject = ", ".join(record.name for record in staged.records[:3])
        with open(path, "wb") as file:
            result_log.append_result(file, staged)
    reason = f"{subject}: {type(error).__name__}: {error}"[:_MAX_REASON_LENGTH]
    path.with_suffix(_REASON_SUFFIX).write_text(reason, errors="replace")


def list_quarantine_reasons(directory: Path) -> list[str]:
    return sorted(path.read_text(errors="replace") for path in directory.glob(f"*{_REASON_SUFFIX}"))
