"""`@operation`, `run_operation` and the in-process backend."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, NamedTuple

import polars as pl
import pytest
from pydantic import FilePath
from sample_operations import Add, Join, build_lower_bound, get_counts, get_names, read_numbers

from artisan_dagster import (
    Artifact,
    ArtifactStore,
    CompositeDefinition,
    DataArtifact,
    DefinitionError,
    Filter,
    IngestData,
    InputError,
    MetricArtifact,
    WorkDir,
    operation,
    run_operation,
)


def parse_value(content):
    return int(content.split()[1])


@operation
def score(data: DataArtifact, factor: int = 1, name: str = "v") -> dict:
    """Score an item.

    More words.
    """
    return {name: parse_value(data.content) * factor}


@operation
def double(data: Path) -> str:
    return f"v\n{parse_value(data.read_text()) * 2}\n"


@operation(output="table")
def total(items: list[DataArtifact]) -> pl.DataFrame:
    return pl.DataFrame({"v": [sum(parse_value(item.content) for item in items)]})


def test_a_function_is_cached_for_each_item_and_feeds_filter(new_pipeline, ingest):
    def run(**items):
        pipeline = new_pipeline()
        doubled = pipeline.run(double, inputs={"data": ingest(pipeline, **items)}).output("data")
        scores = pipeline.run(score, {"data": doubled}, execution={"artifacts_per_unit": 2})
        kept = pipeline.run(Filter, inputs={"passthrough": doubled}, params=build_lower_bound(3))
        return scores, [item.filename for item in kept.artifacts("passthrough")]

    scores, kept = run(a=1, b=2, c=3)
    assert get_names(scores, "metrics") == ["a_metrics", "b_metrics", "c_metrics"]
    assert kept == ["b.csv", "c.csv"]
    assert get_counts(run(new=9, a=1, b=2, c=3)[0]) == (1, 3, 0)


def test_other_arguments_are_validated_params(pipeline, ingest):
    data = ingest(pipeline, a=2)
    result = pipeline.run(score, inputs={"data": data}, params={"factor": "3", "name": "w"})
    assert result.artifacts("metrics")[0].values == {"w": 6}
    with pytest.raises(InputError, match="Did you mean 'factor'"):
        pipeline.run(score, inputs={"data": data}, params={"facter": 2})
    with pytest.raises(InputError, match="annotate a list"):
        pipeline.run(score, inputs={"data": data}, execution={"artifacts_per_unit": "all"})


def test_the_function_stays_callable():
    assert score(DataArtifact.draft(b"v\n2\n", "a.csv"), factor=2) == {"v": 4}
    assert (score.name, score.description) == ("score", "Score an item.")


@pytest.mark.parametrize(
    ("execution", "sums", "parents"), [({}, [6], 3), ({"artifacts_per_unit": 2}, [3, 3], 2)]
)
def test_a_list_argument_declares_an_aggregate(
    pipeline, ingest, delta_root, execution, sums, parents
):
    result = pipeline.run(total, inputs={"items": ingest(pipeline)}, execution=execution)
    assert read_numbers(result, "table") == sums
    first = result.artifacts("table")[0]
    assert first.filename == "total.csv"
    assert len(ArtifactStore(delta_root).get_ancestor_artifact_ids(first.artifact_id)) == parents


def test_an_artifact_argument_is_not_materialized(pipeline, ingest):
    @operation
    def inspect_path(data: Artifact) -> dict:
        return {"path": data.materialized_path}

    result = pipeline.run(inspect_path, inputs={"data": ingest(pipeline, a=1)})
    assert result.artifacts("metrics")[0].values == {"path": None}


def test_files_are_written_in_a_work_dir_and_keep_their_names():
    @operation
    def split(table: pl.DataFrame, out: WorkDir) -> Iterator[Path]:
        assert not list(out.iterdir())
        for (key,), part in table.group_by("id", maintain_order=True):
            part.write_csv(out / f"{key}.csv")
            yield out / f"{key}.csv"

    parts = run_operation(split, {"table": ["id;v\n007;1\n008;2\n", "id,v\nx,3\n"]})["data"]
    assert [(p.filename, p.content) for p in parts] == [
        ("007.csv", b"id,v\n007,1\n"),
        ("008.csv", b"id,v\n008,2\n"),
        ("x.csv", b"id,v\nx,3\n"),
    ]


class Fit(NamedTuple):
    model: bytes
    quality: dict


def test_a_metric_describes_the_output_returned_with_it(pipeline, ingest):
    @operation(extension="bin")
    def fit(data: DataArtifact) -> Fit:
        return Fit(data.content, {"v": parse_value(data.content)})

    models = pipeline.run(fit, inputs={"data": ingest(pipeline)}).output("model")
    kept = pipeline.run(Filter, inputs={"passthrough": models}, params=build_lower_bound(2))
    assert [model.filename for model in kept.artifacts("passthrough")] == ["c.bin"]


def test_generators_pairs_and_optional_values():
    @operation
    def generate(count: int) -> list[bytes]:
        return [b"x"] * count

    @operation(group_by="cross_product")
    def pair(left: DataArtifact, right: MetricArtifact, extra: Path | None = None) -> str | None:
        return None if right.values["skip"] else f"{left.content.decode()}{extra}"

    assert [a.filename for a in run_operation(generate, params={"count": 2})["data"]] == [
        "generate_0",
        "generate_1",
    ]
    paired = run_operation(pair, {"left": ["a", "b"], "right": [{"skip": False}, {"skip": True}]})
    assert [(a.filename, a.content) for a in paired["data"]] == [
        ("left_0_right_0.csv", b"aNone"),
        ("left_1_right_0.csv", b"bNone"),
    ]


def test_a_path_param_is_keyed_by_content(new_pipeline, ingest, tmp_path):
    @operation
    def read_weights(data: DataArtifact, weights: FilePath) -> dict:
        return {"w": weights.read_text()}

    for text in ("1", "2"):
        (tmp_path / "weights").write_text(text)
        pipeline = new_pipeline()
        result = pipeline.run(
            read_weights, ingest(pipeline, a=1), {"weights": tmp_path / "weights"}
        )
        assert result.artifacts("metrics")[0].values == {"w": text}


def test_functions_fuse_in_a_composite():
    class Both(CompositeDefinition):
        name = "double_then_score"
        InputRole: ClassVar = double.InputRole
        OutputRole: ClassVar = score.OutputRole
        inputs, outputs = double.inputs, score.outputs

        def compose(self, ctx):
            doubled = ctx.run(double, inputs={"data": ctx.input("data")}).output("data")
            ctx.output("metrics", ctx.run(score, inputs={"data": doubled}).output("metrics"))

    assert run_operation(Both, {"data": "v\n4\n"})["metrics"][0].values == {"v": 8}


def take_untyped(data) -> dict: ...
def no_return(data: Path): ...
def take_item_and_list(one: Path, many: list[Path]) -> dict: ...
def take_varargs(*data: Path) -> dict: ...
def return_two_metrics(data: Path) -> tuple[dict, dict]: ...
def return_float(data: Path) -> float: ...


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (take_untyped, "Annotate the argument 'data'"),
        (no_return, "has no annotation"),
        (take_item_and_list, "cross_product"),
        (take_varargs, "called by keyword"),
        (return_two_metrics, "NamedTuple"),
        (return_float, r"dict \(a metric\)"),
        ("a name", "Pass options by keyword"),
    ],
)
def test_an_invalid_signature_is_rejected(function, message):
    with pytest.raises(DefinitionError, match=message):
        operation(function)


@pytest.mark.parametrize(
    ("returned", "message"), [(None, "returned None"), (3, "int cannot be stored")]
)
def test_an_invalid_return_value_raises_a_specific_error(returned, message):
    @operation
    def return_invalid(data: Path) -> dict:
        return returned

    with pytest.raises(InputError, match=message):
        run_operation(return_invalid, {"data": "x"})


SCRIPT = """
from pathlib import Path
from artisan_dagster import IngestData, PipelineManager, operation

def helper(text):
    return len(text) + {offset}

@operation
def size(data: Path, extra: int = 0) -> dict:  # {comment}
    return dict(size=helper(data.read_text()) * {factor} + extra)

def main():
    with PipelineManager.create("sizes", "delta") as pipeline:
        result = pipeline.run(size, pipeline.run(IngestData, ["items"]).output("data"))
    print(result.executed_count, result.artifacts("metrics")[0].values["size"], *result.reasons)

if __name__ == "__main__":
    main()
"""


@pytest.mark.slow
def test_the_fingerprint_is_equal_in_a_script_and_a_module(tmp_path, write_items, run_python):
    def run(*arguments, offset=0, factor=1, comment=""):
        (tmp_path / "sizes.py").write_text(SCRIPT.format(**locals()))
        return run_python("-B", *arguments)

    write_items(a=1)
    assert run("-c", "import sizes; sizes.main()") == "1 4 first run of this step"
    assert run("sizes.py", comment="edited") == "0 4"
    assert run("sizes.py", offset=1) == "1 5 code changed in helper"
    assert run("sizes.py", offset=1, factor=2) == "1 10 code changed in size"


def test_run_operation_accepts_classes_and_curators_and_reraises_item_errors(write_items):
    assert run_operation(Add, {"data": b"v\n1\n"}, {"amount": 2})["data"][0].content == b"v\n3\n"
    joined = run_operation(Join, {"left": ["v\n1\n", "v\n2\n"], "right": ["v\n3\n", "v\n4\n"]})
    assert [parse_value(item.content) for item in joined["data"]] == [103, 204]
    assert run_operation(IngestData, {"file": write_items(a=1)})["data"][0].filename == "a.csv"
    with pytest.raises(ValueError, match="cannot add to 1"):
        run_operation(Add, {"data": b"v\n1\n"}, {"fail_on": [1]})


def test_run_operation_returns_large_content_after_deleting_its_store():
    @operation
    def create_large_content() -> bytes:
        return b"x" * (2 << 20)

    assert len(run_operation(create_large_content)["data"][0].content) == 2 << 20


def test_in_process_matches_local_and_preserves_process_state(new_pipeline, ingest, capfd):
    before = dict(os.environ), list(sys.path), os.getcwd()
    results = []
    for backend in ("in_process", "local"):
        pipeline = new_pipeline(backend=backend, skip_cache=True)
        results.append(pipeline.run(Add, ingest(pipeline), {"fail_on": [2]}))
    assert results[0].artifacts("data").ids == results[1].artifacts("data").ids
    assert get_counts(results[0]) == (3, 0, 1)
    assert "cannot add to 2" in results[0].failures[0].traceback
    assert capfd.readouterr().out == "looking at b\n"
    assert (dict(os.environ), sys.path, os.getcwd()) == before


def test_in_process_stops_at_the_first_failure_under_fail_fast(new_pipeline, ingest):
    pipeline = new_pipeline(backend="in_process", failure_policy="fail_fast")
    result = pipeline.run(Add, ingest(pipeline), {"fail_on": [1]})
    assert (result.status, get_counts(result)) == ("failed", (1, 0, 1))


def test_a_debugger_stops_inside_an_operation(tmp_path, write_items, run_python):
    write_items(a=1, b=2)
    (tmp_path / "debugged.py").write_text(
        "import io, sys\n"
        "from pathlib import Path\n"
        "from artisan_dagster import IngestData, PipelineManager, operation\n"
        "@operation\n"
        "def look(data: Path) -> dict:\n"
        "    breakpoint()\n"
        "    return {}\n"
        "sys.stdin = io.StringIO('p data.name\\nc\\np data.name\\nq\\ny\\n')\n"
        "pipeline = PipelineManager.create('debug', 'delta', backend='in_process')\n"
        "try:\n"
        "    pipeline.run(look, pipeline.run(IngestData, ['items']).output('data'))\n"
        "except SystemExit:\n"
        "    print('quit')\n"
    )
    stdout = run_python("debugged.py")
    assert "'a.csv'" in stdout and "'b.csv'" in stdout and stdout.endswith("quit")
