"""Imports optional dependencies."""

from importlib import import_module
from typing import Any

from artisan_dagster.core.errors import ArtisanError


class MissingDependencyError(ArtisanError, ImportError):
    """A feature needs a library or a program that is not installed."""


def import_optional(module: str, extra: str) -> Any:
    """Import `module`, or raise MissingDependencyError naming the `extra` that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise MissingDependencyError(
            f"This needs {package}. Run `pip install {package}`, or install artisan-dagster with "
            f"the extra [{extra}]."
        ) from error
