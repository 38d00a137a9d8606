"""A shard yields the same rows and artifact ids from the in-memory cache and from its file."""

import datetime as dt
import functools
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sample_row_operators import write_jsonl

from artisan_dagster import (
    OperatorManifest,
    OperatorResult,
    PipelineManager,
    RowOperator,
    RowTable,
    build_recipe,
)
from artisan_dagster.artifacts import recent_shards
from artisan_dagster.artifacts.shard_cache import ShardCache
from artisan_dagster.artifacts.shards import serialize_parquet
from artisan_dagster.rows.steps.drafts import draft_rows

STEPS = [
    {"operator": "length_band@1", "params": {"column": "text", "min_length": 30}},
    {"operator": "normalize_whitespace@1"},
    {"operator": "split@1"},
    {"operator": "normalize_whitespace@1", "params": {"collapse": "all"}},
    {"operator": "profile@1"},
    {"operator": "dedup_exact@1"},
]


def generate_rows():
    rng = random.Random(0)
    return [
        {
            "text": f" {rng.randrange(900)}  word" * rng.randrange(500),
            "chat": [{"role": "user", "content": f" turn  {n}"} for n in range(rng.randrange(3))],
            "score": rng.choice([None, rng.random()]),
            "meta": rng.choice(
                [None, {"tags": [None]}, {"tags": [], "mixed": rng.choice([1, "a"])}]
            ),
        }
        for _ in range(1500)
    ]


def write_parquet_file(path):
    extra_columns = {
        "time": dt.datetime(2024, 1, 2),
        "price": Decimal("1.50"),
        "meta": {"tags": [b"a"]},
    }
    table = pa.Table.from_pylist([row | extra_columns for row in generate_rows()])
    pq.write_table(table, path.with_suffix(".parquet"), row_group_size=700)
    return path.with_suffix(".parquet")


@pytest.mark.slow
@pytest.mark.parametrize(
    "write", [write_parquet_file, lambda path: write_jsonl(path, generate_rows())]
)
def test_ids_do_not_depend_on_cache_hits(tmp_path, monkeypatch, write):
    source, outputs, hits = write(tmp_path / "rows.jsonl"), [], []
    recipe = build_recipe({"content_columns": ["text", "chat"], "steps": STEPS})
    get_table = recent_shards.get_table

    def count_hits(content_hash):
        hits[-1] += (table := get_table(content_hash)) is not None
        return table

    monkeypatch.setattr(recent_shards, "get_table", count_hits)
    for max_bytes in (recent_shards.max_bytes, 0):
        monkeypatch.setattr(recent_shards, "max_bytes", max_bytes)
        hits.append(0)
        with PipelineManager.create("rows", tmp_path / str(max_bytes)) as pipeline:
            result = pipeline.run(recipe, [source])
        assert result.success and recent_shards.total_bytes == 0
        outputs.append(result.artifacts("rows").ids)
    assert outputs[0] == outputs[1] and hits[0] > 10 and hits[1] < 3


def test_shard_bytes_do_not_depend_on_chunking():
    table = pa.table({"text": [f"{n} " * 2000 for n in range(1000)]})
    chunked = pa.Table.from_batches(table.to_batches(max_chunksize=300))
    assert serialize_parquet(chunked) == serialize_parquet(table)


def test_a_column_has_the_same_type_from_cache_and_from_file(tmp_path):
    table = pa.Table.from_pylist([{"chat": row["chat"]} for row in generate_rows()])
    with recent_shards.enable_cache():
        shard = draft_rows(table, "rows", ["chat"], "parent", tmp_path / "rows.parquet")
        cached = shard.read()["chat"]
    stored = shard.read()["chat"]
    assert cached == stored and str(cached.type) == str(stored.type)


@functools.cache
def get_shared_buffer():
    return np.zeros(2, np.int64)


class BufferReusingMapper(RowOperator):
    manifest = OperatorManifest(name="reuse_buffer", version="1", kind="mapper")

    def run(self, batch, params, ctx):
        numbers = get_shared_buffer()
        numbers[:] = batch["id"]
        return OperatorResult(batch.append_column("copy", pa.array(numbers)))


def test_an_operator_may_reuse_one_buffer_for_every_shard(tmp_path):
    source = write_jsonl(tmp_path / "rows.jsonl", [{"id": n, "text": f"{n} "} for n in range(6)])
    steps = [{"operator": "reuse_buffer@1"}, {"operator": "normalize_whitespace@1"}]
    recipe = {"content_columns": ["text"], "shard_rows": 2, "steps": steps}
    with PipelineManager.create("rows", tmp_path / "delta", backend="in_process") as pipeline:
        result = pipeline.run(build_recipe(recipe, operators=[BufferReusingMapper()]), [source])
    assert RowTable.of(result).to_arrow()["copy"].to_pylist() == [*range(6)]


def test_the_oldest_shards_are_evicted_first():
    table = pa.table({"n": range(100)})
    cache = ShardCache(max_bytes=2 * table.get_total_buffer_size())
    cache.put_table("outside", table)
    with cache.enable_cache():
        for name in "abc":
            cache.put_table(name, table)
        assert list(map(cache.get_table, ["outside", *"abc"])) == [None, None, table, table]
    assert cache.get_table("c") is None
