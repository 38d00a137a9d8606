"""No unit's result depends on what the units before it did to their process or their files."""

import decimal
import functools
import os
import random
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from sample_operations import get_counts

from artisan_dagster import DataArtifact, IngestData, WorkDir, operation
from artisan_dagster.worker.log_capture import MAX_LOG_BYTES, TAIL_BYTES

BACKENDS = ["local", "in_process"]
ONE_WORKER = {"max_workers": 1}
GENERATOR = random.Random(7)
NUMPY_GENERATOR = np.random.default_rng(7)
RANDOM_STATE = np.random.RandomState(7)


def get_values(result):
    assert result.failures == []
    return {metric.original_name: metric.values for metric in result.artifacts("metrics")}


def keep_writing(path, work, table):
    for _ in range(50):
        table["rows"].append("thread")
        with suppress(OSError):
            path.write_text("from a thread")
            (work / "late").touch()
        time.sleep(0.002)


def replace_with_symlink(path, work, table):
    path.unlink()
    (work / "target").write_text("the target of a link")
    path.symlink_to(work / "target")


def silence_output(path, work, table):
    with open(os.devnull, "w") as null:
        os.dup2(null.fileno(), 1)


def leave_process(path, work, table):
    loop = "for i in $(seq 200); do touch late || exit; sleep 0.005; done 2>/dev/null &"
    subprocess.run(["sh", "-c", loop], cwd=work, check=True)


MISBEHAVIORS = {
    "process": leave_process,
    "leave_output": lambda path, work, _: (work / "output").write_text(path.name),
    "sed": lambda path, *_: subprocess.run(["sed", "-i.bak", "s/^/x/", path], check=True),
    "rename": lambda path, *_: path.rename(path.with_name("renamed")),
    "overwrite": lambda path, *_: path.write_text("a much longer text than any input has " * 9),
    "symlink": replace_with_symlink,
    "hard_link": lambda path, work, _: (work / "link").hardlink_to(path),
    "chmod": lambda path, *_: path.chmod(0o400),
    "chmod_directory": lambda path, work, _: (path.parent.chmod(0o500), work.chmod(0o500)),
    "leave_files": lambda path, work, _: [(d / "left").touch() for d in (path.parent, work.parent)],
    "thread": lambda *arguments: threading.Thread(target=keep_writing, args=arguments).start(),
    "chdir": lambda path, work, _: os.chdir(work),
    "environment": lambda path, *_: os.environ.update(LEFT_BEHIND=path.name),
    "umask": lambda *_: os.umask(0o077),
    "decimal": lambda *_: setattr(decimal.getcontext(), "prec", 3),
    "numpy": lambda *_: (np.seterr(divide="raise"), np.set_printoptions(precision=1)),
    "reseed": lambda *_: (GENERATOR.seed(0), random.seed(0)),
    "append_param": lambda path, work, table: table["rows"].append(path.name),
    "edit_large_param": lambda path, work, table: table["large"].__setitem__(-1, -1),
    "close_stdout": lambda *_: sys.stdout.close(),
    "silence_output": silence_output,
}


@operation(version="1")
def run_misbehaviors(path: Path, work: WorkDir, table: dict) -> dict:
    """Return the state that the unit observes, then run the misbehaviors that its input lists."""
    print(f"process {os.getpid()}")
    time.sleep(0.02)  # Lets any thread or process of an earlier unit write.
    observed = {
        "content": path.read_text(),
        "file": [path.name, path.stat().st_mode, path.stat().st_nlink, path.is_symlink()],
        "tree": sorted(str(entry.relative_to(work.parent)) for entry in work.parent.rglob("*")),
        "params": [list(table["rows"]), sum(table["large"])],
        "process": [os.getcwd(), os.environ.get("LEFT_BEHIND"), work.stat().st_mode],
        "numbers": [str(decimal.Decimal(1) / 3), str(np.array([1 / 3])), np.geterr()["divide"]],
        "draws": [GENERATOR.random(), random.random()],
    }
    for name in observed["content"].split():
        with suppress(OSError, subprocess.CalledProcessError):  # An earlier one moved the file.
            MISBEHAVIORS[name](path, work, table)
    return observed


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_each_result_equals_that_of_its_item_alone_in_a_new_process(
    seed, new_pipeline, tmp_path, read_table
):
    generator, names = random.Random(seed), list(MISBEHAVIORS) * 2
    generator.shuffle(names)
    paths = [tmp_path / f"item{index}.txt" for index in range(9)]
    for index, path in enumerate(paths):
        path.write_text(" ".join(names[index :: len(paths)]))
    params = {"table": {"rows": ["header"], "large": list(range(50_000))}}

    def run_items(pipeline, paths, **options):
        files = pipeline.run(IngestData, paths).output("data")
        return get_values(pipeline.run(run_misbehaviors, files, params, **options))

    pipeline, expected = new_pipeline(), {}
    for path in paths:
        expected |= run_items(pipeline, [path], skip_cache=True)
    assert read_table("executions")["log"].n_unique() == len(paths)  # Each had its own process.
    generator.shuffle(paths)
    together = new_pipeline(delta_root=tmp_path / "together")
    assert run_items(together, paths, execution=ONE_WORKER) == expected


def test_no_single_misbehavior_reaches_the_next_unit(pipeline, tmp_path):
    for index, name in enumerate(MISBEHAVIORS):
        (tmp_path / f"item{index:02}a.txt").write_text(name)
        (tmp_path / f"item{index:02}b.txt").write_text("")
    files = pipeline.run(IngestData, [tmp_path / "item*.txt"]).output("data")
    params = {"table": {"rows": [], "large": [0]}}
    observations = get_values(
        pipeline.run(run_misbehaviors, files, params, execution=ONE_WORKER)
    ).values()
    first = next(iter(observations))
    for observed in observations:
        name = observed["file"][0]
        assert observed["tree"] == ["execute", "inputs", f"inputs/{name}"]
        assert observed["file"][1:] == first["file"][1:]
        assert all(observed[key] == first[key] for key in ("params", "process", "numbers"))


def test_units_in_the_callers_process_leave_it_unchanged(pipeline, tmp_path):
    names = ["chdir", "environment", "umask", "decimal", "numpy", "reseed", "append_param"]
    for index in range(2):
        (tmp_path / f"item{index}.txt").write_text(" ".join(names))
    files = pipeline.run(IngestData, [tmp_path / "item*.txt"]).output("data")

    def describe_process():
        os.umask(umask := os.umask(0o022))
        states = GENERATOR.getstate(), random.getstate()
        return os.getcwd(), dict(os.environ), umask, decimal.getcontext().prec, np.geterr(), states

    before, params = describe_process(), {"table": {"rows": [], "large": []}}
    first, second = get_values(pipeline.run(run_misbehaviors, files, params, "in_process")).values()
    assert describe_process() == before
    assert all(first[key] == second[key] for key in ("params", "process", "numbers"))


class Guarded:
    def __init__(self):
        self.lock, self.names = threading.Lock(), []


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_param_that_holds_a_lock_is_still_copied(pipeline, ingest, backend):
    @operation
    def record_name(data: DataArtifact, state: Guarded) -> dict:
        state.names.append(data.original_name)
        return {"count": len(state.names)}

    params = {"state": Guarded()}
    result = pipeline.run(record_name, ingest(pipeline), params, backend, execution=ONE_WORKER)
    assert list(get_values(result).values()) == [{"count": 1}] * 3


@functools.cache
def load_weight(path):
    return int(path.read_text())


@operation
def read_weight(data: DataArtifact, weights: Path = Path("weights.txt")) -> dict:
    return {"weight": load_weight(weights)}


@operation
def read_weight_by_constant(data: DataArtifact) -> dict:
    return {"weight": load_weight(Path("weights.txt"))}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cached_loader_never_returns_an_earlier_file(
    pipeline, ingest, backend, tmp_path, monkeypatch
):
    data = ingest(pipeline, a=1)

    def run_with_weight(function, directory, weight, **options):
        (tmp_path / directory).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / directory)
        if weight:
            Path("weights.txt").write_text(str(weight))
        return get_values(pipeline.run(function, data, backend=backend, **options))["a_metrics"]

    (tmp_path / "other").mkdir()
    (tmp_path / "other/weights.txt").write_text("4")
    assert run_with_weight(read_weight, "first", 1) == {"weight": 1}
    assert run_with_weight(read_weight, "first", 2) == {"weight": 2}
    assert run_with_weight(read_weight_by_constant, "first", 3, skip_cache=True) == {"weight": 3}
    assert run_with_weight(read_weight, "other", None) == {"weight": 4}


@operation
def draw_numbers(data: DataArtifact, generator: np.random.Generator) -> dict:
    return {
        "random": GENERATOR.random(),
        "numpy": NUMPY_GENERATOR.random(),
        "spawned": NUMPY_GENERATOR.spawn(1)[0].random(),
        "random_state": RANDOM_STATE.normal(),
        "param": generator.random(),
        "global": random.random(),
        "numpy_global": np.random.random(),
    }


def test_each_unit_has_its_own_random_stream_on_every_backend(new_pipeline, ingest, tmp_path):
    def run_draws(name, item_count, seed=1, **options):
        pipeline = new_pipeline(delta_root=tmp_path / name)
        data = ingest(pipeline, **{f"i{index}": index for index in range(item_count)})
        random.seed(seed)
        np.random.seed(seed)
        params = {"generator": np.random.default_rng(seed)}
        return get_values(pipeline.run(draw_numbers, data, params, **options))

    draws = run_draws("local", 8, execution={"max_workers": 2})
    numbers = [number for values in draws.values() for number in values.values()]
    assert len(set(numbers)) == len(numbers)
    assert run_draws("in_process", 8, backend="in_process") == draws
    assert run_draws("alone", 1)["i0_metrics"] == draws["i0_metrics"]
    assert not set(run_draws("seed", 1, seed=2)["i0_metrics"].values()) & set(numbers)


def test_retries_and_uncacheable_reruns_draw_new_numbers(pipeline, ingest, tmp_path):
    @operation(cacheable=False, execution={"retries": 2})
    def fail_after_drawing(data: DataArtifact, output: str) -> dict:
        with open(output, "a") as file:
            print(random.random(), file=file)
        raise ValueError

    data = ingest(pipeline, a=1)
    for _ in range(2):
        pipeline.run(fail_after_drawing, data, {"output": str(tmp_path / "draws")})
    assert len(set((tmp_path / "draws").read_text().split())) == 6


@operation
def divide_numbers(data: DataArtifact) -> dict:
    return {"decimal": str(decimal.Decimal(2) / 3), "array": str(np.array([2 / 3]))}


@pytest.mark.parametrize("method", ["run", "submit"])
def test_process_settings_reach_workers_and_the_key(new_pipeline, ingest, method):
    def run_division():
        pipeline = new_pipeline()
        result = getattr(pipeline, method)(divide_numbers, ingest(pipeline, a=1))
        result = result.result() if method == "submit" else result
        return list(get_values(result)["a_metrics"].values()), result.reasons

    default, _ = run_division()
    with decimal.localcontext(prec=3, rounding=decimal.ROUND_DOWN):
        assert run_division() == (
            [default[0], "0.666"],
            ["the process's decimal context changed"],
        )
    with np.printoptions(precision=2):
        assert run_division()[0] == ["[0.67]", default[1]]
    assert run_division() == (default, [])


def test_print_options_do_not_recompute_code_that_does_not_use_numpy(pipeline, ingest):
    @operation
    def measure_size(data: DataArtifact) -> dict:
        return {"size": len(data.content)}

    data = ingest(pipeline)
    pipeline.run(measure_size, data)
    with np.printoptions(precision=2):
        assert get_counts(pipeline.run(measure_size, data)) == (0, 3, 0)


CLOSES_STDOUT = """
import sys
from artisan_dagster import DataArtifact, IngestData, PipelineManager, operation

@operation
def report(data: DataArtifact) -> dict:
    with sys.stdout as output:
        output.write("")
    return {"v": 1}

with PipelineManager.create("p", "delta", backend="in_process") as pipeline:
    print(pipeline.run(report, pipeline.run(IngestData, ["items"]).output("data")).summary())
"""


def test_closing_stdout_in_process_affects_no_other_item(run_python, write_items):
    write_items(a=1, b=2)
    assert run_python("-c", CLOSES_STDOUT) == "succeeded: 2 items, 2 executed"


def test_closing_the_output_descriptors_affects_no_other_item(pipeline, ingest, read_table):
    @operation
    def close_output(data: DataArtifact) -> dict:
        print(data.original_name)
        os.close(1)
        os.close(2)
        return {}

    assert pipeline.run(close_output, ingest(pipeline), execution=ONE_WORKER).success
    assert sorted(read_table("executions")["log"]) == ["a\n", "b\n", "c\n"]


@operation
def flood_log(data: DataArtifact) -> dict:
    for _ in range(3):
        os.write(1, b"x" * (MAX_LOG_BYTES + 1))
        deadline = time.monotonic() + 30
        while os.fstat(1).st_size > MAX_LOG_BYTES and time.monotonic() < deadline:
            time.sleep(0.01)
    print("last line")
    return {"size": os.fstat(1).st_size}


def test_a_log_is_capped_while_its_unit_runs(pipeline, ingest, read_table):
    result = pipeline.run(flood_log, ingest(pipeline, a=1))
    assert get_values(result)["a_metrics"]["size"] < 100
    (log,) = read_table("executions")["log"]
    assert len(log) == TAIL_BYTES and log.endswith("xlast line\n")


def write_late_file(descriptor):
    time.sleep(0.1)
    with suppress(OSError):
        os.close(os.open("late", os.O_CREAT | os.O_WRONLY, dir_fd=descriptor))
    os.close(descriptor)


@operation(version="1")
def leave_thread_in_directory(data: DataArtifact, work: WorkDir) -> dict:
    time.sleep(0.3)
    threading.Thread(target=write_late_file, args=[os.open(work, os.O_RDONLY)]).start()
    return {"files": os.listdir(work)}


def test_a_thread_with_an_open_directory_cannot_write_to_the_next_unit(pipeline, ingest):
    result = pipeline.run(leave_thread_in_directory, ingest(pipeline), execution=ONE_WORKER)
    assert list(get_values(result).values()) == [{"files": []}] * 3
