"""Validates the nested values of a metric, a config or metadata: depth, types and keys."""

from collections.abc import Iterator
from typing import Any

from artisan_dagster.core import identity
from artisan_dagster.core.errors import UnstorableValueError

type KeyPath = tuple[Any, ...]

MAX_NESTING_DEPTH = 100
"""Readers recurse once for each level, and must stay far from Python's recursion limit."""


def check_nesting(value: Any, subject: str) -> None:
    """Raise UnstorableValueError if `value` has more than `MAX_NESTING_DEPTH` levels, or contains itself."""
    level = [value]
    for _ in range(MAX_NESTING_DEPTH):
        containers = {
            id(child): child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list | tuple)
        }
        if not (level := list(containers.values())):
            return
    raise UnstorableValueError(
        f"{subject} is nested more than {MAX_NESTING_DEPTH} levels deep. Flatten it, or store it "
        "as data."
    )


def check_encoded_nesting(content: bytes, value: Any, subject: str) -> None:
    """Check `value`, unless its JSON `content` has too few brackets to exceed the limit."""
    if content.count(b"{") + content.count(b"[") > MAX_NESTING_DEPTH:
        check_nesting(value, subject)


def encode_limited_json(value: dict[str, Any], subject: str) -> str:
    """Return `value` as canonical JSON, or raise UnstorableValueError with the path of the invalid key."""
    try:
        text = identity.encode_canonical_json(value)
    except (TypeError, ValueError, RecursionError) as error:
        check_nesting(value, subject)
        problem = next(_find_encoding_errors(value, ()), error)
        raise UnstorableValueError(f"{subject} cannot be stored as JSON: {problem}.") from None
    check_encoded_nesting(text.encode(), value, subject)
    return text


def _format_path(path: KeyPath) -> str:
    return "".join(f"[{key!r}]" for key in path)


def _find_encoding_errors(value: Any, path: KeyPath) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            key_path, first_key = (*path, key), next(iter(value))
            if not isinstance(key, str | int | float | None):
                yield f"the key {_format_path(key_path)} has type {type(key).__name__}, not str"
            elif _get_encoding_error({first_key: None, key: None}):  # Keys are sorted.
                yield (
                    f"the keys {_format_path((*path, first_key))} and {_format_path(key_path)} "
                    "have different types. Use str keys"
                )
            yield from _find_encoding_errors(item, key_path)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _find_encoding_errors(item, (*path, index))
    elif error := _get_encoding_error(value):
        yield f"at {_format_path(path)}, {error}"


def _get_encoding_error(value: Any) -> Exception | None:
    try:
        identity.encode_canonical_json(value)
    except (TypeError, ValueError) as error:
        return error
    return None


def check_dotted_keys(content: bytes, value: dict[str, Any], subject: str) -> None:
    """Raise UnstorableValueError if two keys of `value`, decoded from `content`, flatten to the same key."""
    if content.find(b"{", 1) < 0 or not _has_dotted_key(value):
        return
    paths: dict[str, KeyPath] = {}
    for path in _iter_leaf_paths(value, ()):
        if (other := paths.setdefault(key := ".".join(path), path)) != path:
            raise UnstorableValueError(
                f"{subject} has the key {key!r} twice once nested keys are joined by dots: "
                f"{_format_path(other)} and {_format_path(path)}. Rename one of them."
            )


def _has_dotted_key(value: dict[str, Any]) -> bool:
    return "." in "".join(value) or any(
        _has_dotted_key(item) for item in value.values() if type(item) is dict
    )


def _iter_leaf_paths(value: dict[str, Any], path: KeyPath) -> Iterator[KeyPath]:
    for key, item in value.items():
        if type(item) is dict and item:
            yield from _iter_leaf_paths(item, (*path, key))
        else:
            yield (*path, key)
