"""Converts pydantic fields to a Dagster config schema, and config values back to params."""

import os
from collections import abc
from collections.abc import Mapping
from datetime import date, time
from enum import Enum
from pathlib import PurePath
from types import NoneType
from typing import Annotated, Any, Literal, Union, get_args, get_origin
from uuid import UUID

import dagster as dg
from pydantic import BaseModel, Field, RootModel, SecretBytes, SecretStr
from pydantic.fields import FieldInfo
from pydantic_core import PydanticSerializationError, PydanticUndefined, to_jsonable_python

from artisan_dagster.core import identity
from artisan_dagster.core.errors import InputError
from artisan_dagster.core.redaction import (
    SECRET_TYPES,
    is_secret_name,
    is_url_type,
    redact_value,
    register_secrets,
)
from artisan_dagster.operations.annotations import complete_model, get_union_members, resolve_alias

UNSET: Any = PydanticUndefined
"""The field has no value, so the launch config must set it."""
VARYING: Any = object()
"""The value is computed at launch, so the field has no default to display."""

# Dagster leaves these constructors untyped.
_Map: Any = dg.Map
_Permissive: Any = dg.Permissive
_Shape: Any = dg.Shape

_SEQUENCES = (list, set, frozenset, abc.Sequence, abc.Set)
_BOUNDS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<=", "min_length": "length >="}


class _NotConfigurableError(Exception):
    """The value is secret, or cannot be represented in Dagster config."""


def _serialize_value(value: Any) -> Any:
    if value is UNSET or value is VARYING or isinstance(value, (*SECRET_TYPES, abc.Iterator)):
        raise _NotConfigurableError
    if isinstance(value, RootModel):
        return _serialize_value(value.root)
    if isinstance(value, BaseModel | Mapping):
        return {
            str(_serialize_value(key)): _serialize_value(item) for key, item in dict(value).items()
        }
    if isinstance(value, list | tuple):
        return [_serialize_value(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_serialize_value, value), key=str)
    try:
        return to_jsonable_python(value, inf_nan_mode="strings")
    except PydanticSerializationError, ValueError:
        raise _NotConfigurableError from None


def to_config_value(value: Any) -> Any:
    """Return `value` as a config value, or `UNSET` if it is secret or not serializable."""
    try:
        return _serialize_value(value)
    except _NotConfigurableError, RecursionError:
        return UNSET


def _unwrap_annotation(annotation: Any) -> tuple[Any, bool]:
    """Strip aliases, `Annotated` and `| None`. Also return whether None was allowed."""
    annotation, options = resolve_alias(annotation), get_union_members(annotation)
    if get_origin(annotation) is Annotated:
        return _unwrap_annotation(get_args(annotation)[0])
    if NoneType in options and len(options) == 2:
        return _unwrap_annotation(next(other for other in options if other is not NoneType))[
            0
        ], True
    return annotation, False


def _is_subclass(annotation: Any, kinds: Any) -> bool:
    kind = get_origin(annotation) or annotation
    return isinstance(kind, type) and issubclass(kind, kinds)


def _is_model(annotation: Any) -> bool:
    return _is_subclass(annotation, BaseModel) and not _is_subclass(annotation, RootModel)


def get_field_default(field: FieldInfo) -> Any:
    if field.default_factory_takes_validated_data:
        return VARYING
    return field.get_default(call_default_factory=True)


def build_shape(
    fields: Mapping[str, FieldInfo],
    values: Mapping[str, Any],
    *,
    extra: bool = False,
    ancestors: tuple[Any, ...] = (),
    in_collection: bool = False,
) -> Any:
    """Return the config schema of `fields`, with `values` as the defaults.

    A secret has no displayed default, and is set by naming an environment variable. A param with
    a secret inside a list or dict (`in_collection`) is omitted from the schema.
    """
    register_secrets(values)
    result = {}
    for name, field in fields.items():
        try:
            result[name] = _build_field(
                name, field, values.get(name, UNSET), ancestors, in_collection
            )
        except _NotConfigurableError:
            if in_collection:
                raise
    return _Permissive(result) if extra else _Shape(result)


def _build_field(
    name: str, field: FieldInfo, value: Any, ancestors: tuple[Any, ...], in_collection: bool
) -> dg.Field:
    kind, default = (
        to_config_type(field.annotation, value, ancestors, in_collection),
        to_config_value(value),
    )
    description = describe_field(field, typed=kind is not dg.Any)
    has_secret = redact_value(default, name) != default
    bare, optional = _unwrap_annotation(field.annotation)
    if is_url_type(bare) or (bare is str and (has_secret or is_secret_name(name))):
        kind = dg.Noneable(dg.StringSource) if optional else dg.StringSource
    if has_secret:
        default = UNSET
    if default is UNSET:
        return dg.Field(kind, is_required=value is UNSET, description=description)
    try:
        return dg.Field(kind, default_value=default, description=description)
    except dg.DagsterInvalidConfigError:  # Pydantic lets a default differ from its field's type.
        return dg.Field(
            dg.Any, default_value=default, description=describe_field(field, typed=False)
        )


def describe_field(field: FieldInfo, *, typed: bool = True) -> str | None:
    """Return the description of `field`, with its bounds and, unless `typed`, its type."""
    hint = resolve_alias(field.annotation)  # Pydantic leaves an alias's bounds inside it.
    rules = [*FieldInfo.from_annotation(hint).metadata, *field.metadata]
    notes = [
        f"{sign} {getattr(rule, name)}"
        for rule in rules
        for name, sign in _BOUNDS.items()
        if getattr(rule, name, None) is not None
    ]
    notes = notes if typed else [_format_type(field.annotation), *notes]
    return (
        f"{field.description or ''} {f'({c})' if (c := ', '.join(notes)) else ''}".strip() or None
    )


def _format_type(annotation: Any, ancestors: tuple[Any, ...] = ()) -> str:
    if (declared := get_origin(annotation) or annotation) not in ancestors:  # An alias may recur.
        annotation, ancestors = resolve_alias(annotation), (*ancestors, declared)
    origin, arguments = get_origin(annotation), get_args(annotation)
    names = [_format_type(argument, ancestors) for argument in arguments]
    if origin is Annotated:
        return names[0]
    if origin is Literal:
        return " | ".join(map(repr, arguments))
    if origin is Union:
        return " | ".join(names)
    name = "None" if annotation is NoneType else getattr(annotation, "__name__", "...")
    return f"{name}[{', '.join(names)}]" if arguments else name


def build_enum(values: list[str]) -> Any:
    # Dagster enums with the same name overwrite each other, so the name is a hash of the values.
    name = f"Choice_{identity.compute_digest('choice', values)[:8]}"
    return dg.Enum(name, [dg.EnumValue(value) for value in values])


def to_config_type(
    annotation: Any,
    value: Any = UNSET,
    ancestors: tuple[Any, ...] = (),
    in_collection: bool = False,
) -> Any:
    """Return the closest Dagster config type. Pydantic validates the rest when the run starts."""
    kind, optional = _unwrap_annotation(annotation)
    origin, arguments, result = get_origin(kind), get_args(kind), dg.Any
    if kind in ancestors:  # A recursive model or alias.
        return result
    ancestors = (*ancestors, kind)
    if _is_subclass(kind, SECRET_TYPES):
        if in_collection:
            raise _NotConfigurableError
        result = _Shape({"env": dg.Field(str, description="The variable that holds the secret.")})
    elif origin is Literal or _is_subclass(kind, Enum):
        options = [to_config_value(option) for option in arguments or kind]
        result = build_enum(options) if options and set(map(type, options)) == {str} else dg.Any
    elif kind in (bool, int, float, str):
        result = kind
    elif _is_subclass(kind, (PurePath, date, time, UUID)):
        result = str
    elif _is_model(kind):
        fields = complete_model(kind).model_fields
        defaults = {name: get_field_default(field) for name, field in fields.items()}
        result = build_shape(
            fields,
            defaults | (dict(value) if isinstance(value, kind) else {}),
            extra=kind.model_config.get("extra") == "allow",
            ancestors=ancestors,
            in_collection=in_collection,
        )
    elif (origin in _SEQUENCES and arguments) or (origin is tuple and ... in arguments):
        result = dg.Array(to_config_type(arguments[0], UNSET, ancestors, True))
    elif origin in (dict, abc.Mapping) and arguments[:1] == (str,):
        result = _Map(str, to_config_type(arguments[1], UNSET, ancestors, True))
    return dg.Noneable(result) if optional and result is not dg.Any else result


def _is_equivalent(configured: Any, default: Any) -> bool:
    """Compare, ignoring key order and int versus float, which the Launchpad does not preserve."""
    if isinstance(configured, Mapping) and isinstance(default, Mapping):
        return configured.keys() == default.keys() and all(
            _is_equivalent(configured[k], default[k]) for k in configured
        )
    if isinstance(configured, list) and isinstance(default, list):
        return len(configured) == len(default) and all(
            map(_is_equivalent, configured, default, strict=True)
        )
    return bool(configured == default) and isinstance(configured, bool) == isinstance(default, bool)


def from_config_value(configured: Any, value: Any, annotation: Any = None) -> Any:
    """Convert `configured` to a param value, reusing the unchanged objects in `value`."""
    kind, _ = _unwrap_annotation(annotation)
    if _is_equivalent(configured, to_config_value(value)):
        return value
    if _is_subclass(kind, SECRET_TYPES) and isinstance(configured, Mapping):
        if configured["env"] not in os.environ:
            raise InputError(f"The environment variable {configured['env']!r} is not set.")
        secret = os.environ[configured["env"]]
        return SecretBytes(secret.encode()) if kind is SecretBytes else SecretStr(secret)
    if isinstance(configured, Mapping) and _is_model(kind):
        before = dict(value) if isinstance(value, kind) else {}
        types = {name: field.annotation for name, field in kind.model_fields.items()}
        after = {
            k: from_config_value(item, before.get(k, UNSET), types.get(k))
            for k, item in configured.items()
        }
        unchanged = before and all(item is before.get(k, UNSET) for k, item in after.items())
        return value if unchanged else before | after
    if isinstance(configured, Mapping) and isinstance(value, BaseModel | Mapping):
        known = {str(to_config_value(key)): (key, item) for key, item in dict(value).items()}
        kept = {
            key: from_config_value(configured[k], item)
            for k, (key, item) in known.items()
            if k in configured
        }
        return kept | {key: item for key, item in configured.items() if key not in known}
    if isinstance(configured, list) and isinstance(value, list | tuple):
        return [*map(from_config_value, configured, value, strict=False), *configured[len(value) :]]
    return configured


def copy_field(model: type[BaseModel], name: str) -> Any:
    """Return a resource field with the default and description of the field `name` of `model`."""
    field = model.model_fields[name]
    default = ... if field.is_required() else field.get_default(call_default_factory=True)
    return Field(default=default, description=field.description)
