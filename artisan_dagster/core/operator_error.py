"""`OperatorError`: the exception of row operators, recipes and model endpoints."""

from collections.abc import Mapping
from typing import Any

from artisan_dagster.core.errors import InputError
from artisan_dagster.core.redaction import redact_text, redact_value


class OperatorError(InputError):
    """An error with a stable `code`, such as `params_invalid`. `details` is JSON-serializable."""

    def __init__(self, code: str, message: str, details: Mapping[str, Any] | None = None) -> None:
        super().__init__(f"{code}: {message}")
        self.code, self.message, self.details = (
            code,
            redact_text(message),
            redact_value(dict(details or {}), by_name=False),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.message, self.details)
