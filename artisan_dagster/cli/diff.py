"""`artisan diff`."""

import argparse
from collections.abc import Iterator

from artisan_dagster.cli.options import RUN_HELP, add_limit_option
from artisan_dagster.cli.printing import escape_unprintable, print_json
from artisan_dagster.reports.comparison import OutputDiff, compare_runs
from artisan_dagster.store.run_view import RunView

_SIGNS = {"added": "+", "removed": "-", "changed": "~"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", nargs="?", metavar="RUN", help=f"{RUN_HELP} (default: latest~1)")
    parser.add_argument("new", nargs="?", metavar="RUN", help="the later run (default: latest)")
    add_limit_option(parser, "items of each kind")


def _format_output_diff(output: OutputDiff) -> Iterator[str]:
    counts = ", ".join(f"{count:,} {kind}" for kind, count in output.counts.items() if count)
    has_same_items = not any(output.counts[kind] for kind in _SIGNS)
    yield f"{output.role}: {counts or 'empty'}" + (
        ", with other parents or order" if has_same_items and counts else ""
    )
    for kind, sign in _SIGNS.items():
        names: list[str] = getattr(output, kind)
        for name in names:
            values = output.values.get(name, {}) if kind == "changed" else {}
            value_changes = ", ".join(
                f"{key} {old!r} -> {new!r}" for key, (old, new) in values.items()
            )
            yield f"  {sign} {name}" + (f": {value_changes}" if value_changes else "")
        if omitted_count := output.counts[kind] - len(names):
            yield f"  {sign} and {omitted_count:,} more; --limit 0 shows all"


def main(options: argparse.Namespace) -> int:
    new = RunView.open(options.store, options.new)
    old = RunView.open(options.store, options.old or "latest~1")
    steps = compare_runs(old, new, options.limit)
    if options.json:
        print_json({"old": old.run_id, "new": new.run_id, "steps": steps})
        return 0
    print(escape_unprintable(f"From {old.run_id} to {new.run_id}:"))
    for step in steps:
        print(escape_unprintable(f"{step.step}: {step.state}"))
        for line in (
            *step.changes,
            *(line for output in step.outputs for line in _format_output_diff(output)),
        ):
            print(f"  {escape_unprintable(line)}")
    return 0
