"""The part of the store that a step can read: the artifacts of its run, and of no other."""

from collections.abc import Sequence
from functools import cached_property

import polars as pl

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import InputError
from artisan_dagster.core.records import Persistence, StepRecord, Stream
from artisan_dagster.store.catalog import Catalog
from artisan_dagster.store.frames import to_id_series
from artisan_dagster.store.history import History


class Scope:
    """The steps that a step's wired inputs come from, and its implicit inputs."""

    def __init__(
        self,
        catalog: Catalog,
        history: History,
        wired: Sequence[Stream],
        implicit: Sequence[Stream] = (),
    ) -> None:
        self.catalog, self.history, self.wired, self._implicit = catalog, history, wired, implicit

    @cached_property
    def implicit(self) -> Sequence[Stream]:
        """The implicit inputs. Raises InputError if one derives from a stale wired stream."""
        wired_steps = self.history.find_upstream_steps(self.wired)
        outputs = (stream for record in wired_steps.values() for stream in record.outputs.values())
        current: dict[tuple[str, str, str], set[str]] = {}
        for stream in outputs:
            current.setdefault(_get_output_key(wired_steps[stream.step_id], stream), set()).add(
                stream.stream_id
            )
        implicit_steps = self.history.find_upstream_steps(self._implicit)
        uses = [(record, stream) for record in implicit_steps.values() for stream in record.wired]
        for record, stream in sorted(uses, key=lambda use: use[0].step_number):
            if record.step_id in wired_steps or stream.step_id not in implicit_steps:
                continue
            if stream.stream_id not in current.get(
                _get_output_key(implicit_steps[stream.step_id], stream), [stream.stream_id]
            ):
                raise InputError(
                    f"Step {record.step_name!r} last ran on another version of the output "
                    f"{stream.role!r} of {stream.step_name!r}, so its results are stale. Run "
                    f"{record.step_name!r} and the steps after it again."
                )
        return [stream for stream in self._implicit if stream.made]

    def get_metric_streams(self) -> list[Stream]:
        """Return the streams to search for metrics: the implicit inputs.

        A stream from outside the plan has no implicit inputs, so its upstream steps are used.
        """
        streams = self.implicit or [
            stream for stream in self.streams if stream.made and stream.step_id
        ]
        metric_types = (ArtifactTypes.METRIC, ArtifactTypes.ANY)
        return [
            s
            for s in streams
            if s.artifact_type in metric_types and (self._implicit or s.fate == Persistence.STORED)
        ]

    @cached_property
    def streams(self) -> list[Stream]:
        """Every stream in scope."""
        records = self.history.find_upstream_steps([*self.wired, *self.implicit]).values()
        outputs = (
            stream for record in records for stream in (*record.wired, *record.outputs.values())
        )
        return list(dict.fromkeys([*self.wired, *outputs]))

    @cached_property
    def ids(self) -> pl.Series:
        """Every artifact id in scope."""
        distinct = {stream.stream_id: stream for stream in self.streams}.values()
        return pl.concat([to_id_series([]), *map(self.catalog.read_stream, distinct)]).unique(
            maintain_order=True
        )


def _get_output_key(record: StepRecord, stream: Stream) -> tuple[str, str, str]:
    return f"{record.pipeline}/{record.partition}", stream.step_key, stream.role
