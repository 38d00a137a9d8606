"""Pipelines and jobs that other processes can import, and functions that read a run's events."""

from enum import StrEnum
from functools import partial
from pathlib import Path

import dagster as dg
from polling import wait_until
from sample_operations import Add, NoteProcess, OverItems, Score, build_lower_bound, read_number

from artisan_dagster import (
    ArtifactIOManager,
    CompositeDefinition,
    Filter,
    IngestData,
    InputSpec,
    OutputSpec,
    build_definitions,
    build_graph,
    build_op,
)


def screen(pipeline, directory):
    """Add one to each item, and keep those above two."""
    data = pipeline.run(IngestData, name="ingest", inputs=[directory]).output("data")
    added = pipeline.run(Add, name="add", inputs={"data": data}).output("data")
    pipeline.run(Score, name="score", inputs={"data": added})
    pipeline.run(Filter, name="keep", inputs={"passthrough": added}, params=build_lower_bound(2))


class OverData(CompositeDefinition):
    class InputRole(StrEnum):
        data = "data"

    class OutputRole(StrEnum):
        data = "data"

    inputs = {"data": InputSpec(artifact_type="data")}
    outputs = {"data": OutputSpec(artifact_type="data")}


class NoteTwice(OverData):
    name = "note_twice"

    def compose(self, ctx):
        first = ctx.run(NoteProcess, {"data": ctx.input("data")})
        ctx.output("data", ctx.run(NoteProcess, {"data": first.output("data")}).output("data"))


class AddRepeatedly(OverData):
    """Its wiring depends on `times`, and not on `amount`."""

    name = "add_repeatedly"
    times: int = 2
    amount: int = 1

    def compose(self, ctx):
        data = ctx.input("data")
        for _ in range(self.times):
            data = ctx.run(Add, {"data": data}, {"amount": self.amount}).output("data")
        ctx.output("data", data)


class Gate(OverItems):
    """Write the worker's PID file to `directory`, and wait for a file named `open` there."""

    name = "gate"
    directory: str

    def create_drafts(self, items):
        import os

        Path(self.directory, f"{os.getpid()}.pid").touch()
        wait_until(Path(self.directory, "open").exists, timeout=120)
        return [type(i).draft(i.content, i.filename) for i in items]


def build_job(pipeline, root, **options):
    definitions = build_definitions(pipeline, delta_root=Path(root, "delta"), name="p", **options)
    return definitions.resolve_job_def("p")


def build_single_step_pipeline(composite, root, **options):
    def run_single_step(pipeline):
        data = pipeline.run(IngestData, name="ingest", inputs=[Path(root, "items")]).output("data")
        pipeline.run(composite, {"data": data}, name="step", **options)

    return run_single_step


def build_screen_job(root, multiprocess=False):
    executor = dg.multiprocess_executor if multiprocess else dg.in_process_executor
    return build_job(partial(screen, directory=Path(root, "items")), root, executor_def=executor)


def build_collapsed_job(root):
    return build_job(
        build_single_step_pipeline(NoteTwice, root), root, executor_def=dg.multiprocess_executor
    )


def build_gated_job(root):
    return build_job(build_single_step_pipeline(Gate, root, params={"directory": root}), root)


def build_graph_job(root):
    @dg.job(resource_defs=build_resources(root))
    def custom_job():
        build_graph(AddRepeatedly)(build_op(IngestData, [Path(root, "items")])())

    return custom_job


def build_resources(root):
    return {"artisan_io_manager": ArtifactIOManager(delta_root=Path(root, "delta"))}


def build_reconstructable_job(function, root, **arguments):
    return dg.build_reconstructable_job(
        __name__,
        function.__name__,
        reconstructable_args=(str(root),),
        reconstructable_kwargs=arguments,
        reconstructor_working_directory=str(Path(__file__).parent),
    )


def build_run_config(**steps):
    return {"ops": {f"p__{step}": {"config": values} for step, values in steps.items()}}


def get_metadata(result, step):
    """Return the metadata values of a step's first materialization."""
    materialization = result.asset_materializations_for_node(f"p__{step}")[0]
    return {name: entry.value for name, entry in materialization.metadata.items()}


def get_kept_values(result):
    """Return the values of the items that pass the `keep` step of `screen`."""
    output = result.asset_value(["p", "keep", "passthrough"])
    return [read_number(artifact) for artifact in output.artifacts]


def get_table_rows(table):
    return [dict(record.data) for record in table.records]


def get_failure(result):
    (event,) = result.get_step_failure_events()
    return event.step_key, event.event_specific_data.error.to_string()
