"""Creates a store's tables and marker file, and records its `files_root`."""

import os
from pathlib import Path

from artisan_dagster.core.errors import StoreError
from artisan_dagster.core.thread_pool import map_in_threads
from artisan_dagster.storage.delta_table import Table
from artisan_dagster.storage.locks import FileLock
from artisan_dagster.store.layout import Layout
from artisan_dagster.store.schemas import SCHEMAS, open_table


def initialize_store(layout: Layout, files_root: Path | None) -> None:
    """Create the store unless it exists, and check that it is writable. Safe to call concurrently."""
    layout.root.mkdir(parents=True, exist_ok=True)
    with FileLock(layout.lock):
        layout.check_hard_links()
        if not layout.marker.exists():
            _create_tables(layout)
            layout.write_marker(
                {"id": os.urandom(8).hex(), "files_root": files_root and str(files_root)}
            )
        marker = layout.read_marker()
        recorded_root = Path(marker.get("files_root") or layout.root)
        if files_root and files_root != recorded_root:
            if (recorded_root / "blobs").exists():
                raise StoreError(
                    f"This store keeps its large files in {recorded_root}. Omit files_root, or "
                    f"move {recorded_root / 'blobs'} to {files_root} first."
                )
            layout.write_marker(marker | {"files_root": str(files_root)})


def _create_tables(layout: Layout) -> None:
    directories = [layout.root / name for name in SCHEMAS]
    for path in directories:
        if path.exists() and not (path / "_delta_log").exists() and any(path.iterdir()):
            raise StoreError(
                f"{layout.root} is not a store, and {path} already contains other files. Set "
                "delta_root to a dedicated directory."
            )
    list(map_in_threads(Table.create, map(open_table, directories)))
