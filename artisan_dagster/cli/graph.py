"""`artisan graph`."""

import argparse

from artisan_dagster.cli.options import add_run_option
from artisan_dagster.cli.printing import escape_unprintable, print_json
from artisan_dagster.reports.drawing import FORMATS, write_graph
from artisan_dagster.reports.graphs import MAX_ARTIFACTS, build_macro_drawing, build_micro_drawing
from artisan_dagster.store.run_view import RunView


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = ", ".join(FORMATS)
    parser.add_argument("-o", "--output", metavar="FILE", help=f"{formats} (default: print DOT)")
    parser.add_argument("--force", action="store_true", help="replace a file that exists")
    parser.add_argument("--artifacts", action="store_true", help="draw artifacts instead of steps")
    parser.add_argument("--focus", metavar="NAME_OR_ID", help="draw one artifact's lineage")
    parser.add_argument(
        "--max-artifacts",
        type=int,
        default=MAX_ARTIFACTS,
        metavar="N",
        help=f"the maximum number of artifacts to draw; the rest are counted (default: {MAX_ARTIFACTS})",
    )
    add_run_option(parser)


def main(options: argparse.Namespace) -> int:
    view = RunView.open(options.store, options.run)
    if options.artifacts or options.focus:
        drawing = build_micro_drawing(view, None, options.focus, options.max_artifacts)
    else:
        drawing = build_macro_drawing(view)
    path = (
        write_graph(drawing.to_digraph(), options.output, None, options.force)
        if options.output
        else None
    )
    if options.json:
        nodes = [
            {"id": key, "kind": kind, "lines": lines}
            for key, (kind, lines) in drawing.nodes.items()
        ]
        print_json({"nodes": nodes, "edges": list(drawing.edges), "path": path})
    else:
        print(escape_unprintable(f"Wrote {path}.") if path else drawing.to_digraph().source)
    return 0
