"""A result that cannot be stored fails one item, and leaves the store usable."""

import shutil

import pytest
from sample_operations import get_counts, read_number

from artisan_dagster import DataArtifact, MetricArtifact, operation, plan, verify
from artisan_dagster.core.nesting import MAX_NESTING_DEPTH
from artisan_dagster.core.records import UnitResult
from artisan_dagster.store.store import Store
from artisan_dagster.worker.result_log import append_result


def build_nested_dict(depth):
    return {"a": build_nested_dict(depth - 1) if depth > 1 else 1}


def encode_nested(depth):
    return b'{"a":' * depth + b"1" + b"}" * depth


@operation
def build_nested(data: DataArtifact, location: str) -> MetricArtifact:
    depth = read_number(data)
    if location == "metadata":
        return MetricArtifact.draft({}, "nested", metadata=build_nested_dict(depth))
    if location == "bytes":
        return MetricArtifact(content=encode_nested(depth), original_name="nested")
    return MetricArtifact.draft(build_nested_dict(depth), "nested")


@pytest.mark.parametrize("location", ["content", "metadata", "bytes"])
def test_a_value_nested_too_deeply_fails_its_item(pipeline, ingest, delta_root, location):
    data = ingest(pipeline, a=MAX_NESTING_DEPTH, b=MAX_NESTING_DEPTH + 1, c=800)
    result = pipeline.run(build_nested, data, {"location": location})
    assert [failure.item for failure in result.failures] == ["b", "c"]
    assert all("more than 100 levels" in failure.error for failure in result.failures)
    assert len(result.artifacts("metrics")) == 1
    assert verify(delta_root).problems == []


def test_a_name_that_is_not_text_fails_its_item(pipeline, ingest):
    @operation
    def rename(data: DataArtifact) -> DataArtifact:
        return DataArtifact.draft(b"", 2 if read_number(data) == 2 else "name", extension=".txt")

    result = pipeline.run(rename, ingest(pipeline))
    assert get_counts(result) == (3, 0, 1)
    assert "must each be a str" in result.failures[0].error


def test_staged_results_that_cannot_be_committed_are_quarantined(delta_root, read_table):
    Store.create(delta_root)
    records = [MetricArtifact.draft({"v": index}, f"m{index}").to_record() for index in range(6)]
    records[1] = DataArtifact.draft(encode_nested(5_000), "m1").to_record()
    records[1].artifact_type, records[5].name = "metric", 5
    (directory := delta_root / "staging/work-dead").mkdir(parents=True)
    for index, record in enumerate(records):
        with open(directory / f"{index // 4}.pack", "ab") as file:
            append_result(file, UnitResult(index, f"k{index}", "spec", "step", ["m"], [record], []))

    plan(lambda pipeline: None, delta_root)
    assert not (delta_root / "staging/quarantine").exists()
    for _ in range(2):
        Store.create(delta_root)
    assert sorted(read_table("artifacts")["name"]) == ["m0", "m2", "m3", "m4"]
    (problem,) = verify(delta_root).problems
    assert "could not be committed" in problem and "m1: RecursionError" in problem
    assert "1.pack: ValidationError" in problem
    shutil.rmtree(delta_root / "staging/quarantine")
    assert verify(delta_root).ok
