"""`artisan gc`."""

import argparse

from artisan_dagster.cli.printing import format_size, print_json
from artisan_dagster.core.errors import format_names
from artisan_dagster.store.gc import GcReport, gc
from artisan_dagster.store.recomputability import Reason

_DESCRIPTIONS = {
    Reason.INGESTED: "ingested, or created by a curator",
    Reason.UNCACHED: "outputs of uncacheable or uncached units",
    Reason.MODEL_OUTPUT: "outputs of steps that called a model",
    Reason.GENERATED: "outputs of steps with no inputs",
    Reason.NONDETERMINISTIC: "outputs of steps that returned different results for equal inputs",
    Reason.FILE_PARAM: "outputs of steps with a param that names a file, or may do so",
    Reason.INPUT_NOT_STORED: "outputs of steps with an input that the store does not hold",
    Reason.REFERENCED: "artifacts that a step or a config refers to by id",
    Reason.UNRECORDED: "outputs of killed or cancelled steps that no step lists",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--apply", action="store_true", help="remove what the preview shows")
    parser.add_argument(
        "--keep-runs",
        type=int,
        default=1,
        metavar="N",
        help="runs to keep of each pipeline and partition (default: 1)",
    )


def main(options: argparse.Namespace) -> int:
    report = gc(options.store, apply=options.apply, keep_runs=options.keep_runs)
    if options.json:
        print_json(report)
        return 0
    evict, delete = ("Evicted", "deleted") if report.applied else ("Would evict", "delete")
    print(
        f"{evict} the content of {report.artifacts:,} artifacts ({format_size(report.content_bytes)} before "
        f"compression), and {delete} {format_size(report.leftover_bytes)} of leftover files."
    )
    print(
        f"Runs kept: {len(report.kept_runs):,} ({len(report.live_runs):,} live). Lineage and metrics stay."
    )
    _print_retained(report)
    if report.shared_bytes:
        print(
            f"{format_size(report.shared_bytes)} stays, because another store uses the same files_root."
        )
    for entry in report.unreadable_stores:
        print(
            f"Cannot open the store that {entry} names. If it no longer exists, delete that file."
        )
    if report.deferred:
        print("A running step has outputs that nothing refers to yet, so content stays.")
    elif not report.applied and (report.content_bytes or report.leftover_bytes):
        print("Nothing was changed. Run again with --apply.")
    return 0


def _print_retained(report: GcReport) -> None:
    if not report.retained_artifacts:
        return
    print(
        f"Retained, because it cannot be recomputed: the content of {report.retained_artifacts:,} "
        f"artifacts ({format_size(report.retained_bytes)})."
    )
    for reason, size_bytes in report.retained_bytes_by_reason.items():
        print(f"  {format_size(size_bytes):>10}  {_DESCRIPTIONS[Reason(reason)]}")
    if report.retained_runs:
        print(
            f"To release it, use `artisan delete RUN...` on {format_names(report.retained_runs)}."
        )
    if Reason.UNRECORDED in report.retained_bytes_by_reason:
        print("To release the outputs that no step lists, use `artisan delete --unrecorded`.")
