"""`artisan status`."""

import argparse
import re
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from artisan_dagster.cli.options import RUN_HELP, add_limit_option
from artisan_dagster.cli.printing import (
    escape_unprintable,
    format_item_label,
    get_first_line,
    print_json,
    print_table,
)
from artisan_dagster.core.errors import format_count
from artisan_dagster.core.records import StepRecord
from artisan_dagster.execution.step_result import StepResult
from artisan_dagster.reports.inspection import summarize_outputs
from artisan_dagster.reports.logs import find_unit_logs
from artisan_dagster.store.run_view import RunView

_TAIL_LINE_COUNT = 8
_MAX_WARNINGS = 3
_FRAME_PATTERN = re.compile(r'  File "([^<].*)", line \d+')
_LIBRARY_PATH_PATTERN = re.compile(
    rf"-packages/|/lib/python3|^{re.escape(str(Path(__file__).parents[1]))}/"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help=f"{RUN_HELP} (default: latest)")
    parser.add_argument("--full", action="store_true", help="show complete tracebacks and logs")
    add_limit_option(parser, "failures and warnings of each step", 5)


def print_text(title: str, text: str, full: bool) -> None:
    """Print a log or traceback. Unless `full`, print only its tail and its last frame in user code."""
    lines = text.rstrip().expandtabs().splitlines()
    if not full and (tail_start := len(lines) - _TAIL_LINE_COUNT) > 0:
        frames = ((index, _FRAME_PATTERN.match(line)) for index, line in enumerate(lines))
        user_frames = (
            index for index, match in frames if match and not _LIBRARY_PATH_PATTERN.search(match[1])
        )
        start = max(user_frames, default=tail_start)
        lines = (
            [*lines[start : start + 2], "...", *lines[tail_start:]]
            if start + 2 < tail_start
            else lines[min(start, tail_start) :]
        )
        title += " (shortened; --full shows all)"
    if lines:
        print(f"  {title}:", *(f"    {escape_unprintable(line)}" for line in lines), sep="\n")


def print_failure(title: str, failure: dict[str, Any], full: bool) -> None:
    """Print an error's first line, with its traceback and its log."""
    print(escape_unprintable(f"{title}: {get_first_line(failure['error'])}"))
    if not failure["traceback"]:  # A traceback already ends with the complete error message.
        print_text("details", failure["error"].strip().partition("\n")[2], full)
    for part in ("traceback", "log"):
        print_text(part, failure[part], full)


def collect_warnings(view: RunView, step: StepRecord, limit: int | None) -> dict[str, Any]:
    """Return the number of items that succeeded with a warning, and the first `limit` of their logs."""
    warning_logs, count = find_unit_logs(view, step, limit)
    return {"warned": count, "warnings": to_builtins(warning_logs)}


def print_warnings(step: dict[str, Any]) -> None:
    if count := step.get("warned"):
        items = format_count(count, "item")
        print(
            escape_unprintable(
                f"{step['name']}: {items} had warnings; `artisan why NAME` shows a log"
            )
        )
        for log in step["warnings"]:
            for warning in log["warnings"][:_MAX_WARNINGS]:
                print(
                    escape_unprintable(
                        f"  {format_item_label(log['name'], log['source'])}: {warning}"
                    )
                )
        if omitted_count := count - len(step["warnings"]):
            print(f"  and {omitted_count:,} more; `artisan status --limit 0` shows all")


def _describe_step(view: RunView, step: StepRecord, limit: int | None) -> dict[str, Any]:
    result = StepResult(step, view.store)
    return {
        "step_number": step.step_number,
        "name": step.step_name,
        "status": step.status.value,
        "total": step.total_count,
        "executed": step.executed_count,
        "cached": step.cached_count,
        "failed": step.failed_count,
        "produced": summarize_outputs(view, step),
        "duration_seconds": result.duration_seconds,
        "pipeline_run_id": step.run_id,
        "reasons": result.reasons,
        "failures": to_builtins(result.failures[:limit]),
        "failures_omitted": len(result.failures[limit:]) if limit else 0,
        **collect_warnings(view, step, limit),
    }


def main(options: argparse.Namespace) -> int:
    view = RunView.open(options.store, options.run)
    steps = [_describe_step(view, step, options.limit) for step in view.steps]
    if options.json:
        run = {"pipeline_run_id": view.run_id, "pipeline": view.pipeline, "status": view.status}
        print_json(run | {"steps": steps})
        return 0
    print(escape_unprintable(f"Run {view.run_id} of {view.pipeline}: {view.status}"))
    columns = ["step_number", "name", "status", "total", "executed", "cached", "failed", "produced"]
    rows = [
        [
            *map(step.get, columns),
            round(step["duration_seconds"], 1),
            "; ".join(step["reasons"])
            if step["pipeline_run_id"] == view.run_id
            else f"from the run {step['pipeline_run_id']}",
        ]
        for step in steps
    ]
    print_table(["#", "step", "status", "items", *columns[4:], "seconds", "why"], rows)
    for step in steps:
        for failure in step["failures"]:
            print()
            print_failure(f"{step['name']}: {failure['item']}", failure, options.full)
        if omitted_count := step["failures_omitted"]:
            print(
                "\n"
                + escape_unprintable(
                    f"{step['name']}: and {omitted_count:,} more; --limit 0 shows all."
                )
            )
        print_warnings(step)
    return 0
