"""Operations as ops, and composites as graphs and asset jobs."""

import os

import dagster as dg
import polars as pl
import pytest
from dagster_samples import AddRepeatedly, OverData, build_graph_job, build_resources
from random_composites import ITEMS, build_random_composite
from sample_operations import Add, Lookup, Score, build_lower_bound, get_counts, read_number

from artisan_dagster import (
    Filter,
    IngestData,
    InputError,
    Merge,
    build_asset_job,
    build_graph,
    build_op,
)
from artisan_dagster.examples import DataGenerator, Wait

FIRST, LAST = map(int, os.environ.get("ARTISAN_TEST_SEEDS", "0-5").split("-"))


def run_job(wiring, root, run_config=None, **options):
    job = dg.job(resource_defs=build_resources(root))(wiring)
    return job.execute_in_process(run_config, **options)


def get_values(result, node, role="data"):
    return [read_number(artifact) for artifact in result.output_for_node(node, role).artifacts]


def test_manually_wired_ops_share_a_scripts_cache(tmp_path, items, pipeline, ingest):
    added = pipeline.run(Add, ingest(pipeline))

    def wire_ops():
        data = build_op(IngestData)()
        one, ten = build_op(Add)(data), build_op(Add).alias("ten")(data)
        both = build_op(Merge)([one, ten])
        build_op(Filter, params=build_lower_bound(3))(both, metrics=build_op(Score)(both))
        build_op(Wait, params={"duration": 0})()

    op_configs = {
        "ingest_data": {"inputs": {"file": [str(items)]}},
        "ten": {"params": {"amount": 10}},
    }
    result = run_job(
        wire_ops, tmp_path, {"ops": {op: {"config": c} for op, c in op_configs.items()}}
    )
    assert get_values(result, "filter", "passthrough") == [4, 11, 12, 13]
    same = result.output_for_node("add", "data")
    assert (same.artifacts.ids, get_counts(same.result)) == (added.artifacts("data").ids, (0, 3, 0))
    assert build_op(Add).output_defs[0].code_version == added.record.code_version
    assert len(result.output_for_node("wait", "output_").artifacts) == 1


def test_two_aliases_of_a_generator_are_two_sources(tmp_path):
    def alias_twice():
        build_op(DataGenerator).alias("a")()
        build_op(DataGenerator).alias("b")()

    result = run_job(alias_twice, tmp_path)
    a, b = (result.output_for_node(node, "datasets").artifacts.ids for node in "ab")
    assert a != b


def test_plain_ops_supply_step_inputs_and_read_step_outputs(tmp_path):
    @dg.op
    def readings():
        return {"a": pl.DataFrame({"v": [1]}), "b.csv": b"v\n5\n"}

    @dg.op
    def total(scores: pl.DataFrame):
        return scores["w"].sum()

    def wire_mixed_ops():
        total(build_op(Lookup)(readings()))

    with pytest.raises(dg.DagsterInvalidConfigError, match="table"):
        run_job(wire_mixed_ops, tmp_path)
    params = {"table": {"a": {"w": 2}, "b": {"w": 3}}}
    result = run_job(wire_mixed_ops, tmp_path, {"ops": {"lookup": {"config": {"params": params}}}})
    assert result.output_for_node("total") == 5


def test_a_composite_can_be_one_op(tmp_path, items):
    def wire_collapsed_op():
        build_op(AddRepeatedly)(build_op(IngestData, [items])())

    assert get_values(run_job(wire_collapsed_op, tmp_path), "add_repeatedly") == [3, 4, 5]


def test_a_graph_takes_the_composites_params_and_stores_no_inner_edge(tmp_path, items, read_table):
    def launch_graph(**params):
        run_config = {"ops": {"add_repeatedly": {"config": {"params": params}}}}
        return build_graph_job(tmp_path).execute_in_process(run_config)

    result = launch_graph(amount=10)
    assert get_values(result, "add_repeatedly") == [21, 22, 23]
    assert [event.step_key for event in result.get_step_success_events()] == [
        "ingest_data", "add_repeatedly.add", "add_repeatedly.add_2"
    ]  # fmt: skip
    assert read_table("artifacts").filter(artifact_type="data").height == 6
    with pytest.raises(dg.DagsterConfigMappingFunctionError) as error:
        launch_graph(times=3)
    assert "would change the wiring" in str(error.value.__cause__)
    assert read_table("steps").height == 3


@pytest.mark.parametrize(
    ("wiring", "message"),
    [
        (lambda self, ctx: None, "never maps its output 'data'"),
        (lambda self, ctx: ctx.input("dta"), "Did you mean 'data'"),
        (lambda self, ctx: ctx.run(type(self), ctx.input("data")), "contains itself"),
    ],
)
def test_invalid_wiring_raises_at_definition_time(wiring, message, tmp_path):
    class Miswired(OverData):
        name = "mistaken"
        compose = wiring

    with pytest.raises(InputError, match=message):
        build_graph(Miswired)
    with pytest.raises(InputError, match=message):
        build_asset_job(Miswired, {"data": tmp_path}, delta_root=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_a_graph_and_an_asset_job_give_the_collapsed_ids(seed, tmp_path, write_items, new_pipeline):
    composite, paths = build_random_composite(seed), write_items(**ITEMS)

    def start_pipeline():
        pipeline = new_pipeline(delta_root=tmp_path / "other")
        return pipeline, {"data": pipeline.run(IngestData, paths).output("data")}

    (script, inputs), (another, same_inputs) = start_pipeline(), start_pipeline()
    expanded, collapsed = script.expand(composite, inputs), another.run(composite, same_inputs)
    # Dagster stops at a step whose items all fail. A script continues with an empty stream.
    all_succeeded = not any(step.status == "failed" for step in script)

    def wire_graph():
        build_graph(composite)(build_op(IngestData, paths)())

    graph = run_job(wire_graph, tmp_path, raise_on_error=False)
    job = build_asset_job(composite, {"data": paths}, delta_root=tmp_path / "delta")
    assets = job.execute_in_process(raise_on_error=False)
    assert graph.success == assets.success == all_succeeded
    assert all(check.passed for check in assets.get_asset_check_evaluations()) == bool(script)
    materialized = {event.asset_key for event in assets.get_asset_materialization_events()}
    for role in composite.outputs:
        ref, expected = expanded.output(role), collapsed.artifacts(role)
        key = dg.AssetKey([composite.name, script[ref.source_step].record.step_key, ref.role])
        assert key in materialized or not all_succeeded
        if key in materialized:
            for output in (graph.output_for_node(composite.name, role), assets.asset_value(key)):
                assert [(a.artifact_id, a.content) for a in output.artifacts] == [
                    (a.artifact_id, a.content) for a in expected
                ]
