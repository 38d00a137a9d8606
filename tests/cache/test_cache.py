"""Only what changed is recomputed, and the results equal those from an empty store."""

import os
import time
from enum import StrEnum
from pathlib import Path

import pytest
from pydantic import BaseModel
from sample_operations import (
    Add,
    AddIndependently,
    OverItems,
    Pair,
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

from artisan_dagster import Filter, IngestData, OutputSpec
from artisan_dagster.examples import DataGenerator, LargeFileGenerator


@pytest.fixture
def pipeline(new_pipeline):
    """Keys do not depend on the backend. Tests that call `new_pipeline` use worker processes."""
    return new_pipeline(backend="in_process")


def run_screening(pipeline, paths, threshold=2, **params):
    files = pipeline.run(IngestData, inputs=paths)
    added = pipeline.run(Add, {"data": files.output("data")}, params)
    scored = pipeline.run(Score, {"data": added.output("data")})
    kept = pipeline.run(Filter, {"passthrough": added.output("data")}, build_lower_bound(threshold))
    return added, scored, kept


def test_one_more_file_executes_one_item_and_keeps_all_filtered_items(new_pipeline, write_items):
    directory = write_items(**{f"n{value:03}": value for value in range(100)})[0].parent
    assert len(run_screening(new_pipeline(), [directory], 47)[2].artifacts("passthrough")) == 53
    write_items(n100=100)
    added, scored, kept = run_screening(new_pipeline(), [directory], 47)
    assert get_counts(added) == get_counts(scored) == (1, 100, 0)
    assert read_numbers(kept, "passthrough") == list(range(48, 102))
    assert added.reasons == ["1 new input ('n100')"]


def test_a_rerun_executes_only_the_item_that_failed(new_pipeline, write_items, tmp_path):
    paths = write_items(a=1, b=2, c=3)
    (tmp_path / "b").touch()
    added, scored, _ = run_screening(new_pipeline(), paths, markers=str(tmp_path))
    assert (get_counts(added), get_names(added), added.success) == ((3, 0, 1), ["a", "c"], False)
    (tmp_path / "b").unlink()
    added, scored, _ = run_screening(new_pipeline(), paths, markers=str(tmp_path))
    assert get_counts(added) == get_counts(scored) == (1, 2, 0)
    assert get_names(scored, "metrics") == ["a_score", "b_score", "c_score"]
    assert added.reasons == ["1 item that failed last time"]


def test_step_completed_keeps_a_failure(new_pipeline, write_items, tmp_path):
    paths = write_items(a=1, b=2, c=3)
    (tmp_path / "b").touch()
    run_screening(new_pipeline(), paths, markers=str(tmp_path))
    (tmp_path / "b").unlink()
    added, _, _ = run_screening(
        new_pipeline(cache_policy="step_completed"), paths, markers=str(tmp_path)
    )
    assert (added.executed_count, get_names(added)) == (0, ["a", "c"])
    assert [failure.error for failure in added.failures] == ["ValueError: cannot add to 2"]


def test_step_numbers_and_names_are_not_in_the_key(new_pipeline, ingest):
    first, second = new_pipeline(), new_pipeline("another")
    before = first.run(Add, {"data": ingest(first)})
    second.run(DataGenerator)
    after = second.run(Add, {"data": ingest(second)}, name="renamed")
    assert (after.step_number, get_counts(after)) == (2, (0, 3, 0))
    assert after.artifacts("data").ids == before.artifacts("data").ids
    assert read_numbers(after) == [2, 3, 4]


@pytest.mark.parametrize(
    ("operation", "params", "expected", "reason"),
    [
        (Split, {"parts": 1}, [10, 20, 30], "params.parts 2 -> 1"),
        (Add, {"amount": 5}, [6, 7, 8], "params.amount 1 -> 5"),
    ],
    ids=["plain field", "nested model"],
)
def test_a_changed_param_recomputes(
    pipeline, new_pipeline, ingest, operation, params, expected, reason
):
    original = pipeline.run(operation, {"data": ingest(pipeline)})
    rerun = new_pipeline()
    data = ingest(rerun)
    changed = rerun.run(operation, {"data": data}, params)
    assert (get_counts(changed), read_numbers(changed), changed.reasons) == (
        (3, 0, 0),
        expected,
        [reason],
    )
    reverted = rerun.run(operation, {"data": data})
    assert (get_counts(reverted), read_numbers(reverted)) == ((0, 3, 0), read_numbers(original))


class NameByParams(OverItems):
    name = "show"

    class Inner(BaseModel):
        weight: float = 1.0

    value: object = None
    inner: Inner = Inner()

    def create_drafts(self, items):
        return [draft_item(f"{self.value!r} {self.inner.weight}", 0, extension="")]


def test_similar_params_of_different_types_have_distinct_keys(pipeline, ingest):
    data = ingest(pipeline, a=1)
    similar_values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: None}, {"1": None}, None, "None"]
    actual = [
        get_names(pipeline.run(NameByParams, {"data": data}, {"value": value}))
        for value in similar_values
    ]
    assert actual == [[f"{value!r} 1.0.csv"] for value in similar_values]
    assert get_names(pipeline.run(NameByParams, {"data": data}, {"inner": {"weight": 2}})) == [
        "None 2.0.csv"
    ]


def test_execution_settings_are_not_in_the_key(pipeline, ingest):
    data = ingest(pipeline)
    pipeline.run(Add, {"data": data})
    settings = {"resources": {"memory_gb": 1}, "execution": {"max_workers": 1, "retries": 2}}
    assert get_counts(pipeline.run(Add, {"data": data}, {"amount": 1}, **settings)) == (0, 3, 0)


class AddFromFile(OverItems):
    name = "add_from_file"
    table: Path

    def create_drafts(self, items):
        return [
            draft_item(i.original_name, read_number(i) + int(self.table.read_text())) for i in items
        ]


@pytest.mark.parametrize("backend", ["in_process", pytest.param("local", marks=pytest.mark.slow)])
def test_a_path_param_is_keyed_by_content(new_pipeline, ingest, tmp_path, backend):
    pipeline = new_pipeline(backend=backend)
    data, table = ingest(pipeline), tmp_path / "table.txt"
    table.write_text("10")
    pipeline.run(AddFromFile, {"data": data}, {"table": table})
    table.write_text("20")
    assert read_numbers(pipeline.run(AddFromFile, {"data": data}, {"table": str(table)})) == [
        21,
        22,
        23,
    ]
    (tmp_path / "moved").mkdir()
    moved = table.rename(tmp_path / "moved" / table.name)
    assert get_counts(pipeline.run(AddFromFile, {"data": data}, {"table": moved})) == (0, 3, 0)


@pytest.mark.parametrize("backend", ["in_process", pytest.param("local", marks=pytest.mark.slow)])
def test_results_after_a_path_param_changed_are_not_cached(new_pipeline, ingest, tmp_path, backend):
    pipeline = new_pipeline(backend=backend)

    class Overwrite(AddFromFile):
        def create_drafts(self, items):
            if read_number(items[0]) == 2:
                self.table.write_text("20")
            return super().create_drafts(items)

    data, table = ingest(pipeline), tmp_path / "table.txt"
    for expected in [(3, 0, 0), (2, 1, 0)]:
        table.write_text("10")
        result = pipeline.run(
            Overwrite, {"data": data}, {"table": table}, execution={"max_workers": 1}
        )
        assert get_counts(result) == expected


def test_new_bytes_at_the_same_path_are_read(new_pipeline, write_items):
    run_screening(new_pipeline(), write_items(a=1, b=2, c=3))
    added, _, _ = run_screening(new_pipeline(), write_items(a=1, b=20, c=3))
    assert (get_counts(added), read_numbers(added)) == ((1, 2, 0), [2, 21, 4])
    assert added.reasons[0].startswith("1 changed input ('b' ")


@pytest.mark.parametrize(
    "padding", [0, pytest.param(2 << 20, marks=pytest.mark.slow)], ids=["small", "large"]
)
def test_input_files_are_keyed_by_content(new_pipeline, write_items, tmp_path, padding):
    paths = write_items(a=1, b=2, c=3)
    for path in paths:
        path.write_bytes(path.read_bytes() + b" " * padding)
    run_screening(new_pipeline(), paths)

    moved = paths[0].parent.rename(tmp_path / "moved")
    paths = [moved / path.name for path in reversed(paths)]
    os.utime(paths[0], (1, 1))
    time.sleep(2.1 if padding else 0)  # A large file's hash is stored only once it is this old.
    added, scored, _ = run_screening(new_pipeline(), paths)
    assert (get_counts(added), get_counts(scored), get_names(added)) == (
        (0, 3, 0),
        (0, 3, 0),
        ["c", "b", "a"],
    )

    before = paths[1].stat()
    with paths[1].open("r+b") as file:
        file.write(b"v\n7")
    os.utime(paths[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    added, _, _ = run_screening(new_pipeline(), paths)
    assert (get_counts(added), read_numbers(added)) == ((1, 2, 0), [4, 8, 2])


def test_equal_bytes_from_changed_code_execute_nothing_downstream(pipeline, ingest):
    class Rewritten(Add):
        def create_drafts(self, items):
            return [draft_item(i.original_name, 1 + read_number(i)) for i in items]

    data = ingest(pipeline)
    pipeline.run(Score, {"data": pipeline.run(Add, {"data": data}).output("data")})
    rewritten = pipeline.run(Rewritten, {"data": data})
    assert get_counts(rewritten) == (3, 0, 0)
    assert get_counts(pipeline.run(Score, {"data": rewritten.output("data")})) == (0, 3, 0)


def test_roles_and_pairings_are_part_of_the_key(pipeline, ingest):
    ab, cd = ingest(pipeline, a=1, b=2), ingest(pipeline, c=3, d=4)
    dc = ingest(pipeline, d=4, c=3)
    for left, right, expected in [
        (ab, cd, [103, 204]),
        (cd, ab, [301, 402]),
        (ab, dc, [104, 203]),
        (ab, ab, [101, 202]),
    ]:
        paired = pipeline.run(Pair, {"left": left, "right": right})
        assert (get_counts(paired), read_numbers(paired)) == ((2, 0, 0), expected)


def test_a_step_with_no_inputs_is_keyed_by_its_name(new_pipeline):
    def run_generator(pipeline):
        return [pipeline.run(DataGenerator, name=name) for name in ("one", "two", "two")]

    first, second = run_generator(new_pipeline()), run_generator(new_pipeline())
    ids = [result.artifacts("datasets").ids[0] for result in first]
    assert len(set(ids)) == 3
    assert [result.artifacts("datasets").ids[0] for result in second] == ids
    assert [get_counts(result) for result in second] == [(0, 1, 0)] * 3


class Centre(OverItems):
    name = "centre"

    def create_drafts(self, items):
        return [
            draft_item(i.original_name, read_number(i) - min(map(read_number, items)))
            for i in items
        ]


def test_a_batch_hits_only_on_its_exact_items(pipeline, ingest):
    def run_centre(**items):
        data = ingest(pipeline, **items)
        result = pipeline.run(Centre, {"data": data}, execution={"artifacts_per_unit": 2})
        return get_counts(result), read_numbers(result)

    assert run_centre(a=1, b=3, c=6) == ((3, 0, 0), [0, 2, 0])
    assert run_centre(a=1, b=3, c=6, d=10) == ((2, 2, 0), [0, 2, 0, 4])
    assert run_centre(b=3, c=6, d=10) == ((3, 0, 0), [0, 3, 0])


class CountCalls(OverItems):
    name = "count_calls"
    independent_items = True
    call_log: str

    def create_drafts(self, items):
        with open(self.call_log, "a") as file:
            print(*(i.original_name for i in items), file=file)
        return [draft_item(i.original_name, read_number(i)) for i in items]


def test_independent_items_are_batched_over_the_misses(pipeline, ingest, tmp_path):
    call_log = tmp_path / "call_log"
    options = {"params": {"call_log": str(call_log)}, "execution": {"artifacts_per_unit": 10}}
    pipeline.run(CountCalls, {"data": ingest(pipeline, b=2, d=4)}, **options)
    result = pipeline.run(CountCalls, {"data": ingest(pipeline, a=1, b=2, c=3, d=4)}, **options)
    assert (get_counts(result), read_numbers(result)) == ((2, 2, 0), [1, 2, 3, 4])
    assert call_log.read_text().splitlines() == ["b d", "a c"]


@pytest.mark.parametrize(("operation", "expected"), [(Add, ["c"]), (AddIndependently, ["a", "c"])])
def test_a_failure_fails_its_batch_unless_items_are_independent(
    pipeline, ingest, operation, expected
):
    result = pipeline.run(
        operation, {"data": ingest(pipeline)}, {"fail_on": [2]}, execution={"artifacts_per_unit": 2}
    )
    assert (get_names(result), result.failed_count) == (expected, 3 - len(expected))


def test_an_aggregate_reruns_when_any_item_changes(pipeline, ingest):
    assert read_numbers(pipeline.run(Total, {"data": ingest(pipeline)})) == [6]
    assert get_counts(pipeline.run(Total, {"data": ingest(pipeline)})) == (0, 3, 0)
    assert read_numbers(pipeline.run(Total, {"data": ingest(pipeline, a=1, b=2, c=4)})) == [7]


class Draw(OverItems):
    name = "draw"

    def create_drafts(self, items):
        return [draft_item(i.original_name, int.from_bytes(os.urandom(6))) for i in items]


def test_the_newest_success_wins(pipeline, ingest):
    data = ingest(pipeline)
    old = read_numbers(pipeline.run(Draw, {"data": data}))
    forced = pipeline.run(Draw, {"data": ingest(pipeline, b=2)}, skip_cache=True)
    assert (get_counts(forced), forced.reasons) == ((1, 0, 0), ["skip_cache"])
    for _ in range(2):
        assert read_numbers(pipeline.run(Draw, {"data": data})) == [
            old[0],
            *read_numbers(forced),
            old[2],
        ]


def test_an_operation_can_opt_out(pipeline, ingest):
    class Uncacheable(Draw):
        cacheable = False

    data = ingest(pipeline)
    first, second = (pipeline.run(Uncacheable, {"data": data}) for _ in range(2))
    assert (get_counts(second), second.reasons) == ((3, 0, 0), ["cacheable = False"])
    assert read_numbers(first) != read_numbers(second)


def test_a_hit_needs_its_outputs_to_be_stored(new_pipeline):
    def run_generator():
        return new_pipeline().run(LargeFileGenerator, params={"file_size_bytes": 99, "seed": 1})

    (file,) = run_generator().artifacts("files")
    content = file.content
    assert get_counts(run_generator()) == (0, 1, 0)
    os.remove(file.external_path)
    again = run_generator()
    assert again.reasons == ["1 item whose outputs are no longer stored"]
    assert again.artifacts("files")[0].content == content


class KeepOdd(OverItems):
    name = "keep_odd"

    class OutputRole(StrEnum):
        data = "data"

    outputs = {"data": OutputSpec(required=False, infer_lineage_from={"inputs": ["data"]})}

    def create_drafts(self, items):
        return [i for i in items if read_number(i) % 2]


def test_a_unit_with_no_outputs_is_cached_too(pipeline, ingest):
    pipeline.run(KeepOdd, {"data": ingest(pipeline, a=1, b=2)})
    result = pipeline.run(KeepOdd, {"data": ingest(pipeline)})
    assert (get_counts(result), get_names(result)) == ((1, 2, 0), ["a", "c"])


def test_an_unchanged_rerun_starts_no_worker_and_adds_only_step_rows(
    pipeline, write_items, store_files, delta_root, run_python
):
    directory = write_items(a=1, b=2, c=3)[0].parent
    run_screening(pipeline, [directory])
    before = store_files()
    script = f"""
import psutil
from test_cache import run_screening
from artisan_dagster import PipelineManager
pipeline = PipelineManager.create("test", {str(delta_root)!r})
run_screening(pipeline, [{str(directory)!r}])
print([step.executed_count for step in pipeline], psutil.Process().children())
"""
    assert run_python("-c", script) == "[0, 0, 0, 0] []"
    written = {path.relative_to(delta_root).parts[0] for path in {*store_files()} - {*before}}
    assert written == {"steps"}
