"""`PipelineManager` from a test, a script and a notebook."""

import csv
import io
import statistics

import nbformat
import pytest
from nbclient import NotebookClient
from sample_operations import Add, get_names, read_numbers

from artisan_dagster import InputError, PipelineManager, tutorial_setup
from artisan_dagster.examples import DataGenerator, DataTransformer, MetricCalculator, Wait

USES_DELTA_FIRST = """
import deltalake
import polars as pl

pl.DataFrame({"x": range(100_000)}).write_delta("warm", mode="overwrite")
assert pl.read_delta("warm").group_by("x").len().height == 100_000
"""

OPERATION = """
import sys
from enum import StrEnum

from pydantic import BaseModel

from artisan_dagster import ArtifactResult, InputSpec, MetricArtifact, OperationDefinition
from artisan_dagster import OutputSpec, PipelineManager
from artisan_dagster.examples import DataGenerator


class Inspect(OperationDefinition):
    name = "inspect"

    class InputRole(StrEnum):
        data = "data"

    class OutputRole(StrEnum):
        metrics = "metrics"

    inputs = {"data": InputSpec(artifact_type="data")}
    outputs = {"metrics": OutputSpec(artifact_type="metric", infer_lineage_from={"inputs": ["data"]})}

    class Params(BaseModel):
        depth: int = 1

    params: Params = Params()

    def preprocess(self, inputs):
        return {}

    def execute(self, inputs):
        return {"found": look()}

    def postprocess(self, inputs):
        return ArtifactResult(artifacts={"metrics": [MetricArtifact.draft(inputs.memory_outputs, "m")]})


def report():
    with PipelineManager.create("inspect", "delta") as pipeline:
        data = pipeline.run(DataGenerator, params={"count": 2}).output("datasets")
        result = pipeline.run(Inspect, {"data": data})
    print(result.executed_count, result.artifacts("metrics")[0].values["found"])
"""


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_its_workers_skip_heavy_imports(tmp_path, run_python):
    starts = 'print("started", file=open("starts", "a"))\n'
    ending = """
def look():
    return sorted({"dagster", "deltalake", "polars", "pyarrow"} & sys.modules.keys())

report()
print("dagster" in sys.modules)
"""
    (tmp_path / "script.py").write_text(f"{starts}{USES_DELTA_FIRST}{OPERATION}\n{ending}")
    assert run_python("script.py").splitlines() == ["2 []", "False"]
    assert (tmp_path / "starts").read_text() == "started\n"


@pytest.mark.slow
def test_a_notebook_runs_its_latest_definitions(tmp_path):
    first, second = (f"def look():\n    return {word!r}\nreport()" for word in ("first", "second"))
    cells = [USES_DELTA_FIRST, OPERATION, first, second, OPERATION, first]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [o.text for cell in notebook.cells for o in cell.outputs if o.get("name") == "stdout"]
    assert "".join(outputs).splitlines() == ["2 first", "2 second", "0 first"]


def test_a_pipeline_lists_and_summarizes_its_steps(pipeline, ingest, capfd):
    assert not pipeline
    data = ingest(pipeline)
    pipeline.run(Add, {"data": data})
    pipeline.run(Add, {"data": data}, {"amount": 2})
    assert (len(pipeline), pipeline.current_step, "add" in pipeline) == (3, 3, True)
    assert [step.step_name for step in pipeline[1:]] == ["add", "add"]
    assert pipeline.output("add", "data") == pipeline[2].output("data")
    assert pipeline.output("add", "data", step_number=1) == pipeline[1].output("data")
    summary = pipeline.finalize()
    assert summary == pipeline.finalize()
    assert (summary["pipeline_name"], summary["total_steps"]) == ("test", 3)
    assert [(step["name"], step["succeeded"]) for step in summary["steps"]] == [
        ("ingest", 3),
        ("add", 3),
        ("add", 3),
    ]
    assert capfd.readouterr() == ("", "")
    with pytest.raises(InputError, match="finalized"):
        pipeline.run(Add, {"data": data})


def test_an_earlier_runs_outputs_can_be_wired(new_pipeline, ingest):
    earlier = new_pipeline()
    data = ingest(earlier)
    artifacts = earlier[0].artifacts("data")
    for inputs in (data, artifacts, artifacts.ids):
        assert read_numbers(new_pipeline().run(Add, {"data": inputs})) == [2, 3, 4]


def read_scores(artifact):
    return [float(row["score"]) for row in csv.DictReader(io.StringIO(artifact.content.decode()))]


def test_the_example_operations_compute_correct_values(pipeline):
    generated = pipeline.run(DataGenerator, params={"count": 2, "rows_per_file": 5, "seed": 1})
    params = {"scale_factor": 2, "noise_amplitude": 0, "variants": 2, "output_prefix": "x"}
    scaled = pipeline.run(DataTransformer, {"dataset": generated.output("datasets")}, params)
    measured = pipeline.run(MetricCalculator, {"dataset": scaled.output("dataset")})
    first = generated.artifacts("datasets")[0]
    assert (first.columns, first.row_count) == (["id", "x", "y", "z", "score"], 5)
    assert get_names(scaled, "dataset")[:2] == ["dataset_00000_0_x", "dataset_00000_1_x"]
    doubled = [score * 2 for score in read_scores(first)]
    assert read_scores(scaled.artifacts("dataset")[0]) == pytest.approx(doubled)
    values = measured.artifacts("metrics")[0].values
    assert values["distribution"]["median"] == pytest.approx(statistics.median(doubled))
    assert values["summary"]["row_count"] == 5
    waited = pipeline.run(Wait, params={"duration": 0}).artifacts("output")[0]
    assert (waited.filename, waited.columns) == ("wait_marker.csv", ["requested", "actual"])


def test_tutorial_setup_deletes_only_its_run_directory(tmp_path, ingest):
    env = tutorial_setup("demo", base_dir=tmp_path)
    with PipelineManager.create("demo", env.delta_root, env.staging_root, env.working_root) as run:
        assert read_numbers(run.run(Add, {"data": ingest(run)})) == [2, 3, 4]
    assert any(tutorial_setup("demo", base_dir=tmp_path, clean=False).delta_root.iterdir())
    assert not any(tutorial_setup("demo", base_dir=tmp_path).delta_root.iterdir())
    for name in ("", ".", "..", "../items", str(tmp_path)):
        with pytest.raises(InputError, match="inside runs/"):
            tutorial_setup(name, base_dir=tmp_path)
    assert (tmp_path / "items" / "a.csv").exists()
