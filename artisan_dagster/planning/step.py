"""A step of a plan: an operation with its params and inputs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import InputError, format_choices
from artisan_dagster.operations.definition import Definition
from artisan_dagster.operations.settings import Backend, FailurePolicy
from artisan_dagster.operations.table_operation import TableOperation


def generate_id() -> str:
    """Return a random id for a step record."""
    return os.urandom(16).hex()


@dataclass(frozen=True)
class OutputReference:
    """One output of one step, to wire into a later step. Get it from `output(role)`."""

    source_step: int
    role: str
    artifact_type: str = ArtifactTypes.ANY
    step_id: str = ""


@dataclass(frozen=True)
class ArtifactIds:
    """Stored artifacts, wired in by id."""

    ids: tuple[str, ...]


@dataclass(frozen=True)
class Paths:
    """Files, directories and globs. They are expanded when the step runs."""

    patterns: tuple[str, ...]


Source = OutputReference | ArtifactIds | Paths


@dataclass(frozen=True, kw_only=True, eq=False)
class Step:
    """A validated step.

    `key` is the name made unique in its plan. `implicit` are inputs that the user did not wire,
    such as Filter's metrics. A collapsed composite has `inner` steps, and `exports` maps its
    output roles to theirs. `held` roles are kept in staging instead of being stored.
    """

    step_id: str = field(default_factory=generate_id)
    number: int
    name: str
    key: str
    operation: Definition
    inputs: Mapping[str, tuple[Source, ...]]
    implicit: tuple[OutputReference, ...] = ()
    output_types: Mapping[str, str]
    backend: Backend | None = None
    failure_policy: FailurePolicy | None = None
    skip_cache: bool = False
    inner: tuple[Step, ...] = ()
    exports: Mapping[str, OutputReference] = field(default_factory=dict)
    intermediates: str = "discard"
    held: frozenset[str] = frozenset()

    @property
    def is_table_step(self) -> bool:
        """Whether it is a creator whose outputs are valid only together."""
        return isinstance(self.operation, TableOperation) and not self.operation.is_curator()

    @property
    def wired(self) -> list[OutputReference]:
        """The references among the explicit inputs."""
        sources = (source for sources in self.inputs.values() for source in sources)
        return [source for source in sources if isinstance(source, OutputReference)]

    @property
    def references(self) -> list[OutputReference]:
        """The distinct references among the explicit and implicit inputs."""
        return list(dict.fromkeys([*self.wired, *self.implicit]))

    def output(self, role: str) -> OutputReference:
        """Return a reference to the output `role`."""
        return build_output_reference(self.name, self.number, self.step_id, self.output_types, role)


def build_output_reference(
    name: str, number: int, step_id: str, output_types: Mapping[str, str], role: str
) -> OutputReference:
    """Return a reference to a step's output, or raise InputError listing the valid roles."""
    if role not in output_types:
        raise InputError(
            f"Step {name!r} has no output {str(role)!r}. {format_choices(role, output_types)}"
        )
    return OutputReference(number, str(role), output_types[role], step_id)
