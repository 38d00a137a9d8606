"""The base of the operations that output a table and its events."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.operations.phases import (
    ArtifactResult,
    PostprocessInput,
    PreprocessInput,
)
from artisan_dagster.operations.specs import OutputSpec
from artisan_dagster.operations.table_operation import FinalizedOutputs, TableOperation
from artisan_dagster.rows.steps.finalization import check_single_table, finalize_table

ROWS, EVENTS = "rows", "events"


class TableStep(TableOperation):
    """`execute` returns a pair of drafts, rows and events, for each shard."""

    class OutputRole(StrEnum):
        rows = ROWS
        events = EVENTS

    outputs = {
        ROWS: OutputSpec(
            artifact_type=ArtifactTypes.ROWS,
            description="The table, in shards.",
            infer_lineage_from={"inputs": []},
        ),
        EVENTS: OutputSpec(
            artifact_type=ArtifactTypes.ROW_EVENTS,
            description="An event for each row that was dropped, changed, added or assigned a split.",
            infer_lineage_from={"inputs": []},
        ),
    }

    def preprocess(self, inputs: PreprocessInput) -> dict[str, Any]:
        return inputs.input_artifacts

    def postprocess(self, inputs: PostprocessInput) -> ArtifactResult:
        rows, events = zip(*inputs.memory_outputs, strict=True)
        return ArtifactResult(artifacts={ROWS: rows, EVENTS: events})

    def finalize_outputs(
        self, inputs: Mapping[str, Sequence[Any]], outputs: Mapping[str, Sequence[Any]]
    ) -> FinalizedOutputs:
        before = inputs.get(ROWS, ())
        stream = getattr(before, "stream", None)
        # The output stream of a row step is known to be a single table.
        if before and not (stream and stream.step_id and stream.made):
            check_single_table(before)
        return finalize_table(before, outputs[ROWS], outputs[EVENTS])
