"""The curators that read files."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any

import polars as pl

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.builtin import DataArtifact, FileRefArtifact
from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import DefinitionError
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.phases import ArtifactResult
from artisan_dagster.operations.specs import InputSpec, OutputSpec
from artisan_dagster.planning.wiring import FILE_ROLE
from artisan_dagster.store.artifact_store import ArtifactStore


class IngestFiles(OperationDefinition):
    """The base of curators that convert each file to artifacts. Override `convert_file`.

    The step's inputs are paths, directories and globs. Its first output role gets the drafts, and
    each draft's parent is its file. If a conversion raises, only that file fails.
    """

    independent_items = True

    class InputRole(StrEnum):
        file = FILE_ROLE

    inputs = {FILE_ROLE: InputSpec(artifact_type=ArtifactTypes.FILE_REF)}

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if "execute_curator" in vars(cls):  # It may compare files, so it must see them all.
            cls.independent_items = vars(cls).get("independent_items", False)
        uses_convert_file = cls.name and cls.execute_curator is IngestFiles.execute_curator
        if uses_convert_file and (cls.convert_file is IngestFiles.convert_file or not cls.outputs):
            raise DefinitionError(
                f"{cls.__name__} must override convert_file and declare an output."
            )

    def get_associated_types(self, role: str) -> Sequence[str]:
        return ()

    def convert_file(
        self, file_ref: FileRefArtifact, step_number: int
    ) -> Artifact | Sequence[Artifact]:
        """Return the draft, or the drafts, for one file."""
        raise NotImplementedError

    def execute_curator(
        self, inputs: dict[str, pl.DataFrame], step_number: int, artifact_store: ArtifactStore
    ) -> ArtifactResult:
        ids = inputs[FILE_ROLE]["artifact_id"].to_list()
        drafts: list[Artifact] = []
        for file_id, file_ref in artifact_store.get_artifacts_by_type(
            ids, ArtifactTypes.FILE_REF
        ).items():
            converted = self.convert_file(file_ref, step_number)
            file_drafts: Any = converted if isinstance(converted, list | tuple) else [converted]
            for draft in file_drafts:
                if isinstance(draft, Artifact) and draft.declared_parents is None:
                    draft.__dict__["declared_parents"] = [file_id]
                drafts.append(draft)
        return ArtifactResult(artifacts={next(iter(self.get_output_specs())): drafts})


class IngestData(IngestFiles):
    """Store files as data artifacts, byte for byte.

    Example:
        pipeline.run(IngestData, inputs=["controls.csv", "plates/", "runs/**/*.csv"]).output("data")
    """

    name = "ingest_data"
    description = "Store files as data artifacts, byte for byte."

    class OutputRole(StrEnum):
        data = "data"

    outputs = {
        "data": OutputSpec(
            artifact_type=ArtifactTypes.DATA, infer_lineage_from={"inputs": [FILE_ROLE]}
        )
    }

    def convert_file(self, file_ref: FileRefArtifact, step_number: int) -> DataArtifact:
        # The store reads the file, and checks its hash, only if it lacks these bytes.
        return DataArtifact._build_instance(
            {
                "original_name": file_ref.original_name,
                "extension": file_ref.extension,
                "content_hash": file_ref.content_hash,
                "size_bytes": file_ref.size_bytes,
                "metadata": {},
                "external_path": file_ref.external_path,
                "origin_step_number": step_number,
            }
        )
