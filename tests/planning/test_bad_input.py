"""Invalid input raises at the call, names its cause and the valid choices, and stores nothing."""

import os
from enum import StrEnum

import polars as pl
import pytest
from sample_operations import Add, Join, OverItems, Score, Split, read_numbers

from artisan_dagster import (
    ArtisanError,
    DataArtifact,
    IngestData,
    IngestFiles,
    InputError,
    InputSpec,
    Merge,
    OperationDefinition,
    OutputSpec,
    PipelineManager,
)


def test_each_invalid_argument_is_named_in_the_error(
    pipeline, new_pipeline, ingest, store_files, tmp_path
):
    data = ingest(pipeline)
    metrics = pipeline.run(Score, {"data": data}).output("metrics")
    mixed = pipeline.run(Merge, [data, metrics]).output("merged")
    foreign = ingest(new_pipeline(delta_root=tmp_path / "other"))
    items, valid_inputs = tmp_path / "items", {"data": data}
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "link.csv").symlink_to("absent")
    run, before = pipeline.run, store_files()
    invalid_calls = {
        r"no input role 'dta'. Did you mean 'data'\?": lambda: run(Add, {"dta": data}),
        "needs the input 'right'": lambda: run(Join, {"left": data}),
        r"pass a dict of \['left', 'right'\]": lambda: run(Join, [data, data]),
        r"no param 'amuont'. Did you mean 'amount'\?": lambda: run(
            Add, valid_inputs, {"amuont": 1}
        ),
        "no param 'size'. Valid choices: 'parts'": lambda: run(Split, valid_inputs, {"size": 1}),
        "params.amount: .*valid integer.*'many'": lambda: run(
            Add, valid_inputs, {"amount": "many"}
        ),
        "params must be a dict": lambda: run(Add, valid_inputs, [1]),
        "no key 'workers'.*'max_workers'": lambda: run(Add, valid_inputs, execution={"workers": 1}),
        "artifacts_per_unit": lambda: run(Add, valid_inputs, execution={"artifacts_per_unit": 0}),
        "no key 'cpu'.*'cpus'": lambda: run(Add, valid_inputs, resources={"cpu": 1}),
        "backend 'lcoal'.*'local'": lambda: run(Add, valid_inputs, backend="lcoal"),
        "'continue', 'fail_fast'": lambda: run(Add, valid_inputs, failure_policy="stop"),
        "takes 'data' artifacts, but got 'metric'": lambda: run(Add, {"data": metrics}),
        "got 'metric' artifacts": lambda: run(Add, {"data": mixed}),
        "takes 'file_ref' artifacts": lambda: run(IngestData, [data]),
        r"step.output\(role\)": lambda: run(Add, {"data": pipeline[0]}),
        "cannot be NoneType": lambda: run(Add, {"data": None}),
        "IngestData": lambda: run(Add, [items / "a.csv"]),
        "no artifact with the id 'f{32}'": lambda: run(Add, {"data": ["f" * 32]}),
        "not in this store": lambda: run(Add, {"data": foreign}),
        "Pass the class itself": lambda: run(Add(), valid_inputs),
        "abstract": lambda: run(IngestFiles, [items]),
        "No step named|No step is named 'ingset'. Did you mean 'ingest'": lambda: pipeline.output(
            "ingset", "data"
        ),
        "no output 'files'. Valid choices: 'data'": lambda: pipeline.output("ingest", "files"),
        "no output 'metric'. Did you mean 'metrics'": lambda: pipeline[1].artifacts("metric"),
        f"{items}/d.csv does not exist.*'a.csv'": lambda: run(
            IngestData, [items / "a.csv", items / "d.csv"]
        ),
        r"\*.tsv matches no files.*'a.csv'": lambda: run(IngestData, [items / "*.tsv"]),
        "empty holds no files": lambda: run(IngestData, [tmp_path / "empty"]),
        "pipe is not a regular file": lambda: run(IngestData, [tmp_path / "pipe"]),
        "link.csv does not exist": lambda: run(IngestData, [tmp_path / "broken"]),
        "empty list of paths": lambda: run(IngestData, []),
        "empty string": lambda: run(IngestData, [""]),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(InputError, match=message):
            call()
        assert store_files() == before, message
    result = run(Add, valid_inputs)
    assert (result.step_number, result.record.step_key, read_numbers(result)) == (
        3,
        "add",
        [2, 3, 4],
    )
    assert pipeline.finalize()["overall_success"]


def test_a_missing_file_is_also_a_file_not_found_error(pipeline, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.csv"):
        pipeline.run(IngestData, inputs=[tmp_path / "absent.csv"])


def test_an_invalid_setting_creates_no_store(delta_root):
    with pytest.raises(InputError, match="'all_succeeded', 'step_completed'"):
        PipelineManager.create("test", delta_root, cache_policy="always")
    assert not delta_root.exists()


class Roles(StrEnum):
    other = "other"


def run_nothing(self, inputs):
    return {}


@pytest.mark.parametrize(
    ("base", "body", "message"),
    [
        (OperationDefinition, {}, "must override one of execute"),
        (Add, {"execute_curator": run_nothing}, "must override one of execute"),
        (
            OperationDefinition,
            {"execute_curator": run_nothing, "outputs": {"out": OutputSpec()}},
            "must define OutputRole",
        ),
        (Add, {"inputs": {"renamed": InputSpec()}}, r"InputRole has the values \['data'\]"),
        (Add, {"inputs": {"data": "data"}}, "map each role to an InputSpec"),
        (Add, {"outputs": {"data": OutputSpec()}}, "must set infer_lineage_from"),
        (
            Add,
            {"outputs": {"data": OutputSpec(infer_lineage_from={"inputs": ["dta"]})}},
            "Did you mean 'data'",
        ),
        (Add, {"preprocess": OperationDefinition.preprocess}, "must override preprocess"),
        (Add, {"group_by": "zipped"}, "Did you mean 'zip'"),
        (IngestFiles, {}, "must override convert_file"),
    ],
)
def test_an_invalid_declaration_is_a_type_error(base, body, message):
    with pytest.raises(TypeError, match=message) as raised:
        type("Wrong", (base,), {"__module__": __name__, "name": "wrong", **body})
    assert isinstance(raised.value, ArtisanError)


@pytest.mark.parametrize(
    "lineage", [{}, {"input": []}, {"inputs": [], "outputs": []}, {"inputs": "data"}]
)
def test_an_invalid_lineage_rule_is_rejected(lineage):
    with pytest.raises(InputError, match="one key, 'inputs' or 'outputs'"):
        OutputSpec(infer_lineage_from=lineage)


def test_an_unknown_artifact_type_is_rejected(pipeline, ingest):
    class Typo(OverItems):
        name = "typo"
        inputs = {"data": InputSpec()}
        outputs = {"data": OutputSpec(artifact_type="metrics", infer_lineage_from={"inputs": []})}

    with pytest.raises(InputError, match="Did you mean 'metric'"):
        pipeline.run(Typo, {"data": ingest(pipeline)})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pl.DataFrame({"v": [1]}), "cannot be DataFrame"),
        (pl.DataFrame(), "cannot be DataFrame"),
        (pl.Series([1]), "cannot be Series"),
        ({"a.csv": 1}, "cannot be dict"),
        ([DataArtifact.draft(b"1", "a.csv")], "cannot be the draft DataArtifact 'a.csv'"),
    ],
)
def test_an_in_memory_input_is_reported_by_its_own_type(pipeline, value, expected):
    with pytest.raises(InputError, match=f"{expected}.*IngestData"):
        pipeline.run(IngestData, {"file": value})
