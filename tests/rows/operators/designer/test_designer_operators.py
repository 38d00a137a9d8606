"""`dd_expression` and `dd_llm_text` on in-memory tables, using the real library."""

import json
import subprocess
import threading
from datetime import date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest
from engine_audit import audit_engine
from fake_models import OVERFLOW, build_answer_response, build_error_response

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.row_operator import resolve_operator_params
from artisan_dagster.rows.api.run_context import OperatorRuntime
from artisan_dagster.rows.operators import engines
from artisan_dagster.rows.operators.designer import operators
from artisan_dagster.rows.operators.engines import processes
from artisan_dagster.rows.operators.engines.catalogs import build_catalog, load_catalog
from artisan_dagster.rows.operators.engines.environments import DESIGNER, find_environment
from artisan_dagster.rows.registry.operator_registry import Registry
from artisan_dagster.rows.steps.model_session import open_model_proxy
from artisan_dagster.rows.table import keys
from artisan_dagster.rows.validation.invocation import apply_operator

slow = pytest.mark.slow
VERSION = "dd0.9.7-1"
EXPRESSION, LLM_TEXT = (Registry().get(f"{n}@{VERSION}") for n in ("dd_expression", "dd_llm_text"))
EDGE_CASE_TEXTS = [
    "1.50",
    "true",
    "null",
    "007",
    '"quoted"',
    '{"a": 1}',
    " two\r\nlines\n",
    "{{ 1 + 1 }}",
]
EDGE_CASE_TEXTS += ["<function f at 0x7f3a>", "<b>é\0</b> &amp; 🙂"]


def get_row_results(applied, table):
    """Return each input row's new value, or the reason code of its drop."""
    rows, events = applied.rows.to_pylist(), applied.events.to_pylist()
    results = {(row["_dw_row_key"], row["_dw_occurrence"]): row["out"] for row in rows}
    results |= {(event["row_key"], event["occurrence"]): event["reason_code"] for event in events}
    return [results[row["_dw_row_key"], row["_dw_occurrence"]] for row in table.to_pylist()]


def build_table(texts, **extra_columns):
    return keys.assign_identities(pa.table({"text": texts, **extra_columns}), ["text"])


def run_expression(expr, texts, dtype="str", seed=0, **extra_columns):
    table, params = (
        build_table(texts, **extra_columns),
        {"expr": expr, "dtype": dtype, "output_column": "out"},
    )
    applied = apply_operator(EXPRESSION, params, table, ["text"], OperatorRuntime(seed=seed))
    return get_row_results(applied, table)


def run_llm_text(model_server, texts, **params):
    table, params = build_table(texts), {"prompt": "{{ text }}", "output_column": "out", **params}
    with open_model_proxy(model_server.endpoint(), LLM_TEXT.manifest, params, table) as proxy:
        applied = apply_operator(LLM_TEXT, params, table, ["text"], OperatorRuntime(endpoint=proxy))
    return get_row_results(applied, table), applied.events


def test_the_nested_columns_are_listed_as_rejected_with_the_field():
    reasons = {entry.name: entry.reason for entry in engines.list_rejected_operators()}
    assert "'scores'" in reasons["dd_llm_judge"]
    assert "'output_format'" in reasons["dd_llm_structured"]
    assert "'validator_params'" in reasons["dd_validation"]


@slow
def test_the_checked_in_catalog_is_up_to_date():
    assert build_catalog(DESIGNER) == load_catalog(DESIGNER)


INVALID_TEMPLATES = {
    "{{ text": "syntax",
    " ": "not_empty",
    "{% set a = 1 %}{{ a }}": "no_set",
    "{% set a %}x{% endset %}{{ a }}": "no_set",
    "{% include 'a' %}": "no_include",
    "{% import 'a' as a %}": "no_import",
    "{% from 'a' import b %}": "no_import",
    "{% macro m() %}{% endmacro %}": "no_macro",
    "{% extends 'a' %}": "no_extends",
    "{% block a %}{% endblock %}": "no_block",
    "{% for a in text %}{% for b in a %}{{ b }}{% endfor %}{% endfor %}": "no_nested_loop",
    "{% for a in text recursive %}{{ a }}{% endfor %}": "no_recursive_loop",
    "{{ self }}": "no_self",
    "{{ _dw_row_key }}": "no_system_column",
    "{{ text }}" * 600: "max_nodes",
    "{{ text" + " | trim" * 8 + " }}": "max_depth",
    "{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}": "max_depth",
    "{% if text %}{{ text | join }}{% endif %}": "unknown_filter",
    "{{ text is shiny }}": "unknown_test",
}


@pytest.mark.parametrize(
    ("template", "rule"), INVALID_TEMPLATES.items(), ids=INVALID_TEMPLATES.values()
)
def test_a_rule_violation_is_reported_without_the_engine(template, rule):
    with pytest.raises(OperatorError, match=f"template_invalid: expr breaks the rule {rule}:"):
        resolve_operator_params(EXPRESSION, {"expr": template, "output_column": "out"})


def test_the_error_pointer_identifies_the_invalid_template():
    params = {"prompt": "{{ text }}", "system_prompt": "{{ self }}", "output_column": "out"}
    with pytest.raises(OperatorError) as raised:
        resolve_operator_params(LLM_TEXT, params)
    assert raised.value.details["errors"][0]["pointer"] == "/system_prompt"


@slow
@pytest.mark.parametrize(
    "template",
    [
        "{{ text }}" * 599,
        "{{ text" + " | trim" * 7 + " }}",
        "{% for word in text.split() %}{{ loop.index }}{{ word }}{% endfor %}{{ range(2) | list }}",
    ],
    ids=["max_nodes", "max_depth", "loop"],
)
def test_the_library_accepts_templates_at_the_catalog_limits(template):
    params = resolve_operator_params(EXPRESSION, {"expr": template, "output_column": "out"})
    EXPRESSION.check_columns(params, ["text"])
    EXPRESSION.check_columns(params, None)
    with pytest.raises(OperatorError, match=r"unknown_column.*Did you mean 'texts'"):
        EXPRESSION.check_columns(params, ["texts"])


@slow
def test_the_library_also_validates_a_template_that_passes_static_checks():
    params = {"expr": "{% for a in text %}{% endfor %}{{ a }}", "output_column": "out"}
    with pytest.raises(OperatorError, match=r"rule sandbox: Unknown variable.*'a'"):
        EXPRESSION.check_columns(resolve_operator_params(EXPRESSION, params), ["text"])


def test_template_validation_fails_without_the_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("ARTISAN_ENGINES_DIR", str(tmp_path))
    monkeypatch.delenv(DESIGNER.environment_variable, raising=False)
    with pytest.raises(OperatorError, match=r"designer_unavailable.*artisan engines install"):
        EXPRESSION.check_columns({"expr": "{{ text }}", "output_column": "out"}, ["text"])


@slow
def test_template_validation_fails_on_an_engine_timeout(monkeypatch):
    processes.stop_idle_processes(
        DESIGNER
    )  # A new process takes far longer than the timeout to start.
    monkeypatch.setattr(operators, "VALIDATION_TIMEOUT_SECONDS", 0.01)
    with pytest.raises(OperatorError, match=r"designer_unavailable.*did not respond"):
        EXPRESSION.check_columns({"expr": "{{ text }}", "output_column": "out"}, ["text"])


@slow
@pytest.mark.parametrize(
    ("name", "code"), [("text", "output_column_exists"), ("_dw_x", "reserved_column")]
)
def test_the_output_column_must_be_new(name, code):
    with pytest.raises(OperatorError, match=code):
        params = {"expr": "x", "output_column": name}
        apply_operator(EXPRESSION, params, build_table(["a"]), ["text"])


@slow
def test_text_round_trips_through_an_expression():
    assert run_expression("{{ text }}", EDGE_CASE_TEXTS) == EDGE_CASE_TEXTS
    nested = [{"tags": [text]} for text in EDGE_CASE_TEXTS]
    assert run_expression("{{ meta.tags[0] }}", EDGE_CASE_TEXTS, meta=nested) == EDGE_CASE_TEXTS


@slow
def test_each_row_succeeds_or_fails_independently():
    expr = "{% if text != 'skip' %}{{ 10 // count if count is not none else text }}{% endif %}"
    assert run_expression(
        expr, ["a", "a", "skip", "word", "7", None], "int", count=[5, 0, 1, *[None] * 3]
    ) == [
        2,
        "dd.render_error",
        "dd.empty_render",
        "dd.type_cast_error",
        7,
        "dd.empty_render",
    ]
    assert run_expression("{{ text }}", [" "], "float") == ["dd.empty_render"]
    assert run_expression("constant", ["a"]) == ["constant"]
    assert run_expression("{{ range }}", ["a"], range=["a column"]) == ["a column"]


@slow
@pytest.mark.parametrize("null", ["count", "meta.count", "meta['count']", "counts[0]"])
def test_a_null_behaves_the_same_at_any_nesting_depth(null):
    def render_value_and_null(expr):
        values = [2, None]
        extra_columns = {"meta": [{"count": n} for n in values], "counts": [[n] for n in values]}
        return run_expression(expr.replace("X", null), ["a", "b"], count=values, **extra_columns)

    assert render_value_and_null("<{{ X }}{{ 'a' ~ X }}{{ X | upper }}>") == ["<2a22>", "<a>"]
    assert render_value_and_null("{{ [X is none, X == none, X != none, X in [none], X] }}") == [
        "[False, False, True, False, 2]",
        "[True, True, False, True, None]",
    ]
    assert render_value_and_null("{{ X + 1 }}") == ["3", "dd.render_error"]


@slow
def test_a_null_in_a_loop_or_shadowing_a_global_renders_as_empty():
    expr = "{% for tag in tags %}<{{ tag | upper }}>{% endfor %}{{ range }}"
    assert run_expression(expr, ["a"], tags=[["x", None]], range=[None]) == ["<X><>"]


@slow
def test_jsonpath_accepts_objects_with_null_fields():
    meta = [{"a": "x", "b": None}]
    expr = "{{ meta | jsonpath('$.a') }}{{ meta | jsonpath('$.b') | first | upper }}"
    assert run_expression(expr, ["a"], meta=meta) == ["['x']"]


@slow
def test_a_decimal_keeps_its_digits_and_a_time_is_text():
    exact = ["1.50", "12345678901234567.89"]
    assert run_expression("{{ price }}", exact, price=list(map(Decimal, exact))) == exact
    assert run_expression("{{ price * 0.5 }}", ["a"], price=[Decimal("1.50")]) == ["0.75"]
    assert run_expression("{{ id + 1 }}", ["a"], id=[Decimal(10**20)]) == [str(10**20 + 1)]
    times = {"day": [date(2020, 1, 2)], "at": [datetime(2020, 1, 2, 3)], "took": [timedelta(1)]}
    results = run_expression("{{ day[:4] }} {{ at }} {{ took }}", ["a"], **times)
    assert results == ["2020 2020-01-02T03:00:00 86400.0"]


@slow
def test_a_forbidden_attribute_is_a_render_error():
    city = [{"pop": 7, "_id": "x"}]
    assert run_expression("Has {{ city.pop }}", ["a"], city=city) == ["dd.render_error"]
    assert run_expression("Is {{ text.__class__ }}", ["a"]) == ["dd.render_error"]
    assert run_expression("Has {{ city['pop'] }}{{ city._id }}", ["a"], city=city) == ["Has 7x"]


@slow
def test_a_system_prompt_render_error_drops_the_row(model_server):
    results, events = run_llm_text(
        model_server, [None], prompt="Hi", system_prompt="{{ text.upper() }}"
    )
    assert results == ["dd.render_error"] and not model_server.requests
    assert events["statistic_text"].to_pylist() == ["UndefinedError: text is null"]


@slow
def test_a_cast_never_returns_a_wrong_value():
    cast_error = "dd.type_cast_error"
    numbers = ["9007199254740993", "2.9", "1e30", "nan"]
    assert run_expression("{{ text }}", numbers, "int") == [
        9007199254740993,
        2,
        cast_error,
        cast_error,
    ]
    words = ["True", " false ", "0", "0.5", "yes"]
    assert run_expression("{{ text }}", words, "bool") == [True, False, False, True, cast_error]


@slow
@pytest.mark.parametrize(
    "expr",
    ["{{ text.upper }}", "{{ text | unique }}", "{{ 9 ** (9 ** 9) }}", "{{ text * 10 ** 9 }}"],
)
def test_a_memory_address_or_an_oversized_value_is_a_render_error(expr):
    assert run_expression(expr, ["a"]) == ["dd.render_error"]


@slow
def test_random_depends_only_on_the_row_and_the_seed():
    expr = "{{ range(10000) | random }} {{ lipsum(1, False, 3, 4) }}"
    texts = [f"row {number}" for number in range(20)]
    first = run_expression(expr, texts)
    assert len(set(first)) == 20
    processes.stop_idle_processes(DESIGNER)
    assert run_expression(expr, texts[:4:-1]) == first[:4:-1]
    assert run_expression(expr, texts, seed=1) != first


DIRECT_CALL_SCRIPT = """
import json, sys, pandas as pd, data_designer.config as dd
from data_designer.engine.column_generators.generators.expression import ExpressionColumnGenerator
texts, cases = json.load(sys.stdin)
for expr, dtype in cases:
    config = dd.ExpressionColumnConfig(name="out", expr=expr, dtype=dtype)
    output = ExpressionColumnGenerator(config, None).generate(pd.DataFrame({"text": texts}))
    print(json.dumps(output["out"].tolist()))
"""


@slow
def test_expressions_agree_with_the_library_called_directly(tmp_path):
    texts = ["The quick brown fox", "one", "", "Ünïcode and more words than the rest"]
    cases = [
        ("{{ text | title | truncate(12) }}", "str"),
        ("{{ text.split() | length }}", "int"),
        ("{{ 9 / (text | length) }}", "float"),
        ("{{ 'o' in text }}", "bool"),
    ]
    direct_output = subprocess.check_output(
        [find_environment(DESIGNER).python, "-c", DIRECT_CALL_SCRIPT],
        input=json.dumps([texts, cases]).encode(),
        env={"HOME": str(tmp_path), "NEMO_TELEMETRY_ENABLED": "false"},
    )
    actual = [run_expression(expr, texts, dtype) for expr, dtype in cases]
    kept = [[value for value in values if not str(value).startswith("dd.")] for values in actual]
    assert kept == [json.loads(line) for line in direct_output.splitlines()]


@slow
def test_replies_match_their_rows_despite_server_errors_and_reordering(model_server):
    last_request_received = threading.Event()

    def choose_response(prompt, attempt):
        if prompt == "slow":
            assert last_request_received.wait(60)
        if prompt == "row 29":
            last_request_received.set()
        return {
            ("limited", 1): build_error_response(429, Retry_After=0.2),
            ("flaky", 1): build_error_response(500),
            ("long", 1): OVERFLOW,
            ("silent", 1): build_answer_response("", "length"),
        }.get((prompt, attempt))

    model_server.script = choose_response
    texts = ["slow", "limited", "copy", "long", None, "flaky", "copy", "silent"]
    texts += [f"row {number}" for number in range(30)]
    results, events = run_llm_text(model_server, texts)
    drop_reasons = {
        "long": "dd.not_generated",
        None: "dd.empty_render",
        "silent": "dd.not_generated",
    }
    assert [value.partition(" #")[0] for value in results] == [
        drop_reasons.get(t, t) for t in texts
    ]
    assert results[2] != results[6] and model_server.answered.index("slow") > 8
    assert events["statistic_name"].to_pylist() == ["context_overflow", "prompt", "empty_reply"]
    assert len(model_server.requests) == len(texts) - 1 + 2


@slow
def test_a_batch_of_one_row(model_server):
    model_server.script = lambda prompt, attempt: OVERFLOW if prompt == "long" else None
    results = [run_llm_text(model_server, [text])[0] for text in ("only", "long", None)]
    assert results == [["only #1"], ["dd.not_generated"], ["dd.empty_render"]]


@slow
def test_text_round_trips_through_the_model(model_server):
    model_server.script = lambda prompt, attempt: build_answer_response(prompt)
    texts = [*EDGE_CASE_TEXTS, "```py\nif a<b: pass\n```\n\n<think>x</think>"]
    assert run_llm_text(model_server, texts, system_prompt="{{ text }}")[0] == texts
    sent = [[message["content"] for message in body["messages"]] for body in model_server.requests]
    assert sorted(sent) == sorted([text, text] for text in texts)


@slow
def test_params_reach_the_server_and_an_empty_system_prompt_is_omitted(model_server):
    system = "{% if text == 'b' %}{{ 1 / 0 }}{% endif %}"
    options = {"temperature": 0.0, "top_p": 0.9, "max_tokens": 20}
    results, _ = run_llm_text(model_server, ["a", "b"], system_prompt=system, **options)
    assert results == ["a #1", "dd.render_error"]
    messages = [{"role": "user", "content": "a"}]
    assert model_server.requests == [{"model": "tiny", "messages": messages, **options}]


@slow
def test_the_library_connects_only_to_the_model_proxy(model_server, tmp_path):
    with audit_engine(DESIGNER, tmp_path) as targets:
        assert run_llm_text(model_server, ["a"])[0] == ["a #1"]
    assert targets == {"127.0.0.1"}
