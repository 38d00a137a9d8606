"""`artisan run`."""

import argparse
import sys
from contextlib import redirect_stdout

from artisan_dagster.cli.printing import escape_unprintable, get_first_line, print_json, print_table
from artisan_dagster.cli.status import collect_warnings, print_warnings
from artisan_dagster.cli.target import add_target_arguments, load_function
from artisan_dagster.operations.settings import Backend, FailurePolicy
from artisan_dagster.pipeline.manager import PipelineManager
from artisan_dagster.pipeline.signals import cancel_on_signal
from artisan_dagster.store.run_view import RunView

_MAX_FAILURES = _MAX_WARNED_ITEMS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    backends = [backend.value for backend in Backend]
    parser.add_argument(
        "--backend", choices=backends, default=Backend.LOCAL.value, help="where creators run"
    )
    parser.add_argument(
        "--fail-fast", action="store_true", help="fail a step at its first failed item"
    )
    parser.add_argument(
        "--working-root",
        metavar="DIR",
        help="the parent of working directories (default: the temporary directory)",
    )
    parser.add_argument(
        "--preserve-working", action="store_true", help="keep each unit's working directories"
    )


def main(options: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr if options.json else sys.stdout):
        function, name = load_function(options.target)
        with (
            PipelineManager.create(
                name=options.name or name,
                delta_root=options.store,
                staging_root=options.staging_root,
                working_root=options.working_root,
                failure_policy=FailurePolicy.FAIL_FAST
                if options.fail_fast
                else FailurePolicy.CONTINUE,
                cache_policy=options.cache_policy,
                backend=options.backend,
                preserve_working=options.preserve_working,
                skip_cache=options.skip_cache,
                endpoints=options.endpoints,
            ) as pipeline,
            cancel_on_signal(pipeline.cancel),
        ):
            function(pipeline)
    summary = pipeline.finalize()
    if summary["steps"] and not summary["cancelled"]:
        view = RunView.open(options.store, summary["pipeline_run_id"])
        for step in summary["steps"]:
            step |= collect_warnings(view, view.get_step(step["step_number"]), _MAX_WARNED_ITEMS)
    if options.json:
        print_json(summary)
    else:
        columns = ["step_number", "name", "status", "total", "executed", "cached", "failed"]
        rows = [[*map(step.get, columns), "; ".join(step["reasons"])] for step in summary["steps"]]
        print_table(["#", "step", "status", "items", *columns[4:], "why"], rows)
        for result in pipeline:
            for failure in result.failures[:_MAX_FAILURES]:
                print(
                    escape_unprintable(
                        f"{result.step_name}: {failure.item}: {get_first_line(failure.error)}"
                    )
                )
            if (omitted_count := len(result.failures) - _MAX_FAILURES) > 0:
                print(escape_unprintable(f"{result.step_name}: and {omitted_count:,} more"))
        for step in summary["steps"]:
            print_warnings(step)
        status_text = (
            "was cancelled"
            if summary["cancelled"]
            else "succeeded"
            if summary["overall_success"]
            else "failed"
        )
        print(f"Run {summary['pipeline_run_id']} {status_text}.")
    return 130 if summary["cancelled"] else 0 if summary["overall_success"] else 1
