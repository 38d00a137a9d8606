"""Runs a table operation's `finalize_outputs` on all unit outputs, before the step is published."""

import polars as pl
from msgspec import msgpack

from artisan_dagster.core import identity
from artisan_dagster.core.errors import InputError, StepError
from artisan_dagster.core.records import StepRecord
from artisan_dagster.execution.collector import Collector
from artisan_dagster.execution.inputs import StepInputs
from artisan_dagster.operations.table_operation import TableOperation
from artisan_dagster.store.artifact_store import Artifacts


def finalize_outputs(
    operation: TableOperation,
    inputs: StepInputs,
    outputs: pl.DataFrame,
    collector: Collector,
    record: StepRecord,
) -> pl.DataFrame:
    """Return `outputs` with the ids of merged and revised artifacts replaced by their new ids."""
    collector.commit_batch()
    catalog = inputs.catalog
    try:
        finalized = operation.finalize_outputs(
            {
                role: Artifacts(catalog, streams[0] if len(streams) == 1 else inputs.ids[role])
                for role, streams in inputs.streams.items()
            },
            {
                role: Artifacts(catalog, outputs.filter(port=role)["artifact_id"])
                for role in operation.get_output_specs()
            },
        )
    except InputError as error:
        raise StepError(str(error)) from None
    record.metadata |= finalized.metadata
    new_ids: dict[str, str] = {}
    for ids, draft in finalized.merged:
        parents = (
            catalog.describe_artifacts(ids, "parents")["parents"]
            .explode()
            .unique(maintain_order=True)
        )
        merged = draft.to_record(tuple(parents), record.step_number)
        new_ids |= dict.fromkeys(ids, merged.artifact_id)
        collector.add_records([merged])
    revised, unmerged_ids = [], [old for old in finalized.revised if old not in new_ids]
    for artifact in catalog.iter_records(unmerged_ids, lineage=True, strict=True):
        old = artifact.artifact_id
        fields = msgpack.decode(artifact.fields or b"") | dict(finalized.revised[old])
        artifact.fields, artifact.content = (
            msgpack.encode(fields),
            None,
        )  # The content is already stored.
        artifact.artifact_id = new_ids[old] = identity.compute_record_id(artifact)
        revised.append(artifact)
    collector.add_records(revised)
    collector.commit_batch()
    return outputs.with_columns(pl.col("artifact_id").replace(new_ids))
