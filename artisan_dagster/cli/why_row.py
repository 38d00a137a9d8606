"""`artisan why`, for a row."""

import argparse
import json
from typing import Any

from artisan_dagster.cli.printing import escape_unprintable, print_json
from artisan_dagster.reports.row_outcomes import trace_rows
from artisan_dagster.store.run_view import RunView

_DEFAULT_ROW_LIMIT = 100


def explain_row(view: RunView, options: argparse.Namespace) -> int:
    histories, omitted = trace_rows(view, options.item, options.limit or _DEFAULT_ROW_LIMIT)
    if options.json:
        print_json(
            {"run_id": view.run_id, "item": options.item, "rows": histories, "omitted": omitted}
        )
        return 0
    print(escape_unprintable(f"In the run {view.run_id}:"))
    outcome_templates = {
        "kept": "is in the output of {!r}",
        "dropped": "was dropped by {!r}",
        "unfinished": "reached {!r}, and the next step failed",
    }
    for history in histories:
        name = " ".join(
            filter(
                None, [_format_row_identity(history.row_key, history.occurrence), history.source]
            )
        )
        print(
            escape_unprintable(
                f"Row {name} {outcome_templates[history.outcome].format(history.last_step)}"
            )
        )
        if history.excerpt:
            print(escape_unprintable(f"  it began as: {history.excerpt}"))
        for event in history.events:
            print(escape_unprintable(f"  {_format_event(event)}"))
    if omitted:
        print(f"and {omitted:,} more rows; --limit N shows more")
    return 0


def _format_row_identity(key: str, occurrence: int) -> str:
    return f"{key[:12]}#{occurrence}"


def _format_event(event: dict[str, Any]) -> str:
    kind = f"put in {event['split']!r}" if event["split"] else event["kind"]
    details = []
    values = [f"{event['statistic_value']:g}"] if event["statistic_value"] is not None else []
    values += [repr(event["statistic_text"])] if event["statistic_text"] is not None else []
    if values:
        details.append(f"{event['statistic_name']} = {', '.join(values)}")
    if event["threshold"]:
        threshold = json.loads(event["threshold"])
        details.append(
            " ".join(filter(None, ["threshold", threshold["comparator"], str(threshold["value"])]))
        )
    if event["kind"] == "changed":
        details.append(f"now {_format_row_identity(event['new_row_key'], event['new_occurrence'])}")
    if event["related_row_key"]:
        relation = "from" if event["kind"] == "added" else "see"
        related_identity = _format_row_identity(
            event["related_row_key"], event["related_occurrence"]
        )
        details.append(f"{relation} {related_identity} {event['related']}")
    summary = f"{kind} by {event['step']} ({event['operator']}), {event['reason_code']}: {event['reason']}"
    return f"{summary} [{'; '.join(details)}]" if details else summary
