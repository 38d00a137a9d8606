"""Promotion: copies a composite's held intermediates to the main tables, once a step outputs them."""

from collections.abc import Iterator

import polars as pl

from artisan_dagster.artifacts.registry import ArtifactTypes, get_config_references
from artisan_dagster.core.records import MEMORY_BUDGET
from artisan_dagster.store.catalog import Catalog
from artisan_dagster.store.commit_batch import CommitBatch
from artisan_dagster.store.frames import to_id_series


def iter_promotion_batches(
    ids: pl.Series, stored: Catalog, source: Catalog
) -> Iterator[CommitBatch]:
    """Yield the artifacts `ids`, and those that their configs refer to, unless `stored` has them.

    `source` must include the held tables. Commit each batch before requesting the next.
    """
    visited = ids.clear()
    while len(ids):
        batch, size_bytes, referenced = CommitBatch(), 0, []
        missing = set(stored.check_availability(ids)[0])
        configs = source.describe_artifacts(ids, "artifact_type").filter(
            artifact_type=ArtifactTypes.CONFIG
        )
        to_read = ids.filter(ids.is_in([*missing, *configs["artifact_id"]]))
        for record in source.iter_records(to_read, lineage=True):
            referenced += get_config_references(record)
            if record.artifact_id in missing:
                batch.records.append(record)
                size_bytes += len(record.content or b"") + 500
            if size_bytes > MEMORY_BUDGET:
                yield batch
                batch, size_bytes = CommitBatch(), 0
        yield batch
        visited = pl.concat([visited, ids])
        ids = to_id_series(set(referenced) - set(visited) if referenced else ())
