"""`artisan delete`."""

import argparse

from artisan_dagster.cli.printing import escape_unprintable, format_size, print_json
from artisan_dagster.core.errors import format_names
from artisan_dagster.store.run_deletion import delete_runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a run's id, or one end of it")
    parser.add_argument(
        "--unrecorded",
        action="store_true",
        help="also delete the outputs that no recorded step lists, such as a killed step's",
    )
    parser.add_argument("--apply", action="store_true", help="delete what the preview shows")


def main(options: argparse.Namespace) -> int:
    report = delete_runs(
        options.store, options.runs, unrecorded=options.unrecorded, apply=options.apply
    )
    if options.json:
        print_json(report)
        return 0
    delete, remove = ("Deleted", "Removed") if report.applied else ("Would delete", "Would remove")
    for run_id in report.runs:
        print(f"{delete} the run {escape_unprintable(run_id)}.")
    print(
        f"{remove} the content of {report.artifacts:,} artifacts ({format_size(report.content_bytes)} "
        f"before compression), of which {format_size(report.irreplaceable_bytes)} cannot be recomputed."
    )
    if report.spared_bytes:
        users = format_names(report.dependent_runs) or "a running or killed step, or another store"
        print(f"{format_size(report.spared_bytes)} stays, because it is needed by {users}.")
    if report.deferred:
        print(
            "A running step has outputs that nothing refers to yet, so content stays. Repeat this "
            "command when the step has finished."
        )
    if not report.applied:
        print("Nothing was changed. Run again with --apply.")
    return 0
