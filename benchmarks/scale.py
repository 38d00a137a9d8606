"""Check that time and memory scale at most linearly with the workload.

    python -m benchmarks.scale [million] [history] [large] [growth]

million  1,000,000 items against 100,000: total memory of all processes, and time per item
history  opening a store and a cached rerun, after 2,000 steps against after 20
large    one 3 GiB artifact, and 3,000 of 1 MiB: ingested, copied by a creator and materialized
growth   a plan and a cached rerun, of 100,000 ingested files against 10,000

Each measurement runs in a new process. The exit code is 1 if a limit is exceeded.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Any

import artisan_dagster as ad
from benchmarks import operations
from benchmarks.measurement import OWN_PACKAGE, ROOT, Meter

MIB = 1 << 20


class Copy(ad.OperationDefinition):
    """Output each input file with its first byte changed, without loading it into memory."""

    name = "bench_copy"

    class InputRole(StrEnum):
        data = "data"

    class OutputRole(StrEnum):
        data = "data"

    inputs = {"data": ad.InputSpec()}
    outputs = {"data": ad.OutputSpec(artifact_type="data", infer_lineage_from={"inputs": ["data"]})}

    def preprocess(self, inputs: ad.PreprocessInput) -> dict[str, Any]:
        return {"path": inputs.input_artifacts["data"][0].materialized_path}

    def execute(self, inputs: ad.ExecuteInput) -> None:
        path = inputs.inputs["path"]
        with open(path.rename(inputs.execute_dir / path.name), "r+b") as file:
            file.write(b"!")

    def postprocess(self, inputs: ad.PostprocessInput) -> ad.ArtifactResult:
        drafts = [ad.DataArtifact.draft(path, path.name) for path in inputs.file_outputs]
        return ad.ArtifactResult(artifacts={"data": drafts})


def add_steps(pipeline: Any, source: Any) -> None:
    if isinstance(source, int):
        tables = pipeline.run(operations.Generate, params={"count": source}).output("table")
    else:
        tables = pipeline.run(ad.IngestData, inputs=[source]).output("data")
    tables = pipeline.run(operations.Transform, inputs={"table": tables}).output("table")
    pipeline.run(operations.Score, inputs={"table": tables})
    criteria = [{"metric": "mean", "operator": "gt", "value": operations.THRESHOLD}]
    pipeline.run(ad.Filter, inputs={"passthrough": tables}, params={"criteria": criteria})


def run_pipeline(root: str, source: Any, expect_cached: bool) -> None:
    with ad.PipelineManager.create("screen", root) as pipeline:
        add_steps(pipeline, source)
    assert pipeline and expect_cached == (not any(step.executed_count for step in pipeline))


def plan_pipeline(root: str, source: Any) -> None:
    steps = ad.plan(lambda pipeline: add_steps(pipeline, source), root, name="screen")
    assert not any(step.will_run or step.waiting for step in steps)


def add_history(root: str, first: int, last: int) -> None:
    """Add runs of four steps, each on new data."""
    from artisan_dagster.examples import DataGenerator, DataTransformer, MetricCalculator

    for seed in range(first, last):
        with ad.PipelineManager.create("other", root) as pipeline:
            generated = pipeline.run(DataGenerator, params={"count": 10, "seed": seed})
            scaled = pipeline.run(DataTransformer, inputs=generated.output("datasets"))
            pipeline.run(MetricCalculator, inputs=scaled.output("dataset"))
            pipeline.run(ad.Merge, inputs=[generated.output("datasets"), scaled.output("dataset")])


def run_round_trip(root: str, directory: str) -> None:
    with ad.PipelineManager.create("large", root) as pipeline:
        files = pipeline.run(ad.IngestData, inputs=[directory])
        copies = pipeline.run(Copy, inputs=files.output("data"))
    assert pipeline and len(copies.artifacts("data")) == files.total_count
    with tempfile.TemporaryDirectory(dir=Path(directory).parent) as output_directory:
        for artifact in copies.artifacts("data"):
            path = artifact.materialize_to(output_directory)
            with open(path, "r+b") as file:
                assert file.read(1) == b"!"
                file.seek(0)
                file.write(b"?")
            assert ad.file_hash(path) == ad.file_hash(Path(directory, path.name))
            path.unlink()


def run_module(*arguments: Any, module: str = "benchmarks.scale") -> dict[str, Any]:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    stdout = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(stdout.splitlines()[-1])


def measure_in_subprocess(function: Callable[..., None], *arguments: Any) -> dict[str, Any]:
    return run_module("--call", json.dumps([function.__name__, *arguments], default=str))


def check_limit(label: str, value: float, limit: float, detail: str) -> bool:
    status = "ok" if value <= limit else "EXCEEDED"
    print(f"{label}: {value:,.2f}, limit {limit:g} ({status}). {detail}", flush=True)
    return value <= limit


def check_million_items(directory: Path) -> list[bool]:
    small, large = (
        run_module(OWN_PACKAGE, "-n", n, module="benchmarks.workload") for n in (10**5, 10**6)
    )
    assert all(
        measurement["correct"] and measurement["reported_success"] for measurement in (small, large)
    )
    times = f"{large['wall_s']:.1f} s against {small['wall_s']:.1f} s"
    return [
        check_limit("Memory for a million items, MB", large["peak_rss_mb"] * 1.048576, 2000, ""),
        check_limit(
            "Time per item, as a ratio", large["wall_s"] / small["wall_s"] / 10, 1.3, times
        ),
    ]


def check_long_history(directory: Path) -> list[bool]:
    for name, runs in (("few", 4), ("many", 499)):
        measure_in_subprocess(run_pipeline, directory / name, 100, False)
        measure_in_subprocess(add_history, directory / name, 0, runs)
    pairs = [
        [
            measure_in_subprocess(run_pipeline, directory / n, 100, True)["wall_s"]
            for n in ("few", "many")
        ]
        for _ in range(5)
    ]
    few, many = map(statistics.median, zip(*pairs, strict=True))
    detail = f"{many:.3f} s against {few:.3f} s"
    return [check_limit("Cached rerun after 2,000 steps, as a ratio", many / few, 1.5, detail)]


def check_large_artifacts(directory: Path) -> list[bool]:
    results, rng = [], random.Random(0)
    for count, blocks in ((1, 3072), (3000, 1)):
        with tempfile.TemporaryDirectory(dir=directory) as scratch:
            (files := Path(scratch, "in")).mkdir()
            for index in range(count):
                with open(files / f"{index}.bin", "wb") as file:
                    file.writelines(b"?" + rng.randbytes(MIB - 1) for _ in range(blocks))
            measurement = measure_in_subprocess(run_round_trip, Path(scratch, "delta"), files)
            logs = sum(path.stat().st_size for path in Path(scratch).glob("delta/*/_delta_log/*"))
            label, detail = f"{count:,} of {blocks:,} MiB", f"{measurement['wall_s']:.1f} s"
            results.append(
                check_limit(f"Memory for {label}, MiB", measurement["peak_rss_mb"], 1024, detail)
            )
            results.append(check_limit(f"Delta logs for {label}, MiB", logs / MIB, 4, ""))
    return results


def check_input_growth(directory: Path) -> list[bool]:
    times = []
    for count in (10_000, 100_000):
        (files := directory / f"in{count}").mkdir()
        for index in range(count):
            (files / f"item_{index:07d}.csv").write_bytes(operations.make_csv(index))
        root = directory / f"delta{count}"
        measure_in_subprocess(run_pipeline, root, files, False)
        times.append(
            [
                measure_in_subprocess(plan_pipeline, root, files)["wall_s"],
                measure_in_subprocess(run_pipeline, root, files, True)["wall_s"],
            ]
        )
    return [
        check_limit(
            f"{label} of ten times the files, as a ratio",
            large / small,
            11,
            f"{large:.2f} s against {small:.2f} s",
        )
        for label, small, large in zip(("Plan", "Cached rerun"), *times, strict=True)
    ]


def main() -> None:
    checks = {
        "million": check_million_items,
        "history": check_long_history,
        "large": check_large_artifacts,
        "growth": check_input_growth,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK")
    parser.add_argument("--call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.checks) - checks.keys():
        parser.error(f"unknown check {unknown.pop()!r}; choose from {', '.join(checks)}")
    if options.call:
        name, *arguments = json.loads(options.call)
        assert ad.PipelineManager and ad.Filter and ad.plan  # Imports are not timed.
        with Meter(include_self=True) as meter:
            globals()[name](*arguments)
        print(json.dumps({"wall_s": meter.seconds, "peak_rss_mb": meter.peak_rss_bytes / MIB}))
        return
    results = []
    for name in options.checks or checks:
        with tempfile.TemporaryDirectory(prefix="scale-") as directory:
            results += checks[name](Path(directory))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
