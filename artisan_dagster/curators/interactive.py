"""`InteractiveFilter`: tries thresholds on stored metrics, and records them as a step."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import polars as pl

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import InputError
from artisan_dagster.core.extras import import_optional
from artisan_dagster.core.records import Status, Stream
from artisan_dagster.curators.criteria import Criterion
from artisan_dagster.curators.evaluation import Evaluation
from artisan_dagster.curators.filter import Filter
from artisan_dagster.execution.run import Run
from artisan_dagster.execution.step_result import StepResult
from artisan_dagster.execution.step_runner import run_step
from artisan_dagster.operations.params import instantiate_definition
from artisan_dagster.planning.composite import CompositeOutputs
from artisan_dagster.planning.plan import Plan
from artisan_dagster.planning.step import ArtifactIds, OutputReference, Source
from artisan_dagster.store.layout import StrPath
from artisan_dagster.store.metric_frames import add_metric_columns
from artisan_dagster.store.run_view import RunView
from artisan_dagster.store.store import Store


@dataclass(frozen=True)
class FilterSummary:
    """`criteria` has a row for each criterion alone, and `funnel` applies them one after another."""

    criteria: pl.DataFrame
    funnel: pl.DataFrame

    def __repr__(self) -> str:
        return f"{self.criteria}\n{self.funnel}"

    def _repr_html_(self) -> str:
        return self.criteria._repr_html_() + self.funnel._repr_html_()


class _Selection:
    """The loaded artifacts of a run, with their metrics. Tables are built on first access."""

    def __init__(
        self, view: RunView, streams: list[Stream], ids: pl.Series, covers_streams: bool
    ) -> None:
        self.view, self.streams, self.ids, self.covers_streams = view, streams, ids, covers_streams
        self.metric_streams = view.get_metric_streams()
        self.evaluation = Evaluation(
            view.catalog, view.store.history, ids, self.metric_streams, streams
        )

    @cached_property
    def values(self) -> pl.DataFrame:
        sources = pl.DataFrame(
            [(index, s.number, s.name, s.key) for index, s in enumerate(self.evaluation.sources)],
            {
                "source": pl.Int32,
                "step_number": pl.Int64,
                "step_name": pl.String,
                "step": pl.String,
            },
            orient="row",
        )
        return self.evaluation.read_values().join(sources, on="source")

    @cached_property
    def wide_frame(self) -> pl.DataFrame:
        values = self.values
        if len(self.evaluation.sources) > 1:
            shared = pl.col("source").n_unique().over("key") > 1
            qualified = pl.when(shared).then(pl.col("step") + ":" + pl.col("key"))
            values = values.with_columns(key=qualified.otherwise("key"))
        return add_metric_columns(
            self.view.catalog.describe_artifacts(self.ids, "name"), values, ["artifact_id"]
        )

    @cached_property
    def long_frame(self) -> pl.DataFrame:
        rows = self.ids.to_frame().with_row_index().join(self.values, on="artifact_id")
        return rows.sort("index", "source", "key").select(
            "artifact_id",
            "step_number",
            "step_name",
            metric_name="key",
            metric_value=pl.coalesce("number", pl.col("boolean").cast(pl.Float64)),
            metric_compound="text",
        )


class InteractiveFilter:
    """Try criteria on a stored run's metrics, then commit them as a `Filter` step of that run.

    Nothing is written until `commit`.

    Example:
        filt = InteractiveFilter("runs/delta")
        filt.load(step_numbers=[1])
        filt.set_criteria([{"metric": "score", "operator": "gt", "value": 0.5}])
        filt.summary()
        kept = filt.commit().output("passthrough")
    """

    def __init__(self, delta_root: StrPath) -> None:
        self.delta_root = delta_root
        self._state: _Selection | None = None
        self._criteria: list[Criterion] = []
        self._results: list[pl.DataFrame] = []

    @property
    def _selection(self) -> _Selection:
        if self._state is None:
            raise InputError("Nothing is loaded yet. Call load() first.")
        return self._state

    def load(
        self,
        step_numbers: Iterable[int | str] | None = None,
        *,
        artifact_type: str | None = None,
        pipeline_run_id: str | None = None,
    ) -> None:
        """Load the outputs of some steps, by number or name, and the metrics derived from them.

        By default that is every artifact of the latest run, apart from metrics. Earlier criteria
        are dropped.
        """
        is_single_step = isinstance(step_numbers, int | str)
        requested: list[Any] = [step_numbers] if is_single_step else list(step_numbers or ())
        view = RunView.open(self.delta_root, pipeline_run_id, requested[-1] if requested else None)
        steps = view.steps if step_numbers is None else list(map(view.get_step, requested))
        kind = pl.col("artifact_type")
        type_matches = kind == artifact_type if artifact_type else kind != ArtifactTypes.METRIC
        outputs = [
            s
            for step in steps
            for s in view.get_outputs(step).values()
            if requested or view.attribute_to_producer(s)
        ]
        types = pl.DataFrame([[s.artifact_type for s in outputs]], {"artifact_type": pl.String})
        mask = types.select(type_matches | (kind == ArtifactTypes.ANY)).to_series()
        streams = [
            s for s, is_selected in zip(outputs, mask, strict=True) if is_selected and s.count
        ]
        ids = all_ids = view.get_artifact_ids(streams)
        if any(stream.artifact_type == ArtifactTypes.ANY for stream in streams):
            ids = view.catalog.describe_artifacts(ids, "artifact_type").filter(type_matches)[
                "artifact_id"
            ]
        subject = f"The steps {requested} of the run" if requested else "The steps of the run"
        if ids.is_empty():
            output_types = sorted({stream.artifact_type for stream in outputs if stream.count})
            raise InputError(
                f"{subject} {view.run_id} gave no {artifact_type or 'non-metric'} artifacts. The "
                f"types of their outputs: {output_types}."
            )
        selection = _Selection(view, streams, ids, covers_streams=len(ids) == len(all_ids))
        sample = view.catalog.read_metric_values(selection.evaluation.links["metric_id"].head(100))
        if sample.is_empty() and selection.values.is_empty():
            raise InputError(
                f"{subject} {view.run_id} gave {len(ids):,} artifacts, but none has metrics. Run a "
                "step that scores them."
            )
        self._state, self._criteria, self._results = selection, [], []

    @property
    def wide_df(self) -> pl.DataFrame:
        """A row for each artifact: `artifact_id`, `name` and a column for each metric key.

        A key that several steps produce is named `step:key`. If an artifact has several values of a
        key, the column contains lists.
        """
        return self._selection.wide_frame

    @property
    def tidy_df(self) -> pl.DataFrame:
        """A row for each value. Numbers are in `metric_value`, text and lists in `metric_compound`."""
        return self._selection.long_frame

    def set_criteria(self, criteria: Sequence[Criterion | Mapping[str, Any]]) -> None:
        """Replace the criteria. If one is unknown or ambiguous, the earlier ones are kept."""
        evaluation = self._selection.evaluation
        params = instantiate_definition(Filter, {"criteria": criteria}).params
        self._results = evaluation.evaluate_criteria(params.criteria, len(evaluation.candidates))
        self._criteria = params.criteria

    @property
    def criteria(self) -> list[Criterion]:
        return list(self._criteria)

    def _build_diagnostics(self) -> tuple[pl.Series, dict[str, Any]]:
        return self._selection.evaluation.build_diagnostics(self._criteria, self._results)

    @property
    def filtered_ids(self) -> list[str]:
        """The ids that pass every criterion, in stream order."""
        return self._selection.ids.filter(self._build_diagnostics()[0]).to_list()

    @property
    def filtered_wide_df(self) -> pl.DataFrame:
        """The rows of `wide_df` that pass every criterion."""
        return self.wide_df.filter(self._build_diagnostics()[0])

    def summary(self) -> FilterSummary:
        """Count the artifacts that pass each criterion alone, and that remain after each in turn."""
        _, diagnostics = self._build_diagnostics()
        total = diagnostics["total_input"]
        rows = [
            {"criterion": criterion.label, "total": total, "rate": report["pass_count"] / total}
            | {key: report[key] for key in ("metric", "pass_count", "missing_count")}
            | report["stats"]
            for criterion, report in zip(self._criteria, diagnostics["criteria"], strict=True)
        ]
        schema = (
            dict.fromkeys(("criterion", "metric"), pl.String)
            | dict.fromkeys(("pass_count", "missing_count", "total"), pl.Int64)
            | dict.fromkeys(("rate", "min", "mean", "max"), pl.Float64)
        )
        return FilterSummary(pl.DataFrame(rows, schema), pl.DataFrame(diagnostics["funnel"]))

    def plot(self, **options: Any) -> Any:
        """Return a matplotlib figure with a histogram and the threshold for each criterion.

        With no criteria it shows the first numeric metrics. `options` are passed to `Axes.hist`.
        """
        panels = [
            (criterion.label, result["value"], criterion.value)
            for criterion, result in zip(self._criteria, self._results, strict=True)
        ] or [(c.name, c, "") for c in self.wide_df.iter_columns() if c.dtype.is_numeric()][:12]
        if not panels:
            raise InputError("No metric is numeric. Set criteria, to see their values counted.")
        pyplot, column_count = import_optional("matplotlib.pyplot", "notebook"), min(len(panels), 3)
        row_count = -(-len(panels) // column_count)
        figure = pyplot.figure(figsize=(4 * column_count, 3 * row_count), layout="constrained")
        for index, (title, values, threshold) in enumerate(panels, 1):
            axes = figure.add_subplot(row_count, column_count, index)
            axes.set_title(title, parse_math=False)
            axes.set_ylabel("artifacts")
            if values.dtype.is_numeric():
                axes.hist(values.filter(values.is_finite()).to_numpy(), **{"bins": 30} | options)
                if not isinstance(threshold, str):
                    axes.axvline(threshold, color="crimson", linestyle="--")
            else:
                top = values.drop_nulls().cast(pl.String).value_counts(sort=True).head(20)
                axes.bar(range(top.height), top["count"].to_list())
                axes.set_xticks(range(top.height), top["value"].to_list(), parse_math=False)
        pyplot.close(figure)  # Otherwise a notebook shows it twice.
        return figure

    def commit(self, step_name: str = "interactive_filter") -> StepResult:
        """Run `Filter` with these criteria, as the next step of the loaded run.

        `result.output("passthrough")` can be wired into any pipeline on the same store.
        """
        selection = self._selection
        view = RunView(Store.create(self.delta_root), selection.view.run_id)
        if view.status == "deleted":
            raise InputError(f"The run {view.run_id!r} was deleted, so no step can be added to it.")
        plan = Plan()
        for earlier in view.steps:
            name = earlier.step_name
            plan.restore_step(
                name, earlier.step_key, earlier.step_number, CompositeOutputs(name, {})
            )
        wired, implicit = (
            _index_by_reference(selection.streams),
            _index_by_reference(selection.metric_streams),
        )
        sources: list[Source] = (
            [*wired] if selection.covers_streams else [ArtifactIds(tuple(selection.ids))]
        )
        step = plan.add(
            Filter, {"passthrough": sources}, {"criteria": self.criteria}, name=step_name
        )
        run_record = next(record for record in view.steps if record.run_id == view.run_id)
        run = Run(
            store=view.store,
            run_id=run_record.run_id,
            pipeline=run_record.pipeline,
            partition=run_record.partition,
            orchestrator=run_record.orchestrator,
        )
        pending_commit = run_step(replace(step, implicit=tuple(implicit)), wired | implicit, run)
        status = view.status
        view.store.publish(pending_commit)
        if view.status != status != "unfinished":  # A run that had ended must not look interrupted.
            view.store.end_run(run_record.run_id, run_record.pipeline, Status(status))
        return StepResult(pending_commit.record, view.store)


def _index_by_reference(streams: Iterable[Stream]) -> dict[OutputReference, Stream]:
    return {OutputReference(s.step_number, s.role, s.artifact_type, s.step_id): s for s in streams}
