"""Validates a step's `inputs` against its operation's roles."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import InputError, format_choices
from artisan_dagster.operations.definition import Definition
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.settings import GroupByStrategy
from artisan_dagster.planning.step import ArtifactIds, OutputReference, Paths, Source

FILE_ROLE = "file"
POOLED_ROLE = "_merged_streams"
_INGEST_HINT = "Write in-memory data to a file and read it with IngestData."
_ARTIFACT_ID = re.compile(r"[0-9a-f]{32}\Z")


def resolve_inputs(operation: Definition, inputs: Any) -> dict[str, tuple[Source, ...]]:
    """Return the sources of each role, in the order that `operation` declares its roles."""
    specs = operation.get_input_specs()
    if isinstance(inputs, Mapping):
        sources_by_role = {str(role): parse_sources(value) for role, value in inputs.items()}
    elif inputs is None:
        sources_by_role = {}
    else:
        sources = parse_sources(inputs)
        default_role = FILE_ROLE if isinstance(sources[0], Paths) else POOLED_ROLE
        if len(specs) > 1 and default_role not in specs:
            raise InputError(
                f"{operation.name} has several roles, so pass a dict of {list(specs)}."
            )
        sources_by_role = {next(iter(specs)) if len(specs) == 1 else default_role: sources}

    for role, sources in sources_by_role.items():
        if role not in specs and not operation.runtime_defined_inputs:
            raise InputError(
                f"{operation.name} has no input role {role!r}. {format_choices(role, specs)}"
            )
        for source in sources:
            _check_source(operation, role, source)
    if missing := [
        role for role, spec in specs.items() if spec.required and role not in sources_by_role
    ]:
        raise InputError(
            f"{operation.name} needs the input {missing[0]!r}. Its roles: {list(specs)}."
        )
    if (
        getattr(operation, "group_by", None) == GroupByStrategy.LINEAGE
        and len(sources_by_role) != 2
    ):
        raise InputError(
            f"LINEAGE grouping pairs two roles, but {operation.name} got {list(sources_by_role)}."
        )
    return {
        role: sources_by_role[role]
        for role in [*specs, *sources_by_role]
        if role in sources_by_role
    }


def parse_sources(value: Any) -> tuple[Source, ...]:
    """Parse one role's input: references, artifacts or their ids, or paths."""
    is_single = isinstance(value, str | bytes | Artifact | Mapping) or not isinstance(
        value, Iterable
    )
    is_array = hasattr(value, "shape") and len(value.shape) != 1
    items = [value] if is_single or is_array or hasattr(value, "output") else list(value)
    if items and all(isinstance(item, Source) for item in items):
        return tuple(items)
    for item in items:
        if isinstance(item, Artifact) and item.is_draft:
            raise InputError(
                f"An input cannot be the draft {type(item).__name__} {item.filename!r}, which is "
                f"not in the store. {_INGEST_HINT}"
            )
    type_names = " and ".join(sorted({type(item).__name__ for item in items}))
    items = [item.artifact_id if isinstance(item, Artifact) else item for item in items]
    if all(isinstance(item, str) and _ARTIFACT_ID.match(item) for item in items):
        return (ArtifactIds(tuple(items)),)
    if all(isinstance(item, str | os.PathLike) for item in items):
        return (Paths(tuple(map(os.fspath, items))),)
    if hasattr(value, "shape"):
        type_names = type(value).__name__
    is_data = hasattr(value, "shape") or isinstance(value, bytes | Mapping)
    raise InputError(
        f"An input cannot be {type_names}. Pass references from step.output(role), artifact ids, "
        f"or paths.{f' {_INGEST_HINT}' if is_data else ''}"
    )


def _check_source(operation: Definition, role: str, source: Source) -> None:
    if isinstance(source, ArtifactIds):
        if not source.ids and role == FILE_ROLE:
            raise InputError(f"{operation.name} got an empty list of paths.")
        return
    is_creator = isinstance(operation, OperationDefinition) and not operation.is_curator()
    if is_creator and isinstance(source, Paths) and not operation.takes_paths:
        raise InputError(
            f"{operation.name} is a creator, so it cannot take paths ({source.patterns[0]!r} is "
            "no artifact id). Read the files with IngestData, and wire in its output."
        )
    artifact_type = (
        source.artifact_type if isinstance(source, OutputReference) else ArtifactTypes.FILE_REF
    )
    if artifact_type != ArtifactTypes.ANY:
        check_input_type(operation, role, artifact_type)


def check_input_type(operation: Definition, role: str, artifact_type: str) -> None:
    """Raise InputError if the input `role` does not accept `artifact_type`."""
    spec = operation.get_input_specs().get(role)
    if spec and not spec.accepts_type(artifact_type):
        raise InputError(
            f"Input {role!r} of {operation.name} takes {spec.artifact_type!r} artifacts, but got "
            f"{artifact_type!r} artifacts."
        )
