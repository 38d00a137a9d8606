"""Reads an operation's roles and params from the annotations of a function."""

import inspect
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import DefinitionError
from artisan_dagster.operations.annotations import (
    get_signature,
    get_union_members,
    iter_nested_hints,
    resolve_alias,
)

WorkDir = Annotated[Path, "an empty directory for the operation's files"]
"""Annotates the argument of an `@operation` function that receives an empty directory."""

_SEQUENCE_TYPES = (list, Sequence, Iterable, Iterator, Generator)
_ROLE_NAMES = {ArtifactTypes.METRIC: "metrics", ArtifactTypes.ANY: "output"}
_VALID_RETURN_TYPES = (
    "dict (a metric); bytes, str, Path or a DataFrame (data); an Artifact class; a list of one of "
    "those; or a tuple or NamedTuple of them"
)


@dataclass(frozen=True)
class Role:
    """An input or output. `value_type` is the Python class of one of its values."""

    value_type: type
    artifact_type: str
    is_list: bool
    optional: bool
    optional_elements: bool = False


@dataclass(frozen=True)
class Signature:
    """A function's roles and `WorkDir` arguments. `returns_tuple` means one role per element."""

    inputs: dict[str, Role]
    work_dir_arguments: tuple[str, ...]
    outputs: dict[str, Role]
    returns_tuple: bool


def is_frame(kind: type) -> bool:
    """Return whether `value_type` is a Polars or pandas DataFrame, without importing either."""
    return kind.__name__ == "DataFrame" and kind.__module__.startswith(("polars", "pandas"))


def _strip_annotated(annotation: Any) -> Any:
    annotation = resolve_alias(annotation)
    return (
        _strip_annotated(get_args(annotation)[0])
        if get_origin(annotation) is Annotated
        else annotation
    )


def _require_defined(name: str, hints: Iterable[Any]) -> None:
    for hint in hints:
        if isinstance(hint, ForwardRef):
            raise DefinitionError(
                f"The annotations of {name} cannot be read: {hint.__forward_arg__!r} is not "
                "defined. Import or define it above the function, and not under TYPE_CHECKING."
            )


def _split_optional(annotation: Any, resolve: Callable[[Any], Any]) -> tuple[Any, bool]:
    """Return the one type in `annotation` besides None, if any, and whether it allows None."""
    options = [resolve(option) for option in get_union_members(resolve(annotation))]
    types = [option for option in options if option is not NoneType]
    return types[0] if len(types) == 1 else None, NoneType in options


def _parse_role(
    annotation: Any, plain_types: Mapping[type, str], resolve: Callable[[Any], Any]
) -> Role | None:
    """Return the role that `annotation` declares, if it is an artifact, a frame or in `plain_types`."""
    annotation, optional = _split_optional(annotation, resolve)
    is_list, optional_elements = (
        get_origin(annotation) in _SEQUENCE_TYPES and bool(get_args(annotation)),
        False,
    )
    if is_list:
        annotation, optional_elements = _split_optional(get_args(annotation)[0], resolve)
    kind = get_origin(annotation) or annotation
    if not isinstance(kind, type):
        return None
    if issubclass(kind, Artifact):
        declared = kind.model_fields["artifact_type"]
        artifact_type = ArtifactTypes.ANY if declared.is_required() else declared.default
    else:
        matching_types = (key for base, key in plain_types.items() if issubclass(kind, base))
        artifact_type = ArtifactTypes.DATA if is_frame(kind) else next(matching_types, None)
    kind = dict if issubclass(kind, Mapping) else kind
    return (
        Role(kind, artifact_type, is_list, optional, optional_elements) if artifact_type else None
    )


def _parse_outputs(name: str, returns: Any, role_name: str | None) -> tuple[dict[str, Role], bool]:
    plain_types: dict[type, str] = dict.fromkeys((bytes, str, Path), ArtifactTypes.DATA)
    plain_types[Mapping] = ArtifactTypes.METRIC
    parts: list[tuple[str | None, Any]] = [(role_name, returns)]
    kind = get_origin(returns) or returns
    is_named_tuple = isinstance(kind, type) and hasattr(kind, "_fields")
    if returns_tuple := is_named_tuple or get_origin(returns) is tuple:
        if role_name:
            raise DefinitionError(f"{name} has several outputs. Name them with a NamedTuple.")
        fields = get_type_hints(kind, format=Format.FORWARDREF).items() if is_named_tuple else ()
        parts = list(fields) or [(None, part) for part in get_args(returns)]
    outputs: dict[str, Role] = {}
    for field, annotation in parts:
        if not (role := _parse_role(annotation, plain_types, _strip_annotated)):
            _require_defined(name, iter_nested_hints(annotation))
            description = "no annotation" if returns is inspect.Signature.empty else repr(returns)
            raise DefinitionError(
                f"The return value of {name} has {description}. Valid: {_VALID_RETURN_TYPES}."
            )
        field = field or _ROLE_NAMES.get(role.artifact_type, role.artifact_type)
        if outputs.setdefault(field, role) is not role:
            raise DefinitionError(f"{name} has two {field!r} outputs. Name them with a NamedTuple.")
    return outputs, returns_tuple


def read_signature(
    function: Callable[..., Any], output: str | None
) -> tuple[Signature, dict[str, Any]]:
    """Return a function's roles, and its params as `(annotation, default)` by name."""
    name = function.__name__
    hints = get_type_hints(function, include_extras=True, format=Format.FORWARDREF)
    inputs, work_dir_arguments, params = {}, [], {}
    for argument in get_signature(function).parameters.values():
        key, required = argument.name, argument.default is argument.empty
        if argument.kind not in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY):
            raise DefinitionError(f"{name} is called by keyword, so it cannot take {argument}.")
        if key not in hints and required:
            raise DefinitionError(
                f"Annotate the argument {key!r} of {name}: with Path, an Artifact class or a "
                "DataFrame for an input, or with any other type for a param."
            )
        hint = hints.get(key, Any)
        _require_defined(name, iter_nested_hints(hint))
        role = _parse_role(hint, {Path: ArtifactTypes.ANY}, resolve_alias)
        if resolve_alias(hint) == WorkDir:
            work_dir_arguments.append(key)
        elif role and not role.optional_elements and (required or argument.default is None):
            optional = role.optional or not required
            inputs[key] = Role(role.value_type, role.artifact_type, role.is_list, optional)
        else:
            params[key] = (hint, ... if required else argument.default)
    if len({role.is_list for role in inputs.values()}) > 1:
        raise DefinitionError(
            f"{name} takes both a list and a single item. Make every input a list, or none: "
            'group_by="cross_product" pairs each item with a shared one.'
        )
    returns = _strip_annotated(hints.get("return", inspect.Signature.empty))
    return Signature(
        inputs, tuple(work_dir_arguments), *_parse_outputs(name, returns, output)
    ), params
