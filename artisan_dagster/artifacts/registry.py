"""The registry of artifact types."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.builtin import (
    DataArtifact,
    ExecutionConfigArtifact,
    FileRefArtifact,
    LargeFileArtifact,
    MetricArtifact,
)
from artisan_dagster.artifacts.shards import RowEventsArtifact, RowsArtifact
from artisan_dagster.core.errors import DefinitionError, InputError, format_choices
from artisan_dagster.core.records import Record

# Both are filled as `ArtifactTypeDef` subclasses are defined, and last as long as the process.
MODELS: dict[str, type[Artifact]] = {}
_DEFINITIONS: dict[str, type[ArtifactTypeDef]] = {}


def load_artifact(record: Record) -> Artifact:
    """Rebuild an artifact. An unregistered type is loaded as a plain `Artifact`."""
    return MODELS.get(record.artifact_type, Artifact).from_record(record)


def get_config_references(record: Record) -> list[str]:
    """Return the ids that a config references. Other artifact types reference none."""
    if record.artifact_type != ArtifactTypes.CONFIG or not (record.content or record.path):
        return []
    return ExecutionConfigArtifact.from_record(record).get_artifact_references()


class _TypeNames(type):
    def __contains__(cls, key: object) -> bool:
        return key in MODELS

    def __iter__(cls) -> Iterator[str]:
        return iter(MODELS)


class ArtifactTypes(metaclass=_TypeNames):
    """The keys of the artifact types. `ANY` is for specs only."""

    ANY = "any"
    DATA = "data"
    METRIC = "metric"
    CONFIG = "config"
    FILE_REF = "file_ref"
    LARGE_FILE = "large_file"
    ROWS = "rows"
    ROW_EVENTS = "row_events"

    @classmethod
    def register(cls, key: str) -> None:
        """Add a key, and an upper-case attribute for it."""
        MODELS.setdefault(key, Artifact)
        setattr(cls, key.upper(), key)

    @classmethod
    def get(cls, key: str) -> str:
        if key != cls.ANY and key not in MODELS:
            raise InputError(f"Unknown artifact type {key!r}. {format_choices(key, MODELS)}")
        return key

    @classmethod
    def all(cls) -> list[str]:
        return list(MODELS)

    @classmethod
    def is_registered(cls, key: str) -> bool:
        return key in MODELS

    is_concrete = is_registered

    @classmethod
    def matches(cls, spec: str, concrete: str) -> bool:
        return spec in (cls.ANY, concrete)


class ArtifactTypeDef:
    """Subclass this to register an artifact type. All types share one table.

    Example:
        class Structure(Artifact):
            artifact_type: str = "structure"
            chain_count: int = 1

        class StructureType(ArtifactTypeDef):
            key = "structure"
            model = Structure
    """

    key: ClassVar[str] = ""
    model: ClassVar[type[Artifact]]

    def __init_subclass__(cls) -> None:
        if not vars(cls).get("key"):
            return
        model = getattr(cls, "model", None)
        if not (isinstance(model, type) and issubclass(model, Artifact)):
            raise DefinitionError(f"{cls.__name__} must set `model` to a subclass of Artifact.")
        existing = _DEFINITIONS.get(cls.key, cls)
        is_redefinition = (existing.__module__, existing.__qualname__) == (
            cls.__module__,
            cls.__qualname__,
        )
        if (
            cls.key == ArtifactTypes.ANY or not is_redefinition
        ):  # A notebook cell may define it again.
            raise InputError(f"The artifact type {cls.key!r} is already registered.")
        _DEFINITIONS[cls.key], MODELS[cls.key] = cls, model
        ArtifactTypes.register(cls.key)

    @classmethod
    def get(cls, key: str) -> type[ArtifactTypeDef]:
        if key not in _DEFINITIONS:
            raise InputError(f"Unknown artifact type {key!r}. {format_choices(key, _DEFINITIONS)}")
        return _DEFINITIONS[key]

    @classmethod
    def get_all(cls) -> dict[str, type[ArtifactTypeDef]]:
        return dict(_DEFINITIONS)

    @classmethod
    def get_model(cls, key: str) -> type[Artifact]:
        return cls.get(key).model

    @classmethod
    def get_schema(cls, key: str) -> Mapping[str, Any]:
        return cls.get_model(key).POLARS_SCHEMA


for _key, _model in {
    ArtifactTypes.DATA: DataArtifact,
    ArtifactTypes.METRIC: MetricArtifact,
    ArtifactTypes.CONFIG: ExecutionConfigArtifact,
    ArtifactTypes.FILE_REF: FileRefArtifact,
    ArtifactTypes.LARGE_FILE: LargeFileArtifact,
    ArtifactTypes.ROWS: RowsArtifact,
    ArtifactTypes.ROW_EVENTS: RowEventsArtifact,
}.items():
    type(f"{_model.__name__}Type", (ArtifactTypeDef,), {"key": _key, "model": _model})

BUILTIN_TYPES = frozenset(MODELS)
