"""`build_assets`: converts a pipeline function to Dagster assets."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Unpack, cast

import dagster as dg

from artisan_dagster.core.errors import InputError, format_choices
from artisan_dagster.orchestration import names
from artisan_dagster.orchestration.dagster_internals import get_boundary_partition_keys
from artisan_dagster.orchestration.execution import execute_step, get_partition_key, start_run
from artisan_dagster.orchestration.launch import Overrides, StepConfig
from artisan_dagster.orchestration.output import AS_STREAM, get_output_roles
from artisan_dagster.orchestration.recording import (
    LaunchPlan,
    PipelineFunction,
    record_pipeline,
    takes_partition,
)
from artisan_dagster.orchestration.step_asset import AssetOptions, build_step_asset
from artisan_dagster.planning.implicit_inputs import Port
from artisan_dagster.planning.step import Step
from artisan_dagster.store.store import PendingCommit

Partitions = dg.PartitionsDefinition[str]


def build_assets(
    pipeline: PipelineFunction,
    *,
    name: str | None = None,
    io_manager_key: str = names.IO_MANAGER_KEY,
    partitions_def: Partitions | None = None,
    example_partition: str | None = None,
    step_options: Mapping[str, AssetOptions] | None = None,
    **options: Unpack[AssetOptions],
) -> list[dg.AssetsDefinition]:
    """Return one multi-asset per step of a pipeline function, keyed `[pipeline, step, role]`.

    The assets require an `ArtifactIOManager` under `io_manager_key`. `options` are Dagster options
    such as `group_name`, `tags`, `owners`, `retry_policy` and `pool`; `step_options` sets them per
    step.

    With `partitions_def`, `{partition}` in a path is replaced by the run's partition key, which is
    also passed to a function that has a `partition` parameter. At definition time the function is
    recorded with `example_partition`: by default the first key, or "0" for dynamic partitions.

    Example:
        assets = build_assets(screen, owners=["team:lab"], step_options={"score": {"pool": "gpu"}})
    """
    examples = _get_example_keys(partitions_def, example_partition)
    recorded = RecordedPipeline(
        pipeline, get_pipeline_name(pipeline, name), io_manager_key, examples
    )
    steps, step_options = recorded.defined.plan.steps, step_options or {}
    valid = AssetOptions.__annotations__
    for option_set in (options, *step_options.values()):
        for option in option_set.keys() - valid.keys():
            raise InputError(f"Unknown option {option!r}. {format_choices(option, valid)}")
    for key in step_options:
        if not any(_is_within(step, key) for step in steps):
            known = format_choices(key, (step.key for step in steps))
            raise InputError(f"step_options names {key!r}, which is not a step. {known}")
    assets = []
    for step in steps:
        merged: dict[str, Any] = dict(options)
        for key in sorted(step_options, key=len):
            merged |= step_options[key] if _is_within(step, key) else {}
        assets.append(recorded.build_asset(step, partitions_def, cast(AssetOptions, merged)))
    return assets


def get_pipeline_name(pipeline: PipelineFunction, name: str | None = None) -> str:
    """Return `name`, or by default the name of the `pipeline` function."""
    function = pipeline.func if isinstance(pipeline, partial) else pipeline
    if not callable(function) or isinstance(function, type):
        raise InputError(
            f"A pipeline is a function that takes `pipeline` and calls pipeline.run, not {pipeline!r}."
        )
    if not (name := name or getattr(function, "__name__", "").replace("<lambda>", "")):
        raise InputError("This pipeline function has no name. Pass name=.")
    return name


def _is_within(step: Step, key: str) -> bool:
    return f"{step.key}.".startswith(f"{key}.")


def _get_example_keys(partitions: Partitions | None, example: str | None) -> list[str | None]:
    """Return the partition keys to record with. A second key reveals per-partition values."""
    if partitions is None:
        return [None]
    if example is not None:
        return [example]
    if isinstance(partitions, dg.DynamicPartitionsDefinition):
        return ["0", "1"]
    try:
        keys = get_boundary_partition_keys(partitions)
    except Exception:  # One dimension is dynamic, and has no keys without an instance.
        keys = [None]
    return keys if None not in keys else ["0", "1"]


class RecordedPipeline:
    """A pipeline function with its definition-time plan, op names and asset keys."""

    def __init__(
        self, function: PipelineFunction, name: str, io_manager_key: str, examples: list[str | None]
    ) -> None:
        self.function, self.name, self.io_manager_key = function, name, io_manager_key
        self.partitioned = examples[0] is not None
        self.defined = record_pipeline(function, LaunchPlan(), examples[0])
        self._last_launch: tuple[object, LaunchPlan] = None, self.defined.plan
        steps = self.defined.plan.steps
        if not steps:
            raise InputError(f"The pipeline {name!r} has no steps: it never calls pipeline.run.")
        self.configs = {step.key: StepConfig.from_step(step) for step in steps}
        for example in examples[1:] if takes_partition(function) else ():
            other = record_pipeline(function, LaunchPlan(), example).plan
            other.check_same_wiring(self.defined.plan)
            for step in other.steps:
                self.configs[step.key] = self.configs[step.key].keep_common_defaults(
                    StepConfig.from_step(step)
                )
        self.op_names = names.assign_unique_names(
            self.configs, lambda key: names.to_identifier(f"{name}__{key}")
        )
        parts = names.assign_unique_names(self.configs, names.to_key_part)
        self.keys = {
            s.key: names.build_asset_keys(name, parts[s.key], get_output_roles(s)) for s in steps
        }

    def _get_asset_key(self, port: Port) -> dg.AssetKey:
        step_key, role = port
        if step_key:
            return self.keys[step_key][role]
        if role not in self.defined.assets:
            raise InputError(
                f"The pipeline {self.name!r} wires in the output {role!r} of a step that it did "
                "not run. Pass that step's asset key, or use IngestPipelineStep."
            )
        return self.defined.assets[role].key

    def build_asset(
        self, step: Step, partitions: Partitions | None, options: AssetOptions
    ) -> dg.AssetsDefinition:
        ports = {
            self._get_asset_key(port): port
            for port in map(self.defined.plan.get_port, step.references)
        }
        labels = names.assign_unique_names(
            map(names.format_asset_key, ports), lambda key: names.to_identifier(f"from_{key}")
        )
        input_names = {key: labels[names.format_asset_key(key)] for key in ports}
        ins = {
            input_names[key]: dg.AssetIn(key, metadata={AS_STREAM: True})
            if step_key
            else dg.AssetIn(key, partition_mapping=self.defined.assets[role].partition_mapping)
            for key, (step_key, role) in ports.items()
        }

        def run_asset_step(
            context: dg.OpExecutionContext, inputs: Mapping[str, Any]
        ) -> PendingCommit:
            plan = self._plan_launch(context, step.key)
            launched_step = plan.get_step(step.key)
            values = {
                ref: inputs[input_names[self._get_asset_key(plan.get_port(ref))]]
                for ref in launched_step.references
            }
            partition = str(get_partition_key(context)) if self.partitioned else None
            run = start_run(context, self.io_manager_key, self.name, partition)
            return execute_step(launched_step, values, run, self.defined.assets)

        return build_step_asset(
            step,
            run_asset_step,
            pipeline=self.name,
            op_name=self.op_names[step.key],
            keys=self.keys[step.key],
            io_manager_key=self.io_manager_key,
            options=options,
            ins=ins,
            config_schema=self.configs[step.key].build_schema(),
            partitions_def=partitions,
        )

    def _plan_launch(self, context: dg.OpExecutionContext, current_key: str) -> LaunchPlan:
        """Plan with the config of all steps, so that an invalid value fails the first step."""
        ops = cast(Mapping[str, Any], context.run_config.get("ops") or {})
        overrides: dict[str, Overrides] = {}
        op_configs = {
            key: (ops.get(name) or {}).get("config") for key, name in self.op_names.items()
        }
        op_configs[current_key] = context.op_config
        for key, config in self.configs.items():
            if op_configs[key] and (changed := config.extract_overrides(op_configs[key])):
                overrides[key] = changed
        partition = get_partition_key(context) if self.partitioned else None
        if self.partitioned and partition is None:
            raise InputError(f"The pipeline {self.name!r} is partitioned. Launch it for one key.")
        if not overrides and partition is None:
            return self.defined.plan
        # Steps in one process share the run's plan. Recording it per step would be quadratic.
        launch = context.run_id, partition, {key: op_configs[key] for key in overrides}
        last, plan = self._last_launch
        if launch != last:
            plan = record_pipeline(self.function, LaunchPlan(overrides, partition), partition).plan
            plan.check_same_wiring(self.defined.plan)
            self._last_launch = launch, plan
        return plan
