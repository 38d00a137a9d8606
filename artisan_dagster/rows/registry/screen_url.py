"""Builds URLs of the Operators screen."""

import json
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

DEFAULT_PORT = 8765
_MAX_PARAMS_LENGTH = 2000


def build_screen_url(
    operator: str | None = None,
    version: str | None = None,
    table_id: str | None = None,
    params: Mapping[str, Any] | None = None,
) -> str:
    """Return the screen's URL with the arguments preselected. It contains no credential.

    `ARTISAN_OPERATORS_URL` overrides the base URL, which is loopback on `DEFAULT_PORT`.
    """
    base_url = os.environ.get("ARTISAN_OPERATORS_URL") or f"http://127.0.0.1:{DEFAULT_PORT}"
    params_json = json.dumps(dict(params), separators=(",", ":")) if params else ""
    query_params = {
        "operator": operator,
        "version": version,
        "table": table_id,
        "params": params_json if len(params_json) <= _MAX_PARAMS_LENGTH else None,
    }
    query = urlencode({name: value for name, value in query_params.items() if value})
    return f"{base_url.rstrip('/')}/?{query}".removesuffix("?")
