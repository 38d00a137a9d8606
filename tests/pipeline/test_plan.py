"""`plan` and its cache miss reasons, and the commands `artisan run` and `artisan plan`."""

import json
import sys

import pytest
from random_composites import ITEMS, build_random_composite
from rerun_operations import snapshot_directory
from sample_operations import Add, AddIndependently, Score, Total, build_lower_bound

from artisan_dagster import Filter, IngestData, ToolSpec, plan
from artisan_dagster.cli.main import main

CELL = """
from sample_operations import OverItems, draft_item, read_number

def scale(value):
    return value * {factor}

class Scale(OverItems):
    name = "scale"
    offset: float = 2.0

    def create_drafts(self, items):
        return [draft_item(i.original_name, scale(read_number(i))) for i in items]
"""


def define_scale_operation(factor):
    exec(CELL.format(factor=factor), cell := {"__name__": "cell"})
    return cell["Scale"]


def get_plan_counts(step):
    return step.cached, step.will_run, step.waiting


@pytest.fixture
def plan_and_run(new_pipeline, delta_root, tmp_path):
    """Plan and run one step, assert that the counts and reasons match, and return the reasons."""

    def compare_plan_to_run(operation, **options):
        def flow(pipeline):
            data = pipeline.run(IngestData, [tmp_path / "items"]).output("data")
            return pipeline.run(operation, data, name="step", **options)

        planned, result = plan(flow, delta_root, name="test")[1], flow(new_pipeline())
        assert get_plan_counts(planned) == (result.cached_count, result.executed_count, 0)
        assert list(planned.reasons) == result.reasons
        return result.reasons

    return compare_plan_to_run


def test_each_change_is_reported_with_its_old_and_new_value(plan_and_run, write_items, tmp_path):
    write_items(a=1, b=2)
    options = {"params": {"offset": 3}}
    assert plan_and_run(define_scale_operation(2)) == ["first run of this step"]
    assert plan_and_run(define_scale_operation(2)) == []
    assert plan_and_run(define_scale_operation(2), **options) == ["params.offset 2.0 -> 3.0"]
    assert plan_and_run(define_scale_operation(3), **options) == ["code changed in cell.scale"]

    write_items(b=5, c=3)
    new, changed = plan_and_run(define_scale_operation(3), **options)
    assert new == "1 new input ('c')"
    assert changed.startswith("1 changed input ('b' ") and " -> " in changed

    for value, old_value in (("fast", "(absent)"), ("slow", "'fast'")):
        options["environment"] = {"local": {"env": {"MODE": value}}}
        assert plan_and_run(define_scale_operation(3), **options) == [
            f"environment env.MODE {old_value} -> {value!r}"
        ]


def test_a_changed_tool_is_reported_and_a_missing_tool_does_not_fail_the_plan(
    plan_and_run, write_items, tmp_path, delta_root
):
    write_items(a=1)
    script = tmp_path / "tool.py"
    tool = ToolSpec(executable=script, interpreter=sys.executable)
    for text in ("one = 1", "two = 2"):
        script.write_text(text)
        (reason,) = plan_and_run(Add, tool=tool)
    assert reason.startswith("tool executable ") and " -> " in reason
    script.unlink()
    assert plan_and_run(Add, tool=tool) == []


@pytest.mark.slow
def test_reasons_distinguish_failures_batch_sizes_and_removed_inputs(plan_and_run, write_items):
    paths = write_items(a=1, b=2, c=3)
    plan_and_run(AddIndependently, params={"fail_on": [2]})
    reasons = plan_and_run(
        AddIndependently, params={"fail_on": [2]}, execution={"artifacts_per_unit": 2}
    )
    assert reasons == ["1 item that failed last time"]
    plan_and_run(Add)
    assert plan_and_run(Add, execution={"artifacts_per_unit": 2}) == ["artifacts_per_unit 1 -> 2"]
    assert plan_and_run(Total) == ["operation add -> total"]
    paths[0].unlink()
    assert plan_and_run(Total)[0] == "1 removed input ('a')"


@pytest.mark.slow
def test_downstream_steps_wait_only_for_new_items(new_pipeline, ingest, delta_root):
    items = {"a": 1, "b": 2}

    def flow(pipeline):
        data = ingest(pipeline, **items)
        added = [pipeline.submit(Add, data, {"amount": n}).output("data") for n in (1, 2)]
        pipeline.submit(Score, added)
        kept = pipeline.submit(Filter, added[0], build_lower_bound(2))
        pipeline.submit(Total, kept.output("passthrough"))

    assert get_plan_counts(plan(flow, delta_root)[3]) == (0, 0, 4)
    assert not delta_root.exists()
    with new_pipeline("flow") as pipeline:
        flow(pipeline)
    assert [get_plan_counts(step) for step in plan(flow, delta_root)[3:]] == [
        (4, 0, 0),
        (0, 0, 0),
        (1, 0, 0),
    ]
    assert get_plan_counts(plan(flow, delta_root, skip_cache=True)[1]) == (0, 2, 0)
    items["c"] = 3
    steps = plan(flow, delta_root)
    assert [get_plan_counts(step) for step in steps[1:5]] == [
        (2, 1, 0),
        (2, 1, 0),
        (4, 0, 2),
        (0, 0, 3),
    ]


def test_plan_follows_the_cache_policy(new_pipeline, ingest, delta_root):
    def test(pipeline):
        return pipeline.run(Add, ingest(pipeline), {"fail_on": [2]})

    test(new_pipeline())
    for policy, expected in (("step_completed", (3, 0, 0)), ("all_succeeded", (2, 1, 0))):
        planned, result = (
            plan(test, delta_root, cache_policy=policy)[1],
            test(new_pipeline(cache_policy=policy)),
        )
        assert (
            get_plan_counts(planned) == (result.cached_count, result.executed_count, 0) == expected
        )
        assert result.failed_count == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "expected_plans"),
    [
        pytest.param(0, [(0, 4, 2), (1, 9, 20), (30, 0, 0)], marks=pytest.mark.slow),
        (1, [(0, 2, 4), (0, 5, 10), (4, 1, 10)]),
        pytest.param(2, [(0, 4, 6), (1, 9, 15), (9, 1, 12)], marks=pytest.mark.slow),
        pytest.param(3, [(0, 2, 14), (0, 5, 27), (24, 0, 0)], marks=pytest.mark.slow),
    ],
)
def test_plan_bounds_a_collapsed_composite(seed, expected_plans, new_pipeline, ingest, delta_root):
    composite = build_random_composite(seed)
    for items, expected in zip(({"a": 1, "b": 7}, ITEMS, ITEMS), expected_plans, strict=True):

        def test(pipeline, items=items):
            return pipeline.run(composite, {"data": ingest(pipeline, **items)})

        before = snapshot_directory(delta_root)
        planned = plan(test, delta_root)[1]
        assert snapshot_directory(delta_root) == before
        result = test(new_pipeline(backend="in_process"))
        assert get_plan_counts(planned) == expected
        assert planned.cached <= result.cached_count and planned.will_run <= result.executed_count
        # Items are waiting if and only if the lower bounds leave some of the run's items uncounted.
        assert (planned.waiting > 0) == (planned.cached + planned.will_run < result.total_count)


FLOWS = """
from artisan_dagster import IngestData
from sample_operations import Add

def good(pipeline, **params):
    print("user output")
    pipeline.run(Add, pipeline.run(IngestData, ["items"]).output("data"), params)

def fail_one_item(pipeline):
    good(pipeline, fail_on=[2])

def misspell_param(pipeline):
    good(pipeline, amont=2)

def ingest_missing_file(pipeline):
    pipeline.submit(IngestData, ["absent.csv"])

def take_two_arguments(pipeline, other): ...

async def run_async(pipeline): ...
"""


@pytest.fixture
def artisan(tmp_path, write_items, monkeypatch, capsys):
    """Run a command in the directory of `my-flows.py`. Return its exit code, stdout and stderr."""
    write_items(a=1, b=2, c=3)
    (tmp_path / "my-flows.py").write_text(FLOWS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    return lambda *arguments: (main(["--store", "delta", *arguments]), *capsys.readouterr())


def test_run_and_plan_print_tables_and_json(artisan):
    code, stdout, _ = artisan("plan", "my-flows.py:good")
    assert code == 0
    assert stdout.splitlines()[-1].split()[:7] == ["1", "add", "3", "0", "3", "0", "first"]
    code, stdout, _ = artisan("run", "my-flows.py:good", "--json")
    assert (code, json.loads(stdout)["steps"][1]["executed"]) == (0, 3)
    assert json.loads(artisan("plan", "my-flows.py:good", "--json")[1])[1]["cached"] == 3
    code, stdout, _ = artisan("run", "my-flows.py:good", "--skip-cache")
    assert code == 0 and "skip_cache" in stdout and stdout.endswith("succeeded.\n")


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("run my-flows.py:fail_one_item", 1, "add: b: ValueError: cannot add to 2"),
        ("run my-flows.py:fail_one_item --fail-fast", 1, "add          failed"),
        ("run my-flows.py:ingest_missing_file", 1, "absent.csv does not exist"),
        ("plan my-flows.py:ingest_missing_file", 1, "absent.csv does not exist"),
        ("run my-flows.py:misspell_param", 2, "Did you mean 'amount'?"),
        ("plan my-flows.py:misspell_param", 2, "Did you mean 'amount'?"),
        ("run my-flows.py:godo", 2, "Did you mean 'good'?"),
        ("run my-flows.py", 2, "Name the function"),
        ("run my-flows.py:take_two_arguments", 2, "must take one argument"),
        ("run my-flows.py:run_async", 2, "must be a plain function"),
        ("run absent.py:good", 2, "absent.py does not exist"),
        ("run items/a.csv:good", 2, "is not a Python file"),
    ],
)
def test_a_failed_command_reports_the_cause(artisan, command, code, message):
    actual_code, stdout, stderr = artisan(*command.split())
    assert actual_code == code and message in (stderr if code == 2 else stdout)
