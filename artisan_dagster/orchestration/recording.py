"""Records a pipeline function as a plan, at definition time and again with launch overrides."""

import glob
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import dagster as dg

from artisan_dagster.core.errors import InputError
from artisan_dagster.operations.annotations import get_signature
from artisan_dagster.operations.definition import Definition
from artisan_dagster.operations.params import Patch
from artisan_dagster.orchestration.feeds import AssetInput, build_external_reference
from artisan_dagster.orchestration.launch import Overrides, apply_overrides
from artisan_dagster.orchestration.names import format_asset_key
from artisan_dagster.planning.composite import CompositeOutputs
from artisan_dagster.planning.implicit_inputs import Port
from artisan_dagster.planning.plan import Plan
from artisan_dagster.planning.step import OutputReference, Paths, Source, Step
from artisan_dagster.planning.step_request import StepRequest, ValidatedFields

PARTITION = "{partition}"
"""The placeholder in a path for the run's partition key."""

PipelineFunction = Callable[..., Any]


def substitute_partition(pattern: str, partition: str) -> str:
    return pattern.replace(PARTITION, glob.escape(partition))


class LaunchPlan(Plan):
    """A plan that applies launch overrides, indexed by step key, as steps are added."""

    def __init__(
        self, overrides: Mapping[str, Overrides] | None = None, partition: str | None = None
    ) -> None:
        super().__init__(self._apply_overrides if overrides or partition is not None else None)
        self._overrides, self._partition = overrides or {}, partition

    def _apply_overrides(self, call: StepRequest, fields: ValidatedFields, key: str) -> StepRequest:
        overrides = dict(self._overrides.get(key, {}))
        paths = {
            role: (Paths(tuple(patterns)),)
            for role, patterns in overrides.pop("inputs", {}).items()
        }
        inputs = {
            role: list(map(self._resolve_source, sources))
            for role, sources in (fields["inputs"] | paths).items()
        }
        return replace(
            call, inputs=inputs, **apply_overrides(call.definition, vars(call), overrides)
        )

    def _resolve_source(self, source: Source) -> Source:
        if not isinstance(source, Paths):
            return source
        if not source.patterns:
            raise InputError("The launch config sets an entry of inputs to an empty list of paths.")
        if self._partition is None:
            return source
        return Paths(tuple(substitute_partition(path, self._partition) for path in source.patterns))

    def get_step(self, key: str) -> Step:
        return next(step for step in self.steps if step.key == key)

    def get_port(self, ref: OutputReference) -> Port:
        """Return `(step key, role)` for `ref`. Unlike a step id, it is stable across recordings."""
        key = next((step.key for step in self.steps if step.step_id == ref.step_id), "")
        return key, ref.role

    def check_same_wiring(self, defined: LaunchPlan) -> None:
        """Raise `InputError` unless this plan fits the Dagster graph built from `defined`."""
        actual_wiring, defined_wiring = self._get_wiring(), defined._get_wiring()
        for key in defined_wiring | actual_wiring:
            actual, expected = actual_wiring.get(key), defined_wiring.get(key)
            if not (actual and expected and actual[0] == expected[0] and actual[1] <= expected[1]):
                raise build_rewiring_error(key)

    def _get_wiring(self) -> dict[str, tuple[Any, set[Port]]]:
        return {
            step.key: (
                (step.operation.name, set(step.output_types), list(map(self.get_port, step.wired))),
                set(map(self.get_port, step.implicit)),
            )
            for step in self.steps
        }


def build_rewiring_error(key: str) -> InputError:
    return InputError(
        f"This launch would change the wiring at step {key!r}, and Dagster fixes the wiring when "
        "definitions load. Make the change in the code, or run the composite collapsed."
    )


class RecordedStep:
    """A planned step. Its outputs can be wired, but reading a result raises `InputError`."""

    def __init__(self, step: Step) -> None:
        self.step_name, self.step_number = step.name, step.number
        self.output_types, self.output_roles = step.output_types, frozenset(step.output_types)
        self.output = step.output

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InputError(
            f"Cannot read {name!r} of step {self.step_name!r}: the pipeline is being recorded for "
            "Dagster, and nothing has run yet. Wire in .output(role), or move the decision into "
            "a curator such as Filter."
        )


class Recorder:
    """Replaces `PipelineManager` while a pipeline function is recorded."""

    def __init__(self, plan: LaunchPlan) -> None:
        self.plan, self.output = plan, plan.output
        self.assets: dict[str, AssetInput] = {}

    def run(
        self,
        operation: type[Definition],
        inputs: Any = None,
        params: Patch = None,
        backend: Any = None,
        resources: Patch = None,
        execution: Patch = None,
        environment: Patch | str = None,
        tool: Patch = None,
        **options: Any,
    ) -> RecordedStep:
        options |= {"backend": backend, "resources": resources, "execution": execution}
        options |= {"environment": environment, "tool": tool}
        return RecordedStep(
            self.plan.add(operation, self._resolve_assets(inputs), params, **options)
        )

    submit = run

    def expand(
        self, composite: type[Definition], inputs: Any = None, params: Patch = None, **options: Any
    ) -> CompositeOutputs:
        return self.plan.expand(composite, self._resolve_assets(inputs), params, **options)[1]

    @property
    def current_step(self) -> int:
        return len(self.plan.steps)

    def _resolve_assets(self, inputs: Any) -> Any:
        """Replace each plain Dagster asset in `inputs` with an external reference."""
        if isinstance(inputs, dg.AssetKey | dg.AssetsDefinition | dg.AssetSpec | dg.SourceAsset):
            inputs = AssetInput(inputs)
        if isinstance(inputs, AssetInput):
            name = f"{format_asset_key(inputs.key)} {inputs.split_by} {inputs.format}"
            self.assets[name] = inputs
            return build_external_reference(name)
        if isinstance(inputs, Mapping):
            return {role: self._resolve_assets(value) for role, value in inputs.items()}
        return (
            list(map(self._resolve_assets, inputs)) if isinstance(inputs, list | tuple) else inputs
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InputError(
            f"Cannot use pipeline.{name}: the pipeline is being recorded for Dagster. A pipeline "
            "function may call run, submit, expand and output."
        )

    def __iter__(self) -> Iterable[Any]:
        self.__getattr__("results")

    def __getitem__(self, index: Any) -> Any:
        self.__getattr__("results")


def takes_partition(function: PipelineFunction) -> bool:
    return "partition" in get_signature(function).parameters


def record_pipeline(
    function: PipelineFunction, plan: LaunchPlan, partition: str | None
) -> Recorder:
    """Add the steps of `function` to `plan`, passing `partition` if it has that parameter."""
    recorder, pass_partition = Recorder(plan), partition is not None and takes_partition(function)
    function(recorder, **({"partition": partition} if pass_partition else {}))
    return recorder
