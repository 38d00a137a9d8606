"""Time reading a store that `benchmarks.workload` wrote with --root.

    python -m benchmarks.workload artisan_dagster -n 100000 --root /tmp/ours
    python -m benchmarks.exploring commands /tmp/ours/delta
    python -m benchmarks.exploring artisan_dagster /tmp/ours/delta
    benchmarks/with-peer python -m benchmarks.exploring artisan /tmp/peer/delta

`build_command_cases` times complete CLI processes. A package name times `inspect_metrics` and
`InteractiveFilter`, excluding imports. Prints JSON with the median seconds of each.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

CRITERIA = [{"metric": "mean", "operator": "gt", "value": 1.0}]
ITEM = "item_0000007_x2"


def measure_median_seconds(function: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return round(statistics.median(times), 3)


def build_command_cases(store: str) -> dict[str, Callable[[], Any]]:
    artisan = [sys.executable, "-m", "artisan_dagster.cli", "--store", store]
    load = f"from artisan_dagster import InteractiveFilter; InteractiveFilter({store!r}).load()"
    command_lines = {
        "--help": [*artisan, "--help"],
        "status": [*artisan, "status"],
        "lineage": [*artisan, "lineage", f"{ITEM}_score"],
        "lineage --forward": [*artisan, "lineage", "item_0000007", "--forward"],
        "why": [*artisan, "why", "item_0000007"],
        "InteractiveFilter.load": [sys.executable, "-c", load],
    }
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    return {name: partial(run, line) for name, line in command_lines.items()}


def build_api_cases(
    package: str, store: str, results: dict[str, Any]
) -> dict[str, Callable[[], Any]]:
    is_peer = package == "artisan"
    inspect_metrics = import_module("artisan.visualization" if is_peer else package).inspect_metrics
    filter_class = import_module(
        "artisan.operations.curator" if is_peer else package
    ).InteractiveFilter

    def read_metrics() -> None:
        table = inspect_metrics(store, 2)
        results.update(rows=table.height, mean=round(table["mean"].mean(), 6))

    def apply_filter() -> None:
        interactive_filter = filter_class(store)
        interactive_filter.load(step_numbers=[1])
        interactive_filter.set_criteria(CRITERIA)
        interactive_filter.summary()
        results.update(
            loaded=interactive_filter.wide_df.height, passed=len(interactive_filter.filtered_ids)
        )

    return {"inspect_metrics": read_metrics, "InteractiveFilter": apply_filter}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("subject", choices=["commands", "artisan_dagster", "artisan"])
    parser.add_argument("store")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    results: dict[str, Any] = {}
    cases = (
        build_command_cases(args.store)
        if args.subject == "commands"
        else build_api_cases(args.subject, args.store, results)
    )
    seconds = {name: measure_median_seconds(call, args.repeats) for name, call in cases.items()}
    print(json.dumps({"seconds": seconds, "answers": results}))


if __name__ == "__main__":
    main()
