"""`PipelineTimings`: the durations of a run's steps and units."""

from collections.abc import Iterable
from typing import Any, Self

import polars as pl

from artisan_dagster.core.extras import import_optional
from artisan_dagster.reports.inspection import get_duration_seconds
from artisan_dagster.store.layout import StrPath
from artisan_dagster.store.run_view import RunView


class PipelineTimings:
    """The wall time of each step of one run, and the time of each unit that it executed.

    Units are not timed by phase. Cached units were not executed in this run, so they are omitted.

    Example:
        timings = PipelineTimings.from_delta("runs/delta")
        timings.execution_timings("score").sort("seconds").tail()
    """

    def __init__(self, view: RunView) -> None:
        self._view = view

    @classmethod
    def from_delta(cls, delta_root: StrPath, pipeline_run_id: str | None = None) -> Self:
        """Read a run, by default the latest."""
        return cls(RunView.open(delta_root, pipeline_run_id))

    @property
    def data(self) -> dict[str, Any]:
        """The run's id, and the rows of `step_timings` as plain values."""
        return {"pipeline_run_id": self._view.run_id, "steps": self.step_timings().to_dicts()}

    def step_timings(self) -> pl.DataFrame:
        """Return `step_number`, `step_name`, `duration_seconds`, `executed` and `cached`."""
        return pl.DataFrame(
            [
                (
                    s.step_number,
                    s.step_name,
                    get_duration_seconds(s),
                    s.executed_count,
                    s.cached_count,
                )
                for s in self._view.steps
            ],
            ["step_number", "step_name", "duration_seconds", "executed", "cached"],
            orient="row",
        )

    def execution_timings(self, step_number: int | str) -> pl.DataFrame:
        """Return one row per unit: `phase`, `output` (its first output's name), `seconds`, `finished_at`.

        The phase is the step's name, or in a composite that of the first of the fused steps.
        """
        return self._read_unit_timings(self._view.get_step(step_number).step_id)

    def _read_unit_timings(self, step_id: str) -> pl.DataFrame:
        view, step = self._view, self._view.records[step_id]
        names = {record.step_id: record.step_key for record in (step, *view.get_inner_steps(step))}
        columns = ("outputs", "seconds", "finished_at")
        units = view.catalog.find_rows("executions", "step_id", pl.Series(list(names)), *columns)
        units = units.with_columns(artifact_id=pl.col("outputs").list.first())
        output_names = view.catalog.describe_artifacts(
            units["artifact_id"].drop_nulls().unique(), "name"
        )
        units = units.join(output_names, on="artifact_id", how="left").sort("finished_at")
        phase = pl.col("step_id").replace(names).alias("phase")
        return units.select(phase, pl.col("name").alias("output"), "seconds", "finished_at")

    def execution_stats(self, step_number: int | str) -> pl.DataFrame:
        """Return the `mean`, `std`, `min` and `max` seconds of a step's units, for each `phase`."""
        return _compute_stats(self.execution_timings(step_number))

    def plot_steps(self, step_numbers: Iterable[int] | None = None) -> Any:
        """Return a matplotlib figure with a bar for each step's wall time."""
        steps = self.step_timings()
        if step_numbers is not None:
            numbers = [self._view.get_step(number).step_number for number in step_numbers]
            steps = steps.filter(pl.col("step_number").is_in(numbers))
        return _plot_bars(steps["step_name"], steps["duration_seconds"], None, "seconds")

    def plot_execution_stats(self) -> Any:
        """Return a matplotlib figure of the mean and standard deviation of each step's unit times."""
        stats = _compute_stats(
            pl.concat(self._read_unit_timings(step.step_id) for step in self._view.steps)
        )
        standard_deviations = stats["std"].fill_null(0).to_list()
        return _plot_bars(
            stats["phase"], stats["mean"], standard_deviations, "seconds for one unit"
        )


def _compute_stats(units: pl.DataFrame) -> pl.DataFrame:
    aggregations = {
        name: getattr(pl.col("seconds"), name)() for name in ("mean", "std", "min", "max")
    }
    return units.group_by("phase", maintain_order=True).agg(**aggregations)


def _plot_bars(
    labels: pl.Series, values: pl.Series, standard_deviations: list[float] | None, x_label: str
) -> Any:
    pyplot = import_optional("matplotlib.pyplot", "notebook")
    figure, axes = pyplot.subplots(figsize=(7, 1 + 0.4 * len(labels)), layout="constrained")
    axes.barh(range(len(labels)), values.to_list(), xerr=standard_deviations or None)
    axes.set_yticks(range(len(labels)), labels.to_list(), parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel(x_label)
    pyplot.close(figure)  # Otherwise a notebook shows it twice.
    return figure
