"""Invokes a creator's three phases on one unit's input records, and returns output records."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.registry import load_artifact
from artisan_dagster.core.errors import StepError
from artisan_dagster.core.identity import encode_canonical_json
from artisan_dagster.core.nesting import encode_limited_json
from artisan_dagster.core.records import Record
from artisan_dagster.core.redaction import redact_value
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.phases import (
    ArtifactResult,
    ExecuteInput,
    PostprocessInput,
    PreprocessInput,
)
from artisan_dagster.operations.specs import InputSpec
from artisan_dagster.worker.lineage import LineageResolver, LineageRules, resolve_single_output
from artisan_dagster.worker.operation_copier import OperationCopier
from artisan_dagster.worker.output_staging import stage_outputs
from artisan_dagster.worker.sandbox import DirectoryTree, Sandbox
from artisan_dagster.worker.task import Stage, Task, Unit


class _UnitDirectories:
    """A unit's sandbox, and its persistent `files_dir` below `files_root` once it is requested."""

    def __init__(self, sandbox: Sandbox, files_root: Path) -> None:
        self.sandbox, self._files_root = sandbox, files_root
        self.files_dir: Path | None = None

    def get_directory(self, name: str) -> Path:
        if name != "files":
            return self.sandbox.get_directory(name)
        if self.files_dir is None:
            self.files_dir = self._files_root / os.urandom(12).hex()
            self.files_dir.mkdir(parents=True)
        return self.files_dir


class _LazyDirectory:
    """A phase input's directory, which is created when the operation first reads the attribute."""

    def __set_name__(self, owner: type, field: str) -> None:
        self.name = field.removesuffix("_dir")

    def __get__(self, phase: Any, owner: type | None = None) -> Any:
        return phase.directories.get_directory(self.name)


class _PreprocessInput(PreprocessInput):
    preprocess_dir = _LazyDirectory()

    def __init__(self, directories: _UnitDirectories, artifacts: Any, associated: Any) -> None:
        self.directories, self.metadata = directories, {}
        self.input_artifacts, self.associated = artifacts, associated


class _ExecuteInput(ExecuteInput):
    execute_dir = _LazyDirectory()
    files_dir = _LazyDirectory()

    def __init__(self, directories: _UnitDirectories, prepared: Any, log_path: Path) -> None:
        self.directories, self.metadata = directories, {}
        self.inputs, self.log_path = prepared, log_path


class _PostprocessInput(PostprocessInput):
    postprocess_dir = _LazyDirectory()

    def __init__(
        self,
        directories: _UnitDirectories,
        artifacts: Any,
        associated: Any,
        value: Any,
        step_number: int,
    ) -> None:
        self.directories, self.metadata, self.step_number = directories, {}, step_number
        self.input_artifacts, self.associated = artifacts, associated
        self.file_outputs, self.memory_outputs = directories.sandbox.list_outputs(), value


class CallOutputs(Struct):
    """One call's records by role, each record's input group index by id, and result metadata."""

    records: dict[str, list[Record]]
    group_indexes: Mapping[str, int | None]
    metadata: str | None


class OperationInvoker:
    """Invokes one stage's operation once for each unit, in a sandbox below `sandbox_root`."""

    def __init__(
        self,
        task: Task,
        stage: Stage,
        operation: OperationDefinition,
        sandbox_root: Path,
        log_path: Path,
    ) -> None:
        self.task, self.stage, self.operation = task, stage, operation
        self.sandbox_root, self.log_path = sandbox_root, log_path
        self.specs = operation.get_input_specs()
        streams = task.streams if stage.source is None else None
        self.rules = LineageRules.from_operation(operation, stage.step_number, streams)
        self._copier = OperationCopier(operation)
        self._spare_trees: list[DirectoryTree] = []
        self._default_spec = InputSpec()

    def __call__(self, unit: Unit) -> CallOutputs:
        task, sandbox = self.task, Sandbox(self.sandbox_root, self._spare_trees)
        directories = _UnitDirectories(sandbox, task.files_root)
        try:
            outputs = self._run_phases(unit, directories)
            stage_outputs(
                outputs.records.values(),
                unit.inputs.values(),
                task.staging,
                self.sandbox_root,
                directories.files_dir,
            )
            return outputs
        except BaseException:
            if directories.files_dir:
                shutil.rmtree(directories.files_dir, ignore_errors=True)
            raise
        finally:
            if directories.files_dir:
                with suppress(OSError):  # It is kept unless it is empty.
                    directories.files_dir.rmdir()
            if task.preserve_working:
                names = (record.name for records in unit.inputs.values() for record in records)
                directory = task.working_root / _sanitize_filename(self.stage.step_name)
                sandbox.preserve_tree(directory, _sanitize_filename(next(names, "unit")))
            else:
                sandbox.release_tree()

    def _load_inputs(
        self,
        records: list[Record],
        spec: InputSpec,
        referenced: Mapping[str, Record],
        sandbox: Sandbox,
    ) -> list[Artifact]:
        if not (spec.hydrate and self.operation.hydrate_inputs):
            return [load_artifact(replace(record, content=None, path=None)) for record in records]
        artifacts = list(map(load_artifact, records))
        for artifact in artifacts if spec.materialize else ():
            sandbox.materialize_input(artifact, spec.materialize_as, referenced)
        return artifacts

    def _run_phases(self, unit: Unit, directories: _UnitDirectories) -> CallOutputs:
        operation = self._copier.copy_operation()
        referenced = {r.artifact_id: r for r in unit.referenced} if unit.referenced else {}
        artifacts: dict[str, list[Artifact]] = {role: [] for role in self.specs}
        for role, records in unit.inputs.items():
            spec = self.specs.get(role, self._default_spec)
            artifacts[role] = self._load_inputs(records, spec, referenced, directories.sandbox)
        associated: dict[tuple[str, str], list[Artifact]] = {}
        for parent, children in unit.associated.items():
            for child in children:
                referenced[child.artifact_id] = child
                siblings = associated.setdefault((parent, child.artifact_type), [])
                siblings.append(load_artifact(child))

        prepared = operation.preprocess(_PreprocessInput(directories, artifacts, associated))
        value = operation.execute(_ExecuteInput(directories, prepared, self.log_path))
        result: Any = operation.postprocess(
            _PostprocessInput(directories, artifacts, associated, value, self.stage.step_number)
        )
        if not isinstance(result, ArtifactResult):
            type_name = type(result).__name__
            raise StepError(f"postprocess must return an ArtifactResult, not {type_name}.")
        if not result.success:
            raise StepError(result.error or "The operation returned success=False.")
        metadata = None
        if result.metadata:
            encoded = encode_limited_json(result.metadata, "The result's metadata")
            metadata = encode_canonical_json(redact_value(json.loads(encoded)))
        if single_output := resolve_single_output(self.rules, unit.inputs, result):
            return CallOutputs(single_output, {}, metadata)
        resolver = LineageResolver(self.rules, unit.inputs, result, referenced.__contains__)
        return CallOutputs(resolver.resolve_records(), resolver.group_indexes, metadata)


def _sanitize_filename(name: str) -> str:
    return name.replace("/", "_").lstrip(".").encode()[:80].decode(errors="ignore") or "_"
