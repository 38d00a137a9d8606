"""Reports an item's outcomes in a run: which filters kept or removed it, and which steps failed."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from artisan_dagster.core.errors import InputError
from artisan_dagster.core.records import Failure, Status, StepRecord
from artisan_dagster.curators.evaluation import Evaluation
from artisan_dagster.curators.filter import Filter
from artisan_dagster.reports.logs import UnitLog, find_unit_logs
from artisan_dagster.reports.tracing import find_item_descendants
from artisan_dagster.store.catalog import Catalog
from artisan_dagster.store.frames import match_values, to_id_series
from artisan_dagster.store.lineage import find_ancestors
from artisan_dagster.store.run_view import RunView
from artisan_dagster.store.scope import Scope


@dataclass
class CriterionCheck:
    """The result of one criterion on one artifact. `value` is None if the metric is missing or NaN."""

    criterion: str
    value: Any
    passed: bool
    metric_step: str | None


@dataclass
class ItemEvent:
    """The outcome of an item or one of its descendants in one step: `kept`, `removed` or `failed`.

    `source` disambiguates items with the same name. `ancestor` is true if the event concerns an
    ancestor of the requested item.
    """

    step_number: int
    step: str
    name: str
    artifact_ids: list[str]
    outcome: str
    checks: list[CriterionCheck]
    failure: Failure | None = None
    source: str = ""
    ancestor: bool = False


def explain_item(
    view: RunView, item: str, all_logs: bool = False
) -> tuple[list[ItemEvent], list[UnitLog]]:
    """Return the events and logs of the artifacts matching `item` and their descendants.

    Events are in step order. If there are none, the filter events of the artifacts' ancestors are
    returned instead. Only logs with a warning are returned, unless `all_logs` is true.
    """
    try:
        matches = view.find_artifacts(item)
        matched_ids, is_ambiguous = matches["artifact_id"], matches["stream"].is_duplicated().any()
    except InputError:
        if (matched_ids := view.find_held(item)).is_empty():
            raise
        is_ambiguous = False
    ids = find_item_descendants(view, matched_ids)
    if not (events := _collect_events(view, ids)):
        ancestor_ids = find_ancestors(view.store.with_held(), matched_ids)["ancestor_id"].unique()
        events = [
            replace(e, ancestor=True) for e in _collect_events(view, ancestor_ids) if not e.failure
        ]
    if is_ambiguous or len({(event.step, event.name) for event in events}) < len(events):
        _disambiguate_events(view, [event for event in events if event.artifact_ids])
    logs_by_step = (
        find_unit_logs(view, step, None, ids=ids, warnings_only=not all_logs)[0]
        for step in view.steps
    )
    return events, [log for step_logs in logs_by_step for log in step_logs]


def _disambiguate_events(view: RunView, events: list[ItemEvent]) -> None:
    """Set each event's `source` to its source paths, or to an id prefix if those are not unique."""
    sources = view.find_source_paths(
        to_id_series([id_ for event in events for id_ in event.artifact_ids])
    )
    for event in events:
        paths = {path for id_ in event.artifact_ids for path in sources.get(id_, ())}
        event.source = ", ".join(sorted(paths))
    counts = Counter((event.step, event.name, event.source) for event in events)
    for event in events:
        if not event.source or counts[event.step, event.name, event.source] > 1:
            event.source = event.artifact_ids[0][:12]


def _collect_events(view: RunView, ids: pl.Series) -> list[ItemEvent]:
    catalog, events = view.store.with_held(), []
    for record in (r for step in view.steps for r in view.get_inner_steps(step) or [step]):
        step_ref = (record.step_number, record.step_key)
        step_aborted = record.status in (Status.FAILED, Status.CANCELLED)
        failures = _find_failures(catalog, record, ids) if record.failed_count else []
        events += [
            ItemEvent(*step_ref, f.item, list(f.artifact_ids), "failed", [], f) for f in failures
        ]
        passthroughs = [stream for stream in record.outputs.values() if not stream.made]
        if failures or not (passthroughs or step_aborted):
            continue
        input_ids = pl.concat([to_id_series([]), *map(catalog.read_stream, record.wired)])
        input_ids = input_ids.unique(maintain_order=True) if len(record.wired) > 1 else input_ids
        matched_ids = input_ids.filter(input_ids.is_in(ids.implode()))
        matches = catalog.describe_artifacts(matched_ids, "name", "extension")
        if matches.is_empty():
            continue
        names = {artifact_id: name + extension for artifact_id, name, extension in matches.rows()}
        if step_aborted:
            error = record.metadata.get("error", "The step was cancelled.")
            failure = Failure("(whole step)", error, step_id=record.step_id)
            events += [
                ItemEvent(*step_ref, name, [i], "failed", [], failure) for i, name in names.items()
            ]
            continue
        output_ids = pl.concat(map(catalog.read_stream, passthroughs))
        kept_ids = set(output_ids.filter(output_ids.is_in(matches["artifact_id"].implode())))
        checks = _evaluate_criteria(view, catalog, record, input_ids, matches["artifact_id"])
        for artifact_id, name in names.items():
            if artifact_id in checks or artifact_id not in kept_ids:
                outcome = "kept" if artifact_id in kept_ids else "removed"
                item_checks = checks.get(artifact_id, [])
                events.append(ItemEvent(*step_ref, name, [artifact_id], outcome, item_checks))
    return events


def _find_failures(catalog: Catalog, record: StepRecord, ids: pl.Series) -> list[Failure]:
    """Return the step's failures on `ids`, or on a composite's intermediates derived from them."""
    failures = catalog.read_failures([record.step_id])
    related_ids = set(ids)
    if record.parent_id:
        failed_ids = to_id_series({id_ for failure in failures for id_ in failure.artifact_ids})
        derived = find_ancestors(catalog, failed_ids).filter(match_values("ancestor_id", ids))
        related_ids |= set(derived["artifact_id"])
    return [failure for failure in failures if not related_ids.isdisjoint(failure.artifact_ids)]


def _evaluate_criteria(
    view: RunView, catalog: Catalog, record: StepRecord, input_ids: pl.Series, ids: pl.Series
) -> dict[str, list[CriterionCheck]]:
    """Re-evaluate a Filter step's criteria on `input_ids`, and return the checks of `ids`.

    Other curators have no criteria, so their result is empty.
    """
    if "funnel" not in record.metadata.get("diagnostics", ()) or not record.params.get("criteria"):
        return {}
    params = Filter.Params.model_validate(record.params)
    history = view.store.history
    streams = Scope(catalog, history, record.wired, record.implicit_inputs).get_metric_streams()
    evaluation = Evaluation(catalog, history, input_ids, streams)
    checks: dict[str, list[CriterionCheck]] = {}
    results = evaluation.evaluate_criteria(params.criteria, params.chunk_size)
    for criterion, result in zip(params.criteria, results, strict=True):
        rows = result.filter(match_values("artifact_id", ids)).select(
            "artifact_id", "value", "passed", "source"
        )
        for artifact_id, value, passed, source in rows.rows():
            step = None if source is None else evaluation.sources[source].key
            checks.setdefault(artifact_id, []).append(
                CriterionCheck(criterion.label, value, passed, step)
            )
    return checks
