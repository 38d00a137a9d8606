"""Under Dagster, a step is published exactly once, before any of its outputs is handled."""

import dagster as dg
import pytest
from dagster_samples import build_graph_job, build_job, build_run_config, build_screen_job
from sample_operations import Add

from artisan_dagster import ArtifactIOManager, PipelineManager, build_definitions
from artisan_dagster.examples import DataGeneratorWithMetrics
from artisan_dagster.store.store import Store


@pytest.fixture
def calls(monkeypatch):
    """The calls of `Store.publish`, as step statuses, and of `handle_output`, in order."""
    recorded, publish, handle_output = [], Store.publish, ArtifactIOManager.handle_output

    def record_publish(store, commit):
        recorded.append(commit.record.status.value)
        return publish(store, commit)

    def record_output(manager, context, obj):
        recorded.append("output")
        handle_output(manager, context, obj)

    monkeypatch.setattr(Store, "publish", record_publish)
    monkeypatch.setattr(ArtifactIOManager, "handle_output", record_output)
    return recorded


def generate_two_roles(pipeline):
    pipeline.run(DataGeneratorWithMetrics, name="generate", backend="in_process")


@pytest.mark.parametrize("roles", [["datasets", "metrics"], ["metrics"]])
def test_one_publish_precedes_the_selected_outputs(roles, calls, tmp_path):
    selection = [dg.AssetKey(["p", "generate", role]) for role in roles]
    build_job(generate_two_roles, tmp_path).execute_in_process(asset_selection=selection)
    assert calls == ["succeeded", *["output"] * len(roles)]


def test_selecting_only_checks_publishes_nothing(calls, delta_root):
    job = dg.define_asset_job("checks", dg.AssetSelection.all_asset_checks())
    definitions = dg.Definitions.merge(
        build_definitions(generate_two_roles, delta_root=delta_root), dg.Definitions(jobs=[job])
    )
    result = definitions.resolve_job_def("checks").execute_in_process()
    assert (len(result.get_asset_check_evaluations()), calls) == (2, [])


def test_a_failed_step_is_published_without_outputs(calls, tmp_path, items):
    run_config = build_run_config(add={"params": {"fail_on": [1, 2, 3]}})
    build_screen_job(tmp_path).execute_in_process(run_config, raise_on_error=False)
    assert calls == ["succeeded", "output", "failed"]


def test_a_cancelled_step_is_published_without_outputs(calls, tmp_path, monkeypatch):
    start_run = ArtifactIOManager.start_run

    def start_cancelled_run(manager, **fields):
        run = start_run(manager, **fields)
        run.cancelled.set()
        return run

    monkeypatch.setattr(ArtifactIOManager, "start_run", start_cancelled_run)
    result = build_job(generate_two_roles, tmp_path).execute_in_process(raise_on_error=False)
    assert (result.success, calls) == (False, ["cancelled"])


def test_each_op_of_a_graph_is_published_once(calls, tmp_path, items):
    build_graph_job(tmp_path).execute_in_process()
    assert calls == ["succeeded", "output"] * 3


def test_a_plain_input_and_its_step_are_each_published_once(calls, delta_root, items):
    @dg.asset
    def files():
        return items

    definitions = build_definitions(
        lambda pipeline: pipeline.run(Add, files), delta_root=delta_root, name="p"
    )
    dg.materialize([files, *definitions.assets], resources=definitions.resources)
    assert calls == ["succeeded", "succeeded", "output"]


@pytest.mark.slow
def test_eager_and_submitted_steps_are_each_published_once(calls, instance, delta_root, ingest):
    with PipelineManager.create("lab", delta_root, instance=instance) as pipeline:
        pipeline.submit(Add, ingest(pipeline)).result()
    assert calls == ["succeeded", "output"] * 2
