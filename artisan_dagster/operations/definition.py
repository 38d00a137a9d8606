"""The base class of operations and composites: a name, roles, params and settings."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field

from artisan_dagster.core.errors import DefinitionError, InputError, format_choices
from artisan_dagster.operations.annotations import iter_nested_hints
from artisan_dagster.operations.settings import ExecutionConfig, ResourceConfig, Settings
from artisan_dagster.operations.specs import InputSpec, OutputSpec

SETTINGS = ("resources", "execution", "tool", "environments")
"""The fields that are not params. Only an operation has the last two."""


class _DefinitionRegistry:
    """The named subclasses of `Definition`, in definition order. It lives as long as the process."""

    def __init__(self) -> None:
        self._classes: dict[type[Definition], None] = {}

    def add_class(self, definition: type[Definition]) -> None:
        self._classes[definition] = None

    def find_subclasses[D: Definition](self, base: type[D]) -> dict[str, type[D]]:
        return {cls.name: cls for cls in self._classes if issubclass(cls, base)}


_REGISTRY = _DefinitionRegistry()


class Definition(BaseModel):
    """The base of `OperationDefinition` and `CompositeDefinition`. With no `name` it is abstract."""

    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)

    name: ClassVar[str] = ""
    description: ClassVar[str] = ""
    inputs: ClassVar[dict[str, InputSpec]] = {}
    outputs: ClassVar[dict[str, OutputSpec]] = {}
    runtime_defined_inputs: ClassVar[bool] = False
    takes_paths: ClassVar[bool] = False
    """If True, a creator accepts paths as inputs, as a curator does. They become file references."""

    resources: ResourceConfig = Field(default_factory=ResourceConfig)
    execution: ExecutionConfig = Field(default_factory=ExecutionConfig)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if shadowed := sorted(cls.model_fields.keys() & Definition.__class_vars__):
            raise DefinitionError(
                f"{cls.__name__}.{shadowed[0]} is a class attribute: drop its annotation, or use "
                "ClassVar. A param of that name belongs in a nested Params model."
            )
        for name in cls.model_fields.keys() & SETTINGS:
            annotation = cls.model_fields[name].annotation
            kinds = [kind for kind in iter_nested_hints(annotation) if isinstance(kind, type)]
            if not any(issubclass(kind, Settings) for kind in kinds):
                raise DefinitionError(
                    f"{cls.__name__}.{name} is a setting, and cannot be of type {annotation}. A "
                    "param of that name belongs in a nested Params model."
                )
        if cls.name:
            cls._check_definition()
        if vars(cls).get("name"):
            _REGISTRY.add_class(cls)

    @classmethod
    def _check_definition(cls) -> None:
        for enum_name, specs, kind in (
            ("InputRole", cls.inputs, InputSpec),
            ("OutputRole", cls.outputs, OutputSpec),
        ):
            if not specs:
                continue
            if not all(isinstance(spec, kind) for spec in specs.values()):
                raise DefinitionError(f"{cls.__name__} must map each role to an {kind.__name__}.")
            roles, enum = sorted(map(str, specs)), getattr(cls, enum_name, None)
            if not (isinstance(enum, type) and issubclass(enum, Enum)):
                raise DefinitionError(
                    f"{cls.__name__} must define {enum_name}(StrEnum), with the values {roles}."
                )
            if (values := sorted(member.value for member in enum)) != roles:
                raise DefinitionError(
                    f"{cls.__name__}.{enum_name} has the values {values}, but the roles are {roles}."
                )

    @classmethod
    def get_all(cls) -> dict[str, type[Self]]:
        """Return every named subclass by name. For a repeated name, the last one defined."""
        return _REGISTRY.find_subclasses(cls)

    @classmethod
    def get(cls, name: str) -> type[Self]:
        """Return the subclass named `name`."""
        definitions = cls.get_all()
        if name not in definitions:
            raise InputError(
                f"No {cls.__name__} is named {name!r}. {format_choices(name, definitions)}"
            )
        return definitions[name]

    def get_input_specs(self) -> Mapping[str, InputSpec]:
        """Return the input roles. Override this if they depend on params."""
        return {str(role): spec for role, spec in self.inputs.items()}

    def get_output_specs(self) -> Mapping[str, OutputSpec]:
        """Return the output roles. Override this if they depend on params."""
        return {str(role): spec for role, spec in self.outputs.items()}
