"""Kills a run with SIGKILL after seeded random delays, and validates each rerun.

    python -m benchmarks.crashes --rounds 200 [--first 0] [--seconds 100]

Each round starts a coordinator on an empty store, kills only that process, and runs the pipeline
again. The exit code is 1 if a rerun is incorrect, the store is corrupt, a child process survives,
or more units are executed twice than were in flight.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from enum import StrEnum
from math import inf
from pathlib import Path

import psutil

import artisan_dagster as artisan  # Attributes load lazily, so workers skip the slow imports.
from artisan_dagster import (
    ArtifactResult,
    DataArtifact,
    ExecutionConfig,
    InputSpec,
    MetricArtifact,
    OperationDefinition,
    OutputSpec,
)

ITEM_COUNT, WORKER_COUNT = 20, 2
_PRELOADED_MODULES = ("pipeline", "curators.filter", "engine.dispatch", "engine.backends.local")
_FROM_DATA = {"inputs": ["data"]}


class Grow(OperationDefinition):
    """Outputs a longer copy of each item (one large enough for a blob) and a metric. Logs each call."""

    name = "grow"
    execution: ExecutionConfig = ExecutionConfig(max_workers=WORKER_COUNT)
    execution_log: str

    class InputRole(StrEnum):
        data = "data"

    class OutputRole(StrEnum):
        data = "data"
        metrics = "metrics"

    inputs = {"data": InputSpec(artifact_type="data")}
    outputs = {
        "data": OutputSpec(artifact_type="data", infer_lineage_from=_FROM_DATA),
        "metrics": OutputSpec(artifact_type="metric", infer_lineage_from=_FROM_DATA),
    }

    def preprocess(self, inputs):
        return inputs.input_artifacts

    def execute(self, inputs):
        with open(self.execution_log, "a") as file:
            file.write(f"{inputs.inputs['data'][0].artifact_id}\n")
        time.sleep(0.005)

    def postprocess(self, inputs):
        (item,) = inputs.input_artifacts["data"]
        value = int(item.content.split()[1])
        content = item.content + b"0\n" * (600_000 if value == 7 else 1)
        drafts = {
            "data": [DataArtifact.draft(content, item.filename)],
            "metrics": [MetricArtifact.draft({"v": value}, f"{item.original_name}_v")],
        }
        return ArtifactResult(artifacts=drafts)


def run_pipeline(directory: Path) -> list:
    """Run the pipeline, and return the id and content of every output."""
    params = {"execution_log": str(directory / "executions")}
    criteria = [{"metric": "v", "operator": "lt", "value": ITEM_COUNT // 2}]
    with artisan.PipelineManager.create(
        "crashes", directory / "delta", working_root=directory / "w"
    ) as pipeline:
        data = pipeline.run(artisan.IngestData, [directory.parent / "items"]).output("data")
        pipeline.run(Grow, data, params)
        pipeline.run(artisan.Filter, data, {"criteria": criteria})
        pipeline.run(Grow, pipeline[1].output("data"), params)
    return [
        [(artifact.artifact_id, artifact.content) for artifact in step.artifacts(role)]
        for step in pipeline
        for role in sorted(step.output_roles)
    ]


def _run_coordinator(directory: Path, progress) -> None:
    os.environ["ARTISAN_CRASH_ROUND"] = str(directory)  # Every descendant inherits this.
    progress.send("started")
    run_pipeline(directory)
    progress.send("finished")
    time.sleep(600)


def _count_surviving_processes(directory: Path) -> int:
    def belongs_to_round(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.environ().get("ARTISAN_CRASH_ROUND") == str(directory)
        return False

    deadline = time.monotonic() + 10
    while (
        process_count := sum(map(belongs_to_round, psutil.process_iter()))
    ) and time.monotonic() < deadline:
        time.sleep(0.02)
    return process_count


def _run_and_kill(
    directory: Path, delay_seconds: float, from_first_unit: bool
) -> tuple[float, bool]:
    """Return the elapsed seconds, and whether the run was killed before it finished."""
    context = multiprocessing.get_context("forkserver")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_run_coordinator, args=(directory, writer))
    process.start()
    writer.close()
    reader.recv()
    while from_first_unit and not (directory / "executions").exists() and not reader.poll(0.002):
        pass
    start_time = time.monotonic()
    finished = reader.poll(delay_seconds) and reader.recv()
    elapsed = time.monotonic() - start_time
    process.kill()
    process.join()
    return elapsed, not finished


def _validate_rerun(directory: Path, expected: list) -> dict[str, int]:
    survivors, store, execution_log = (
        _count_surviving_processes(directory),
        directory / "delta",
        directory / "executions",
    )
    started_count = len(execution_log.read_text().split()) if execution_log.exists() else 0
    problems = artisan.verify(store).problems if (store / "store.json").exists() else []
    is_incorrect = run_pipeline(directory) != expected
    problems += artisan.verify(store).problems
    calls = execution_log.read_text().split()
    repeated = len(calls) - len(set(calls))
    leftover_paths = [*(store / "staging").glob("work-*"), *(directory / "w").glob("*")]
    if problems or leftover_paths:
        print(directory.name, problems, leftover_paths, file=sys.stderr)
    return {
        "units_begun_before_the_kill": started_count,
        "units_repeated": repeated,
        "fault_wrong_result": is_incorrect,
        "fault_damaged_store": bool(problems),
        "fault_surviving_processes": survivors,
        "fault_repeated_finished_work": repeated > WORKER_COUNT,
        "fault_folders_left": bool(leftover_paths),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first round")
    parser.add_argument(
        "--seconds", type=float, default=inf, help="start no round after this timeout"
    )
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    # The resource tracker warns about the resources that it releases for each killed coordinator.
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"
    # Preload the coordinator's imports, so that every kill happens during the run itself.
    multiprocessing.set_forkserver_preload(
        [*(f"artisan_dagster.{name}" for name in _PRELOADED_MODULES), "deltalake"]
    )
    totals: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary).resolve()
        (root / "items").mkdir()
        for value in range(ITEM_COUNT):
            (root / "items" / f"{value:02}.csv").write_text(f"v\n{value}\n")
        expected = run_pipeline(root / "uninterrupted")
        # Worker startup dominates a run, so two seeds in three measure the delay from the first unit.
        durations = {
            from_first_unit: _run_and_kill(root / f"timed-{from_first_unit}", 300, from_first_unit)[
                0
            ]
            for from_first_unit in (False, True)
        }
        for seed in range(options.first, options.first + options.rounds):
            if time.monotonic() > deadline:
                break
            rng, from_first_unit, interrupted = random.Random(seed), seed % 3 > 0, False
            while not interrupted:  # Repeat the round if the run finished before the kill.
                directory = Path(tempfile.mkdtemp(prefix=f"seed-{seed}-", dir=root))
                elapsed, interrupted = _run_and_kill(
                    directory, rng.random() * durations[from_first_unit], from_first_unit
                )
                durations[from_first_unit] = (
                    durations[from_first_unit] if interrupted else elapsed * 1.2
                )
            counts = _validate_rerun(directory, expected)
            totals.update(
                counts, kills=1, kills_after_a_unit_began=counts["units_begun_before_the_kill"] > 0
            )
    print(json.dumps({name: int(count) for name, count in totals.items()}, indent=2))
    return any(count for name, count in totals.items() if name.startswith("fault"))


if __name__ == "__main__":
    from benchmarks import crashes  # So that workers import the operation by its module's name.

    sys.exit(crashes.main())
