"""An in-memory index of the keys in the large files that this process has written or searched.

Keys are hashes, so Parquet's statistics exclude no file. Without the index, each commit of a long
step and each generation of a lineage traversal would scan the entire table.
"""

from collections.abc import Callable, Iterable, Iterator

import polars as pl

_MAX_KEYS = 4_000_000


class KeyIndex:
    """Eight bytes per key, for a table's newest files. Data files are immutable, so it stays valid."""

    def __init__(self) -> None:
        self._hashes: dict[str, pl.Series] = {}

    def add_file(self, file: str, keys: pl.Series) -> None:
        hashes = self._hashes | {file: _hash_keys(keys)}
        while _count_keys(hashes) > _MAX_KEYS:
            del hashes[next(iter(hashes))]
        self._hashes = hashes  # Replaced atomically, for readers in other threads.

    def find_candidate_files(
        self, files: Iterable[str], keys: pl.Series, read_keys: Callable[[str], pl.Series] | None
    ) -> list[str]:
        """Return `files` without those that are known to contain none of `keys`.

        `read_keys` loads the keys of an unindexed file. If it is None, such a file is returned.
        """
        files, requested = list(files), keys.hash().implode()
        for batch in self._iter_batches(files, read_keys):
            is_match, start = pl.concat(batch.values(), rechunk=False).is_in(requested), 0
            for file, file_hashes in batch.items():
                if not is_match.slice(start, len(file_hashes)).any():
                    files.remove(file)
                start += len(file_hashes)
        return files

    def _iter_batches(
        self, files: list[str], read_keys: Callable[[str], pl.Series] | None
    ) -> Iterator[dict[str, pl.Series]]:
        """Yield the files' hashes in bounded batches, and index new files up to `_MAX_KEYS`."""
        hashes = self._hashes
        batch = {file: hashes[file] for file in files if file in hashes}
        if read_keys is not None:
            free_count, size = _MAX_KEYS - _count_keys(hashes), _count_keys(batch)
            for file in [file for file in files if file not in hashes]:
                if size > _MAX_KEYS:
                    yield batch
                    batch, size = {}, 0
                batch[file] = file_hashes = _hash_keys(read_keys(file))
                free_count, size = free_count - len(file_hashes), size + len(file_hashes)
                if free_count >= 0:
                    self._hashes = self._hashes | {file: file_hashes}
        if batch:
            yield batch


def _hash_keys(keys: pl.Series) -> pl.Series:
    """Hash `keys`, once for each run of equal keys, such as a metric's rows."""
    hashes = keys.hash()
    return hashes.filter(hashes.ne_missing(hashes.shift()))


def _count_keys(hashes: dict[str, pl.Series]) -> int:
    return sum(map(len, hashes.values()))
