"""`artisan curate`."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from artisan_dagster.artifacts import recent_shards
from artisan_dagster.cli.options import add_endpoints_option
from artisan_dagster.cli.printing import escape_unprintable, print_json, print_table
from artisan_dagster.core.errors import InputError
from artisan_dagster.core.records import Status
from artisan_dagster.core.thread_pool import map_in_threads
from artisan_dagster.execution.input_files import expand_paths
from artisan_dagster.execution.step_result import StepResult
from artisan_dagster.operations.settings import Backend
from artisan_dagster.pipeline.manager import PipelineManager
from artisan_dagster.pipeline.progress import logger
from artisan_dagster.rows.files.extensions import detect_format
from artisan_dagster.rows.steps.export import export_events, export_rows
from artisan_dagster.rows.steps.recipe import Recipe
from artisan_dagster.rows.steps.recipe_composite import build_recipe
from artisan_dagster.rows.table.row_table import RowTable
from artisan_dagster.store.layout import resolve_local_path

_MAX_REASONS = 4
_TRACEBACK_LINES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML or JSON file")
    parser.add_argument(
        "inputs", metavar="INPUT", nargs="+", help="row files, directories and globs"
    )
    formats = ".jsonl, .csv, .tsv or .parquet, optionally with .gz"
    parser.add_argument("--out", metavar="FILE", help=f"write the output rows: {formats}")
    parser.add_argument("--events", metavar="FILE", help="write the row events, with their reasons")
    parser.add_argument("--system-columns", action="store_true", help="write every _dw_ column")
    parser.add_argument(
        "--on-malformed",
        choices=["error", "drop"],
        help="fail on a malformed line, or drop it (default: the recipe's setting, or error)",
    )
    parser.add_argument(
        "--operators",
        metavar="FILE.py:NAME",
        action="append",
        default=[],
        help="a custom operator, or a list of them",
    )
    backends = [backend.value for backend in Backend]
    parser.add_argument("--backend", choices=backends, default="local", help="where steps run")
    parser.add_argument("--skip-cache", action="store_true", help="run every step again")
    add_endpoints_option(parser)


def _run_recipe(recipe: Recipe, options: argparse.Namespace) -> tuple[StepResult, str]:
    if options.on_malformed:
        recipe = recipe.model_copy(update={"on_malformed": options.on_malformed})
    operators = [operator for target in options.operators for operator in _load_operators(target)]
    composite = build_recipe(recipe, delta_root=options.store, operators=operators)
    _validate_output_paths(options, composite.list_param_files())
    logger.setLevel(logging.CRITICAL)  # `main` prints the same information as the progress log.
    with PipelineManager.create(
        recipe.name,
        options.store,
        backend=options.backend,
        skip_cache=options.skip_cache,
        endpoints=options.endpoints,
    ) as pipeline:
        return pipeline.run(composite, inputs=options.inputs), pipeline.config.pipeline_run_id


@recent_shards.enable_cache()  # Keep the shard cache open for the export too.
def main(options: argparse.Namespace) -> int:
    recipe = Recipe.load(options.recipe)
    with redirect_stdout(sys.stderr if options.json else sys.stdout):  # A plugin may print.
        result, run_id = _run_recipe(recipe, options)
    if not result.success:
        return _report_failure(result, run_id, options)

    table = RowTable.of(result)
    exports = {
        options.out: lambda: export_rows(table, options.out, system_columns=options.system_columns),
        options.events: lambda: export_events(table, options.events),
    }
    list(map_in_threads(lambda path: exports[path](), filter(None, exports)))
    executed_counts = {
        step["step_name"]: step["executed_count"] for step in result.metadata["inner_steps"]
    }
    funnel = [
        step
        | {
            "step": step["step"].removeprefix(f"{recipe.name}."),
            "cached": not executed_counts[step["step"]],
        }
        for step in table.funnel()
    ]
    for warning in table.funnel()[0].get("warnings", ()):
        print(escape_unprintable(f"artisan: warning: {warning}"), file=sys.stderr)
    if options.json:
        print_json(
            {"run_id": run_id, "success": True, "funnel": funnel, "reports": table.reports()}
        )
        return 0
    _print_funnel(funnel)
    for step, report in table.reports().items():
        print(escape_unprintable(f"Report of {step.removeprefix(f'{recipe.name}.')}:"))
        print_json(report)
    location = f"They are in {options.out}" if options.out else "To write them, add --out FILE"
    counts = f"{funnel[0]['rows_in']:,} rows in, {funnel[-1]['rows_out']:,} out"
    print(escape_unprintable(f"{counts}. {location}."))
    return 0


def _load_operators(target: str) -> list[Any]:
    from artisan_dagster.cli.target import load_object

    def to_sequence(value: Any) -> Sequence[Any]:
        return value if isinstance(value, list | tuple) and value else [value]

    loaded = load_object(
        target, "operator", lambda value: hasattr(to_sequence(value)[0], "manifest")
    )
    return [entry() if isinstance(entry, type) else entry for entry in to_sequence(loaded)]


def _validate_output_paths(options: argparse.Namespace, recipe_files: Sequence[str]) -> None:
    """Reject an --out or --events path that is invalid, or that would overwrite an input or the other."""
    input_paths = [
        options.recipe,
        *recipe_files,
        *expand_paths(options.inputs, [resolve_local_path(options.store)]),
    ]
    reserved_paths = {os.path.realpath(path): "an input" for path in input_paths}
    for option, path in (("--out", options.out), ("--events", options.events)):
        if path is None:
            continue
        detect_format(path)
        if os.path.isdir(path):
            raise InputError(f"{option} {path} is a directory. Specify a file.")
        if other := reserved_paths.get(os.path.realpath(path)):
            raise InputError(f"{option} {path} would replace {other}. Specify another file.")
        reserved_paths[os.path.realpath(path)] = f"the file of {option}"


def _report_failure(result: StepResult, run_id: str, options: argparse.Namespace) -> int:
    cancelled = result.status == Status.CANCELLED
    steps = {step["step_id"]: step["step_name"] for step in result.metadata["inner_steps"]}
    failure = next(iter(result.failures), None)
    error = (
        f"Step {steps[failure.step_id]!r} failed on {failure.item}: {failure.error}"
        if failure
        else "The run was cancelled."
    )
    if options.json:
        print_json({"run_id": run_id, "success": False, "error": error})
    print(escape_unprintable(f"artisan: {error}"), file=sys.stderr)
    if failure and not re.match(r"[a-z_]+: ", failure.error):  # No error code means a bug.
        for line in failure.traceback.splitlines()[-_TRACEBACK_LINES:]:
            print(escape_unprintable(f"  {line}"), file=sys.stderr)
    print("No file was written. `artisan status` shows the run.", file=sys.stderr)
    return 130 if cancelled else 1


def _print_funnel(funnel: Sequence[dict[str, Any]]) -> None:
    counts = ["rows_in", "rows_changed", "rows_added", "rows_dropped", "rows_out"]
    rows = []
    for step in funnel:
        reasons = [f"{code} {count:,}" for code, count in step["reasons"].items()]
        truncated_reasons = reasons[:_MAX_REASONS] + ["..."] * (len(reasons) > _MAX_REASONS)
        cache_status = "cached" if step["cached"] else "ran"
        rows.append(
            [step["step"], cache_status, *map(step.get, counts), ", ".join(truncated_reasons)]
        )
    print_table(["step", "work", *(name[5:] for name in counts), "dropped for"], rows)
