"""Builds a step's Launchpad config schema, and extracts overrides from a launch's config."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import dagster as dg
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from artisan_dagster.core.redaction import redact_value
from artisan_dagster.operations.definition import Definition
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.params import (
    as_dict,
    get_param_fields,
    get_param_values,
    get_params_model,
)
from artisan_dagster.operations.settings import Backend, FailurePolicy
from artisan_dagster.orchestration import schema
from artisan_dagster.planning.step import Paths, Step

Overrides = dict[str, Any]
"""Arguments of `pipeline.run` that a launch overrides. A dict value is a patch."""


def is_curator(operation: Definition) -> bool:
    return isinstance(operation, OperationDefinition) and operation.is_curator()


def get_input_paths(step: Step) -> dict[str, list[str]]:
    """Return the path patterns of each input role whose sources are all paths."""
    return {
        role: [pattern for source in paths for pattern in source.patterns]
        for role, sources in step.inputs.items()
        if len(paths := [s for s in sources if isinstance(s, Paths)]) == len(sources)
    }


def get_launch_params(operation: Definition) -> dict[str, Any]:
    return {name.removeprefix("params."): v for name, v in get_param_values(operation).items()}


@dataclass(frozen=True)
class StepConfig:
    """The configurable fields of one step, with their default values."""

    operation: Definition
    params: Mapping[str, Any]
    paths: Mapping[str, Any] = field(default_factory=dict)
    skip_cache: bool = False

    @classmethod
    def from_step(cls, step: Step) -> Self:
        return cls(
            step.operation,
            get_launch_params(step.operation),
            get_input_paths(step),
            step.skip_cache,
        )

    def keep_common_defaults(self, other: StepConfig) -> Self:
        """Replace the defaults that differ in `other`, another partition's config, by `VARYING`."""

        def mark_varying(
            defaults: Mapping[str, Any], other_defaults: Mapping[str, Any]
        ) -> dict[str, Any]:
            return {
                name: value
                if schema.to_config_value(value) == schema.to_config_value(other_defaults.get(name))
                else schema.VARYING
                for name, value in defaults.items()
            }

        return replace(
            self,
            params=mark_varying(self.params, other.params),
            paths=mark_varying(self.paths, other.paths),
        )

    def build_schema(self) -> dict[str, dg.Field]:
        definition, fields = type(self.operation), {}
        model = get_params_model(definition)
        extra = model is not None and model.model_config.get("extra") == "allow"
        if known := get_param_fields(definition):
            fields["params"] = dg.Field(
                schema.build_shape(known, self.params, extra=extra),
                description=f"The params of {definition.name}.",
            )
        if self.paths:
            roles = {role: _build_paths_field(paths) for role, paths in self.paths.items()}
            fields["inputs"] = dg.Field(roles, description="The files to read, by input role.")
        fields["skip_cache"] = dg.Field(
            bool, default_value=self.skip_cache, description="Run every item, cached or not."
        )
        fields["failure_policy"] = _build_enum_field(FailurePolicy)
        if not is_curator(self.operation):
            fields["backend"] = _build_enum_field(Backend)
            fields["execution"] = _build_settings_field(self.operation.execution)
            fields["resources"] = _build_settings_field(self.operation.resources)
        environments = getattr(self.operation, "environments", None)
        if environments and len(available := environments.available()) > 1:
            text = f"Where the tool runs: {', '.join(available)}. Default: {environments.active}."
            fields["environment"] = dg.Field(str, is_required=False, description=text)
        return fields

    def _is_strict(self) -> bool:
        definition = type(self.operation)
        return bool((get_params_model(definition) or definition).model_config.get("strict"))

    def extract_overrides(self, config: Mapping[str, Any] | None) -> Overrides:
        """Return the entries of `config` that differ from their defaults."""
        overrides = dict(config or {})
        fields = get_param_fields(type(self.operation))
        types: dict[str, Any] = {name: known.annotation for name, known in fields.items()}
        for part, defaults in (("params", self.params), ("inputs", self.paths)):
            values = {
                name: schema.from_config_value(
                    configured,
                    defaults.get(name, schema.UNSET),
                    types.get(name) if part == "params" else None,
                )
                for name, configured in (overrides.get(part) or {}).items()
            }
            overrides[part] = {
                name: v for name, v in values.items() if v is not defaults.get(name, schema.UNSET)
            }
        for name in overrides["params"].keys() & types.keys() if self._is_strict() else ():
            # Config has no dates, paths or tuples, so coerce them for a strict model.
            with suppress(PydanticUserError, ValidationError):
                adapter = TypeAdapter(types[name])
                overrides["params"][name] = adapter.validate_python(
                    overrides["params"][name], strict=False
                )
        if "environment" in overrides:
            overrides["environment"] = {"active": overrides["environment"]}
        if overrides.get("skip_cache") == self.skip_cache:
            del overrides["skip_cache"]
        return {name: value for name, value in overrides.items() if value not in ({}, None)}


def apply_overrides(
    definition: type[Definition], arguments: Mapping[str, Any], overrides: Overrides
) -> Overrides:
    """Return the complete overridden arguments, with each patch merged over `arguments`."""
    if isinstance(environment := arguments.get("environment"), str):
        arguments = {**arguments, "environment": {"active": environment}}
    merged = {
        name: as_dict(arguments.get(name), name) | value if isinstance(value, dict) else value
        for name, value in overrides.items()
    }
    for name, known in get_param_fields(definition).items():
        if name in overrides.get(
            "params", ()
        ):  # Pydantic would prefer the old value, by its alias.
            for alias in getattr(known.validation_alias, "choices", [known.validation_alias]):
                if isinstance(alias, str) and alias != name:
                    merged["params"].pop(alias, None)
    return merged


def _build_paths_field(paths: Any) -> dg.Field:
    default = {"is_required": False} if paths is schema.VARYING else {"default_value": paths}
    return dg.Field([str], description="Files, directories and globs.", **default)


def _build_enum_field(enum: Any) -> dg.Field:
    return dg.Field(schema.to_config_type(enum), is_required=False, description=enum.__doc__)


def _build_settings_field(settings: BaseModel) -> dg.Field:
    """List defaults in the descriptions, so that the Launchpad's initial config is the params."""
    fields = {}
    for name, known in type(settings).model_fields.items():
        kind = schema.to_config_type(known.annotation)
        text = schema.describe_field(known, typed=kind is not dg.Any) or ""
        default = redact_value(schema.to_config_value(getattr(settings, name)))
        fields[name] = dg.Field(
            kind, is_required=False, description=f"{text} Default: {default}.".strip()
        )
    return dg.Field(fields, is_required=False, description=type(settings).__doc__)
