"""Validates a caller's params and settings, and builds an instance of a definition from them."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, get_origin

from pydantic import BaseModel, SecretStr, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from artisan_dagster.core.errors import InputError, format_choices
from artisan_dagster.core.redaction import (
    MASK,
    SECRET_TYPES,
    is_secret_name,
    is_url_type,
    redact_text,
    redact_value,
    register_secrets,
)
from artisan_dagster.operations.annotations import complete_model, iter_nested_hints
from artisan_dagster.operations.definition import SETTINGS, Definition
from artisan_dagster.operations.pydantic_internals import accepts_any_key

Patch = Mapping[str, Any] | BaseModel | None


def _find_models(annotation: Any) -> list[type[BaseModel]]:
    kinds = (hint for hint in iter_nested_hints(annotation) if isinstance(hint, type))
    return [complete_model(kind) for kind in dict.fromkeys(kinds) if issubclass(kind, BaseModel)]


def _has_mapping(annotation: Any) -> bool:
    origins = map(get_origin, iter_nested_hints(annotation))
    return any(isinstance(origin, type) and issubclass(origin, Mapping) for origin in origins)


def get_params_model(definition: type[Definition]) -> type[BaseModel] | None:
    """Return the model of the field `params`, if there is one."""
    field = complete_model(definition).model_fields.get("params")
    return next(iter(_find_models(field.annotation)), None) if field else None


def _get_plain_fields(definition: type[Definition]) -> dict[str, FieldInfo]:
    excluded = {*SETTINGS, *(["params"] if get_params_model(definition) else [])}
    return {name: field for name, field in definition.model_fields.items() if name not in excluded}


def get_param_fields(definition: type[Definition]) -> dict[str, FieldInfo]:
    """Return the field of every param, whether it is nested or a plain field."""
    model = get_params_model(definition)
    return _get_plain_fields(definition) | (model.model_fields if model else {})


def get_param_values(instance: Definition) -> dict[str, Any]:
    """Return every param's value, by the name that a caller uses."""
    values = {name: getattr(instance, name) for name in _get_plain_fields(type(instance))}
    if get_params_model(type(instance)):
        for name, value in getattr(instance, "params", None) or ():
            values[f"params.{name}" if name in values else name] = value
    return values


def to_display_json(value: Any) -> Any:
    """Convert `value` to JSON types for display, with secrets masked."""
    try:
        return redact_value(to_jsonable_python(value, fallback=_describe_value, bytes_mode="hex"))
    except ValueError:  # A circular reference.
        return _describe_value(value)


def _describe_value(value: Any) -> str:
    return str(getattr(value, "__qualname__", None) or redact_text(repr(value))[:200])


def _get_accepted_keys(fields: Mapping[str, FieldInfo]) -> set[str]:
    names = set(fields)
    for field in fields.values():
        alias = field.validation_alias
        for choice in getattr(alias, "choices", [alias]):
            names.add(getattr(choice, "path", [choice])[0])
    return names


def get_field_default(definition: type[Definition], name: str) -> Any:
    """Return the default of the field `name`, or None if it is required."""
    field = definition.model_fields[name]
    return None if field.is_required() else field.get_default(call_default_factory=True)


def _check_keys(candidate: Any, annotation: Any, location: str) -> None:
    """Raise InputError for a key that no model declares, which pydantic would silently drop."""
    models = _find_models(annotation)
    if not models or any(map(accepts_any_key, models)):
        return
    if isinstance(candidate, list | tuple):
        for index, item in enumerate(candidate):
            _check_keys(item, annotation, f"{location}[{index}]")
    elif isinstance(candidate, Mapping):
        fields = {name: field for model in models for name, field in model.model_fields.items()}
        holds_models = _has_mapping(annotation)
        for key, value in candidate.items():
            if holds_models:
                _check_keys(value, models[0] if len(models) == 1 else None, f"{location}.{key}")
            elif key in fields:
                _check_keys(value, fields[key].annotation, f"{location}.{key}")
            elif key not in _get_accepted_keys(fields):
                raise InputError(f"{location} has no key {key!r}. {format_choices(key, fields)}")


def copy_param(value: Any) -> Any:
    """Deep-copy a param, so that the caller and the operation cannot mutate each other's value."""
    try:
        return deepcopy(value)
    except TypeError, RecursionError:  # Such as a lock. Serialization reports a clearer error.
        return value


def as_dict(patch: Patch, label: str) -> dict[str, Any]:
    """Return the explicitly set values of a dict or a model. `label` names it in errors."""
    if isinstance(patch, BaseModel):
        return {name: value for name, value in patch if name in patch.model_fields_set}
    if patch is not None and not isinstance(patch, Mapping):
        raise InputError(f"{label} must be a dict, not {type(patch).__name__}.")
    return dict(patch or {})


def instantiate_definition[D: Definition](
    definition: type[D], params: Patch = None, **settings: Patch
) -> D:
    """Build an operation or composite. Params and settings patch the class's own defaults."""
    provided = {key: copy_param(value) for key, value in as_dict(params, "params").items()}
    plain = _get_plain_fields(definition)
    model, param_fields_by_name = get_params_model(definition), get_param_fields(definition)
    for key, value in provided.items():
        if key in param_fields_by_name:
            _check_keys(value, param_fields_by_name[key].annotation, f"params.{key}")
        elif key not in _get_accepted_keys(param_fields_by_name) and not (
            model and accepts_any_key(model)
        ):
            raise InputError(
                f"{definition.name} has no param {key!r}. {format_choices(key, param_fields_by_name)}"
            )

    nested = _get_accepted_keys(model.model_fields) if model else set()
    values = {
        key: provided.pop(key)
        for key in list(provided)
        if key in _get_accepted_keys(plain) - nested
    }
    patches = {name: as_dict(patch, name) for name, patch in settings.items()}
    for name, patch in patches.items():
        _check_keys(patch, definition.model_fields[name].annotation, name)
    if model:
        patches["params"] = provided
    for name, patch in patches.items():
        default = get_field_default(definition, name)
        if patch or default is None:
            values[name] = as_dict(default, name) | patch
    try:
        instance = definition.model_validate(values, by_alias=True, by_name=True)
    except ValidationError as error:
        register_secrets(values)
        problems = "; ".join(
            _format_validation_error(detail, definition) for detail in error.errors()
        )
        raise InputError(f"Invalid value for {definition.name}. {problems}.") from None
    register_secrets(instance)
    return instance


def _get_annotations(model: type[BaseModel], location: Sequence[Any]) -> list[Any]:
    """Return the annotations of the innermost fields on a validation error's `location`."""
    annotations: list[Any] = [model]
    for name in location:
        fields = [
            item for a in annotations for m in _find_models(a) for item in m.model_fields.items()
        ]
        matches = [
            field.annotation for key, field in fields if name in _get_accepted_keys({key: field})
        ]
        annotations = matches or annotations
    return annotations


def _declares_secret(annotation: Any, ancestors: tuple[Any, ...] = ()) -> bool:
    """Return whether `annotation`, or a field of a model in it, has a secret type."""
    kinds = (get_origin(hint) or hint for hint in iter_nested_hints(annotation))
    return any(isinstance(kind, type) and issubclass(kind, SECRET_TYPES) for kind in kinds) or any(
        _declares_secret(field.annotation, (*ancestors, model))
        for model in _find_models(annotation)
        if model not in ancestors
        for field in model.model_fields.values()
    )


def _describe_rejected_input(error: Any, definition: type[Definition]) -> str:
    """Quote the value that failed validation, unless it may be a secret."""
    value, annotations = error["input"], _get_annotations(definition, error["loc"])
    if any(map(_declares_secret, annotations)) and not isinstance(value, bool | None):
        if isinstance(value, str):  # A validator's own message may quote it.
            register_secrets(SecretStr(value))
        return MASK
    is_url = any(is_url_type(hint) for a in annotations for hint in iter_nested_hints(a))
    if is_url and "@" in str(value):  # The password of a malformed URL cannot be located.
        return f"{MASK}@{redact_text(str(value).rpartition('@')[2])}"
    name = next((part for part in reversed(error["loc"]) if is_secret_name(str(part))), "")
    is_number = type(value) in (int, float)
    return MASK if name and is_number else _describe_value(redact_value(value, name))


def _format_validation_error(error: Any, definition: type[Definition]) -> str:
    if not error["loc"] and isinstance(cause := error.get("ctx", {}).get("error"), InputError):
        return str(cause).removesuffix(".")
    rejected_input = (
        "" if error["type"] == "missing" else f", got {_describe_rejected_input(error, definition)}"
    )
    return f"{'.'.join(map(str, error['loc']))}: {error['msg']}{rejected_input}"
