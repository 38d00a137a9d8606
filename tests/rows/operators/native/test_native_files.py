"""The native operators on real files: mixed-type JSON values, and a full recipe at two shard sizes."""

import json
import random

import pyarrow as pa
import pytest
from native_operators import NATIVE_OPERATORS, compute_statistic, generate_text, run_operator

from artisan_dagster.cli.main import main
from artisan_dagster.rows.files.reading import read_rows
from artisan_dagster.rows.files.writing import write_rows

PARTS = [{"type": "text", "text": " hi "}, {"type": "image_url", "image_url": " u "}]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def import_rows(tmp_path):
    return lambda rows: pa.concat_tables(
        p.rows for p in read_rows(write_jsonl(tmp_path / "in.jsonl", rows))
    )


@pytest.fixture
def export_texts(tmp_path):
    def write_and_read_texts(result):
        rows, path = result.applied.rows.select(["text"]), tmp_path / "out.jsonl"
        write_rows([rows], rows.schema, path)
        return [json.loads(line)["text"] for line in path.read_text().splitlines()]

    return write_and_read_texts


def test_mixed_values_are_decoded_to_their_json_types(import_rows):
    rows = import_rows(
        [{"text": "42"}, {"text": PARTS}, {"text": None}, {"id": 1}, {"text": None}, {"text": "[a"}]
    )
    assert compute_statistic("length_band", rows) == [2, 4, None, None, None, 2]
    assert run_operator("empty_content", rows).kept == [0, 1, 5]
    assert not run_operator("dedup_exact", rows).events
    assert run_operator(
        "metadata_value_filter", rows, column="text", values=["42"], match_null=True
    ).kept == [1, 5]


def test_an_edit_keeps_the_type_of_a_mixed_value(import_rows, export_texts):
    def build_chats(*contents):
        return [[{"role": "user", "content": content}] for content in contents]

    rows = import_rows(
        {"text": turns} for turns in build_chats(PARTS, " 42 ", "7", 7, "true ", " a")
    )
    result = run_operator("normalize_whitespace", rows)
    assert export_texts(result) == build_chats(
        [{**PARTS[0], "text": "hi"}, PARTS[1]], "42", "7", 7, "true", "a"
    )
    assert {index: e["statistic_value"] for index, e in result.events.items()} == {
        0: 2,
        1: 2,
        4: 1,
        5: 1,
    }


@pytest.mark.parametrize(("old", "new"), [("7", PARTS), (PARTS, "7")])
def test_the_normaliser_keeps_the_type_of_a_mixed_value(import_rows, export_texts, old, new):
    turns = [{"from": "human", "value": v} for v in (old, "8")]
    turns += [{"role": "user", "content": v} for v in (new, "9")]
    rows = import_rows(
        [*({"text": [turn]} for turn in turns), {"text": [{"from": "gpt", "value": None}]}]
    )
    assert export_texts(run_operator("normaliser", rows)) == [
        [{"role": "user", "content": v}] for v in (old, "8", new, "9")
    ]


@pytest.mark.slow
def test_a_recipe_of_every_operator_is_independent_of_shard_size(tmp_path):
    rng = random.Random(0)
    texts = [generate_text(rng, rng.randrange(2, 90)) for _ in range(100)]
    texts += [*texts[:10], *(f" {text} more" for text in texts[:30]), "", "a b " * 20, "? ! ."]
    turns = [[{"from": "human", "value": text}] for text in texts]
    rows = [{"chat": chat, "label": rng.randrange(4)} for chat in [*turns, turns[0] * 2]]
    params = {
        "length_band": {"max_length": 550},
        "regex_filter": {"pattern": "w777"},
        "metadata_value_filter": {"column": "label", "values": ["0"]},
        "decontaminate": {"benchmark": str(write_jsonl(tmp_path / "eval.jsonl", rows[50:60]))},
        "sample": {"fraction": 0.9},
        "label_balancer": {"label_column": "label"},
    }
    steps = [{"operator": f"{name}@1", "params": params.get(name, {})} for name in NATIVE_OPERATORS]
    source, results = write_jsonl(tmp_path / "in.jsonl", rows), []
    for size in (50, 1000):
        recipe, out, events = (
            tmp_path / f"{size}{suffix}" for suffix in (".json", ".jsonl", "e.jsonl")
        )
        recipe.write_text(
            json.dumps({"content_columns": ["chat"], "shard_rows": size, "steps": steps})
        )
        command = [
            "curate",
            recipe,
            source,
            "--out",
            out,
            "--events",
            events,
            "--store",
            tmp_path / f"store{size}",
        ]
        assert main(list(map(str, command))) == 0
        event_summaries = [
            (e["kind"], e["row_key"], e["occurrence"], e["reason_code"])
            for e in map(json.loads, events.read_text().splitlines())
        ]
        results.append((out.read_text(), event_summaries))
    assert results[0] == results[1]
    codes = {code for *_, code in results[0][1]}
    assert {
        "benchmark_overlap",
        "exact_duplicate",
        "near_duplicate_minhash",
        "split_assigned",
    } <= codes
