"""Corrects the undocumented state that cloudpickle saves for a function or class pickled by value."""

import copy
from types import FunctionType
from typing import Any

from pydantic import BaseModel

from artisan_dagster.fingerprint.bytecode import read_code
from artisan_dagster.fingerprint.pydantic_internals import clear_parent_namespace
from artisan_dagster.fingerprint.stdlib_internals import remove_annotations_cache
from artisan_dagster.operations.annotations import get_portable_hints


def correct_reduction(value: Any, reduction: Any) -> None:
    """Edit in place the `reduction` that cloudpickle's `reducer_override` returned for `value`."""
    if isinstance(reduction, tuple) and len(reduction) > 2:
        attributes, slots = reduction[2]
        if isinstance(value, FunctionType):
            _add_missing_globals(value, slots["__globals__"])
        else:
            _correct_class_attributes(value, attributes)


def _add_missing_globals(function: FunctionType, saved_globals: dict[str, Any]) -> None:
    """Cloudpickle omits the globals in the body and annotations of a class inside `function`."""
    code = function.__code__
    names = {path[0] for path in read_code(code).paths} - {*code.co_freevars}
    for name in sorted(names & function.__globals__.keys()):
        saved_globals[name] = function.__globals__[name]


def _correct_class_attributes(cls: type, attributes: dict[str, Any]) -> None:
    remove_annotations_cache(attributes)
    if hints := get_portable_hints(
        cls
    ):  # Cloudpickle drops annotations that are not yet evaluated.
        attributes["__annotations__"] = hints
    if fields := attributes.get("__dataclass_fields__"):
        hints = {
            k: hint for base in cls.__mro__[::-1] for k, hint in get_portable_hints(base).items()
        }
        attributes["__dataclass_fields__"] = copies = {k: copy.copy(f) for k, f in fields.items()}
        for name, field in copies.items():
            field.type = hints.get(name, field.type)
    if issubclass(cls, BaseModel):
        clear_parent_namespace(attributes)
