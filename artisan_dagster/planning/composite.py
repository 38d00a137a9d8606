"""Composites: reusable wirings of operations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import DefinitionError, InputError, format_choices
from artisan_dagster.operations.definition import Definition
from artisan_dagster.operations.params import Patch
from artisan_dagster.operations.settings import Backend, FailurePolicy
from artisan_dagster.planning.step import ArtifactIds, OutputReference, Source


@dataclass(frozen=True)
class CompositeOutputs:
    """The outputs of an expanded composite, or of a step inside `compose`."""

    name: str
    outputs: Mapping[str, OutputReference]

    def output(self, role: str) -> OutputReference:
        """Return a reference to the output `role`."""
        if role not in self.outputs:
            raise InputError(
                f"{self.name!r} has no output {str(role)!r}. {format_choices(role, self.outputs)}"
            )
        return self.outputs[role]


class CompositeContext:
    """The wiring API for `compose`. Its methods add steps to a plan, and run nothing."""

    def __init__(
        self,
        composite: CompositeDefinition,
        inputs: Mapping[str, tuple[Source, ...]],
        add_step: Callable[..., CompositeOutputs],
    ) -> None:
        self._composite, self._inputs, self._add_step = composite, inputs, add_step
        self._inner_outputs: set[OutputReference] = set()
        self._outputs: dict[str, OutputReference] = {}

    def has_input(self, role: str) -> bool:
        """Return whether the optional input `role` was wired."""
        return role in self._inputs

    def input(self, role: str) -> Any:
        """Return a reference to the input `role`. An unwired optional input is empty."""
        roles = [*self._composite.get_input_specs(), *self._inputs]
        if role not in roles:
            name = self._composite.name
            raise InputError(
                f"{name} has no input role {str(role)!r}. {format_choices(role, roles)}"
            )
        sources = self._inputs.get(role, (ArtifactIds(()),))
        return sources[0] if len(sources) == 1 else list(sources)

    def run(
        self,
        operation: type[Definition],
        inputs: Any = None,
        params: Patch = None,
        resources: Patch = None,
        execution: Patch = None,
        backend: Backend | str | None = None,
        environment: Patch | str = None,
        tool: Patch = None,
        *,
        name: str | None = None,
        failure_policy: FailurePolicy | str | None = None,
    ) -> CompositeOutputs:
        """Add an operation or another composite. Its step is named `<composite's step>.<name>`."""
        step_outputs = self._add_step(
            operation,
            inputs,
            params,
            name=name,
            resources=resources,
            execution=execution,
            backend=backend,
            environment=environment,
            tool=tool,
            failure_policy=failure_policy,
        )
        self._inner_outputs.update(step_outputs.outputs.values())
        return step_outputs

    def output(self, role: str, ref: OutputReference) -> None:
        """Export the inner output `ref` as the composite's output `role`."""
        name, specs = self._composite.name, self._composite.get_output_specs()
        if role not in specs:
            raise InputError(
                f"{name} has no output role {str(role)!r}. {format_choices(role, specs)}"
            )
        if role in self._outputs:
            raise InputError(f"{name} maps its output {str(role)!r} twice.")
        if not isinstance(ref, OutputReference) or ref not in self._inner_outputs:
            raise InputError(
                f"Output {str(role)!r} of {name} must be ctx.run(...).output(role). To pass an input "
                "through, run Merge on it."
            )
        declared_type = specs[role].artifact_type
        if (
            ArtifactTypes.ANY not in (declared_type, ref.artifact_type)
            and declared_type != ref.artifact_type
        ):
            raise InputError(
                f"Output {str(role)!r} of {name} is declared as {declared_type!r}, but is mapped to "
                f"{ref.artifact_type!r} artifacts."
            )
        self._outputs[str(role)] = ref

    def get_mapped_outputs(self) -> dict[str, OutputReference]:
        """Return the exported outputs. Raise InputError if a required role is not mapped."""
        for role, spec in self._composite.get_output_specs().items():
            if spec.required and role not in self._outputs:
                raise InputError(
                    f"{self._composite.name} never maps its output {role!r}. In compose, call "
                    f"ctx.output({role!r}, step.output(...))."
                )
        return self._outputs


class CompositeDefinition(Definition):
    """A reusable subgraph of operations.

    `pipeline.run` runs it collapsed, as one step, and `pipeline.expand` as one step for each
    operation. Both produce the same artifacts.

    Example:
        class TransformAndScore(CompositeDefinition):
            name = "transform_and_score"

            class InputRole(StrEnum):
                dataset = "dataset"

            class OutputRole(StrEnum):
                metrics = "metrics"

            inputs = {"dataset": InputSpec(artifact_type="data")}
            outputs = {"metrics": OutputSpec(artifact_type="metric")}

            def compose(self, ctx):
                scaled = ctx.run(DataTransformer, inputs={"dataset": ctx.input("dataset")})
                scored = ctx.run(MetricCalculator, inputs={"dataset": scaled.output("dataset")})
                ctx.output("metrics", scored.output("metrics"))
    """

    @classmethod
    def _check_definition(cls) -> None:
        if cls.compose is CompositeDefinition.compose:
            raise DefinitionError(f"{cls.__name__} must override compose.")
        super()._check_definition()

    def compose(self, ctx: CompositeContext) -> None:
        """Wire the inner operations with `ctx.input`, `ctx.run` and `ctx.output`."""
        raise NotImplementedError
