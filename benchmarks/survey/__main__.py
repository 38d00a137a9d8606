"""Time every feature through every interface, at two sizes, against a plain Python baseline.

    python -m benchmarks.survey                every case
    python -m benchmarks.survey chain 'rows*'  some cases, by name or pattern
    python -m benchmarks.survey --scale 0.1    a smoke test

The table is sorted by the ratio to the baseline at the large size. A timing covers complete
processes with their imports, or one request to a running server. The baseline is one Python process
that does the same work with no cache, lineage or events. The exit status is 1 for an incorrect result.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from fnmatch import fnmatch
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from benchmarks.measurement import cache_bytecode, format_markdown_table
from benchmarks.survey import launchers, queries, row_scenarios, scenarios
from benchmarks.survey.projects import Project, Trial


class Case(NamedTuple):
    name: str
    description: str
    scenario: type[scenarios.Scenario]
    sizes: tuple[int, int]
    interface: Callable[[Project], Trial] = launchers.time_script


ITEMS, ROWS = (scenarios.Screen, (1000, 10_000)), (row_scenarios.Rows, (10_000, 100_000))
HISTORY = scenarios.History, (10, 1000)

# Adjacent cases with the same scenario and sizes share their input files and the first run's store.
CASES = [
    Case("script", "Files through four steps, as a script", *ITEMS),
    Case("rerun", "Files, as an unchanged rerun", *ITEMS, launchers.time_rerun),
    Case("cli", "Files, by `artisan run`", *ITEMS, launchers.time_artisan_run),
    Case("job", "Files, as a Dagster job in process", *ITEMS, launchers.time_job),
    Case("multiprocess", "Files, as a multiprocess Dagster job", *ITEMS, launchers.time_multiprocess_job),
    Case("ui", "Files, launched through `dagster dev`", *ITEMS, launchers.time_ui_launch),
    *(
        Case(name, f"Files, `artisan {name}`", *ITEMS, getattr(queries, f"time_{name}"))
        for name in ("status", "plan", "why", "lineage", "metrics", "export", "verify", "gc", "diff")
    ),
    Case("interactive", "Files, `InteractiveFilter`", *ITEMS, queries.time_interactive_filter),
    Case("composite", "Files through a collapsed composite", scenarios.Composite, (1000, 10_000)),
    Case("aggregate", "Files merged, then aggregated", scenarios.Aggregate, (1000, 10_000)),
    Case("failures", "Files of which a tenth fail", scenarios.Failures, (1000, 10_000)),
    Case("tool", "Calls of an external tool", scenarios.Tool, (100, 1000)),
    Case("1mib", "Artifacts of 1 MiB", scenarios.Mebibytes, (30, 300)),
    Case("100mib", "Artifacts of 100 MiB", scenarios.HundredMebibytes, (1, 4)),
    Case("keys", "Items with 200 metric keys", scenarios.ManyKeys, (1000, 10_000)),
    Case("chain", "Steps in a chain, on 100 items", scenarios.Chain, (5, 50)),
    Case("chain-job", "Steps in a chain, as a Dagster job", scenarios.Chain, (5, 50), launchers.time_job),
    Case("location", "Steps in a code location, loaded", scenarios.Chain, (20, 200),
         launchers.time_code_location),
    Case("fan-out", "Items with 100 outputs each", scenarios.FanOut, (100, 1000)),
    Case("pairing", "Items paired by lineage", scenarios.Pairing, (10_000, 100_000)),
    Case("straggler", "Fast items around a slow one", scenarios.Straggler, (100, 1000)),
    Case("history", "Earlier runs, then 100 files", *HISTORY),
    Case("history-runs", "Earlier runs, `artisan runs`", *HISTORY, queries.time_runs),
    Case("history-why", "Earlier runs, `artisan why`", *HISTORY, queries.time_why),
    Case("rows", "Rows cleaned, as a script", *ROWS),
    Case("rows-cli", "Rows cleaned, by `artisan curate`", *ROWS, launchers.time_artisan_curate),
    Case("rows-job", "Rows cleaned, as a Dagster job", *ROWS, launchers.time_job),
    Case("rows-http", "Rows, a threshold's statistics over HTTP", *ROWS, queries.time_http_request),
    Case("rows-mcp", "Rows, a threshold's statistics over MCP", *ROWS, queries.time_mcp_request),
    Case("rows-files", "Rows in files of 100", row_scenarios.SmallFiles, (2000, 20_000)),
    Case("rows-filters", "Rows through word and pattern filters", row_scenarios.Repetition, ROWS[1]),
    Case("rows-short", "Rows of a few words", row_scenarios.ShortRows, (50_000, 500_000)),
    Case("rows-long", "Rows of 1 MB", row_scenarios.LongRows, (10, 100)),
    Case("rows-chat", "Rows that are chats", row_scenarios.Chats, ROWS[1]),
]  # fmt: skip


class Measurement(NamedTuple):
    size: int
    seconds: float
    cpu_seconds: float
    peak_rss_bytes: int
    baseline_seconds: float
    correct: bool


def measure_cases(
    cases: list[Case], scale: float, directory: Path
) -> dict[Case, list[Measurement]]:
    measurements: dict[Case, list[Measurement]] = {case: [] for case in cases}
    for (scenario, sizes), group in groupby(cases, lambda case: (case.scenario, case.sizes)):
        group_cases = list(group)
        for size in (max(1, round(size * scale)) for size in sizes):
            (project_directory := directory / group_cases[0].name).mkdir()
            project = Project(scenario(size), project_directory)
            for case in group_cases:
                with chdir(project_directory):
                    trial = case.interface(project)
                usage = trial.meter.seconds, trial.meter.cpu_seconds, trial.meter.peak_rss_bytes
                correct = trial.actual == trial.expected
                measurements[case].append(
                    Measurement(size, *usage, trial.baseline_seconds, correct)
                )
                print(
                    f"{case.name} {size:,}: {usage[0]:.2f} s, {usage[1]:.2f} s of CPU",
                    file=sys.stderr,
                )
            shutil.rmtree(project_directory)
    return measurements


def format_cells(case: Case, small: Measurement, large: Measurement) -> list[str]:
    return [
        f"`{case.name}`",
        case.description,
        f"{small.size:,} / {large.size:,}",
        f"{small.seconds:.2f} / {large.seconds:.2f}",
        f"{large.seconds / small.seconds:.1f}x for {large.size / small.size:.0f}x",
        f"{small.peak_rss_bytes / 2**20:,.0f} / {large.peak_rss_bytes / 2**20:,.0f}",
        f"{large.cpu_seconds:.1f}",
        f"{large.baseline_seconds:.3f}",
        f"{large.seconds / large.baseline_seconds:.1f}x"
        + ", INCORRECT" * (not (small.correct and large.correct)),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.survey",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    case_names = ", ".join(case.name for case in CASES)
    parser.add_argument(
        "names", nargs="*", default=["*"], metavar="NAME", help=f"any of {case_names}"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiply every size by this")
    options = parser.parse_args()
    for name in options.names:
        if not any(fnmatch(case.name, name) for case in CASES):
            parser.error(f"no case matches {name!r}; choose from {case_names}")
    cases = [case for case in CASES if any(fnmatch(case.name, name) for name in options.names)]

    cache_bytecode()
    with tempfile.TemporaryDirectory(prefix="survey-") as directory:
        measurements = measure_cases(cases, options.scale, Path(directory).resolve())
    header = [
        "Case",
        "Workload",
        "Size",
        "Seconds",
        "Growth",
        "MiB",
        "CPU s",
        "Baseline s",
        "Ratio",
    ]
    cases.sort(
        key=lambda case: measurements[case][1].baseline_seconds / measurements[case][1].seconds
    )
    print(
        format_markdown_table(
            [header, *(format_cells(case, *measurements[case]) for case in cases)]
        )
    )
    return int(
        not all(measurement.correct for pair in measurements.values() for measurement in pair)
    )


if __name__ == "__main__":
    sys.exit(main())
