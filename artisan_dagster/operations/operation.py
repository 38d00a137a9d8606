"""The class that users subclass to write an operation."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BaseModel, Field, GetPydanticSchema
from pydantic_core import core_schema

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import DefinitionError, format_choices
from artisan_dagster.operations.definition import Definition
from artisan_dagster.operations.environments import Environments, FileHasher, KeyParts
from artisan_dagster.operations.phases import (
    ArtifactResult,
    ExecuteInput,
    PassthroughResult,
    PostprocessInput,
    PreprocessInput,
)
from artisan_dagster.operations.settings import GroupByStrategy
from artisan_dagster.operations.tools import ToolSpec

if TYPE_CHECKING:
    import polars as pl


def _build_lazy_schema(model: type[BaseModel], *, optional: bool = False) -> GetPydanticSchema:
    """Validate `model` lazily. In the schema, it would slow the definition of every operation."""
    schema = core_schema.no_info_plain_validator_function(
        lambda value: None if value is None and optional else model.model_validate(value)
    )
    return GetPydanticSchema(lambda *_: schema.copy())


class OperationDefinition(Definition):
    """One kind of step.

    A creator overrides `preprocess`, `execute` and `postprocess`. Workers call them once for each
    unit, and each unit's result is cached. A curator overrides `execute_curator`, which is called
    in this process with all of its inputs. Params are plain fields, or a model in the field `params`.

    Example:
        class CountLines(OperationDefinition):
            name = "count_lines"

            class InputRole(StrEnum):
                text = "text"

            class OutputRole(StrEnum):
                counts = "counts"

            inputs = {"text": InputSpec(artifact_type="data")}
            outputs = {
                "counts": OutputSpec(artifact_type="metric", infer_lineage_from={"inputs": ["text"]})
            }

            def preprocess(self, inputs):
                return {"path": inputs.input_artifacts["text"][0].materialized_path}

            def execute(self, inputs):
                return {"lines": len(inputs.inputs["path"].read_bytes().splitlines())}

            def postprocess(self, inputs):
                draft = MetricArtifact.draft(inputs.memory_outputs, "line_count")
                return ArtifactResult(artifacts={"counts": [draft]})
    """

    hydrate_inputs: ClassVar[bool] = True
    """If False, a creator receives names and ids without content."""
    independent_input_streams: ClassVar[bool] = False
    """If True, one unit receives every item of all roles, and the roles are not paired."""
    group_by: ClassVar[GroupByStrategy | None] = None
    independent_items: ClassVar[bool] = False
    """If True, an item's outputs must not depend on the other items in its batch."""
    version: ClassVar[str | None] = None
    """If set, it replaces the code hash in the cache key. Change it when the code changes."""
    cacheable: ClassVar[bool] = True

    tool: Annotated[ToolSpec | None, _build_lazy_schema(ToolSpec, optional=True)] = None
    environments: Annotated[Environments, _build_lazy_schema(Environments)] = Field(
        default_factory=lambda: Environments.model_construct()
    )

    @classmethod
    def _is_overridden(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(OperationDefinition, method)

    @classmethod
    def is_curator(cls) -> bool:
        return cls._is_overridden("execute_curator")

    @classmethod
    def _check_definition(cls) -> None:
        if cls.is_curator() == cls._is_overridden("execute"):
            raise DefinitionError(
                f"{cls.__name__} must override one of execute (a creator) or execute_curator."
            )
        super()._check_definition()
        if cls.group_by is not None and cls.group_by not in list(GroupByStrategy):
            valid = format_choices(cls.group_by, GroupByStrategy)
            raise DefinitionError(f"{cls.__name__}.group_by is {cls.group_by!r}. {valid}")
        if not cls.is_curator() and cls.inputs and not cls._is_overridden("preprocess"):
            raise DefinitionError(f"{cls.__name__} has inputs, so it must override preprocess.")
        for role, spec in cls.outputs.items():
            if spec.infer_lineage_from is None and not cls.is_curator():
                raise DefinitionError(
                    f"{cls.__name__}: output '{role}' must set infer_lineage_from, such as "
                    "{'inputs': ['dataset']}, or {'inputs': []} for no parent."
                )
            for direction, sources in (spec.infer_lineage_from or {}).items():
                valid_roles = (
                    [r for r in cls.outputs if r != role] if direction == "outputs" else cls.inputs
                )
                unknown = [source for source in sources if source not in valid_roles]
                if unknown and (direction == "outputs" or not cls.runtime_defined_inputs):
                    raise DefinitionError(
                        f"{cls.__name__}: output '{role}' infers its lineage from '{unknown[0]}', "
                        f"which is not among the {direction}. {format_choices(unknown[0], valid_roles)}"
                    )

    def get_shared_call_size(self) -> int:
        """Return how many units share one call: a batch of independent items, and otherwise 1."""
        return (self.execution.batch_size or 1) if self.independent_items else 1

    def has_single_unit(self, role_count: int) -> bool:
        """Return whether a creator with `role_count` input roles has one unit for all its inputs."""
        unpaired = self.independent_input_streams and self.group_by is None and role_count > 1
        return self.execution.batch_size is None or unpaired or not role_count

    def code_parts(self) -> list[Any]:
        """Return the values whose code the fingerprint covers."""
        return [type(self)]

    def get_tooling_parts(self, hash_file: FileHasher) -> dict[str, KeyParts]:
        """Return the cache key components of the tool and the active environment."""
        environment, active = self.environments.current(), self.environments.active
        active_part: KeyParts = {} if active == "local" else {"active": active}
        return {
            "tool": self.tool.get_key_parts(environment, hash_file) if self.tool else {},
            "environment": active_part | environment.get_key_parts(hash_file),
        }

    def check_tooling(self) -> None:
        """Raise MissingFileError if the environment or the tool is missing."""
        environment = self.environments.current()
        environment.validate_environment()
        if self.tool:
            self.tool.validate_tool(environment)

    def get_associated_types(self, role: str) -> Sequence[str]:
        """Return the types of this run's descendants of `role` that the operation may read.

        The plan adds the steps that produce them as inputs. A curator reads metrics by default.
        """
        spec = self.get_input_specs().get(role)
        declared = tuple(spec.with_associated) if spec else ()
        return (*declared, ArtifactTypes.METRIC) if self.is_curator() else declared

    def get_output_type(self, role: str, input_types: Sequence[str]) -> str:
        """Return the artifact type of `role`, so that wiring is checked before anything runs."""
        return self.get_output_specs()[role].artifact_type

    def preprocess(self, inputs: PreprocessInput) -> dict[str, Any]:
        """Convert the unit's artifacts to the dict that `execute` receives."""
        return {}

    def execute(self, inputs: ExecuteInput) -> Any:
        """Compute the result. Write files under `inputs.execute_dir`, return a value, or both."""
        raise NotImplementedError(f"{type(self).__name__} does not override execute.")

    def postprocess(self, inputs: PostprocessInput) -> ArtifactResult:
        """Convert the files and the return value of `execute` to drafts."""
        return ArtifactResult()

    def execute_curator(
        self, inputs: dict[str, pl.DataFrame], step_number: int, artifact_store: Any
    ) -> ArtifactResult | PassthroughResult:
        """Route or create artifacts. Each frame has an `artifact_id` column, in stream order."""
        raise NotImplementedError(f"{type(self).__name__} does not override execute_curator.")
