"""Finds the metrics that describe candidate artifacts, and evaluates criteria on them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from artisan_dagster.core.errors import InputError, StepError, format_choices, format_names
from artisan_dagster.core.records import Status, StepRecord, Stream
from artisan_dagster.curators.criteria import Criterion
from artisan_dagster.store.catalog import Catalog
from artisan_dagster.store.frames import drop_duplicates
from artisan_dagster.store.history import History
from artisan_dagster.store.lineage import find_ancestors

_VALUE_COLUMNS = ("number", "text", "boolean")


@dataclass(frozen=True)
class MetricSource:
    """A step that produced metrics."""

    step_id: str
    name: str
    key: str
    number: int

    def matches_name(self, name: str) -> bool:
        """Return whether `name` is the step's name or key, or consecutive dotted parts of one."""
        return any(f".{name}." in f".{full_name}." for full_name in (self.name, self.key))


class Evaluation:
    """The metrics in `streams`, each linked to the candidates that it is or descends from.

    `candidate_streams` contain the candidates. They are used only to explain a missing metric.
    """

    def __init__(
        self,
        catalog: Catalog,
        history: History,
        candidates: pl.Series,
        streams: Sequence[Stream],
        candidate_streams: Sequence[Stream] = (),
    ) -> None:
        self.catalog, self.history, self.candidates = catalog, history, candidates
        self._streams, self._candidate_streams = streams, candidate_streams
        by_step = {
            s.step_id: MetricSource(s.step_id, s.step_name, s.step_key, s.step_number)
            for s in streams
        }
        self.sources = list(by_step.values())
        metric_frames = [pl.DataFrame(schema={"metric_id": pl.String, "source": pl.Int32})]
        for stream in streams:
            source = pl.lit(self.sources.index(by_step[stream.step_id]), pl.Int32)
            metric_frames.append(
                catalog.read_stream(stream).to_frame("metric_id").with_columns(source=source)
            )
        metrics = pl.concat(metric_frames).unique() if len(streams) > 1 else metric_frames[-1]
        ancestor_pairs = find_ancestors(
            catalog, drop_duplicates(metrics.select("metric_id")).to_series()
        )
        pairs = ancestor_pairs.select(metric_id="artifact_id", artifact_id="ancestor_id").join(
            candidates.to_frame("artifact_id").with_row_index("position"), on="artifact_id"
        )
        self.links = (
            pairs.with_columns(source=pl.lit(0, pl.Int32))
            if len(self.sources) == 1
            else pairs.join(metrics, on="metric_id")
        )
        """`metric_id`, `artifact_id`, its `position` in `candidates`, and `source`, an index of `sources`."""

    def read_values(
        self, keys: Sequence[str] | None = None, index_range: range | None = None
    ) -> pl.DataFrame:
        """Return a row for each metric value of the candidates, or of those in `index_range`."""
        links = self.links
        if index_range is not None:
            links = links.filter(
                pl.col("position").is_between(index_range.start, index_range.stop, "left")
            )
        rows = self.catalog.read_metric_values(links["metric_id"], keys).rename(
            {"artifact_id": "metric_id"}
        )
        return links.drop("position").join(rows, on="metric_id")

    def _select_sources(self, criterion: Criterion) -> list[int]:
        """Return the indexes of the sources that `criterion` may read."""
        name, number = criterion.step, criterion.step_number
        allowed = list(enumerate(self.sources))
        if number is not None:
            allowed = [(index, source) for index, source in allowed if source.number == number]
            if not allowed:
                valid = format_choices(number, (source.number for source in self.sources))
                raise InputError(
                    f"No step numbered {number} produced metrics for these artifacts. {valid}"
                )
        if name is not None:
            valid = format_choices(name, (source.name for _, source in allowed))
            exact = [
                (index, source) for index, source in allowed if name in (source.name, source.key)
            ]
            allowed = exact[-1:] or [
                (index, source) for index, source in allowed if source.matches_name(name)
            ]
            if not allowed:
                raise InputError(
                    f"No step named {name!r} produced metrics for these artifacts. {valid}"
                )
        return [index for index, _ in allowed]

    def evaluate_criteria(
        self, criteria: Sequence[Criterion], chunk_size: int
    ) -> list[pl.DataFrame]:
        """Return, per criterion, `artifact_id`, `value`, `passed` and `source` of each candidate."""
        allowed = [self._select_sources(criterion) for criterion in criteria]
        parts: list[list[pl.DataFrame]] = [[] for _ in criteria]
        counts: list[Counter[str]] = [Counter() for _ in criteria]
        total, keys = len(self.candidates), [criterion.metric for criterion in criteria]
        for start in range(0, total, chunk_size):
            chunk = self.candidates[start : start + chunk_size]
            values = self.read_values(keys, range(start, start + len(chunk)))
            for criterion, sources, part, count in zip(
                criteria, allowed, parts, counts, strict=True
            ):
                criterion_values = values.filter(
                    (pl.col("key") == criterion.metric) & pl.col("source").is_in(sources)
                )
                self._check_one_value(criterion, criterion_values)
                count.update(
                    {kind: criterion_values[kind].count() for kind in _VALUE_COLUMNS},
                    rows=criterion_values.height,
                )
                origin = criterion_values.select("artifact_id", "source").unique("artifact_id")
                result = criterion.evaluate_values(criterion_values).join(origin, on="artifact_id")
                if criterion.aggregate != "any" and self._incomplete_pairs.height:
                    result = result.join(
                        self._incomplete_pairs, on=["artifact_id", "source"], how="anti"
                    )
                part.append(
                    chunk.to_frame("artifact_id").join(
                        result, on="artifact_id", how="left", maintain_order="left"
                    )
                )
        for criterion, sources, count in zip(criteria, allowed, counts, strict=True):
            if not count["rows"]:
                raise self._build_missing_metric_error(criterion, sources)
            criterion.check_value_type(count)
        return [pl.concat(part).with_columns(pl.col("passed").fill_null(False)) for part in parts]

    @cached_property
    def _incomplete_pairs(self) -> pl.DataFrame:
        """The `artifact_id` and `source` pairs for which an item failed between the two.

        That item's value is missing, so an aggregate of the remaining values is not conclusive.
        """
        frames = [self.links.select("artifact_id", "source").clear()]
        for index, source in enumerate(self.sources):
            steps = self.history.find_upstream_steps(
                s for s in self._streams if s.step_id == source.step_id
            )
            failing = pl.Series(
                [key for key, step in steps.items() if step.failed_count], dtype=pl.String
            )
            items = self.catalog.find_rows("failures", "step_id", failing, "artifact_ids")
            if items.height:
                failed = items["artifact_ids"].explode().drop_nulls().unique()
                affected = find_ancestors(self.catalog, failed).select(artifact_id="ancestor_id")
                frames.append(affected.with_columns(source=pl.lit(index, pl.Int32)))
        return pl.concat(frames).unique()

    def _check_one_value(self, criterion: Criterion, values: pl.DataFrame) -> None:
        if values["artifact_id"].is_unique().all():
            return
        per_artifact = values.group_by("artifact_id").agg(
            pl.col("source").unique().sort(), count=pl.len()
        )
        if (mixed := per_artifact.filter(pl.col("source").list.len() > 1)).height:
            keys = [self.sources[index].key for index in mixed["source"][0]]
            raise InputError(
                f"The metric {criterion.metric!r} is ambiguous: the steps {format_names(keys)} all "
                "produce it. Add 'step' or 'step_number' to the criterion."
            )
        if criterion.aggregate is None:
            artifact_id, _, count = (
                per_artifact.filter(pl.col("count") > 1).sort("artifact_id").row(0)
            )
            name = self.catalog.describe_artifacts([artifact_id], "name")["name"][0]
            raise InputError(
                f"{name!r} has {count} values of {criterion.metric!r}. Add 'aggregate' to the "
                "criterion: 'any', 'all', 'min', 'max' or 'mean'."
            )

    def _find_later_producer(self, scorer: StepRecord) -> str | None:
        """Return the name of the step that created the candidates, if `scorer` cannot describe them.

        It can if it created any of them, or if it ran downstream of a step that did.
        """
        pending, producers = list(self._candidate_streams), {}
        while pending:
            stream = pending.pop()
            if stream.made:
                producers[stream.step_id] = stream.step_name
            for record in self.history.get_steps_by_id(
                [] if stream.made else [stream.step_id]
            ).values():
                pending += record.wired
        visible = {"", scorer.step_id, *self.history.find_upstream_steps(scorer.wired)}
        return next(iter(producers.values()), None) if visible.isdisjoint(producers) else None

    def _has_metric(self, scorer: StepRecord, criterion: Criterion) -> bool:
        """Return whether `scorer` produced the metric of `criterion` for any artifact."""
        streams = (stream for stream in self._streams if stream.step_id == scorer.step_id)
        ids = pl.concat(map(self.catalog.read_stream, streams))
        return not self.catalog.read_metric_values(ids, [criterion.metric]).is_empty()

    def _build_missing_metric_error(self, criterion: Criterion, allowed: list[int]) -> Exception:
        """Build the error for a metric that no candidate has: StepError if a step failed."""
        links = self.links.filter(pl.col("source").is_in(allowed))
        keys = (
            self.catalog.read_metric_values(links["metric_id"].head(10_000))["key"].unique().sort()
        )
        problem = (
            f"None of the {len(self.candidates):,} artifacts has the metric {criterion.metric!r}"
        )
        unlinked_step_ids = [
            self.sources[index].step_id for index in allowed if index not in links["source"]
        ]
        records = self.history.get_steps_by_id(unlinked_step_ids).values()
        suggestion = f" {format_choices(criterion.metric, keys)}" if len(keys) else ""
        producers = {record.step_id: self._find_later_producer(record) for record in records}
        unsuccessful = [record for record in records if record.status != Status.SUCCEEDED]
        for record in unsuccessful:
            if not producers[record.step_id]:
                return StepError(
                    f"{problem}: step {record.step_name!r} produced none for them "
                    f"({record.status.value}).{suggestion}"
                )
        for record in records:
            if (producer := producers[record.step_id]) and self._has_metric(record, criterion):
                return (StepError if unsuccessful else InputError)(
                    f"{problem}: step {producer!r} created them as new artifacts, and the metrics of "
                    f"step {record.step_name!r} describe only its inputs. Run Filter before "
                    f"{producer!r}, or compute the metric on the outputs of {producer!r}.{suggestion}"
                )
        if not len(keys):
            return InputError(
                f"{problem}, or any other. Run a step that scores them before this one. An aggregate's "
                "metrics count only for the parents that they name with parents=."
            )
        return InputError(f"{problem}. {format_choices(criterion.metric, keys)}")

    def build_diagnostics(
        self, criteria: Sequence[Criterion], results: Sequence[pl.DataFrame]
    ) -> tuple[pl.Series, dict[str, Any]]:
        """Return the mask of the candidates that pass every criterion, and the diagnostics dict."""
        total = len(self.candidates)
        passing = pl.repeat(True, total, eager=True)
        funnel: list[dict[str, Any]] = [{"label": "All evaluated", "count": total, "eliminated": 0}]
        reports = []
        for criterion, result in zip(criteria, results, strict=True):
            passing &= result["passed"]
            count, values = int(passing.sum()), result["value"]
            funnel.append(
                {
                    "label": criterion.label,
                    "count": count,
                    "eliminated": funnel[-1]["count"] - count,
                }
            )
            sources = [
                self.sources[index] for index in result["source"].drop_nulls().unique().sort()
            ]
            numeric = criterion.column == "number" and values.count()
            reports.append(
                criterion.model_dump(exclude_none=True)
                | {
                    "pass_count": int(result["passed"].sum()),
                    "missing_count": values.null_count(),
                    "resolved_from_step": sources[0].number if len(sources) == 1 else None,
                    "resolved_from": [source.key for source in sources],
                    "stats": {name: getattr(values, name)() for name in ("min", "max", "mean")}
                    if numeric
                    else {},
                }
            )
        per_source = (
            self.links.group_by("source").agg(pl.col("metric_id").n_unique()).sort("source")
        )
        return passing, {
            "version": 4,
            "total_input": total,
            "total_evaluated": total,
            "total_metrics_discovered": int(per_source["metric_id"].sum()),
            "total_passed": funnel[-1]["count"],
            "metric_sources": [
                {
                    "step_number": self.sources[index].number,
                    "step_name": self.sources[index].name,
                    "metric_count": count,
                }
                for index, count in per_source.rows()
            ],
            "criteria": reports,
            "funnel": funnel,
        }
