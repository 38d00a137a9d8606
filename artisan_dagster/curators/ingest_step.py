"""`IngestPipelineStep`: copies a step's outputs from another store."""

from collections.abc import Mapping
from pathlib import Path

import polars as pl
from pydantic import Field, field_validator

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.registry import ArtifactTypes, load_artifact
from artisan_dagster.core.errors import InputError, format_choices
from artisan_dagster.core.records import Status
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.phases import ArtifactResult
from artisan_dagster.operations.specs import OutputSpec
from artisan_dagster.store.artifact_store import ArtifactStore
from artisan_dagster.store.frames import to_id_series
from artisan_dagster.store.layout import Layout, resolve_local_path
from artisan_dagster.store.store import Store


class IngestPipelineStep(OperationDefinition):
    """Copy the outputs of a step in another store. Each output role is named after a type.

    Edges between the copied artifacts are kept, so copied metrics still describe copied data.

    Example:
        copied = pipeline.run(
            IngestPipelineStep, params={"source_delta_root": "other/delta", "source_step": "keep"}
        )
        copied.output("data")
    """

    name = "ingest_pipeline_step"
    description = "Copy the outputs of a step in another store."

    source_delta_root: Path = Field(description="The other store.")
    source_step: int | str = Field(description="A step's number or name, in the latest run.")
    artifact_type: str | None = Field(default=None, description="Copy only this type.")
    source_pipeline: str | None = Field(
        default=None, description="Required if several pipelines have such a step."
    )
    source_run_id: str | None = Field(default=None, description="A run other than the latest.")

    @field_validator("artifact_type")
    @classmethod
    def _check_artifact_type(cls, key: str | None) -> str | None:
        return None if key in (None, ArtifactTypes.ANY) else ArtifactTypes.get(str(key))

    def get_output_specs(self) -> Mapping[str, OutputSpec]:
        return {
            key: OutputSpec(artifact_type=key, required=False, infer_lineage_from={"inputs": []})
            for key in ([self.artifact_type] if self.artifact_type else ArtifactTypes.all())
        }

    def execute_curator(
        self, inputs: dict[str, pl.DataFrame], step_number: int, artifact_store: ArtifactStore
    ) -> ArtifactResult:
        if not Layout(resolve_local_path(self.source_delta_root)).marker.exists():
            raise InputError(
                f"source_delta_root is {resolve_local_path(self.source_delta_root)}, which contains no store."
            )
        source = Store(self.source_delta_root)
        step = source.history.find_step(self.source_step, self.source_pipeline, self.source_run_id)
        if step.status in (Status.FAILED, Status.CANCELLED):
            raise InputError(
                f"The source step {step.step_name!r} has no outputs: it {step.status.value}."
            )
        ids = pl.concat([to_id_series([]), *map(source.catalog.read_stream, step.outputs.values())])
        descriptions = source.catalog.describe_artifacts(
            ids.unique(maintain_order=True), "artifact_type"
        )
        present_types = descriptions["artifact_type"].unique(maintain_order=True).to_list()
        if self.artifact_type and present_types and self.artifact_type not in present_types:
            valid = format_choices(self.artifact_type, present_types)
            raise InputError(
                f"Step {step.step_name!r} produced no {self.artifact_type!r} artifacts. {valid}"
            )
        if self.artifact_type:
            descriptions = descriptions.filter(artifact_type=self.artifact_type)
        elif unknown := [key for key in present_types if key not in ArtifactTypes]:
            raise InputError(
                f"Step {step.step_name!r} produced {unknown[0]!r} artifacts. Import their "
                "ArtifactTypeDef."
            )

        records = list(
            source.catalog.iter_records(descriptions["artifact_id"], lineage=True, strict=True)
        )
        copies = {record.artifact_id: load_artifact(record) for record in records}
        drafts: dict[str, list[Artifact]] = {}
        for record in records:
            copy = copies[record.artifact_id]
            if not copy.is_hydrated:
                copy.read_stored_content()  # Raises the error that explains the missing content.
            copy.artifact_id = None
            copy.metadata = copy.metadata | {"imported_from_step": step.step_number}
            copy.declared_parents = [
                copies[parent] for parent in record.parents if parent in copies
            ]
            drafts.setdefault(record.artifact_type, []).append(copy)
        origin = {"pipeline": step.pipeline, "run_id": step.run_id, "step_id": step.step_id}
        return ArtifactResult(artifacts=drafts, metadata={"source": origin})
