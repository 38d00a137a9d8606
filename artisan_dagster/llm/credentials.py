"""Resolves an operator's endpoint and reads its API key. Only the model proxy uses the key."""

import os
from pathlib import Path
from typing import Any

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.core.redaction import SecretSet, register_secrets
from artisan_dagster.llm.endpoints import ENDPOINTS_VARIABLE, Endpoint, Endpoints

_MIN_SECRET_LENGTH = 12
"""A shorter key is a placeholder such as EMPTY, which may occur in a reply as an ordinary word."""


def resolve_endpoint(endpoints: Endpoints, role: str | None, operator_ref: str) -> Endpoint | None:
    """Return the endpoint for `role`, or None if the operator has no endpoint role."""
    if role is not None and role not in endpoints:
        raise OperatorError(
            "endpoint_unconfigured",
            f"{operator_ref} calls a model, and no endpoint has the role {role!r}. Pass endpoints= "
            f"or --endpoints, or set {ENDPOINTS_VARIABLE} to a YAML file of endpoints.",
            {"role": role},
        )
    return endpoints[role] if role else None


class Credentials:
    """An endpoint's API key, with methods that mask it in the server's responses."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._key = _read_api_key(endpoint)
        self._secrets = SecretSet([self._key])
        register_secrets({"api_key": self._key}, endpoint.extra_body)

    def build_headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}"} if self._key else {}

    def mask_text(self, text: str) -> str:
        """Mask the API key, and no other secret, in `text`."""
        return self._secrets.mask_text(text, "[key]")

    def mask_json(self, reply: Any) -> Any:
        """Mask the API key in decoded JSON, where escape sequences cannot disguise it."""
        if len(self._key) < _MIN_SECRET_LENGTH:
            return reply
        if isinstance(reply, dict):
            return {self.mask_text(name): self.mask_json(value) for name, value in reply.items()}
        if isinstance(reply, list):
            return list(map(self.mask_json, reply))
        return self.mask_text(reply) if isinstance(reply, str) else reply


def _read_api_key(endpoint: Endpoint) -> str:
    variable, file = endpoint.api_key_env, endpoint.api_key_file
    key, problems = os.environ.get(variable or "", "").strip(), []
    if variable and not key:
        problems.append(f"the variable {variable} is not set")
        if "SLURM_JOB_ID" in os.environ:
            problems[0] += " (it is not passed to Slurm jobs; set api_key_file for them)"
    if file and not key:
        try:
            key = Path(file).read_text(encoding="utf-8-sig", errors="replace").strip()
            problems.append("api_key_file is empty")
        except OSError as error:
            problems.append(f"api_key_file cannot be read ({error.strerror})")
    if key and not (key.isascii() and key.isprintable()):
        key, problems = "", ["it contains a line break or a character that is invalid in a header"]
    if problems and not key:
        message = f"There is no API key for {endpoint.base_url}: {', and '.join(problems)}."
        raise OperatorError("endpoint_unconfigured", message)
    return key
