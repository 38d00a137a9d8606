"""Filter, and which metrics it sees."""

import pytest
from sample_operations import Add, Lookup, Score, Split, build_lower_bound, get_names

from artisan_dagster import DataArtifact, Filter, InputError, Merge, operation
from artisan_dagster.examples import DataGeneratorWithMetrics

NAN, INF = float("nan"), float("inf")


def run_filter(pipeline, data, params):
    return get_names(pipeline.run(Filter, {"passthrough": data}, params), "passthrough")


def build_params(metric, operator, value, **options):
    return {"criteria": [{"metric": metric, "operator": operator, "value": value, **options}]}


def test_each_operator_on_each_kind_of_value(pipeline, ingest):
    table = {
        "a": {"n": 1, "s": "x", "b": True, "fit": {"r2": 0.9}, "odd": NAN, "big": 2**60},
        "b": {"n": 2.0, "s": "y", "b": False, "fit": {"r2": 0.1}, "odd": INF, "big": 2**60 + 1},
        "c": {"n": 3, "s": "y", "odd": 1, "mixed": 1},
        "d": {"n": None, "s": None, "b": None, "odd": "1", "mixed": [1]},
        "e": {},
    }
    data = ingest(pipeline, **dict.fromkeys(table, 0))
    assert pipeline.run(Lookup, {"data": data}, {"table": table}).success
    expected = {
        ("n", "gt", 2): "c",
        ("n", "ge", 2): "bc",
        ("n", "lt", 2): "a",
        ("n", "le", 2): "ab",
        ("n", "eq", 2): "b",
        ("n", "ne", 2): "ac",
        ("s", "eq", "y"): "bc",
        ("s", "ne", "y"): "a",
        ("b", "eq", True): "a",
        ("b", "ne", True): "b",
        ("fit.r2", "gt", 0.5): "a",
        ("odd", "gt", 0): "bc",
        ("odd", "ne", 1): "b",
        ("big", "eq", 2**60 + 1): "b",
        ("big", "lt", 10**40): "ab",
        ("mixed", "eq", 1): "c",
    }
    assert {
        key: "".join(run_filter(pipeline, data, build_params(*key))) for key in expected
    } == expected


@pytest.mark.parametrize("chunk_size", [2, 100])
def test_diagnostics_count_each_criterion_and_the_funnel(pipeline, ingest, chunk_size):
    table = {"a": {"x": 1, "y": 9}, "b": {"x": 2, "y": 1}, "c": {"x": 6, "y": 9}}
    table |= {"d": {"x": NAN, "y": 9}, "e": {"y": 2}}
    data = ingest(pipeline, **dict.fromkeys(table, 0))
    pipeline.run(Lookup, {"data": data}, {"table": table})
    params = {
        "criteria": build_lower_bound(1, "x")["criteria"] + build_lower_bound(5, "y")["criteria"]
    }
    result = pipeline.run(Filter, {"passthrough": data}, params | {"chunk_size": chunk_size})
    report = result.metadata["diagnostics"]
    assert (get_names(result, "passthrough"), result.total_count, result.success) == (
        ["c"],
        1,
        True,
    )
    assert (report["total_input"], report["total_passed"]) == (5, 1)
    assert [(row["count"], row["eliminated"]) for row in report["funnel"]] == [
        (5, 0),
        (2, 3),
        (1, 1),
    ]
    first, second = report["criteria"]
    assert (first["pass_count"], first["missing_count"], second["pass_count"]) == (2, 2, 3)
    assert (first["stats"], first["resolved_from_step"]) == ({"min": 1, "max": 6, "mean": 3}, 1)
    assert report["metric_sources"] == [
        {"step_number": 1, "step_name": "lookup", "metric_count": 5}
    ]


def test_passthrough_failures_only_reports(pipeline, ingest):
    data = ingest(pipeline)
    pipeline.run(Score, {"data": data})
    result = pipeline.run(
        Filter, {"passthrough": data}, build_lower_bound(2) | {"passthrough_failures": True}
    )
    assert get_names(result, "passthrough") == ["a", "b", "c"]
    assert result.metadata["diagnostics"]["total_passed"] == 1


def test_no_criteria_keep_everything(pipeline, ingest):
    assert run_filter(pipeline, ingest(pipeline), {}) == ["a", "b", "c"]


def test_only_this_runs_metrics_count(new_pipeline, ingest):
    for factor, expected in [(1, ["c"]), (2, ["b", "c"]), (1, ["c"])]:
        pipeline = new_pipeline()
        data = ingest(pipeline)
        pipeline.run(Score, {"data": data}, {"factor": factor})
        assert run_filter(pipeline, data, build_lower_bound(2)) == expected
    unscored = new_pipeline()
    with pytest.raises(InputError, match="Run a step that scores them"):
        run_filter(unscored, ingest(unscored), build_lower_bound(2))


def test_an_earlier_runs_stream_is_filtered_by_this_runs_metrics(new_pipeline, ingest):
    earlier, later = new_pipeline(), new_pipeline()
    data = ingest(earlier)
    earlier.run(Score, {"data": data})
    later.run(Score, {"data": data}, {"factor": 2})
    assert run_filter(later, data, build_lower_bound(2)) == ["b", "c"]


def test_metrics_can_be_filtered_by_their_own_values(pipeline, ingest):
    scored = pipeline.run(Score, {"data": ingest(pipeline)})
    assert run_filter(pipeline, scored.output("metrics"), build_lower_bound(2)) == ["c_score"]


def test_items_with_equal_metrics_are_both_kept(pipeline, ingest):
    data = ingest(pipeline, a=5, b=5, c=1)
    pipeline.run(Score, {"data": data}, name="quality")
    assert run_filter(pipeline, data, build_lower_bound(2, step="quality")) == ["a", "b"]


def test_each_criterion_reads_the_step_that_it_names(pipeline, ingest):
    data = ingest(pipeline)
    pipeline.run(Score, {"data": data}, name="plain")
    pipeline.run(Score, {"data": data}, {"factor": -1}, name="negated")
    both = (
        build_lower_bound(1, step="plain")["criteria"]
        + build_lower_bound(-3, step_number=2)["criteria"]
    )
    assert run_filter(pipeline, data, {"criteria": both}) == ["b"]
    with pytest.raises(InputError, match=r"ambiguous.*'plain', 'negated'"):
        run_filter(pipeline, data, build_lower_bound(1))


def test_steps_with_equal_metrics_can_each_be_named(pipeline, ingest):
    data = ingest(pipeline)
    for name in ("first", "second"):
        pipeline.run(Score, {"data": data}, name=name)
    assert [
        run_filter(pipeline, data, build_lower_bound(2, step=name)) for name in ("first", "second")
    ] == [["c"]] * 2


def test_merged_branches_may_be_scored_by_different_steps(pipeline, ingest):
    branches = [ingest(pipeline, a=1, b=4), ingest(pipeline, c=3)]
    for branch in branches:
        pipeline.run(Score, {"data": branch})
    merged = pipeline.run(Merge, branches).output("merged")
    assert run_filter(pipeline, merged, build_lower_bound(2)) == ["b", "c"]


def test_metrics_of_descendants_count_and_those_of_ancestors_do_not(pipeline, ingest):
    data = ingest(pipeline)
    pipeline.run(Score, {"data": data}, {"key": "before"})
    added = pipeline.run(Add, {"data": data}).output("data")
    pipeline.run(Score, {"data": pipeline.run(Add, {"data": added}).output("data")})
    assert run_filter(pipeline, data, build_lower_bound(3)) == ["b", "c"]
    with pytest.raises(InputError, match="has the metric 'before'"):
        run_filter(pipeline, added, build_lower_bound(0, "before"))


def test_filters_chain_and_take_ids(pipeline, ingest):
    data = ingest(pipeline)
    pipeline.run(Score, {"data": data})
    first = pipeline.run(Filter, {"passthrough": data}, build_lower_bound(1))
    assert run_filter(pipeline, first.output("passthrough"), build_params("v", "lt", 3)) == ["b"]
    assert run_filter(pipeline, pipeline[0].artifacts("data").ids[::-1], build_lower_bound(1)) == [
        "c",
        "b",
    ]


def test_metrics_from_the_step_that_created_the_artifacts_count(pipeline):
    generated = pipeline.run(DataGeneratorWithMetrics, params={"count": 6, "seed": 1})
    means = [metric.values["mean_score"] for metric in generated.artifacts("metrics")]
    best = get_names(generated, "datasets")[means.index(max(means))]
    assert run_filter(
        pipeline, generated.output("datasets"), build_params("mean_score", "ge", max(means))
    ) == [best]


def test_several_values_need_an_aggregate(pipeline, ingest):
    data = ingest(pipeline)
    parts = pipeline.run(Split, {"data": data}, {"parts": 3})  # b splits into 20, 21 and 22.
    pipeline.run(Score, {"data": parts.output("data")})
    with pytest.raises(
        InputError, match=r"has 3 values of 'v'.*'any', 'all', 'min', 'max' or 'mean'"
    ):
        run_filter(pipeline, data, build_lower_bound(20))
    expected = {
        ("any", 21): "bc",
        ("all", 20): "c",
        ("min", 19): "bc",
        ("min", 20): "c",
        ("max", 22): "c",
        ("mean", 20): "bc",
        ("mean", 21): "c",
    }
    actual = {
        key: "".join(run_filter(pipeline, data, build_lower_bound(key[1], aggregate=key[0])))
        for key in expected
    }
    assert actual == expected


def test_an_item_whose_scoring_failed_is_dropped_and_counted(pipeline, ingest):
    data = ingest(pipeline)
    pipeline.run(Score, {"data": data}, {"fail_on": [2]})
    result = pipeline.run(Filter, {"passthrough": data}, build_params("v", "ne", 0))
    assert get_names(result, "passthrough") == ["a", "c"]
    assert result.metadata["diagnostics"]["criteria"][0]["missing_count"] == 1


def test_a_completely_failed_scoring_step_is_named(pipeline, ingest):
    data = ingest(pipeline)
    pipeline.run(Score, {"data": data}, {"fail_on": [1, 2, 3]}, name="broken")
    result = pipeline.run(Filter, {"passthrough": data}, build_lower_bound(0))
    assert not result.success
    assert "step 'broken' produced none" in result.failures[0].error


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (build_lower_bound(1, "qualty"), r"'qualty'. Did you mean 'quality'\?"),
        (
            build_lower_bound(1, "quality", step="scroe"),
            r"No step named 'scroe'.*Did you mean 'score'\?",
        ),
        (build_lower_bound(1, "quality", step_number=7), r"No step numbered 7.*Valid choices: '1'"),
        (build_lower_bound("1", "quality"), "has number values"),
        (build_lower_bound(NAN, "quality"), "NaN"),
        (build_params("quality", ">", 1), "'gt', 'ge', 'lt', 'le', 'eq' or 'ne'"),
        (build_lower_bound(1, "quality", stpe="score"), r"no key 'stpe'. Did you mean 'step'"),
    ],
)
def test_an_invalid_criterion_raises_and_stores_nothing(
    pipeline, ingest, store_files, params, message
):
    data = ingest(pipeline)
    pipeline.run(Score, {"data": data}, {"key": "quality"})
    before = store_files()
    with pytest.raises(InputError, match=message):
        run_filter(pipeline, data, params)
    assert store_files() == before
    assert run_filter(pipeline, data, build_lower_bound(2, "quality")) == ["c"]
    assert [step.step_number for step in pipeline] == [0, 1, 2]


@operation
def take_first(items: list[DataArtifact]) -> list[DataArtifact]:
    return items[:1]


def test_a_step_that_separates_items_from_their_metrics_is_named(pipeline, ingest):
    @operation
    def score(data: DataArtifact, fail_on: int) -> tuple[bytes, dict]:
        return data.content, {"v": 1 / (int(data.content.split()[1]) - fail_on)}

    def run(fail_on):
        scored = pipeline.run(score, ingest(pipeline), {"fail_on": fail_on}).output("data")
        selected = pipeline.run(take_first, scored).output("data")
        return pipeline.run(Filter, {"passthrough": selected}, build_lower_bound(0))

    assert "step 'take_first' created them" in run(fail_on=3).failures[0].error
    with pytest.raises(InputError, match="step 'take_first' created them"):
        run(fail_on=0)
