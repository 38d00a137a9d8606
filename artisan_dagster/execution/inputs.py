"""Resolves a step's sources to streams, and runs the type checks that planning could not."""

from collections.abc import Mapping
from functools import cached_property

import polars as pl

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.cache.file_hasher import FileHasher
from artisan_dagster.core.errors import InputError, format_names
from artisan_dagster.core.records import Persistence, Record, Stream
from artisan_dagster.execution.input_files import create_file_records, expand_paths
from artisan_dagster.execution.run import Run
from artisan_dagster.planning.step import ArtifactIds, OutputReference, Paths, Source, Step
from artisan_dagster.planning.wiring import check_input_type
from artisan_dagster.storage.delta_table import MemoryTable
from artisan_dagster.store import frames
from artisan_dagster.store.scope import Scope

Streams = Mapping[OutputReference, Stream]


class StepInputs:
    """One step's input streams by role. Their ids are loaded lazily.

    `files` has the file references created for paths, and `unstored` the streams to be committed.
    """

    def __init__(self, step: Step, upstream: Streams, run: Run) -> None:
        self.step, self._upstream, self._store = step, upstream, run.store
        self.has_held_streams = any(
            upstream[ref].fate == Persistence.HELD for ref in step.references
        )
        self.catalog = run.store.with_held() if self.has_held_streams else run.store.catalog
        self.hasher = FileHasher(self.catalog)
        self.files: dict[str, Record] = {}
        self.unstored: dict[str, pl.Series] = {}
        self.streams = {
            role: list(map(self._resolve_source, sources)) for role, sources in step.inputs.items()
        }
        self.implicit = [upstream[ref] for ref in step.implicit]
        if self.files:
            records = self.files.values()
            layer = {
                "artifacts": MemoryTable(lambda: frames.build_artifact_rows(list(records))),
                "locations": MemoryTable(lambda: frames.build_location_rows(list(records))),
            }
            self.catalog = self.catalog.with_layer(layer)
        wired = [stream for streams in self.streams.values() for stream in streams]
        self.scope = Scope(self.catalog, run.store.history, wired, self.implicit)
        self._check_types()

    def _resolve_source(self, source: Source) -> Stream:
        if isinstance(source, ArtifactIds):
            ids = frames.to_id_series(source.ids).unique(maintain_order=True)
            if unknown := set(source.ids) - set(
                self.catalog.describe_artifacts(ids)["artifact_id"]
            ):
                raise InputError(
                    f"The store has no artifact with the id {format_names(sorted(unknown))}."
                )
            return self.add_stream(ids, ArtifactTypes.ANY)
        if isinstance(source, Paths):
            store_directories = [self._store.root, self._store.blobs.root, self._store.staging]
            records = create_file_records(
                expand_paths(source.patterns, store_directories), self.hasher, self.step.number
            )
            self.files |= {record.artifact_id: record for record in records}
            return self.add_stream(
                frames.to_id_series(r.artifact_id for r in records), ArtifactTypes.FILE_REF
            )
        return self._upstream[source]

    def add_stream(self, ids: pl.Series, artifact_type: str) -> Stream:
        stream = Stream(frames.compute_stream_id(ids), len(ids), artifact_type)
        self.unstored[stream.stream_id] = ids
        self.catalog.cache_stream(stream.stream_id, ids)
        return stream

    def _load_ids(self, stream: Stream) -> pl.Series:
        ids = self.unstored.get(stream.stream_id)
        return self.catalog.read_stream(stream) if ids is None else ids

    def _check_types(self) -> None:
        specs = self.step.operation.get_input_specs()
        for role, streams in self.streams.items():
            if role not in specs or specs[role].artifact_type == ArtifactTypes.ANY:
                continue
            for stream in filter(lambda stream: stream.count, streams):
                types = [stream.artifact_type]
                if stream.artifact_type == ArtifactTypes.ANY:
                    types = (
                        self.catalog.describe_artifacts(self._load_ids(stream), "artifact_type")[
                            "artifact_type"
                        ]
                        .unique()
                        .to_list()
                    )
                for artifact_type in types:
                    check_input_type(self.step.operation, role, artifact_type)

    @property
    def is_empty(self) -> bool:
        """Whether the step must be skipped: a required role is empty, or all roles are."""
        specs = self.step.operation.get_input_specs()
        empty = [
            role for role, streams in self.streams.items() if not any(s.count for s in streams)
        ]
        required = any(role in specs and specs[role].required for role in empty)
        return bool(empty) and (required or len(empty) == len(self.streams))

    @cached_property
    def ids(self) -> dict[str, pl.Series]:
        """Each role's ids, in order and without duplicates."""
        return {
            role: self._load_ids(streams[0])
            if len(streams) == 1
            else pl.concat(map(self._load_ids, streams)).unique(maintain_order=True)
            for role, streams in self.streams.items()
        }
