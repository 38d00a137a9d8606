"""`SlurmCluster`: the Dagster resource that configures the Slurm backend."""

from functools import partial
from typing import Any

import dagster as dg

from artisan_dagster.backends.slurm.config import SlurmConfig
from artisan_dagster.orchestration.schema import copy_field

_copy_config_field = partial(copy_field, SlurmConfig)


class SlurmCluster(dg.ConfigurableResource):  # type: ignore[type-arg]
    """The fields of `SlurmConfig`, for the Launchpad. Without `resource`, sbatch must be on PATH.

    Example:
        cluster = SlurmCluster(resource=SlurmResource(...), setup=["module load hmmer"])
        defs = build_definitions(screen, delta_root="/shared/delta", backend="slurm", slurm=cluster)
    """

    resource: dg.ResourceDependency[Any] = None  # type: ignore[assignment]
    options: dict[str, Any] = _copy_config_field("options")
    python: str | None = _copy_config_field("python")
    setup: list[str] = _copy_config_field("setup")
    max_array_size: int | None = _copy_config_field("max_array_size")
    max_poll_seconds: float = _copy_config_field("max_poll_seconds")
    result_wait_seconds: float = _copy_config_field("result_wait_seconds")

    @classmethod
    def from_argument(cls, config: Any) -> SlurmCluster:
        """Convert a `slurm=` argument: this resource, or what `PipelineManager.create` accepts."""
        if isinstance(config, cls):
            return config
        return cls(
            **{name: value for name, value in SlurmConfig.from_value(config) if value is not None}
        )

    def to_slurm_config(self) -> SlurmConfig:
        return SlurmConfig.from_value(
            {name: getattr(self, name) for name in SlurmConfig.model_fields}
        )
