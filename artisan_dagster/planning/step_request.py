"""A request to add a step to a plan, and its validation."""

from dataclasses import dataclass
from typing import Any, TypedDict

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import InputError
from artisan_dagster.operations.definition import Definition
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.overrides import Overrides, build_tooling_patches
from artisan_dagster.operations.params import Patch, instantiate_definition
from artisan_dagster.operations.settings import Backend, FailurePolicy, parse_enum
from artisan_dagster.planning.step import Source
from artisan_dagster.planning.wiring import resolve_inputs


class ValidatedFields(TypedDict):
    """The fields of a `Step` that depend only on its request."""

    name: str
    operation: Definition
    inputs: dict[str, tuple[Source, ...]]
    backend: Backend | None
    failure_policy: FailurePolicy | None
    skip_cache: bool


@dataclass(frozen=True, kw_only=True)
class StepRequest:
    """The unvalidated arguments of `pipeline.run`, and the composites that enclose the step."""

    definition: type[Definition]
    inputs: Any
    params: Patch
    name: str | None = None
    resources: Patch = None
    execution: Patch = None
    environment: Patch | str = None
    tool: Patch = None
    outer_overrides: Overrides = ()
    backend: Backend | str | None = None
    failure_policy: FailurePolicy | str | None = None
    skip_cache: bool = False
    prefix: str = ""
    enclosing_composites: tuple[Definition, ...] = ()

    def validate_fields(self, base_class: type[Definition]) -> ValidatedFields:
        """Return the step's fields, or raise InputError for an invalid class, params or wiring."""
        definition = self.definition
        if not (isinstance(definition, type) and issubclass(definition, base_class)):
            raise InputError(
                f"A step takes an operation or composite class, not {definition!r}. Pass the class "
                "itself, with its params in params={...}."
            )
        if not definition.name:
            raise InputError(f"{definition.__name__} is abstract: subclass it, and set `name`.")
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            raise InputError(f"A step's name must be a non-empty string, not {self.name!r}.")
        name, policy = self.prefix + (self.name or definition.name), self.failure_policy
        try:
            settings = {"resources": self.resources, "execution": self.execution}
            if base_class is OperationDefinition:
                settings |= build_tooling_patches(
                    definition, self.environment, self.tool, self.outer_overrides
                )
            operation = instantiate_definition(definition, self.params, **settings)
            inputs = resolve_inputs(operation, self.inputs)
            for spec in (
                *operation.get_input_specs().values(),
                *operation.get_output_specs().values(),
            ):
                ArtifactTypes.get(spec.artifact_type)  # type: ignore[attr-defined]
            return ValidatedFields(
                name=name,
                operation=operation,
                inputs=inputs,
                backend=parse_enum(Backend, self.backend, "backend") if self.backend else None,
                failure_policy=parse_enum(FailurePolicy, policy, "failure_policy")
                if policy
                else None,
                skip_cache=self.skip_cache,
            )
        except InputError as error:
            raise InputError(f"Step {name!r}: {error}") from None
