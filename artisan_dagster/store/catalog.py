"""Reads artifacts, streams and cached results from the store's tables."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import Self

import polars as pl

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import StoreError
from artisan_dagster.core.records import MEMORY_BUDGET, Failure, Record, Stream
from artisan_dagster.core.redaction import redact_text
from artisan_dagster.storage.blobs import IN_FILE, Blobs
from artisan_dagster.storage.delta_table import Query, RowSource
from artisan_dagster.store.frames import match_values, to_id_series
from artisan_dagster.store.schemas import SCHEMAS

Layer = Mapping[str, RowSource]

_WINDOW_SIZE = 100_000
_RECORD_COLUMNS = list(SCHEMAS["artifacts"])[:9]
_NO_CONTENT = pl.lit(None).alias("content")
_UNIQUE_COLUMNS = {"artifacts": ["artifact_id"], "contents": ["content_hash"], "metrics": None}
_MAX_CACHED_STREAMS = 8


class Catalog:
    """A read-only union of one or more layers of tables.

    The main tables are one layer. A composite's held intermediates, a curator's file references
    and a dry run's results are additional layers. A catalog owns a cache of recent streams, which
    it shares with the catalogs that `with_layer` derives from it.
    """

    def __init__(self, layers: Sequence[Layer], blobs: Blobs) -> None:
        self.layers, self.blobs = layers, blobs
        self._stream_cache: dict[str, pl.Series] = {}

    def with_layer(self, layer: Layer) -> Self:
        extended = copy(self)
        extended.layers = [*self.layers, layer]
        return extended

    def read(self, table: str, query: Query) -> pl.DataFrame:
        """Run `query` on each layer and concatenate the results. It may only filter and select."""
        return pl.concat([layer[table].read(query) for layer in self.layers if table in layer])

    def find_rows(self, table: str, column: str, values: pl.Series, *columns: str) -> pl.DataFrame:
        """Return the rows whose `column` is in `values`, in unspecified order."""
        selected_columns = [column, *columns]
        layers = (layer[table] for layer in self.layers if table in layer)
        if values.is_empty() or all(layer.is_empty() for layer in layers):
            return pl.DataFrame(schema={name: SCHEMAS[table][name] for name in selected_columns})
        matches = self._find_in_layers(
            table, values.alias(column), lambda rows: rows.select(selected_columns)
        )
        return (
            matches.unique(_UNIQUE_COLUMNS[table])
            if len(self.layers) > 1 and table in _UNIQUE_COLUMNS
            else matches
        )

    def _find_in_layers(self, table: str, keys: pl.Series, query: Query) -> pl.DataFrame:
        return pl.concat(layer[table].find(keys, query) for layer in self.layers if table in layer)

    def describe_artifacts(self, ids: Iterable[str] | pl.Series, *columns: str) -> pl.DataFrame:
        """Return `columns` of the artifacts `ids`, in that order. Unknown ids are omitted."""
        requested_ids = to_id_series(ids)
        matches = self.find_rows("artifacts", "artifact_id", requested_ids, *columns)
        return requested_ids.to_frame().join(matches, on="artifact_id", maintain_order="left")

    def iter_records(
        self,
        ids: Iterable[str] | pl.Series,
        *,
        content: bool = True,
        lineage: bool = False,
        strict: bool = False,
    ) -> Iterator[Record]:
        """Yield the records of the artifacts `ids` in that order, loading content in batches.

        Unknown ids are omitted, or raise StoreError if `strict` is set. A record whose content was
        evicted has none.
        """
        requested_ids = to_id_series(ids)
        extra = ["parents", "aggregate", "occurrence"] if lineage else []
        for start in range(0, len(requested_ids), _WINDOW_SIZE):
            window = self.describe_artifacts(
                requested_ids.slice(start, _WINDOW_SIZE), *_RECORD_COLUMNS[1:], *extra
            )
            if strict and (
                missing_count := len(requested_ids.slice(start, _WINDOW_SIZE)) - window.height
            ):
                raise StoreError(
                    f"{missing_count} of the requested artifacts are not in the store."
                )
            if not content:
                without_content = window.select(
                    *_RECORD_COLUMNS, _NO_CONTENT, pl.lit(None).alias("path"), *extra
                )
                yield from _build_records(without_content, lineage)
                continue
            inline = pl.when(IN_FILE).then(0).otherwise(pl.col("size_bytes"))
            window = self._add_paths(window).with_columns(part=inline.cum_sum() // MEMORY_BUDGET)
            for part in window.partition_by("part"):
                contents = self._read_contents(part.filter(~IN_FILE)["content_hash"])
                for record in _build_records(
                    part.select(*_RECORD_COLUMNS, _NO_CONTENT, "path", *extra), lineage
                ):
                    if record.path is None:
                        record.content = contents.get(record.content_hash)
                        if record.content is None:  # So that reading it is an error, not None.
                            record.path = ""
                    yield record

    def _read_contents(self, hashes: pl.Series) -> dict[str, bytes]:
        contents: dict[str, bytes] = {}
        for layer in self.layers if len(hashes) else ():
            if "contents" in layer:
                for rows in layer["contents"].iter_chunks(hashes):
                    contents.update(row for row in rows.iter_rows() if row[1] is not None)
        return contents

    def _add_paths(self, described: pl.DataFrame) -> pl.DataFrame:
        """Add the column `path`: the file with each artifact's content, or null if it is inline."""
        selected_columns = ("artifact_id", "artifact_type", "content_hash", "size_bytes")
        files = (
            described.lazy()
            .with_row_index()
            .filter(IN_FILE)
            .select("index", *selected_columns)
            .collect()
        )
        paths = pl.Series("path", dtype=pl.String).extend_constant(None, described.height)
        if files.height:
            locations = self._read_locations(
                files.filter(artifact_type=ArtifactTypes.FILE_REF)["artifact_id"]
            )
            resolved = []
            for _, artifact_id, _, digest, size in files.iter_rows():
                candidates = [*locations.get(artifact_id, ()), self.blobs.get_path(digest)]
                resolved.append(next((p for p in candidates if _has_size(p, size)), candidates[0]))
            paths = paths.scatter(files["index"], resolved)
        return described.hstack([paths])

    def _read_locations(self, refs: pl.Series) -> dict[str, list[str]]:
        """Return the recorded paths of each file reference, newest first."""
        locations: dict[str, list[str]] = {}
        if len(refs):
            matches = self.find_rows("locations", "artifact_id", refs, "path", "seen_at")
            for artifact_id, path, _ in matches.sort("seen_at", descending=True).iter_rows():
                locations.setdefault(artifact_id, []).append(path)
        return locations

    def check_availability(self, ids: pl.Series) -> tuple[pl.Series, bool]:
        """Return the ids whose content is unreadable, and whether any other id is in a file."""
        missing, any_file = [ids.clear()], False
        for start in range(0, len(ids), 4 * _WINDOW_SIZE):
            requested_ids = ids.slice(start, 4 * _WINDOW_SIZE)
            known = self.find_rows(
                "artifacts",
                "artifact_id",
                requested_ids,
                "artifact_type",
                "content_hash",
                "size_bytes",
            )
            inline, files = known.filter(~IN_FILE), self._add_paths(known.filter(IN_FILE))
            stored = self.find_rows("contents", "content_hash", inline["content_hash"])[
                "content_hash"
            ]
            present = [
                i
                for i, p, n in files.select("artifact_id", "path", "size_bytes").rows()
                if _has_size(p, n)
            ]
            readable = inline.filter(match_values("content_hash", stored))["artifact_id"].append(
                to_id_series(present)
            )
            missing.append(requested_ids.filter(~requested_ids.is_in(readable.implode())))
            any_file |= bool(present)
        return pl.concat(missing), any_file

    def cache_stream(self, stream_id: str, ids: pl.Series) -> None:
        """Cache the ids of a stream for the next steps, and evict the oldest cached streams."""
        self._stream_cache[stream_id] = ids
        for oldest in list(self._stream_cache)[:-_MAX_CACHED_STREAMS]:
            self._stream_cache.pop(oldest, None)

    def read_stream(self, stream: Stream | str) -> pl.Series:
        """Return a stream's artifact ids, in order."""
        if isinstance(stream, Stream) and not stream.count:
            return to_id_series([])
        stream_id = stream.stream_id if isinstance(stream, Stream) else stream
        ids = self._stream_cache.get(stream_id)
        if ids is None:
            is_member = pl.col("stream_id") == stream_id
            rows = self.read(
                "streams", lambda rows: rows.filter(is_member).select("position", "artifact_id")
            )
            ids = rows.sort("position")["artifact_id"]
            if isinstance(stream, Stream) and len(ids) != stream.count:
                raise StoreError(
                    f"The store is damaged: output {stream.role!r} of step {stream.step_name!r} has "
                    f"{stream.count} artifacts, but {len(ids)} are listed."
                )
            self.cache_stream(stream_id, ids)
        return ids

    def filter_stored_streams(self, stream_ids: Sequence[str]) -> list[str]:
        """Return those of `stream_ids` that are stored."""
        first = pl.col("stream_id").is_in(list(stream_ids)) & (pl.col("position") == 0)
        matches = self.read("streams", lambda rows: rows.filter(first).select("stream_id"))
        return matches["stream_id"].to_list()

    def read_parent_edges(self, ids: pl.Series) -> pl.DataFrame:
        """Return `artifact_id`, `parent_id` and `aggregate` for each edge to a parent of `ids`.

        A parent may be a discarded intermediate, whose id this method also accepts. An aggregate's
        parents are streams.
        """
        artifacts = self.find_rows("artifacts", "artifact_id", ids, "parents", "aggregate")
        if artifacts.height < len(ids):
            rest = ids.filter(~ids.is_in(artifacts["artifact_id"].implode()))
            artifacts = pl.concat(
                [
                    artifacts,
                    self.find_rows("discarded", "artifact_id", rest, "parents", "aggregate"),
                ]
            )
        return artifacts.explode("parents").drop_nulls("parents").rename({"parents": "parent_id"})

    def read_metric_values(self, ids: pl.Series, keys: Sequence[str] | None = None) -> pl.DataFrame:
        """Return the rows of `metrics` for the artifacts `ids`, optionally only for `keys`."""

        def query(rows: pl.LazyFrame) -> pl.LazyFrame:
            return rows if keys is None else rows.filter(pl.col("key").is_in(list(keys)))

        layers = [layer["metrics"] for layer in self.layers if "metrics" in layer]
        matches = layers[0].find(to_id_series(ids), query)
        for layer in layers[1:]:
            more = layer.find(to_id_series(ids), query)
            matches = pl.concat(
                [matches, more.filter(~match_values("artifact_id", matches["artifact_id"]))]
            )
        return matches

    def find_executions(self, spec_digest: str, keys: pl.Series) -> pl.DataFrame:
        """Return the newest success for each key: `unit_key`, `roles`, `outputs`, `finished_at`."""

        def query(rows: pl.LazyFrame) -> pl.LazyFrame:
            return rows.filter(recipe=spec_digest).select(
                "unit_key", "roles", "outputs", "finished_at"
            )

        matches = self._find_in_layers("executions", keys.alias("unit_key"), query)
        if matches["unit_key"].is_unique().all():
            return matches
        return matches.sort("finished_at").unique("unit_key", keep="last")

    def read_failures(self, step_ids: Sequence[str]) -> list[Failure]:
        """Return the failed units of the steps `step_ids`."""
        matches = self.find_rows(
            "failures",
            "step_id",
            pl.Series(step_ids, dtype=pl.String),
            *Failure.__struct_fields__[:-1],
        )
        return [
            Failure(
                item,
                redact_text(error),
                redact_text(traceback),
                redact_text(log),
                tuple(ids),
                step_id,
            )
            for step_id, item, error, traceback, log, ids in matches.sort("item").rows()
        ]


def _build_records(frame: pl.DataFrame, lineage: bool) -> Iterator[Record]:
    for row in frame.iter_rows():
        record = Record(*row)
        if lineage:
            record.parents = tuple(record.parents)
        yield record


def _has_size(path: str, size: int) -> bool:
    try:
        return os.stat(path).st_size == size
    except FileNotFoundError:
        return False
