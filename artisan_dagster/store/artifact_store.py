"""`ArtifactStore`: the public API for reading a store."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, overload

import polars as pl
from msgspec.structs import replace

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.registry import ArtifactTypes, load_artifact
from artisan_dagster.core.errors import InputError, format_choices
from artisan_dagster.core.records import Record, Stream
from artisan_dagster.store import lineage
from artisan_dagster.store.catalog import Catalog
from artisan_dagster.store.frames import match_values, to_id_series
from artisan_dagster.store.layout import StrPath
from artisan_dagster.store.scope import Scope
from artisan_dagster.store.store import Store

Ids = Iterable[str] | pl.Series


class Artifacts(Sequence[Any]):
    """A stream's artifacts in order, loaded lazily and in bounded batches."""

    def __init__(self, catalog: Catalog, stream: Stream | pl.Series) -> None:
        self._catalog, self._stream = catalog, stream

    @cached_property
    def _ids(self) -> pl.Series:
        return (
            self._catalog.read_stream(self._stream)
            if isinstance(self._stream, Stream)
            else self._stream
        )

    @property
    def stream(self) -> Stream | None:
        """The step output that these artifacts are, or None for a slice or a list of ids."""
        return self._stream if isinstance(self._stream, Stream) else None

    @property
    def ids(self) -> list[str]:
        return self._ids.to_list()

    def __len__(self) -> int:
        return self._stream.count if isinstance(self._stream, Stream) else len(self._stream)

    def __iter__(self) -> Iterator[Any]:
        return map(load_artifact, self._catalog.iter_records(self._ids, strict=True))

    def __reversed__(self) -> Iterator[Any]:
        return iter(self[::-1])

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Artifacts: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Artifacts(self._catalog, self._ids.gather(list(range(len(self))[index])))
        return next(iter(Artifacts(self._catalog, self._ids.slice(range(len(self))[index], 1))))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<{len(self)} artifacts>"


class ArtifactStore:
    """Reads artifacts and their lineage.

    Any artifact can be read by its id. Listings and searches for descendants cover the entire
    store, or one run if `pipeline_run_id` is set. The store that a curator receives covers the
    curator's run.

    Example:
        store = ArtifactStore("runs/delta")
        parents = store.get_ancestor_artifact_ids(artifact.artifact_id)
    """

    def __init__(
        self,
        base_path: StrPath,
        *,
        files_root: StrPath | None = None,
        pipeline_run_id: str | None = None,
    ) -> None:
        store = Store(base_path, files_root=files_root)
        self.base_path, self.catalog, self.history = store.root, store.catalog, store.history
        self.scope: Scope | None = None
        self._files: Mapping[str, Record] = {}
        if pipeline_run_id is not None:
            steps = store.history.select_steps(pl.col("run_id") == pipeline_run_id)
            if not steps:
                valid = format_choices(
                    pipeline_run_id, store.history.list_runs()["pipeline_run_id"]
                )
                raise InputError(f"The store has no run {pipeline_run_id!r}. {valid}")
            outputs = [stream for step in steps for stream in step.outputs.values()]
            self.scope = Scope(store.catalog, store.history, outputs)

    @classmethod
    def for_step(cls, store: Store, scope: Scope, files: Mapping[str, Record]) -> ArtifactStore:
        """Return a curator's view. `files` are its file references, which are not stored yet."""
        view = cls.__new__(cls)
        view.base_path, view.catalog, view.history = store.root, scope.catalog, store.history
        view.scope, view._files = scope, files
        return view

    def _filter_to_scope(self, frame: pl.DataFrame) -> pl.DataFrame:
        return frame.filter(match_values("artifact_id", self.scope.ids)) if self.scope else frame

    def _read_columns(self, ids: Ids | None, *columns: str) -> pl.DataFrame:
        if ids is not None:
            return self.catalog.describe_artifacts(ids, *columns)
        if self.scope:
            return self.catalog.describe_artifacts(self.scope.ids, *columns)
        return self.catalog.read("artifacts", lambda rows: rows.select("artifact_id", *columns))

    def records(self, ids: Ids, *, content: bool = True) -> Iterator[Record]:
        """Yield the stored records of the artifacts `ids`, in that order."""
        requested_ids = to_id_series(ids).to_list()
        if self._files and all(artifact_id in self._files for artifact_id in requested_ids):
            records = map(self._files.__getitem__, requested_ids)
            return records if content else (replace(record, path=None) for record in records)
        return self.catalog.iter_records(requested_ids, content=content)

    def metric_streams(self) -> list[Stream]:
        """Return the streams in scope that may contain metrics of a curator's inputs, or of a run."""
        if self.scope is None:
            raise InputError("Metrics belong to a run. Pass pipeline_run_id to ArtifactStore.")
        return self.scope.get_metric_streams()

    def get_artifacts(self, ids: Ids) -> Artifacts:
        """Return the artifacts `ids`, of any type, as a lazy sequence in that order."""
        return Artifacts(self.catalog, to_id_series(ids))

    def get_artifact(
        self, artifact_id: str, artifact_type: str | None = None, *, hydrate: bool = True
    ) -> Any:
        """Return one artifact, or None if the store has none with that id and type."""
        for record in self.records([artifact_id], content=hydrate):
            if artifact_type in (None, ArtifactTypes.ANY, record.artifact_type):
                return load_artifact(record)
        return None

    def get_artifacts_by_type(self, artifact_ids: Ids, artifact_type: str) -> dict[str, Any]:
        """Return those of `artifact_ids` that have `artifact_type`, by id, in the same order."""
        return {
            record.artifact_id: load_artifact(record)
            for record in self.records(artifact_ids)
            if ArtifactTypes.matches(artifact_type, record.artifact_type)
        }

    def artifact_exists(self, artifact_id: str) -> bool:
        return self.get_artifact_type(artifact_id) is not None

    def get_artifact_type(self, artifact_id: str) -> str | None:
        return self.load_artifact_type_map([artifact_id]).get(artifact_id)

    def get_artifact_step_number(self, artifact_id: str) -> int | None:
        return self.load_step_number_map([artifact_id]).get(artifact_id)

    def load_metrics_df(self, artifact_ids: Ids) -> pl.DataFrame:
        """Return `artifact_id` and `content`, the JSON of each metric."""
        metrics = self.get_artifacts_by_type(artifact_ids, ArtifactTypes.METRIC)
        columns = {
            "artifact_id": list(metrics),
            "content": [m.read_content() for m in metrics.values()],
        }
        return pl.DataFrame(columns, schema={"artifact_id": pl.String, "content": pl.Binary})

    def load_artifact_type_map(self, artifact_ids: Ids | None = None) -> dict[str, str]:
        return dict(self._read_columns(artifact_ids, "artifact_type").iter_rows())

    def load_step_number_map(self, artifact_ids: Ids | None = None) -> dict[str, int]:
        """Return the step that created each artifact: in this run, or else when first stored."""
        numbers = dict(self._read_columns(artifact_ids, "step_number").iter_rows())
        created = (
            [stream for stream in self.scope.streams if stream.made and stream.step_id]
            if self.scope
            else []
        )
        for stream in sorted(created, key=lambda stream: -stream.step_number):
            numbers |= dict.fromkeys(
                numbers.keys() & set(self.catalog.read_stream(stream)), stream.step_number
            )
        return numbers

    def load_step_name_map(self, pipeline_run_id: str | None = None) -> dict[int, str]:
        """Return a run's step names by number. The default is the run in scope, or the latest."""
        if self.scope and pipeline_run_id is None:
            return {s.step_number: s.step_name for s in self.scope.streams if s.step_id}
        run_id = pipeline_run_id or next(iter(self.history.list_runs()["pipeline_run_id"]), "")
        in_run = (pl.col("run_id") == run_id) & pl.col("parent_id").is_null()
        return dict(
            self.history.read_columns(in_run, "step_number", "step_name")
            .drop("finished_at")
            .iter_rows()
        )

    def get_step_range(self, artifact_ids: Ids) -> tuple[int, int] | None:
        numbers = self.load_step_number_map(artifact_ids).values()
        return (min(numbers), max(numbers)) if numbers else None

    def load_artifact_ids_by_type(
        self,
        artifact_type: str,
        *,
        step_numbers: Iterable[int] | None = None,
        artifact_ids: Ids | None = None,
    ) -> set[str]:
        ids = self._read_columns(artifact_ids, "artifact_type").filter(artifact_type=artifact_type)[
            "artifact_id"
        ]
        if step_numbers is None:
            return set(ids)
        requested = set(step_numbers)
        numbers = self.load_step_number_map(ids)
        return {artifact_id for artifact_id, number in numbers.items() if number in requested}

    def get_ancestor_artifact_ids(self, artifact_id: str) -> list[str]:
        """Return an artifact's parents."""
        return self.provenance.get_direct_ancestors(artifact_id)

    def get_descendant_ids_df(
        self, artifact_ids: Ids, target_artifact_type: str | None = None
    ) -> pl.DataFrame:
        """Return `source_artifact_id` and `target_artifact_id` for each child of `artifact_ids`."""
        edges = self._filter_to_scope(
            lineage.find_stored_children(self.catalog, to_id_series(artifact_ids))
        )
        edges = edges.filter(
            match_values(
                "artifact_id", self._filter_by_type(edges["artifact_id"], target_artifact_type)
            )
        )
        return edges.select(source_artifact_id="parent_id", target_artifact_id="artifact_id")

    def get_descendant_artifact_ids(
        self, artifact_ids: Ids, target_artifact_type: str | None = None
    ) -> dict[str, list[str]]:
        """Return the children of each artifact that has any."""
        return _group_pairs(self.get_descendant_ids_df(artifact_ids, target_artifact_type))

    def get_associated(self, artifact_ids: Ids, associated_type: str) -> dict[str, list[Artifact]]:
        """Return each artifact's children of the type `associated_type`."""
        children = self.get_descendant_artifact_ids(artifact_ids, associated_type)
        loaded = self.get_artifacts_by_type(
            (i for ids in children.values() for i in ids), associated_type
        )
        return {parent: [loaded[child] for child in ids] for parent, ids in children.items()}

    def _filter_by_type(self, ids: pl.Series, artifact_type: str | None) -> pl.Series:
        if artifact_type is None:
            return ids
        return self.catalog.describe_artifacts(ids, "artifact_type").filter(
            artifact_type=artifact_type
        )["artifact_id"]

    def _read_edges(self) -> pl.DataFrame:
        return lineage.find_stored_parents(self.catalog, self._read_columns(None)["artifact_id"])

    def load_provenance_map(self) -> dict[str, list[str]]:
        """Return the parents of each artifact that has any."""
        return _group_pairs(self._read_edges())

    def load_forward_provenance_map(self) -> dict[str, list[str]]:
        """Return the children of each artifact that has any."""
        return _group_pairs(self._read_edges().select("parent_id", "artifact_id"))

    def load_provenance_edges_df(
        self, step_min: int, step_max: int, *, include_target_type: bool = False
    ) -> pl.DataFrame:
        """Return the edges between artifacts of the steps `step_min` to `step_max`, inclusive."""
        ids_in_range = to_id_series(
            i for i, n in self.load_step_number_map().items() if step_min <= n <= step_max
        )
        edges = lineage.find_stored_parents(self.catalog, ids_in_range).filter(
            match_values("parent_id", ids_in_range)
        )
        edges = edges.join(
            self.catalog.describe_artifacts(ids_in_range, "artifact_type"), on="artifact_id"
        )
        columns = {"source_artifact_id": "parent_id", "target_artifact_id": "artifact_id"}
        return edges.select(
            **columns, **({"target_artifact_type": "artifact_type"} if include_target_type else {})
        )

    @property
    def provenance(self) -> Provenance:
        """Lineage at any depth."""
        return Provenance(self)


class Provenance:
    """Traverses lineage breadth-first, at any depth and through aggregates' edges."""

    def __init__(self, store: ArtifactStore) -> None:
        self._store = store
        self.get_direct_descendants = store.get_descendant_artifact_ids
        self.load_backward_map = store.load_provenance_map
        self.load_forward_map = store.load_forward_provenance_map
        self.load_type_map = store.load_artifact_type_map
        self.load_step_map = store.load_step_number_map
        self.load_artifact_ids_by_type = store.load_artifact_ids_by_type
        self.load_step_name_map = store.load_step_name_map
        self.get_artifact_step_number = store.get_artifact_step_number
        self.get_step_range = store.get_step_range
        self.get_descendant_ids_df = store.get_descendant_ids_df
        self.load_edges_df = store.load_provenance_edges_df

    def _get_parent_ids(self, ids: pl.Series) -> pl.Series:
        return lineage.find_stored_parents(self._store.catalog, ids)["parent_id"]

    def _get_child_ids(self, ids: pl.Series) -> pl.Series:
        return self._store.get_descendant_ids_df(ids)["target_artifact_id"]

    def _traverse_lineage(
        self, artifact_id: str, get_neighbors: Any, artifact_type: str | None
    ) -> list[str]:
        visited, frontier = to_id_series([]), to_id_series([artifact_id])
        while len(frontier):
            reached = to_id_series(get_neighbors(frontier)).unique(maintain_order=True)
            frontier = reached.filter(~reached.is_in(visited.implode()))
            visited = pl.concat([visited, frontier])
        return self._store._filter_by_type(visited, artifact_type).to_list()

    def get_direct_ancestors(self, artifact_id: str) -> list[str]:
        return self._get_parent_ids(to_id_series([artifact_id])).to_list()

    def get_ancestor_ids(self, artifact_id: str, *, ancestor_type: str | None = None) -> list[str]:
        return self._traverse_lineage(artifact_id, self._get_parent_ids, ancestor_type)

    def get_descendant_ids(
        self, artifact_id: str, *, descendant_type: str | None = None
    ) -> list[str]:
        return self._traverse_lineage(artifact_id, self._get_child_ids, descendant_type)


def _group_pairs(pairs: pl.DataFrame) -> dict[str, list[str]]:
    return dict(
        pairs.group_by(pairs.columns[0], maintain_order=True).agg(pairs.columns[1]).iter_rows()
    )
