"""Finds the other stores that use the same `files_root`, whose files must not be deleted."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from artisan_dagster.core.errors import StoreError
from artisan_dagster.storage.locks import FileLock
from artisan_dagster.store.files_root import REGISTRY, REGISTRY_LOCK
from artisan_dagster.store.layout import Layout
from artisan_dagster.store.store import Store


@dataclass
class Peers:
    """`unreadable` are the registry entries of stores that were moved, removed or cannot be read."""

    stores: list[Store] = field(default_factory=list)
    unreadable: list[Path] = field(default_factory=list)


@contextmanager
def open_peers(store: Store, *, lock: bool) -> Iterator[Peers]:
    """Open the stores that share `store.files_root`. With `lock`, lock them and `store` too."""
    registry, peers = store.files_root / REGISTRY, Peers()
    with ExitStack() as locks:
        if lock:
            # The registry's lock comes first, so two stores never wait for each other's.
            if registry.is_dir():
                locks.enter_context(FileLock(registry / REGISTRY_LOCK))
            locks.enter_context(store.lock_for_writing())
        entries = {Path(e.read_text(errors="surrogateescape")): e for e in registry.glob("[!.]*")}
        if (marker := Layout(store.files_root).marker).exists():
            entries[store.files_root] = marker
        seen = {store.root}
        for root, entry in entries.items():
            if root.resolve() in seen:
                continue
            seen.add(root.resolve())
            try:
                peer = Store(root)
                if peer.files_root == store.files_root:
                    if lock:
                        locks.enter_context(FileLock(peer.layout.lock))
                    peers.stores.append(peer)
            except StoreError, OSError:
                peers.unreadable.append(entry)
        yield peers
