"""`inspect_*`, graphs, timings, lineage walks and InteractiveFilter, on stored runs."""

import sys
from xml.etree import ElementTree

import polars as pl
import pytest
from sample_operations import (
    Add,
    Lookup,
    Score,
    Split,
    Total,
    build_lower_bound,
    get_names,
    read_numbers,
)

import artisan_dagster as ad
from artisan_dagster import Filter, InputError, InteractiveFilter, PipelineManager


@pytest.fixture
def run_screen(new_pipeline, ingest):
    """Return a function that runs the steps ingest, add, score and keep."""

    def run(name="test", factor=1, fail_on=(), **items):
        pipeline = new_pipeline(name)
        added = pipeline.run(Add, ingest(pipeline, **items), {"fail_on": fail_on}).output("data")
        pipeline.run(Score, added, {"factor": factor})
        pipeline.run(Filter, added, build_lower_bound(2), name="keep")
        return pipeline

    return run


def test_inspect_pipeline_distinguishes_partial_from_ok_steps(run_screen, delta_root):
    run_screen(fail_on=[2])
    assert ad.inspect_pipeline(delta_root).drop("duration").rows() == [
        (0, "ingest", "ok", "3 data"),
        (1, "add", "partial", "2 data"),
        (2, "score", "ok", "2 metric"),
        (3, "keep", "ok", "1 passed"),
    ]


def test_inspection_shows_one_run_and_writes_nothing(run_screen, delta_root, store_files):
    first = run_screen().config.pipeline_run_id
    run_screen(factor=10, a=5, b=2)
    before = store_files()
    assert ad.inspect_metrics(delta_root).rows() == [("a_score", 2, 60), ("b_score", 2, 30)]
    assert ad.inspect_metrics(delta_root, 2, pipeline_run_id=first)["v"].to_list() == [2, 3, 4]
    assert ad.inspect_step(delta_root, 1).rows() == [(n, "data", 1, "1 rows, 1 cols") for n in "ab"]
    assert ad.inspect_step(delta_root, "score")["details"].to_list() == ["v", "v"]
    assert ad.inspect_data(delta_root, "a").rows() == [(6,)]
    assert ad.inspect_data(delta_root, "a", 0).rows() == [(5,)]
    assert ad.inspect_data(delta_root, step_number=1).to_dicts() == [
        {"v": 6, "_source": "a"},
        {"v": 3, "_source": "b"},
    ]
    with pytest.raises(InputError, match=f"The latest run that has it is {first}"):
        ad.inspect_data(delta_root, "c")
    with pytest.raises(InputError, match="Valid choices: 'a', 'b'"):
        ad.inspect_data(delta_root, "nothing")
    assert store_files() == before


def test_step_number_shared_by_several_pipelines_is_an_error(run_screen, delta_root):
    run_screen("one")
    run_screen("two", factor=10)
    with pytest.raises(InputError, match="Several pipelines"):
        ad.inspect_metrics(delta_root, 2)
    assert ad.inspect_metrics(delta_root, 2, pipeline_run_id="one")["v"].to_list() == [2, 3, 4]


def test_csv_with_bom_semicolons_and_blank_lines_is_parsed(pipeline, tmp_path, delta_root):
    (tmp_path / "saved.csv").write_bytes(b"\xef\xbb\xbfid;v\r\n007;1\r\n\r\n012;2\r\n\r\n")
    pipeline.run(ad.IngestData, [tmp_path / "saved.csv"])
    assert ad.inspect_data(delta_root, "saved").to_dicts() == [
        {"id": "007", "v": 1},
        {"id": "012", "v": 2},
    ]
    assert ad.inspect_step(delta_root, 0)["details"][0] == "2 rows, 2 cols"


def test_inspection_does_not_create_a_missing_store(tmp_path):
    with pytest.raises(FileNotFoundError, match="no store"):
        ad.inspect_pipeline(tmp_path / "none")
    assert not (tmp_path / "none").exists()


def test_metrics_of_every_type_get_a_column(pipeline, ingest, delta_root):
    table = {
        "a": {"name": "x", "fit": {"r": 0.12345}, "ok": True, "mixed": 1, "list": [1]},
        "b": {"fit": {"r": 2}, "mixed": "high", "big": 2**60 + 1},
    }
    pipeline.run(Lookup, ingest(pipeline, a=1, b=2), {"table": table})
    assert ad.inspect_metrics(delta_root).to_dict(as_series=False) == {
        "name": ["a_score", "b_score"],
        "step": [1, 1],
        "big": [None, str(2**60 + 1)],
        "fit.r": [0.123, 2.0],
        "list": ["[1]", None],
        "mixed": ["1", "high"],
        "metric.name": ["x", None],
        "ok": [True, None],
    }


def test_dagster_run_of_one_asset_includes_upstream_steps(write_items, delta_root):
    import dagster as dg

    paths = write_items(a=1, b=3)

    def define_pipeline(pipeline):
        data = pipeline.run(ad.IngestData, paths, name="ingest").output("data")
        pipeline.run(Score, data)
        pipeline.run(Filter, data, build_lower_bound(2), name="keep")

    job = ad.build_definitions(define_pipeline, delta_root=delta_root).resolve_job_def(
        "define_pipeline"
    )
    with dg.DagsterInstance.ephemeral() as instance:
        job.execute_in_process(instance=instance)
        selection = [dg.AssetKey(["define_pipeline", "keep", "passthrough"])]
        job.execute_in_process(instance=instance, asset_selection=selection)
    assert PipelineManager.list_runs(delta_root).select("step_count", "status").rows() == [
        (1, "succeeded"),
        (3, "succeeded"),
    ]
    assert ad.inspect_pipeline(delta_root)["operation"].to_list() == ["ingest", "score", "keep"]
    assert ad.inspect_metrics(delta_root)["v"].to_list() == [1, 3]


def get_labels(graph):
    return [
        line.split("label=")[1].split(" fillcolor")[0].split(" shape")[0].strip('"')
        for line in graph.body
        if "label=" in line
    ]


def test_graphs_show_steps_or_artifacts_up_to_a_step(run_screen, delta_root):
    run_screen(fail_on=[2])
    macro = ad.build_macro_graph(delta_root)
    assert {"(1) add\\n1 failed", "passthrough\\n1 data"} <= set(get_labels(macro))
    assert macro.source.count("style=dashed") == 1
    micro = get_labels(ad.build_micro_graph(delta_root, max_step=1))
    assert (micro.count("a.csv"), micro.count("b.csv"), micro.count("(1) add")) == (3, 2, 2)
    assert "(2) score" not in micro
    assert ad.get_max_step_number(delta_root) == 3


def test_a_large_graph_is_summarised_or_focused(run_screen, delta_root):
    pipeline = run_screen(**{f"n{n}": n for n in range(200)})
    pipeline.run(Total, pipeline.output("keep", "passthrough"))
    summary = get_labels(ad.build_micro_graph(delta_root, max_artifacts=20))
    assert len(summary) < 50 and "196 more\\nadd: data" in summary
    focused = get_labels(ad.build_micro_graph(delta_root, focus="n150"))
    assert {"n150.csv", "n150_score.json", "total.csv"} <= set(focused)
    assert len(focused) < 15


@pytest.mark.slow
def test_rendered_graphs_escape_markup_in_names(run_screen, delta_root, tmp_path):
    name = '<b>&amp;"x\\N:y'
    run_screen(**{name: 5})
    path = ad.render_micro_graph(delta_root, tmp_path / "micro")
    assert f"{name}.csv" in ElementTree.parse(path).getroot().itertext()
    assert ad.render_macro_graph(delta_root, tmp_path / "m.png").read_bytes()[1:4] == b"PNG"
    slider, image = ad.display_provenance_stepper(delta_root, tmp_path / "steps").children
    assert len(list((tmp_path / "steps").glob("step_0?.svg"))) == 4
    assert "(2) score" not in image.value
    slider.value = 2
    assert "(2) score" in image.value and "<b>" not in image.value


def test_missing_dependency_error_names_the_package(run_screen, delta_root, tmp_path, monkeypatch):
    run_screen()
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with pytest.raises(ad.MissingDependencyError, match="apt install graphviz"):
        ad.render_macro_graph(delta_root, tmp_path / "graph")
    with pytest.raises(ad.MissingDependencyError, match="apt install graphviz"):
        ad.build_macro_graph(delta_root)._repr_mimebundle_()
    with pytest.raises(ad.MissingDependencyError, match="pip install ipywidgets"):
        ad.display_provenance_stepper(delta_root)
    assert ad.render_macro_graph(delta_root, tmp_path / "g.dot").read_text().startswith("digraph")


def test_timings_list_the_units_that_this_run_executed(run_screen, delta_root):
    run_screen(a=1)
    run_screen()
    timings = ad.PipelineTimings.from_delta(delta_root)
    assert timings.step_timings().select("step_name", "executed", "cached").row(1) == ("add", 2, 1)
    units = timings.execution_timings(1)
    assert sorted(units["output"]) == ["b", "c"]
    assert timings.execution_stats(1).select("phase", "max").row(0) == (
        "add",
        units["seconds"].max(),
    )
    assert len(timings.plot_steps([0, 1]).axes[0].patches) == 2
    assert [t.get_text() for t in timings.plot_execution_stats().axes[0].get_yticklabels()] == [
        "add",
        "score",
    ]
    assert len(timings.data["steps"]) == 4


def test_walks_follow_a_frame_of_edges(run_screen, delta_root):
    ingested, added, scored, _ = run_screen()
    edges = ad.ArtifactStore(delta_root).load_provenance_edges_df(0, 2, include_target_type=True)
    sources, middle = ingested.artifacts("data").ids, added.artifacts("data").ids
    metrics = scored.artifacts("metrics").ids

    def to_frame(ids):
        return pl.DataFrame({"artifact_id": ids})

    assert ad.walk_forward(to_frame(sources), edges, "metric").rows() == list(
        zip(sources, metrics, strict=True)
    )
    nearest = ad.walk_backward(to_frame(metrics), to_frame(sources + middle[:1]), edges)
    assert dict(nearest.rows()) == dict(zip(metrics, middle[:1] + sources[1:], strict=True))


def test_interactive_filter_previews_without_writing(run_screen, delta_root, store_files):
    run_screen(factor=100)
    added = run_screen()[1].artifacts("data").ids
    before, interactive_filter = store_files(), InteractiveFilter(delta_root)
    with pytest.raises(ValueError, match=r"Call load\(\) first"):
        interactive_filter.summary()
    interactive_filter.load(step_numbers=[1], artifact_type="data")
    assert interactive_filter.wide_df.rows() == list(zip(added, "abc", [2, 3, 4], strict=True))
    assert interactive_filter.tidy_df.row(0) == (added[0], 2, "score", "v", 2.0, None)
    assert interactive_filter.filtered_ids == added
    interactive_filter.set_criteria(
        [*build_lower_bound(2)["criteria"], {"metric": "v", "operator": "lt", "value": 4}]
    )
    with pytest.raises(ValueError, match="Valid choices: 'v'"):
        interactive_filter.set_criteria(build_lower_bound(2, "w")["criteria"])
    assert interactive_filter.filtered_ids == added[1:2]
    assert interactive_filter.filtered_wide_df["name"].to_list() == ["b"]
    assert interactive_filter.summary().criteria["pass_count"].to_list() == [2, 2]
    assert interactive_filter.summary().funnel["count"].to_list() == [3, 2, 1]
    assert [axes.lines[0].get_xdata()[0] for axes in interactive_filter.plot(bins=3).axes] == [2, 4]
    assert store_files() == before
    interactive_filter.load()
    assert interactive_filter.wide_df.height == 6


@pytest.mark.parametrize("resumed", [False, True])
def test_a_committed_filter_wires_into_its_pipeline(run_screen, delta_root, resumed):
    pipeline = run_screen()
    if resumed:
        pipeline.finalize()
    interactive_filter = InteractiveFilter(delta_root)
    interactive_filter.load([1])
    interactive_filter.set_criteria(build_lower_bound(2)["criteria"])
    result = interactive_filter.commit("chosen")
    assert result.artifacts("passthrough").ids == interactive_filter.filtered_ids
    kept = result.output("passthrough")
    if resumed:
        assert PipelineManager.list_runs(delta_root)["status"][0] == "succeeded"
        pipeline = PipelineManager.resume(delta_root)
        assert pipeline.output("chosen", "passthrough") == kept
    with pipeline:
        assert read_numbers(pipeline.run(Add, kept, name="more")) == [4, 5]
        assert get_names(pipeline.run(Filter, kept, build_lower_bound(3)), "passthrough") == ["c"]
    assert ad.inspect_pipeline(delta_root)["step"].to_list() == list(range(7))


def test_interactive_filter_separates_steps_and_repeated_values(pipeline, ingest, delta_root):
    data, interactive_filter = ingest(pipeline, a=1, b=2), InteractiveFilter(delta_root)
    with pytest.raises(ValueError, match="none has metrics"):
        interactive_filter.load()
    pipeline.run(Score, data, name="whole")
    pipeline.run(Score, pipeline.run(Split, data).output("data"), name="parts")
    with pytest.raises(ValueError, match="gave no config artifacts"):
        interactive_filter.load(artifact_type="config")
    interactive_filter.load(["ingest"])
    assert interactive_filter.wide_df.select("whole:v", "parts:v").rows() == [
        (1, [10, 11]),
        (2, [20, 21]),
    ]
    with pytest.raises(ValueError, match="ambiguous"):
        interactive_filter.set_criteria(build_lower_bound(1)["criteria"])
    interactive_filter.set_criteria(
        build_lower_bound(15, step="parts", aggregate="mean")["criteria"]
    )
    assert get_names(interactive_filter.commit(), "passthrough") == ["b"]
