"""Pickles operations, so that a worker runs the code that this process has loaded."""

import dataclasses
import functools
import importlib.util
import io
import pkgutil
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from artisan_dagster.artifacts.registry import BUILTIN_TYPES, MODELS
from artisan_dagster.fingerprint.annotation_serialization import (
    HintReducer,
    copy_with_forward_references,
)
from artisan_dagster.fingerprint.bytecode import read_code
from artisan_dagster.fingerprint.cloudpickle_internals import correct_reduction
from artisan_dagster.fingerprint.libraries import find_exported_method
from artisan_dagster.fingerprint.pydantic_internals import reduce_private_instance
from artisan_dagster.fingerprint.stdlib_internals import is_lru_cache
from artisan_dagster.fingerprint.unpickling import create_cache, create_lock
from artisan_dagster.operations.operation import OperationDefinition

_REGISTRY_LOCK = threading.Lock()  # Guards cloudpickle's process-wide by-value registry.
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_IMPORT_STATE = ("__builtins__", "__loader__", "__spec__")


def _iter_local_imports(function: FunctionType) -> Iterator[str]:
    """Yield the modules, and their packages, that statements inside `function` may import."""
    for source, _ in read_code(function.__code__).imports:
        relative = "." * source.level + source.module
        name = importlib.util.resolve_name(relative, function.__globals__.get("__package__"))
        parts = [*name.split("."), source.name or ""]
        yield from (".".join(parts[: end + 1]) for end in range(len(parts)))


def serialize_operations(
    operations: list[OperationDefinition], types: Iterable[str], by_value: Iterable[str]
) -> bytes:
    """Pickle operations for a worker.

    Code is pickled by reference, except that of `__main__` and of the modules in `by_value`. Those
    of the latter that are imported inside functions follow as separate pickles.
    """

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            if is_lru_cache(obj) and obj.__module__ in unimportable:
                return create_cache, (obj.__wrapped__, obj.cache_parameters())
            if type(obj) in _LOCKS:
                return create_lock, (type(obj) is _LOCKS[1],)
            if type(obj) in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
                return type(obj), (dict(obj),)
            if type(obj) is threading.local:
                return threading.local, ()
            if obj is sys.stdout or obj is sys.stderr:  # A notebook's streams cannot be pickled.
                return pkgutil.resolve_name, ("sys:stdout" if obj is sys.stdout else "sys:stderr",)
            if obj is dataclasses.MISSING:  # A copy would be treated as a field's default.
                return pkgutil.resolve_name, ("dataclasses:MISSING",)
            if type(obj) is functools.partialmethod:
                return functools.partialmethod, (obj.func,), vars(obj)
            if reduction := reduce_private_instance(obj):
                return reduction
            if exported := find_exported_method(obj):
                return pkgutil.resolve_name, (":".join(exported),)
            if isinstance(obj, ModuleType) and obj.__name__ in by_value_modules:
                state = {
                    name: item for name, item in vars(obj).items() if name not in _IMPORT_STATE
                }
                return ModuleType, (obj.__name__,), state  # As state, since modules form cycles.
            if isinstance(obj, ModuleType) and type(obj) is not ModuleType:  # Such as mpmath.
                return importlib.import_module, (obj.__name__,)
            if by_value_modules and type(obj) is FunctionType and obj.__module__ in unimportable:
                local_imports = by_value_modules.intersection(_iter_local_imports(obj))
                imported.extend(local_imports.difference(imported))
            if hint := reduce_hint(obj):
                return hint
            try:
                reduced = super().reducer_override(obj)
            except NameError, AttributeError:  # Cloudpickle evaluates a function's annotations.
                if not isinstance(obj, FunctionType):
                    raise
                reduced = super().reducer_override(copy_with_forward_references(obj))
            correct_reduction(obj, reduced)
            return reduced

    unimportable = {"__main__", *by_value}
    reduce_hint = HintReducer(unimportable)
    by_value_modules = (unimportable - {"__main__"}) & sys.modules.keys()
    imported: list[str] = []
    models = {key: MODELS[key] for key in types if key in MODELS and key not in BUILTIN_TYPES}
    buffer = io.BytesIO()
    with _REGISTRY_LOCK:
        registered = cloudpickle.list_registry_pickle_by_value()
        modules = [sys.modules[name] for name in unimportable - registered if name in sys.modules]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            pickler = Pickler(buffer)
            pickler.dump((operations, models))
            for name in imported:  # Pickling a module may append to the list.
                pickler.dump(sys.modules[name])
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue()
