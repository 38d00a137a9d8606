"""Interoperation with plain Dagster code, components and notebooks."""

import sys
from functools import partial
from pathlib import Path

import dagster as dg
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from dagster_samples import get_failure, screen
from sample_operations import Add, Score, get_counts, get_names, read_numbers

from artisan_dagster import (
    AssetInput,
    DataArtifact,
    IngestData,
    InputError,
    PipelineManager,
    build_definitions,
    operation,
)


def materialize_all(definitions, *assets, **options):
    everything = dg.Definitions(assets=assets, jobs=[dg.define_asset_job("everything")])
    job = dg.Definitions.merge(definitions, everything).resolve_job_def("everything")
    return job.execute_in_process(**options)


@pytest.fixture
def definitions(items, delta_root):
    return build_definitions(partial(screen, directory=items), delta_root=delta_root)


def test_a_plain_asset_receives_its_annotated_type(definitions):
    kept, scores = ["screen", "keep", "passthrough"], ["screen", "score", "metrics"]

    @dg.asset(ins={"rows": dg.AssetIn(kept), "metrics": dg.AssetIn(scores)})
    def as_tables(rows: pl.DataFrame, metrics: pa.Table):
        return rows.drop("artifact_id").rows(), metrics["v"].to_pylist()

    @dg.asset(ins={"listed": dg.AssetIn(kept), "lazy": dg.AssetIn(scores)})
    def as_artifacts(listed: list[DataArtifact], lazy):
        return listed[0].content, lazy[-1].values

    result = materialize_all(definitions, as_tables, as_artifacts)
    assert result.asset_value("as_tables") == ([("b", 3), ("c", 4)], [2, 3, 4])
    assert result.asset_value("as_artifacts") == (b"v\n3\n", {"v": 4})
    assert definitions.load_asset_value(kept, python_type=pl.LazyFrame).collect()[
        "v"
    ].to_list() == [3, 4]
    with pytest.raises(InputError, match=r"cannot be loaded as int.*polars.DataFrame"):
        definitions.load_asset_value(kept, python_type=int)


def test_a_jsonl_table_has_the_keys_that_only_its_last_row_has(tmp_path, delta_root):
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "rows.jsonl").write_text('{"a": 1}\n' * 200 + '{"a": 0.5, "late": "x"}\n')

    def read(pipeline):
        pipeline.run(IngestData, [tmp_path / "*.jsonl"])

    @dg.asset(ins={"rows": dg.AssetIn(["read", "ingest_data", "data"])})
    def last(rows: pl.DataFrame):
        return rows.height, rows.select("a", "late").row(-1)

    result = materialize_all(build_definitions(read, delta_root=delta_root), last)
    assert result.asset_value("last") == (201, (0.5, "x"))


def test_an_ordinary_asset_reads_every_partition(items, delta_root):
    def each(pipeline):
        pipeline.run(IngestData, [items / "{partition}.csv"])

    keys = dg.StaticPartitionsDefinition(["a", "c"])
    definitions = build_definitions(each, delta_root=delta_root, partitions_def=keys)
    for key in "ac":
        definitions.resolve_job_def("each").execute_in_process(partition_key=key)

    @dg.asset(ins={"rows": dg.AssetIn(["each", "ingest_data", "data"])})
    def together(rows: pl.DataFrame):
        return rows.select("partition", "v").rows()

    result = dg.materialize(
        [*definitions.assets, together], selection=[together], resources=definitions.resources
    )
    assert result.asset_value("together") == [("a", 1), ("c", 3)]


def test_split_by_creates_one_cached_item_per_group(delta_root):
    values = [1, 2]

    @dg.asset
    def readings():
        return pl.DataFrame({"v": values})

    def scored(pipeline):
        pipeline.run(Add, {"data": AssetInput(readings, split_by="v")})

    def run_add_step():
        definitions = build_definitions(scored, delta_root=delta_root)
        return materialize_all(definitions, readings).asset_value(["scored", "add", "data"]).result

    assert (get_names(first := run_add_step()), read_numbers(first)) == (
        ["readings_1", "readings_2"],
        [2, 3],
    )
    values.append(7)
    assert get_counts(run_add_step()) == (1, 2, 0)


def test_an_ordinary_assets_files_give_a_scripts_ids(items, delta_root, pipeline, ingest):
    asset_values = [items]

    @dg.asset
    def files():
        return asset_values[0]

    def read(pipeline):
        pipeline.run(IngestData, files)

    definitions = build_definitions(read, delta_root=delta_root)
    actual = materialize_all(definitions, files).asset_value(["read", "ingest_data", "data"])
    ingest(pipeline)
    assert actual.artifacts.ids == pipeline[0].artifacts("data").ids
    asset_values[0] = 7
    assert (
        "'files' gave a int"
        in get_failure(materialize_all(definitions, files, raise_on_error=False))[1]
    )


def test_definitions_on_two_stores_merge_with_user_definitions(definitions, items, tmp_path):
    other = build_definitions(partial(screen, directory=items), delta_root=tmp_path / "b", name="b")
    user_definitions = dg.Definitions(
        resources={"io_manager": dg.InMemoryIOManager()}, executor=dg.multiprocess_executor
    )
    result = materialize_all(dg.Definitions.merge(definitions, other, user_definitions))
    for name, store in (("screen", "delta"), ("b", "b")):
        assert result.asset_value([name, "add", "data"]).store.root == tmp_path / store


def test_the_projects_own_definitions_load():
    from definitions import defs

    dg.Definitions.validate_loadable(defs)
    assert defs.resolve_sensor_def("wettest_months_files").job_name == "wettest_months"


def test_a_defs_yaml_loads_a_pipeline(tmp_path, items, monkeypatch):
    (directory := tmp_path / "lab_project" / "defs" / "screen").mkdir(parents=True)
    (tmp_path / "pyproject.toml").write_text(
        '[tool.dg]\ndirectory_type = "project"\n[tool.dg.project]\nroot_module = "lab_project"\n'
    )
    for package in directory.parents[:2]:
        (package / "__init__.py").touch()
    (directory / "defs.yaml").write_text(
        "type: artisan_dagster.PipelineComponent\n"
        "attributes:\n"
        "  pipeline: dagster_samples:screen\n"
        f"  arguments: {{directory: {items}}}\n"
        "  delta_root: store\n"
        "  watch: [items]\n"
        "  cron_schedule: 0 6 * * *\n"
    )
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    defs = dg.load_from_defs_folder(path_within_project=tmp_path)
    kept = (
        defs.resolve_job_def("screen")
        .execute_in_process()
        .asset_value(["screen", "keep", "passthrough"])
    )
    assert (len(kept.artifacts), kept.store.root) == (2, Path(tmp_path, "store"))
    assert defs.resolve_schedule_def("screen_schedule").cron_schedule == "0 6 * * *"
    assert defs.resolve_sensor_def("screen_files").job_name == "screen"


@pytest.mark.slow
def test_a_notebooks_steps_are_runs_on_its_instance(instance, delta_root, ingest):
    with PipelineManager.create("lab", delta_root, instance=instance) as pipeline:
        run_add_step = pipeline.run(Add, ingest(pipeline))
        failed = pipeline.submit(
            Score, run_add_step.output("data"), {"fail_on": [2, 3, 4]}
        ).result()
        with pytest.raises(InputError, match="does not exist"):
            pipeline.run(IngestData, [delta_root / "absent.csv"], name="absent")
    assert (read_numbers(run_add_step), get_counts(failed)) == ([2, 3, 4], (3, 0, 3))
    runs = instance.get_runs(dg.RunsFilter(tags={"artisan/pipeline": "lab"}))
    assert {run.tags["artisan/step"]: run.is_success for run in runs} == {
        "ingest": True, "add": True, "score": False, "absent": False
    }  # fmt: skip
    event = instance.get_latest_materialization_event(dg.AssetKey(["lab", "add", "data"]))
    assert event.asset_materialization.metadata["executed"].value == 3


@operation
def seen(table: pl.DataFrame) -> dict:
    return {"table": repr((table.schema, table.rows()))}


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_an_ordinary_assets_frame_arrives_unchanged(format, delta_root):
    @dg.asset
    def upstream():
        return frames

    def p(pipeline):
        pipeline.run(seen, AssetInput(upstream, format=format), backend="in_process")

    definitions = build_definitions(p, delta_root=delta_root)
    for values in ([1], ["1"]):  # The same CSV text, with different types.
        frames = {
            "a": pl.DataFrame({"#code": ["1e3", "12"], "land": ["NA", None], "note": [" a ", ""]}),
            "b": pl.DataFrame({"v": [1, None, 3, None]}),
            "c": pl.DataFrame({"tags": ["a;b", "c;d"]}),
            "d": pl.DataFrame({"v": values}),
        }
        actual = (
            materialize_all(definitions, upstream).asset_value(["p", "seen", "metrics"]).artifacts
        )
        assert [metric.values for metric in actual] == [seen(frame) for frame in frames.values()]


def test_an_ordinary_asset_reads_csv_as_an_operation_does(tmp_path, delta_root):
    (path := tmp_path / "t.csv").write_text("# run 7\nid;v\n007;2,5\n\n012;NA\n")

    def p(pipeline):
        pipeline.run(IngestData, [path])

    key = dg.AssetIn(["p", "ingest_data", "data"])

    @dg.asset(ins={"polars": key})
    def rows(polars: pl.DataFrame):
        return polars.select("id", "v").rows()

    @dg.asset(ins={"pandas": key})
    def columns(pandas: pd.DataFrame):
        return pandas["id"].tolist(), pandas["v"].sum()

    result = materialize_all(build_definitions(p, delta_root=delta_root), rows, columns)
    assert result.asset_value("rows") == [("007", 2.5), ("012", None)]
    assert result.asset_value("columns") == (["007", "012"], 2.5)
