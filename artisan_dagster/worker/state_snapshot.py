"""Undoes an operation's writes to the globals, attributes and containers that its code reaches.

A worker that may hold a file's earlier content is restarted. The caller's process cannot be, so the
in-process backend restores a snapshot instead. Snapshots hold references and copy no values.
"""

import operator
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import PurePath
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from artisan_dagster.fingerprint.bytecode import read_code
from artisan_dagster.fingerprint.libraries import get_library_version
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.worker.task import inspect_operation

_MAPPINGS = (dict, WeakKeyDictionary, WeakValueDictionary)
_LIVE_MODULES = (
    *("threading.", "queue.", "asyncio.", "concurrent.", "multiprocessing.", "logging.", "os."),
    *("_io.", "artisan_dagster.pipeline.", "artisan_dagster.store.", "artisan_dagster.storage."),
)
"""Other threads use instances of these modules' classes, so restoring one could corrupt it."""

_UNSET = object()


class StateSnapshot:
    """The mutable state that `operations` reach. `restorers` has one entry for each location."""

    def __init__(self, operations: Sequence[OperationDefinition]) -> None:
        self.restorers: dict[tuple[int, str], Callable[[], None]] = {}
        self._caches = [
            cache
            for each in operations
            for cache in inspect_operation(each, self._visit_value).caches
        ]

    def clear_caches(self) -> None:
        for function in self._caches:
            function.cache_clear()

    def restore_state(self) -> None:
        for restore in self.restorers.values():
            restore()
        self.clear_caches()  # A cached function may have initialized a global that is now reset.

    def _visit_value(self, value: Any) -> bool:
        """Save the state of `value`. Return whether to visit the values that it refers to."""
        if isinstance(value, FunctionType):
            if get_library_version(value.__globals__.get("__name__") or "__main__") is None:
                self._save_function(value)
        elif isinstance(value, type | ModuleType):
            module = value.__module__ if isinstance(value, type) else value.__name__
            if get_library_version(module) is None:
                self._save_state(value, "", _restore_namespace, _read_namespace)
        elif value is sys.modules or isinstance(value, PurePath) or _is_live(type(value)):
            return False
        elif type(value).__module__ != "typing":  # Unrelated operations share its cached hints.
            self._save_instance(value)
        return True

    def _save_state(
        self, owner: Any, name: str, restore: Callable[[Any, Any], None], read: Callable[[Any], Any]
    ) -> None:
        if (id(owner), name) not in self.restorers:  # The entry keeps `owner`, and its id, alive.
            self.restorers[id(owner), name] = partial(restore, owner, read(owner))

    def _save_function(self, function: FunctionType) -> None:
        """Save only the variables that it assigns: the caller's thread may rebind the others."""
        code = read_code(function.__code__)
        self._save_state(vars(function), "", _restore_mapping, _read_mapping)
        for name in code.assigned_globals:
            read = operator.methodcaller("get", name, _UNSET)
            self._save_state(function.__globals__, name, partial(_restore_global, name), read)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if name in code.assigned_nonlocals:
                self._save_attribute(cell, "cell_contents", vars(type(cell))["cell_contents"])

    def _save_instance(self, value: Any) -> None:
        if isinstance(value, _MAPPINGS):
            self._save_state(value, "", _restore_mapping, _read_mapping)
        elif isinstance(value, list | set | deque):
            self._save_state(value, "", _restore_collection, list)
        if type(value).__dictoffset__ or isinstance(value, threading.local):
            self._save_state(vars(value), "", _restore_mapping, _read_mapping)
        for cls in type(value).__mro__:
            for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
                if isinstance(slot, MemberDescriptorType):
                    self._save_attribute(value, name, slot)

    def _save_attribute(self, owner: Any, name: str, descriptor: Any) -> None:
        read = partial(_read_attribute, descriptor)
        self._save_state(owner, name, partial(_restore_attribute, descriptor), read)


class SnapshotRegistry:
    """Serializes the steps of one process whose snapshots overlap. Other steps run concurrently.

    Otherwise one step would save, and later restore, the model that another has loaded.
    """

    def __init__(self) -> None:
        self._thread_ids: dict[StateSnapshot, int] = {}
        self._released = threading.Condition()

    @contextmanager
    def preserve_state(self, operations: Sequence[OperationDefinition]) -> Iterator[None]:
        """Clear the `functools.cache`s that `operations` reach, and restore their state on exit."""
        with self._released:
            while self._overlaps_other_thread(snapshot := StateSnapshot(operations)):
                self._released.wait()
            self._thread_ids[snapshot] = threading.get_ident()
        try:
            snapshot.clear_caches()
            yield
        finally:
            with self._released:
                del self._thread_ids[snapshot]
                self._released.notify_all()
                snapshot.restore_state()

    def _overlaps_other_thread(self, snapshot: StateSnapshot) -> bool:
        return any(
            thread_id != threading.get_ident()
            and not active.restorers.keys().isdisjoint(snapshot.restorers)
            for active, thread_id in self._thread_ids.items()
        )


def _is_live(cls: type) -> bool:
    return any(f"{base.__module__}.".startswith(_LIVE_MODULES) for base in cls.__mro__)


def _are_identical(current: Collection[Any], saved: Collection[Any]) -> bool:
    return len(current) == len(saved) and all(map(operator.is_, current, saved, strict=True))


def _read_mapping(mapping: Mapping[Any, Any]) -> list[Any]:
    """Return the keys and values, alternating."""
    return list(chain.from_iterable(mapping.items()))


def _restore_mapping(mapping: Any, saved: list[Any]) -> None:
    if not _are_identical(_read_mapping(mapping), saved):
        mapping.clear()
        mapping.update(dict(zip(saved[::2], saved[1::2], strict=True)))


def _restore_collection(collection: Any, saved: list[Any]) -> None:
    if not _are_identical(collection, saved):
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(saved)


def _restore_global(name: str, namespace: dict[str, Any], saved: Any) -> None:
    if saved is _UNSET:
        namespace.pop(name, None)
    else:
        namespace[name] = saved


def _read_attribute(descriptor: Any, owner: Any) -> Any:
    with suppress(AttributeError, ValueError):  # An empty slot or cell.
        return descriptor.__get__(owner)
    return _UNSET


def _restore_attribute(descriptor: Any, owner: Any, saved: Any) -> None:
    if _read_attribute(descriptor, owner) is saved:
        return
    if saved is _UNSET:
        descriptor.__delete__(owner)
    else:
        descriptor.__set__(owner, saved)


def _read_namespace(owner: type | ModuleType) -> dict[str, Any]:
    """Return the attributes, without the dunders and submodules that Python and libraries set."""
    return {
        name: value
        for name, value in vars(owner).items()
        if not (name.startswith("__") or isinstance(value, ModuleType))
    }


def _restore_namespace(owner: type | ModuleType, saved: dict[str, Any]) -> None:
    current = _read_namespace(owner)
    for name in current.keys() - saved.keys():
        delattr(owner, name)
    for name, value in saved.items():
        if current.get(name, _UNSET) is not value:
            setattr(owner, name, value)
