"""This package's uses of pydantic's private interfaces."""

from pydantic import BaseModel


def rebuild_model(model: type[BaseModel]) -> None:
    """Resolve the forward references of `model` without the caller's local variables."""
    model.model_rebuild(raise_errors=False, _types_namespace={})


def accepts_any_key(model: type[BaseModel]) -> bool:
    """Return whether `model` may use keys other than its fields' names and aliases."""
    validators = model.__pydantic_decorators__.model_validators.values()
    rewrites_input = any(validator.info.mode != "after" for validator in validators)
    allows_extra = model.model_config.get("extra") == "allow"
    return rewrites_input or model.__pydantic_root_model__ or allows_extra
