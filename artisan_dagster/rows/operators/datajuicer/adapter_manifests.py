"""Builds manifests from the allowlist and the signatures of Data-Juicer's operators."""

import inspect
import sys
from typing import Any

import adapter_imports
from pydantic import TypeAdapter

_COLUMN = {
    "type": "string",
    "default": "text",
    "minLength": 1,
    "description": "The column that holds the text.",
}


def build_entries(allowlist: dict[str, Any]) -> list[dict[str, Any]]:
    version = f"dj{sys.modules['data_juicer'].__version__}-{allowlist['revision']}"
    operators = allowlist["operators"]
    # The library ignores unknown params, and a newly added param may run or download code.
    mismatches = {
        name: sorted(keys)
        for name, allowlist_entry in operators.items()
        if (keys := _get_signature_params(name).keys() ^ _get_allowlist_params(allowlist_entry))
    }
    if mismatches:
        raise ValueError(f"The allowlist and the library disagree on these params: {mismatches}.")
    return [
        _build_entry(name, version, **allowlist_entry)
        for name, allowlist_entry in operators.items()
    ]


def _get_signature_params(name: str) -> dict[str, inspect.Parameter]:
    signature = inspect.signature(adapter_imports.import_operator_class(name).__init__)
    return {
        key: parameter
        for key, parameter in list(signature.parameters.items())[1:]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _get_allowlist_params(allowlist_entry: dict[str, Any]) -> set[str]:
    return {key for group in ("params", "hide", "fixed") for key in allowlist_entry.get(group, ())}


def _build_entry(
    name: str,
    version: str,
    description: str,
    params: dict[str, Any] | None = None,
    hide: tuple[str, ...] = (),
    required: tuple[str, ...] = (),
    fixed: dict[str, Any] | None = None,
    band: tuple[str, str] | None = None,
    statistic: str | None = None,
    unit: str = "",
) -> dict[str, Any]:
    kind, params, fixed = name.rpartition("_")[2], params or {}, fixed or {}
    declared = _get_signature_params(name)
    properties = {
        key: _build_param_schema(declared[key], overrides) for key, overrides in params.items()
    }
    thresholds = []
    if band and statistic:
        bounds = zip(band, ("below", "above"), reversed(band), strict=True)
        thresholds = [
            {
                "param": bound,
                "statistic": statistic,
                "unit": unit,
                "drop_when": side,
                "pair_param": pair,
            }
            for bound, side, pair in bounds
        ]
        for bound in band:
            properties[bound]["x-unit"] = unit
    return {
        "class": f"Juicer{kind.title()}",
        "settings": {"name": name, "band": band, "fixed": fixed},
        "manifest": {
            "name": f"dj_{name}",
            "version": version,
            "description": description,
            "kind": kind,
            "scope": "dataset" if kind == "deduplicator" else "row",
            "params_schema": {
                "type": "object",
                "properties": {"column": _COLUMN, **properties},
                "required": required,
                "additionalProperties": False,
            },
            "thresholds": thresholds,
            "resources": {"queue": "datajuicer"},
        },
    }


def _build_param_schema(
    parameter: inspect.Parameter, overrides: str | dict[str, Any]
) -> dict[str, Any]:
    """Return a param's JSON Schema. `overrides` from the allowlist describe it, and may narrow it."""
    overrides = {"description": overrides} if isinstance(overrides, str) else overrides
    schema = {} if "type" in overrides else TypeAdapter(parameter.annotation).json_schema()
    if (
        len(options := [option for option in schema.get("anyOf", ()) if option != {"type": "null"}])
        == 1
    ):
        schema = options[0]
    # The library uses sys.maxsize for "no limit", which JavaScript numbers cannot represent.
    if parameter.default not in (None, sys.maxsize, parameter.empty):
        schema["default"] = parameter.default
    return {**schema, **overrides}
