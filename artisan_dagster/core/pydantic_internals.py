"""The only access to the instance slots of pydantic models."""

from typing import Any

from pydantic import BaseModel

_set_slot = object.__setattr__


def construct_unvalidated[M: BaseModel](
    model: type[M], values: dict[str, Any], fields_set: set[str]
) -> M:
    """Create a `model` from `values`, which has every field. Faster than `model_construct`."""
    instance = object.__new__(model)
    _set_slot(instance, "__dict__", values)
    _set_slot(instance, "__pydantic_fields_set__", fields_set)
    _set_slot(instance, "__pydantic_extra__", None)
    _set_slot(instance, "__pydantic_private__", None)
    return instance


def get_private_attributes(instance: BaseModel) -> dict[str, Any]:
    return instance.__pydantic_private__ or {}
