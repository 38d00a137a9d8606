"""`gc`: evicts the content of older runs that can be recomputed from what the store keeps."""

import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from artisan_dagster.core.errors import InputError, StoreError
from artisan_dagster.storage import leases
from artisan_dagster.store import eviction, job_directories
from artisan_dagster.store.eviction import subtract_objects, sum_sizes
from artisan_dagster.store.files_root import DETACHED_SUFFIX, FILES
from artisan_dagster.store.inventory import (
    OBJECT_KEY,
    Inventory,
    StoredObjectKind,
    list_files_directories,
    list_files_parents,
    measure_size,
)
from artisan_dagster.store.layout import StrPath
from artisan_dagster.store.retention import Retention, find_kept_steps
from artisan_dagster.store.sharing import Peers, open_peers
from artisan_dagster.store.store import Store


@dataclass(frozen=True)
class GcReport:
    """What `gc` removed, or would remove. Sizes of content are before compression.

    `leftover_bytes` are in files that compaction replaced or a crash left. `deferred` means that a
    running step has outputs which nothing refers to yet, so no content was evicted this time.

    The `retained_*` fields describe the content that stays only because it cannot be recomputed.
    `delete_runs` releases it; `retained_runs` are the runs that hold it, oldest first.

    `shared_bytes` stay because another store with the same `files_root` may need them.
    `unreadable_stores` are the registry files of such stores that could not be opened.
    """

    applied: bool
    artifacts: int
    content_bytes: int
    leftover_bytes: int
    kept_runs: tuple[str, ...]
    live_runs: tuple[str, ...]
    deferred: bool
    retained_artifacts: int
    retained_bytes: int
    retained_bytes_by_reason: dict[str, int]
    retained_runs: tuple[str, ...]
    shared_bytes: int
    unreadable_stores: tuple[str, ...]


def gc(delta_root: StrPath, *, apply: bool = False, keep_runs: int = 1) -> GcReport:
    """Preview, or with `apply` carry out, the eviction of older runs' recomputable content.

    The latest `keep_runs` of each pipeline and partition are kept, and so are live runs. Content
    that cannot be recomputed, such as ingested data, stays until `delete_runs` releases it.

    Example:
        print(gc("runs/delta").content_bytes)
        gc("runs/delta", apply=True)
    """
    if keep_runs < 1:
        raise InputError(f"keep_runs must be at least 1, not {keep_runs}.")
    store = Store(delta_root)
    if apply:
        with suppress(StoreError):  # On a full disk, results stay staged until space is freed.
            store.recover_staged_results()
    with open_peers(store, lock=apply) as peers:
        live = leases.read_live_keys(store.layout.staging)
        inventory = Inventory(store, list_files_directories(store))
        retention = Retention(store, live, store.history.get_deleted_run_ids())
        recent_steps = find_kept_steps(store, live, keep_runs)
        recent = inventory.get_needed_objects(retention.get_working_set(recent_steps))
        retained = _find_retained_objects(inventory, retention, recent)
        unneeded = subtract_objects(subtract_objects(inventory.objects, recent), retained)
        if deferred := leases.EVERYTHING in live:
            unneeded = unneeded.clear()
        orphans = subtract_objects(unneeded, inventory.links)
        evicted = unneeded.join(inventory.links, on=OBJECT_KEY, how="semi")
        shared = eviction.find_shared_objects(inventory, unneeded, peers)
        evicted, orphans = subtract_objects(evicted, shared), subtract_objects(orphans, shared)
        # A crash between two appends leaves rows of `contents` that no artifact has.
        evicted = pl.concat([evicted, orphans.filter(kind=StoredObjectKind.INLINE.value)])
        leftovers = _list_leftovers(store, peers, live)
        # Unrecovered result logs may refer to orphan files.
        if not (apply and leases.list_abandoned_directories(store.layout.staging)):
            leftovers += _list_orphan_files(store, inventory, orphans, live)

        run_ids = dict.fromkeys(step.run_id for step in recent_steps)
        report = GcReport(
            applied=apply,
            artifacts=inventory.count_artifacts(evicted),
            content_bytes=sum_sizes(evicted),
            leftover_bytes=sum(map(measure_size, leftovers))
            + _collect_expired_arrays(store, apply),
            kept_runs=tuple(run_ids),
            live_runs=tuple(run_id for run_id in run_ids if run_id in live),
            deferred=deferred,
            retained_artifacts=inventory.count_artifacts(retained),
            retained_bytes=sum_sizes(retained),
            retained_bytes_by_reason=dict(
                retained.group_by("reason", maintain_order=True).agg(pl.sum("size_bytes")).rows()
            ),
            retained_runs=tuple(
                retention.find_dependent_runs(inventory.get_artifact_ids(retained))
            ),
            shared_bytes=sum_sizes(shared.join(inventory.links, on=OBJECT_KEY, how="semi")),
            unreadable_stores=tuple(map(str, peers.unreadable)),
        )
        if apply:
            # Deleting leftovers needs no free space, so it comes first: the disk may be full.
            for path in leftovers:
                eviction.delete_path(path)
            eviction.evict_objects(store, inventory, evicted)
            for parent in list_files_parents(store):
                with suppress(OSError):  # It is not empty.
                    if parent.name != FILES and _is_abandoned(store, parent, live):
                        parent.rmdir()
    return report


def _find_retained_objects(
    inventory: Inventory, retention: Retention, recent: pl.DataFrame
) -> pl.DataFrame:
    """Return the irreplaceable objects that are not in `recent`, each with its first `reason`."""
    parts = [
        inventory.get_needed_objects(ids).with_columns(reason=pl.lit(reason.value))
        for reason, ids in retention.find_retained(inventory.artifact_ids).items()
    ]
    objects = subtract_objects(pl.concat(parts), recent)
    return objects.unique(OBJECT_KEY, keep="first", maintain_order=True)


def _list_leftovers(store: Store, peers: Peers, live: set[str]) -> list[Path]:
    """Return replaced table files, partial blobs, and directories whose deletion was interrupted."""
    paths = [
        path for table in eviction.list_tables(store) for path in table.list_unreferenced_files()
    ]
    paths += list_files_directories(store, eviction.DELETED_SUFFIX)
    # A partial blob may be one that a live run is still copying.
    is_peer_live = any(leases.read_live_keys(peer.layout.staging) for peer in peers.stores)
    if not (live or is_peer_live or peers.unreadable):
        paths += [path for path in store.blobs if path.suffix]
    return paths


def _list_orphan_files(
    store: Store, inventory: Inventory, orphans: pl.DataFrame, live: set[str]
) -> list[Path]:
    """Return the blobs and directories that no artifact refers to, if they belong to `store`."""
    directories = [
        inventory.directories[name]
        for name in orphans.filter(kind=StoredObjectKind.DIRECTORY.value)["name"]
    ]
    paths = [path for path in directories if _is_abandoned(store, path.parent, live)]
    if store.files_root == store.root:  # Elsewhere, they may belong to an unregistered store.
        paths += [
            inventory.blobs[name]
            for name in orphans.filter(kind=StoredObjectKind.BLOB.value)["name"]
        ]
    return paths


def _is_abandoned(store: Store, parent: Path, live: set[str]) -> bool:
    """Return whether no result can still arrive that refers to a `files_dir` in `parent`."""
    if parent.name == FILES:  # The spec digest is unknown.
        return not (live or any((store.staging / job_directories.ARRAYS_DIRECTORY).glob("*")))
    spec_digest = parent.name.split(".")[1]
    is_recent = time.time() - parent.stat().st_mtime < job_directories.UNFINISHED_DAYS * 86_400
    return spec_digest not in live and not (parent.suffix == DETACHED_SUFFIX and is_recent)


def _collect_expired_arrays(store: Store, apply: bool) -> int:
    """Return the size of the expired Slurm arrays. With `apply`, also delete them."""
    size = 0
    for directory in job_directories.find_expired_arrays(
        store.staging / job_directories.ARRAYS_DIRECTORY
    ):
        size += measure_size(directory)
        if apply:
            shutil.rmtree(directory, ignore_errors=True)
    return size
