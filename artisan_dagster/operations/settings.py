"""Execution and resource settings. Apart from batching, they do not change a step's results."""

from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from artisan_dagster.core.errors import InputError, format_choices
from artisan_dagster.operations.slurm_notation import (
    SlurmOptions,
    normalize_slurm_options,
    parse_time_limit,
)


def parse_enum[E: StrEnum](enum: type[E], value: Any, label: str) -> E:
    """Convert `value` to a member of `enum`, or raise InputError with the valid values."""
    if value not in list(enum):
        raise InputError(f"Unknown {label} {value!r}. {format_choices(value, enum)}")
    return enum(value)


class FailurePolicy(StrEnum):
    """`CONTINUE` keeps successful units. `FAIL_FAST` stops at the first failure, with no outputs."""

    CONTINUE = "continue"
    FAIL_FAST = "fail_fast"


class CachePolicy(StrEnum):
    """`ALL_SUCCEEDED` retries failed units on a rerun. `STEP_COMPLETED` keeps them failed."""

    ALL_SUCCEEDED = "all_succeeded"
    STEP_COMPLETED = "step_completed"


class GroupByStrategy(StrEnum):
    """How the artifacts of several input roles are paired."""

    ZIP = "zip"
    CROSS_PRODUCT = "cross_product"
    LINEAGE = "lineage"


class Backend(StrEnum):
    """Where a creator's units run."""

    LOCAL = "local"
    IN_PROCESS = "in_process"
    SLURM = "slurm"
    SLURM_INTRA = "slurm_intra"


class Settings(BaseModel):
    """Frozen and strict. Its validator is built on first use, to keep imports fast."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class ExecutionConfig(Settings):
    """Batching, parallelism and limits for a creator."""

    artifacts_per_unit: PositiveInt | Literal["all"] = Field(
        default=1, description='Items in one call of the operation. "all" makes it an aggregate.'
    )
    max_artifacts_per_unit: PositiveInt | None = Field(
        default=None, description="A cap on a numeric artifacts_per_unit."
    )
    units_per_worker: PositiveInt = Field(
        default=1, description="If set, the units in each Slurm task."
    )
    max_workers: PositiveInt | None = Field(
        default=None, description="Concurrent workers. By default, as many as the CPUs allow."
    )
    estimated_seconds: PositiveFloat | None = Field(
        default=None, description="The expected time of one unit, to size the first chunks."
    )
    job_name: str | None = Field(
        default=None, description="Replaces the pipeline's name in Slurm job names."
    )
    retries: int = Field(default=0, ge=0, description="Retries of a unit that fails.")
    max_resubmits: int = Field(
        default=3, ge=0, description="Resubmissions of a Slurm task that completes no unit."
    )
    timeout_seconds: PositiveFloat | None = Field(
        default=None, description="A unit that runs for longer is killed, and fails."
    )

    @property
    def batch_size(self) -> int | None:
        """Items in one unit, or None for an aggregate."""
        if self.artifacts_per_unit == "all":
            return None
        return min(self.artifacts_per_unit, self.max_artifacts_per_unit or self.artifacts_per_unit)


class ResourceConfig(Settings):
    """What one worker needs. Locally, `cpus` and `gpus` only set the default number of workers."""

    cpus: PositiveInt = Field(default=1, description="CPUs for each worker.")
    memory_gb: PositiveFloat = Field(default=4, description="Memory for each Slurm task.")
    gpus: int = Field(default=0, ge=0, description="GPUs for each worker.")
    time_limit: str = Field(default="01:00:00", description="Time for each Slurm task.")
    max_memory_gb: PositiveFloat | None = Field(
        default=None, description="The limit for doubling memory. By default, 4 times memory_gb."
    )
    max_time_limit: str | None = Field(
        default=None, description="The limit for doubling time. By default, 4 times time_limit."
    )
    extra: SlurmOptions = Field(
        default_factory=dict, description="Additional sbatch or srun options, such as partition."
    )

    _check_extra = field_validator("extra")(normalize_slurm_options)

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if parse_time_limit(self.max_time_limit or self.time_limit) < parse_time_limit(
            self.time_limit
        ):
            raise ValueError("max_time_limit is below time_limit")
        if (self.max_memory_gb or self.memory_gb) < self.memory_gb:
            raise ValueError("max_memory_gb is below memory_gb")
        return self
