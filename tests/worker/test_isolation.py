"""Later mutations by a unit or by the caller never change a result."""

import threading
import warnings
from pathlib import Path

import pytest
from pydantic import BaseModel
from sample_operations import (
    Add,
    OverItems,
    Score,
    Split,
    build_lower_bound,
    draft_item,
    get_counts,
    read_number,
    read_numbers,
)

from artisan_dagster import (
    ArtifactResult,
    ArtifactStore,
    DataArtifact,
    Filter,
    StoreError,
    gc,
    operation,
)


class Appends(OverItems):
    name = "appends"
    calls: int = 0

    class Params(BaseModel):
        seen: list[int] = []

    params: Params = Params()

    def create_drafts(self, items):
        self.calls += 1
        self.params.seen.append(read_number(items[0]))
        return [draft_item("sum", sum(self.params.seen) * self.calls)]


@pytest.mark.parametrize("backend", ["local", "in_process"])
@pytest.mark.parametrize("seen", [[10], [10, *[0] * 50_000]], ids=["small", "large"])
def test_a_mutated_param_does_not_reach_other_items(pipeline, ingest, seen, backend):
    data = ingest(pipeline, **{f"i{n}": n for n in range(6)})
    result = pipeline.run(Appends, data, {"seen": seen}, backend, execution={"max_workers": 1})
    assert read_numbers(result) == [10, 11, 12, 13, 14, 15]


def test_submit_copies_params_at_call_time(pipeline, ingest):
    gate = threading.Event()

    @operation(cacheable=False)
    def wait_for_gate(data: DataArtifact) -> bytes:
        assert gate.wait(60)
        return data.content

    @operation
    def echo_settings(data: DataArtifact, settings: dict) -> dict:
        return settings

    blocked_output = pipeline.submit(
        wait_for_gate, ingest(pipeline, a=1), backend="in_process"
    ).output("data")
    settings, futures = {"solver": {}}, []
    for kelvin in (280, 300):
        settings["solver"]["kelvin"] = kelvin
        futures.append(pipeline.submit(echo_settings, blocked_output, {"settings": settings}))
    gate.set()
    values = [future.result().artifacts("metrics")[0].values for future in futures]
    assert values == [{"solver": {"kelvin": 280}}, {"solver": {"kelvin": 300}}]


class Frames(OverItems):
    name = "frames"
    directory: str
    padding: int

    def create_drafts(self, items):
        drafts, path = [], Path(self.directory, "frame.csv")
        for frame in range(3):
            path.write_text(f"v\n{frame}\n{' ' * self.padding}")
            drafts.append(DataArtifact.draft(path, f"frame{frame}.csv"))
        return drafts


def test_overwriting_a_drafted_file_keeps_its_content_or_fails_the_unit(pipeline, ingest, tmp_path):
    data, params = ingest(pipeline, a=1), {"directory": str(tmp_path)}
    assert read_numbers(pipeline.run(Frames, data, params | {"padding": 0})) == [0, 1, 2]
    (failure,) = pipeline.run(Frames, data, params | {"padding": 100_000}).failures
    assert "changed after it was drafted as 'frame0.csv'" in failure.error


@pytest.mark.parametrize("aggregate", [None, "any", "all", "min", "mean"])
@pytest.mark.parametrize("failing_step", ["add", "score"])
def test_a_failed_child_counts_as_a_missing_value(pipeline, ingest, failing_step, aggregate):
    data = ingest(pipeline, a=1)
    failing = {failing_step: {"fail_on": [10]}}
    parts = pipeline.run(Split, data).output("data")
    parts = pipeline.run(Add, parts, {"amount": 0} | failing.get("add", {})).output("data")
    assert pipeline.run(Score, parts, failing.get("score")).succeeded_count == 1
    kept = pipeline.run(Filter, data, build_lower_bound(10, aggregate=aggregate))
    (criterion,) = kept.metadata["diagnostics"]["criteria"]
    assert (kept.total_count, criterion["missing_count"]) == (
        (1, 0) if aggregate == "any" else (0, 1)
    )


class Interrupts(OverItems):
    name = "interrupts"

    def create_drafts(self, items):
        if read_number(items[0]) == 2:
            raise KeyboardInterrupt
        return [draft_item("same", read_number(items[0]))]


def test_an_item_that_raises_keyboard_interrupt_fails_alone(pipeline, ingest):
    result = pipeline.run(Interrupts, ingest(pipeline))
    assert (read_numbers(result), get_counts(result)) == ([1, 3], (3, 0, 1))


def test_evicted_content_is_an_error_to_read(new_pipeline, ingest, delta_root):
    ids = []
    for amount in (100, 200):
        with new_pipeline() as pipeline:
            ids += (
                pipeline.run(Add, ingest(pipeline, a=1), {"amount": amount}).artifacts("data").ids
            )
    gc(delta_root, apply=True)
    old, new = ArtifactStore(delta_root).get_artifacts(ids)
    assert (old.is_hydrated, read_number(new)) == (False, 201)
    with pytest.raises(StoreError, match="`gc` evicted it"):
        read_number(old)


SCRIPT = """
from enum import StrEnum
from artisan_dagster import *

class Primer(Artifact):
    artifact_type: str = "primer"
    organism: str = ""

class PrimerType(ArtifactTypeDef):
    key = "primer"
    model = Primer

class Design(OperationDefinition):
    name = "design"
    cacheable = True
    class OutputRole(StrEnum):
        primer = "primer"
    outputs = {"primer": OutputSpec(artifact_type="primer", infer_lineage_from={"inputs": []})}
    def execute(self, inputs):
        return Primer.draft(b"GATTACA", "p.fasta", organism="yeast")
    def postprocess(self, inputs):
        return ArtifactResult(artifacts={"primer": [inputs.memory_outputs]})

for _ in range(2):
    with PipelineManager.create("p", "delta") as pipeline:
        result = pipeline.run(Design)
        print(result.executed_count, result.artifacts("primer")[0].organism)
"""


@pytest.mark.slow
def test_a_custom_type_and_repeated_defaults_in_a_script_are_cached(tmp_path, run_python):
    (tmp_path / "design.py").write_text(SCRIPT)
    assert run_python("design.py").splitlines() == ["1 yeast", "0 yeast"]


class LeavesFiles(OverItems):
    """Counts the entries in its directories, then creates files in each during postprocess."""

    name = "leaves_files"
    _directories: list = []

    def preprocess(self, inputs):
        self._directories = [
            inputs.preprocess_dir,
            inputs.input_artifacts["data"][0].materialized_path.parent,
        ]
        return inputs.input_artifacts

    def execute(self, inputs):
        self._directories.append(inputs.execute_dir)

    def postprocess(self, inputs):
        directories = [*self._directories, inputs.postprocess_dir]
        entry_count = sum(len(list(directory.iterdir())) for directory in directories)
        for directory in directories:
            (directory / "index").mkdir()
            (directory / "late.txt").touch()
        warnings.warn("low signal", stacklevel=1)
        return ArtifactResult(artifacts={"data": [draft_item("entry_count", entry_count)]})


def test_each_unit_has_empty_directories_and_logs_its_warnings(pipeline, ingest, read_table):
    data = ingest(pipeline, **{f"i{n}": n for n in range(20)})
    result = pipeline.run(LeavesFiles, data, execution={"max_workers": 1})
    assert read_numbers(result) == [1] * 20
    assert read_table("executions")["log"].str.contains("low signal").sum() == 20
