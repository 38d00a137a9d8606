"""Large files, file references, and custom artifact types."""

import json
import pickle
from datetime import date
from enum import Enum
from pathlib import Path
from typing import ClassVar

import polars as pl
import pytest
from pydantic import BaseModel
from sample_operations import (
    Add,
    OverItems,
    draft_item,
    get_counts,
    get_names,
    read_number,
    read_numbers,
)

from artisan_dagster import (
    Artifact,
    ArtifactResult,
    ArtifactStore,
    ArtifactTypeDef,
    ArtifactTypes,
    DataArtifact,
    FileRefArtifact,
    IngestData,
    IngestPipelineStep,
    InputError,
    InputSpec,
    LargeFileArtifact,
    Merge,
    OutputSpec,
    metadata_from_json,
    metadata_to_json,
)

LARGE = 3 << 20


class AnyType(OverItems):
    inputs = {"data": InputSpec()}
    outputs = {"data": OutputSpec(infer_lineage_from={"inputs": ["data"]})}


class Size(AnyType):
    name = "size"

    def create_drafts(self, items):
        return [
            draft_item(i.materialized_path.name, i.materialized_path.stat().st_size) for i in items
        ]


class Inflate(AnyType):
    name = "inflate"
    form: str

    def execute(self, inputs):
        (source,) = inputs.inputs["data"]
        directory = inputs.files_dir if "kept" in self.form else inputs.execute_dir
        path = directory / f"{source.original_name}.bin"
        path.write_bytes(b"x" * LARGE)
        if self.form == "bytes":
            return [DataArtifact.draft(path.read_bytes(), path.name)]
        if self.form == "path":
            return [DataArtifact.draft(path, path.name)]
        if "reference" in self.form:
            return [FileRefArtifact.draft(path)]
        return [LargeFileArtifact.draft(external_path=path)]


@pytest.mark.parametrize("form", ["bytes", "path", "large file", "kept large file", "reference"])
def test_large_equal_content_is_stored_once_outside_the_tables(pipeline, ingest, store_files, form):
    data = ingest(pipeline)
    inflated = pipeline.run(Inflate, {"data": data}, {"form": form})
    sizes = pipeline.run(Size, {"data": inflated.output("data")})
    assert (get_names(sizes), read_numbers(sizes)) == (["a.bin", "b.bin", "c.bin"], [LARGE] * 3)
    assert inflated.artifacts("data")[1].content == b"x" * LARGE
    assert [path.stat().st_size for path in store_files()].count(LARGE) == 1
    assert get_counts(pipeline.run(Inflate, {"data": data}, {"form": form})) == (0, 3, 0)


def test_a_large_ingested_file_is_copied(pipeline, tmp_path):
    path = tmp_path / "large.csv"
    path.write_bytes(b"v\n" + b"1\n" * LARGE)
    (large,) = pipeline.run(IngestData, inputs=[path]).artifacts("data")
    path.write_bytes(b"edited")
    assert (large.size_bytes, large.columns, large.content[-2:]) == (2 + 2 * LARGE, ["v"], b"1\n")
    copies = [large.model_copy(deep=True), pickle.loads(pickle.dumps(large))]
    assert [len(copy.content) for copy in copies] == [large.size_bytes] * 2
    assert copies == [large, large]
    assert "large" in repr(large)


def test_a_file_reference_reads_this_runs_path_and_checks_its_hash(
    new_pipeline, write_items, tmp_path
):
    (path,) = write_items(a=1)
    first = new_pipeline().run(Merge, inputs=[path]).artifacts("merged")
    assert first[0].path == str(path)
    moved = path.parent.rename(tmp_path / "moved") / path.name
    write_items(a=2)
    pipeline = new_pipeline()
    second = pipeline.run(Merge, inputs=[moved])
    (reference,) = second.artifacts("merged")
    assert ([reference.artifact_id], reference.path) == (first.ids, str(moved))
    assert read_number(reference) == 1
    moved.write_text("v\n9\n")
    with pytest.raises(InputError, match="has changed"):
        reference.read_content()
    assert "has changed" in pipeline.run(Size, {"data": second.output("merged")}).failures[0].error


class Method(Enum):
    XRAY = "x-ray"


class Cell(BaseModel):
    edge: float


class Structure(Artifact):
    artifact_type: str = "structure"
    chains: int = 1
    method: Method = Method.XRAY
    solved: date = date(2020, 1, 2)
    cell: Cell = Cell(edge=1.5)
    ligands: set[str] = set()
    lengths: dict[int, tuple[int, int]] = {}
    origin: Path | None = None


class StructureType(ArtifactTypeDef):
    key = "structure"
    model = Structure


class Fold(AnyType):
    name = "fold"
    outputs = {
        "data": OutputSpec(artifact_type="structure", infer_lineage_from={"inputs": ["data"]})
    }

    def create_drafts(self, items):
        fields = {"ligands": {"ATP", "MG"}, "lengths": {2: (1, 9), 1: (3, 4)}, "origin": Path("x")}
        return [
            Structure.draft(b"ATOM", "fold.pdb", chains=read_number(i), **fields) for i in items
        ]


class CountChains(OverItems):
    name = "count_chains"
    inputs = {"data": InputSpec(artifact_type="structure")}

    def create_drafts(self, items):
        return [draft_item(i.materialized_path.read_text(), i.chains) for i in items]


def test_a_type_may_only_add_fields(pipeline, ingest):
    folded = pipeline.run(Fold, {"data": ingest(pipeline)})
    assert folded.failures == []
    artifact = folded.artifacts("data")[1]
    assert (type(artifact), artifact.filename, artifact.chains) == (Structure, "fold.pdb", 2)
    assert (artifact.method, artifact.solved, artifact.cell) == (
        Method.XRAY,
        date(2020, 1, 2),
        Cell(edge=1.5),
    )
    assert (artifact.ligands, artifact.origin) == ({"ATP", "MG"}, Path("x"))
    assert artifact.lengths == {1: (3, 4), 2: (1, 9)}
    counted = pipeline.run(CountChains, {"data": folded.output("data")})
    assert (get_names(counted), read_numbers(counted)) == (["ATOM"] * 3, [1, 2, 3])
    with pytest.raises(InputError, match="got 'structure'"):
        pipeline.run(Add, {"data": folded.output("data")})


def test_custom_fields_change_the_artifact_id():
    def compute_id(**fields):
        return Structure.draft(b"", "a", **fields).finalize().artifact_id

    assert compute_id(chains=1) != compute_id(chains=2)
    assert compute_id(lengths={1: (0, 0), 2: (0, 0)}) == compute_id(lengths={2: (0, 0), 1: (0, 0)})


class Reading(Artifact):
    POLARS_SCHEMA: ClassVar = {
        "artifact_id": pl.String,
        "origin_step_number": pl.Int32,
        "original_name": pl.String,
        "celsius": pl.Float64,
        "metadata": pl.String,
    }
    artifact_type: str = "reading"
    celsius: float | None = None

    @classmethod
    def draft(cls, celsius, original_name, step_number):
        return cls(
            celsius=celsius,
            original_name=original_name,
            origin_step_number=step_number,
            metadata={"probe": 7},
        )

    def _finalize_content(self):
        return json.dumps(self.celsius).encode()

    def _materialize_content(self, directory):
        path = directory / f"{self.artifact_id}.txt"
        path.write_text(f"{self.celsius} C")
        self.materialized_path = path
        return path

    def to_row(self):
        row = {name: getattr(self, name) for name in self.POLARS_SCHEMA}
        return row | {"metadata": metadata_to_json(self.metadata)}

    @classmethod
    def from_row(cls, row):
        fields = {name: row[name] for name in cls.POLARS_SCHEMA}
        return cls(**fields | {"metadata": metadata_from_json(row["metadata"])})


class ReadingType(ArtifactTypeDef):
    key = "reading"
    table_path = "artifacts/readings"
    model = Reading


class Probe(AnyType):
    name = "probe"

    def create_drafts(self, items):
        return items

    def postprocess(self, inputs):
        drafts = [
            Reading.draft(read_number(i) / 2, i.original_name, inputs.step_number)
            for i in inputs.memory_outputs
        ]
        return ArtifactResult(artifacts={"data": drafts})


def test_a_type_may_override_its_serialization(
    pipeline, new_pipeline, ingest, delta_root, tmp_path
):
    data = ingest(pipeline)
    probed = pipeline.run(Probe, {"data": data})
    artifact = ArtifactStore(delta_root).get_artifact(probed.artifacts("data").ids[2], "reading")
    assert (type(artifact), artifact.celsius, artifact.metadata) == (Reading, 1.5, {"probe": 7})
    assert artifact.materialize_to(tmp_path).read_text() == "1.5 C"
    assert read_numbers(pipeline.run(Size, {"data": probed.output("data")})) == [5, 5, 5]
    later = pipeline.run(Probe, {"data": data}, skip_cache=True)
    assert later.artifacts("data").ids == probed.artifacts("data").ids
    params = {"source_delta_root": delta_root, "source_step": 1}
    copied = new_pipeline(delta_root=tmp_path / "other").run(IngestPipelineStep, params=params)
    assert [reading.celsius for reading in copied.artifacts("reading")] == [0.5, 1, 1.5]


def test_a_type_is_registered_once():
    assert (ArtifactTypes.READING, "reading" in ArtifactTypes) == ("reading", True)
    assert ArtifactTypeDef.get_model("reading") is Reading
    assert ArtifactTypeDef.get_schema("reading")["celsius"] == pl.Float64
    with pytest.raises(ValueError, match="already registered"):

        class DuplicateType(ArtifactTypeDef):
            key = "reading"
            model = Structure
