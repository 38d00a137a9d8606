"""Pickles aliases, type parameters and deferred annotations by value, which cloudpickle cannot.

An alias or a type parameter is immutable, yet it may refer to itself. So it is rebuilt by a `type`
statement, which lazily reads its parts from a list that is filled after it is created.
"""

import sys
from annotationlib import Format, ForwardRef, call_annotate_function, get_annotations
from collections.abc import Container
from functools import WRAPPER_ASSIGNMENTS, partial
from types import FunctionType
from typing import Any, NewType, NoDefault, ParamSpec, TypeAliasType, TypeVarTuple

from artisan_dagster.operations.annotations import (
    TypeParameter,
    get_alias_value,
    get_type_parameter_limits,
)


class HintReducer:
    """Reduces the type hints of one pickle, by value if their module is in `unimportable`."""

    def __init__(self, unimportable: Container[str]) -> None:
        self._unimportable = unimportable
        self._owners: dict[TypeParameter, tuple[TypeAliasType, int]] = {}

    def __call__(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, ForwardRef):  # It holds all the globals of its module.
            return ForwardRef, (value.__forward_arg__,)
        if isinstance(value, FunctionType) and value.__name__ == "__annotate__":
            return partial, (
                _get_stored_annotations,
                call_annotate_function(value, Format.FORWARDREF),
            )
        if not isinstance(value, TypeAliasType | TypeParameter | NewType):
            return None
        name, module = value.__name__, value.__module__ or "__main__"
        if module not in self._unimportable and getattr(sys.modules.get(module), name, 0) is value:
            return None
        if isinstance(value, NewType):
            return NewType, (name, value.__supertype__), {"__module__": module}
        parts: list[Any] = []
        if isinstance(value, TypeAliasType):
            parameters: Any = value.__type_params__
            self._owners |= {
                parameter: (value, index) for index, parameter in enumerate(parameters)
            }
            declared = ", ".join(_format_declaration(parameter, parts) for parameter in parameters)
            parts.append(get_alias_value(value))
            return _create_alias, (name, module, declared), parts, None, None, _fill_parts
        if value in self._owners:
            return _get_parameter, self._owners[value]
        return (
            _create_parameter,
            (_format_declaration(value, parts),),
            parts or None,
            None,
            None,
            _fill_parts,
        )


def copy_with_forward_references(function: FunctionType) -> FunctionType:
    """Copy `function`, with forward references for the annotations that cannot be evaluated."""
    copy = FunctionType(
        function.__code__,
        function.__globals__,
        argdefs=function.__defaults__,
        closure=function.__closure__,
        kwdefaults=function.__kwdefaults__,
    )
    for name in WRAPPER_ASSIGNMENTS:
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    copy.__annotations__ = get_annotations(function, format=Format.FORWARDREF)
    return copy


def _get_stored_annotations(annotations: dict[str, Any], _format: Format) -> dict[str, Any]:
    return annotations


def _format_declaration(parameter: TypeParameter, parts: list[Any]) -> str:
    """Return the source of a type parameter, and append the objects it references to `parts`."""

    def add_lazy_part(part: Any) -> str:
        parts.append(part)
        return f"__parts__[{len(parts) - 1}]"

    bound, constraints, default = get_type_parameter_limits(parameter)
    stars = {TypeVarTuple: "*", ParamSpec: "**"}.get(type(parameter), "")
    text = stars + parameter.__name__
    if constraints:
        text += f": ({', '.join(map(add_lazy_part, constraints))})"
    elif bound is not None and not stars:
        text += f": {add_lazy_part(bound)}"
    return text if default is NoDefault else f"{text} = {add_lazy_part(default)}"


def _create_alias(name: str, module: str, parameters: str) -> Any:
    scope: dict[str, Any] = {"__name__": module, "__parts__": []}
    exec(f"type {name}{parameters and f'[{parameters}]'} = __parts__[-1]", scope)
    return scope[name]


def _create_parameter(declaration: str) -> Any:
    return _get_parameter(_create_alias("Owner", __name__, declaration), 0)


def _get_parameter(alias: TypeAliasType, index: int) -> Any:
    return alias.__type_params__[index]


def _fill_parts(hint: Any, parts: list[Any]) -> None:
    names = ("value", "bound", "constraints", "default")
    evaluate = next(filter(None, (getattr(hint, f"evaluate_{name}", None) for name in names)))
    evaluate.__globals__["__parts__"] += parts
