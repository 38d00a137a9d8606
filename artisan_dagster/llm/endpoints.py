"""Settings of the model servers that operators call, by role. No setting contains an API key."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, JsonValue, ValidationError, field_validator

from artisan_dagster.core.errors import InputError, MissingFileError, format_choices
from artisan_dagster.core.identity import encode_canonical_json
from artisan_dagster.operations.settings import Settings

EndpointRole = Literal["classifier", "judge", "generation", "embeddings"]
ROLES: tuple[str, ...] = get_args(EndpointRole)
ENDPOINTS_VARIABLE = "ARTISAN_ENDPOINTS"

_RESERVED_BODY_FIELDS = ("model", "messages", "prompt", "input", "stream")


class Endpoint(Settings):
    """A model on an OpenAI-compatible server. It names the API key's source, never the key itself.

    Example:
        gpt = Endpoint(base_url="https://api.openai.com/v1", model="gpt-4o-mini",
                       api_key_env="OPENAI_API_KEY")
        PipelineManager.create("curate", "runs/delta", endpoints={"generation": gpt})
    """

    # An invalid value may be an API key in the wrong field, so errors never include values.
    model_config = ConfigDict(hide_input_in_errors=True)

    base_url: str = Field(description="The API's root, such as http://localhost:8000/v1.")
    model: str = Field(min_length=1, description="The model's name on that server.")
    api_key_env: str | None = Field(
        default=None, description="The name of the environment variable that holds the key."
    )
    api_key_file: str | None = Field(
        default=None, description="A file that holds the key. It is read if the variable is unset."
    )
    extra_body: dict[str, JsonValue] = Field(
        default_factory=dict, description="Fields to add to each request, such as seed."
    )
    revision: str | None = Field(
        default=None, description="If set, this replaces base_url in the cache key."
    )
    max_parallel: int = Field(
        default=8,
        ge=1,
        le=1024,
        description="The maximum number of concurrent requests per worker.",
    )
    max_attempts: int = Field(default=8, ge=1, description="The maximum attempts per request.")
    timeout_seconds: float = Field(default=600, gt=0, description="The timeout of one attempt.")

    @field_validator("base_url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        try:
            parts = urlsplit(url := url.strip())
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ValueError("it must be an http or https URL, such as http://localhost:8000/v1")
        if "@" in parts.netloc or "?" in url or "#" in url:
            raise ValueError("it must have no user, password or query. Name a key in api_key_env")
        return url.rstrip("/")

    @field_validator("api_key_env")
    @classmethod
    def _check_variable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("it must be the name of a variable, in upper case, and not the key")
        return name

    @field_validator("api_key_file", mode="before")
    @classmethod
    def _check_file(cls, path: Any) -> Any:
        is_path = isinstance(path, str | os.PathLike)
        return os.path.abspath(os.path.expanduser(path)) if is_path else path

    @field_validator("extra_body")
    @classmethod
    def _check_body(cls, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in body.keys() & _RESERVED_BODY_FIELDS:
            raise ValueError(f"it may not set {name!r} (relay_override_conflict)")
        return body

    def get_key_parts(self) -> dict[str, str]:
        """Return the settings that affect replies. A model name is unique only on one server."""
        location = {"revision": self.revision} if self.revision else {"base_url": self.base_url}
        extra = {"extra_body": encode_canonical_json(self.extra_body)} if self.extra_body else {}
        return {"model": self.model, **location, **extra}


Endpoints = Mapping[str, Endpoint]
EndpointsArgument = Mapping[str, Endpoint | Mapping[str, Any]] | str | os.PathLike[str] | None


def read_endpoints(endpoints: EndpointsArgument = None) -> dict[str, Endpoint]:
    """Parse `endpoints=`: a mapping by role, or a YAML file of one, by default $ARTISAN_ENDPOINTS."""
    source: Any = os.environ.get(ENDPOINTS_VARIABLE) or {} if endpoints is None else endpoints
    base_directory = Path()
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        source, base_directory = _load_yaml(path), path.parent
    if not isinstance(source, Mapping):
        raise InputError(
            "endpoints must map roles to endpoints, as in {'generation': {...}}. It must be a dict "
            f"or a YAML file of one, not a {type(source).__name__}."
        )
    for role in source.keys() - set(ROLES):
        raise InputError(f"endpoints has no role {role!r}. {format_choices(role, ROLES)}")
    return {role: _parse_endpoint(role, fields, base_directory) for role, fields in source.items()}


def _load_yaml(path: Path) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        return YAML(typ="safe", pure=True).load(path)
    except OSError as error:
        raise MissingFileError(f"Cannot read the endpoints in {path}: {error.strerror}.") from None
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f", at line {mark.line + 1}" if mark else ""
        raise InputError(f"{path} is not valid YAML{location}.") from None


def _parse_endpoint(role: str, fields: Any, base_directory: Path) -> Endpoint:
    if isinstance(fields, Endpoint):
        return fields
    if not isinstance(fields, Mapping):
        raise InputError(f"endpoints.{role} must be an Endpoint, or a mapping of its fields.")
    if "api_key" in fields:
        raise InputError(
            f"endpoints.{role} cannot contain api_key, because settings are stored and displayed. "
            "Put the key in a variable or a file, and set api_key_env or api_key_file."
        )
    for name in fields.keys() - Endpoint.model_fields.keys():
        suggestion = format_choices(name, Endpoint.model_fields)
        raise InputError(f"endpoints.{role} has no key {name!r}. {suggestion}")
    if isinstance(file := fields.get("api_key_file"), str):
        fields = {**fields, "api_key_file": base_directory / os.path.expanduser(file)}
    try:
        return Endpoint(**fields)
    except ValidationError as error:
        problems = (
            f"{e['loc'][0]}: {e['msg'].removeprefix('Value error, ')}" for e in error.errors()
        )
        raise InputError(f"Invalid value for endpoints.{role}. {'; '.join(problems)}.") from None
