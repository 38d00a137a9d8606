"""The private classes and attributes of pydantic that hashing and pickling depend on."""

import dataclasses
from typing import Any, get_type_hints

from pydantic import BaseModel


def _is_private_instance(value: Any, class_name: str) -> bool:
    """Compare by name, so that no private module of pydantic is imported."""
    return type(value).__name__ == class_name and type(value).__module__.startswith("pydantic.")


def read_validated_call(value: Any) -> list[Any] | None:
    """Return the function, hints, config and `validate_return` of a `validate_call` wrapper."""
    if not _is_private_instance(value, "ValidateCallWrapper"):
        return None
    # With empty namespaces a quoted name raises, as the decorator's namespace is not known.
    hints = get_type_hints(value.schema_type, {}, {}, include_extras=True)
    config = sorted(value.config_wrapper.config_dict.items())
    return [value.function, hints, config, value.validate_return]


def read_decorators(model: type[BaseModel]) -> dict[str, Any]:
    """Return the arguments of each validator and serializer decorator, by method name."""
    decorators = model.__pydantic_decorators__
    return {
        name: decorator.info
        for category in dataclasses.fields(decorators)
        for name, decorator in getattr(decorators, category.name).items()
    }


def reduce_private_instance(value: Any) -> tuple[Any, ...] | None:
    """Return the pickle reduction of an object inside a `validate_call` wrapper, or else None."""
    if _is_private_instance(value, "NsResolver"):  # It references all of its module's globals.
        return type(value), ()
    if _is_private_instance(value, "ConfigWrapper"):
        return type(value), (value.config_dict,)
    return None


def clear_parent_namespace(class_attributes: dict[str, Any]) -> None:
    """Drop a model's copy of every local variable of the function that defined it."""
    class_attributes["__pydantic_parent_namespace__"] = None
