"""Data-Juicer's operators. Those marked `slow` run the real library, in its environment."""

import json
import random
import subprocess
import sys

import pyarrow as pa
import pytest
from doc_examples import ROOT, run_examples
from engine_audit import audit_engine
from juicer_contract import CASES, OPERATORS, SNAPSHOT_PATH, TEXTS, apply_to_texts, summarize_events

from artisan_dagster import RowTable, build_recipe
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.row_operator import resolve_operator_params
from artisan_dagster.rows.operators.engines.catalogs import build_catalog, load_catalog
from artisan_dagster.rows.operators.engines.environments import DATAJUICER, find_environment
from artisan_dagster.rows.operators.engines.processes import call_adapter
from artisan_dagster.rows.registry.operator_registry import Registry
from artisan_dagster.rows.validation.invocation import apply_operator, compute_threshold_statistics

DIRECT_CALL_SCRIPT = ROOT / "benchmarks/juicer_direct.py"
FILTERS = [name for name, operator in OPERATORS.items() if operator.manifest.thresholds]


def test_operators_are_listed_and_validated_without_the_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("ARTISAN_ENGINES_DIR", str(tmp_path))
    monkeypatch.delenv(DATAJUICER.environment_variable, raising=False)
    operator = Registry().get("dj_text_length_filter@dj1.6.5-1")
    assert resolve_operator_params(operator, {}) == {"column": "text", "min_len": 10}
    assert load_catalog(DATAJUICER)["version"] == DATAJUICER.version
    with pytest.raises(
        OperatorError, match=r"^worker_unavailable.*artisan engines install datajuicer"
    ):
        apply_operator(operator, {}, pa.table({"text": ["a"]}), ["text"])


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("text_length_filter", {"min_lenn": 1}, "Did you mean 'min_len'"),
        ("text_length_filter", {"max_len": 5}, "10 is above max_len"),
        ("words_num_filter", {"tokenization": True}, "no such param"),
        ("remove_repeat_sentences_mapper", {"tokenizer": "lambda text: []"}, "no such param"),
        ("remove_table_text_mapper", {"min_col": 9, "max_col": 3}, "9 is above max_col"),
        ("replace_content_mapper", {}, "required"),
        ("clean_html_mapper", {"column": "_dw_split"}, "column_protected"),
    ],
)
def test_params_that_the_library_would_ignore_or_misuse_are_rejected(name, params, message):
    with pytest.raises(OperatorError, match=message):
        resolve_operator_params(OPERATORS[name], params)


def test_the_snapshot_has_an_event_for_every_case():
    recorded = json.loads(SNAPSHOT_PATH.read_text())
    assert recorded.keys() == CASES.keys()
    assert {name for name, _ in CASES.values()} == OPERATORS.keys()
    assert all(any("=None" not in line for line in lines) for lines in recorded.values())


@pytest.mark.slow
def test_the_checked_in_catalog_is_up_to_date():
    assert build_catalog(DATAJUICER) == load_catalog(DATAJUICER)


@pytest.mark.slow
def test_a_param_missing_from_the_allowlist_fails_the_catalog_build():
    entry = {"description": "", "params": {"min_len": "", "mx_len": ""}}
    operators = {"text_length_filter": entry, "remove_header_mapper": {"description": ""}}
    allowlist = {"revision": 1, "operators": operators}
    with pytest.raises(OperatorError, match=r"\['max_len', 'mx_len'\].*\['drop_no_head'\]"):
        call_adapter(DATAJUICER, "describe_operators", arguments={"allowlist": allowlist})


@pytest.mark.slow
@pytest.mark.parametrize("label", CASES)
def test_each_operator_matches_its_snapshot(label):
    assert summarize_events(*CASES[label]) == json.loads(SNAPSHOT_PATH.read_text())[label]
    assert "data_juicer" not in sys.modules


@pytest.fixture(scope="module")
def corpus():
    """`TEXTS` and seeded concatenations of their substrings, many of them exactly at a threshold."""
    texts, rng = [text for text in TEXTS if text is not None], random.Random(0)

    def pick_substring():
        text = rng.choice(texts)
        return text[rng.choice([0, rng.randint(0, len(text))]) :][: rng.choice([2, 4, 10, 99])]

    return texts + [
        "".join(pick_substring() for _ in range(rng.randint(1, 4))) for _ in range(1500)
    ]


@pytest.fixture(scope="module")
def direct_call_rows(corpus, tmp_path_factory):
    """The rows that the library returns when imported normally, with its defaults and keep decisions."""
    home = tmp_path_factory.mktemp("direct")
    (home / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in corpus))
    python, jobs = find_environment(DATAJUICER).python, json.dumps(list(CASES.values()))
    stdout = subprocess.check_output(
        [python, "-I", DIRECT_CALL_SCRIPT, home / "rows.jsonl", jobs, "--rows"],
        env={"HOME": str(home), "HF_HUB_OFFLINE": "1"},
    )
    return dict(zip(CASES, map(json.loads, stdout.splitlines()), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("label", CASES)
def test_each_operator_returns_the_same_rows_as_a_direct_call(label, corpus, direct_call_rows):
    applied = apply_to_texts(*CASES[label], corpus)
    actual = zip(applied.positions.tolist(), applied.rows["text"].to_pylist(), strict=True)
    assert list(map(list, actual)) == direct_call_rows[label]


@pytest.mark.slow
@pytest.mark.parametrize("name", FILTERS)
def test_statistics_predict_which_rows_a_filter_keeps(name):
    low, high = OPERATORS[name].manifest.thresholds
    [values] = compute_threshold_statistics(
        OPERATORS[name], {}, pa.table({"text": TEXTS}), ["text"]
    ).values()
    bounds = sorted({value for value in values.tolist() if value > 0})[1:3]
    kept = apply_to_texts(
        name, {low.param: bounds[0], high.param: bounds[1]}, TEXTS
    ).positions.tolist()
    assert kept == [index for index, value in enumerate(values) if value in bounds]


@pytest.mark.slow
def test_a_drop_event_identifies_a_survivor_in_another_batch():
    applied = apply_to_texts("document_deduplicator", {}, [*map(str, range(10_050)), " 7", "7"])
    assert applied.positions.tolist() == list(range(10_050))
    assert (
        applied.events["related_row_key"].to_pylist()
        == [applied.rows["_dw_row_key"][7].as_py()] * 2
    )
    assert applied.events["related_occurrence"].to_pylist() == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kept_count"),
    [("text_length_filter", 0), ("document_deduplicator", 2), ("clean_html_mapper", 2)],
)
def test_an_all_null_column_and_an_empty_table_are_handled(name, kept_count):
    assert apply_to_texts(name, {}, [None, None]).rows["text"].to_pylist() == [None] * kept_count
    assert apply_to_texts(name, {}, pa.array([], pa.string())).counts["rows_out"] == 0


@pytest.mark.slow
def test_a_mapper_edits_only_the_specified_column():
    table = pa.table({"text": ["<b>a</b>"], "a.note": ["<b>b</b>"], "n": [1]})
    operator = OPERATORS["clean_html_mapper"]
    rows = apply_operator(operator, {"column": "a.note"}, table, ["text"]).rows
    assert rows.select(table.column_names).to_pylist() == [
        {"text": "<b>a</b>", "a.note": "b", "n": 1}
    ]
    with pytest.raises(OperatorError, match="column_not_text"):
        apply_operator(operator, {"column": "n"}, table, ["text"])


@pytest.mark.slow
def test_an_invalid_pattern_is_reported_at_validation_and_at_run_time():
    operator = OPERATORS["replace_content_mapper"]
    operator.check_columns(resolve_operator_params(operator, {"pattern": r"\p{Han}"}), None)
    with pytest.raises(OperatorError, match=r"^params_invalid: pattern.*missing \)"):
        operator.check_columns(resolve_operator_params(operator, {"pattern": "("}), None)
    with pytest.raises(OperatorError, match=r"^datajuicer_failed.*pattern.*missing \)"):
        apply_to_texts("replace_content_mapper", {"pattern": "("}, ["a"])


@pytest.mark.slow
def test_the_library_cannot_install_missing_packages():
    arguments = {
        "name": "words_num_filter",
        "params": {"tokenization": True},
        "statistic": "num_words",
    }
    with pytest.raises(OperatorError, match="does not load or install"):
        call_adapter(
            DATAJUICER, "compute_statistic", pa.table({"text": ["a"]}), arguments, timeout=60
        )


@pytest.mark.slow
def test_no_operator_opens_a_connection_or_spawns_a_process(tmp_path):
    with audit_engine(DATAJUICER, tmp_path) as targets:
        actual = {label: summarize_events(*case) for label, case in CASES.items()}
    assert actual == json.loads(SNAPSHOT_PATH.read_text())
    assert targets == set()


@pytest.mark.slow
def test_the_docs_example_runs(tmp_path):
    run_examples(ROOT / "docs/engines.md", "python engine", tmp_path)


def build_cleaning_recipe(min_len=10):
    steps = [
        ("whitespace_normalization_mapper", {}),
        ("text_length_filter", {"min_len": min_len}),
        ("document_deduplicator", {}),
    ]
    step_specs = [
        {"operator": OPERATORS[name].manifest.ref, "params": params} for name, params in steps
    ]
    return build_recipe({"content_columns": ["text"], "shard_rows": 7, "steps": step_specs})


@pytest.fixture
def rows_file(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in [*TEXTS, TEXTS[0]]))
    return path


@pytest.mark.slow
def test_a_recipe_runs_in_workers_and_only_changed_steps_rerun(new_pipeline, rows_file):
    def run_recipe(execution=None, **params):
        pipeline = new_pipeline()
        pipeline.expand(build_cleaning_recipe(**params), inputs=[rows_file], execution=execution)
        return list(pipeline)

    first = run_recipe({"timeout_seconds": 120})  # A timeout forces worker processes.
    table = RowTable.of(first[-1])
    assert [step["reasons"] for step in table.funnel()][2:] == [
        {"dj.text_length_filter": 7},
        {"dj.document_deduplicator": 3},
    ]
    assert table.num_rows == len(TEXTS) + 1 - 10
    apply_to_texts(
        "clean_html_mapper", {}, ["A running engine process must not affect the cache key."]
    )
    assert [result.executed_count for result in run_recipe()] == [0, 0, 0, 0]
    assert [bool(result.executed_count) for result in run_recipe(min_len=5)] == [
        False,
        False,
        True,
        True,
    ]


def test_a_missing_engine_error_includes_the_install_command(
    pipeline, rows_file, monkeypatch, tmp_path
):
    monkeypatch.setenv("ARTISAN_ENGINES_DIR", str(tmp_path))
    monkeypatch.delenv(DATAJUICER.environment_variable, raising=False)
    with pytest.raises(OperatorError, match="artisan engines install datajuicer"):
        pipeline.run(build_cleaning_recipe(), inputs=[rows_file])
