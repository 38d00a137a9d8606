"""Behaviour at scale: tables of many large files, and units that create many files."""

import os
import random
import sys
import time
from itertools import product
from types import ModuleType

import pytest
from sample_operations import OverItems, draft_item, get_counts, get_names

from artisan_dagster import ArtifactResult, DataArtifact, operation
from artisan_dagster.storage import key_index
from artisan_dagster.store.commit_batch import CommitBatch
from artisan_dagster.store.store import Store


def generate_records(numbers):
    """Yield records, of which 8,000 fill a large file in both `contents` and `artifacts`."""
    for number in numbers:
        noise = random.Random(number).randbytes(200)
        yield DataArtifact.draft(noise, f"{noise.hex()}.bin").to_record()


@pytest.mark.slow
def test_large_commits_add_no_row_twice_and_are_all_read(delta_root, read_table, monkeypatch):
    monkeypatch.setattr(key_index, "_MAX_KEYS", 20_000)  # The first file's keys are evicted.
    first_store, second_store = Store.create(delta_root), Store.create(delta_root)
    all_records = list(generate_records(range(32_000)))
    for store, end in (
        (first_store, 8_000),
        (second_store, 16_000),
        (first_store, 24_000),
        (first_store, 32_000),
    ):
        store.commit(CommitBatch(records=all_records[:end]))
    first_store.commit(CommitBatch(records=all_records[::4_000]))

    assert len(list(delta_root.glob("artifacts/*.parquet"))) == 4
    assert read_table("artifacts").height == read_table("contents").height == len(all_records)
    queries = (all_records[::-1], all_records[-1:], all_records[:1], all_records[7_999:16_001])
    for store, expected in product((first_store, Store(delta_root)), queries):
        actual = store.catalog.iter_records(
            [record.artifact_id for record in expected], strict=True
        )
        assert [record.content for record in actual] == [record.content for record in expected]


class CreateManyFiles(OverItems):
    """Create many files, and name the output after the number of unit directories that exist."""

    name = "create_many_files"

    def execute(self, inputs):
        directory = inputs.execute_dir
        (directory / "deep").mkdir()
        os.mkfifo(directory / "pipe")
        (first := directory / "deep" / "first").touch()
        for number in range(21_000):
            os.link(first, directory / f"n{number:05d}")
        return sum(path.is_dir() for path in directory.parents[1].iterdir())

    def postprocess(self, inputs):
        files = [path.name for path in inputs.file_outputs]
        assert files == ["first", *(f"n{number:05d}" for number in range(21_000))]
        return ArtifactResult(artifacts={"data": [draft_item(f"{inputs.memory_outputs} tree", 0)]})


@pytest.mark.slow
def test_a_units_files_are_deleted_before_the_next_unit(pipeline, ingest):
    result = pipeline.run(CreateManyFiles, ingest(pipeline, a=1, b=2), execution={"max_workers": 1})
    assert get_counts(result) == (2, 0, 0)
    assert get_names(result) == ["1 tree", "1 tree"]


@pytest.mark.slow
def test_the_last_units_files_are_deleted_when_the_script_ends(run_python, write_items, tmp_path):
    script = """
import artisan_dagster as ad, test_large_steps
with ad.PipelineManager.create("test", "delta", working_root="work") as pipeline:
    files = pipeline.run(ad.IngestData, inputs=["items/a.csv"])
    print(pipeline.run(test_large_steps.CreateManyFiles, files.output("data")).success)
"""
    write_items(a=1)
    assert run_python("-c", script) == "True"
    assert not any((tmp_path / "work").iterdir())


@pytest.mark.slow
def test_a_worker_that_loads_a_large_model_is_kept(pipeline, ingest):
    @operation
    def load_model(data: DataArtifact) -> dict:
        if "large_model" not in sys.modules:
            sys.modules["large_model"] = ModuleType("large_model")
            sys.modules["large_model"].weights = b"x" * 400_000_000
        time.sleep(1.1)  # loky checks a worker's memory use once a second.
        return {"pid": os.getpid()}

    result = pipeline.run(load_model, ingest(pipeline), execution={"max_workers": 1})
    assert result.succeeded_count == 3
    assert len({metric.values["pid"] for metric in result.artifacts("metrics")}) == 1
