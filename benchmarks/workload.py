"""Time source -> transform -> score -> Filter, once, on one package.

    python -m benchmarks.workload artisan_dagster -n 10000
    benchmarks/with-peer python -m benchmarks.workload artisan -n 10000 --per-unit 1000

Modes
  cold       empty store, generated inputs
  rerun      the same pipeline again, on the store of a cold run
  ingest     empty store, inputs read from files by IngestData
  grow       the ingest pipeline again, with 1% more files (at least one)
  composite  empty store, transform and score as one collapsed composite
  expanded   that composite, as one step for each operation (artisan_dagster only)
  job        the cold pipeline as a Dagster job, in process (artisan_dagster only)

rerun and grow first prime the store in a child process, unless --root names a
directory that the matching cold or ingest run has already used.

The last line of stdout is JSON. wall_s is the time from PipelineManager.create to the end of
finalize, excluding the audit step. For a job it is from the import of Dagster to the job's end.
correct is true if the filter kept the same items as the plain Python reference.
peak_rss_mb and cpu_s cover this process and its children, and no server.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.measurement import OWN_PACKAGE, ROOT, Meter

PEER_PACKAGE = "artisan"
PRIMED_BY = {"rerun": "cold", "grow": "ingest"}
OWN_PACKAGE_MODES = ("expanded", "job")


class Workload:
    """One pipeline on one package. The constructor imports the package and writes any input files."""

    def __init__(self, args: argparse.Namespace, root: Path) -> None:
        start_time = time.perf_counter()
        self.ops = import_module("benchmarks.operations")
        self.manager = self.ops.import_api("orchestration").PipelineManager
        self.curators = self.ops.import_api("operations.curator")
        self.import_s = time.perf_counter() - start_time

        self.mode, self.root = args.mode, root
        self.roots = {f"{name}_root": root / name for name in ("delta", "staging", "working")}
        self.count = args.n + max(1, args.n // 100) if args.mode == "grow" else args.n
        self.files = self._write_files() if args.mode in ("ingest", "grow") else []
        execution = {"artifacts_per_unit": args.per_unit, "max_workers": args.workers}
        self.step_options = {"execution": execution} if args.per_unit else {}
        self.step_s: dict[str, float] = {}

    def _write_files(self) -> list[Path]:
        (self.root / "in").mkdir(exist_ok=True)
        files = [self.root / "in" / f"item_{i:07d}.csv" for i in range(self.count)]
        for i, file in enumerate(files):
            if not file.exists():
                file.write_bytes(self.ops.make_csv(i))
        return files

    def add_steps(self, pipeline: Any) -> None:
        ops, step_options = self.ops, self.step_options

        def run_step(name: str, operation: type, **options: Any) -> None:
            start_time = time.perf_counter()
            pipeline.run(operation=operation, name=name, **options)
            self.step_s[name] = round(time.perf_counter() - start_time, 3)

        if self.files:
            run_step("source", self.curators.IngestData, inputs=[str(file) for file in self.files])
            tables = pipeline.output("source", "data")
        else:
            run_step("source", ops.Generate, params={"count": self.count})
            tables = pipeline.output("source", "table")
        if self.mode == "composite":
            run_step("both", ops.TransformThenScore, inputs={"table": tables}, **step_options)
        elif self.mode == "expanded":
            pipeline.expand(
                ops.TransformThenScore, name="both", inputs={"table": tables}, **step_options
            )
        else:
            run_step("transform", ops.Transform, inputs={"table": tables}, **step_options)
            tables = pipeline.output("transform", "table")
            run_step("score", ops.Score, inputs={"table": tables}, **step_options)
        params = {"criteria": [{"metric": "mean", "operator": "gt", "value": ops.THRESHOLD}]}
        run_step("filter", self.curators.Filter, inputs={"passthrough": tables}, params=params)

    def run(self) -> None:
        if self.mode != "job":
            self.pipeline = self.manager.create(name="bench", **self.roots)
            return self.add_steps(self.pipeline)

        def bench(pipeline: Any) -> None:
            self.add_steps(pipeline)

        definitions = import_module(OWN_PACKAGE).build_definitions(bench, **self.roots)
        self.job_succeeded = definitions.resolve_job_def("bench").execute_in_process().success
        self.step_s.clear()  # These timings cover only plan construction, not execution.

    def read_kept_indices(self) -> list[int]:
        """Return the indices of the items that the filter kept. Not timed."""
        if self.mode == "job":
            self.pipeline = self.manager.create(name="audit", delta_root=self.root / "audit")
            source = {"source_delta_root": self.roots["delta_root"], "source_step": "filter"}
            kept = self.pipeline.run(self.curators.IngestPipelineStep, params=source).output("data")
        else:
            kept = self.pipeline.output("filter", "passthrough")
        report = self.root / f"audit-{uuid.uuid4().hex}"
        params = {"report": str(report)}
        self.pipeline.run(operation=self.ops.Audit, inputs={"table": kept}, params=params)
        names = report.read_text().split() if report.exists() else []
        return sorted(int(name.split("_")[1]) for name in names)

    def finalize_run(self) -> bool:
        """Finalize the run, and return whether the package reported success."""
        return bool(
            self.job_succeeded
            if self.mode == "job"
            else self.pipeline.finalize()["overall_success"]
        )


def measure_workload(args: argparse.Namespace, root: Path) -> dict[str, Any]:
    execution_log = root / f"executions-{uuid.uuid4().hex}"
    import_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    os.environ.update(
        BENCH_PACKAGE=args.package, BENCH_EXECUTION_LOG=str(execution_log), PYTHONPATH=import_path
    )
    workload = Workload(args, root)
    with Meter(include_self=True) as meter:
        workload.run()
    file_sizes = [path.stat().st_size for path in (root / "delta").rglob("*") if path.is_file()]

    passed = workload.read_kept_indices()
    start_time = time.perf_counter()
    succeeded = workload.finalize_run()
    wall_s = meter.seconds + time.perf_counter() - start_time

    expected, executed = workload.ops.compute_expected_indices(workload.count), Counter[str]()
    for line in execution_log.read_text().splitlines() if execution_log.exists() else []:
        kind, items = line.split()
        executed[kind] += int(items)
    return {
        "package": args.package,
        "mode": args.mode,
        "n": workload.count,
        "batching": workload.step_options.get("execution", "default"),
        "wall_s": round(wall_s, 3),
        "import_s": round(workload.import_s, 3),
        "peak_rss_mb": round(meter.peak_rss_bytes / 2**20),
        "cpu_s": round(meter.cpu_seconds, 2),
        "load": round(os.getloadavg()[0], 1),
        "passed": len(passed),
        "expected": len(expected),
        "correct": passed == expected,
        "reported_success": succeeded,
        "executed": dict(executed),
        "store_files": len(file_sizes),
        "store_mb": round(sum(file_sizes) / 2**20, 2),
        "step_s": workload.step_s,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("package", choices=[OWN_PACKAGE, PEER_PACKAGE])
    parser.add_argument("-n", type=int, default=100, help="the number of items")
    modes = ["cold", "rerun", "ingest", "grow", "composite", *OWN_PACKAGE_MODES]
    parser.add_argument("--mode", choices=modes, default="cold")
    parser.add_argument(
        "--per-unit", type=int, default=0, help="the batch size (default: the package's)"
    )
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="with --per-unit")
    parser.add_argument("--root", type=Path, help="a directory to keep (default: a temporary one)")
    args = parser.parse_args()
    if args.mode in OWN_PACKAGE_MODES and args.package != OWN_PACKAGE:
        parser.error(f"mode {args.mode} is for {OWN_PACKAGE} only")

    root = (args.root or Path(tempfile.mkdtemp(prefix="bench-"))).resolve()
    root.mkdir(parents=True, exist_ok=True)
    has_store = (root / "delta").exists()
    if has_store and args.mode not in PRIMED_BY:
        parser.error(f"mode {args.mode} needs an unused --root")
    try:
        if args.mode in PRIMED_BY and not has_store:
            prime = [*sys.argv[1:], "--mode", PRIMED_BY[args.mode], "--root", str(root)]
            command = [sys.executable, "-m", "benchmarks.workload", *prime]
            subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        print(json.dumps(measure_workload(args, root)), flush=True)
    finally:
        if args.root is None:
            shutil.rmtree(root, ignore_errors=True)


if __name__ == "__main__":
    main()
