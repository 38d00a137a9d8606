"""Copies the operation and its params for each unit."""

import copy
import copyreg
import io
import pickle
from enum import Enum
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from pydantic import BaseModel

from artisan_dagster.fingerprint.random_generators import adapt_generator
from artisan_dagster.operations.operation import OperationDefinition

_IMMUTABLE = (str, bytes, int, float, complex, type(None), Enum, PurePath, type, FunctionType)
_PICKLED_NATIVELY = (type(None), bool, int, float, list, dict, tuple, set, pickle.PickleBuffer)
_MAX_COPIED_LENGTH = 256


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    if isinstance(value, BaseModel) and value.model_config.get("frozen"):
        return all(map(_is_immutable, vars(value).values()))
    return isinstance(value, _IMMUTABLE)


def _is_shared(value: Any) -> bool:
    """Return whether every copy refers to `value` itself: code, a constant, or a handle.

    A random generator is shared too, as it is seeded in place for each unit.
    """
    if type(value) in _PICKLED_NATIVELY:
        return False
    if type(value) in (str, bytes):
        return len(value) > _MAX_COPIED_LENGTH
    if isinstance(value, type | FunctionType | ModuleType | PurePath) or adapt_generator(value):
        return True
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        return not reduce and isinstance(value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str)
    except TypeError, NotImplementedError, pickle.PicklingError:  # A lock, a connection or a file.
        return True


class OperationCopier:
    """Copies `operation`'s fields from a snapshot, which is many times faster than `deepcopy`.

    Private attributes and cached properties pass from each copy to the next, so they can hold a
    loaded model.
    """

    def __init__(self, operation: OperationDefinition) -> None:
        self._latest = operation
        self._fields = {name: vars(operation)[name] for name in type(operation).model_fields}
        self._shared: list[Any] = []
        mutable = {name: value for name, value in self._fields.items() if not _is_immutable(value)}
        pickler = pickle.Pickler(snapshot := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.persistent_id = self._register_shared  # type: ignore[method-assign]
        pickler.dump(mutable)
        self._snapshot = snapshot.getvalue()

    def _register_shared(self, value: Any) -> int | None:
        if not _is_shared(value):
            return None
        self._shared.append(value)
        return len(self._shared) - 1

    def copy_operation(self) -> OperationDefinition:
        unpickler = pickle.Unpickler(io.BytesIO(self._snapshot))
        unpickler.persistent_load = self._shared.__getitem__  # type: ignore[method-assign]
        self._latest = copy.copy(self._latest)
        vars(self._latest).update(self._fields | unpickler.load())
        return self._latest
