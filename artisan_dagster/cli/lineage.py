"""`artisan lineage`."""

import argparse
import json

from artisan_dagster.cli.options import ITEM_HELP, add_limit_option, add_run_option, parse_step
from artisan_dagster.cli.printing import escape_unprintable, print_json
from artisan_dagster.reports.tracing import Trace, trace_lineage
from artisan_dagster.store.run_view import RunView


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("item", metavar="NAME_OR_ID", help=ITEM_HELP)
    parser.add_argument(
        "--forward", action="store_true", help="show descendants instead of ancestors"
    )
    parser.add_argument(
        "--step", type=parse_step, help="the step that output it, if the name is ambiguous"
    )
    add_run_option(parser)
    add_limit_option(parser, "parents or children of each artifact")


def _print_tree(lineage: Trace) -> None:
    arrow = "-> " if lineage.direction == "forward" else "<- "
    seen: set[str] = set()
    pending: list[tuple[int, str | int]] = [(0, lineage.omitted)]
    pending += [(0, root) for root in reversed(lineage.roots)]
    while pending:
        depth, entry = pending.pop()
        prefix = "   " * (depth - 1) + arrow if depth else ""
        if isinstance(entry, int):
            if entry:
                print(f"{prefix}and {entry:,} more; --limit 0 shows all")
            continue
        node = lineage.artifacts[entry]
        origin = f"file {node.path}" if node.path else f"step {node.step or 'of another run'}"
        repeat_note = ", as above" if entry in seen and node.next else ""
        print(
            escape_unprintable(
                f"{prefix}{node.name}  [{node.artifact_type} {entry[:12]}]  {origin}{repeat_note}"
            )
        )
        if entry not in seen:
            seen.add(entry)
            pending += [(depth + 1, node.omitted), *((depth + 1, n) for n in reversed(node.next))]


def main(options: argparse.Namespace) -> int:
    view = RunView.open(options.store, options.run, options.step)
    lineage = trace_lineage(
        view, options.item, step=options.step, forward=options.forward, limit=options.limit
    )
    if options.json:
        print_json(lineage)
        return 0
    _print_tree(lineage)
    print("\n" + escape_unprintable(f"Steps of the run {view.run_id}:"))
    for config in lineage.steps:
        lines = [f"{config['step_number']} {config['step']}: operation {config['operation']}"]
        lines += [
            f"  {k} = {json.dumps(v, ensure_ascii=False)}" for k, v in config["params"].items()
        ]
        # Methods and nested classes have separate fingerprint labels. Print only the outer class.
        user_labels = {
            label.partition(" (")[0] for label in config["code"] if not label.startswith("library ")
        }
        outer_labels = sorted(
            label
            for label in user_labels
            if not any(label.startswith(f"{o}.") for o in user_labels)
        )
        lines.append(
            f"  code {config['code_version'][:12]}"
            + (f": {', '.join(outer_labels)}" if outer_labels else "")
        )
        print(*(f"  {escape_unprintable(line)}" for line in lines), sep="\n")
    return 0
