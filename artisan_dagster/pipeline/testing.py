"""Runs one operation on plain values, for a unit test."""

import tempfile
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from enum import StrEnum
from typing import Any

import polars as pl

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.backends import in_process
from artisan_dagster.core.errors import InputError, StepError
from artisan_dagster.execution.step_result import StepResult
from artisan_dagster.operations.definition import Definition
from artisan_dagster.operations.function import convert_to_draft
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.params import Patch
from artisan_dagster.operations.phases import ArtifactResult
from artisan_dagster.operations.settings import Backend, GroupByStrategy
from artisan_dagster.operations.specs import OutputSpec
from artisan_dagster.pipeline.manager import PipelineManager


class _InputValues(OperationDefinition):
    name = "given_values"
    runtime_defined_inputs = True

    class OutputRole(StrEnum):
        given = "given"

    outputs = {"given": OutputSpec(required=False)}
    drafts: list[Any]

    def execute_curator(
        self, inputs: dict[str, pl.DataFrame], step_number: int, artifact_store: Any
    ) -> ArtifactResult:
        return ArtifactResult(artifacts={"given": self.drafts})


def run_operation(
    operation: type[Definition],
    inputs: Mapping[str, Any] | None = None,
    params: Patch = None,
    **options: Any,
) -> dict[str, list[Any]]:
    """Run an operation or composite in this process, and return its artifacts by role.

    Each input is a value or a list of values: a `Path`, bytes or a str (a file's content), a dict
    (a metric or config), a DataFrame or a draft. The step runs as it would in a pipeline, on a
    store that is then deleted. If an item fails, its exception is raised. `options` are those of
    `PipelineManager.run`.

    Example:
        outputs = run_operation(count_lines, {"text": "a\\nb\\n"})
        assert outputs["metrics"][0].values == {"lines": 2}
    """
    if not isinstance(inputs, Mapping | None):
        raise InputError("inputs must be a dict from each role to a value or a list of values.")
    errors: list[BaseException] = []
    context = copy_context()
    context.run(in_process.captured_errors.set, errors)
    with (
        tempfile.TemporaryDirectory(prefix="artisan-test-") as root,
        PipelineManager.create("test", root, backend=Backend.IN_PROCESS) as pipeline,
    ):
        wired = _store_inputs(pipeline, operation, inputs or {})
        options = {"backend": Backend.IN_PROCESS} | options
        result = context.run(pipeline.run, operation, wired, params, **options)
        if not result.success:
            raise errors[0] if errors else _build_step_error(result)
        return {
            role: list(map(_load_content, result.artifacts(role))) for role in result.output_types
        }


def _store_inputs(
    pipeline: PipelineManager, operation: type[Definition], inputs: Mapping[str, Any]
) -> dict[str, Any]:
    wired: dict[str, Any] = {}
    parents: list[str] = []
    for role, argument in inputs.items():
        spec = operation.inputs.get(role)
        artifact_type = spec.artifact_type if spec else ArtifactTypes.ANY
        values = argument if isinstance(argument, list | tuple) else [argument]
        if artifact_type == ArtifactTypes.FILE_REF and not isinstance(argument, Artifact):
            wired[role] = values
            continue
        drafts = [
            convert_to_draft(value, f"{role}_{index}", ".csv", artifact_type).model_copy()
            for index, value in enumerate(values)
        ]
        if parents:
            _assign_parents(drafts, parents)
        result = pipeline.run(
            _InputValues, wired if parents else None, {"drafts": drafts}, name=role
        )
        if not result.success:
            raise _build_step_error(result)
        wired[role] = result.output("given")
        if getattr(operation, "group_by", None) == GroupByStrategy.LINEAGE:
            parents = result.artifacts("given").ids
    return wired


def _assign_parents(drafts: Sequence[Artifact], parents: Sequence[str]) -> None:
    """Declare parents for LINEAGE grouping: pairwise by index, or a single parent for all drafts."""
    if len(drafts) != len(parents) != 1:
        raise InputError(
            "With LINEAGE grouping, the first role needs one value, or as many as each other role."
        )
    for index, draft in enumerate(drafts):
        draft.declared_parents = [parents[index % len(parents)]]


def _build_step_error(result: StepResult) -> StepError:
    details = [failure.traceback for failure in result.failures[:1]]
    return StepError("\n".join([result.metadata.get("error", result.summary()), *details]).strip())


def _load_content(artifact: Artifact) -> Artifact:
    """Load the artifact's content into memory, because the store is about to be deleted."""
    artifact.__dict__["content"] = artifact.read_content()
    return artifact
