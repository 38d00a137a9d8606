"""Unpickles a task's operations in a worker."""

import io
import pickle
import sys

from artisan_dagster.artifacts.registry import MODELS
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.worker.task import LoadError


class OperationLoader:
    """Owns the `sys.modules` entries that were pickled by value, until it loads the next task."""

    def __init__(self) -> None:
        self._by_value_modules: list[str] = []

    def load_operations(self, code: bytes) -> list[OperationDefinition]:
        """Unpickle the output of `serialize_operations`, and register its artifact types."""
        while self._by_value_modules:
            sys.modules.pop(self._by_value_modules.pop(), None)
        try:
            unpickler = pickle.Unpickler(file := io.BufferedReader(io.BytesIO(code)))
            operations, models = unpickler.load()
            while file.peek(1):
                module = unpickler.load()
                sys.modules[module.__name__] = module
                self._by_value_modules.append(module.__name__)
        except Exception as error:
            raise LoadError(f"{type(error).__name__}: {error}") from error
        MODELS.update(models)
        return operations  # type: ignore[no-any-return]
