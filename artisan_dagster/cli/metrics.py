"""`artisan metrics`."""

import argparse

import polars as pl

from artisan_dagster.cli.options import add_limit_option, add_run_option, parse_step
from artisan_dagster.cli.printing import print_json, print_table
from artisan_dagster.core.errors import InputError, format_choices
from artisan_dagster.reports.inspection import build_metrics_table
from artisan_dagster.store.run_view import RunView

_DEFAULT_ROW_LIMIT = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "step",
        nargs="?",
        type=parse_step,
        metavar="STEP",
        help="a step number or name (default: all)",
    )
    parser.add_argument("--sort", metavar="KEY", help="order the rows by this column")
    parser.add_argument("--descending", action="store_true", help="with --sort, the highest first")
    add_run_option(parser)
    add_limit_option(parser, "rows", _DEFAULT_ROW_LIMIT)
    # `...` means that --limit was omitted: the default is then _ROWS for text, and no limit for JSON.
    parser.set_defaults(limit=...)


def main(options: argparse.Namespace) -> int:
    view = RunView.open(options.store, options.run, options.step)
    table = build_metrics_table(view, options.step)
    if options.sort:
        if options.sort not in table.columns:
            raise InputError(
                f"There is no column {options.sort!r}. {format_choices(options.sort, table.columns)}"
            )
        key = table[options.sort]
        key = key.fill_nan(None) if key.dtype == pl.Float64 else key
        table = table[key.arg_sort(descending=options.descending, nulls_last=True)]
    limit = (
        (None if options.json else _DEFAULT_ROW_LIMIT) if options.limit is ... else options.limit
    )
    page = table[:limit]
    if options.json:
        print_json(page.to_dicts())
    elif table.is_empty():
        print(
            f"The run {view.run_id} has no metrics{'' if options.step is None else ' in that step'}."
        )
    else:
        page = page.drop("artifact_id").with_columns(pl.selectors.float().round_sig_figs(6))
        print_table(page.columns, page.rows())
        if omitted_count := table.height - page.height:
            print(f"and {omitted_count:,} more; --limit 0 shows all")
    return 0
