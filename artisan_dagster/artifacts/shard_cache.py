"""An in-memory cache of newly written shards, so that a recipe's next steps skip decoding them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa


class ShardCache:
    """Decoded shards by content hash, which are kept only while an `enable_cache` context is open.

    The step runner opens one for each step, so concurrent steps share the `max_bytes` limit.
    """

    def __init__(self, max_bytes: int = 128 << 20) -> None:
        self.max_bytes = max_bytes
        self.total_bytes = 0
        self._context_count = 0
        self._lock = threading.Lock()
        self._tables: dict[str, tuple[pa.Table, int]] = {}

    @contextmanager
    def enable_cache(self) -> Iterator[None]:
        """Enable the cache. It is cleared when the last such context exits."""
        with self._lock:
            self._context_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._context_count -= 1
                if not self._context_count:
                    self._tables.clear()
                    self.total_bytes = 0

    def put_table(self, content_hash: str, table: pa.Table) -> None:
        """Cache `table`, if enabled. Eviction is FIFO, because steps read shards in order."""
        size = table.get_total_buffer_size()
        with self._lock:
            if self._context_count and content_hash not in self._tables:
                self._tables[content_hash] = table, size
                self.total_bytes += size
                while self.total_bytes > self.max_bytes:
                    self.total_bytes -= self._tables.pop(next(iter(self._tables)))[1]

    def get_table(self, content_hash: str | None) -> pa.Table | None:
        return self._tables.get(content_hash or "", (None, 0))[0]
