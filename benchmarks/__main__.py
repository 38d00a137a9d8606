"""Run the peer and this package back to back, validate both results, and print the speedups.

    python -m benchmarks                     every case, one run per package
    python -m benchmarks 10k rerun --ours 5  two cases, with the median of five runs of this package
    python -m benchmarks 100k --peer 0       this package only

The exit status is 1 if a run fails or returns an incorrect result.
"""

import argparse
import json
import math
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.measurement import (
    OWN_PACKAGE,
    ROOT,
    cache_bytecode,
    format_markdown_table,
    time_command,
)
from benchmarks.workload import PEER_PACKAGE

Runs = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Case:
    """One row of the result table.

    If `peer_batch_size` is None, the peer runs with its defaults. `baseline_mode` is a second
    workload mode of this package to compare with. With `compare_bare_loop`, the table also shows
    the speedup of `benchmarks.bare`.
    """

    label: str
    mode: str
    item_count: int
    peer_batch_size: int | None
    baseline_mode: str | None = None
    report_memory: bool = False
    compare_bare_loop: bool = False


CASES = {
    "100": Case("{:,} items, both on defaults", "cold", 100, None),
    "10k": Case("{:,} items", "cold", 10_000, 1000),
    "100k": Case("{:,} items", "cold", 100_000, 5000, report_memory=True, compare_bare_loop=True),
    "composite": Case("{:,} items, collapsed composite", "composite", 10_000, 1000, "expanded"),
    "grow": Case("{:,} files and 1% more", "grow", 10_000, 1000),
    "rerun": Case("{:,} items, unchanged rerun, with imports", "rerun", 10_000, 1000),
    "job": Case("{:,} items as a Dagster job", "job", 10_000, None, "cold"),
}


def run_workload(
    package: str, mode: str, item_count: int, batch_size: int | None = None
) -> dict[str, Any]:
    """Run one workload in a new process and return its measurements. Exit on an incorrect result."""
    python = (
        [sys.executable]
        if package == OWN_PACKAGE
        else [str(ROOT / "benchmarks/with-peer"), "python"]
    )
    command = [*python, "-m", "benchmarks.workload", package, "--mode", mode, "-n", str(item_count)]
    command += ["--per-unit", str(min(batch_size, math.ceil(item_count / 2)))] if batch_size else []
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{process.stderr[-4000:]}")
    run: dict[str, Any] = json.loads(process.stdout.splitlines()[-1])
    if not (run["correct"] and run["reported_success"]):
        sys.exit(f"{' '.join(command)} returned an incorrect result or reported a failure:\n{run}")
    print(f"{package} {mode} {item_count:,}: {get_median_seconds([run]):.2f} s", file=sys.stderr)
    return run


def measure_case(
    case: Case, item_count: int, package_run_count: int, peer_run_count: int
) -> dict[str, Runs]:
    """Interleave the runs, so that drift in machine speed affects every variant equally."""
    runs: dict[str, list[dict[str, Any]]] = {"peer": [], "ours": [], "baseline": [], "bare": []}
    for iteration in range(max(package_run_count, peer_run_count)):
        if iteration < peer_run_count and case.mode != "job":
            runs["peer"].append(
                run_workload(PEER_PACKAGE, case.mode, item_count, case.peer_batch_size)
            )
        if iteration >= package_run_count:
            continue
        runs["ours"].append(run_workload(OWN_PACKAGE, case.mode, item_count))
        if case.baseline_mode:
            runs["baseline"].append(run_workload(OWN_PACKAGE, case.baseline_mode, item_count))
        if case.compare_bare_loop:
            _, stdout = time_command([sys.executable, "-m", "benchmarks.bare", str(item_count)])
            runs["bare"].append(json.loads(stdout))
    return dict(runs)


def get_median_seconds(runs: Runs) -> float:
    return float(median(r["wall_s"] + (r["import_s"] if r["mode"] == "rerun" else 0) for r in runs))


def format_cells(case: Case, peer: Runs, ours: Runs, baseline: Runs, bare: Runs) -> list[str]:
    """Return the Peer, Ours and Speedup cells. A job shows its overhead over the script instead."""

    def format_runs(runs: Runs) -> str:
        if not runs:
            return ""
        memory = f", {median(run['peak_rss_mb'] for run in runs):,.0f} MB"
        return f"{get_median_seconds(runs):.2f} s" + (memory if case.report_memory else "")

    package_cell, comparison = format_runs(ours), ""
    if baseline:
        baseline_label = "script" if case.mode == "job" else case.baseline_mode
        package_cell += f" ({baseline_label} {format_runs(baseline)})"
    if ours and case.mode == "job":
        comparison = f"{get_median_seconds(ours) - get_median_seconds(baseline):+.2f} s"
    elif ours and peer:
        peer_seconds = get_median_seconds(peer)
        comparison = f"{peer_seconds / get_median_seconds(ours):.1f}x"
        if bare:
            comparison += f" (bare loop {peer_seconds / get_median_seconds(bare):.1f}x)"
    return [format_runs(peer), package_cell, comparison]


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--ours", type=int, default=1, metavar="RUNS", help="runs of this package")
    parser.add_argument("--peer", type=int, default=1, metavar="RUNS", help="runs of the peer")
    parser.add_argument("--items", type=int, help="override the item count of every case")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save each run's measurements")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"unknown case {unknown[0]!r}; choose from {', '.join(CASES)}")

    cache_bytecode()
    table, details = [["Workload", "Peer", "Ours", "Speedup"]], {}
    try:
        for name in args.cases or CASES:
            case = CASES[name]
            item_count = args.items or case.item_count
            details[name] = measure_case(case, item_count, args.ours, args.peer)
            table.append([case.label.format(item_count), *format_cells(case, **details[name])])
    finally:  # Report the completed cases even after a failure: they may have taken many minutes.
        print(format_markdown_table(table))
        if args.json:
            args.json.write_text(json.dumps(details, indent=2))


if __name__ == "__main__":
    main()
