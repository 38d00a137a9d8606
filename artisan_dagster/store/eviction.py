"""Removes stored objects, in an order that leaves a valid store if the process is killed."""

import shutil
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from artisan_dagster.storage.delta_table import Table
from artisan_dagster.store.frames import match_values
from artisan_dagster.store.inventory import OBJECT_KEY, Inventory, StoredObjectKind
from artisan_dagster.store.schemas import SCHEMAS
from artisan_dagster.store.sharing import Peers
from artisan_dagster.store.store import Store

DELETED_SUFFIX = ".deleted"


def sum_sizes(objects: pl.DataFrame) -> int:
    return int(objects["size_bytes"].sum())


def subtract_objects(objects: pl.DataFrame, excluded: pl.DataFrame) -> pl.DataFrame:
    return objects.join(excluded, on=OBJECT_KEY, how="anti", maintain_order="left")


def find_shared_objects(inventory: Inventory, objects: pl.DataFrame, peers: Peers) -> pl.DataFrame:
    """Return the blobs and directories among `objects` that another store may need."""
    files = objects.filter(pl.col("kind") != StoredObjectKind.INLINE.value)
    if peers.unreadable or files.is_empty():
        return files
    links = (Inventory(peer, inventory.directories.values()).links for peer in peers.stores)
    shared = [files.join(peer_links, on=OBJECT_KEY, how="semi") for peer_links in links]
    return pl.concat([files.clear(), *shared]).unique()


def list_tables(store: Store) -> list[Table]:
    return [*store.tables.values(), *(store.held_tables.values() if store.has_held() else ())]


def delete_path(path: Path) -> None:
    """Delete a file or a directory. A directory is renamed first, so none is seen half deleted."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    shutil.rmtree(path.rename(path.with_suffix(DELETED_SUFFIX)), ignore_errors=True)


def evict_objects(store: Store, inventory: Inventory, objects: pl.DataFrame) -> None:
    """Remove rows of `inventory.objects` from the store. The caller holds the lock."""
    if objects.is_empty():
        return
    names = {kind: objects.filter(kind=kind.value)["name"] for kind in StoredObjectKind}
    _record_eviction(
        store, pl.concat([names[StoredObjectKind.INLINE], names[StoredObjectKind.BLOB]])
    )
    for name in names[StoredObjectKind.BLOB]:
        delete_path(inventory.blobs[name])
    for table in list_tables(store):
        if table.path.name == "contents" and len(names[StoredObjectKind.INLINE]):
            _delete_contents(table, names[StoredObjectKind.INLINE])
    # Last, because an artifact that refers to a directory is a cache hit while it has content.
    for name in names[StoredObjectKind.DIRECTORY]:
        delete_path(inventory.directories[name])


def _record_eviction(store: Store, hashes: pl.Series) -> None:
    """Record the eviction beforehand, so that `verify` does not report a partial one as damage."""
    now = datetime.now(UTC)
    store.layout.write_marker(store.layout.read_marker() | {"cleaned_at": now.isoformat()})
    evicted_at = pl.lit(now, SCHEMAS["evicted"]["evicted_at"])
    rows = hashes.unique().to_frame("content_hash").with_columns(evicted_at=evicted_at)
    store.tables["evicted"].append(rows)


def _delete_contents(table: Table, hashes: pl.Series) -> None:
    """Rewrite the files that hold `hashes` one at a time, which needs little free space."""
    is_kept = ~match_values("content_hash", hashes)
    for name in list(table.list_files()):
        if not table.read(lambda rows: rows.select(is_kept), [name]).to_series().all():
            table.replace_files([name], table.read(lambda rows: rows.filter(is_kept), [name]))
            (table.path / name).unlink()
