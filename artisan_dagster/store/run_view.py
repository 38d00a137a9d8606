"""A read-only view of one run, for the reports and InteractiveFilter."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Self

import polars as pl
from msgspec.structs import replace

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import InputError, MissingFileError, format_choices, format_names
from artisan_dagster.core.records import Persistence, StepRecord, Stream
from artisan_dagster.store.frames import match_values, to_id_series
from artisan_dagster.store.history import DELETED
from artisan_dagster.store.layout import Layout, StrPath, resolve_local_path
from artisan_dagster.store.lineage import find_ancestors
from artisan_dagster.store.store import Store

_ID_PREFIX = re.compile(r"[0-9a-f]{6,32}")
_RELATIVE_RUN = re.compile(r"(.+)~(\d+)")


def open_store(delta_root: StrPath) -> Store:
    """Open a store for reading."""
    if not Layout(root := resolve_local_path(delta_root)).marker.exists():
        raise MissingFileError(f"There is no store at {root}. Run a pipeline with this delta_root.")
    return Store(root)


def find_run(store: Store, run: str | None) -> str:
    """Return the id of a run.

    `run` is an id or one end of it, a pipeline's name for its latest run, or `latest`. `~N` after
    any of those goes back N runs of the same pipeline and partition. Only its id, or one end
    of it, names a deleted run.
    """
    all_runs, run = store.history.list_runs(include_deleted=True), run or "latest"
    if run in all_runs["pipeline_run_id"]:
        return run
    runs = all_runs.filter(pl.col("status") != DELETED)
    if all_runs.is_empty():
        raise MissingFileError(f"The store at {store.root} holds no run yet.")
    if run not in runs["pipeline"] and (
        run in all_runs["pipeline"] or (runs.is_empty() and run == "latest")
    ):
        raise MissingFileError(
            f"Every run that {run!r} could name was deleted. `artisan runs --deleted` lists them."
        )
    ids = runs["pipeline_run_id"]
    if run in runs["pipeline"]:
        return str(ids.filter(runs["pipeline"] == run)[0])
    if run == "latest":
        return str(ids[0])
    if relative := _RELATIVE_RUN.fullmatch(run):
        is_start = pl.col("pipeline_run_id") == find_run(store, relative[1])
        start = all_runs.row(by_predicate=is_start, named=True)
        earlier = all_runs.filter(
            is_start | (pl.col("status") != DELETED),
            pl.col("partition").eq_missing(start["partition"]),
            pl.col("started_at") <= start["started_at"],
            pipeline=start["pipeline"],
        )
        if int(relative[2]) >= earlier.height:
            raise InputError(
                f"There is no run {run!r}: {start['pipeline']!r} had {earlier.height - 1} runs "
                f"before {start['pipeline_run_id']}."
            )
        return str(earlier["pipeline_run_id"][int(relative[2])])
    return match_run_id(all_runs, run)


def match_run_id(runs: pl.DataFrame, run: str) -> str:
    """Return the one id in the frame `runs` that starts or ends with `run`."""
    ids = runs["pipeline_run_id"]
    matches = ids.filter(ids.str.starts_with(run) | ids.str.ends_with(run))
    if len(matches) > 1:
        raise InputError(f"Several runs match {run!r}: {format_names(matches)}.")
    if matches.is_empty():
        valid = format_choices(run, [*runs["pipeline"], *ids], limit=8)
        raise InputError(f"The store has no run {run!r}. {valid}")
    return str(matches[0])


class RunView:
    """A run's steps, and the steps of other runs that their inputs came from.

    `records` has all of them, including the steps inside collapsed composites. `steps` are the
    top-level ones, in order.
    """

    def __init__(self, store: Store, run_id: str) -> None:
        self.store, self.catalog, self.run_id = store, store.catalog, run_id
        history = store.history
        attempts = history.select_steps(pl.col("run_id") == run_id)
        self.pipeline = attempts[0].pipeline
        # Dagster may retry a step, in which case only the last attempt is used.
        last_attempts = {(r.step_key, r.step_number): r for r in attempts if not r.parent_id}
        top_level_ids = {record.step_id for record in last_attempts.values()}
        new = [
            record for record in attempts if (record.parent_id or record.step_id) in top_level_ids
        ]
        self.records: dict[str, StepRecord] = {}
        while new:
            self.records |= {record.step_id: record for record in new}
            used = {s.step_id for r in new for s in (*r.wired, *r.implicit_inputs)}
            used |= {record.parent_id or "" for record in new}
            used |= {s["step_id"] for r in new for s in r.metadata.get("inner_steps", ())}
            new = list(history.get_steps_by_id(used - self.records.keys()).values())
        ordered = sorted(self.records.values(), key=lambda r: (r.step_number, r.finished_at))
        self.records = {record.step_id: record for record in ordered}
        self.steps = [record for record in ordered if not record.parent_id]

    @classmethod
    def open(
        cls, delta_root: StrPath, run: str | None = None, step: int | str | None = None
    ) -> Self:
        """Open a run, by default the latest. With `step`, it is the latest that has that step."""
        store = open_store(delta_root)
        if run is None and step is not None:
            try:
                return cls(store, store.history.find_step(step).run_id)
            except InputError as error:
                if str(error).startswith("Several pipelines"):
                    hint = "Pass the pipeline's name as pipeline_run_id or --run."
                    raise InputError(f"{error} {hint}") from None
                # Otherwise the step may be an inner one, or an input from an earlier run.
        return cls(store, find_run(store, run))

    @property
    def status(self) -> str:
        """The run's final status, or `unfinished`."""
        runs = self.store.history.list_runs(include_deleted=True)
        return str(runs.filter(pipeline_run_id=self.run_id)["status"][0])

    def get_step(self, step: int | str) -> StepRecord:
        """Return a step by number or name. This run's steps take precedence over upstream runs'."""
        if isinstance(step, int):
            matches = [record for record in self.steps if record.step_number == step]
            valid: Iterable[object] = (record.step_number for record in self.steps)
        else:
            matches = [r for r in self.records.values() if step in (r.step_name, r.step_key)]
            valid = (record.step_key for record in self.records.values())
        if not matches:
            raise InputError(
                f"The run {self.run_id} has no step {step!r}. {format_choices(step, valid)}"
            )
        return max(reversed(matches), key=lambda r: (r.run_id == self.run_id, r.step_key == step))

    def get_inner_steps(self, step: StepRecord) -> list[StepRecord]:
        """Return the steps inside a collapsed composite, in execution order."""
        return [self.records[inner["step_id"]] for inner in step.metadata.get("inner_steps", ())]

    def get_top_level_step(self, step_id: str) -> StepRecord:
        """Return the step `step_id`, or the collapsed composite that it ran inside."""
        record = self.records[step_id]
        return self.records[record.parent_id] if record.parent_id else record

    def get_outputs(self, step: StepRecord) -> dict[str, Stream]:
        """Return a step's stored outputs, including the intermediates that a composite persisted."""
        streams = {role: s for role, s in step.outputs.items() if s.fate == Persistence.STORED}
        for inner in self.get_inner_steps(step):
            for role, stream in inner.outputs.items():
                if (
                    stream.fate == Persistence.STORED
                    and stream.made
                    and stream not in streams.values()
                ):
                    streams[f"{inner.step_key.removeprefix(step.step_key + '.')}.{role}"] = stream
        return streams

    @cached_property
    def created_streams(self) -> list[Stream]:
        """The stored streams of new artifacts, in step order. Source files belong to their reader."""
        streams: dict[Stream, None] = {}
        for step in self.steps:
            for record in (*self.get_inner_steps(step), step):
                streams |= dict.fromkeys(_iter_literal_inputs(record))
            streams |= dict.fromkeys(
                filter(None, map(self.attribute_to_producer, self.get_outputs(step).values()))
            )
        return [stream for stream in streams if stream.count]

    def attribute_to_producer(self, stream: Stream) -> Stream | None:
        """Return `stream` attributed to its producer, or None if it only passes stored artifacts on.

        A curator that ends a collapsed composite is the first to store what it passes through.
        """
        if stream.made:
            return stream
        pending = [stream]
        producers: list[Stream] = []
        while pending:
            for source in self.records[pending.pop().step_id].wired:
                if source.fate != Persistence.STORED:
                    (producers if source.made else pending).append(source)
        if not producers:
            return None
        producer = producers[0] if len(producers) == 1 else stream
        return replace(
            producer,
            stream_id=stream.stream_id,
            count=stream.count,
            made=True,
            fate=Persistence.STORED,
        )

    def get_metric_streams(self, step: StepRecord | None = None) -> list[Stream]:
        """Return the streams that may contain the metrics of the run, or only those of `step`."""
        streams = (
            self.get_outputs(step).values() if step else (s for s in self.created_streams if s.made)
        )
        return [s for s in streams if s.artifact_type in (ArtifactTypes.METRIC, ArtifactTypes.ANY)]

    def get_artifact_ids(self, streams: Iterable[Stream]) -> pl.Series:
        """Return the distinct artifact ids of `streams`."""
        parts = [self.catalog.read_stream(stream) for stream in streams]
        return (
            parts[0]
            if len(parts) == 1
            else pl.concat([to_id_series([]), *parts]).unique(maintain_order=True)
        )

    def locate_artifacts(self, ids: pl.Series) -> pl.DataFrame:
        """Return `artifact_id` and `stream`, an index into `created_streams`, for the run's `ids`.

        The rows are in step order, and then in stream order.
        """
        streams = pl.DataFrame(
            [
                (index, stream.stream_id, stream.made)
                for index, stream in enumerate(self.created_streams)
            ],
            {"stream": pl.Int64, "stream_id": pl.String, "made": pl.Boolean},
            orient="row",
        )
        rows = self.catalog.read(
            "streams",
            lambda rows: rows.filter(
                match_values("stream_id", streams["stream_id"]), match_values("artifact_id", ids)
            ),
        )
        rows = rows.join(streams, on="stream_id").sort(~pl.col("made"), "stream", "position")
        return rows.unique("artifact_id", keep="first", maintain_order=True).select(
            "artifact_id", "stream"
        )

    @cached_property
    def files(self) -> pl.DataFrame:
        """The source files' `artifact_id`, and the `path` that each had in this run."""
        ids = self.get_artifact_ids(
            s for s in self.created_streams if s.artifact_type == ArtifactTypes.FILE_REF
        )
        seen = self.catalog.find_rows("locations", "artifact_id", ids, "path", "seen_at")
        runs = self.store.history.list_runs(include_deleted=True)
        ended = runs.filter(pipeline_run_id=self.run_id)["ended_at"][0]
        # A location is recorded when its step commits, which may be after the last step's end time.
        next_start = runs.filter(pl.col("started_at") > ended)["started_at"].min()
        early = pl.col("seen_at") < pl.lit(next_start, seen["seen_at"].dtype)
        seen = seen.sort(early.alias("early"), "seen_at")
        return seen.unique("artifact_id", keep="last").drop("seen_at")

    def find_source_paths(self, ids: pl.Series) -> dict[str, list[str]]:
        """Return each artifact's source paths, relative to the working directory if inside it."""
        lineage = find_ancestors(self.store.with_held(), ids.unique())
        source_files = lineage.join(self.files, left_on="ancestor_id", right_on="artifact_id")
        paths = pl.col("path").str.strip_prefix(os.path.join(os.getcwd(), "")).sort()
        return dict(source_files.group_by("artifact_id").agg(paths).rows())

    def find_artifacts(self, item: str, step: int | str | None = None) -> pl.DataFrame:
        """Locate artifacts by name, file name, id prefix, or suffix of a source path."""
        named = _match_name(item)
        conditions = [
            named,
            *([pl.col("artifact_id").str.starts_with(item)] if _ID_PREFIX.fullmatch(item) else []),
        ]
        streams = (
            self.created_streams
            if step is None
            else list(self.get_outputs(self.get_step(step)).values())
        )
        for condition in conditions:
            query = lambda rows, condition=condition: rows.filter(condition).select("artifact_id")  # noqa: E731
            stored = self.catalog.read("artifacts", query)["artifact_id"]
            matches = self.locate_artifacts(stored)
            if step is not None:
                matches = matches.filter(
                    match_values("artifact_id", self.get_artifact_ids(streams))
                )
            if matches.height:
                return matches
            if len(stored) and step is None:
                raise InputError(
                    f"{item!r} is not in the run {self.run_id}. {self._describe_other_run(stored)}"
                )
        if os.sep in item:
            path, end = pl.col("path"), os.sep + os.path.normpath(item)
            files = self.files.filter(path.str.ends_with(end) | (path == os.path.abspath(item)))
            if files.height:
                matches = self.find_artifacts(os.path.basename(end), step)
                lineage = find_ancestors(self.catalog, matches["artifact_id"])
                descendant_ids = lineage.filter(match_values("ancestor_id", files["artifact_id"]))[
                    "artifact_id"
                ]
                if len(descendant_ids):
                    return matches.filter(match_values("artifact_id", descendant_ids))
        names = self.catalog.describe_artifacts(self.get_artifact_ids(streams), "name")[
            "name"
        ].unique(maintain_order=True)
        similar = names.filter(names.str.to_lowercase().str.contains(item.lower(), literal=True))
        valid = format_choices(item, (similar if len(similar) else names).head(2000), limit=8)
        valid = valid if len(names) <= 2000 else re.sub(r" and \d+ more\.$", " and more.", valid)
        where = "" if step is None else f" in step {step!r}"
        raise InputError(f"The run {self.run_id} has no artifact {item!r}{where}. {valid}")

    def find_held(self, name: str) -> pl.Series:
        """Return the ids of the held intermediates named `name`."""
        held = (
            s
            for r in self.records.values()
            for s in r.outputs.values()
            if s.fate == Persistence.HELD
        )
        artifacts = self.store.with_held().describe_artifacts(
            self.get_artifact_ids(held), "name", "extension"
        )
        return artifacts.filter(_match_name(name))["artifact_id"]

    def _describe_other_run(self, ids: pl.Series) -> str:
        streams = self.catalog.find_rows("streams", "artifact_id", ids, "stream_id")[
            "stream_id"
        ].unique()
        has_stream = pl.col("outputs").str.contains_any(streams.to_list())
        record = self.store.history.find_latest_step(has_stream) if len(streams) else None
        return f"The latest run that has it is {record.run_id}." if record else "No run lists it."


def _match_name(name: str) -> pl.Expr:
    return (pl.col("name") == name) | (pl.col("name") + pl.col("extension") == name)


def _iter_literal_inputs(record: StepRecord) -> Iterator[Stream]:
    """Yield the inputs that were passed as paths or ids, attributed to `record` as outputs."""
    step_fields = {
        key: getattr(record, key) for key in ("step_id", "step_key", "step_name", "step_number")
    }
    for role, streams in record.inputs.items():
        for stream in (stream for stream in streams if not stream.step_id):
            files = stream.artifact_type == ArtifactTypes.FILE_REF
            yield replace(stream, role=role, made=files, **step_fields)
