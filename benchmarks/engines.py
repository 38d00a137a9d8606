"""Time each Data-Juicer operator in a pipeline with two workers, and in a direct call.

    python -m benchmarks.engines $(python -m benchmarks.corpora gcide)
    python -m benchmarks.engines gcide.jsonl text_length_filter clean --repeats 5

Both timings cover a complete process that reads the file, whose rows need a `text` column. The
pipeline starts from an empty store, and stores the rows and their events. The direct call,
`juicer_direct.py`, writes nothing. `clean` chains four operators. Prints a Markdown table of medians.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from artisan_dagster.rows.operators import engines
from artisan_dagster.rows.operators.engines.environments import DATAJUICER, find_environment
from benchmarks.measurement import time_command

REFS = {
    operator.manifest.name.removeprefix("dj_"): operator.manifest.ref
    for operator in engines.load_operators()
    if operator.manifest.provider == DATAJUICER.provider
}
PARAMS = {
    "text_length_filter": {"min_len": 100, "max_len": 5000},
    "alphanumeric_filter": {"min_ratio": 0.55},
    "special_characters_filter": {"max_ratio": 0.45},
    "remove_long_words_mapper": {"max_len": 20},
    "replace_content_mapper": {"pattern": r"\[1913 Webster\]"},
}
CHAINS = {name: [name] for name in REFS} | {
    "clean": [
        "whitespace_normalization_mapper",
        "text_length_filter",
        "alphanumeric_filter",
        "document_deduplicator",
    ]
}

PIPELINE = """
import json, sys
from artisan_dagster import PipelineManager, RowTable, build_recipe

recipe = build_recipe({"content_columns": ["text"], "steps": json.loads(sys.argv[2])})
with PipelineManager.create("engines", "delta") as pipeline:
    result = pipeline.run(recipe, inputs=[sys.argv[1]], execution={"max_workers": 2})
    print(RowTable.of(result).num_rows)
"""


def measure_command(command: list[str | Path]) -> tuple[float, float, int]:
    """Return the wall seconds and CPU seconds of `command`, and the output row count it prints."""
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"CACHE_HOME": directory, "HF_HUB_OFFLINE": "1"}
        meter, stdout = time_command(command, cwd=directory, env=environment)
    return meter.seconds, meter.cpu_seconds, int(stdout)


def compare_timings(corpus: Path, name: str, repeats: int) -> str:
    chain = [(operator, PARAMS.get(operator, {})) for operator in CHAINS[name]]
    steps = [{"operator": REFS[operator], "params": params} for operator, params in chain]
    script = Path(__file__).with_name("juicer_direct.py")
    commands: list[list[str | Path]] = [
        [sys.executable, "-c", PIPELINE, corpus, json.dumps(steps)],
        [find_environment(DATAJUICER).python, "-I", script, corpus, json.dumps(chain)],
    ]
    runs = [list(map(measure_command, commands)) for _ in range(repeats)]
    row_counts = {rows for pair in runs for *_, rows in pair}
    if len(row_counts) > 1:
        sys.exit(f"{name}: the runs report different output row counts: {sorted(row_counts)}.")
    pipeline_runs, direct_runs = zip(*runs, strict=True)
    pipeline_seconds, pipeline_cpu, _ = map(statistics.median, zip(*pipeline_runs, strict=True))
    direct_seconds, direct_cpu, _ = map(statistics.median, zip(*direct_runs, strict=True))
    ratio = pipeline_seconds / direct_seconds
    wall_cells = f"{direct_seconds:.1f} | {pipeline_seconds:.1f} | {ratio:.2f}"
    cpu_cells = f"{direct_cpu:.1f} | {pipeline_cpu:.1f}"
    return f"| `{name}` | {row_counts.pop():,} | {wall_cells} | {cpu_cells} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("names", nargs="*", help="operators, without dj_ (default: all)")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.names) - CHAINS.keys():
        parser.error(f"{sorted(unknown)} are not among {list(CHAINS)}")
    print("| Operator | Rows out | Direct, s | Ours, s | Ratio | Direct, CPU s | Ours, CPU s |")
    print("|---" * 7 + "|")
    for name in args.names or CHAINS:
        print(compare_timings(args.corpus.absolute(), name, args.repeats), flush=True)


if __name__ == "__main__":
    main()
