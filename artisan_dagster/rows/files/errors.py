"""Converts the errors of the format readers to the coded errors of the row API."""

from collections.abc import Iterator
from contextlib import contextmanager

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.formats.errors import FormatError


@contextmanager
def convert_format_errors() -> Iterator[None]:
    """Re-raise a `FormatError` as an `OperatorError` with the same code, message and details."""
    try:
        yield
    except FormatError as error:
        raise OperatorError(error.code, str(error), error.details) from None
