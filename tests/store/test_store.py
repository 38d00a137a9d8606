"""The store's tables, and `ArtifactStore`."""

import json
import shutil

import duckdb
import polars as pl
import pytest
from deltalake import DeltaTable
from sample_operations import (
    Add,
    Lookup,
    Score,
    build_lower_bound,
    get_counts,
    get_names,
    read_numbers,
)

from artisan_dagster import ArtifactStore, Filter, IngestData, InputError, StoreError


def run_screen(pipeline, data, **params):
    added = pipeline.run(Add, {"data": data}, params)
    pipeline.run(Score, {"data": added.output("data")})
    return pipeline.run(Filter, {"passthrough": added.output("data")}, build_lower_bound(2))


def test_duckdb_answers_questions_from_the_files_that_the_log_lists(pipeline, ingest, delta_root):
    run_screen(pipeline, ingest(pipeline))
    with duckdb.connect() as database:
        for name in ("artifacts", "contents", "metrics", "steps", "streams"):
            database.read_parquet(DeltaTable(delta_root / name).file_uris()).create_view(name)
        kept = database.sql("""
            SELECT item.name, decode(contents.content), metrics.number
            FROM steps
            JOIN streams ON streams.stream_id = (steps.outputs ->> '$.passthrough.stream_id')
            JOIN artifacts item ON item.artifact_id = streams.artifact_id
            JOIN contents ON contents.content_hash = item.content_hash
            JOIN artifacts metric ON list_contains(metric.parents, item.artifact_id)
            JOIN metrics ON metrics.artifact_id = metric.artifact_id
            ORDER BY streams.position
        """).fetchall()
    assert kept == [("b", "v\n3\n", 3.0), ("c", "v\n4\n", 4.0)]


def test_metric_keys_and_types_may_vary(pipeline, ingest, read_table):
    table = {"a": {"x": 1, "y": {"z": True}}, "b": {"x": "one", "\udcff": None}, "c": {"x": [1]}}
    assert pipeline.run(Lookup, {"data": ingest(pipeline)}, {"table": table}).success
    assert set(read_table("metrics").drop("artifact_id").rows()) == {
        ("x", 1.0, None, None),
        ("y.z", None, None, True),
        ("x", None, "one", None),
        ("?", None, None, None),
        ("x", None, "[1]", None),
    }


def test_no_content_reaches_the_delta_log(pipeline, tmp_path, delta_root):
    (tmp_path / "a.txt").write_text("confidential")
    pipeline.run(IngestData, inputs=[tmp_path / "a.txt"])
    logs = [path.read_text() for path in delta_root.glob("contents/_delta_log/*.json")]
    added = [json.loads(line).get("add") for log in logs for line in log.splitlines()]
    assert [json.loads(action["stats"]) for action in added if action] == [{"numRecords": 1}]


@pytest.mark.slow
def test_repeated_work_adds_no_duplicate_rows(new_pipeline, ingest, read_table):
    for _ in range(2):
        pipeline = new_pipeline(skip_cache=True)
        run_screen(pipeline, ingest(pipeline))
    heights = [read_table(name).height for name in ("artifacts", "executions", "metrics", "steps")]
    assert heights == [12, 6, 3, 8]
    assert read_table("contents")["content_hash"].is_unique().all()
    assert read_table("streams").is_unique().all()


@pytest.mark.parametrize(
    "directory",
    ["two words", "100%", "a%20b", "run#1", "why?", "plate[1]", "größe_数据", "x=1", "a*b:c"],
)
def test_any_directory_name_works(new_pipeline, ingest, tmp_path, directory):
    root = tmp_path / "stores" / directory / "delta"
    for executed in (3, 0):
        pipeline = new_pipeline(delta_root=root, working_root=root.parent / "work")
        assert get_names(run_screen(pipeline, ingest(pipeline)), "passthrough") == ["b", "c"]
        assert pipeline[1].executed_count == executed
    assert [path.name for path in (tmp_path / "stores").iterdir()] == [directory]


def test_a_relative_store_survives_chdir_and_a_move(new_pipeline, ingest, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipeline = new_pipeline(delta_root="here")
    data = ingest(pipeline)
    monkeypatch.chdir(tmp_path / "items")
    pipeline.run(Add, {"data": data})
    pipeline.finalize()
    moved = new_pipeline(delta_root=shutil.move(tmp_path / "here", tmp_path / "there"))
    result = moved.run(Add, {"data": ingest(moved)})
    assert (get_counts(result), read_numbers(result)) == ((0, 3, 0), [2, 3, 4])


def test_a_newer_format_is_refused(pipeline, new_pipeline, delta_root):
    marker = delta_root / "store.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format_version": 99}))
    for open_store in (new_pipeline, lambda: ArtifactStore(delta_root)):
        with pytest.raises(StoreError, match=r"version 99.*Upgrade"):
            open_store()


def test_a_reader_creates_no_store(delta_root):
    with pytest.raises(StoreError, match="no store at"):
        ArtifactStore(delta_root)
    assert not delta_root.exists()


def test_an_unreadable_table_is_never_a_miss(pipeline, new_pipeline, ingest, delta_root):
    pipeline.run(Add, {"data": ingest(pipeline)})
    for path in delta_root.glob("executions/*.parquet"):
        path.write_bytes(b"damaged")
    rerun = new_pipeline()
    with pytest.raises(StoreError, match="executions"):
        rerun.run(Add, {"data": ingest(rerun, a=1)})


def test_artifacts_and_lineage_can_be_read_by_id(pipeline, ingest, delta_root):
    run_screen(pipeline, ingest(pipeline, a=1))
    (a,), (added,) = (step.artifacts("data").ids for step in pipeline[:2])
    (metric,) = pipeline[2].artifacts("metrics").ids
    store, unknown = ArtifactStore(delta_root), "0" * 32
    (file,) = store.get_ancestor_artifact_ids(a)

    assert store.get_artifact(added).content == b"v\n2\n"
    assert not store.get_artifact(added, hydrate=False).is_hydrated
    assert store.get_artifact(unknown) is store.get_artifact(added, "metric") is None
    assert (store.artifact_exists(a), store.artifact_exists(unknown)) == (True, False)
    assert (store.get_artifact_type(file), store.get_artifact_step_number(metric)) == (
        "file_ref",
        2,
    )
    assert list(store.get_artifacts_by_type([metric, unknown, added, a], "data")) == [added, a]
    assert store.load_metrics_df([a, metric]).rows() == [(metric, b'{"v":2}')]
    assert store.get_associated({added}, "metric")[added][0].values == {"v": 2}

    assert store.get_descendant_artifact_ids({a, added}) == {a: [added], added: [metric]}
    assert store.get_descendant_artifact_ids({a, added}, "metric") == {added: [metric]}
    assert store.get_descendant_artifact_ids(a) == {a: [added]}
    assert store.get_descendant_ids_df(pl.Series([a])).rows() == [(a, added)]
    assert store.load_provenance_map() == {a: [file], added: [a], metric: [added]}
    assert store.load_forward_provenance_map() == {file: [a], a: [added], added: [metric]}
    assert store.provenance.get_ancestor_ids(metric) == [added, a, file]
    assert store.provenance.get_ancestor_ids(metric, ancestor_type="file_ref") == [file]
    assert store.provenance.get_descendant_ids(file, descendant_type="data") == [a, added]

    assert store.load_step_number_map() == {file: 0, a: 0, added: 1, metric: 2}
    assert store.load_artifact_type_map([a, metric]) == {a: "data", metric: "metric"}
    assert store.load_step_name_map() == {0: "ingest", 1: "add", 2: "score", 3: "filter"}
    assert (store.get_step_range(pl.Series([a, metric])), store.get_step_range([])) == (
        (0, 2),
        None,
    )
    assert store.load_artifact_ids_by_type("data", step_numbers=[1]) == {added}
    edges = store.load_provenance_edges_df(1, 2, include_target_type=True)
    assert edges.rows() == [(added, metric, "metric")]


def test_a_reader_can_be_limited_to_one_run(new_pipeline, ingest, delta_root):
    runs = [new_pipeline(), new_pipeline()]
    for amount, pipeline in enumerate(runs):
        run_screen(pipeline, ingest(pipeline, a=1), amount=amount)
    (a,) = runs[0][0].artifacts("data").ids
    assert len(ArtifactStore(delta_root).get_descendant_artifact_ids([a])[a]) == 2
    for pipeline in runs:
        store = ArtifactStore(delta_root, pipeline_run_id=pipeline.config.pipeline_run_id)
        assert store.get_descendant_artifact_ids([a]) == {a: pipeline[1].artifacts("data").ids}
    with pytest.raises(InputError, match="no run 'other'"):
        ArtifactStore(delta_root, pipeline_run_id="other")
