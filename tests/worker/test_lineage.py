"""An output gets the correct parents, or its unit fails with an explanation."""

import pytest
from sample_operations import (
    Add,
    AddIndependently,
    Cross,
    OverItems,
    Score,
    Total,
    build_lower_bound,
    draft_item,
    get_names,
    read_number,
)

from artisan_dagster import ArtifactResult, ArtifactStore, Filter, InputError, LineageMapping
from artisan_dagster.examples import DataGeneratorWithMetrics

ONE_BATCH = {"artifacts_per_unit": 10}


@pytest.fixture
def parents(delta_root):
    """Return a function that lists the names of each output's parents."""

    def get_parent_names(result, role="data"):
        store = ArtifactStore(delta_root)
        parent_ids = map(store.get_ancestor_artifact_ids, result.artifacts(role).ids)
        return [[parent.original_name for parent in store.get_artifacts(ids)] for ids in parent_ids]

    return get_parent_names


class Rename(OverItems):
    """Leaves parents to be inferred."""

    name = "rename"
    patterns: list[str]

    def create_drafts(self, items):
        return [
            draft_item(pattern.format(i.original_name), read_number(i))
            for i in reversed(items)
            for pattern in self.patterns
        ]


def run_rename(pipeline, data, *patterns, operation=Rename):
    return pipeline.run(operation, {"data": data}, {"patterns": patterns}, execution=ONE_BATCH)


def test_a_single_candidate_is_the_parent_regardless_of_name(pipeline, ingest, parents):
    result = pipeline.run(Rename, {"data": ingest(pipeline)}, {"patterns": ["unrelated"]})
    assert parents(result) == [["a"], ["b"], ["c"]]


@pytest.mark.parametrize("patterns", [["{}"], ["{}_out"], ["{}-x", "{}.y"]])
def test_the_longest_name_prefix_is_the_parent(pipeline, ingest, parents, patterns):
    items = {"a": 1, "a_1": 2, "a_10": 3, "dose_0.5": 4, "dose_0.25": 5}
    result = run_rename(pipeline, ingest(pipeline, **items), *patterns)
    assert parents(result) == [[name] for name in items for _ in patterns]
    assert get_names(result) == [pattern.format(name) for name in items for pattern in patterns]


@pytest.mark.parametrize(
    ("items", "patterns"),
    [
        ({"a": 1, "a_1": 2}, ["{}_1"]),
        ({"a": 1, "a_1": 2}, ["{}_0", "{}_1"]),
        ({"a": 1, "b": 2}, ["new_{}"]),
        ({"a": 1, "b": 2}, ["{}x"]),
        ({"one/a": 1, "two/a": 2}, ["{}_out"]),
    ],
    ids=["childless", "variants", "no match", "no separator", "tie"],
)
def test_an_ambiguous_parent_fails_the_unit(pipeline, ingest, items, patterns):
    result = run_rename(pipeline, ingest(pipeline, **items), *patterns)
    assert (result.success, result.failed_count, get_names(result)) == (False, 2, [])
    assert "parents=" in result.failures[0].error


def test_independent_items_with_ambiguous_parents_run_separately(pipeline, ingest, parents):
    class RenameEach(Rename):
        independent_items = True

    result = run_rename(
        pipeline, ingest(pipeline, a=1, a_1=2), "{}_0", "{}_1", operation=RenameEach
    )
    assert parents(result) == [["a"], ["a"], ["a_1"], ["a_1"]]


@pytest.mark.parametrize("operation", [Add, AddIndependently])
def test_declared_parents_override_name_matching(pipeline, ingest, parents, operation):
    data = ingest(pipeline, a=1, a_1=2)
    result = pipeline.run(operation, {"data": data}, {"suffix": "_1"}, execution=ONE_BATCH)
    assert (get_names(result), parents(result)) == (["a_1", "a_1_1"], [["a"], ["a_1"]])


class Mapped(OverItems):
    name = "mapped"

    def create_drafts(self, items):
        return [draft_item(f"out{read_number(i)}", 0) for i in items]

    def postprocess(self, inputs):
        mappings = [
            LineageMapping(
                draft_original_name=f"out{read_number(i)}",
                source_artifact_id=i.artifact_id,
                source_role="data",
            )
            for i in inputs.input_artifacts["data"]
        ]
        return ArtifactResult(artifacts={"data": inputs.memory_outputs}, lineage={"data": mappings})


def test_a_result_can_map_drafts_to_parents(pipeline, ingest, parents):
    result = pipeline.run(Mapped, {"data": ingest(pipeline)}, execution=ONE_BATCH)
    assert parents(result) == [["a"], ["b"], ["c"]]


class BadParents(OverItems):
    name = "bad_parents"
    cycle: bool

    def create_drafts(self, items):
        draft = draft_item("out", 0, parents=["0" * 32])
        if self.cycle:
            draft.declared_parents = [draft]
        return [draft]


@pytest.mark.parametrize(("cycle", "error"), [(False, "neither an input"), (True, "own ancestor")])
def test_an_impossible_parent_fails_the_unit(pipeline, ingest, cycle, error):
    result = pipeline.run(BadParents, {"data": ingest(pipeline, a=1)}, {"cycle": cycle})
    assert error in result.failures[0].error


def test_a_sibling_output_can_be_the_parent(pipeline, parents):
    result = pipeline.run(DataGeneratorWithMetrics, params={"count": 2})
    assert parents(result, "datasets") == [[], []]
    assert parents(result, "metrics") == [["dataset_00000"], ["dataset_00001"]]


def test_every_member_of_a_group_is_a_parent(pipeline, ingest, parents):
    roles = {"left": ingest(pipeline, a=1, b=2), "right": ingest(pipeline, x=3)}
    assert parents(pipeline.run(Cross, roles)) == [["a", "x"], ["b", "x"]]


def test_an_aggregate_has_one_edge_which_queries_traverse(
    pipeline, ingest, parents, read_table, delta_root
):
    total = pipeline.run(Total, {"data": ingest(pipeline)})
    (total_id,) = total.artifacts("data").ids
    stored = read_table("artifacts").filter(artifact_id=total_id)["parents"].to_list()
    assert stored == [[pipeline[0].record.outputs["data"].stream_id]]
    assert parents(total) == [["a", "b", "c"]]
    first = pipeline[0].artifacts("data").ids[0]
    assert ArtifactStore(delta_root).provenance.get_descendant_ids(first) == [total_id]


def test_filter_does_not_traverse_an_aggregate(pipeline, ingest):
    data = ingest(pipeline)
    pipeline.run(Score, {"data": pipeline.run(Total, {"data": data}).output("data")})
    with pytest.raises(InputError, match="None of the 3 artifacts has the metric 'v'"):
        pipeline.run(Filter, {"passthrough": data}, build_lower_bound(1))
    pipeline.run(Score, {"data": data})
    assert get_names(
        pipeline.run(Filter, {"passthrough": data}, build_lower_bound(1)), "passthrough"
    ) == ["b", "c"]


@pytest.mark.slow
def test_edges_are_deduplicated_across_reruns(new_pipeline, ingest, delta_root):
    for _ in range(3):
        pipeline = new_pipeline(skip_cache=True)
        pipeline.run(Add, {"data": ingest(pipeline)})
    edges = ArtifactStore(delta_root).load_provenance_edges_df(0, 1)
    assert edges.height == edges.unique().height == 6
