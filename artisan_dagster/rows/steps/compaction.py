"""Compacts the shards of many small files, because every later step has a per-shard cost."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from artisan_dagster.artifacts.shards import RowsArtifact
from artisan_dagster.core.identity import checksum
from artisan_dagster.core.thread_pool import map_in_threads
from artisan_dagster.rows.steps.drafts import draft_compacted_rows

_MAX_UNCOMPACTED_SHARDS = 16
_SMALL_SHARD_BYTES = 256 << 10
_MAX_GROUP_BYTES = 8 << 20


def compact_shards(
    shards: Sequence[RowsArtifact], revised: Mapping[str, Mapping[str, Any]], max_rows: int
) -> Iterator[tuple[list[str], RowsArtifact]]:
    """Yield the ids of each group of adjacent small shards, and a shard of their `revised` rows."""

    def compact_group(group: list[RowsArtifact]) -> tuple[list[str], RowsArtifact]:
        ids = [str(shard.artifact_id) for shard in group]
        revised_shards = (
            shard.model_copy(update=revised.get(str(shard.artifact_id))) for shard in group
        )
        rows = pa.concat_tables(shard.read() for shard in revised_shards).combine_chunks()
        return ids, draft_compacted_rows(rows, group)

    groups = _group_shards(shards, max_rows) if len(shards) > _MAX_UNCOMPACTED_SHARDS else ()
    return map_in_threads(compact_group, (group for group in groups if len(group) > 1))


def _group_shards(shards: Iterable[RowsArtifact], max_rows: int) -> Iterator[list[RowsArtifact]]:
    """Group by a hash of shard names, so that a new or edited file moves few other boundaries."""
    group: list[RowsArtifact] = []
    group_rows = group_bytes = 0
    for shard in shards:
        shard_rows, shard_bytes = shard.row_count, shard.size_bytes or 0
        is_small = shard_rows * 10 <= max_rows and shard_bytes <= _SMALL_SHARD_BYTES
        if (
            not is_small
            or group_rows + shard_rows > max_rows
            or group_bytes + shard_bytes > _MAX_GROUP_BYTES
        ):
            yield group
            group, group_rows, group_bytes = [], 0, 0
        group.append(shard)
        group_rows, group_bytes = group_rows + shard_rows, group_bytes + shard_bytes
        name_hash = checksum(str(shard.original_name).encode()) / 2**64
        if not is_small or name_hash < 2 * max(
            shard_rows / max_rows, shard_bytes / _MAX_GROUP_BYTES
        ):
            yield group
            group, group_rows, group_bytes = [], 0, 0
    yield group
