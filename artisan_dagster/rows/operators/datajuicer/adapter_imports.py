"""Imports one Data-Juicer operator, without the hundreds of others and their dependencies.

No operator code is replaced. Tests compare each operator with a normally imported one.
"""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any, NoReturn

_STUBBED_PACKAGES = (
    "datasets",
    "pandas",
    "aiohttp",
    "httpx",
    "wget",
    "PIL",
    "ray",
    "multiprocess",
    "torch",
)
"""Imported for media, files, models and clusters. The text operators never call them."""

_EAGER_PACKAGES = ("ops", "ops.filter", "ops.mapper", "ops.deduplicator", "core", "core.data")
"""Packages whose `__init__` imports all their submodules."""


def _raise_import_error(dependency: object, *_: object, **__: object) -> NoReturn:
    raise ImportError(
        f"The operator needs {dependency}, which the engine does not load or install."
    )


class _StubModule(ModuleType):
    """A module whose attributes can be imported, and raise ImportError when called."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(f"{self.__name__}.{name}", (), {"__new__": _raise_import_error})


class _StubFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    blocked_modules: tuple[str, ...] = ()

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name in self.blocked_modules:
            _raise_import_error(name)
        is_stubbed = name.partition(".")[0] in _STUBBED_PACKAGES
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_stubbed else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _StubModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install_import_hooks() -> None:
    sys.meta_path.insert(0, finder := _StubFinder())
    # The library has no setting that disables the installation of missing packages.
    loader = importlib.import_module("data_juicer.utils.lazy_loader").LazyLoader
    loader._install_package = staticmethod(_raise_import_error)
    for name in _EAGER_PACKAGES:
        spec = importlib.util.find_spec(f"data_juicer.{name}")
        assert spec
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # This wrapper supports dotted column paths. The adapter's column is always "text".
    vars(sys.modules["data_juicer.core.data"])["wrap_func_with_nested_access"] = lambda f: f
    importlib.import_module("data_juicer.ops.base_op")
    # pyarrow would mistake the stub for the real pandas.
    finder.blocked_modules = ("pandas",)
    del sys.modules["pandas"]


def import_operator_class(name: str) -> Any:
    importlib.import_module(f"data_juicer.ops.{name.rpartition('_')[2]}.{name}")
    return sys.modules["data_juicer.ops.base_op"].OPERATORS.modules[name]
