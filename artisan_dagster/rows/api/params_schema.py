"""The JSON Schema subset in which operators declare params, and validation against it.

The subset is what the screen can render as a form. Values are validated by a pydantic model built
from the schema, which also defines the operator's Launchpad config.
"""

import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal, NoReturn

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
)

from artisan_dagster.core.errors import format_choices
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.core.redaction import redact_text, register_secrets

Schema = Mapping[str, Any]

_LIMITS = {
    "minimum": "ge",
    "maximum": "le",
    "exclusiveMinimum": "gt",
    "exclusiveMaximum": "lt",
    "multipleOf": "multiple_of",
    "minLength": "min_length",
    "maxLength": "max_length",
    "minItems": "min_length",
    "maxItems": "max_length",
}
_NUMERIC = list(_LIMITS)[:5]
_SCALARS = {"string": str, "integer": int, "number": float, "boolean": bool}

SUBSET: dict[str, Any] = {
    "top_level": ["type", "properties", "required", "additionalProperties", "title", "description"],
    "any_property": ["type", "enum", "const", "default", "title", "description"],
    "extensions": ["x-unit", "x-hint", "x-advanced", "x-widget"],
    "widgets": ["slider", "textarea", "select"],
    "by_type": {
        "string": ["minLength", "maxLength", "pattern"],
        "integer": _NUMERIC,
        "number": _NUMERIC,
        "boolean": [],
        "array": ["items", "minItems", "maxItems", "uniqueItems"],
    },
}


def _raise_schema_error(keyword: str, pointer: str, problem: str) -> NoReturn:
    raise OperatorError(
        "operator_invalid_manifest",
        f"The keyword {keyword!r} at params_schema{pointer} {problem}",
        {"keyword": keyword, "pointer": pointer},
    )


def check_schema(schema: Schema) -> None:
    """Raise if `schema` is outside `SUBSET`, naming the keyword and its JSON pointer."""
    for keyword in schema:
        if keyword not in SUBSET["top_level"]:
            _raise_schema_error(keyword, "", "is outside the supported subset.")
    if schema.get("type") != "object":
        _raise_schema_error("type", "", "must be 'object'.")
    if schema.get("additionalProperties") is not False:
        _raise_schema_error(
            "additionalProperties", "", "must be false, so that unknown params are rejected."
        )
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, Mapping):
        _raise_schema_error("properties", "", "must be an object.")
    for name, property_schema in properties.items():
        if not re.fullmatch(r"[A-Za-z]\w*", str(name), re.ASCII):
            _raise_schema_error(
                "properties", "", f"names {name!r}. Use letters, digits and underscores."
            )
        _check_property(property_schema, f"/properties/{name}", nested=False)
    if not isinstance(required, list) or any(name not in list(properties) for name in required):
        _raise_schema_error("required", "", "must list names from 'properties'.")


def _check_property(property_schema: Any, pointer: str, *, nested: bool) -> None:
    if not isinstance(property_schema, Mapping):
        _raise_schema_error("items" if nested else "properties", pointer, "must hold a schema.")
    json_type = property_schema.get("type")
    types = list(_SCALARS if nested else SUBSET["by_type"])
    if json_type is not None and json_type not in types:
        _raise_schema_error("type", pointer, f"is {json_type!r}, and must be one of {types}.")
    allowed = [
        *SUBSET["any_property"],
        *SUBSET["extensions"],
        *SUBSET["by_type"].get(json_type, ()),
    ]
    for keyword, value in property_schema.items():
        if keyword not in allowed:
            _raise_schema_error(keyword, pointer, "is outside the supported subset.")
        if keyword in _LIMITS and not _is_valid_limit(keyword, value):
            _raise_schema_error(keyword, pointer, f"cannot be {value!r}.")
    values = _get_enum_values(property_schema)
    if values is None and json_type is None:
        _raise_schema_error("type", pointer, "is missing.")
    if values is not None and (
        json_type == "array"
        or not (
            isinstance(values, list) and values and {*map(type, values)} <= {*_SCALARS.values()}
        )
    ):
        _raise_schema_error(
            "const" if "const" in property_schema else "enum", pointer, "must hold scalar values."
        )
    if property_schema.get("x-widget", "select") not in SUBSET["widgets"]:
        _raise_schema_error("x-widget", pointer, f"must be one of {SUBSET['widgets']}.")
    try:
        re.compile(property_schema.get("pattern", ""))
    except (re.error, TypeError) as error:
        _raise_schema_error("pattern", pointer, f"is not a valid regular expression: {error}.")
    if json_type == "array":
        _check_property(property_schema.get("items"), f"{pointer}/items", nested=True)


def _is_valid_limit(keyword: str, value: Any) -> bool:
    if keyword not in _NUMERIC:
        return type(value) is int and value >= 0
    return type(value) in (int, float) and (keyword != "multipleOf" or value > 0)


def _get_enum_values(property_schema: Schema) -> Any:
    return [property_schema["const"]] if "const" in property_schema else property_schema.get("enum")


def _create_validator(predicate: Callable[[Any], Any], message: str) -> AfterValidator:
    def check_value(value: Any) -> Any:
        if not predicate(value):
            raise ValueError(message)
        return value

    return AfterValidator(check_value)


def _coerce_integral_float(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _build_annotation(property_schema: Schema) -> Any:
    if (values := _get_enum_values(property_schema)) is not None:
        return Literal[tuple(values)]
    json_type = property_schema["type"]
    limits: dict[str, Any] = {
        constraint: property_schema[name]
        for name, constraint in _LIMITS.items()
        if name in property_schema
    }
    limits |= {"allow_inf_nan": False} if json_type == "number" else {}
    validators: list[Any] = [Field(**limits)]
    if json_type == "integer":
        validators.append(BeforeValidator(_coerce_integral_float))
    if pattern := property_schema.get("pattern"):
        validators.append(_create_validator(re.compile(pattern).search, f"it must match {pattern}"))
    if property_schema.get("uniqueItems"):
        validators.append(
            _create_validator(
                lambda items: len(set(items)) == len(items), "its items must be unique"
            )
        )
    base = (
        list[_build_annotation(property_schema["items"])]  # type: ignore[misc]
        if json_type == "array"
        else _SCALARS[json_type]
    )
    return Annotated[base, *validators]


def build_params_model(schema: Schema, values: Mapping[str, Any] | None = None) -> type[BaseModel]:
    """Return a pydantic model for `schema`. `values` override the schema's defaults."""
    return _build_cached_model(json.dumps([schema, dict(values or {})]))


@lru_cache(maxsize=512)
def _build_cached_model(schema_json: str) -> type[BaseModel]:
    schema, values = json.loads(schema_json)
    fields: dict[str, Any] = {}
    for name, property_schema in schema.get("properties", {}).items():
        annotation, default = (
            _build_annotation(property_schema),
            values.get(name, property_schema.get("default", ...)),
        )
        if name not in schema.get("required", ()) and property_schema.get("default") is None:
            annotation, default = annotation | None, values.get(name)
        text = property_schema.get("description") or property_schema.get("title")
        field_name = f"{name}_" if hasattr(BaseModel, name) else name
        alias = {"alias": name} if field_name != name else {}
        fields[field_name] = annotation, Field(default, description=text, **alias)
    config = ConfigDict(extra="forbid", strict=True, validate_default=True, protected_namespaces=())
    return create_model("Params", __config__=config, **fields)


def dump_params(params: BaseModel) -> dict[str, Any]:
    """Return the dict that an operator receives. A param with no value or default is omitted."""
    return params.model_dump(by_alias=True, exclude_none=True)


def find_param_errors(schema: Schema, params: Any) -> list[dict[str, str]]:
    """Return each validation error of `params` as a JSON `pointer` and a `message`."""
    try:
        build_params_model(schema).model_validate(params)
    except ValidationError as validation_error:
        register_secrets(params)
        return [_format_validation_error(error, schema) for error in validation_error.errors()]
    return []


def _format_validation_error(error: Any, schema: Schema) -> dict[str, str]:
    parts = (str(part).replace("~", "~0").replace("/", "~1") for part in error["loc"])
    if error["type"] == "extra_forbidden":
        message = f"There is no such param. {format_choices(error['loc'][0], schema.get('properties', ()))}"
    elif error["type"] == "missing":
        message = "This param is required."
    else:
        message = f"{error['msg']}, got {ascii(error['input'])[:200]}."
    return {"pointer": "".join(f"/{part}" for part in parts), "message": redact_text(message)}
