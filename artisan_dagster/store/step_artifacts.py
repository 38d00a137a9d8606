"""An index between the steps of a store and the artifacts that they read and wrote."""

from collections.abc import Iterable, Sequence

import polars as pl

from artisan_dagster.core.records import StepRecord, Stream
from artisan_dagster.store.frames import match_values, to_id_series
from artisan_dagster.store.store import Store


def concat_ids(parts: Iterable[pl.Series]) -> pl.Series:
    """Return the distinct ids of `parts`."""
    return pl.concat([to_id_series([]), *map(to_id_series, parts)]).unique()


def subtract_ids(ids: pl.Series, excluded: pl.Series) -> pl.Series:
    return ids.filter(~ids.is_in(excluded.implode()))


def get_input_streams(step: StepRecord) -> list[Stream]:
    return [*step.wired, *step.implicit_inputs]


def list_streams(step: StepRecord) -> list[Stream]:
    return [*get_input_streams(step), *step.outputs.values()]


def _get_created_streams(step: StepRecord) -> list[Stream]:
    """Return the outputs that `step` created. A composite's belong to its inner steps."""
    return [s for s in step.outputs.values() if s.made and s.step_id == step.step_id]


class StepArtifacts:
    """Every step of a store, indexed to the artifacts that it read and wrote."""

    def __init__(self, store: Store) -> None:
        self.steps = {step.step_id: step for step in store.history.select_steps(pl.lit(True))}
        self.members = store.catalog.read(
            "streams", lambda rows: rows.select("stream_id", "artifact_id")
        )
        self.executions = store.catalog.read(
            "executions",
            lambda rows: rows.select("step_id", "recipe", "unit_key", "outputs", "finished_at"),
        )
        self._unit_outputs = (
            self.executions.select("step_id", artifact_id="outputs")
            .explode("artifact_id")
            .drop_nulls()
        )

    def get_members(self, streams: Iterable[Stream]) -> pl.Series:
        stream_ids = to_id_series({stream.stream_id for stream in streams})
        return self.members.filter(match_values("stream_id", stream_ids))["artifact_id"].unique()

    def get_created_ids(self, steps: Sequence[StepRecord]) -> pl.Series:
        """Return what `steps` created, including the unit outputs that reached no stream."""
        step_ids = to_id_series(step.step_id for step in steps)
        unit_outputs = self._unit_outputs.filter(match_values("step_id", step_ids))["artifact_id"]
        streams = (stream for step in steps for stream in _get_created_streams(step))
        return concat_ids([self.get_members(streams), unit_outputs])

    def get_used_ids(self, steps: Sequence[StepRecord]) -> pl.Series:
        """Return everything that `steps` read, created or passed through."""
        streams = (stream for step in steps for stream in list_streams(step))
        return concat_ids([self.get_members(streams), self.get_created_ids(steps)])

    def find_streams(self, ids: pl.Series) -> set[str]:
        """Return the ids of the streams that contain any of the artifacts `ids`."""
        return set(self.members.filter(match_values("artifact_id", ids))["stream_id"].unique())

    def find_steps(self, ids: pl.Series) -> set[str]:
        """Return the ids of the steps that used any of the artifacts `ids`."""
        stream_ids = self.find_streams(ids)
        return set(
            self._unit_outputs.filter(match_values("artifact_id", ids))["step_id"].unique()
        ) | {
            step.step_id
            for step in self.steps.values()
            if any(stream.stream_id in stream_ids for stream in list_streams(step))
        }

    def add_upstream_steps(self, steps: Iterable[StepRecord]) -> list[StepRecord]:
        """Return `steps` and the steps of any run that their inputs come from, at any depth."""
        visited = {step.step_id: step for step in steps}
        pending = list(visited.values())
        while pending:
            for stream in get_input_streams(pending.pop()):
                if stream.step_id in self.steps and stream.step_id not in visited:
                    visited[stream.step_id] = self.steps[stream.step_id]
                    pending.append(visited[stream.step_id])
        return list(visited.values())
