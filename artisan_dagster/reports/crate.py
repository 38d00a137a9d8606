"""Exports a run as an RO-Crate: its files, with their provenance."""

import json
from pathlib import Path
from typing import Any

from rocrate.model import ContextEntity
from rocrate.rocrate import ROCrate

from artisan_dagster.core.records import StepRecord, Stream
from artisan_dagster.reports.exports import FilenameAllocator, create_output_directory, write_stream
from artisan_dagster.store import lineage
from artisan_dagster.store.frames import to_id_series
from artisan_dagster.store.layout import StrPath
from artisan_dagster.store.run_view import RunView


def export_crate(
    delta_root: StrPath,
    destination: StrPath,
    *,
    license: str | None = None,
    pipeline_run_id: str | None = None,
) -> Path:
    """Write a run to a new or empty directory as an RO-Crate, and return the metadata file's path.

    Each step is a `CreateAction` with its operation, code version, params, inputs and outputs. Each
    artifact is a `File`, which `isBasedOn` its parents. `license` is a URL or a name.

    Example:
        export_crate("runs/delta", "screen-crate", license="https://spdx.org/licenses/CC-BY-4.0")
    """
    view, crate = RunView.open(delta_root, pipeline_run_id), ROCrate()
    crate.name = view.run_id
    crate.description = f"A run of the pipeline {view.pipeline}."
    crate.license = license or "No licence has been stated."
    # Skip source files: the ingested artifacts have their bytes, and the files may no longer exist.
    streams = [
        s for s in view.created_streams if s.made and s.role in view.records[s.step_id].outputs
    ]
    titles = [f"{s.step_number:02}_{s.step_key}.{s.role}" for s in streams]
    directory_names = FilenameAllocator((title, "") for title in titles)
    entities: dict[str, Any] = {}
    with create_output_directory(destination) as root:
        for stream, title in zip(streams, titles, strict=True):
            for artifact_id, path in write_stream(
                view, stream, root / directory_names.allocate_name(title)
            ).items():
                properties = {
                    "name": path.name,
                    "identifier": artifact_id,
                    "contentSize": str(path.stat().st_size),
                }
                file = crate.add_file(path, path.relative_to(root), properties=properties)
                entities.setdefault(artifact_id, file)
        _add_lineage(view, crate, entities)
        actions = [
            _add_action(view, crate, record, entities)
            for step in view.steps
            for record in (step, *view.get_inner_steps(step))
        ]
        crate.root_dataset["mentions"] = actions
        crate.metadata.write(root)
    return Path(destination, "ro-crate-metadata.json")


def _add_lineage(view: RunView, crate: ROCrate, entities: dict[str, Any]) -> None:
    edges = lineage.find_stored_parents(view.catalog, to_id_series(entities))
    external_parents = view.catalog.describe_artifacts(
        [
            artifact_id
            for artifact_id in edges["parent_id"].unique(maintain_order=True)
            if artifact_id not in entities
        ],
        "name",
        "extension",
    )
    for artifact_id, name, extension in external_parents.rows():
        properties = {"@type": "CreativeWork", "name": name + extension, "identifier": artifact_id}
        entities[artifact_id] = crate.add(ContextEntity(crate, f"#{artifact_id}", properties))
    for child, parents in edges.group_by("artifact_id").agg("parent_id").iter_rows():
        entities[child]["isBasedOn"] = [entities[parent] for parent in parents]


def _add_action(view: RunView, crate: ROCrate, step: StepRecord, entities: dict[str, Any]) -> Any:
    def add_entity(kind: str, key: str, **properties: Any) -> Any:
        entity = crate.add(ContextEntity(crate, f"#{step.step_id}{key}", {"@type": kind}))
        for name, value in properties.items():
            if value:
                entity[name] = value
        return entity

    def get_entities(streams: list[Stream]) -> list[Any]:
        return [
            entities[artifact_id]
            for artifact_id in view.get_artifact_ids(streams)
            if artifact_id in entities
        ]

    params = [
        add_entity(
            "PropertyValue",
            f"-param-{index}",
            name=name,
            value=json.dumps(value, ensure_ascii=False),
        )
        for index, (name, value) in enumerate(step.params.items())
    ]
    state = "Completed" if step.success else "Failed"
    return add_entity(
        "CreateAction",
        "",
        name=step.step_key,
        instrument=add_entity(
            "SoftwareApplication", "-code", name=step.operation, version=step.code_version
        ),
        object=get_entities(step.wired) + params,
        result=get_entities(list(step.outputs.values())),
        startTime=step.started_at.isoformat(),
        endTime=step.finished_at.isoformat(),
        actionStatus=f"http://schema.org/{state}ActionStatus",
        error=step.metadata.get("error"),
    )
