"""Builds manifests from the allowlist and the library's pydantic models. Runs in the engine."""

from importlib.metadata import version
from typing import Any

from data_designer.config import column_configs
from data_designer.config.models import ChatCompletionInferenceParams
from data_designer.config.utils import constants
from data_designer.engine.processing.ginja import environment

_ADAPTER_MANAGED_FIELDS = ("name", "model_alias")
_SCALAR_TYPES = ("string", "integer", "number", "boolean")
_BOUNDS = {
    "temperature": {"minimum": constants.MIN_TEMPERATURE, "maximum": constants.MAX_TEMPERATURE},
    "top_p": {"minimum": constants.MIN_TOP_P, "maximum": constants.MAX_TOP_P},
}
_OUTPUT_COLUMN = {
    "type": "string",
    "minLength": 1,
    "title": "Output column",
    "description": "The new column's name. It is metadata, and later templates can use it.",
}


def describe_operators(table: None, allowlist: dict[str, Any]) -> tuple[None, list[dict[str, Any]]]:
    operator_version = f"dd{version('data-designer')}-{allowlist['revision']}"
    return None, [
        _build_entry(allowlist_entry, operator_version)
        for allowlist_entry in allowlist["operators"]
    ]


def _build_entry(allowlist_entry: dict[str, Any], operator_version: str) -> dict[str, Any]:
    manifest = {"name": allowlist_entry["name"], "version": operator_version}
    schema = getattr(column_configs, allowlist_entry["config"]).model_json_schema()
    fields = ChatCompletionInferenceParams.model_json_schema()["properties"] | schema["properties"]
    required = [name for name in schema["required"] if name not in _ADAPTER_MANAGED_FIELDS]
    if nested := [name for name in required if _get_flat_schema(fields[name], schema) is None]:
        return {
            "manifest": manifest,
            "rejected": f"Its required field {nested[0]!r} holds nested objects, which are outside "
            "the supported schema subset.",
        }
    overrides, role = allowlist_entry["params"], allowlist_entry.get("endpoint_role")
    properties = {
        name: {
            **(_get_flat_schema(fields[name], schema) or {}),
            **_BOUNDS.get(name, {}),
            **overrides.get(name, {}),
        }
        for name in dict.fromkeys([*required, *overrides])
    }
    manifest |= {
        "description": allowlist_entry["description"],
        "kind": "labeler",
        "deterministic": role is None,
        "params_schema": {
            "type": "object",
            "properties": properties | {"output_column": _OUTPUT_COLUMN},
            "required": [*required, "output_column"],
            "additionalProperties": False,
        },
        "resources": {"queue": "designer", "endpoint_role": role},
    }
    sandbox = {
        "filters": sorted(environment.ALLOWED_JINJA_FILTERS),
        "max_nodes": environment.MAX_AST_NODE_COUNT,
        "max_depth": environment.MAX_AST_DEPTH,
    }
    return {"class": allowlist_entry["class"], "manifest": manifest, "settings": sandbox}


def _get_flat_schema(field: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any] | None:
    """Return the schema of `field` as a scalar or a list of scalars, or None if it is nested."""
    for option in field.get("anyOf", [field]):
        if "$ref" in option:
            option = schema.get("$defs", {}).get(option["$ref"].rpartition("/")[2], {})
        item = option.get("items", {}) if option.get("type") == "array" else option
        if item.get("type") in _SCALAR_TYPES:
            annotations = {name: field[name] for name in ("title", "default") if field.get(name)}
            return {**option, **annotations}
    return None
