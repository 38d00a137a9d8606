"""`ModelEndpoints`: the Dagster resource that configures the model endpoint of each role."""

from collections.abc import Mapping
from typing import Any

import dagster as dg
from pydantic import create_model

from artisan_dagster.core.errors import InputError
from artisan_dagster.llm.endpoints import ROLES, Endpoint, read_endpoints
from artisan_dagster.orchestration.dagster_internals import get_env_var_name, is_partial_resource
from artisan_dagster.orchestration.schema import copy_field

_TYPES: dict[str, Any] = {name: field.annotation for name, field in Endpoint.model_fields.items()}
_FIELDS: dict[str, Any] = {
    name: (kind, copy_field(Endpoint, name))
    for name, kind in (_TYPES | {"extra_body": dict[str, Any]}).items()
}
EndpointConfig: Any = create_model("EndpointConfig", __base__=dg.Config, **_FIELDS)


class ModelEndpoints(dg.ConfigurableResource):  # type: ignore[type-arg]
    """An `Endpoint`, or a dict of its fields, for each role.

    `build_definitions` adds it as the resource `<name>_endpoints`, which the Launchpad can change.

    Example:
        endpoints = ModelEndpoints(
            generation={"base_url": dg.EnvVar("LLM_URL"), "model": "qwen3", "api_key_env": "LLM_KEY"}
        )
        defs = build_definitions(curate, delta_root="runs/delta", endpoints=endpoints)
    """

    classifier: EndpointConfig | None = None
    judge: EndpointConfig | None = None
    generation: EndpointConfig | None = None
    embeddings: EndpointConfig | None = None

    def __init__(self, **roles: Any) -> None:
        super().__init__(
            **{
                r: _validate_endpoint(r, endpoints)
                for r, endpoints in roles.items()
                if endpoints is not None
            }
        )

    @classmethod
    def from_argument(cls, endpoints: Any) -> Any:
        """Convert `endpoints=`: this resource, or what `PipelineManager.create` accepts."""
        if isinstance(endpoints, cls) or is_partial_resource(endpoints, cls):
            return endpoints
        return cls(**endpoints if isinstance(endpoints, Mapping) else read_endpoints(endpoints))

    @classmethod
    def configure_with_defaults(cls, endpoints: Any) -> Any:
        """Return a resource configured at launch: only then can a launch override a nested one."""
        if not isinstance(resource := cls.from_argument(endpoints), cls):
            return resource
        return cls.configure_at_launch(
            **{role: _to_run_config(config) for role, config in resource if config}
        )

    def to_endpoints(self) -> dict[str, Endpoint]:
        configs = {role: getattr(self, role) for role in ROLES}
        return read_endpoints({role: dict(config) for role, config in configs.items() if config})


def _validate_endpoint(role: str, endpoints: Any) -> Any:
    """Validate an endpoint before Dagster displays it, as an invalid field may contain a key."""
    fields = dict(endpoints) if isinstance(endpoints, Endpoint | dg.Config | Mapping) else endpoints
    env_vars = {}
    if isinstance(fields, dict):
        env_vars = {n: v for n, v in fields.items() if isinstance(v, dg.EnvVar)}
        if env_vars.keys() - {"base_url", "model", "revision", "api_key_file"}:
            raise InputError(
                f"endpoints.{role} takes an EnvVar only for base_url, model, revision and "
                "api_key_file. For the key, give api_key_env the variable's name as plain text."
            )
        fields |= dict.fromkeys(env_vars, "http://localhost")  # Validated once resolved, at launch.
    checked = dict(read_endpoints({role: fields})[role])
    return EndpointConfig(**{n: v for n, v in (checked | env_vars).items() if v is not None})


def _to_run_config(config: Any) -> dict[str, Any]:
    return {
        name: {"env": get_env_var_name(value)} if isinstance(value, dg.EnvVar) else value
        for name, value in config
        if value is not None
    }
