"""Loads the pipeline function or other object that a `FILE.py:NAME` argument specifies."""

import argparse
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from artisan_dagster.cli.options import add_endpoints_option
from artisan_dagster.core.errors import InputError, MissingFileError, format_choices
from artisan_dagster.operations.annotations import get_signature
from artisan_dagster.operations.settings import CachePolicy


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `run` and `plan` share."""
    parser.add_argument(
        "target", metavar="FILE.py:FUNCTION", help="a function that takes the pipeline"
    )
    parser.add_argument("--name", help="the pipeline's name (default: the function's)")
    parser.add_argument("--skip-cache", action="store_true", help="recompute everything")
    parser.add_argument(
        "--cache-policy",
        choices=[policy.value for policy in CachePolicy],
        default=CachePolicy.ALL_SUCCEEDED.value,
        help="step_completed does not retry failed items",
    )
    parser.add_argument(
        "--staging-root",
        metavar="DIR",
        help="the directory for uncommitted results (default: in the store)",
    )
    add_endpoints_option(parser)


def _import_file(file: Path) -> ModuleType:
    """Import `file` under its package-qualified name, so that workers can import it too."""
    root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").exists():
        root, parts = root.parent, [root.name, *parts]
    sys.path[:0] = dict.fromkeys([str(root), str(Path.cwd())])
    name = ".".join(parts)
    top_level_file = getattr(sys.modules.get(parts[0]), "__file__", None)
    has_name_conflict = parts[0] in sys.modules and not (
        top_level_file and Path(top_level_file).is_relative_to(root)
    )
    if not has_name_conflict and all(part.isidentifier() for part in parts):
        return importlib.import_module(name)
    # A name such as `my-run.py` or `select.py` is not importable, so workers get its code by value.
    spec = importlib.util.spec_from_file_location("artisan_pipeline", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_object(target: str, kind: str, is_valid: Callable[[Any], bool]) -> Any:
    """Return the object that `target`, as `FILE.py:NAME`, specifies. It must satisfy `is_valid`.

    `kind` is the noun for the object in error messages.
    """
    path, colon, name = target.rpartition(":")
    file, usage = Path(path if colon else target).expanduser().resolve(), f"FILE.py:{kind.upper()}"
    if not file.is_file():
        raise MissingFileError(f"The file {file} does not exist. Expected {usage}.")
    if file.suffix != ".py":
        raise InputError(f"{file} is not a Python file. Expected {usage}.")
    module = _import_file(file)
    if colon and is_valid(value := getattr(module, name, None)):
        return value
    candidates = [
        key
        for key, value in vars(module).items()
        if is_valid(value) and getattr(value, "__module__", module.__name__) == module.__name__
    ]
    message = (
        f"{file.name} has no {kind} {name!r}."
        if colon
        else f"Name the {kind}, as {target}:{kind.upper()}."
    )
    raise InputError(f"{message} {format_choices(name, candidates)}")


def load_function(target: str) -> tuple[Callable[[Any], Any], str]:
    """Return the pipeline function that `target` specifies, and its name."""
    function, name = load_object(target, "function", callable), target.rpartition(":")[2]
    try:
        get_signature(function).bind(None)
    except TypeError:
        raise InputError(f"{name} must take one argument, the pipeline.") from None
    lazy_predicates = (
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
    )
    if any(is_lazy(function) for is_lazy in lazy_predicates):
        raise InputError(f"{name} must be a plain function, without async or yield.")
    return function, name
