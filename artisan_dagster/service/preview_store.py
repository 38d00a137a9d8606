"""Stores previews as files, so that any server on the store can read, wait for or cancel one.

The process that runs a preview holds its lock file. A `running` preview whose lock is free has
lost its server, and is marked `failed`.
"""

import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.service.messages import Preview, PreviewResult, Problem
from artisan_dagster.service.roots import AllowedRoots
from artisan_dagster.storage.locks import FileLock, try_lock

RETENTION_SECONDS = 3600
_MAX_STORED = 200
_MAX_RUNNING = 16
_POLL_SECONDS = 0.01

PreviewTask = Callable[[Callable[[], bool]], PreviewResult]
"""Computes a preview. Its argument returns whether the preview has been cancelled."""


def _mark_failed(preview: Preview, error: OperatorError) -> Preview:
    return preview.model_copy(update={"status": "failed", "error": Problem.from_error(error)})


class PreviewStore:
    """This user's previews on one store."""

    def __init__(self, roots: AllowedRoots) -> None:
        self._roots, self._directory = roots, roots.private_directory / "previews"
        self._threads: list[threading.Thread] = []

    def _get_path(self, preview_id: str, suffix: str) -> Path:
        return self._directory / f"{preview_id}.{suffix}"

    def _lock_directory(self) -> FileLock:
        self._roots.create_private_directory()
        self._directory.mkdir(exist_ok=True)
        return FileLock(self._directory / "lock")

    def _write_preview(self, preview: Preview) -> None:
        partial = self._get_path(preview.preview_id, "partial")
        partial.write_text(preview.model_dump_json(), "utf-8")
        partial.replace(self._get_path(preview.preview_id, "json"))

    def _delete_expired(self) -> None:
        stored = sorted((path.stat().st_mtime, path) for path in self._directory.glob("*.json"))
        for rank, (mtime, path) in enumerate(reversed(stored)):
            expired = rank >= _MAX_STORED or time.time() - mtime > RETENTION_SECONDS
            if expired and (lock := try_lock(self._get_path(path.stem, "lock"))):
                with lock:
                    for file in self._directory.glob(f"{path.stem}.*"):
                        file.unlink()

    def start(self, preview: Preview, task: PreviewTask) -> None:
        """Run `task` in a thread, unless a preview with the same id is already running."""
        with self._lock_directory():
            self._delete_expired()
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            if len(self._threads) >= _MAX_RUNNING:
                message = f"{_MAX_RUNNING} previews are running. Wait for one, or cancel one."
                raise OperatorError("too_many_previews", message)
            if lock := try_lock(self._get_path(preview.preview_id, "lock")):
                self._get_path(preview.preview_id, "cancel").unlink(missing_ok=True)
                self._write_preview(preview)
                self._threads.append(
                    threading.Thread(target=self._run_task, args=(preview, task, lock))
                )
                self._threads[-1].start()

    def _run_task(self, preview: Preview, task: PreviewTask, lock: FileLock) -> None:
        with lock:
            try:
                result = task(self._get_path(preview.preview_id, "cancel").exists)
                finished = preview.model_copy(update={**dict(result), "status": "done"})
            except OperatorError as error:
                finished = _mark_failed(preview, error)
            # Release `lock` first, so that a client that reads the result can restart the preview.
            with self._lock_directory(), lock:
                self._write_preview(finished)

    def _read_preview(self, preview_id: str) -> Preview:
        path = self._get_path(preview_id, "json")
        with self._lock_directory(), suppress(FileNotFoundError):
            if (
                re.fullmatch("[0-9a-f]{32}", preview_id)
                and time.time() - path.stat().st_mtime <= RETENTION_SECONDS
            ):
                preview = Preview.model_validate_json(path.read_bytes())
                if preview.status == "running" and (lock := try_lock(path.with_suffix(".lock"))):
                    with lock:
                        error = OperatorError(
                            "preview_failed", "The server stopped before the preview finished."
                        )
                        self._write_preview(preview := _mark_failed(preview, error))
                return preview
        message = f"There is no preview {preview_id!r}. Previews are kept for an hour."
        raise OperatorError("preview_not_found", message)

    def get(self, preview_id: str, wait_seconds: float = 0) -> Preview:
        """Return the preview when it finishes, or its current state after `wait_seconds`."""
        deadline = time.monotonic() + wait_seconds
        while (preview := self._read_preview(preview_id)).status == "running":
            if time.monotonic() >= deadline:
                break
            time.sleep(_POLL_SECONDS)
        return preview

    def cancel(self, preview_id: str) -> Preview:
        """Cancel a running preview. A finished preview is returned unchanged."""
        if self._read_preview(preview_id).status == "running":
            self._get_path(preview_id, "cancel").touch()
        return self.get(preview_id, wait_seconds=10)

    def join_threads(self) -> None:
        """Wait until the results of this process's previews are written."""
        for thread in self._threads:
            thread.join()
