"""The connection to a Slurm cluster, and the default options of its jobs."""

import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator

from artisan_dagster.core.errors import InputError, format_choices
from artisan_dagster.operations.params import as_dict
from artisan_dagster.operations.settings import ResourceConfig, Settings
from artisan_dagster.operations.slurm_notation import SlurmOptions, normalize_slurm_options

_MEMORY = re.compile(r"(\d+(?:\.\d+)?)([KMGT]?)B?", re.IGNORECASE)


class SlurmConfig(Settings):
    """The settings of the `slurm` and `slurm_intra` backends that all steps share.

    Example:
        slurm = SlurmConfig(options={"partition": "short"}, setup=["module load hmmer"])
        PipelineManager.create("screen", "/shared/delta", backend="slurm", slurm=slurm)
    """

    resource: Any = Field(
        default=None,
        repr=False,
        description="A dagster-slurm SlurmResource, to submit over its SSH connection.",
    )
    options: SlurmOptions = Field(
        default_factory=dict, description="Options of sbatch, such as partition or account."
    )
    python: str | None = Field(
        default=None, description="The workers' Python. By default, the path of this one."
    )
    setup: list[str] = Field(
        default_factory=list, description="Shell lines that run before each worker starts."
    )
    max_array_size: PositiveInt | None = Field(
        default=None, description="The maximum tasks per array, if below Slurm's limit."
    )
    max_poll_seconds: PositiveFloat = Field(
        default=30, description="The maximum interval between scheduler polls."
    )
    result_wait_seconds: float = Field(
        default=90, ge=0, description="How long a finished task's results may take to appear."
    )

    _check_options = field_validator("options")(normalize_slurm_options)

    @field_validator("resource")
    @classmethod
    def _check_resource(cls, resource: Any) -> Any:
        if resource is not None and not _is_resource(resource):
            raise ValueError("it must be a dagster_slurm.SlurmResource")
        return resource

    @classmethod
    def from_value(cls, value: Any) -> Self:
        """Parse `slurm=`: a SlurmConfig, a dict of its fields, or a SlurmResource."""
        if isinstance(value, cls):
            return value
        fields = value if isinstance(value, Mapping) else {"resource": value}
        for key in fields.keys() - cls.model_fields.keys():
            raise InputError(f"slurm has no key {key!r}. {format_choices(key, cls.model_fields)}")
        try:
            return cls(**fields)
        except ValidationError as error:
            errors = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise InputError(f"Invalid value for slurm. {'; '.join(errors)}.") from None

    def resolve_request(self, step: ResourceConfig) -> tuple[SlurmOptions, ResourceConfig]:
        """Return a step's options and resources, with defaults from `resource.queue`."""
        # The queue's defaults apply too: Dagster does not record which fields were set explicitly.
        queue = (
            {name: value for name, value in self.resource.queue if value} if self.resource else {}
        )
        if "memory_gb" in step.model_fields_set:
            queue.pop("mem_per_cpu", None)
        names = ("partition", "account", "qos", "reservation", "mem_per_cpu")
        options = normalize_slurm_options({name: queue[name] for name in names if name in queue})
        fields = {"cpus": "cpus", "gpus_per_node": "gpus", "time_limit": "time_limit"}
        resources = {
            field_name: queue[queue_name]
            for queue_name, field_name in fields.items()
            if queue_name in queue
        }
        if memory := _MEMORY.fullmatch(queue.get("mem", "")):
            power = "KMGT".index(memory[2].upper() or "M") - 2
            resources["memory_gb"] = float(memory[1]) * 1024.0**power
        resources |= as_dict(step, "resources")
        return options | self.options | step.extra, ResourceConfig(**resources)


def _is_resource(value: Any) -> bool:
    from dagster_slurm import SlurmResource  # It imports Dagster.

    return isinstance(value, SlurmResource)
