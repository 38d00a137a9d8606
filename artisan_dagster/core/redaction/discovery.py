"""Finds the secret values in an object graph, by type, name and position."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from artisan_dagster.core.pydantic_internals import get_private_attributes
from artisan_dagster.core.redaction.names import (
    get_child_names,
    is_secret_name,
    is_secret_value,
    looks_generated,
)
from artisan_dagster.core.redaction.positions import find_embedded_secrets

SECRET_TYPES = (SecretStr, SecretBytes, Secret)


def reveal_secret(value: Any) -> Any:
    """Return the value inside a pydantic secret, and any other value unchanged."""
    if isinstance(value, SecretBytes):
        return os.fsdecode(value.get_secret_value())
    return value.get_secret_value() if isinstance(value, SECRET_TYPES) else value


def _find_string_secrets(name: str, text: str) -> Iterator[str]:
    if is_secret_value(name, text):
        yield re.sub(r"(?i)^(?:Bearer|Basic|Token) ", "", text.strip())
        yield from (line for line in text.splitlines() if looks_generated(line))
    if name.lower().endswith("proxy") and "://" not in text:
        text = f"http://{text}"
    for start, end in find_embedded_secrets(text):
        yield from (text[start:end], unquote(text[start:end]))


def is_url_type(annotation: object) -> bool:
    """Return whether `annotation` is one of pydantic's URL or DSN classes."""
    modules = (base.__module__ for base in getattr(annotation, "__mro__", ()))
    return any(module.startswith("pydantic") for module in modules) and (
        hasattr(annotation, "unicode_string")
    )


def _get_attributes(value: Any) -> Mapping[str, Any]:
    if isinstance(value, BaseModel):
        return dict(value) | get_private_attributes(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    # Any other object, such as an API client, may reference the whole heap.
    attributes = getattr(value, "__dict__", {}).items()
    return {name: item for name, item in attributes if isinstance(item, (str, *SECRET_TYPES))}


def find_secrets(root: Any) -> Iterator[str]:
    stack, visited = [("", root)], {}
    while stack:
        name, value = stack.pop()
        if isinstance(value, str):
            yield from _find_string_secrets(name, value)
        elif value is None or isinstance(value, int | float | type):
            yield from [str(value)] if name and is_secret_value(name, value) else ()
        elif isinstance(value, SECRET_TYPES):
            stack.append(("password", value.get_secret_value()))
        elif isinstance(value, bytes):
            if is_secret_name(name):
                stack += [(name, value.decode(errors="surrogateescape")), (name, value.hex())]
        elif is_url_type(type(value)):
            stack.append((name, str(value)))
        elif (name, id(value)) not in visited:
            visited[name, id(value)] = value  # The reference keeps the id from being reused.
            if isinstance(value, tuple) and hasattr(value, "_asdict"):
                value = value._asdict()
            elif not isinstance(value, Mapping | list | tuple | set | frozenset):
                value = _get_attributes(value)
            items = value.values() if isinstance(value, Mapping) else value
            if not contains_only_numbers(items):
                stack += zip(get_child_names(name, value), items, strict=True)


def contains_only_numbers(items: Iterable[Any]) -> bool:
    return isinstance(items, list | tuple) and set(map(type, items)) <= {int, float}
