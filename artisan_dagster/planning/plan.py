"""A plan: the validated graph of steps that a pipeline function or a composite describes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from enum import StrEnum
from itertools import count
from typing import Any, cast

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import InputError, format_choices
from artisan_dagster.operations.definition import Definition
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.overrides import accepts_override
from artisan_dagster.operations.params import Patch, as_dict
from artisan_dagster.operations.settings import parse_enum
from artisan_dagster.planning.composite import (
    CompositeContext,
    CompositeDefinition,
    CompositeOutputs,
)
from artisan_dagster.planning.implicit_inputs import StepGraph
from artisan_dagster.planning.step import OutputReference, Source, Step
from artisan_dagster.planning.step_request import StepRequest, ValidatedFields

MAX_NESTING = 32


class Intermediates(StrEnum):
    """What a collapsed composite does with the outputs that it does not export."""

    DISCARD = "discard"
    PERSIST = "persist"
    EXPOSE = "expose"


RequestRewriter = Callable[[StepRequest, ValidatedFields, str], StepRequest]
"""Receives a step's request, validated fields and key, and returns the request to use instead."""


class Plan:
    """Collects steps, and raises InputError at the call that has invalid wiring or params.

    `add` and `expand` take `name`, `resources`, `execution`, `backend`, `environment`, `tool`,
    `failure_policy` and `skip_cache`. A call that raises leaves the plan unchanged.
    """

    def __init__(self, rewrite_request: RequestRewriter | None = None) -> None:
        self._rewrite_request = rewrite_request
        self.steps: list[Step] = []
        self.graph = StepGraph()
        self.first_number = 0
        self._keys: set[str] = set()
        self._named_steps: list[tuple[str, int, Step | CompositeOutputs]] = []

    @property
    def next_number(self) -> int:
        return self.first_number + len(self.steps)

    def add(
        self,
        operation: type[Definition],
        inputs: Any = None,
        params: Patch = None,
        *,
        intermediates: str = Intermediates.DISCARD,
        **options: Any,
    ) -> Step:
        """Add an operation, or a composite in its collapsed form, as one step."""
        request = StepRequest(definition=operation, inputs=inputs, params=params, **options)
        mode = parse_enum(Intermediates, intermediates, "intermediates")
        with self._rollback_on_error():
            if isinstance(operation, type) and issubclass(operation, CompositeDefinition):
                step = self._build_collapsed_step(request, mode)
            else:
                step = self._build_operation_step(request, self.next_number)
            self._append_step(step)
        return step

    def expand(
        self, composite: type[Definition], inputs: Any = None, params: Patch = None, **options: Any
    ) -> tuple[list[Step], CompositeOutputs]:
        """Add each operation of a composite as a separate step."""
        if not (isinstance(composite, type) and issubclass(composite, CompositeDefinition)):
            raise InputError(f"expand takes a CompositeDefinition subclass, not {composite!r}.")
        request = StepRequest(definition=composite, inputs=inputs, params=params, **options)
        steps: list[Step] = []
        with self._rollback_on_error():
            number = self.next_number
            *_, outputs = self._run_compose(request, count(number), steps)
            self._named_steps.append((request.name or composite.name, number, outputs))
            for step in steps:
                self._append_step(step)
        return steps, outputs

    def remove_step(self, step: Step) -> None:
        """Remove a step that raised an input error when it ran, or that was never reached."""
        self.steps.remove(step)
        self._named_steps = [entry for entry in self._named_steps if entry[2] is not step]
        self._keys = {key for key in self._keys if not f"{key}.".startswith(f"{step.key}.")}
        self.graph.remove(step)

    def restore_step(self, name: str, key: str, number: int, outputs: CompositeOutputs) -> None:
        """Make a step of an earlier process available by name, and number new steps after it."""
        self._keys.add(key)
        self._named_steps.append((name, number, outputs))
        self.first_number = max(self.first_number, number + 1 - len(self.steps))

    def output(self, name: str, role: str, *, step_number: int | None = None) -> OutputReference:
        """Return a reference to an output of the latest step that is named `name`."""
        named = [
            (number, step) for step_name, number, step in self._named_steps if step_name == name
        ]
        if not named:
            valid = format_choices(name, (step_name for step_name, _, _ in self._named_steps))
            raise InputError(f"No step is named {name!r}. {valid}")
        matching = [step for number, step in named if step_number in (None, number)]
        if not matching:
            valid = format_choices(step_number, (number for number, _ in named))
            raise InputError(f"No step named {name!r} has the number {step_number}. {valid}")
        return matching[-1].output(role)

    def _append_step(self, step: Step) -> None:
        self.steps.append(step)
        for name in dict.fromkeys([step.name, step.key]):
            self._named_steps.append((name, step.number, step))

    @contextmanager
    def _rollback_on_error(self) -> Iterator[None]:
        keys, graph = set(self._keys), self.graph.copy()
        try:
            yield
        except BaseException:
            self._keys, self.graph = keys, graph
            raise

    def _find_unused_key(self, name: str) -> str:
        candidates = (name if n == 1 else f"{name}_{n}" for n in count(1))
        return next(key for key in candidates if key not in self._keys)

    def _reserve_key(self, name: str) -> str:
        self._keys.add(key := self._find_unused_key(name))
        return key

    def _apply_rewriter(self, request: StepRequest, kind: type[Definition]) -> StepRequest:
        if self._rewrite_request is None:
            return request
        fields = request.validate_fields(kind)
        return self._rewrite_request(request, fields, self._find_unused_key(fields["name"]))

    def _build_operation_step(self, request: StepRequest, number: int) -> Step:
        fields = self._apply_rewriter(request, OperationDefinition).validate_fields(
            OperationDefinition
        )
        operation = cast(OperationDefinition, fields["operation"])
        key = self._reserve_key(fields["name"])
        types = [
            _get_source_type(source) for sources in fields["inputs"].values() for source in sources
        ]
        output_types = {
            role: operation.get_output_type(role, types) for role in operation.get_output_specs()
        }
        step = Step(number=number, key=key, output_types=output_types, **fields)
        step = replace(step, implicit=self.graph.find_implicit_inputs(step))
        self.graph.add(step)
        return step

    def _run_compose(
        self, request: StepRequest, numbers: Iterator[int], steps: list[Step]
    ) -> tuple[ValidatedFields, str, CompositeOutputs]:
        """Run a composite's `compose`, adding its operations to `steps`."""
        fields = request.validate_fields(CompositeDefinition)
        composite = cast(CompositeDefinition, fields["operation"])
        key = self._reserve_key(fields["name"])
        enclosing = (*request.enclosing_composites, composite)
        if composite in request.enclosing_composites or len(enclosing) > MAX_NESTING:
            chain = " -> ".join(outer.name for outer in enclosing[:6])
            raise InputError(f"Composite {composite.name} contains itself: {chain}.")

        def add(
            definition: type[Definition], inputs: Any, params: Patch, **inner_options: Any
        ) -> CompositeOutputs:
            # Precedence: the caller's settings, then those of `ctx.run`, then the composite class's.
            for name in ("resources", "execution"):
                layers = (getattr(composite, name), inner_options[name], getattr(request, name))
                inner_options[name] = _merge_settings(as_dict(layer, name) for layer in layers)
            declared = getattr(definition, "model_fields", {}).get("execution")
            batching = as_dict(declared and declared.get_default(call_default_factory=True), "")
            if batching.get("artifacts_per_unit") == "all":
                inner_options["execution"].pop(
                    "artifacts_per_unit", None
                )  # An aggregate is never split.
            inner = StepRequest(
                definition=definition,
                inputs=inputs,
                params=params,
                name=inner_options["name"],
                resources=inner_options["resources"],
                execution=inner_options["execution"],
                environment=inner_options["environment"],
                tool=inner_options["tool"],
                outer_overrides=((request.environment, request.tool), *request.outer_overrides),
                backend=request.backend or inner_options["backend"],
                failure_policy=request.failure_policy or inner_options["failure_policy"],
                skip_cache=request.skip_cache,
                prefix=f"{key}.",
                enclosing_composites=enclosing,
            )
            if isinstance(definition, type) and issubclass(definition, CompositeDefinition):
                return self._run_compose(inner, numbers, steps)[-1]
            steps.append(step := self._build_operation_step(inner, next(numbers)))
            return CompositeOutputs(
                step.name, {role: step.output(role) for role in step.output_types}
            )

        context = CompositeContext(composite, fields["inputs"], add)
        first_index = len(steps)
        composite.compose(context)
        for argument, field, override in (
            ("environment", "environments", request.environment),
            ("tool", "tool", request.tool),
        ):
            if override and not any(
                accepts_override(type(step.operation), field) for step in steps[first_index:]
            ):
                raise InputError(
                    f"Step {fields['name']!r}: no operation in {composite.name} declares a tool, so "
                    f"{argument}= would do nothing."
                )
        return fields, key, CompositeOutputs(fields["name"], context.get_mapped_outputs())

    def _build_collapsed_step(self, request: StepRequest, mode: Intermediates) -> Step:
        number = self.next_number
        inner: list[Step] = []
        request = self._apply_rewriter(request, CompositeDefinition)
        fields, key, outputs = self._run_compose(request, count(number, 0), inner)
        exports = dict(outputs.outputs)
        if mode == Intermediates.EXPOSE:
            for step in inner:
                for ref in map(step.output, step.output_types):
                    if ref not in outputs.outputs.values():
                        exports[f"{step.key.removeprefix(key + '.')}.{ref.role}"] = ref
        inner_ids = {step.step_id for step in inner}
        external_refs = (
            ref for step in inner for ref in step.references if ref.step_id not in inner_ids
        )
        step = Step(
            number=number,
            key=key,
            output_types={role: ref.artifact_type for role, ref in exports.items()},
            inner=tuple(inner),
            exports=exports,
            intermediates=mode,
            **fields,
        )
        step = replace(
            step, implicit=tuple(r for r in dict.fromkeys(external_refs) if r not in step.wired)
        )
        self.graph.add(step)
        return step


def _get_source_type(source: Source) -> str:
    return source.artifact_type if isinstance(source, OutputReference) else ArtifactTypes.ANY


def _merge_settings(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for layer in layers for key, value in layer.items()}
