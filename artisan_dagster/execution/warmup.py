"""Starts workers early when misses are expected, so that their start-up overlaps with other work."""

import os

from artisan_dagster.execution.run import Run
from artisan_dagster.operations.settings import Backend
from artisan_dagster.operations.table_operation import TableOperation
from artisan_dagster.planning.segment import get_operation


def warm_upcoming_steps(run: Run) -> None:
    """Call `warm_up` on the upcoming table operations that will run on this process's threads."""
    for step in run.upcoming_steps:
        operation, local = get_operation(step), (step.backend or run.backend) == Backend.LOCAL
        if (
            local
            and isinstance(operation, TableOperation)
            and operation.get_scheduling().thread_safe
        ):
            operation.warm_up()


def prestart_workers(backend: Backend, worker_count: int) -> None:
    if backend == Backend.LOCAL:
        from artisan_dagster.backends import worker_pool  # Not imported by a fully cached run.

        worker_pool.POOL.prestart_workers(min(os.cpu_count() or 1, worker_count))
