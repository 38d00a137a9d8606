"""Converts a step's `environment=` and `tool=` to patches of its operation's fields."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from artisan_dagster.operations.definition import Definition
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.params import Patch, as_dict, get_field_default

Overrides = Sequence[tuple[Patch | str, Patch]]
"""The `environment=` and `tool=` of the composites around a step, from the innermost outwards."""


def accepts_override(definition: type[Definition], name: str) -> bool:
    """Return whether `definition` declares a tool or the field `name`, so an override applies."""
    names = {name, "tool"}
    return any(
        definition.model_fields[field_name].is_required()
        or get_field_default(definition, field_name)
        != get_field_default(OperationDefinition, field_name)
        for field_name in names
    )


def build_tooling_patches(
    definition: type[Definition], environment: Patch | str, tool: Patch, outer: Overrides
) -> dict[str, Patch]:
    """Return the patches of `environments` and `tool`.

    A string selects the active environment, and a dict is merged recursively.
    """
    layers: dict[str, list[Any]] = {"environments": [environment], "tool": [tool]}
    for overrides in outer:
        for (name, field_layers), override in zip(layers.items(), overrides, strict=True):
            if override and (field_layers[0] or accepts_override(definition, name)):
                field_layers.append(override)
    patches: dict[str, Patch] = {}
    for name, field_layers in layers.items():
        merged = get_field_default(definition, name) if any(field_layers) else None
        for layer in filter(None, field_layers):
            selects = isinstance(layer, str) and name == "environments"
            patch = {"active": layer} if selects else as_dict(layer, name)
            patches[name] = merged = _merge_recursively(merged, patch)
    return patches


def _merge_recursively(base: Any, patch: Any) -> Any:
    if not (isinstance(base, Mapping | BaseModel) and isinstance(patch, Mapping | BaseModel)):
        return patch
    merged = as_dict(base, "")
    for key, value in as_dict(patch, "").items():
        merged[key] = _merge_recursively(merged.get(key), value)
    return merged
