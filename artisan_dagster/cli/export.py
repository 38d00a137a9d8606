"""`artisan export`."""

import argparse

from artisan_dagster.cli.options import add_run_option, parse_step
from artisan_dagster.cli.printing import escape_unprintable, print_json
from artisan_dagster.core.errors import InputError, format_count
from artisan_dagster.reports.exports import export_files, export_metrics


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kind",
        choices=["files", "metrics", "crate"],
        help="a step's files, a table of metrics, or the entire run as an RO-Crate",
    )
    parser.add_argument(
        "destination",
        metavar="PATH",
        help="a new or empty directory; for metrics, a .csv, .tsv or .parquet file",
    )
    parser.add_argument("--step", type=parse_step, help="a step number or name; required for files")
    parser.add_argument("--role", help="for files, only this output of the step")
    parser.add_argument("--license", help="for a crate, the URL or name of its licence")
    parser.add_argument(
        "--force", action="store_true", default=None, help="for metrics, replace a file that exists"
    )
    add_run_option(parser)


def main(options: argparse.Namespace) -> int:
    options_by_kind = {
        "files": ("step", "role"),
        "metrics": ("step", "force"),
        "crate": ("license",),
    }
    for name in ("step", "role", "license", "force"):
        if getattr(options, name) is not None and name not in options_by_kind[options.kind]:
            raise InputError(f"--{name} does not apply to `export {options.kind}`.")
    store, path, run = options.store, options.destination, options.run
    if options.kind == "files":
        if options.step is None:
            raise InputError("`export files` requires --step. `artisan status` lists the steps.")
        paths = export_files(store, options.step, path, role=options.role, pipeline_run_id=run)
        written, summary = {"files": paths}, format_count(len(paths), "file")
    elif options.kind == "metrics":
        rows = export_metrics(
            store, path, options.step, force=bool(options.force), pipeline_run_id=run
        )
        written, summary = {"rows": rows}, format_count(rows, "row")  # type: ignore[dict-item]
    else:
        from artisan_dagster.reports.crate import export_crate  # rocrate is slow to import.

        export_crate(store, path, license=options.license, pipeline_run_id=run)
        written, summary = {}, "an RO-Crate"
    if options.json:
        print_json({"path": path, **written})
    else:
        print(escape_unprintable(f"Wrote {summary} to {path}."))
    return 0
