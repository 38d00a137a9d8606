"""A pipeline function as assets: results, caching, metadata and checks."""

import base64
import inspect
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import dagster as dg
import pytest
from dagster_samples import (
    AddRepeatedly,
    build_job,
    build_run_config,
    build_screen_job,
    build_single_step_pipeline,
    get_failure,
    get_kept_values,
    get_metadata,
    get_table_rows,
    screen,
)
from sample_operations import Add, Lookup, OverItems, Score, get_counts, get_names, read_number

from artisan_dagster import (
    Filter,
    IngestData,
    InputError,
    PipelineManager,
    build_assets,
    build_definitions,
)
from artisan_dagster.examples import DataGeneratorWithMetrics, DataTransformerConfig, Wait
from artisan_dagster.orchestration.recording import Recorder

KEPT = dg.AssetKey(["p", "keep", "passthrough"])
SCORES = dg.AssetKey(["p", "score", "metrics"])
ADDED = dg.AssetKey(["p", "add", "data"])


def parse_svg(markdown):
    return ElementTree.fromstring(base64.b64decode(markdown.partition("base64,")[2].rstrip(")")))


@pytest.mark.slow
def test_a_job_and_a_script_share_ids_and_one_cache(tmp_path, items, write_items, new_pipeline):
    first = build_screen_job(tmp_path).execute_in_process()
    assert get_kept_values(first) == [3, 4]
    assert not list((tmp_path / "delta" / "staging").iterdir())
    screen(script := new_pipeline(), items)
    assert [get_counts(step) for step in script[1:3]] == [(0, 3, 0)] * 2
    assert script[3].artifacts("passthrough").ids == first.asset_value(KEPT).artifacts.ids

    write_items(d=4)
    screen(new_pipeline(), items)
    again = build_screen_job(tmp_path).execute_in_process()
    assert (get_kept_values(again), get_counts(again.asset_value(ADDED).result)) == (
        [3, 4, 5],
        (0, 4, 0),
    )


def test_metadata_has_provenance_a_preview_and_the_funnel(tmp_path, items, read_table):
    job = build_screen_job(tmp_path)
    job.execute_in_process()
    result = job.execute_in_process(build_run_config(add={"params": {"amount": 5}}))
    add, score, keep = (get_metadata(result, step) for step in ("add", "score", "keep"))
    assert (add["operation"], add["params"]["amount"]) == ("add", 5)
    assert (add["dagster/row_count"], add["executed"], add["cached"]) == (3, 3, 0)
    assert add["why it ran"] == "params.amount 1 -> 5"
    assert get_table_rows(add["upstream"])[0]["stream"] == get_metadata(result, "ingest")["stream"]
    assert [row["name"] for row in get_table_rows(add["preview"])] == ["a.csv", "b.csv", "c.csv"]
    assert get_table_rows(add["first item"]) == [{"v": "6"}]
    (record,) = read_table("steps").filter(step_id=add["step id"]).iter_rows(named=True)
    assert (record["code_version"], record["run_id"]) == (add["code version"], result.run_id)
    assert keep["delta version"] == add["delta version"] + 2
    assert get_table_rows(score["metrics"]) == [
        {"metric": "v", "count": 3, "min": "6", "median": "7", "mean": "7", "max": "8"}
    ]
    assert list(parse_svg(score["histogram: v"]).itertext()) == ["peak 1", "6", "8"]
    assert [(row["removed"], row["kept"]) for row in get_table_rows(keep["funnel"])] == [
        (0, 3),
        (0, 3),
    ]


def test_the_widest_histogram_is_short_enough_to_be_shown_inline(tmp_path, write_items):
    table = {f"i{n}": {"<b>": 1.2345e308 * (n / 10 - 1)} for n in range(21)}
    write_items(**dict.fromkeys(table, 1))
    job = build_job(build_single_step_pipeline(Lookup, tmp_path, params={"table": table}), tmp_path)
    chart = get_metadata(job.execute_in_process(), "step")["histogram: <b>"]
    assert len(chart) < 1000 and "-1.234e+308" in parse_svg(chart).itertext()


@pytest.mark.slow
@pytest.mark.parametrize("item_count", [1000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_steps_events_and_metadata_do_not_grow_with_item_count(tmp_path, write_items, item_count):
    def measure_run(count):
        write_items(**{f"i{n:04}": n for n in range(count)})
        result = build_screen_job(tmp_path).execute_in_process()
        assert get_metadata(result, "score")["dagster/row_count"] == count
        size = len(
            repr([event.event_specific_data for event in result.get_asset_materialization_events()])
        )
        return len(result.get_step_success_events()), len(result.all_events), size

    few, many = measure_run(100), measure_run(item_count)
    assert few[:2] == many[:2]
    assert many[2] < 1.2 * few[2]


def test_failed_items_fail_a_check_and_other_items_continue(tmp_path, items):
    result = build_screen_job(tmp_path).execute_in_process(
        build_run_config(add={"params": {"fail_on": [2]}})
    )
    assert get_kept_values(result) == [4]
    checks = {check.asset_key: check for check in result.get_asset_check_evaluations()}
    assert [key for key, check in checks.items() if not check.passed] == [ADDED]
    metadata = get_metadata(result, "add")
    ((item, error),) = (row.values() for row in get_table_rows(metadata["failed items"]))
    assert "b" in item and "cannot add to 2" in error
    assert "looking at b" in metadata["first log"]


@pytest.mark.parametrize(
    "step_config",
    [
        {"params": {"fail_on": [1, 2, 3]}},
        {"params": {"fail_on": [2]}, "failure_policy": "fail_fast"},
    ],
)
def test_a_failed_step_fails_the_op_and_is_recorded(step_config, tmp_path, items, read_table):
    result = build_screen_job(tmp_path).execute_in_process(
        build_run_config(add=step_config), raise_on_error=False
    )
    step, error = get_failure(result)
    assert step == "p__add" and "cannot add to" in error
    assert read_table("steps").sort("step_number")["status"].to_list() == ["succeeded", "failed"]
    assert read_table("failures").height


@pytest.mark.slow
def test_filter_alone_uses_the_latest_metrics_and_rejects_stale_ones(tmp_path, items):
    run = partial(build_screen_job(tmp_path).execute_in_process, raise_on_error=False)
    assert "Materialize it first" in get_failure(run(asset_selection=[KEPT]))[1]
    run()
    run(build_run_config(score={"params": {"factor": 10}}), asset_selection=[SCORES])
    assert get_kept_values(run(asset_selection=[KEPT])) == [2, 3, 4]
    run(build_run_config(add={"params": {"amount": -1}}), asset_selection=[ADDED])
    assert "Run 'score' and the steps after it again" in get_failure(run(asset_selection=[KEPT]))[1]
    assert get_kept_values(run(asset_selection=[SCORES, KEPT])) == []


def test_a_check_launched_alone_evaluates_the_latest_materialization(tmp_path, items, read_table):
    definitions = build_definitions(
        partial(screen, directory=items), delta_root=tmp_path / "delta", name="p"
    )
    definitions.resolve_job_def("p").execute_in_process(
        build_run_config(add={"params": {"fail_on": [2]}})
    )
    checks_job = dg.define_asset_job("checks", dg.AssetSelection.checks_for_assets(ADDED))
    merged = dg.Definitions.merge(definitions, dg.Definitions(jobs=[checks_job]))
    (check,) = merged.resolve_job_def("checks").execute_in_process().get_asset_check_evaluations()
    assert (check.passed, check.description) == (False, "1 of 3 items failed.")
    assert read_table("steps").height == 4


def test_any_names_work_and_one_role_can_be_selected(tmp_path):
    def use_unusual_names(pipeline):
        generated = pipeline.run(DataGeneratorWithMetrics, name="größe 1", params={"seed": 1})
        pipeline.run(Wait, name="a.b", params={"duration": 0})
        pipeline.submit(
            DataTransformerConfig, {"dataset": generated.output("datasets")}, name="a_b"
        )
        pipeline.run(Filter, pipeline.output("a_b", "config"), name="a_b")

    job = build_job(use_unusual_names, tmp_path)
    keys = {e.asset_key for e in job.execute_in_process().get_asset_materialization_events()}
    assert {"/".join(key.path[1:]) for key in keys} == {
        "gr__e_1/datasets", "gr__e_1/metrics", "a.b/output", "a_b/config", "a_b_2/passthrough"
    }  # fmt: skip
    one = dg.AssetKey(["p", "gr__e_1", "metrics"])
    events = job.execute_in_process(asset_selection=[one]).get_asset_materialization_events()
    assert [event.asset_key for event in events] == [one]


def test_a_step_with_no_outputs_is_an_asset_too(tmp_path, items):
    class Notify(OverItems):
        name = "notify"
        outputs = {}

        def create_drafts(self, items):
            return []

        postprocess = OverItems.__base__.postprocess

    result = build_job(build_single_step_pipeline(Notify, tmp_path), tmp_path).execute_in_process()
    assert get_counts(result.asset_value(["p", "step", "done"]).result) == (3, 0, 0)


def test_versions_depend_on_code_params_and_data(tmp_path, items, write_items):
    def get_code_version(operation, **options):
        (spec,) = build_assets(build_single_step_pipeline(operation, tmp_path, **options))[1].specs
        return spec.code_version

    class Edited(Add):
        def create_drafts(self, items):
            return []

    plain = get_code_version(Add)
    assert plain == get_code_version(Add, execution={"max_workers": 1})
    assert len({plain, get_code_version(Edited), get_code_version(Add, params={"amount": 2})}) == 3
    assert get_code_version(AddRepeatedly) != get_code_version(AddRepeatedly, params={"amount": 2})

    def get_data_version():
        result = build_screen_job(tmp_path).execute_in_process()
        return result.asset_materializations_for_node("p__add")[0].tags["dagster/data_version"]

    before = get_data_version()
    assert get_data_version() == before
    write_items(a=9)
    assert get_data_version() != before


def test_dagsters_options_pass_through(items):
    assets = build_assets(
        partial(screen, directory=items),
        group_name="lab",
        owners=["team:lab"],
        tags={"tier": "1"},
        retry_policy=dg.RetryPolicy(max_retries=2),
        step_options={"score": {"pool": "gpu"}},
    )
    for spec in (spec for asset in assets for spec in asset.specs):
        assert (spec.group_name, spec.owners, spec.tags["tier"]) == ("lab", ["team:lab"], "1")
    assert [asset.op.pool for asset in assets] == [None, None, "gpu", None]
    assert {asset.op.retry_policy.max_retries for asset in assets} == {2}
    with pytest.raises(InputError, match="Did you mean 'score'"):
        build_assets(partial(screen, directory=items), step_options={"scor": {"pool": "gpu"}})
    with pytest.raises(InputError, match="Did you mean 'owners'"):
        build_assets(partial(screen, directory=items), owner=["team:lab"])


def test_a_collapsed_asset_shows_its_wiring(tmp_path):
    (spec,) = build_assets(build_single_step_pipeline(AddRepeatedly, tmp_path))[1].specs
    assert get_table_rows(spec.metadata["inner wiring"]) == [
        {"step": "add", "operation": "add", "reads": "input data", "exports": ""},
        {"step": "add_2", "operation": "add", "reads": "add.data", "exports": "data"},
    ]


def test_reading_a_result_while_recording_is_an_error(items):
    def read_result(pipeline):
        pipeline.run(IngestData, [items]).artifacts("data")

    with pytest.raises(InputError, match=r"'artifacts' of step 'ingest_data'.*being recorded"):
        build_assets(read_result)


@pytest.mark.slow
def test_each_partition_has_its_own_files_and_params(tmp_path):
    for day, value in (("2026-01-01", 1), ("2026-01-02", 10)):
        (tmp_path / day).mkdir()
        (tmp_path / day / f"{day}.csv").write_text(f"v\n{value}\n")

    def process_day(pipeline, partition):
        data = pipeline.run(IngestData, [tmp_path / "{partition}"], name="ingest").output("data")
        added = pipeline.run(Add, data, {"amount": int(partition[-2:])}, name="add")
        pipeline.run(Score, added.output("data"), name="score")

    days = dg.DailyPartitionsDefinition("2026-01-01", "2026-01-03")
    job = build_job(process_day, tmp_path, partitions_def=days)
    for day, expected in zip(days.get_partition_keys(), (2, 12), strict=True):
        added = job.execute_in_process(partition_key=day).asset_value(ADDED)
        assert [read_number(artifact) for artifact in added.artifacts] == [expected]
    first = job.execute_in_process(partition_key="2026-01-01", asset_selection=[SCORES])
    assert get_names(first.asset_value(SCORES).result, "metrics") == ["2026-01-01_score"]
    explicit = job.execute_in_process(
        build_run_config(add={"params": {"amount": 1}}), partition_key="2026-01-02"
    )
    assert read_number(explicit.asset_value(ADDED).artifacts[0]) == 11


def test_a_partition_s_run_records_the_function_once(tmp_path, items):
    recorded = []

    def record_partition(pipeline, partition):
        recorded.append(partition)
        screen(pipeline, items)

    job = build_job(
        record_partition, tmp_path, partitions_def=dg.StaticPartitionsDefinition(["a", "b"])
    )
    recorded.clear()
    for key in "ab":
        assert get_kept_values(job.execute_in_process(partition_key=key)) == [3, 4]
    assert recorded == ["a", "b"]


def test_a_recorded_run_takes_a_script_s_positional_arguments():
    def get_positional_names(run):
        parameters = inspect.signature(run).parameters.values()
        return [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    assert get_positional_names(Recorder.run) == get_positional_names(PipelineManager.run)


def test_code_version_depends_on_the_file_at_a_path_param(tmp_path):
    class Weighed(Add):
        weights: Path = tmp_path / "weights"

    def get_version_with(content):
        if content is not None:
            (tmp_path / "weights").write_bytes(content)
        (spec,) = build_assets(build_single_step_pipeline(Weighed, tmp_path))[1].specs
        return spec.code_version

    large = b"0" * (2 << 20)
    versions = [get_version_with(content) for content in (None, b"1", b"2", large, large + b"0")]
    assert len(set(versions)) == 5
    assert get_version_with(None) == versions[-1]
    assert get_version_with(b"1") == versions[1]
