"""Distinguishes user modules from installed libraries, and finds a library's version."""

import importlib.util
import os
import sys
from functools import cache
from pathlib import Path
from types import BuiltinMethodType, MethodType
from typing import Any

from artisan_dagster.core import identity

_PACKAGE_NAME = __name__.partition(".")[0]
_SITE_DIRECTORIES = ("site-packages", "dist-packages")


def get_library_version(module: str) -> str | None:
    """Return the version string that is hashed for `module`, or None if it is user code.

    The module is not imported. An editable install is outside site-packages, so it is user code.
    """
    top = module.partition(".")[0]
    if top == _PACKAGE_NAME:
        is_example = module.startswith(f"{_PACKAGE_NAME}.examples")
        return None if is_example else f"cache format {identity.CACHE_FORMAT}"
    if top == "__main__":
        return None
    if top in sys.modules:
        namespace = getattr(sys.modules[top], "__dict__", {})
        location = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None)
    elif top.isidentifier() and (spec := importlib.util.find_spec(top)):
        directories = spec.submodule_search_locations or ()
        location = spec.origin if spec.has_location else next(iter(directories), None)
    else:
        return None
    return _get_version_by_location(module, location)


def find_exported_method(value: Any) -> tuple[str, str] | None:
    """Return the module and name of a bound method that a library exports, like `random.choice`.

    Such a method is hashed and pickled by name, without the state of the object it is bound to.
    """
    if not isinstance(value, MethodType | BuiltinMethodType):
        return None
    module, name = type(value.__self__).__module__, value.__name__
    exported = getattr(sys.modules.get(module), name, None) is value
    return (module, name) if exported and get_library_version(module) else None


@cache
def _get_version_by_location(module: str, location: str | None) -> str | None:
    top = module.partition(".")[0]
    directories = Path(location).parents if location else ()
    if site := next(
        (directory for directory in directories if directory.name in _SITE_DIRECTORIES), None
    ):
        return _get_installed_version(site, top)
    standard = location is None or location.startswith(os.path.dirname(os.__file__))
    return "python" if top in sys.stdlib_module_names and standard else None


@cache
def _get_installed_version(site: Path, top: str) -> str | None:
    """Return the distributions that provide `top`, by directory name: parsing metadata is slow."""
    installed = sorted(
        name for name in os.listdir(site) if name.endswith((".dist-info", ".egg-info"))
    )
    distributions = [name for name in installed if name.lower().startswith(f"{top.lower()}-")]
    distributions = distributions or [
        name for name in installed if _read_record_lines(site / name, top)
    ]
    versions = []
    for name in distributions:
        versions.append(name.rpartition(".")[0].lower())
        # A package installed from a directory or from git often changes without a new version.
        if (site / name / "direct_url.json").exists():
            versions.append(
                identity.compute_digest("files", _read_record_lines(site / name, top))[:8]
            )
    return " ".join(versions) or None


def _read_record_lines(distribution: Path, top: str) -> list[str]:
    record = distribution / "RECORD"
    lines = record.read_text("utf-8").splitlines() if record.exists() else []
    return sorted(line for line in lines if line.startswith((f"{top}/", f"{top}.")) and "=" in line)
