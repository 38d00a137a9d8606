"""Operations whose outputs `gc` cannot recompute, and operations that write to `files_dir`."""

import os
from enum import StrEnum
from pathlib import Path

from polling import wait_until
from sample_operations import FROM_DATA, Add, OverItems, Total, draft_item, read_number

from artisan_dagster import (
    CompositeDefinition,
    ExecutionConfigArtifact,
    FileRefArtifact,
    IngestFiles,
    InputSpec,
    OutputSpec,
)


class AddNoise(OverItems):
    name = "add_noise"

    def create_drafts(self, items):
        noise = int.from_bytes(os.urandom(6))
        return [draft_item(i.original_name, noise, parents=[i]) for i in items]


class Sample(AddNoise):
    name = "sample"
    cacheable = False


class AddOffsetFile(OverItems):
    name = "add_offset_file"
    offset_file: Path

    def create_drafts(self, items):
        offset = int(self.offset_file.read_text())
        return [draft_item(i.original_name, read_number(i) + offset, parents=[i]) for i in items]


class IngestDoubled(IngestFiles):
    name = "ingest_doubled"

    class OutputRole(StrEnum):
        data = "data"

    outputs = {"data": OutputSpec(artifact_type="data", infer_lineage_from={"inputs": ["file"]})}

    def convert_file(self, file_ref, step_number):
        return draft_item(file_ref.original_name, 2 * read_number(file_ref))


class AddToFile(Add):
    name = "add_to_file"
    inputs = {"data": InputSpec(artifact_type="file_ref")}


class WriteConfig(OverItems):
    name = "write_config"
    outputs = {"data": OutputSpec(artifact_type="config", infer_lineage_from=FROM_DATA)}
    reference_id: str

    def create_drafts(self, items):
        values = {"input": {"$artifact": self.reference_id}}
        return [ExecutionConfigArtifact.draft(values, i.original_name, parents=[i]) for i in items]


class WriteFile(OverItems):
    """Write a file and an index to `files_dir`. Output a reference, or the path as content."""

    name = "write_file"
    outputs = {"data": OutputSpec(artifact_type="any", infer_lineage_from=FROM_DATA)}
    amount: int = 0
    as_text: bool = False
    pause_file: str = ""

    def execute(self, inputs):
        (source,) = inputs.inputs["data"]
        path = inputs.files_dir / "result.csv"
        path.write_text(f"v\n{read_number(source) + self.amount}\n")
        path.with_suffix(".index").write_text("index")
        if self.pause_file:
            Path(self.pause_file).touch()
            wait_until(lambda: not Path(self.pause_file).exists())
        if self.as_text:
            return [draft_item(source.original_name, path, parents=[source])]
        return [FileRefArtifact.draft(path, parents=[source])]


class WriteUncachedFile(WriteFile):
    name = "write_uncached_file"
    cacheable = False


class SampleAndTotal(CompositeDefinition):
    """The samples are held intermediates."""

    name = "sample_and_total"

    class InputRole(StrEnum):
        data = "data"

    class OutputRole(StrEnum):
        data = "data"

    inputs = {"data": InputSpec(artifact_type="data")}
    outputs = {"data": OutputSpec(artifact_type="data")}

    def compose(self, ctx):
        samples = ctx.run(Sample, {"data": ctx.input("data")}).output("data")
        ctx.output("data", ctx.run(Total, {"data": samples}).output("data"))


class SampleTwice(SampleAndTotal):
    """The two steps are fused, and the samples are discarded."""

    name = "sample_twice"

    def compose(self, ctx):
        samples = ctx.run(Sample, {"data": ctx.input("data")}).output("data")
        ctx.output("data", ctx.run(Sample, {"data": samples}, name="again").output("data"))
