"""Grouping the items of several roles, and loading associated and referenced artifacts."""

import json
from pathlib import Path

import pytest
from sample_operations import (
    Add,
    Cross,
    Join,
    OverItems,
    Pair,
    Score,
    Split,
    Total,
    Zip,
    build_lower_bound,
    draft_item,
    get_counts,
    get_names,
    read_number,
    read_numbers,
)

from artisan_dagster import ExecutionConfigArtifact, Filter, InputSpec, Merge, OutputSpec
from artisan_dagster.examples import DataTransformerConfig


@pytest.fixture
def pipeline(new_pipeline):
    return new_pipeline(backend="in_process")


def run_add(pipeline, data, **params):
    return pipeline.run(Add, {"data": data}, params).output("data")


@pytest.mark.parametrize("operation", [Pair, Zip])
@pytest.mark.parametrize("batch", [1, 4])
def test_a_stream_is_paired_with_its_transform_in_stream_order(pipeline, ingest, operation, batch):
    values = [5, 3, 9, 1, 7, 2]
    data = ingest(pipeline, **{f"n{value}": value for value in values})
    roles = {"right": run_add(pipeline, data, amount=10), "left": data}
    result = pipeline.run(operation, roles, execution={"artifacts_per_unit": batch})
    assert read_numbers(result) == [value * 100 + value + 10 for value in values]


def test_roles_of_unequal_length_fail_the_step(pipeline, ingest):
    result = pipeline.run(Zip, {"left": ingest(pipeline), "right": ingest(pipeline, x=1)})
    assert (result.success, get_names(result)) == (False, [])
    assert "'left' has 3, 'right' has 1" in result.failures[0].error


def test_branches_that_lost_different_items_are_not_paired_by_position(pipeline, ingest):
    data = ingest(pipeline)
    roles = {
        "left": run_add(pipeline, data, fail_on=[1]),
        "right": run_add(pipeline, data, fail_on=[2]),
    }
    misaligned = pipeline.run(Zip, roles)
    assert (misaligned.success, get_names(misaligned)) == (False, [])
    assert "'b' of 'left' with 'a' of 'right'" in misaligned.failures[0].error
    assert "LINEAGE" in misaligned.failures[0].error
    joined = pipeline.run(Join, roles)
    assert (get_names(joined), joined.metadata["unpaired"]) == (["c+c"], {"left": 1, "right": 1})


def test_a_distant_common_ancestor_does_not_hide_a_misalignment(pipeline, ingest):
    parts = pipeline.run(Split, {"data": ingest(pipeline, a=1)}, {"parts": 3}).output("data")
    roles = {
        "left": run_add(pipeline, parts, fail_on=[10]),
        "right": run_add(pipeline, parts, fail_on=[11]),
    }
    assert not pipeline.run(Pair, roles).success
    assert get_names(pipeline.run(Join, roles)) == ["a_2+a_2"]


def test_cross_product_executes_only_the_new_combinations(pipeline, ingest):
    right = ingest(pipeline, x=7, y=8)
    pipeline.run(Cross, {"left": ingest(pipeline, a=1), "right": right})
    result = pipeline.run(Cross, {"left": ingest(pipeline, a=1, b=2), "right": right})
    assert (get_counts(result), read_numbers(result)) == ((2, 2, 0), [107, 108, 207, 208])


def test_lineage_pairs_an_item_with_each_of_its_descendants(pipeline, ingest):
    data = ingest(pipeline, b=2, a=1)
    parts = run_add(pipeline, pipeline.run(Split, {"data": data}).output("data"))
    result = pipeline.run(Join, {"left": data, "right": parts})
    assert get_names(result) == ["b+b_0", "b+b_1", "a+a_0", "a+a_1"]


def test_lineage_pairs_through_filters_and_merges(pipeline, ingest):
    first, second = ingest(pipeline, a=1, b=2), ingest(pipeline, c=3, d=0)
    both = pipeline.run(Merge, [first, second]).output("merged")
    pipeline.run(Score, {"data": both})
    kept = pipeline.run(Filter, {"passthrough": both}, build_lower_bound(1)).output("passthrough")
    added = pipeline.run(Merge, [run_add(pipeline, second), run_add(pipeline, first)]).output(
        "merged"
    )
    assert get_names(pipeline.run(Join, {"left": kept, "right": added})) == ["b+b", "c+c"]


def test_lineage_pairs_combinations_by_all_of_their_parents(pipeline, ingest):
    roles = {"left": ingest(pipeline, a=1, b=2), "right": ingest(pipeline, x=7, y=8)}
    crossed = pipeline.run(Cross, roles).output("data")
    same = pipeline.run(Join, {"left": crossed, "right": run_add(pipeline, crossed)})
    assert get_names(same) == ["a+x+a+x", "a+y+a+y", "b+x+b+x", "b+y+b+y"]
    one_side = pipeline.run(Join, {"left": roles["right"], "right": crossed})
    assert get_names(one_side) == ["x+a+x", "x+b+x", "y+a+y", "y+b+y"]


def test_lineage_pairs_a_merged_stream_with_one_of_its_branches(pipeline, ingest):
    data = ingest(pipeline, a=1, b=2)
    branch = run_add(pipeline, data, suffix="_x")
    merged = pipeline.run(Merge, [branch, run_add(pipeline, data, suffix="_y")]).output("merged")
    result = pipeline.run(Join, {"left": data, "right": merged})
    assert get_names(result) == ["a+a_x", "a+a_y", "b+b_x", "b+b_y"]


def test_lineage_pairs_subsets_from_separate_ingests(pipeline, ingest):
    roles = {
        "left": run_add(pipeline, ingest(pipeline, a=1, b=2)),
        "right": run_add(pipeline, ingest(pipeline, c=3, b=2), amount=5),
    }
    assert get_names(pipeline.run(Join, roles)) == ["b+b"]


def test_lineage_with_no_common_ancestor_fails_the_step(pipeline, ingest):
    result = pipeline.run(Join, {"left": ingest(pipeline), "right": ingest(pipeline, x=1)})
    assert "no ancestor that 'left' and 'right' share" in result.failures[0].error


def test_an_aggregate_is_crossed_with_its_items_and_not_joined(pipeline, ingest):
    data = ingest(pipeline)
    roles = {"left": data, "right": pipeline.run(Total, {"data": data}).output("data")}
    assert not pipeline.run(Join, roles).success
    assert read_numbers(pipeline.run(Cross, roles)) == [106, 206, 306]


class Lengths(Pair):
    name = "lengths"
    independent_input_streams = True
    inputs = {"left": InputSpec(), "right": InputSpec(required=False)}
    outputs = {"data": OutputSpec(artifact_type="data", infer_lineage_from={"inputs": []})}

    def preprocess(self, inputs):
        return {"data": inputs.input_artifacts}

    def create_drafts(self, items):
        return [draft_item("lengths", len(items["left"]) * 10 + len(items["right"]))]


def test_independent_streams_are_passed_to_one_unit(pipeline, ingest):
    roles = {"left": ingest(pipeline), "right": ingest(pipeline, x=1, y=2)}
    assert read_numbers(pipeline.run(Lengths, roles)) == [32]


def test_an_optional_role_may_be_absent_or_empty(pipeline, ingest):
    class Optional(Lengths):
        independent_input_streams = False

    data = ingest(pipeline, a=1, b=2)
    for roles in ({"left": data}, {"left": data, "right": []}):
        assert set(read_numbers(pipeline.run(Optional, roles))) == {10}


class AddScores(OverItems):
    name = "add_scores"
    inputs = {"data": InputSpec(artifact_type="data", with_associated=("metric",))}

    def preprocess(self, inputs):
        artifacts = inputs.input_artifacts["data"]
        return {"data": [(i, inputs.associated_artifacts(i, "metric")) for i in artifacts]}

    def create_drafts(self, items):
        return [
            draft_item(i.original_name, sum(m.values["v"] for m in scores)) for i, scores in items
        ]


def test_associated_artifacts_come_from_this_run_and_are_in_the_key(new_pipeline, ingest):
    def run_pipeline(*scorings):
        pipeline = new_pipeline(backend="in_process")
        data = ingest(pipeline)
        for params in scorings:
            pipeline.run(Score, {"data": data}, params)
        pipeline.run(Score, {"data": run_add(pipeline, data)})  # These are grandchildren.
        result = pipeline.run(AddScores, {"data": data})
        return result.executed_count, read_numbers(result)

    assert run_pipeline({"factor": 10}) == (3, [10, 20, 30])
    assert run_pipeline({"factor": 10, "fail_on": [2]}) == (1, [10, 0, 30])
    assert run_pipeline({"factor": 10}, {"factor": 100}) == (3, [110, 220, 330])
    assert run_pipeline({"factor": 10}) == (0, [10, 20, 30])


class ApplyConfig(OverItems):
    name = "apply_config"
    inputs = {"data": InputSpec(artifact_type="config")}

    def create_drafts(self, items):
        (config,) = items
        settings = json.loads(config.materialized_path.read_text())
        source = Path(settings["input"])
        value = int(source.read_text().split()[1]) * settings["scale_factor"]
        return [draft_item(source.stem, int(value))]


def test_a_reference_in_a_config_becomes_a_path(new_pipeline, ingest):
    pipeline = new_pipeline()  # The referenced artifacts must reach a worker process.
    roles, params = {"dataset": ingest(pipeline, a=1, b=2)}, {"scale_factors": [10, 100]}
    configs = pipeline.run(DataTransformerConfig, roles, params)
    assert configs.artifacts("config")[0].get_artifact_references() == [
        pipeline[0].artifacts("data").ids[0]
    ]
    result = pipeline.run(ApplyConfig, {"data": configs.output("config")})
    assert (get_names(result), read_numbers(result)) == (["a", "a", "b", "b"], [10, 100, 20, 200])


class Dangling(OverItems):
    name = "dangling"
    outputs = {"data": OutputSpec(artifact_type="config", infer_lineage_from={"inputs": ["data"]})}

    def create_drafts(self, items):
        target = {1: items[0].artifact_id, 2: "0" * 32, 3: ["no id"]}[read_number(items[0])]
        values = {"input": {"$artifact": target}, "scale_factor": 2}
        return [ExecutionConfigArtifact.draft(values, items[0].original_name)]


def test_a_dangling_reference_fails_only_its_item(pipeline, ingest):
    configs = pipeline.run(Dangling, {"data": ingest(pipeline)})
    result = pipeline.run(ApplyConfig, {"data": configs.output("data")})
    assert (read_numbers(result), [failure.item for failure in result.failures]) == (
        [2],
        ["b", "c"],
    )
    assert all("not stored" in failure.error for failure in result.failures)
