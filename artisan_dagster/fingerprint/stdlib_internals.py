"""The undocumented details of the standard library that hashing and pickling depend on."""

import dis
import functools
from types import CodeType, FunctionType
from typing import Any

GENERATED_CLASS_ATTRIBUTES = frozenset({"_abc_impl", "_is_protocol", "_field_defaults"})
"""Set on the user's classes by `abc`, `typing.Protocol` and `namedtuple`."""

_LRU_CACHE_TYPE = type(functools.cache(len))


def is_lru_cache(value: Any) -> bool:
    return isinstance(value, _LRU_CACHE_TYPE)


def is_singledispatch(function: FunctionType) -> bool:
    qualified_name = function.__code__.co_qualname
    return qualified_name.startswith("singledispatch.") and hasattr(function, "registry")


def is_field_descriptor(value: Any) -> bool:
    """Return whether `value` is the descriptor of a slot or of a named tuple's field."""
    return type(value).__name__ in ("member_descriptor", "_tuplegetter")


def list_exception_handlers(code: CodeType) -> list[tuple[int, int, int, int]]:
    """Return the start, end and target offsets and the stack depth of each exception handler."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return [(entry.start, entry.end, entry.target, entry.depth) for entry in entries]


def remove_annotations_cache(class_attributes: dict[str, Any]) -> None:
    class_attributes.pop("__annotations_cache__", None)
