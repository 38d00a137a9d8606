"""The contract of every backend: local, Slurm directly, over SSH, and inside an allocation."""

import decimal
import random
from enum import StrEnum

import psutil
import pytest
from polling import wait_until
from pydantic import SecretStr
from sample_operations import (
    Add,
    OverItems,
    Score,
    Split,
    Total,
    build_lower_bound,
    draft_item,
    get_counts,
    get_names,
    read_number,
    read_numbers,
)
from scripted_operations import (
    Scripted,
    ScriptedBatches,
    count_calls,
    wait_until_blocked,
)
from slurm_commands import (
    get_artifact_ids,
)

from artisan_dagster import (
    CompositeDefinition,
    Filter,
    IngestData,
    InputSpec,
    LocalEnvironmentSpec,
    OutputSpec,
    RowTable,
    build_recipe,
    run_command,
)
from artisan_dagster.core.redaction import MASK
from artisan_dagster.examples import (
    DataGenerator,
    DataTransformerConfig,
    DataTransformerScript,
    LargeFileGenerator,
)

ONE_WORKER = {"max_workers": 1}
GENERATOR = random.Random(7)


class Draw(OverItems):
    name = "draw"

    def create_drafts(self, items):
        return [draft_item(i.original_name, GENERATOR.getrandbits(48)) for i in items]


class DivideByThree(OverItems):
    name = "divide_by_three"

    def create_drafts(self, items):
        return [draft_item(i.original_name, decimal.Decimal(read_number(i)) / 3) for i in items]


class FailingLogin(OverItems):
    """Pass `login` to a command that prints it and fails. The item `crash` then kills its worker."""

    name = "failing_login"
    login: SecretStr

    def create_drafts(self, items):
        secret = self.login.get_secret_value()
        script = 'echo "denied: $0" >&2; exit 3'
        if items[0].original_name == "crash":
            print(f"denied: {secret}", flush=True)
            script = "kill -SEGV $PPID; sleep 10"
        run_command(LocalEnvironmentSpec(), ["sh", "-c", script, secret])


class SplitAndKeep(CompositeDefinition):
    name = "split_and_keep"

    class InputRole(StrEnum):
        data = "data"

    class OutputRole(StrEnum):
        data = "data"

    inputs = {"data": InputSpec(artifact_type="data")}
    outputs = {"data": OutputSpec(artifact_type="data")}

    def compose(self, ctx):
        parts = ctx.run(Split, inputs={"data": ctx.input("data")}).output("data")
        ctx.run(Score, inputs={"data": parts})
        kept = ctx.run(Filter, inputs={"passthrough": parts}, params=build_lower_bound(20))
        ctx.output("data", ctx.run(Total, {"data": kept.output("passthrough")}).output("data"))


@pytest.fixture
def pipeline(new_pipeline, backend):
    return new_pipeline(**backend)


@pytest.fixture
def scripted(pipeline, ingest, markers):
    """Submit a, b, c and d to one worker."""

    def submit(actions, execution=None, operation=Scripted, **options):
        return pipeline.submit(
            operation,
            {"data": ingest(pipeline, a=1, b=2, c=3, d=4)},
            {"markers": str(markers), "actions": actions},
            execution=ONE_WORKER | (execution or {}),
            **options,
        )

    return submit


def test_ids_and_cache_are_those_of_a_local_run(pipeline, new_pipeline, ingest, tmp_path):
    reference = new_pipeline(delta_root=tmp_path / "other")
    expected = reference.run(Add, {"data": ingest(reference, a=1, b=2, c=3, d=4)})
    pipeline.run(Add, {"data": ingest(pipeline, a=1, c=3)}, backend="local")

    result = pipeline.run(Add, {"data": ingest(pipeline, a=1, b=2, c=3, d=4)})

    assert (get_artifact_ids(result), get_counts(result)) == (get_artifact_ids(expected), (2, 2, 0))
    local = new_pipeline()
    rerun = local.run(Add, {"data": ingest(local, a=1, b=2, c=3, d=4)})
    assert get_counts(rerun) == (0, 4, 0)
    assert "slurm" not in rerun.metadata


def test_a_module_level_generator_draws_the_same_numbers_as_in_process(
    pipeline, new_pipeline, ingest, tmp_path
):
    reference = new_pipeline(delta_root=tmp_path / "other", backend="in_process")
    expected = read_numbers(reference.run(Draw, ingest(reference)))

    result = pipeline.run(Draw, ingest(pipeline), execution={"max_workers": 2})

    assert (read_numbers(result), result.executed_count) == (expected, 3)
    assert len(set(expected)) == 3


def test_workers_use_the_callers_decimal_context(pipeline, ingest):
    with decimal.localcontext(prec=4, rounding=decimal.ROUND_DOWN):
        result = pipeline.run(DivideByThree, ingest(pipeline, a=2))

    assert result.artifacts("data")[0].content == b"v\n0.6666\n"


def test_a_secret_in_a_failing_command_reaches_no_table(pipeline, ingest, delta_root, read_table):
    secret = "quartz-heron-4821"
    inputs = ingest(pipeline, exit=1, crash=2)

    result = pipeline.run(FailingLogin, inputs, {"login": secret}, execution=ONE_WORKER)

    errors = {failure.item: failure.error for failure in result.failures}
    assert "code 3" in errors["exit"] and "SIGSEGV" in errors["crash"]
    table_names = [path.parent.relative_to(delta_root) for path in delta_root.rglob("_delta_log")]
    stored_text = repr([read_table(name).rows() for name in table_names])
    assert all(f"denied: {MASK}" in failure.log for failure in result.failures)
    assert f"denied: {MASK}" in stored_text
    assert secret not in stored_text + repr(result.metadata)


def test_a_failing_item_fails_alone_with_its_log(scripted):
    result = scripted({"b": "raise"}).result()

    assert (result.success, get_names(result)) == (False, ["a", "c", "d"])
    (failure,) = result.failures
    assert (failure.item, failure.error) == ("b", "ValueError: b is bad")
    assert "working on b" in failure.log


@pytest.mark.parametrize("name", ["SIGSEGV", "SIGKILL"])
def test_an_item_that_kills_its_worker_fails_alone(scripted, markers, name):
    result = scripted({"b": f"signal {name}"}, resources={"max_memory_gb": 4}).result()

    assert get_names(result) == ["a", "c", "d"]
    (failure,) = result.failures
    assert failure.item == "b"
    assert name in failure.error
    assert "working on b" in failure.log
    assert [count_calls(markers)[item_name] for item_name in "acd"] == [1, 1, 1]


def test_a_crash_in_a_batch_of_independent_items_fails_one_item(scripted):
    result = scripted({"b": "signal SIGSEGV"}, {"artifacts_per_unit": 4}, ScriptedBatches).result()

    assert (get_names(result), result.failed_count) == (["a", "c", "d"], 1)


def test_a_unit_that_exceeds_its_timeout_is_killed(scripted, markers):
    result = scripted({"c": "wait"}, {"timeout_seconds": 1}).result()

    assert get_names(result) == ["a", "b", "d"]
    assert "Timed out after 1 s" in result.failures[0].error
    assert not psutil.pid_exists(wait_until_blocked(markers, "c")[0])


def test_failures_are_retried_up_to_the_retry_limit(scripted, markers):
    result = scripted({"a": "raise-once", "b": "raise"}, {"retries": 2}).result()

    assert get_names(result) == ["a", "c", "d"]
    assert count_calls(markers) == {"a": 2, "b": 3, "c": 1, "d": 1}


def test_fail_fast_stops_the_rest(scripted):
    result = scripted({"b": "raise", "c": "wait"}, failure_policy="fail_fast").result(timeout=30)

    assert (result.status, get_names(result)) == ("failed", [])
    assert result.failures[0].item == "b"


def test_cancelling_stops_the_work_and_keeps_finished_units(
    scripted, pipeline, markers, read_table
):
    future = scripted({"c": "wait"})
    pid, _ = wait_until_blocked(markers, "c")

    pipeline.cancel()

    assert (future.result(timeout=30).status, future.result().success) == ("cancelled", False)
    wait_until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie", 20)
    assert read_table("executions").height == 2


def test_a_collapsed_composite_runs_around_its_curator(pipeline, ingest):
    result = pipeline.run(SplitAndKeep, {"data": ingest(pipeline)}, execution=ONE_WORKER)

    assert read_numbers(result) == [21 + 30 + 31]
    assert ("slurm" in result.metadata) == (pipeline.config.backend != "local")


def test_large_files_are_returned_intact(pipeline, new_pipeline, tmp_path, delta_root):
    params = {"count": 2, "file_size_bytes": 3_000_000, "seed": 1}
    local = new_pipeline(delta_root=tmp_path / "other").run(LargeFileGenerator, params=params)

    result = pipeline.run(LargeFileGenerator, params=params)

    assert [a.read_content() for a in result.artifacts("files")] == [
        a.read_content() for a in local.artifacts("files")
    ]
    assert not list((delta_root / "staging").glob("slurm/*"))


def test_names_never_pass_through_a_shell(new_pipeline, backend, tmp_path, monkeypatch):
    name = "a b;$(x)'"
    (tmp_path / f"{name}.csv").write_text("x\n1\n")
    monkeypatch.chdir(tmp_path)
    pipeline = new_pipeline(name, tmp_path / f'{name} "store" %j', **backend)
    data = pipeline.run(IngestData, inputs=[f"{name}.csv"]).output("data")
    configs = pipeline.run(
        DataTransformerConfig, {"dataset": data}, {"scale_factors": [2]}, backend="local"
    )

    result = pipeline.run(
        DataTransformerScript, {"dataset": data, "config": configs.output("config")}, name=name
    )

    assert result.success, result.metadata
    (artifact,) = result.artifacts("dataset")
    assert (artifact.filename, artifact.content) == (f"{name}_config_0_variant_0.csv", b"x\n2.0\n")


def test_an_operation_defined_in_a_function_is_sent_by_value(pipeline):
    class Local(DataGenerator):
        name = "local_generator"

    assert get_counts(pipeline.run(Local, params={"seed": 1})) == (1, 0, 0)


def test_a_recipe_returns_the_same_rows_and_events_as_in_process(backend, tmp_path, new_pipeline):
    path = tmp_path / "rows.csv"
    path.write_text("text\n" + "".join(f"row\t{n % 4}\nrow {n % 3}\n" for n in range(6)))
    steps = ["normalize_whitespace@1", "dedup_exact@1"]
    recipe = build_recipe({"content_columns": ["text"], "shard_rows": 6, "steps": steps})
    expected, actual = (
        new_pipeline(delta_root=tmp_path / store, **settings).run(recipe, [path])
        for store, settings in (("here", {"backend": "in_process"}), ("there", backend))
    )
    assert (
        actual.executed_count == 5
        and actual.artifacts("rows").ids == expected.artifacts("rows").ids
    )
    assert RowTable.of(actual).num_rows == 4
    assert RowTable.of(actual).events().equals(RowTable.of(expected).events())
