"""Determines which artifacts the store could not recompute if their content were evicted."""

import json
from collections.abc import Iterator, Sequence
from enum import StrEnum

import polars as pl

from artisan_dagster.artifacts.registry import ArtifactTypes, get_config_references
from artisan_dagster.core.records import StepRecord
from artisan_dagster.store.catalog import Catalog
from artisan_dagster.store.files_root import FILES
from artisan_dagster.store.frames import match_values
from artisan_dagster.store.step_artifacts import (
    StepArtifacts,
    concat_ids,
    get_input_streams,
    subtract_ids,
)
from artisan_dagster.store.store import Store


class Reason(StrEnum):
    """Why an artifact cannot be recomputed. If several apply, the first one is reported."""

    INGESTED = "ingested"
    UNCACHED = "uncached"
    MODEL_OUTPUT = "model_output"
    GENERATED = "generated"
    NONDETERMINISTIC = "nondeterministic"
    FILE_PARAM = "file_param"
    INPUT_NOT_STORED = "input_not_stored"
    REFERENCED = "referenced"
    UNRECORDED = "unrecorded"


def read_config_references(catalog: Catalog) -> pl.DataFrame:
    """Return `artifact_id`, `reference_id` and `is_parent` for each stored config's references."""
    configs = catalog.read(
        "artifacts",
        lambda rows: rows.filter(artifact_type=ArtifactTypes.CONFIG).select("artifact_id"),
    )["artifact_id"].unique()
    readable = subtract_ids(configs, catalog.check_availability(configs)[0])
    rows = [
        (record.artifact_id, reference, reference in record.parents)
        for record in catalog.iter_records(readable, lineage=True)
        for reference in get_config_references(record)
    ]
    schema = {"artifact_id": pl.String, "reference_id": pl.String, "is_parent": pl.Boolean}
    return pl.DataFrame(rows, schema, orient="row")


def find_irreplaceable(
    store: Store, index: StepArtifacts, steps: Sequence[StepRecord], configs: pl.DataFrame
) -> dict[Reason, pl.Series]:
    """Return the artifacts that `steps` used and that cannot be recomputed, by reason.

    An output can be recomputed if its step is a function of its inputs alone, and each input is
    either stored or can be recomputed in turn. `steps` must include their upstream steps.
    `configs` is the result of `read_config_references`.
    """
    catalog, used = store.with_held(), index.get_used_ids(steps)
    reasons = _classify_steps(index, steps)
    ids_by_reason = {
        reason: index.get_created_ids([s for s in steps if reasons.get(s.step_id) == reason])
        for reason in Reason
    }
    # No stream leads from these to their producer, so nothing ensures that its inputs stay.
    passed_by_id = (s for step in steps for s in get_input_streams(step) if not s.step_id)
    configs = configs.filter(match_values("artifact_id", used))
    ids_by_reason[Reason.REFERENCED] = concat_ids(
        [
            index.get_members(passed_by_id),
            configs.filter(~pl.col("is_parent"))["artifact_id"],
            subtract_ids(used, index.get_created_ids(steps)),
        ]
    )

    external = _find_external_files(store)
    missing, _ = catalog.check_availability(subtract_ids(used, external))
    candidates = [step for step in steps if step.step_id not in reasons]
    while True:
        irreplaceable = concat_ids(ids_by_reason.values())
        lost = concat_ids([external, missing.filter(missing.is_in(irreplaceable.implode()))])
        broken_configs = configs.filter(match_values("reference_id", lost))["artifact_id"]
        lost_streams = index.find_streams(concat_ids([lost, broken_configs]))
        blocked = {
            step.step_id: step
            for step in candidates
            if any(stream.stream_id in lost_streams for stream in get_input_streams(step))
        }
        if not blocked:
            return ids_by_reason
        candidates = [step for step in candidates if step.step_id not in blocked]
        for reason, reads_paths in ((Reason.INGESTED, True), (Reason.INPUT_NOT_STORED, False)):
            matching = [step for step in blocked.values() if _reads_paths(step) == reads_paths]
            ids_by_reason[reason] = concat_ids(
                [ids_by_reason[reason], index.get_created_ids(matching)]
            )


def _find_external_files(store: Store) -> pl.Series:
    """Return the references to files that the user owns, and may change or delete at any time."""
    is_external = ~pl.col("path").str.starts_with(f"{store.files_root / FILES}/")
    locations = store.catalog.read(
        "locations", lambda rows: rows.filter(is_external).select("artifact_id")
    )
    return locations["artifact_id"]


def _reads_paths(step: StepRecord) -> bool:
    return any(s.artifact_type == ArtifactTypes.FILE_REF and not s.step_id for s in step.wired)


def _classify_steps(index: StepArtifacts, steps: Sequence[StepRecord]) -> dict[str, Reason]:
    """Return, by step id, why a step's outputs do not follow from its inputs alone."""
    repeated = index.executions.filter(pl.col("unit_key").is_duplicated())
    results = repeated.group_by("recipe", "unit_key").agg(
        pl.col("outputs").list.join(",").n_unique()
    )
    nondeterministic = set(results.filter(pl.col("outputs") > 1)["recipe"])
    # Fused steps share a spec digest and executions, so a reason for one applies to them all.
    by_segment: dict[tuple[str, str], set[Reason]] = {}
    for step in steps:
        reasons = by_segment.setdefault((step.run_id, step.recipe), set())
        reasons.update(_list_reasons(step, nondeterministic))
    return {
        step.step_id: min(reasons, key=list(Reason).index)
        for step in steps
        if (reasons := by_segment[step.run_id, step.recipe])
    }


def _list_reasons(step: StepRecord, nondeterministic_digests: set[str]) -> Iterator[Reason]:
    if not step.recipe:  # A curator has no cache key, and may read anything.
        yield Reason.INGESTED
        return
    tool_labels = step.key_parts.get("tool", {})
    if step.metadata.get("uncached"):
        yield Reason.UNCACHED
    if any(label.startswith("endpoint ") for label in tool_labels):
        yield Reason.MODEL_OUTPUT
    if step.key_parts.get("step") is not None:  # Only a step with no inputs has this key part.
        yield Reason.GENERATED
    if step.recipe in nondeterministic_digests:
        yield Reason.NONDETERMINISTIC
    if _has_file_params(step) or any(label.startswith("file ") for label in tool_labels):
        yield Reason.FILE_PARAM


def _has_file_params(step: StepRecord) -> bool:
    """Return whether a param names a file. If the step did not record that, any string may."""
    if "has_file_params" in step.key_parts:
        return bool(step.key_parts["has_file_params"])
    values = [step.params.get(name, "unknown") for name in step.key_parts.get("params", ())]
    return '"' in json.dumps(values)
