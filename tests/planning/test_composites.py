"""Composites, collapsed and expanded."""

import json
import shutil
from enum import StrEnum
from pathlib import Path

import pytest
from pydantic import BaseModel
from sample_operations import (
    Add,
    Join,
    NoteProcess,
    OverItems,
    Score,
    Total,
    Zip,
    build_lower_bound,
    draft_item,
    get_counts,
    get_names,
    read_number,
    read_numbers,
)

from artisan_dagster import (
    ArtifactStore,
    CompositeDefinition,
    DataArtifact,
    Filter,
    IngestData,
    InputError,
    InputSpec,
    Merge,
    OutputSpec,
)
from artisan_dagster.examples import DataGenerator, DataTransformerConfig, MetricCalculator


class Base(CompositeDefinition):
    class InputRole(StrEnum):
        items = "items"

    class OutputRole(StrEnum):
        result = "result"

    inputs = {"items": InputSpec(artifact_type="data")}
    outputs = {"result": OutputSpec(artifact_type="data")}


def build_composite(wire, **attributes):
    """Build a composite class from `wire(ctx, input)`, which returns the output reference."""

    def compose(self, ctx):
        ctx.output("result", wire(ctx, ctx.input("items")))

    body = {"__module__": __name__, "name": wire.__name__, "compose": compose, **attributes}
    return type("Composite", (Base,), body)


def run_on_data(ctx, operation, data, **params):
    return ctx.run(operation, {"data": data}, params).output("data")


class AddTwice(Base):
    name = "add_twice"

    class Params(BaseModel):
        amount: int = 10
        fail_on: list[int] = []
        markers: str = ""

    params: Params = Params()

    def compose(self, ctx):
        first = run_on_data(ctx, Add, ctx.input("items"), suffix="_x")
        ctx.output("result", run_on_data(ctx, Add, first, **self.params.model_dump()))


@build_composite
def filter_by_score(ctx, data):
    added = run_on_data(ctx, Add, data)
    ctx.run(Score, {"data": added})
    return ctx.run(Filter, {"passthrough": added}, build_lower_bound(2, step="score")).output(
        "passthrough"
    )


def expand(pipeline, definition, data, **options):
    ref = pipeline.expand(definition, {"items": data}, **options).output("result")
    return pipeline[ref.source_step].artifacts(ref.role)


@pytest.fixture
def list_stored_names(read_table):
    """Return a function that lists the names of the stored data artifacts."""
    return lambda: sorted(read_table("artifacts").filter(artifact_type="data")["name"])


def test_a_collapsed_composite_is_one_step_with_its_own_roles(pipeline, ingest):
    result = pipeline.run(AddTwice, {"items": ingest(pipeline)}, {"amount": 20})
    assert (len(pipeline), result.step_name, result.output_roles) == (2, "add_twice", {"result"})
    assert (get_counts(result), read_numbers(result, "result")) == ((3, 0, 0), [22, 23, 24])
    assert read_numbers(pipeline.run(Add, {"data": pipeline.output("add_twice", "result")})) == [
        23,
        24,
        25,
    ]


def test_the_mapped_output_need_not_be_the_last(pipeline, ingest):
    @build_composite
    def export_first_output(ctx, data):
        first = run_on_data(ctx, Add, data)
        run_on_data(ctx, Add, first)
        return first

    assert read_numbers(
        pipeline.run(export_first_output, {"items": ingest(pipeline)}), "result"
    ) == [
        2,
        3,
        4,
    ]


def test_an_expanded_composite_has_a_prefixed_step_for_each_operation(pipeline, ingest):
    artifacts = expand(pipeline, AddTwice, ingest(pipeline), name="twice")
    assert [step.record.step_key for step in pipeline[1:]] == ["twice.add", "twice.add_2"]
    assert list(map(read_number, artifacts)) == [12, 13, 14]
    assert pipeline.output("twice", "result") == pipeline[2].output("data")


def test_an_inner_filter_reads_inner_metrics(pipeline, new_pipeline, ingest, read_table):
    collapsed = pipeline.run(filter_by_score, {"items": ingest(pipeline)})
    assert read_numbers(collapsed, "result") == [3, 4]
    assert read_table("metrics").is_empty()
    assert read_table("artifacts").filter(step_number=1)["name"].sort().to_list() == ["b", "c"]
    rerun = new_pipeline()
    assert get_counts(rerun.run(filter_by_score, {"items": ingest(rerun)})) == (0, 3, 0)
    other = new_pipeline()
    assert expand(other, filter_by_score, ingest(other)).ids == collapsed.artifacts("result").ids


def test_filters_and_metrics_work_across_a_composites_boundary(pipeline, ingest):
    class Scoring(Base):
        name = "scoring"
        outputs = {"result": OutputSpec(artifact_type="metric")}

        def compose(self, ctx):
            scored = ctx.run(Score, {"data": run_on_data(ctx, Add, ctx.input("items"))})
            ctx.output("result", scored.output("metrics"))

    @build_composite
    def filter_items(ctx, data):
        return ctx.run(Filter, {"passthrough": data}, build_lower_bound(3)).output("passthrough")

    data = ingest(pipeline)
    pipeline.run(Scoring, {"items": data})
    outside = pipeline.run(Filter, {"passthrough": data}, build_lower_bound(2, step="scoring"))
    assert get_names(outside, "passthrough") == ["b", "c"]
    assert get_names(pipeline.run(filter_items, {"items": data}), "result") == ["c"]


def test_discard_stores_no_intermediate_and_links_past_it(
    pipeline, ingest, list_stored_names, delta_root
):
    result = pipeline.run(AddTwice, {"items": ingest(pipeline, a=1)})
    assert list_stored_names() == ["a", "a_x"]
    (source,), (created,) = pipeline[0].artifacts("data").ids, result.artifacts("result").ids
    store = ArtifactStore(delta_root)
    assert store.get_ancestor_artifact_ids(created) == [source]
    assert store.get_descendant_artifact_ids([source]) == {source: [created]}


@pytest.mark.parametrize("mode", ["persist", "expose"])
def test_intermediates_can_be_kept(pipeline, ingest, list_stored_names, delta_root, mode):
    data = ingest(pipeline, a=1)
    pipeline.run(AddTwice, {"items": data})
    result = pipeline.run(AddTwice, {"items": data}, intermediates=mode)
    assert list_stored_names() == ["a", "a_x", "a_x"]
    store = ArtifactStore(delta_root)
    (parent,) = store.get_ancestor_artifact_ids(result.artifacts("result").ids[0])
    assert read_number(store.get_artifact(parent)) == 2
    if mode == "persist":
        assert result.output_roles == {"result"}
    else:
        assert read_numbers(pipeline.run(Add, {"data": result.output("add.data")})) == [3]


def test_fused_operations_run_in_one_process_per_item(pipeline, ingest):
    @build_composite
    def record_processes(ctx, data):
        return run_on_data(
            ctx, NoteProcess, run_on_data(ctx, NoteProcess, run_on_data(ctx, NoteProcess, data))
        )

    data = ingest(pipeline, **{f"n{value}": value for value in range(40)})
    result = pipeline.run(record_processes, {"items": data}, execution={"max_workers": 2})
    visited = [artifact.content.split()[2:] for artifact in result.artifacts("result")]
    assert [(len(ids), len(set(ids))) for ids in visited] == [(3, 1)] * 40


def test_collapsed_work_is_cached_per_item(new_pipeline, ingest, tmp_path):
    def run(**items):
        pipeline = new_pipeline()
        return pipeline.run(
            AddTwice, {"items": ingest(pipeline, **items)}, {"markers": str(tmp_path)}
        )

    (tmp_path / "b_x").touch()
    failed = run(a=1, b=2)
    assert (failed.status, get_counts(failed)) == ("partial", (2, 0, 1))
    assert [(f.item, f.error) for f in failed.failures] == [("b_x", "ValueError: cannot add to 3")]
    (tmp_path / "b_x").unlink()
    assert get_counts(run(a=1, b=2)) == (1, 1, 0)
    grown = run(a=1, b=2, c=3)
    assert (get_counts(grown), read_numbers(grown, "result")) == ((1, 2, 0), [12, 13, 14])


def test_a_changed_inner_param_is_named(new_pipeline, ingest):
    for amount in (1, 2):
        pipeline = new_pipeline()
        result = pipeline.run(AddTwice, {"items": ingest(pipeline)}, {"amount": amount})
    assert read_numbers(result, "result") == [4, 5, 6]
    assert result.reasons == ["add_twice.add: params.amount 1 -> 2"]


def test_only_new_items_run_before_a_barrier(new_pipeline, ingest, list_stored_names):
    @build_composite
    def sum_items(ctx, data):
        return run_on_data(ctx, Total, run_on_data(ctx, Add, data, suffix="_x"))

    for items in ({"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3}):
        pipeline = new_pipeline()
        result = pipeline.run(sum_items, {"items": ingest(pipeline, **items)})
    assert read_numbers(result, "result") == [9]
    assert [step["executed_count"] for step in result.metadata["inner_steps"]] == [1, 3]
    assert list_stored_names() == ["a", "b", "c", "total", "total"]


def test_a_config_keeps_the_intermediate_that_it_refers_to(pipeline, ingest):
    class ReadReference(OverItems):
        name = "read_reference"
        inputs = {"data": InputSpec(artifact_type="config")}

        def create_drafts(self, items):
            path = Path(json.loads(items[0].materialized_path.read_text())["input"])
            return [DataArtifact.draft(path, path.name)]

    @build_composite
    def create_configs(ctx, data):
        roles = {"dataset": run_on_data(ctx, Add, data)}
        return ctx.run(DataTransformerConfig, roles, {"scale_factors": [10]}).output("config")

    create_configs.outputs = {"result": OutputSpec(artifact_type="config")}
    configs = pipeline.run(create_configs, {"items": ingest(pipeline)})
    assert read_numbers(pipeline.run(ReadReference, {"data": configs.output("result")})) == [
        2,
        3,
        4,
    ]


def test_large_intermediates_are_discarded(pipeline, ingest, delta_root):
    size = 3 << 20

    class InflateData(OverItems):
        name = "inflate_data"

        def execute(self, inputs):
            (path := inputs.execute_dir / "large.bin").write_bytes(b"x" * size)
            return [DataArtifact.draft(path, path.name)]

    class MeasureSize(OverItems):
        name = "measure_size"

        def create_drafts(self, items):
            return [draft_item("size", len(artifact.content)) for artifact in items]

    @build_composite
    def measure_large_files(ctx, data):
        return run_on_data(ctx, MeasureSize, run_on_data(ctx, InflateData, data))

    assert (
        read_numbers(pipeline.run(measure_large_files, {"items": ingest(pipeline)}), "result")
        == [size] * 3
    )
    assert max(path.stat().st_size for path in delta_root.rglob("*")) < size


def test_composites_nest_and_may_have_no_inputs(new_pipeline, write_items):
    class Outer(CompositeDefinition):
        name = "outer"

        class OutputRole(StrEnum):
            added = "added"
            metrics = "metrics"

        outputs = {"added": OutputSpec(), "metrics": OutputSpec()}

        def compose(self, ctx):
            files = ctx.run(IngestData, write_items(a=1))
            ctx.output("added", ctx.run(AddTwice, {"items": files.output("data")}).output("result"))
            created = ctx.run(DataGenerator, params={"seed": 1}).output("datasets")
            ctx.output("metrics", ctx.run(MetricCalculator, {"dataset": created}).output("metrics"))

    collapsed, expanded = new_pipeline().run(Outer), new_pipeline()
    expanded.expand(Outer)
    steps = ["ingest_data", "add_twice.add", "add_twice.add", "data_generator", "metric_calculator"]
    assert [step.step_name for step in expanded] == [f"outer.{step}" for step in steps]
    assert read_numbers(collapsed, "added") == read_numbers(expanded[2]) == [12]
    assert collapsed.artifacts("metrics").ids == expanded[4].artifacts("metrics").ids


@pytest.mark.parametrize("mode", ["run", "expand"])
def test_the_callers_settings_reach_every_operation(new_pipeline, ingest, mode):
    def run(params=None, **options):
        pipeline = new_pipeline()
        step = getattr(pipeline, mode)(AddTwice, {"items": ingest(pipeline)}, params, **options)
        executed = any(result.executed_count for result in pipeline)
        return executed, read_numbers(pipeline.run(Merge, [step.output("result")]), "merged")

    assert run() == run(skip_cache=True) == (True, [12, 13, 14])
    assert run() == (False, [12, 13, 14])
    assert run({"fail_on": [3]}, execution={"artifacts_per_unit": 2}) == (True, [14])
    assert run({"fail_on": [3]}, failure_policy="fail_fast") == (True, [])


def test_the_callers_batch_size_does_not_split_an_aggregate(pipeline, ingest):
    @build_composite
    def sum_items(ctx, data):
        return run_on_data(ctx, Total, data)

    result = pipeline.run(
        sum_items, {"items": ingest(pipeline)}, execution={"artifacts_per_unit": 2}
    )
    assert read_numbers(result, "result") == [6]


def test_misaligned_pairs_are_detected_through_discarded_intermediates(pipeline, ingest):
    @build_composite
    def zip_branches(ctx, data):
        left, right = (
            run_on_data(ctx, Add, run_on_data(ctx, Add, data, fail_on=[n])) for n in (1, 2)
        )
        return ctx.run(Zip, {"left": left, "right": right}).output("data")

    result = pipeline.run(zip_branches, {"items": ingest(pipeline)})
    assert get_names(result, "result") == []
    assert any("LINEAGE" in failure.error for failure in result.failures)


def test_a_composites_outputs_can_be_joined_with_its_inputs(pipeline, ingest):
    data = ingest(pipeline)
    result = pipeline.run(AddTwice, {"items": data}, {"fail_on": [2]}).output("result")
    assert read_numbers(pipeline.run(Join, {"left": data, "right": result})) == [213, 314]


def test_intermediates_deleted_from_staging_are_recomputed(new_pipeline, ingest, delta_root):
    for _ in range(2):
        pipeline = new_pipeline()
        result = pipeline.run(filter_by_score, {"items": ingest(pipeline)})
        assert read_numbers(result, "result") == [3, 4]
        assert result.executed_count == 3
        pipeline.finalize()
        shutil.rmtree(delta_root / "staging")


def test_empty_input_skips_a_composite(pipeline):
    result = pipeline.run(filter_by_score, {"items": []})
    assert (result.status, get_names(result, "result")) == ("skipped", [])


def compose_without_output(self, ctx):
    run_on_data(ctx, Add, ctx.input("items"))


INVALID_COMPOSE_METHODS = {
    "never maps its output 'result'": compose_without_output,
    "no input role 'item'. Did you mean 'items'": lambda self, ctx: ctx.input("item"),
    "no output role 'out'. Valid choices: 'result'": lambda self, ctx: ctx.output(
        "out", run_on_data(ctx, Add, ctx.input("items"))
    ),
    "no output 'result'. Valid choices: 'data'": lambda self, ctx: ctx.run(
        Add, {"data": ctx.input("items")}
    ).output("result"),
    "no param 'amuont'": lambda self, ctx: run_on_data(ctx, Add, ctx.input("items"), amuont=1),
    "run Merge on it": lambda self, ctx: ctx.output("result", ctx.input("items")),
    "declared as 'data', but is mapped to 'metric'": lambda self, ctx: ctx.output(
        "result", ctx.run(Score, {"data": ctx.input("items")}).output("metrics")
    ),
    "twice": lambda self, ctx: [
        ctx.output("result", run_on_data(ctx, Add, ctx.input("items"))) for _ in range(2)
    ],
    "contains itself: wrong -> wrong": lambda self, ctx: ctx.run(
        type(self), {"items": ctx.input("items")}
    ),
}


@pytest.mark.parametrize("mode", ["run", "expand"])
def test_invalid_wiring_raises_before_anything_runs(pipeline, ingest, store_files, mode):
    data = ingest(pipeline)
    before = store_files()
    for message, compose in INVALID_COMPOSE_METHODS.items():
        invalid_composite = type(
            "Wrong", (Base,), {"__module__": __name__, "name": "wrong", "compose": compose}
        )
        with pytest.raises(InputError, match=message):
            getattr(pipeline, mode)(invalid_composite, {"items": data})
    with pytest.raises(InputError, match="'discard', 'persist', 'expose'"):
        pipeline.run(AddTwice, {"items": data}, intermediates="keep")
    with pytest.raises(InputError, match="takes a CompositeDefinition"):
        pipeline.expand(Add, {"data": data})
    assert (store_files(), len(pipeline)) == (before, 1)
