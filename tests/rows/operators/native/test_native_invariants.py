"""Invariants that every native operator satisfies."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from doc_examples import ROOT
from native_operators import (
    NATIVE_OPERATORS,
    build_chat,
    generate_edge_case_texts,
    generate_text,
    run_operator,
)

from artisan_dagster.rows.operators.native import characters
from artisan_dagster.rows.validation.invocation import apply_operator

DOCS_PAGE = ROOT / "docs/native-operators.md"
PARAMS = {
    "length_band": {"unit": "words", "min_length": 3},
    "alnum_ratio": {"min_ratio": 0.4},
    "ngram_repetition": {"n": 1, "max_ratio": 0.1},
    "regex_filter": {"pattern": "cat"},
    "metadata_value_filter": {"column": "label", "values": ["1"]},
    "turn_count_band": {"column": "chat", "min_turns": 2},
    "normaliser": {"chat_columns": ["chat"], "roles": ["assistant=model"]},
    "sample": {"fraction": 0.5},
    "label_balancer": {"label_column": "label"},
    "split": {"stratify_by": "label"},
    "leakage_check": {"split_column": "label"},
}
for_each_operator = pytest.mark.parametrize("name", NATIVE_OPERATORS)


@pytest.fixture(scope="module")
def rows():
    rng = random.Random(0)
    long_texts = [generate_text(rng, 60) for _ in range(10)]
    texts = [
        *generate_edge_case_texts(60)[:-6],
        *long_texts,
        *long_texts[:3],
        *(f"{text} more" for text in long_texts),
        None,
    ]
    return pa.table(
        {
            "text": texts,
            "label": rng.choices([0, 0, 0, 1, 2, None], k=len(texts)),
            "chat": [build_chat(*"abc"[: rng.randrange(4)]) for _ in texts],
        }
    )


@pytest.fixture
def params(name, rows, tmp_path):
    (tmp_path / "eval.txt").write_text(rows["text"][65].as_py())
    return (
        {"benchmark": str(tmp_path / "eval.txt")}
        if name == "decontaminate"
        else PARAMS.get(name, {})
    )


def to_comparable(applied):
    return applied.rows.to_pylist(), applied.events.to_pylist(), applied.report


@for_each_operator
def test_results_are_independent_of_batch_and_block_size(name, rows, params, monkeypatch):
    expected = run_operator(name, rows, **params).applied
    assert expected.events.num_rows or expected.report
    assert to_comparable(run_operator(name, rows, batch_rows=7, **params).applied) == to_comparable(
        expected
    )
    monkeypatch.setattr(characters, "BLOCK_BYTES", 100)
    assert to_comparable(
        run_operator(name, rows, batch_rows=33, **params).applied
    ) == to_comparable(expected)


@for_each_operator
def test_threads_can_share_an_operator(name, rows, params):
    def apply_from(start):
        return to_comparable(
            apply_operator(NATIVE_OPERATORS[name], params, rows.slice(start), ["text"])
        )

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(apply_from, range(3))) == list(map(apply_from, range(3)))


@for_each_operator
def test_empty_input_and_all_null_columns(name, rows, params):
    assert run_operator(name, rows.slice(0, 0), **params).kept == []
    nulls = {
        "text": [None] * 2,
        "chat": [None] * 2,
        "label": [0, 1] if name == "leakage_check" else [None] * 2,
    }
    result = run_operator(name, nulls, **params)
    needs_text = (
        "empty_content",
        "length_band",
        "alnum_ratio",
        "ngram_repetition",
        "turn_count_band",
    )
    assert len(result.kept) == (0 if name in needs_text else 1 if name == "sample" else 2)


def format_params_table(schema):
    lines = ["| Param | Type | Default | Meaning |", "|---|---|---|---|"]
    for name, declared in schema["properties"].items():
        type_text = (
            ", ".join(f"`{value}`" for value in declared.get("enum", ())) or declared["type"]
        )
        type_text = f"list of {declared['items']['type']}s" if type_text == "array" else type_text
        if "maximum" in declared:
            type_text += f", {declared['minimum']} to {declared['maximum']}"
        default = f"`{json.dumps(declared['default'])}`" if "default" in declared else ""
        default = "required" if name in schema.get("required", ()) else default
        lines.append(f"| `{name}` | {type_text} | {default} | {declared['description']} |")
    return "\n".join(lines)


@for_each_operator
def test_the_docs_list_each_operators_params(name):
    manifest = NATIVE_OPERATORS[name].manifest
    assert all(declared["title"] for declared in manifest.params_schema["properties"].values())
    section = re.search(rf"^### {name}\n(.*?)(?=^##|\Z)", DOCS_PAGE.read_text(), re.M | re.S)
    table = format_params_table(manifest.params_schema)
    assert section and f"\n{table}\n\n" in section[1] + "\n", f"The section needs:\n{table}"
