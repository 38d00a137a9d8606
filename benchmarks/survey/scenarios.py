"""The survey's artifact scenarios. Each has a pipeline and an equivalent plain Python baseline."""

import os
import random
import subprocess
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import artisan_dagster as ad
from benchmarks.operations import THRESHOLD, compute_scores, double_values, make_csv

MIB = 1 << 20


@ad.operation
def generate_tables(count: int) -> Iterator[bytes]:
    return map(make_csv, range(count))


@ad.operation
def scale_table(table: Path) -> bytes:
    return double_values(table.read_bytes())


@ad.operation
def score_table(table: ad.DataArtifact) -> dict:
    return compute_scores(table.content)


@ad.operation
def mark_table(table: ad.DataArtifact, mark: int = 0) -> bytes:
    return append_mark(table.content, mark)


@ad.operation
def generate_variants(table: ad.DataArtifact) -> Iterator[bytes]:
    return (append_mark(table.content, mark) for mark in range(100))


@ad.operation(group_by="lineage")
def join_tables(left: ad.DataArtifact, right: ad.DataArtifact) -> bytes:
    return left.content + right.content


@ad.operation
def concatenate_tables(tables: list[ad.DataArtifact]) -> bytes:
    return b"".join(table.content for table in tables)


@ad.operation
def compute_many_metrics(table: Path) -> dict:
    mean = compute_scores(table.read_bytes())["mean"]
    return {f"key_{index}": mean * index for index in range(200)}


@ad.operation
def reverse_bytes(file: Path) -> bytes:
    return file.read_bytes()[::-1]


@ad.operation
def compute_checksum(file: Path) -> dict:
    return {"crc": zlib.crc32(file.read_bytes())}


@ad.operation
def sleep_for_item(file: Path) -> dict:
    time.sleep(seconds := float(file.read_text()))
    return {"seconds": seconds}


@ad.operation
def score_or_fail(table: Path) -> dict:
    if table.stem.endswith("3"):
        raise ValueError("Injected failure for one item in ten")
    return compute_scores(table.read_bytes())


@ad.operation
def count_bytes(file: Path) -> dict:
    return {
        "size": int(ad.run_command(ad.LocalEnvironmentSpec(), ["wc", "-c", file]).stdout.split()[0])
    }


class ScaleAndScore(ad.CompositeDefinition):
    name = "scale_and_score"

    class InputRole(StrEnum):
        table = "table"

    class OutputRole(StrEnum):
        metrics = "metrics"

    inputs = {"table": ad.InputSpec(artifact_type="data")}
    outputs = {"metrics": ad.OutputSpec(artifact_type="metric")}

    def compose(self, ctx: Any) -> None:
        scaled = ctx.run(scale_table, {"table": ctx.input("table")}).output("data")
        ctx.output("metrics", ctx.run(score_table, {"table": scaled}).output("metrics"))


def append_mark(content: bytes, mark: int) -> bytes:
    return content + b"%d,0\n" % mark


def build_filter_params(metric: str, value: float) -> dict[str, Any]:
    return {"criteria": [{"metric": metric, "operator": "gt", "value": value}]}


def ingest_inputs(pipeline: Any) -> Any:
    return pipeline.run(ad.IngestData, name="ingest", inputs=["in"]).output("data")


def list_input_files() -> list[Path]:
    return sorted(Path("in").iterdir())


def read_input_files() -> Iterator[bytes]:
    return map(Path.read_bytes, list_input_files())


@dataclass(frozen=True)
class Scenario:
    """A workload over the directory `in`. The step `result` must output what `run_baseline` returns."""

    size: int

    def write_inputs(self) -> None:
        for index in range(self.size):
            Path(f"in/item_{index:07}.csv").write_bytes(make_csv(index))

    def add_steps(self, pipeline: Any) -> None:
        raise NotImplementedError

    def run_baseline(self) -> list[Any]:
        raise NotImplementedError

    def read_result(self, store: Path) -> list[Any]:
        from artisan_dagster.store.run_view import RunView

        view = RunView.open(store, None)
        ids = view.get_artifact_ids(view.get_outputs(view.get_step("result")).values())
        artifacts = ad.ArtifactStore(store).get_artifacts(ids)
        return [a.values if a.artifact_type == "metric" else a.content for a in artifacts]


class Screen(Scenario):
    def add_steps(self, pipeline):
        scaled = pipeline.run(scale_table, ingest_inputs(pipeline)).output("data")
        pipeline.run(score_table, scaled)
        pipeline.run(ad.Filter, scaled, build_filter_params("mean", THRESHOLD), name="result")

    def run_baseline(self):
        return [
            table
            for table in map(double_values, read_input_files())
            if compute_scores(table)["mean"] > THRESHOLD
        ]


class Composite(Scenario):
    def add_steps(self, pipeline):
        pipeline.run(ScaleAndScore, ingest_inputs(pipeline), name="result")

    def run_baseline(self):
        return [compute_scores(double_values(table)) for table in read_input_files()]


class ManyKeys(Scenario):
    def add_steps(self, pipeline):
        pipeline.run(compute_many_metrics, tables := ingest_inputs(pipeline))
        pipeline.run(ad.Filter, tables, build_filter_params("key_100", 50), name="result")

    def run_baseline(self):
        return [
            file.read_bytes()
            for file in list_input_files()
            if compute_many_metrics(file)["key_100"] > 50
        ]


class Chain(Scenario):
    """`size` steps over 100 items."""

    def write_inputs(self):
        Scenario(100).write_inputs()

    def add_steps(self, pipeline):
        tables = ingest_inputs(pipeline)
        for mark in range(self.size):
            tables = pipeline.run(mark_table, tables, {"mark": mark}).output("data")
        pipeline.run(score_table, tables)
        pipeline.run(ad.Filter, tables, build_filter_params("peak", 0.9), name="result")

    def run_baseline(self):
        tables = list(read_input_files())
        for mark in range(self.size):
            tables = [append_mark(table, mark) for table in tables]
        return [table for table in tables if compute_scores(table)["peak"] > 0.9]


class FanOut(Scenario):
    def add_steps(self, pipeline):
        pipeline.run(generate_variants, ingest_inputs(pipeline), name="result")

    def run_baseline(self):
        return [append_mark(table, mark) for table in read_input_files() for mark in range(100)]


class Pairing(Scenario):
    def write_inputs(self):
        pass

    def add_steps(self, pipeline):
        tables = pipeline.run(generate_tables, params={"count": self.size}).output("data")
        marked = pipeline.run(mark_table, tables).output("data")
        pipeline.run(join_tables, {"left": tables, "right": marked}, name="result")

    def run_baseline(self):
        tables = dict(enumerate(generate_tables(self.size)))
        marked = {key: append_mark(table, 0) for key, table in tables.items()}
        return [table + marked[key] for key, table in tables.items()]


class Aggregate(Scenario):
    def add_steps(self, pipeline):
        tables = ingest_inputs(pipeline)
        merged = pipeline.run(ad.Merge, [tables, tables]).output("merged")
        pipeline.run(concatenate_tables, merged, name="result")

    def run_baseline(self):
        return [b"".join(read_input_files())]


class Mebibytes(Scenario):
    """`size` files of `file_size_mib` MiB."""

    file_size_mib = 1

    def write_inputs(self):
        for index in range(self.size):
            Path(f"in/{index:04}.bin").write_bytes(
                random.Random(index).randbytes(self.file_size_mib * MIB)
            )

    def add_steps(self, pipeline):
        pipeline.run(
            compute_checksum,
            pipeline.run(reverse_bytes, ingest_inputs(pipeline)).output("data"),
            name="result",
        )

    def run_baseline(self):
        Path("inverted").mkdir()
        for file in list_input_files():
            Path("inverted", file.name).write_bytes(reverse_bytes(file))
        return [compute_checksum(Path("inverted", file.name)) for file in list_input_files()]


class HundredMebibytes(Mebibytes):
    file_size_mib = 100


class Straggler(Scenario):
    """Items that sleep 5 ms, and an early one that sleeps half as long as all the others together."""

    def write_inputs(self):
        for index in range(self.size):
            seconds = 0.005 * (self.size / 2 if index == self.size // 10 else 1)
            Path(f"in/{index:07}.txt").write_text(str(seconds))

    def add_steps(self, pipeline):
        pipeline.run(sleep_for_item, ingest_inputs(pipeline), name="result")

    def run_baseline(self):
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            return list(threads.map(sleep_for_item, list_input_files()))


class Failures(Scenario):
    def add_steps(self, pipeline):
        pipeline.run(score_or_fail, ingest_inputs(pipeline), name="result")

    def run_baseline(self):
        return [score_or_fail(file) for file in list_input_files() if not file.stem.endswith("3")]


class Tool(Scenario):
    def add_steps(self, pipeline):
        pipeline.run(count_bytes, ingest_inputs(pipeline), name="result")

    def run_baseline(self):
        outputs = (subprocess.check_output(["wc", "-c", file]) for file in list_input_files())
        return [{"size": int(text.split()[0])} for text in outputs]


class History(Screen):
    """100 items, and a store with `size` earlier runs, each of one uncached step."""

    def write_inputs(self):
        Scenario(100).write_inputs()
        for index in range(self.size):
            with ad.PipelineManager.create("earlier", "store", backend="in_process") as pipeline:
                pipeline.run(generate_tables, params={"count": 1}, name=f"make_{index}")
