"""The Component that loads a pipeline from a `defs.yaml`."""

import pkgutil
from functools import partial
from typing import Any

import dagster as dg
from pydantic import Field

from artisan_dagster.core.errors import InputError
from artisan_dagster.orchestration.assets import get_pipeline_name
from artisan_dagster.orchestration.automation import build_file_sensor, build_schedule
from artisan_dagster.orchestration.jobs import build_definitions


class PipelineComponent(dg.Component, dg.Model, dg.Resolvable):
    """A pipeline function's assets, job and store, with a sensor and a schedule if they are asked for.

    Example:
        type: artisan_dagster.PipelineComponent
        attributes:
          pipeline: my_project.pipelines:screen
          delta_root: runs/delta
          watch: [inbox/]
    """

    pipeline: str = Field(description="The pipeline function, as module:function.")
    delta_root: str = Field(description="The store's directory, relative to the project's root.")
    name: str | None = Field(default=None, description="By default, the function's name.")
    arguments: dict[str, Any] | None = Field(
        default=None, description="Keyword arguments for the function."
    )
    group_name: str | None = Field(default=None, description="The assets' group.")
    owners: list[str] | None = Field(default=None, description="The assets' owners.")
    tags: dict[str, str] | None = Field(default=None, description="The assets' tags.")
    pool: str | None = Field(default=None, description="The steps' concurrency pool.")
    watch: list[str] | None = Field(default=None, description="Paths whose changes launch the job.")
    cron_schedule: str | None = Field(default=None, description="When to launch the job.")
    backend: str | None = Field(default=None, description="Where creators run, such as slurm.")
    slurm: dict[str, Any] | None = Field(default=None, description="The fields of SlurmConfig.")
    endpoints: dict[str, Any] | None = Field(
        default=None, description="The fields of an Endpoint, for each role."
    )

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        try:
            function = pkgutil.resolve_name(self.pipeline)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"Cannot load the pipeline {self.pipeline!r}: {error}. Write it as module:function."
            ) from error
        name, root = get_pipeline_name(function, self.name), context.project_root
        options = self.model_dump(
            include={"group_name", "owners", "tags", "pool", "backend", "slurm", "endpoints"},
            exclude_none=True,
        )
        function = partial(function, **self.arguments or {})
        launchers = dg.Definitions(
            sensors=[build_file_sensor(name, [root / p for p in self.watch])] if self.watch else [],
            schedules=[build_schedule(name, self.cron_schedule)] if self.cron_schedule else [],
        )
        return dg.Definitions.merge(
            build_definitions(function, delta_root=root / self.delta_root, name=name, **options),
            launchers,
        )
