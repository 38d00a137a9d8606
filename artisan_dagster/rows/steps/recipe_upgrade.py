"""`plan_upgrade`: a read-only comparison of a recipe with its operators' current versions."""

import os
from collections.abc import Mapping
from typing import Any

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import resolve_operator_params
from artisan_dagster.rows.registry.operator_registry import Registry
from artisan_dagster.rows.steps.recipe import Recipe


def plan_upgrade(
    recipe: Recipe | Mapping[str, Any] | str | os.PathLike[str], registry: Registry | None = None
) -> list[dict[str, Any]]:
    """Return, per step, the version to upgrade `to`, its `changes`, and `params_valid`.

    `to` is None if no version of the operator can run.
    """
    registry, plan = registry or Registry(), []
    for index, step in enumerate(Recipe.load(recipe).steps):
        name, _, version = step.ref.partition("@")
        step_plan: dict[str, Any] = {"index": index, "operator": name, "from": version, "to": None}
        changes: list[str] = []
        errors: list[dict[str, str]] = []
        try:
            versions = registry.list_versions(name)
            operator = registry.get((registry.get_current_entry(name) or versions[-1]).ref)
            step_plan["to"] = operator.manifest.version
            old = next((entry.manifest for entry in versions if entry.version == version), None)
            changes = _diff_manifests(old, operator.manifest)
            resolve_operator_params(operator, step.params)
        except OperatorError as error:
            errors = error.details.get("errors") or [{"pointer": "", "message": str(error)}]
        plan.append(step_plan | {"changes": changes, "params_valid": not errors, "errors": errors})
    return plan


def _diff_manifests(old: OperatorManifest | None, new: OperatorManifest) -> list[str]:
    if old is None:
        return ["The recipe's version is not installed, so it cannot be compared."]
    old_fields, new_fields = (manifest.model_dump(mode="json") for manifest in (old, new))
    old_schema, new_schema = (fields.pop("params_schema") for fields in (old_fields, new_fields))
    changes = _diff_fields("", old_fields | {"version": None}, new_fields | {"version": None})
    declared = [
        {
            name: property_schema | {"required": name in schema.get("required", ())}
            for name, property_schema in schema.get("properties", {}).items()
        }
        for schema in (old_schema, new_schema)
    ]
    for name in declared[0] | declared[1]:
        if name not in declared[0] or name not in declared[1]:
            changes.append(f"params.{name} is {'new' if name in declared[1] else 'removed'}")
        else:
            changes += _diff_fields(f"params.{name}.", declared[0][name], declared[1][name])
    return changes


def _diff_fields(
    prefix: str, old_fields: Mapping[str, Any], new_fields: Mapping[str, Any]
) -> list[str]:
    return [
        f"{prefix}{name}: {old_fields.get(name)!r} -> {new_fields.get(name)!r}"
        for name in {**old_fields, **new_fields}
        if old_fields.get(name) != new_fields.get(name)
    ]
