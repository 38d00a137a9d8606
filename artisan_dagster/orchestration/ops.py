"""`build_op`: converts an operation to a Dagster op, for use in custom jobs."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import dagster as dg

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import InputError, format_choices
from artisan_dagster.core.records import Stream
from artisan_dagster.fingerprint.code_hashing import fingerprint_operation, fingerprint_value
from artisan_dagster.operations.definition import Definition
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.overrides import build_tooling_patches
from artisan_dagster.operations.params import (
    Patch,
    as_dict,
    get_param_fields,
    get_params_model,
    instantiate_definition,
)
from artisan_dagster.orchestration import names, schema
from artisan_dagster.orchestration.dagster_internals import get_op_path
from artisan_dagster.orchestration.execution import (
    convert_input_errors,
    execute_step,
    get_partition_key,
    raise_if_step_failed,
    start_run,
)
from artisan_dagster.orchestration.feeds import build_external_reference
from artisan_dagster.orchestration.launch import (
    StepConfig,
    apply_overrides,
    get_launch_params,
    is_curator,
)
from artisan_dagster.orchestration.output import AS_STREAM, DONE, StepOutput
from artisan_dagster.orchestration.recording import LaunchPlan, build_rewiring_error
from artisan_dagster.orchestration.step_asset import get_summary
from artisan_dagster.planning.step import OutputReference, Paths, Step
from artisan_dagster.planning.wiring import FILE_ROLE, parse_sources

METRICS = "metrics"
"""The extra input for associates that a plan resolves implicitly, such as Filter's metrics."""

OP_OPTIONS = ("tags", "retry_policy", "pool")


def cache_definitions[**P, T](build: Callable[P, T]) -> Callable[P, T]:
    """Cache definitions by arguments, because Dagster rejects two definitions with one name.

    The cache belongs to the decorated function and lives until the process exits.
    """
    definitions: dict[Any, T] = {}

    @wraps(build)
    def build_cached(*args: P.args, **kwargs: P.kwargs) -> T:
        classes = tuple(arg for arg in (*args, *kwargs.values()) if isinstance(arg, type))
        arguments = fingerprint_value([args, kwargs], "arguments")
        if (key := (classes, arguments.digest)) not in definitions:
            definitions[key] = build(*args, **kwargs)
        return definitions[key]

    return build_cached


def build_stream_input(description: str = "", *, required: bool = True) -> dg.In:
    default: dict[str, Any] = {} if required else {"default_value": None}
    return dg.In(description=description or None, metadata={AS_STREAM: True}, **default)


def build_metrics_input() -> dg.In:
    return build_stream_input(
        "Outputs with the metrics, or other associates, of the inputs.", required=False
    )


def uses_associates(operation: Definition) -> bool:
    if not isinstance(operation, OperationDefinition):
        return True
    return any(map(operation.get_associated_types, operation.get_input_specs()))


def build_outputs(operation: Definition, io_manager_key: str) -> dict[str, dg.Out]:
    specs = operation.get_output_specs()
    return {
        name: dg.Out(
            io_manager_key=io_manager_key,
            description=(role in specs and specs[role].description) or None,
        )
        for role, name in names.assign_unique_names(specs or [DONE]).items()
    }


def run_in_op(
    context: dg.OpExecutionContext,
    step: Step,
    values: Mapping[OutputReference, Any],
    associates: Any,
    io_manager_key: str,
) -> Iterator[dg.Output[StepOutput]]:
    """Run a step that is not part of a pipeline function, and yield each of its outputs."""
    associate_streams = (
        associates if isinstance(associates, list) else [associates] if associates else []
    )
    if not all(isinstance(stream, Stream) for stream in associate_streams):
        raise InputError(f"The input {METRICS!r} takes outputs of other operations.")
    extra = {
        build_external_reference(f"{METRICS} {index}"): stream
        for index, stream in enumerate(associate_streams)
    }
    values = {**values, **extra}
    loaded = (item for v in values.values() for item in (v if isinstance(v, list) else [v]))
    number = max((s.step_number for s in loaded if isinstance(s, Stream)), default=-1) + 1

    def add_associates(member: Step) -> Step:
        implicit = (*extra, *member.implicit) if uses_associates(member.operation) else ()
        inner = tuple(map(add_associates, member.inner))
        return replace(member, implicit=implicit, inner=inner)

    step = add_associates(step)
    # A collapsed composite's references contain its step number, so it is not renumbered.
    step = step if step.inner else replace(step, number=number)
    run = start_run(context, io_manager_key, context.job_name, get_partition_key(context))
    commit = execute_step(step, values, run)
    raise_if_step_failed(commit, run.store)
    for role, name in names.assign_unique_names(
        step.operation.get_output_specs() or [DONE]
    ).items():
        yield StepOutput(commit, role, run.store).to_dagster_output(name)


def _build_step_config(
    definition: type[Definition], params: Patch, options: Mapping[str, Any]
) -> StepConfig:
    """Build the `StepConfig` of an operation whose required params may be unset until launch."""
    provided, fields = as_dict(params, "params"), get_param_fields(definition)
    settings = {name: options.get(name) for name in ("execution", "resources")}
    if issubclass(definition, OperationDefinition):
        settings |= build_tooling_patches(
            definition, options.get("environment"), options.get("tool"), ()
        )
    nested = definition.model_fields.get("params") if get_params_model(definition) else None
    preset = nested and not nested.is_required() and nested.get_default(call_default_factory=True)
    values = {name: schema.get_field_default(field) for name, field in fields.items()} | dict(
        preset or ()
    )
    aliases = {field.alias: name for name, field in fields.items()}
    values |= {aliases.get(key, key): value for key, value in provided.items()}
    if not any(value is schema.UNSET for value in values.values()):
        operation = instantiate_definition(definition, params, **settings)
        return StepConfig(operation, get_launch_params(operation))
    for key in values.keys() - fields.keys():
        raise InputError(f"{definition.name} has no param {key!r}. {format_choices(key, fields)}")
    known = {name: value for name, value in values.items() if value is not schema.UNSET}
    if model := get_params_model(definition):
        known["params"] = model.model_construct(**known)
    return StepConfig(definition.model_construct(**known), values)


@cache_definitions
def build_op(
    operation: type[Definition],
    inputs: Any = None,
    params: Patch = None,
    *,
    name: str | None = None,
    roles: Sequence[str] = (),
    io_manager_key: str = names.IO_MANAGER_KEY,
    **options: Any,
) -> dg.OpDefinition:
    """Return an operation or a collapsed composite as one op, whose ins and outs are its roles.

    An input accepts a step's output, a list of them, or a plain op's table or paths. `inputs`
    binds roles to paths instead, and `params` sets the Launchpad defaults. An operation with no
    declared roles, such as Merge, has the inputs in `roles`, by default `streams`. Wire Filter's
    metrics to `metrics`. A role name that Dagster reserves gets a trailing underscore.

    `options` are Dagster's `tags`, `retry_policy` and `pool`, and those of `pipeline.run`.

    Example:
        @dg.job(resource_defs={"artisan_io_manager": ArtifactIOManager(delta_root="runs/delta")})
        def screen():
            data = build_op(IngestData, ["data/*.csv"])()
            build_op(Filter)(passthrough=data, metrics=build_op(MetricCalculator)(data))
    """
    if not (isinstance(operation, type) and issubclass(operation, Definition) and operation.name):
        raise InputError(f"build_op takes a named operation or composite class, not {operation!r}.")
    dagster_options = {key: options.pop(key) for key in OP_OPTIONS if key in options}
    config = _build_step_config(operation, params, options)
    draft, specs = config.operation, config.operation.get_input_specs()
    open_roles = [*specs, *roles] or (["streams"] if draft.runtime_defined_inputs else [])
    if inputs is not None and not isinstance(inputs, Mapping):
        inputs = {open_roles[0] if len(open_roles) == 1 else FILE_ROLE: inputs}
    fixed = {str(role): parse_sources(value) for role, value in (inputs or {}).items()}
    for role in fixed.keys() - set(open_roles):
        raise InputError(
            f"{draft.name} has no input role {role!r}. {format_choices(role, open_roles)}"
        )
    paths = {
        role: schema.VARYING
        for role, spec in specs.items()
        if is_curator(draft) and spec.artifact_type == ArtifactTypes.FILE_REF and role not in fixed
    } | {role: list(s[0].patterns) for role, s in fixed.items() if isinstance(s[0], Paths)}
    config = replace(config, paths=paths, skip_cache=options.get("skip_cache", False))
    in_names = names.assign_unique_names(role for role in open_roles if role not in fixed)
    ins = {
        label: build_stream_input(
            specs[role].description, required=specs[role].required and role not in paths
        )
        if role in specs
        else build_stream_input()
        for role, label in in_names.items()
    }
    metrics = METRICS if METRICS not in ins else f"other_{METRICS}"
    ins |= {metrics: build_metrics_input()} if uses_associates(draft) and ins else {}
    is_operation = isinstance(draft, OperationDefinition)

    define = dg.op(
        name=names.to_identifier(name or draft.name),
        description=get_summary(draft),
        ins=ins,
        out=build_outputs(draft, io_manager_key),
        config_schema=config.build_schema(),
        required_resource_keys={io_manager_key},
        code_version=fingerprint_operation(draft).digest  # type: ignore[arg-type]
        if is_operation
        else fingerprint_value(operation, draft.name).digest,
        **dagster_options,
    )

    def run_op(context: dg.OpExecutionContext, **loaded: Any) -> Iterator[dg.Output[StepOutput]]:
        with convert_input_errors():
            provided = {role: loaded.get(label) for role, label in in_names.items()}
            refs = {
                role: build_external_reference(role)
                for role, value in provided.items()
                if value is not None
            }
            arguments = {**options, "inputs": fixed | refs, "params": params}
            arguments |= apply_overrides(
                operation, arguments, config.extract_overrides(context.op_config)
            )
            plan = LaunchPlan(partition=get_partition_key(context))
            step = plan.add(operation, name=get_op_path(context), **arguments)
            if list(step.operation.get_output_specs()) != list(draft.get_output_specs()):
                raise build_rewiring_error(step.key)
            values = {ref: provided[role] for role, ref in refs.items()}
            yield from run_in_op(context, step, values, loaded.get(metrics), io_manager_key)

    # Dagster reads the order of positional inputs from the signature.
    context_parameter = inspect.signature(run_op).parameters["context"]
    parameters = [
        inspect.Parameter(label, inspect.Parameter.POSITIONAL_OR_KEYWORD) for label in ins
    ]
    run_op.__signature__ = inspect.Signature([context_parameter, *parameters])  # type: ignore[attr-defined]
    return define(run_op)
