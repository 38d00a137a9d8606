"""Time `artisan curate` and datatrove as complete processes, and validate both results.

    python -m benchmarks.rows                         every case, one run per package
    python -m benchmarks.rows clean minhash --ours 5  two cases, with the median of five runs
    python -m benchmarks.rows clean-10x --peer 0      this package only

The first run builds the corpora, and installs the peer under PEERS_DIR. The exit status is 1 if a
run fails or returns an incorrect result.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from statistics import median

from benchmarks import cleaning
from benchmarks.corpora import Row, compute_jaccard, get_corpus_path, read_jsonl
from benchmarks.measurement import ROOT, cache_bytecode, format_markdown_table, time_command

THRESHOLD = 0.8
STEPS = {"clean": cleaning.STEPS, "minhash": [{"operator": "dedup_minhash@1"}]}
SIMILARITY_BANDS = (0, 0.6, 0.7, 0.8, 0.85, 0.9, 1)


@dataclass(frozen=True)
class Case:
    job: str
    corpus: str


CASES = {
    "clean": Case("clean", "gcide"),
    "minhash": Case("minhash", "gcide"),
    "clean-short": Case("clean", "freedict"),
    "minhash-short": Case("minhash", "freedict"),
    "clean-10x": Case("clean", "tenfold"),
    "minhash-10x": Case("minhash", "tenfold"),
    "recall": Case("minhash", "planted"),
}


@dataclass(frozen=True)
class RunResult:
    seconds: float
    megabytes: float
    kept_indices: set[int]


def check_result(condition: bool, message: str) -> None:
    if not condition:
        sys.exit(f"Incorrect result: {message}.")


def ensure_peer_python() -> Path:
    venv = Path(os.environ.get("PEERS_DIR") or Path(tempfile.gettempdir(), "peers"), "datatrove")
    if not (venv / "ready").exists():
        requirements = ROOT / "benchmarks/datatrove-requirements.txt"
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        install = [
            venv / "bin/pip",
            "install",
            "--quiet",
            "--no-deps",
            "--requirement",
            requirements,
        ]
        subprocess.run(install, check=True, stdout=sys.stderr)
        (venv / "ready").touch()
    return venv / "bin/python"


def measure_command(command: list[str | Path]) -> tuple[float, float]:
    os.sync()  # Flush the previous run's writes, so that they do not slow this one.
    meter, _ = time_command(command)
    return meter.seconds, meter.peak_rss_bytes / 1e6


class Comparison:
    """One job on one corpus. `expected_texts` maps each text that may be kept to its first row index."""

    def __init__(self, case: Case) -> None:
        self.job, self.path = case.job, get_corpus_path(case.corpus)
        self.texts = [row["text"] for row in read_jsonl(self.path)]
        if self.job == "clean":
            self.texts = list(map(cleaning.normalize_whitespace, self.texts))
        first_indices = {text: index for index, text in reversed([*enumerate(self.texts)])}
        self.expected_texts = {
            text: index
            for text, index in first_indices.items()
            if self.job != "clean" or cleaning.passes_filters(text)
        }

    def run_artisan_dagster(self, directory: Path) -> RunResult:
        recipe, out, events = (
            directory / name for name in ("recipe.json", "out.jsonl", "events.parquet")
        )
        recipe.write_text(json.dumps({"content_columns": ["text"], "steps": STEPS[self.job]}))
        command = [Path(sys.executable).with_name("artisan"), "curate", recipe, self.path]
        command += ["--store", directory / "store"]
        run = RunResult(
            *measure_command([*command, "--out", out]), self._validate_rows(read_jsonl(out))
        )
        time_command([*command, "--events", events])  # Export the events that the timed run stored.
        self._validate_events(events, run.kept_indices)
        return run

    def run_datatrove(self, directory: Path) -> RunResult:
        cores = len(os.sched_getaffinity(0))
        (shards := directory / "shards").mkdir()
        with self.path.open("rb") as lines:
            for index in range(cores):
                part = islice(lines, -(-len(self.texts) // cores))
                (shards / f"{index:03}.jsonl").write_bytes(b"".join(part))
        command = [
            ensure_peer_python(),
            "-m",
            "benchmarks.datatrove_peer",
            self.job,
            shards,
            directory,
        ]
        measurements = measure_command(command)
        kept = (row for file in (directory / "kept").iterdir() for row in read_jsonl(file))
        return RunResult(*measurements, self._validate_rows(kept))

    def _validate_rows(self, rows: Iterable[Row]) -> set[int]:
        """Validate the output `rows`, and return the first input row index of each text."""
        kept = [self.expected_texts.get(row["text"], -1) for row in rows]
        check_result(-1 not in kept, "a text was kept that should have been changed or dropped")
        check_result(len({*kept}) == len(kept), "exact duplicates were kept")
        if self.job == "clean":
            check_result(
                len(kept) == len(self.expected_texts),
                f"{len(kept):,} texts were kept; expected {len(self.expected_texts):,}",
            )
        return set(kept)

    def _validate_events(self, path: Path, kept: set[int]) -> None:
        """Check that each dropped row has an event, and each duplicate matches a kept row."""
        import polars as pl
        import pyarrow as pa

        from artisan_dagster.rows.table.keys import compute_row_keys

        drops = pl.read_parquet(path).filter(kind="dropped")
        check_result(
            drops.height == len(self.texts) - len(kept), "drop event count != dropped row count"
        )
        if self.job == "minhash":
            keys = compute_row_keys(
                pa.table({"text": pa.array(self.texts, pa.large_string())}), ["text"]
            ).to_list()
            texts, kept_keys = (
                dict(zip(keys, self.texts, strict=True)),
                {keys[index] for index in kept},
            )
            for key, survivor in drops.select("row_key", "related_row_key").unique().rows():
                check_result(survivor in kept_keys, f"the survivor of {key} was not kept")
                is_similar = (
                    key == survivor or compute_jaccard(texts[key], texts[survivor]) >= THRESHOLD
                )
                check_result(is_similar, f"{key} is not a near-duplicate of {survivor}")

    def tabulate_recall(self, runs: dict[str, list[RunResult]]) -> list[list[str]]:
        """Tabulate, by similarity band, the planted pairs of which a package kept at most one row."""
        pairs = [
            (row["text"], self.texts[row["original"]])
            for row in read_jsonl(self.path)
            if "original" in row
        ]
        similarities = [compute_jaccard(*pair) for pair in pairs]
        kept_texts = {
            package: {self.texts[index] for index in results[0].kept_indices}
            for package, results in runs.items()
            if results
        }
        table = [["Jaccard", "Planted pairs", *(f"{package} found" for package in kept_texts)]]
        for low, high in [*pairwise(SIMILARITY_BANDS), (THRESHOLD, 1)]:
            band = [
                pair for pair, value in zip(pairs, similarities, strict=True) if low <= value < high
            ]
            detected_counts = (
                sum(not {*pair} <= texts for pair in band) for texts in kept_texts.values()
            )
            cells = (f"{count:,} ({count / max(len(band), 1):.1%})" for count in detected_counts)
            table.append([f"{low} to {high}", f"{len(band):,}", *cells])
        others = set(self.expected_texts).difference(*pairs)
        removed_counts = (f"{len(others - texts):,}" for texts in kept_texts.values())
        return [*table, ["Other texts removed", "", *removed_counts]]


def measure_case(
    comparison: Comparison, package_run_count: int, peer_run_count: int
) -> dict[str, list[RunResult]]:
    """Interleave the runs, so that drift in machine speed affects both packages equally."""
    runs: dict[str, list[RunResult]] = {"Peer": [], "Ours": []}
    for iteration in range(max(package_run_count, peer_run_count)):
        for package, count, run in (
            ("Peer", peer_run_count, comparison.run_datatrove),
            ("Ours", package_run_count, comparison.run_artisan_dagster),
        ):
            if iteration < count:
                with tempfile.TemporaryDirectory() as directory:
                    runs[package].append(run(Path(directory)))
                print(
                    f"{package} {comparison.job} {comparison.path.stem}: {runs[package][-1].seconds:.2f} s",
                    file=sys.stderr,
                )
    return runs


def format_cells(runs: dict[str, list[RunResult]]) -> list[str]:
    seconds = {
        package: median(run.seconds for run in results)
        for package, results in runs.items()
        if results
    }
    summaries = [
        f"{seconds[package]:.2f} s, {median(run.megabytes for run in results):,.0f} MB, "
        f"keeps {len(results[0].kept_indices):,}"
        if results
        else ""
        for package, results in runs.items()
    ]
    speedup = f"{seconds['Peer'] / seconds['Ours']:.1f}x" if len(seconds) == 2 else ""
    return [*summaries, speedup]


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.rows",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    for package in ("ours", "peer"):
        parser.add_argument(f"--{package}", type=int, default=1, metavar="RUNS")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}; choose from {', '.join(CASES)}")

    cache_bytecode()
    tables = [[["Job", "Corpus", "Rows", "Peer", "Ours", "Speedup"]]]
    try:
        for case in map(CASES.__getitem__, args.cases or CASES):
            comparison = Comparison(case)
            runs = measure_case(comparison, args.ours, args.peer)
            tables[0].append(
                [case.job, case.corpus, f"{len(comparison.texts):,}", *format_cells(runs)]
            )
            if case.corpus == "planted":
                tables.append(comparison.tabulate_recall(runs))
    finally:
        print(*map(format_markdown_table, tables), sep="\n\n")


if __name__ == "__main__":
    main()
