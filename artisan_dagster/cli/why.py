"""`artisan why`."""

import argparse

from msgspec import to_builtins

from artisan_dagster.cli.options import ITEM_HELP, add_limit_option, add_run_option
from artisan_dagster.cli.printing import escape_unprintable, format_item_label, print_json
from artisan_dagster.cli.status import print_failure, print_text
from artisan_dagster.core.errors import InputError
from artisan_dagster.reports.item_outcomes import explain_item
from artisan_dagster.store.run_view import RunView


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "item",
        metavar="NAME",
        help=f"{ITEM_HELP}; or a row, as FILE:LINE, COLUMN=VALUE or KEY[#OCCURRENCE]",
    )
    parser.add_argument("--full", action="store_true", help="show complete tracebacks and logs")
    add_run_option(parser)
    add_limit_option(parser, "events", None)


def main(options: argparse.Namespace) -> int:
    view = RunView.open(options.store, options.run)
    try:
        all_events, logs = explain_item(view, options.item, options.full)
    except InputError:
        if not any("rows" in record.metadata for record in view.records.values()):
            raise
        from artisan_dagster.cli.why_row import explain_row

        return explain_row(view, options)
    events = to_builtins(all_events[: options.limit])
    omitted = len(all_events) - len(events)
    if options.json:
        print_json(
            {
                "run_id": view.run_id,
                "item": options.item,
                "events": events,
                "omitted": omitted,
                "logs": logs,
            }
        )
        return 0
    print(escape_unprintable(f"In the run {view.run_id}:"))
    if events and events[0]["ancestor"]:
        print(
            escape_unprintable(f"No filter evaluated {options.item!r} itself, only its ancestors:")
        )
    for event in events:
        name = format_item_label(event["name"], event["source"])
        step = f"step {event['step_number']} {event['step']!r}"
        if event["failure"]:
            print_failure(f"{name} failed in {step}", event["failure"], options.full)
            continue
        note = "" if event["checks"] else ", which records no criteria"
        if event["outcome"] == "kept" and not all(check["passed"] for check in event["checks"]):
            note = ", only because of passthrough_failures"
        print(escape_unprintable(f"{name} was {event['outcome']} by {step}{note}"))
        for check in event["checks"]:
            value = "missing or NaN" if check["value"] is None else repr(check["value"])
            source = f" (from step {check['metric_step']!r})" if check["metric_step"] else ""
            status = "passed" if check["passed"] else "FAILED"
            print(
                escape_unprintable(
                    f"  {status}  {check['criterion']}: its value is {value}{source}"
                )
            )
    if omitted:
        print(f"and {omitted:,} more")
    if not events:
        print(
            escape_unprintable(
                f"No filter evaluated {options.item!r} or its descendants, and none of them failed."
            )
        )
    for log in logs:
        print(
            escape_unprintable(
                f"Step {log.step!r} produced {format_item_label(log.name, log.source)}"
            )
        )
        print_text("log", log.log, options.full)
    return 0
