"""A task's resource limits, and the sbatch or srun arguments that request them."""

import math
import re
from typing import Self

from msgspec import Struct

from artisan_dagster.operations.settings import ResourceConfig
from artisan_dagster.operations.slurm_notation import SlurmOptions, parse_time_limit

_MEMORY_OPTIONS = {"mem-per-cpu", "mem-per-gpu"}
_GPU_OPTIONS = {"gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"}
_GPU_GRES = {"gpu", "mps", "shard"}
"""`mps` and `shard` request a fraction of a GPU."""


class ResourceRequest(Struct, frozen=True):
    """The limits of one task. It is stored in the array's manifest."""

    memory_mb: int
    minutes: int
    strikes: int = 0
    """The number of consecutive earlier tasks that ended with no progress and no limit increase."""
    alone: bool = False
    """Batching is disabled, to identify the unit that exceeds a limit."""

    @classmethod
    def from_resources(cls, resources: ResourceConfig) -> Self:
        return cls(math.ceil(resources.memory_gb * 1024), parse_time_limit(resources.time_limit))

    def build_arguments(self, resources: ResourceConfig, options: SlurmOptions) -> list[str]:
        """Return the arguments for sbatch or srun.

        An entry of `options` that requests CPUs, memory or GPUs replaces the field of `resources`.
        """
        enabled = {name: str(value) for name, value in options.items() if value is not False}
        task_resources = _parse_resource_names(enabled.get("tres-per-task", ""))
        defaults: SlurmOptions = {"nodes": 1, "ntasks": 1}
        if "cpus-per-gpu" not in enabled and "cpu" not in task_resources:
            defaults["cpus-per-task"] = resources.cpus
        defaults["time"] = self.minutes
        if _MEMORY_OPTIONS.isdisjoint(enabled):
            defaults["mem"] = f"{self.memory_mb}M"
        gres = enabled.get("gres", "")
        requested = task_resources | _parse_resource_names(gres)
        if resources.gpus and _GPU_OPTIONS.isdisjoint(enabled) and _GPU_GRES.isdisjoint(requested):
            others = [] if gres.lower() in ("", "none") else [gres]
            options = options | {"gres": ",".join([*others, f"gpu:{resources.gpus}"])}
        return [
            f"--{name}" if value is True else f"--{name}={value}"
            for name, value in (defaults | options).items()
            if value is not False
        ]


def _parse_resource_names(specification: str) -> set[str]:
    """Return the resource names in a value such as `gpu:a100:1,lscratch:9` or `cpu=2,gres/gpu=1`."""
    return set(re.findall(r"(?:^|,)\s*(?:gres[/:])?([^:=,\s]+)", specification))
