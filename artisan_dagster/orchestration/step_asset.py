"""Defines one step as a multi-asset, with its keys, description, code version and checks."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any, TypedDict

import dagster as dg

from artisan_dagster.core import identity
from artisan_dagster.core.records import StepRecord
from artisan_dagster.fingerprint.code_hashing import fingerprint_operation, fingerprint_value
from artisan_dagster.operations.definition import Definition
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.table_operation import get_scheduling
from artisan_dagster.orchestration import metadata, names
from artisan_dagster.orchestration.execution import (
    convert_input_errors,
    get_io_manager,
    get_partition_key,
    is_failed_or_cancelled,
    raise_if_step_failed,
)
from artisan_dagster.orchestration.metadata_values import build_table
from artisan_dagster.orchestration.output import StepOutput, get_output_roles
from artisan_dagster.planning.step import OutputReference, Source, Step
from artisan_dagster.store.bindings import find_bindings
from artisan_dagster.store.store import PendingCommit, Store

CHECK_NAME = "no_failed_items"
_MAX_HASHED_BYTES = 1 << 20

Compute = Callable[[dg.OpExecutionContext, Mapping[str, Any]], PendingCommit]


class AssetOptions(TypedDict, total=False):
    """Options that are passed through to Dagster, and `declare_checks`.

    With `declare_checks=False`, the `no_failed_items` check is reported but not declared.
    """

    declare_checks: bool
    group_name: str
    tags: Mapping[str, str]
    owners: Sequence[str]
    kinds: set[str]
    metadata: Mapping[str, Any]
    automation_condition: dg.AutomationCondition[Any]
    freshness_policy: dg.FreshnessPolicy
    retry_policy: dg.RetryPolicy
    pool: str
    op_tags: Mapping[str, Any]
    hooks: set[dg.HookDefinition]


_OP_OPTIONS = ("retry_policy", "pool", "op_tags", "hooks")


def get_summary(definition: Definition) -> str:
    docstring = inspect.cleandoc(vars(type(definition)).get("__doc__") or "")
    return definition.description or docstring.partition("\n\n")[0]


def _identify_file(path: PurePath) -> list[Any]:
    """Identify the file at a `Path` param. Runs on every code location load, so must be cheap."""
    # A missing or unreadable file must fail the step, not the code location.
    with suppress(OSError):
        if os.path.isfile(path):
            stat = os.stat(path)
            if stat.st_size > _MAX_HASHED_BYTES:
                return [str(path), stat.st_size, stat.st_mtime_ns]
            return [str(path), identity.file_hash(path)]
    return [str(path)]


def compute_code_version(step: Step) -> str:
    """Hash the definition of a step: its operations, params, paths and wiring."""
    indices = {inner.step_id: index for index, inner in enumerate(step.inner)}

    def describe_source(source: Source) -> Any:
        if isinstance(source, OutputReference):
            return [indices.get(source.step_id), source.role]
        return repr(source)

    def describe_step(member: Step) -> Any:
        operation = member.operation
        wiring = [
            (role, list(map(describe_source, sources))) for role, sources in member.inputs.items()
        ]
        if not isinstance(operation, OperationDefinition):
            return [wiring, [(role, describe_source(ref)) for role, ref in member.exports.items()]]
        fields = {name: v for name, v in operation if name not in ("execution", "resources")}
        batch = 1 if operation.independent_items else operation.execution.batch_size
        params = fingerprint_value(fields, "params", _identify_file).digest
        return [wiring, fingerprint_operation(operation).digest, params, batch]

    return identity.compute_digest(
        "asset", [describe_step(member) for member in (step, *step.inner)]
    )[:16]


def describe_inner_wiring(step: Step) -> list[dict[str, str]]:
    """Return one metadata table row per inner step of a collapsed composite."""
    short_keys = {inner.step_id: inner.key.removeprefix(f"{step.key}.") for inner in step.inner}
    entries = {source: role for role, sources in step.inputs.items() for source in sources}

    def describe_source(source: Source) -> str:
        if isinstance(source, OutputReference) and source.step_id in short_keys:
            return f"{short_keys[source.step_id]}.{source.role}"
        return f"input {entries[source]}" if source in entries else "fixed input"

    return [
        {
            "step": short_keys[inner.step_id],
            "operation": inner.operation.name,
            "reads": ", ".join(
                describe_source(s) for sources in inner.inputs.values() for s in sources
            ),
            "exports": ", ".join(
                r for r, ref in step.exports.items() if ref.step_id == inner.step_id
            ),
        }
        for inner in step.inner
    ]


def _build_description(step: Step, role: str) -> str:
    spec = step.operation.get_output_specs().get(role)
    parts = [get_summary(step.operation), spec.description if spec else ""]
    if step.inner:
        chain = ", ".join(inner.operation.name for inner in step.inner)
        parts.append(f"A collapsed composite of {chain}.")
    return "\n\n".join(filter(None, parts))


def _has_independent_items(step: Step) -> bool:
    """Return whether individual items of `step` can fail while others succeed."""
    operation = step.operation
    if not isinstance(operation, OperationDefinition):
        return True
    return not operation.is_curator() or operation.independent_items


def _get_dagster_pool(step: Step) -> str | None:
    """Return the operation's Dagster pool, or for a composite the first one of its inner steps."""
    operations = (member.operation for member in step.inner or [step])
    pools = [get_scheduling(operation).dagster_pool for operation in operations]
    return next(filter(None, pools), None)


def build_step_asset(
    step: Step,
    run_asset_step: Compute,
    *,
    pipeline: str,
    op_name: str,
    keys: Mapping[str, dg.AssetKey],
    io_manager_key: str,
    options: AssetOptions,
    **arguments: Any,
) -> dg.AssetsDefinition:
    """Define a multi-asset whose step `run_asset_step` runs and publishes.

    `arguments` are passed to `dagster.multi_asset`.
    """
    output_names = names.assign_unique_names(keys)
    out_options: dict[str, Any] = {"group_name": names.to_identifier(pipeline), **options}
    arguments |= {name: out_options.pop(name) for name in _OP_OPTIONS if name in out_options}
    arguments.setdefault("pool", _get_dagster_pool(step))
    declared = out_options.pop("declare_checks", True)
    out_options.setdefault("kinds", {"python", "deltalake"})
    definition_metadata = {"operation": step.operation.name, **out_options.pop("metadata", {})}
    if step.inner:
        definition_metadata["inner wiring"] = build_table(describe_inner_wiring(step))
    version = compute_code_version(step)
    outs = {
        output_names[role]: dg.AssetOut(
            key=keys[role],
            description=_build_description(step, role),
            metadata={"artifact type": str(artifact_type), **definition_metadata},
            is_required=False,
            io_manager_key=io_manager_key,
            code_version=version,
            **out_options,
        )
        for role, artifact_type in get_output_roles(step).items()
    }
    checks = [
        dg.AssetCheckSpec(CHECK_NAME, asset=key, description="Every item of the step succeeded.")
        for key in (keys.values() if declared and _has_independent_items(step) else ())
    ]

    @dg.multi_asset(
        name=op_name,
        description=get_summary(step.operation),
        outs=outs,
        check_specs=checks,
        can_subset=True,
        required_resource_keys={io_manager_key},
        **arguments,
    )
    def run_op(context: dg.OpExecutionContext, **inputs: Any) -> Iterator[Any]:
        selected = {role: key for role, key in keys.items() if key in context.selected_asset_keys}
        with convert_input_errors():
            manager = get_io_manager(context, io_manager_key)
            store = manager.open_store()
            commit = run_asset_step(context, inputs) if selected else None
        if commit and not is_failed_or_cancelled(commit):
            for role in selected:
                yield StepOutput(commit, role, store).to_dagster_output(output_names[role])
        for check in sorted(context.selected_asset_check_keys):
            if commit and check.asset_key in selected.values():
                yield _build_check_result(check.asset_key, store, commit.record)
            else:  # The check was selected without its asset: evaluate the latest materialization.
                bound = find_bindings(store, asset_key=names.format_asset_key(check.asset_key))
                latest = bound.get(get_partition_key(context))
                record = manager.get_step_record(latest) if latest else None
                yield _build_check_result(check.asset_key, store, record)
        if commit and not declared and _has_independent_items(step):
            for key in selected.values():
                result = _build_check_result(key, store, commit.record)
                yield dg.AssetCheckEvaluation(
                    key, CHECK_NAME, result.passed, result.metadata, description=result.description
                )
        if commit:
            raise_if_step_failed(commit, store)

    return run_op


def _build_check_result(
    key: dg.AssetKey, store: Store, record: StepRecord | None
) -> dg.AssetCheckResult:
    if record is None:
        text = "The asset has not been materialized."
        return dg.AssetCheckResult(
            passed=False, asset_key=key, check_name=CHECK_NAME, description=text
        )
    return dg.AssetCheckResult(
        passed=record.success,
        asset_key=key,
        check_name=CHECK_NAME,
        description=f"{record.failed_count:,} of {record.total_count:,} items failed.",
        metadata={"failed": record.failed_count, **metadata.build_failure_metadata(store, record)},
    )
