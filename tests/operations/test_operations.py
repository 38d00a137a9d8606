"""A creator's three phases, its sandbox, and unit failures."""

import os
import sys
from pathlib import Path

import pytest
from sample_operations import (
    Add,
    OverItems,
    Score,
    build_lower_bound,
    draft_item,
    get_counts,
    get_names,
    read_number,
    read_numbers,
)

from artisan_dagster import (
    ArtifactResult,
    DataArtifact,
    ExecuteInput,
    Filter,
    InputSpec,
    MetricArtifact,
    OperationDefinition,
    OutputSpec,
    PostprocessInput,
    PreprocessInput,
)


class ThroughFiles(OverItems):
    name = "through_files"
    inputs = {"data": InputSpec(artifact_type="data", materialize_as=".txt")}

    def preprocess(self, inputs):
        (source,) = inputs.input_artifacts["data"]
        (inputs.preprocess_dir / "prepared").write_text(source.materialized_path.name)
        return {"prepared": inputs.preprocess_dir / "prepared", "path": source.materialized_path}

    def execute(self, inputs):
        assert not any(inputs.execute_dir.iterdir())
        name = inputs.inputs["prepared"].read_text()
        (inputs.execute_dir / "deep").mkdir()
        (inputs.execute_dir / "deep" / name).write_bytes(inputs.inputs["path"].read_bytes())
        inputs.inputs["path"].write_text("a tool may edit its input")
        return {"note": name}

    def postprocess(self, inputs):
        drafts = [
            DataArtifact.draft(path, path.name, inputs.step_number, inputs.memory_outputs)
            for path in inputs.file_outputs
        ]
        return ArtifactResult(artifacts={"data": drafts})


def test_files_and_values_pass_through_the_three_phases(new_pipeline, ingest, tmp_path):
    pipeline = new_pipeline(working_root=tmp_path / "work")
    result = pipeline.run(ThroughFiles, {"data": ingest(pipeline)}, execution={"max_workers": 1})
    assert [(a.filename, a.metadata["note"]) for a in result.artifacts("data")] == [
        (name, name) for name in ("a.txt", "b.txt", "c.txt")
    ]
    assert read_numbers(result) == read_numbers(pipeline[0]) == [1, 2, 3]
    assert not any((tmp_path / "work").iterdir())


def test_an_operation_can_be_called_directly(tmp_path):
    operation, artifacts = Add(params={"amount": 5}), {"data": [draft_item("a", 1).finalize()]}
    prepared = operation.preprocess(
        PreprocessInput(preprocess_dir=tmp_path, input_artifacts=artifacts)
    )
    value = operation.execute(ExecuteInput(execute_dir=tmp_path, inputs=prepared))
    postprocess_input = PostprocessInput(
        step_number=0, postprocess_dir=tmp_path, memory_outputs=value
    )
    assert read_number(operation.postprocess(postprocess_input).artifacts["data"][0]) == 6
    assert OperationDefinition.get("add") is Add


class Describe(OverItems):
    name = "describe"

    def create_drafts(self, items):
        return [
            draft_item(f"{i.original_name} {i.is_hydrated} {bool(i.materialized_path)}", 0)
            for i in items
        ]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, "a True True"),
        ({"materialize": False}, "a True False"),
        ({"hydrate": False}, "a False False"),
    ],
)
def test_the_input_spec_controls_hydration_and_materialization(pipeline, ingest, spec, expected):
    class Limited(Describe):
        inputs = {"data": InputSpec(**spec)}

    assert get_names(pipeline.run(Limited, {"data": ingest(pipeline, a=1)})) == [expected]


def test_a_failing_item_is_in_the_result(pipeline, ingest):
    result = pipeline.run(Add, {"data": ingest(pipeline)}, {"fail_on": [2]})
    assert (result.success, result.has_failures, result.status) == (False, True, "partial")
    assert (result.total_count, result.succeeded_count, get_names(result)) == (3, 2, ["a", "c"])
    (failure,) = result.failures
    assert (failure.item, failure.error) == ("b", "ValueError: cannot add to 2")
    assert (failure.log, "in create_drafts" in failure.traceback) == ("looking at b\n", True)
    assert not pipeline.finalize()["overall_success"]


def test_fail_fast_has_no_outputs_and_does_not_raise(pipeline, ingest):
    result = pipeline.run(
        Add, {"data": ingest(pipeline)}, {"fail_on": [2]}, failure_policy="fail_fast"
    )
    assert (result.status, get_names(result), result.failures[0].item) == ("failed", [], "b")
    assert pipeline.run(Score, {"data": result.output("data")}).status == "skipped"


class ReturnInvalidResult(OverItems):
    """Each item's name selects an invalid result."""

    name = "return_invalid_result"
    outputs = {"data": OutputSpec(infer_lineage_from={"inputs": ["data"]})}

    def create_drafts(self, items):
        return items[0].original_name

    def postprocess(self, inputs):
        def build_result(*drafts):
            return ArtifactResult(artifacts={"data": list(drafts)})

        return {
            "good": lambda: build_result(draft_item("good", 1)),
            "empty": build_result,
            "undeclared": lambda: ArtifactResult(artifacts={"dta": [draft_item("x", 1)]}),
            "unlisted": lambda: ArtifactResult(artifacts={"data": draft_item("x", 1)}),
            "nothing": lambda: None,
            "refused": lambda: ArtifactResult(success=False, error="not today"),
            "text": lambda: build_result(DataArtifact.draft("text", "x")),
            "no_file": lambda: build_result(DataArtifact.draft(Path("absent"), "x")),
            "no_json": lambda: build_result(MetricArtifact.draft({"x": object()}, "x")),
            "bad_json": lambda: build_result(MetricArtifact(content=b"[1", original_name="x")),
            "bad_name": lambda: build_result(draft_item("\udcff", 1)),
            "exit": lambda: sys.exit(3),
        }[inputs.memory_outputs]()


def test_an_invalid_result_fails_only_its_unit_with_a_specific_error(pipeline, ingest):
    expected = {
        "empty": "required=False",
        "undeclared": "Did you mean 'data'",
        "unlisted": "must be a list",
        "nothing": "must return an ArtifactResult",
        "refused": "not today",
        "text": "text.encode()",
        "no_file": "absent",
        "no_json": "cannot be stored as JSON",
        "bad_json": "JSON",
        "bad_name": "surrogates",
        "exit": "SystemExit: 3",
    }
    result = pipeline.run(
        ReturnInvalidResult, {"data": ingest(pipeline, good=1, **dict.fromkeys(expected, 0))}
    )
    errors = {failure.item: failure.error for failure in result.failures}
    assert (get_names(result), errors.keys()) == (["good"], expected.keys())
    assert [name for name in expected if expected[name] not in errors[name]] == []


def test_an_output_of_the_wrong_type_fails_its_unit(pipeline, ingest):
    class Mistyped(Score):
        def create_drafts(self, items):
            return [draft_item("x", 1)]

    result = pipeline.run(Mistyped, {"data": ingest(pipeline, a=1)})
    assert "declared as 'metric', but 'x' is 'data'" in result.failures[0].error


def test_an_empty_branch_skips_only_its_dependants(pipeline, ingest):
    data = ingest(pipeline)
    pipeline.run(Score, {"data": data})
    none = pipeline.run(Filter, {"passthrough": data}, build_lower_bound(99))
    skipped = pipeline.run(Add, {"data": none.output("passthrough")})
    further = pipeline.run(Score, {"data": skipped.output("data")})
    unrelated = pipeline.run(Add, {"data": data})
    assert [step.metadata["skip_reason"] for step in (skipped, further)] == ["empty_inputs"] * 2
    assert (get_counts(unrelated), read_numbers(unrelated)) == ((3, 0, 0), [2, 3, 4])
    assert pipeline.finalize()["overall_success"]


class ReadEnvironment(OverItems):
    name = "read_environment"
    cacheable = False

    def create_drafts(self, items):
        text = Path("relative.txt").read_text()
        os.chdir("/")
        return [draft_item(f"{text} {os.environ['SAMPLE_SETTING']}", 0)]


def test_a_worker_has_the_callers_directory_and_environment(
    pipeline, ingest, tmp_path, monkeypatch
):
    data = ingest(pipeline)
    for word in ("one", "two"):
        (tmp_path / word).mkdir()
        (tmp_path / word / "relative.txt").write_text(word)
        monkeypatch.chdir(tmp_path / word)
        monkeypatch.setenv("SAMPLE_SETTING", word.upper())
        result = pipeline.run(ReadEnvironment, {"data": data})
        assert get_names(result) == [f"{word} {word.upper()}"] * 3
