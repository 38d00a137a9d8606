"""Fingerprints an operation's loaded code, and all the user code that it references.

Each function, class and constant is a part with its own digest, so that a cache miss can name what
changed. Parts refer to each other by unqualified name, so a file has the same fingerprint whether
it is run as a script or imported.
"""

import builtins
import copyreg
import dataclasses
import functools
import importlib
import importlib.util
import io
import logging
import os
import sys
import threading
import weakref
from annotationlib import ForwardRef
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from pathlib import PurePath
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NewType, TypeAliasType, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from artisan_dagster.artifacts.registry import BUILTIN_TYPES, MODELS
from artisan_dagster.core import identity
from artisan_dagster.fingerprint.bytecode import Import, read_code
from artisan_dagster.fingerprint.libraries import find_exported_method, get_library_version
from artisan_dagster.fingerprint.pydantic_internals import read_decorators, read_validated_call
from artisan_dagster.fingerprint.random_generators import RandomGenerator, adapt_generator
from artisan_dagster.fingerprint.stdlib_internals import (
    GENERATED_CLASS_ATTRIBUTES,
    is_field_descriptor,
    is_lru_cache,
    is_singledispatch,
)
from artisan_dagster.operations.annotations import (
    TypeParameter,
    complete_model,
    get_alias_value,
    get_class_hints,
    get_type_parameter_limits,
)
from artisan_dagster.operations.definition import SETTINGS, Definition
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.specs import InputSpec, OutputSpec

_DYNAMIC = (eval, exec, __import__, importlib.import_module)
_STATELESS = (
    logging.Logger,
    logging.LoggerAdapter,
    threading.local,
    weakref.WeakKeyDictionary,
    weakref.WeakValueDictionary,
    type(threading.Lock()),
    type(threading.RLock()),
    type(os.environ),
)
_GENERATED_ATTRIBUTES = {"model_config", "model_post_init", *GENERATED_CLASS_ATTRIBUTES}
_FIELD_SETTINGS = (
    *("annotation", "metadata", "default", "default_factory", "validate_default"),
    *("validation_alias", "serialization_alias", "discriminator", "exclude", "frozen"),
)
_IGNORED_DUNDERS = (
    *("__module__", "__qualname__", "__doc__", "__firstlineno__", "__static_attributes__"),
    *("__slots__", "__abstractmethods__", "__pydantic_"),
)
_CLASS_CODE = (
    *(FunctionType, classmethod, staticmethod, property),
    *(functools.partial, functools.partialmethod, functools.singledispatchmethod),
)
_ABSENT = object()


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """`parts` maps each definition's label to its digest.

    `unhashable_reasons` lists what could not be hashed. `generators` are the random generators
    that the code reaches, and `caches` its functions that have a `functools.cache`.
    """

    digest: str
    parts: Mapping[str, str]
    modules: tuple[str, ...] = ()
    unhashable_reasons: tuple[str, ...] = ()
    generators: tuple[RandomGenerator, ...] = dataclasses.field(default=(), compare=False)
    caches: tuple[Any, ...] = dataclasses.field(default=(), compare=False)

    @property
    def libraries(self) -> set[str]:
        """The top-level packages of the installed libraries that the code names."""
        return {label.split()[1] for label in self.parts if label.startswith("library ")}


def fingerprint_operation(operation: OperationDefinition) -> Fingerprint:
    """Fingerprint an operation's code, or its `version` if it declares one."""
    if operation.version is not None:
        version = str(operation.version)
        return Fingerprint(identity.compute_digest("version", version), {"version": version})
    specs: list[InputSpec | OutputSpec] = [*operation.get_input_specs().values()]
    specs += operation.get_output_specs().values()
    custom_types = sorted({spec.artifact_type for spec in specs} & MODELS.keys() - BUILTIN_TYPES)
    values = [*operation.code_parts(), *(MODELS[key] for key in custom_types)]
    return fingerprint_value(values, operation.name)


def fingerprint_value(
    value: Any,
    label: str,
    on_path: Callable[[PurePath], Any] = str,
    on_visit: Callable[[Any], bool] | None = None,
) -> Fingerprint:
    """Fingerprint any value, including the code that it references.

    `on_path` maps each path in `value` to what is hashed for it. `on_visit` is called with each
    non-scalar object, which is skipped if it returns False.
    """
    encoder = _Encoder(label, on_visit)
    encoder.on_path = on_path
    root = encoder.encode_guarded(lambda: encoder.encode_value(value))
    encoder.on_path = str
    digests = []
    while encoder.pending:
        name, encoder.label, encode_part = encoder.pending.popleft()
        part = identity.compute_digest("part", encoder.encode_guarded(encode_part))
        digests.append((name, part))
        is_duplicate = encoder.label in encoder.parts
        encoder.parts[f"{encoder.label} ({name})" if is_duplicate else encoder.label] = part
    digests += [part for part in encoder.parts.items() if part[0].startswith("library ")]
    digest = identity.compute_digest("fingerprint", root, sorted(digests))
    return Fingerprint(
        digest,
        encoder.parts,
        tuple(encoder.modules),
        tuple(dict.fromkeys(encoder.unhashable_reasons)),
        tuple(generator for _, generator in encoder.generators.values()),
        tuple(encoder.caches),
    )


class _Encoder:
    """Encodes values as nested lists, and queues each referenced definition as a part."""

    def __init__(self, label: str, on_visit: Callable[[Any], bool] | None) -> None:
        self.label, self._on_visit = label, on_visit
        self.on_path: Callable[[PurePath], Any] = str
        self.pending: deque[tuple[str, str, Callable[[], Any]]] = deque()
        self.parts: dict[str, str] = {}
        self.modules: dict[str, None] = {}
        self.unhashable_reasons: list[str] = []
        self.generators: dict[int, tuple[Any, RandomGenerator]] = {}
        self.caches: list[Any] = []
        self._names: dict[Any, tuple[str, Any]] = {}
        self._name_counts: dict[str, int] = {}
        self._ancestor_ids: list[int] = []

    def encode_guarded(self, encode_part: Callable[[], Any]) -> Any:
        try:
            return encode_part()
        except Exception as error:  # Inspecting a user's object can raise anything.
            self._ancestor_ids.clear()
            self.unhashable_reasons.append(
                f"{self.label} cannot be read ({type(error).__name__}: {error})"
            )
            return "unseen"

    def _register_part(
        self, key: Any, name: str, module: str, encode_part: Callable[[], Any]
    ) -> Any:
        if key not in self._names:
            short = name.rpartition(".")[2]  # A class pickled by value loses its qualifier.
            self._name_counts[short] = self._name_counts.get(short, 0) + 1
            unique = f"{short}#{self._name_counts[short]}"
            self._names[key] = unique, encode_part  # The closure keeps the object's id in use.
            self.modules[module] = None
            label = name if module == "__main__" else f"{module}.{name}"
            self.pending.append((unique, label, encode_part))
        return ["part", self._names[key][0]]

    def _encode_library(self, module: str, name: str) -> Any:
        version = get_library_version(module)
        if version is None:
            return None
        top = module.partition(".")[0]
        if version != "python":
            self.parts[f"library {top}"] = version
        return ["library", top, name]

    def encode_value(self, value: Any) -> Any:
        value_type = type(value)
        if value is None or value_type in (bool, float):
            return value
        if value_type in (int, str, complex):
            return ascii(value)
        if value_type in (bytes, bytearray):
            return ["bytes", identity.content_hash(value)]
        if id(value) in self._ancestor_ids:
            return ["cycle", self._ancestor_ids[::-1].index(id(value))]
        if self._on_visit and not self._on_visit(value):
            return "skipped"
        self._ancestor_ids.append(id(value))
        encoded = self._encode_compound(value)
        self._ancestor_ids.pop()
        return encoded

    def _encode_compound(self, value: Any) -> Any:
        value_type, encode = type(value), self.encode_value
        if value is sys.modules:
            self.unhashable_reasons.append(f"{self.label} reads sys.modules")
            return "unseen"
        if value_type in (list, tuple):
            return [value_type.__name__, *map(encode, value)]
        if value_type in (dict, MappingProxyType):  # Unsorted, because code can observe the order.
            return ["dict", *([encode(key), encode(item)] for key, item in value.items())]
        if isinstance(value, set | frozenset):
            ordered = sorted(value, key=lambda item: getattr(item, "__qualname__", ""))
            return [
                "set",
                *sorted(identity.compute_digest("item", encode(item)) for item in ordered),
            ]
        if any(value is dynamic for dynamic in _DYNAMIC):
            self.unhashable_reasons.append(f"{self.label} calls {value.__name__}")
        if isinstance(value, ModuleType):
            return self._encode_module(value)
        if isinstance(value, FunctionType):
            return self._encode_function(value)
        if get_origin(value) is not None:
            return ["generic", encode(get_origin(value)), *map(encode, get_args(value))]
        if isinstance(value, type):
            library = self._encode_library(value.__module__, value.__qualname__)
            return library or self._register_part(
                id(value), value.__qualname__, value.__module__, lambda: self._encode_class(value)
            )
        if isinstance(value, TypeAliasType):
            name, module = value.__name__, value.__module__ or "__main__"
            return self._encode_library(module, name) or self._register_part(
                id(value),
                name,
                module,
                lambda: encode([value.__type_params__, get_alias_value(value)]),
            )
        return self._encode_instance(value)

    def _encode_instance(self, value: Any) -> Any:
        value_type, encode = type(value), self.encode_value
        if isinstance(value, PurePath):
            return ["path", encode(self.on_path(value))]
        if exported := find_exported_method(value):
            return self._encode_library(*exported)
        if id(value) not in self.generators and (generator := adapt_generator(value)):
            self.generators[id(value)] = value, generator
        if is_lru_cache(value):
            self.caches.append(value)
        if isinstance(value, MethodType):
            return ["method", encode(value.__func__), encode(value.__self__)]
        if isinstance(value, property):
            return ["property", encode([value.fget, value.fset, value.fdel])]
        if isinstance(value, functools.cached_property):
            return ["cached", encode(value.func)]
        if isinstance(value, functools.singledispatchmethod):
            return ["dispatch", encode(value.dispatcher)]
        if isinstance(value, Enum):
            return [encode(value_type), value.name, encode(value.value)]
        if isinstance(value, TypeParameter):
            return [value_type.__name__, value.__name__, encode(get_type_parameter_limits(value))]
        if isinstance(value, NewType):
            return ["new type", value.__name__, encode(value.__supertype__)]
        if isinstance(value, ForwardRef):
            return ["undefined", value.__forward_arg__]
        if isinstance(value, FieldInfo):
            return ["field", encode([getattr(value, setting) for setting in _FIELD_SETTINGS])]
        if validated_call := read_validated_call(value):
            return ["validated", encode(validated_call)]
        is_output = isinstance(value, io.IOBase) and not value.readable()
        if isinstance(value, _STATELESS) or is_output or value is sys.stdout or value is sys.stderr:
            return "stateless"
        if isinstance(value, InputSpec | OutputSpec):
            return encode({**vars(value), "description": ""})
        if isinstance(value, BaseModel):
            return [encode(value_type), encode(dict(value)), encode(value.__pydantic_private__)]
        if callable(value) or isinstance(value, classmethod):
            wrapped = getattr(value, "__wrapped__", None)
            if wrapped is not None and get_library_version(value_type.__module__):
                return ["wrapper", encode(value_type), encode(wrapped)]
        reduce = copyreg.dispatch_table.get(value_type)
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # A named singleton, such as a built-in function.
            module = getattr(value, "__module__", None) or value_type.__module__
            return self._encode_library(module, reduced) or [
                encode(value_type),
                reduced,
                self._hash_extension(module),
            ]
        state = [*reduced[:2], *map(_normalize_state, reduced[2:3])]
        items = [list(rest) for rest in reduced[3:5] if rest is not None]
        return ["object", encode(state), encode(items)]

    def _hash_extension(self, module: str) -> str | None:
        """Return the file hash of `module` if it is a compiled extension."""
        file = getattr(sys.modules.get(module), "__file__", None)
        return identity.file_hash(file) if file and file.endswith((".so", ".pyd")) else None

    def _encode_module(self, module: ModuleType) -> Any:
        """Encode a module that is used as a value: all of its definitions are included."""
        name = module.__name__
        return self._encode_library(name, name) or self._register_part(
            id(module), "*", name, lambda: self._encode_namespace(vars(module))
        )

    def _encode_namespace(self, namespace: Mapping[str, Any]) -> Any:
        names = sorted(name for name in namespace if not name.startswith("__"))
        return [(name, self._encode_dotted_name(namespace, (name,))) for name in names]

    def _encode_dotted_name(self, namespace: Mapping[str, Any], path: tuple[str, ...]) -> Any:
        """Encode the value of the dotted name `path`, resolving attributes of user modules."""
        name, *rest = path
        value = namespace.get(name, getattr(builtins, name, _ABSENT))
        if value is _ABSENT or name in ("__file__", "__name__", "__doc__"):
            return "absent"
        if value is globals:
            return self._encode_namespace(namespace)
        if isinstance(value, ModuleType) and rest:
            if value is importlib or get_library_version(value.__name__) is None:
                self.modules[value.__name__] = None
                if rest[0] not in vars(value):
                    return self._encode_module(value)
                return self._encode_dotted_name(vars(value), tuple(rest))
            if value is sys and rest[0] == "modules":
                return self.encode_value(sys.modules)
        module = namespace.get("__name__")
        if (
            isinstance(value, ModuleType | FunctionType | type | TypeAliasType)
            or name not in namespace
            or not module
        ):
            return self.encode_value(value)
        return self._register_part(
            (module, name, id(value)), name, module, lambda: self.encode_value(value)
        )

    def _encode_function(self, function: FunctionType) -> Any:
        code = function.__code__
        module = function.__globals__.get("__name__") or "__main__"
        library = self._encode_library(module, code.co_qualname)
        if library is None:
            return self._register_part(
                id(function), code.co_qualname, module, lambda: self._encode_body(function)
            )
        if "<locals>" not in code.co_qualname:
            return library
        if is_singledispatch(function):
            return [library, self.encode_value(vars(function)["registry"])]  # Not its cache.
        # A library's decorator, which may hold the user's function and settings.
        wrapped = getattr(function, "__wrapped__", None)
        if isinstance(wrapped, FunctionType) and get_library_version(
            wrapped.__module__ or "__main__"
        ):
            return [library, self.encode_value(wrapped)]
        return [library, self.encode_value(list(_read_cells(function).values()))]

    def _encode_body(self, function: FunctionType) -> Any:
        code, cells = read_code(function.__code__), _read_cells(function)
        namespace = function.__globals__
        reached = [
            self._encode_dotted_name(cells if path[0] in cells else namespace, path)
            for path in code.paths
        ]
        imported = [self._encode_import(source, path, namespace) for source, path in code.imports]
        attributes = {key: item for key, item in vars(function).items() if not key.startswith("__")}
        extras = self.encode_value([function.__defaults__, function.__kwdefaults__, attributes])
        return [code.digest, reached, imported, extras]

    def _encode_import(
        self, source: Import, path: tuple[str, ...], namespace: Mapping[str, Any]
    ) -> Any:
        relative = "." * source.level + source.module
        name = importlib.util.resolve_name(relative, namespace.get("__package__"))
        top = name.partition(".")[0]
        if top != "importlib" and (library := self._encode_library(name, name)):
            return library
        if top not in sys.modules and importlib.util.find_spec(top) is None:
            return "absent"
        module = __import__(name, fromlist=[source.name] if source.name else [])
        if source.name and name.endswith(f".{source.name}") and not hasattr(module, source.name):
            # import package.module as alias
            return self._encode_dotted_name({"": module}, ("", *path))
        return self._encode_dotted_name({"": module}, ("", *filter(None, [source.name]), *path))

    def _encode_class(self, cls: type) -> Any:
        encoded = [self.encode_value([type(cls), *cls.__bases__])]
        skipped = set(_GENERATED_ATTRIBUTES)
        if issubclass(cls, Definition):
            skipped |= {"description", *SETTINGS}
        if issubclass(cls, Enum):
            # In a class pickled by value, aliases and combined flags are plain attributes.
            named = {**vars(cls), **cls.__members__}
            values = {name: m.value for name, m in sorted(named.items()) if isinstance(m, cls)}
            encoded.append(self.encode_value([[member.name for member in cls], values]))
            skipped |= {name for name in vars(cls) if name.startswith("_") and name.endswith("_")}
            skipped = skipped - {"_missing_", "__init__", "__str__"} | set(values)
        if issubclass(cls, BaseModel):
            encoded.append(self._encode_model(complete_model(cls), skipped))
        else:
            encoded.append(self.encode_value(get_class_hints(cls)))
        if dataclasses.is_dataclass(cls):
            skipped |= {"__repr__", "__replace__"} - _list_written_methods(cls)
            encoded.append(self.encode_value([field.metadata for field in dataclasses.fields(cls)]))
        for name, value in sorted(vars(cls).items()):
            is_slot = is_field_descriptor(value)
            special = name.startswith("__") and not _is_hashed_dunder(name, value)
            # A class pickled by value loses the attributes that are identical to its base's.
            inherited = next(
                (vars(base)[name] for base in cls.__mro__[1:] if name in vars(base)), _ABSENT
            )
            if not (name in skipped or special or is_slot or value is inherited):
                encoded.append((name, self.encode_value(value)))
        return encoded

    def _encode_model(self, model: type[BaseModel], skipped: Iterable[str]) -> Any:
        fields = {name: field for name, field in model.model_fields.items() if name not in skipped}
        private = {
            name: [attribute.default, attribute.default_factory]
            for name, attribute in model.__private_attributes__.items()
        }
        decorators, config = read_decorators(model), sorted(model.model_config.items())
        hook = vars(model).get("model_post_init")
        return self.encode_value([fields, private, decorators, config, hook])


def _is_hashed_dunder(name: str, value: Any) -> bool:
    """Return whether a dunder is user code, like `__call__`, rather than generated metadata."""
    if name in ("__orig_bases__", "__type_params__", "__pydantic_config__"):
        return True
    if isinstance(value, _CLASS_CODE) or (callable(value) and hasattr(value, "__wrapped__")):
        return "annotate" not in name
    items = value if type(value) in (tuple, frozenset) else [value]
    plain = all(type(item) in (str, bytes, int, float, bool) for item in items)
    return plain and not name.startswith(_IGNORED_DUNDERS)


def _normalize_state(state: Any) -> Any:
    """Return pickled `state` without the docstring and module, and with slots as attributes."""
    if type(state) is tuple and len(state) == 2 and {*map(type, state)} <= {dict, type(None)}:
        state = (state[0] or {}) | (state[1] or {})
    if type(state) is not dict or not all(type(name) is str for name in state):
        return state
    return {name: state[name] for name in sorted(state.keys() - {*functools.WRAPPER_ASSIGNMENTS})}


def _read_cells(function: FunctionType) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            cells[name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            cells[name] = None
    return cells


def _list_written_methods(cls: type) -> set[str]:
    """Return the names of the methods that the user wrote, excluding generated ones."""
    prefix = f"{cls.__qualname__}."
    functions = {
        name: value for name, value in vars(cls).items() if isinstance(value, FunctionType)
    }
    return {
        name for name, value in functions.items() if value.__code__.co_qualname.startswith(prefix)
    }
