"""Converts a row's values to the objects that a template receives. Runs in the engine.

The library round-trips a row through JSON, which rounds decimals, and renders null as `None`.
"""

from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

from jinja2 import Undefined


class Null(Undefined):
    """A null at any depth. It renders as empty, equals `none`, and raises in arithmetic."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, Undefined)

    def __hash__(self) -> int:
        return hash(None)

    def __repr__(self) -> str:
        return "None"


class _DecimalFloat(float):
    """A decimal that renders with all its digits, and behaves as a float in arithmetic."""

    def __init__(self, exact: Decimal) -> None:
        self._text = f"{exact:f}"

    def __repr__(self) -> str:
        return self._text


def to_template_value(value: Any, name: str = "a value") -> Any:
    """Convert `value` for use in a template. `name` identifies it in an error about a null."""
    match value:
        case None:
            return Null(f"{name} is null")
        case dict():
            return {key: to_template_value(item, key) for key, item in value.items()}
        case list() | tuple():
            return [to_template_value(item, f"{name}[{index}]") for index, item in enumerate(value)]
        case Decimal():
            return _DecimalFloat(value) if "." in f"{value:f}" else int(value)
        case date() | time():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case bytes():
            return value.decode(errors="replace")
    return value


def to_json_value(value: Any) -> Any:
    """Reverse `to_template_value`, as far as the library's `jsonpath` filter requires."""
    match value:
        case Undefined():
            return None
        case dict():
            return {key: to_json_value(item) for key, item in value.items()}
        case list():
            return list(map(to_json_value, value))
    return value
