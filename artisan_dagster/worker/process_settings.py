"""Process-wide settings that an operation's result depends on, such as the decimal context."""

import csv
import os
import sys
import time
from collections.abc import Callable, Collection, Mapping
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import Any

_DECIMAL_DEFAULTS = {
    "prec": 28,
    "rounding": "ROUND_HALF_EVEN",
    "Emin": -999999,
    "Emax": 999999,
    "capitals": 1,
    "clamp": 0,
    "traps": ["DivisionByZero", "InvalidOperation", "Overflow"],
}
_LOCALE_CATEGORIES = ("LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME")

_LIMITS: dict[str, tuple[Callable[[], int], Callable[[int], object]]] = {
    "recursion": (sys.getrecursionlimit, sys.setrecursionlimit),
    "int digits": (sys.get_int_max_str_digits, sys.set_int_max_str_digits),
    "csv field size": (csv.field_size_limit, csv.field_size_limit),
}
"""These only affect whether a unit fails. Failures are not cached, so no cache key has them."""


@dataclass
class _Setting:
    """`read` and `write` take the imported module. A `default` of None is a new context's value."""

    module_name: str
    read: Callable[[ModuleType], Any]
    write: Callable[[ModuleType, Any], object]
    default: Any = None

    @cached_property
    def module(self) -> ModuleType:
        return import_module(self.module_name)  # Waits if another thread is still importing it.

    @cached_property
    def default_value(self) -> Any:
        return Context().run(self.read, self.module) if self.default is None else self.default


def _read_decimal(decimal: ModuleType) -> dict[str, Any]:
    context = decimal.getcontext()
    traps = sorted(signal.__name__ for signal, enabled in context.traps.items() if enabled)
    return {name: getattr(context, name) for name in _DECIMAL_DEFAULTS} | {"traps": traps}


def _write_decimal(decimal: ModuleType, value: dict[str, Any]) -> None:
    traps = [getattr(decimal, name) for name in value["traps"]]
    decimal.setcontext(decimal.Context(**value | {"traps": traps}))


def _read_locale(locale: ModuleType) -> dict[str, str]:
    return {name: locale.setlocale(getattr(locale, name)) for name in _LOCALE_CATEGORIES}


def _write_locale(locale: ModuleType, value: dict[str, str]) -> None:
    for name, locale_name in value.items():
        locale.setlocale(getattr(locale, name), locale_name)


def _write_time_zone(_: ModuleType, value: str) -> None:
    os.environ["TZ"] = value
    if not value:
        del os.environ["TZ"]
    time.tzset()


_PRINT_OPTIONS = "numpy print options"
_SETTINGS = {
    "decimal context": _Setting("decimal", _read_decimal, _write_decimal, _DECIMAL_DEFAULTS),
    "locale": _Setting(
        "locale", _read_locale, _write_locale, dict.fromkeys(_LOCALE_CATEGORIES, "C")
    ),
    "time zone": _Setting("time", lambda _: os.environ.get("TZ", ""), _write_time_zone, ""),
    "numpy error handling": _Setting(
        "numpy", lambda numpy: numpy.geterr(), lambda numpy, value: numpy.seterr(**value)
    ),
    _PRINT_OPTIONS: _Setting(
        "numpy",
        lambda numpy: numpy.get_printoptions(),
        lambda numpy, value: numpy.set_printoptions(**value),
    ),
    "mpmath precision": _Setting(
        "mpmath",
        lambda mpmath: mpmath.mp.prec,
        lambda mpmath, value: setattr(mpmath.mp, "prec", value),
        53,
    ),
    "torch default dtype": _Setting(
        "torch",
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, value: torch.set_default_dtype(getattr(torch, value)),
        "float32",
    ),
}


def read_settings() -> dict[str, Any]:
    """Return the settings that differ from their defaults, by label."""
    return {
        label: value
        for label, setting in _SETTINGS.items()
        if setting.module_name in sys.modules
        and (value := setting.read(setting.module)) != setting.default_value
    }


def select_settings(values: Mapping[str, Any], libraries: Collection[str] | None) -> dict[str, Any]:
    """Return those of `values` that apply to code which uses `libraries` (None if unknown).

    Notebooks set NumPy's print options for display, which must not recompute unrelated steps.
    """
    uses_numpy = libraries is None or "numpy" in libraries
    return {label: v for label, v in values.items() if uses_numpy or label != _PRINT_OPTIONS}


def apply_settings(values: Mapping[str, Any]) -> None:
    """Set each setting to its entry in `values`, or else to its default."""
    for label, setting in _SETTINGS.items():
        if label in values or setting.module_name in sys.modules:
            value = values[label] if label in values else setting.default_value
            if setting.read(setting.module) != value:
                setting.write(setting.module, value)


def snapshot_context() -> Context:
    """Copy this thread's context variables, for a thread that must use its current settings."""
    context = copy_context()
    if decimal := sys.modules.get("decimal"):  # Its context is mutable.
        context.run(decimal.setcontext, decimal.getcontext().copy())
    return context


def read_limits() -> dict[str, int]:
    return {label: read() for label, (read, _) in _LIMITS.items()}


def apply_limits(values: Mapping[str, int]) -> None:
    """Raise each limit to its entry in `values`, where 0 means no limit."""
    for label, (read, write) in _LIMITS.items():
        if values[label] == 0 or 0 < read() < values[label]:
            write(values[label])
