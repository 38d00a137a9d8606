"""Batches of uncommitted results, and the rows that committing one appends to each table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from operator import attrgetter

import polars as pl

from artisan_dagster.artifacts.registry import ArtifactTypes, load_artifact
from artisan_dagster.core.records import MEMORY_BUDGET, Record, UnitResult
from artisan_dagster.storage.blobs import is_in_file
from artisan_dagster.storage.delta_table import RowSource
from artisan_dagster.store import frames
from artisan_dagster.store.catalog import Catalog, Layer
from artisan_dagster.store.frames import match_values
from artisan_dagster.store.schemas import SCHEMAS

Appends = Iterator[tuple[RowSource, pl.DataFrame]]


@dataclass
class CommitBatch:
    """Part of a step's results. `build_file_hashes` maps the states of large files to their hashes."""

    results: list[UnitResult] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    streams: dict[str, pl.Series] = field(default_factory=dict)
    file_hashes: dict[str, str] = field(default_factory=dict)

    def clear(self) -> None:
        self.results, self.records, self.streams, self.file_hashes = [], [], {}, {}

    def list_records(self) -> list[Record]:
        return self.records + [record for result in self.results for record in result.records]


class AppendBuilder:
    """Yields the rows that `catalog` lacks, each paired with the table of `layer` to append to.

    The caller holds the lock. No frame depends on whether the previous ones have been appended.
    """

    def __init__(self, layer: Layer, catalog: Catalog) -> None:
        self.layer, self.catalog = layer, catalog

    def _filter_new(self, table: str, column: str, records: Sequence[Record]) -> list[Record]:
        """Return the first record for each value of `column` that `table` lacks."""
        values = pl.Series(column, list(map(attrgetter(column), records)), pl.String)
        stored = self.catalog.find_rows(table, column, values)[column]
        return list(
            compress(
                records, (values.is_first_distinct() & ~values.is_in(stored.implode())).to_list()
            )
        )

    def build_contents(self, records: Sequence[Record]) -> Appends:
        for part in _split_by_size(records):
            hashes = [record.content_hash for record in part]
            contents = [
                load_artifact(r).read_stored_content() if r.content is None else r.content
                for r in part
            ]
            rows = pl.DataFrame([hashes, contents], SCHEMAS["contents"], orient="col")
            yield self.layer["contents"], rows

    def build_artifacts(self, records: Sequence[Record]) -> Appends:
        """Yield the contents and metrics of `records`, then the artifacts. Blobs must be stored."""
        inline = [record for record in records if not is_in_file(record)]
        yield from self.build_contents(self._filter_new("contents", "content_hash", inline))
        new = self._filter_new("artifacts", "artifact_id", records)
        metrics = [record for record in new if record.artifact_type == ArtifactTypes.METRIC]
        for part in _split_by_size(
            self._filter_new("metrics", "artifact_id", metrics), MEMORY_BUDGET // 4
        ):
            yield self.layer["metrics"], frames.build_metric_rows(part)
        if new:
            yield self.layer["artifacts"], frames.build_artifact_rows(new)

    def build_locations(self, records: Sequence[Record]) -> Appends:
        """Yield the current path of each file reference, unless it is the last recorded one."""
        refs = [r for r in records if r.artifact_type == ArtifactTypes.FILE_REF and not r.staged]
        if refs:
            rows = frames.build_location_rows(refs).unique("artifact_id", maintain_order=True)
            seen = self.catalog.find_rows(
                "locations", "artifact_id", rows["artifact_id"], "path", "seen_at"
            )
            last = seen.sort("seen_at").unique("artifact_id", keep="last")
            yield self.layer["locations"], rows.join(last, on=["artifact_id", "path"], how="anti")

    def build_discarded(self, records: Sequence[Record]) -> Appends:
        """Yield the parents of unstored intermediates, so that lineage passes through them."""
        if new := self._filter_new("discarded", "artifact_id", records):
            yield self.layer["discarded"], frames.build_discarded_rows(new)

    def build_file_hashes(self, hashes: dict[str, str]) -> Appends:
        if hashes:
            rows = pl.DataFrame(list(hashes.items()), SCHEMAS["file_hashes"], orient="row")
            stored = self.catalog.find_rows("file_hashes", "file_state", rows["file_state"])
            yield self.layer["file_hashes"], rows.join(stored, on="file_state", how="anti")

    def build_executions(self, results: Sequence[UnitResult]) -> Appends:
        """Yield the successes, except where the stored row for a key is equal or newer."""
        successes = [result for result in results if result.key and not result.failures]
        if not successes:
            return
        for (spec_digest,), rows in frames.build_execution_rows(successes).group_by("recipe"):
            newest = self.catalog.find_executions(str(spec_digest), rows["unit_key"])
            if newest.height:
                both = rows.join(newest, on="unit_key", suffix="_stored")
                same = (pl.col("outputs") == pl.col("outputs_stored")) & (
                    pl.col("roles") == pl.col("roles_stored")
                )
                stale = both.filter(same | (pl.col("finished_at") <= pl.col("finished_at_stored")))
                rows = rows.filter(~match_values("unit_key", stale["unit_key"]))
            yield self.layer["executions"], rows

    def build_failures(self, results: Sequence[UnitResult]) -> Appends:
        if failed := [result for result in results if result.failures]:
            rows, on = frames.build_failure_rows(failed), ["step_id", "item", "artifact_ids"]
            stored = self.catalog.find_rows(
                "failures", "step_id", rows["step_id"].unique(), *on[1:]
            )
            yield (
                self.layer["failures"],
                rows.join(stored, on=on, how="anti", maintain_order="left"),
            )

    def build_streams(self, streams: dict[str, pl.Series]) -> Appends:
        new = {stream: ids for stream, ids in streams.items() if len(ids)}
        if new:
            stored = self.catalog.filter_stored_streams(list(new))
            rows = [frames.build_stream_rows(s, ids) for s, ids in new.items() if s not in stored]
            if rows:
                yield self.layer["streams"], pl.concat(rows)


def _split_by_size(
    records: Sequence[Record], max_bytes: int = MEMORY_BUDGET
) -> Iterator[list[Record]]:
    part: list[Record] = []
    size = 0
    for record in records:
        part.append(record)
        size += record.size_bytes + 100
        if size >= max_bytes:
            yield part
            part, size = [], 0
    if part:
        yield part
