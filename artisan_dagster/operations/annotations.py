"""Reads lazily evaluated annotations, which may refer to names that were never imported."""

import inspect
import sys
from annotationlib import Format, ForwardRef, call_evaluate_function, get_annotations
from collections.abc import Callable, Iterator
from types import NoneType
from typing import (
    Any,
    NoDefault,
    ParamSpec,
    TypeAliasType,
    TypeVar,
    TypeVarTuple,
    Union,
    evaluate_forward_ref,
    get_args,
    get_origin,
)

from pydantic import BaseModel

from artisan_dagster.operations.pydantic_internals import rebuild_model

TypeParameter = TypeVar | ParamSpec | TypeVarTuple


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, even if an annotation's name is imported only for type checkers."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def complete_model[M: BaseModel](model: type[M]) -> type[M]:
    """Resolve the fields whose types were defined after `model`, as its first use would."""
    if not model.__pydantic_complete__ and model is not BaseModel:
        rebuild_model(model)
    return model


def _resolve_hint(hint: Any, owner: Any) -> Any:
    """Evaluate the forward references in `hint` that the module of `owner` defines."""
    if isinstance(hint, type) or hint is None:
        return hint
    module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    scope = vars(owner).items() if isinstance(owner, type) else ()
    nested = {name: item for name, item in scope if isinstance(item, type | TypeAliasType)}
    try:
        return evaluate_forward_ref(
            ForwardRef("__hint__"),
            globals=module,
            locals=nested | {"__hint__": hint},
            type_params=getattr(owner, "__type_params__", None),
            format=Format.FORWARDREF,
        )
    except Exception:  # An annotation can be any text, and evaluating it can raise anything.
        return hint


def get_class_hints(cls: type) -> dict[str, Any]:
    """Return the annotations declared on `cls`. An undefined name stays a `ForwardRef`."""
    declared = get_annotations(cls, format=Format.FORWARDREF)
    return {name: _resolve_hint(hint, cls) for name, hint in declared.items()}


def get_portable_hints(cls: type) -> dict[str, Any]:
    """Return the annotations declared on `cls` in a form that can be read without its module.

    A string annotation is kept if it evaluates to the same type without the module's globals.
    """
    declared = get_annotations(cls, format=Format.FORWARDREF)
    return {
        name: declared[name] if _resolve_hint(declared[name], object) == hint else hint
        for name, hint in get_class_hints(cls).items()
    }


def _get_lazy_attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, f"__{name}__", None)
    except NameError, AttributeError:
        return call_evaluate_function(getattr(owner, f"evaluate_{name}"), Format.FORWARDREF)


def get_alias_value(alias: TypeAliasType) -> Any:
    """Return the right-hand side of a `type` statement."""
    return _resolve_hint(_get_lazy_attribute(alias, "value"), alias)


def get_type_parameter_limits(parameter: TypeParameter) -> tuple[Any, tuple[Any, ...], Any]:
    """Return a type parameter's bound, constraints and default."""
    default = _get_lazy_attribute(parameter, "default") if parameter.has_default() else NoDefault
    return (
        _get_lazy_attribute(parameter, "bound"),
        tuple(_get_lazy_attribute(parameter, "constraints") or ()),
        default,
    )


def resolve_alias(hint: Any) -> Any:
    """Resolve a top-level `type` alias or type variable. Nested ones are not resolved."""
    seen = []
    while hint not in seen:
        seen.append(hint)
        if isinstance(alias := get_origin(hint) or hint, TypeAliasType):
            type_arguments = dict(zip(alias.__type_params__, get_args(hint), strict=False))
            hint = get_alias_value(alias)
            if isinstance(hint, TypeVar):
                hint = type_arguments.get(hint, hint)
            elif (
                type_arguments
                and get_origin(hint)
                and (free_parameters := getattr(hint, "__parameters__", ()))
            ):
                hint = hint[
                    tuple(type_arguments.get(parameter, parameter) for parameter in free_parameters)
                ]
        elif isinstance(hint, TypeVar):
            bound, _, default = get_type_parameter_limits(hint)
            hint = (bound or Any) if default is NoDefault else default
    return NoneType if hint is None else hint


def get_union_members(hint: Any, ancestors: tuple[Any, ...] = ()) -> list[Any]:
    """Return the members of a union, resolving aliases. Any other hint is its only member."""
    if get_origin(hint := resolve_alias(hint)) is not Union:
        return [hint]
    members = () if hint in ancestors else get_args(hint)
    flattened = [
        leaf for member in members for leaf in get_union_members(member, (*ancestors, hint))
    ]
    return [leaf for index, leaf in enumerate(flattened) if leaf not in flattened[:index]]


def iter_nested_hints(hint: Any, ancestors: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Yield `hint` and every hint nested in it, resolving aliases."""
    if isinstance(alias := get_origin(hint) or hint, TypeAliasType):
        if alias in ancestors:
            children = get_args(hint)
        else:
            children, ancestors = (get_alias_value(alias), *get_args(hint)), (*ancestors, alias)
    elif isinstance(hint, TypeVar):
        children, ancestors = (
            () if hint in ancestors else (resolve_alias(hint),),
            (*ancestors, hint),
        )
    else:
        yield hint
        children = get_args(hint)
    for argument in children:
        yield from iter_nested_hints(argument, ancestors)
