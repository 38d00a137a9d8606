"""Splits a step's grouped inputs into units, and loads the units that must run."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import polars as pl

from artisan_dagster.artifacts.registry import ArtifactTypes, get_config_references
from artisan_dagster.cache.keys import UnitLayout, compute_unit_keys
from artisan_dagster.core.records import MEMORY_BUDGET, Record
from artisan_dagster.execution.inputs import StepInputs
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.store.frames import match_values
from artisan_dagster.worker.task import Unit

_REFERENCE_BLOCK_SIZE = 256


class Units:
    """A step's units. `table` has a row for each, as returned by `compute_unit_keys`.

    For an aggregate, `streams` has the id of each role's stream, which its outputs take as parents.
    """

    def __init__(
        self,
        operation: OperationDefinition,
        inputs: StepInputs,
        columns: dict[str, pl.Series],
        spec_digest: str,
    ) -> None:
        self.operation, self.inputs = operation, inputs
        item_count = max(map(len, columns.values()), default=1)
        has_single_unit = operation.has_single_unit(len(inputs.streams))
        batch_size = 1 if operation.independent_items else operation.execution.batch_size or 1
        self.streams = None
        if operation.execution.batch_size is None and columns:
            distinct = {role: ids.unique(maintain_order=True) for role, ids in columns.items()}
            self.streams = {
                role: inputs.add_stream(ids, ArtifactTypes.ANY).stream_id
                for role, ids in distinct.items()
            }

        self.layout = UnitLayout(
            columns=columns,
            item_count=item_count,
            unit_size=max(item_count, 1) if has_single_unit else batch_size,
            has_single_unit=has_single_unit,
            is_aggregate=self.streams is not None,
            associated=self._find_associated(columns),
        )
        self.table = compute_unit_keys(spec_digest, self.layout)

    def _find_associated(self, columns: dict[str, pl.Series]) -> pl.DataFrame:
        edge_frames = [pl.DataFrame(schema={"artifact_id": pl.String, "parent_id": pl.String})]
        catalog = self.inputs.catalog
        for role, ids in columns.items():
            if types := list(self.operation.get_associated_types(role)):
                for stream in self.inputs.scope.implicit:
                    typed = catalog.describe_artifacts(catalog.read_stream(stream), "artifact_type")
                    children = typed.filter(pl.col("artifact_type").is_in(types))["artifact_id"]
                    edges = children.to_frame().join(
                        catalog.read_parent_edges(children), on="artifact_id", maintain_order="left"
                    )
                    edge_frames.append(
                        edges.filter(match_values("parent_id", ids)).select(
                            "artifact_id", "parent_id"
                        )
                    )
        return pl.concat(edge_frames).unique(maintain_order=True)

    def load_units(self, rows: pl.DataFrame, staging: Path) -> Iterator[Unit]:
        """Return an iterator over the units in `rows` of `table`, which reads content lazily."""
        catalog, specs, layout = self.inputs.catalog, self.operation.get_input_specs(), self.layout
        ids_by_role = {role: layout.select_ids(role, rows["unit"]) for role in layout.columns}
        hydrated = {
            role: self.operation.hydrate_inputs and (role not in specs or specs[role].hydrate)
            for role in ids_by_role
        }
        readers = {
            role: catalog.iter_records(ids, content=hydrated[role], strict=True)
            for role, ids in ids_by_role.items()
        }
        children = self._load_children(ids_by_role) if layout.associated.height else None
        may_have_references = any(
            stream.artifact_type in (ArtifactTypes.CONFIG, ArtifactTypes.ANY)
            for stream in self.inputs.scope.wired
        )
        units = self._iterate_units(rows, readers, children, staging)
        return self._attach_references(units) if may_have_references else units

    def _iterate_units(
        self,
        rows: pl.DataFrame,
        readers: dict[str, Iterator[Record]],
        children: dict[str, list[Record]] | None,
        staging: Path,
    ) -> Iterator[Unit]:
        unit_size = self.layout.unit_size
        for index, key in rows.select("unit", "unit_key").iter_rows():
            if unit_size == 1:
                records = {role: [next(reader)] for role, reader in readers.items()}
            else:
                records = {
                    role: _spill_content(islice(reader, unit_size), staging)
                    for role, reader in readers.items()
                }
            unit = Unit(index, key, records)
            if children:
                ids = (
                    record.artifact_id
                    for role_records in records.values()
                    for record in role_records
                )
                unit.associated = {parent: children[parent] for parent in ids if parent in children}
            yield unit

    def _load_children(self, ids_by_role: dict[str, pl.Series]) -> dict[str, list[Record]]:
        edges = self.layout.associated.filter(
            match_values("parent_id", pl.concat(ids_by_role.values()))
        )
        children: dict[str, list[Record]] = {}
        records = self.inputs.catalog.iter_records(edges["artifact_id"], strict=True)
        for parent, record in zip(edges["parent_id"], records, strict=True):
            children.setdefault(parent, []).append(record)
        return children

    def _attach_references(self, units: Iterator[Unit]) -> Iterator[Unit]:
        """Set each unit's `referenced` artifacts, with one catalog query per block of units."""
        while block := _take_block(units):
            referenced_ids = [
                [
                    i
                    for records in u.inputs.values()
                    for r in records
                    for i in get_config_references(r)
                ]
                for u in block
            ]
            loaded: dict[str, Record] = {}
            pending = {artifact_id for ids in referenced_ids for artifact_id in ids}
            while pending:
                records = list(self.inputs.catalog.iter_records(map(str, pending)))
                loaded |= {record.artifact_id: record for record in records}
                pending = {
                    i for record in records for i in get_config_references(record)
                } - loaded.keys()
            for unit, ids in zip(block, referenced_ids, strict=True):
                reached: dict[str, Record] = {}
                while ids:
                    if (record := loaded.get(ids.pop())) and record.artifact_id not in reached:
                        reached[record.artifact_id] = record
                        ids += get_config_references(record)
                unit.referenced = list(reached.values())
                yield unit


def _take_block(units: Iterator[Unit]) -> list[Unit]:
    block, size = [], 0
    for unit in islice(units, _REFERENCE_BLOCK_SIZE):
        block.append(unit)
        size += unit.count_inline_bytes()
        if size > MEMORY_BUDGET:
            break
    return block


def _spill_content(records: Iterator[Record], staging: Path) -> list[Record]:
    """Write a unit's content beyond `MEMORY_BUDGET` to files in `staging`."""
    kept, size = [], 0
    for record in records:
        size += len(record.content or b"")
        if size > MEMORY_BUDGET and record.content:
            record.path = f"{staging}/{record.content_hash}.input"
            if not os.path.exists(record.path):
                Path(record.path).write_bytes(record.content)
            record.content = None
        kept.append(record)
    return kept
