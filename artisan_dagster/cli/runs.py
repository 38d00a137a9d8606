"""`artisan runs`."""

import argparse

from artisan_dagster.cli.options import add_limit_option
from artisan_dagster.cli.printing import print_json, print_table
from artisan_dagster.store.run_view import open_store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_limit_option(parser, "runs", None)
    parser.add_argument("--deleted", action="store_true", help="also list the deleted runs")


def main(options: argparse.Namespace) -> int:
    history = open_store(options.store).history
    runs = history.list_runs(include_deleted=options.deleted).to_dicts()[: options.limit]
    if options.json:
        print_json(runs)
        return 0
    columns = ["pipeline_run_id", "pipeline", "status", "step_count"]
    header = ["run", "pipeline", "status", "steps"]
    if any(run["partition"] for run in runs):
        columns, header = [*columns, "partition"], [*header, "partition"]
    rows = [
        [
            *map(run.get, columns),
            f"{run['started_at'].astimezone():%Y-%m-%d %H:%M:%S %Z}",
            round((run["ended_at"] - run["started_at"]).total_seconds(), 1),
        ]
        for run in runs
    ]
    print_table([*header, "started", "seconds"], rows)
    return 0
