"""Assigns an error code to every error that a client can receive."""

from artisan_dagster.core.errors import ArtisanError, MissingFileError, StoreError
from artisan_dagster.core.operator_error import OperatorError


def to_operator_error(error: Exception) -> OperatorError:
    """Convert an `ArtisanError`, an `OSError` or a pydantic-style validation error."""
    if isinstance(error, OperatorError):
        return error
    if isinstance(error, MissingFileError):
        return OperatorError("input_not_found", str(error))
    if isinstance(error, StoreError | OSError):
        return OperatorError("store_unavailable", str(error))
    if isinstance(error, ArtisanError):
        return OperatorError("input_invalid", str(error))
    errors = [
        {"pointer": "".join(f"/{part}" for part in item["loc"]), "message": item["msg"]}
        for item in error.errors()[:20]  # type: ignore[attr-defined]
    ]
    message = "; ".join(f"{item['pointer']}: {item['message']}" for item in errors)
    return OperatorError("request_invalid", f"{message}.", {"errors": errors})
