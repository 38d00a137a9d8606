"""Converts values from plain Dagster code (tables, files or artifacts) to input streams."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Literal
from urllib.parse import quote

import dagster as dg
import polars as pl

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.builtin import DataArtifact, FileRefArtifact
from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.artifacts.typed_tables import (
    convert_to_polars,
    encode_frame_csv,
    get_recorded_columns,
)
from artisan_dagster.core.errors import InputError, format_choices
from artisan_dagster.core.records import Stream
from artisan_dagster.curators.ingest_files import IngestData
from artisan_dagster.curators.merge import Merge
from artisan_dagster.orchestration.names import format_asset_key
from artisan_dagster.planning.plan import Plan
from artisan_dagster.planning.step import OutputReference, Paths, Step

_FORMATS = ("csv", "parquet")
_SIDECAR_NAME = ".artisan-metadata.json"


@dataclass(frozen=True)
class AssetInput:
    """A plain Dagster asset as a step's input, in a pipeline function that Dagster runs.

    The asset's IO manager loads it. It may be a Polars, Arrow or pandas table; files, directories
    and globs; or a dict from file names to bytes or tables. A table becomes one file in `format`,
    or with `split_by` one separately cached file per value of that column. To use the defaults,
    pass the asset or its key directly as the input.

    Example:
        pipeline.run(Score, inputs={"dataset": AssetInput(readings, split_by="station")})
    """

    asset: Any
    split_by: str | None = None
    format: Literal["csv", "parquet"] = "csv"
    partition_mapping: dg.PartitionMapping | None = None

    def __post_init__(self) -> None:
        if self.format not in _FORMATS:
            raise InputError(
                f"Unknown format {self.format!r}. {format_choices(self.format, _FORMATS)}"
            )

    @property
    def key(self) -> dg.AssetKey:
        key = getattr(self.asset, "key", self.asset)
        return key if isinstance(key, dg.AssetKey) else dg.AssetKey(key)


class IngestTables(IngestData):
    """Ingest files with the metadata in their sidecar file."""

    name = "ingest_tables"
    description = "Store an asset's tables with their types."
    cacheable = False  # Identical CSV text can have different column types.

    def convert_file(self, file_ref: FileRefArtifact, step_number: int) -> DataArtifact:
        draft = super().convert_file(file_ref, step_number)
        if (sidecar := Path(file_ref.path).with_name(_SIDECAR_NAME)).exists():
            draft.metadata = json.loads(sidecar.read_bytes())
        return draft


def build_external_reference(name: str, artifact_type: str = ArtifactTypes.ANY) -> OutputReference:
    """Return a reference to a value that Dagster supplies and no step of the plan produces."""
    return OutputReference(-1, name, artifact_type)


def plan_ingest_step(
    step: Step, ref: OutputReference, value: Any, asset_input: AssetInput, directory: Path
) -> tuple[Step, dict[OutputReference, Stream]]:
    """Plan a step whose single output contains `value`. Return it with its input streams."""
    plan, name = Plan(), f"{step.key}.{asset_input.key.path[-1]}"
    plan.first_number = step.number
    if isinstance(value, list) and value and all(isinstance(item, Stream) for item in value):
        streams = {
            build_external_reference(str(index), s.artifact_type): s
            for index, s in enumerate(value)
        }
        return plan.add(Merge, list(streams), name=name), streams
    paths = Paths(tuple(_convert_to_paths(value, asset_input.key.path[-1], asset_input, directory)))
    expects_files = any(
        spec.artifact_type == ArtifactTypes.FILE_REF and ref in reader.inputs.get(role, ())
        for reader in (step, *step.inner)
        for role, spec in reader.operation.get_input_specs().items()
    )
    ingest = IngestTables if any(directory.glob(f"*/{_SIDECAR_NAME}")) else IngestData
    return plan.add(Merge if expects_files else ingest, [paths], name=name), {}


def _convert_to_paths(value: Any, name: str, asset_input: AssetInput, directory: Path) -> list[str]:
    if isinstance(value, str | os.PathLike):
        return [os.fspath(value)]
    if isinstance(value, Artifact):
        path = value.materialize_to(mkdtemp(dir=directory))
        if get_recorded_columns(value) is not None:
            path.with_name(_SIDECAR_NAME).write_text(json.dumps(value.metadata))
        return [str(path)]
    if isinstance(value, bytes):
        (path := _create_file_path(directory, name)).write_bytes(value)
        return [str(path)]
    if isinstance(value, pl.LazyFrame) or hasattr(value, "__arrow_c_stream__"):
        table = value.collect() if isinstance(value, pl.LazyFrame) else convert_to_polars(value)
        return _write_table(
            table, name.removesuffix(f".{asset_input.format}"), asset_input, directory
        )
    if isinstance(value, Mapping):
        return [
            path
            for key, item in value.items()
            for path in _convert_to_paths(item, str(key), asset_input, directory)
        ]
    if isinstance(value, Iterable):
        return [
            path for item in value for path in _convert_to_paths(item, name, asset_input, directory)
        ]
    raise InputError(
        f"{format_asset_key(asset_input.key)!r} gave a {type(value).__name__}, which cannot feed an "
        "operation. Return a table, paths, or a dict from file names to bytes or tables."
    )


def _create_file_path(directory: Path, name: str) -> Path:
    return Path(mkdtemp(dir=directory), quote(name, safe=" ,+=()"))


def _write_table(
    table: pl.DataFrame, name: str, asset_input: AssetInput, directory: Path
) -> list[str]:
    parts = {name: table}
    if (column := asset_input.split_by) is not None:
        if column not in table.columns:
            raise InputError(
                f"{name!r} has no column {column!r}. {format_choices(column, table.columns)}"
            )
        groups = table.partition_by(column, as_dict=True).items()
        # A null value gets no suffix, so its file name cannot collide with a string value's.
        parts = {name + ("" if v is None else f"_{v}"): part for (v,), part in groups}
    paths = []
    for stem, part in parts.items():
        path = _create_file_path(directory, f"{stem}.{asset_input.format}")
        if asset_input.format == "csv":
            content, metadata = encode_frame_csv(
                part, name, "Use AssetInput(..., format='parquet')."
            )
            path.write_bytes(content)
            path.with_name(_SIDECAR_NAME).write_text(json.dumps(metadata))
        else:
            part.rechunk().write_parquet(path)
        paths.append(str(path))
    return paths
