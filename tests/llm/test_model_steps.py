"""Steps that call a model: cache keys, request reuse, and confinement of the API key."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import dagster as dg
import polars as pl
import psutil
import pytest
from asking_operator import build_ask_recipe, write_corpus
from fake_models import (
    KEY,
    KEY_VARIABLE,
    OVERFLOW,
    ModelServer,
    build_answer_response,
    build_error_response,
    find_files_with_key,
)
from polling import wait_until
from repository import build_python_path

from artisan_dagster import OperatorError, RowTable, build_definitions, model_requests, plan

LLM_TEXT = {
    "operator": "dd_llm_text@dd0.9.7-1",
    "params": {"prompt": "{{ text }}", "output_column": "reply"},
}
TEXTS = ["copy", "a", "b", "c", "copy", "d", "last"]
each_operator = pytest.mark.parametrize(
    "step",
    ["ask@1", pytest.param(LLM_TEXT, marks=pytest.mark.slow)],
    ids=["user_defined", "designer"],
)


@pytest.fixture
def run(new_pipeline, model_server, tmp_path):
    def run_recipe(step="ask@1", texts=TEXTS, settings=None, **options):
        endpoints = {"generation": model_server.settings(**settings or {})}
        pipeline = new_pipeline(endpoints=endpoints, working_root=tmp_path / "work", **options)
        return pipeline.run(build_ask_recipe(step), inputs=[write_corpus(tmp_path, texts)])

    return run_recipe


def get_replies(result):
    assert result.success, result.failures
    return RowTable.of(result).to_polars()["reply"].to_list()


@pytest.mark.slow
def test_the_model_is_in_the_cache_key_and_the_secret_is_not(run, model_server, monkeypatch):
    first = get_replies(run())
    assert [reply.partition(" #")[0] for reply in first] == TEXTS and first[0] != first[4]

    model_server.key = "a-rotated-key"
    monkeypatch.setenv("ROTATED", model_server.key)
    again = run(settings={"api_key_env": "ROTATED", "max_parallel": 2})
    assert (again.executed_count, get_replies(again)) == (0, first)

    other = run(settings={"api_key_env": "ROTATED", "model": "tiny-2"})
    assert not set(get_replies(other)) & set(first)
    assert "endpoint model 'tiny' -> 'tiny-2'" in " ".join(other.reasons)


@pytest.mark.slow
def test_the_address_the_revision_and_the_extra_body_are_in_the_cache_key(run):
    changes = [{}, {"extra_body": {"seed": 1}}, {"revision": "a"}, {"revision": "b"}]
    answers = [get_replies(run(texts=["a"], settings=change)) for change in changes]
    assert answers == [["a #1"], ["a #2"], ["a #3"], ["a #4"]]
    with ModelServer() as other:
        other.script = lambda prompt, attempt: build_answer_response("moved")
        assert get_replies(run(texts=["a"], settings=other.settings())) == ["moved"]
        assert get_replies(run(texts=["a"], settings=other.settings(revision="a"))) == ["a #3"]


@pytest.mark.slow
def test_only_a_new_row_is_requested_unless_skip_cache_is_set(run, model_server):
    first = get_replies(run())
    assert get_replies(run(texts=["new", *TEXTS])) == ["new #8", *first]
    new_replies = get_replies(run(skip_cache=True))
    assert not set(new_replies) & set(first)
    assert get_replies(run(texts=["new", *TEXTS, "more"]))[1:-1] == new_replies


def test_a_dataset_scope_operator_requests_only_new_rows(run):
    first = get_replies(run("ask_all@1"))
    assert get_replies(run("ask_all@1", [*TEXTS, "copy"])) == [*first, "copy #8"]


@each_operator
def test_an_endpoint_error_fails_the_step_and_the_rerun_reuses_replies(
    step, run, model_server, delta_root, tmp_path, capfd
):
    preserve = {"preserve_staging": True, "preserve_working": True}
    model_server.key = "another"
    bad_key = run(step, **preserve)
    model_server.key = KEY
    unknown = run(step, settings={"model": "absent"}, **preserve)
    model_server.script = lambda prompt, attempt: (
        build_error_response(500, f"Down. You sent {KEY}", retry_after_ms=20)
        if prompt == "d"
        else None
    )
    outage = run(step, **preserve)
    codes = ["endpoint_unauthorized", "endpoint_rejected", "endpoint_unavailable"]
    for result, code in zip([bad_key, unknown, outage], codes, strict=True):
        assert not result.success and code in result.failures[0].error
    assert "[key]" in bad_key.failures[0].error and len(model_server.answered) == 5

    model_server.script = lambda prompt, attempt: None
    result = run(step, **preserve)
    assert [reply.partition(" #")[0] for reply in get_replies(result)] == TEXTS
    assert sorted(model_server.answered) == sorted(TEXTS)

    log = model_requests(delta_root, replies=True)
    assert set(log.filter(outcome="failed")["status"]) == {401, 404, 500}
    assert log.filter(outcome="reused").height == 2 and log["completion_tokens"].sum() == 3 * 7
    rows = RowTable.of(result).to_polars()
    answered = log.filter(outcome="answered").join(
        rows, left_on=["row_key", "occurrence"], right_on=["_dw_row_key", "_dw_occurrence"]
    )
    logged_text = answered["reply"].str.json_path_match("$.choices[0].message.content")
    assert answered.height == len(TEXTS) and logged_text.equals(answered["reply_right"])
    assert set(log["step_id"]) <= set(pl.read_delta(str(delta_root / "steps"))["step_id"])
    assert not find_files_with_key(tmp_path) and KEY not in "".join(capfd.readouterr())


def test_the_key_search_detects_a_key_in_a_table(new_pipeline, tmp_path, delta_root):
    new_pipeline().run(
        build_ask_recipe("dedup_exact@1"), inputs=[write_corpus(tmp_path, [KEY * 9])]
    )
    assert find_files_with_key(delta_root)


def test_a_role_without_an_endpoint_is_rejected_before_any_step(
    new_pipeline, model_server, tmp_path
):
    pipeline = new_pipeline(endpoints={"judge": model_server.settings()})
    with pytest.raises(OperatorError, match=r"endpoint_unconfigured.*'generation'"):
        pipeline.run(build_ask_recipe(), inputs=[write_corpus(tmp_path, TEXTS)])
    assert pl.read_delta(str(pipeline.config.delta_root / "executions")).is_empty()


def test_a_cached_step_and_a_plan_need_no_key(run, model_server, monkeypatch, tmp_path, delta_root):
    first = get_replies(run())
    monkeypatch.delenv(KEY_VARIABLE)
    assert get_replies(run()) == first

    def run_recipe(pipeline):
        pipeline.expand(build_ask_recipe(), inputs=[tmp_path / "corpus.jsonl"])

    for model, will_run in (("tiny", 0), ("tiny-2", 3)):
        endpoints = {"generation": model_server.endpoint(model=model)}
        assert plan(run_recipe, delta_root, endpoints=endpoints)[-1].will_run == will_run
    assert len(model_server.requests) == len(TEXTS)


def test_max_parallel_bounds_a_steps_requests(run, model_server):
    in_flight, concurrency = set(), []

    def script(prompt, attempt):
        in_flight.add(prompt)
        concurrency.append(len(in_flight))
        time.sleep(0.2)
        in_flight.remove(prompt)

    model_server.script = script
    get_replies(run(texts=list("abcdef"), settings={"max_parallel": 2}))
    assert max(concurrency) == 2


def test_a_dagster_launch_can_change_the_model(model_server, tmp_path, delta_root, monkeypatch):
    corpus = write_corpus(tmp_path, ["a"])
    monkeypatch.setenv("LLM_URL", model_server.base_url)

    def first(pipeline):
        pipeline.run(build_ask_recipe(), inputs=[corpus])

    def second(pipeline):
        first(pipeline)

    endpoints = {"generation": model_server.settings(base_url=dg.EnvVar("LLM_URL"))}
    definitions = build_definitions(first, second, delta_root=delta_root, endpoints=endpoints)
    dg.Definitions.validate_loadable(definitions)
    assert definitions.resolve_job_def("first").execute_in_process().success
    changed = {"first_endpoints": {"config": {"generation": model_server.settings(model="tiny-2")}}}
    assert definitions.resolve_job_def("second").execute_in_process({"resources": changed}).success
    assert [body["model"] for body in model_server.requests] == ["tiny", "tiny-2"]


SCRIPT = """
from artisan_dagster import PipelineManager, build_recipe
with PipelineManager.create("recipe", "delta", endpoints="endpoints.json") as pipeline:
    pipeline.run(build_recipe("recipe.json"), inputs=["corpus.jsonl"], execution={"max_workers": 2})
"""


@pytest.mark.slow
def test_no_completed_request_is_resent_after_sigkill_of_two_workers(
    model_server, tmp_path, delta_root
):
    texts = [f"row {number}" for number in range(39)] + ["long"]
    write_corpus(tmp_path, texts)
    recipe = {"content_columns": ["text"], "shard_rows": 20, "steps": [LLM_TEXT]}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    (tmp_path / "endpoints.json").write_text(json.dumps({"generation": model_server.settings()}))
    blocked, killed = {"row 3", "row 25"}, threading.Event()

    def script(prompt, attempt):
        if prompt in blocked and not killed.is_set():
            return killed.wait(120) and build_error_response(500)
        return OVERFLOW if prompt == "long" else None

    model_server.script = script
    (tmp_path / "temp").mkdir()
    variables = {
        "PYTHONPATH": build_python_path(__file__),
        "TMPDIR": str(tmp_path / "temp"),
    }
    options = {"cwd": tmp_path, "env": os.environ | variables}
    with open(tmp_path / "first.log", "wb") as log:
        command = [sys.executable, "-c", SCRIPT]
        first = psutil.Popen(command, stdout=log, stderr=log, **options)

    def are_requests_logged():
        assert first.poll() is None
        return any(delta_root.rglob("*.jsonl")) and model_requests(delta_root).height >= 38

    try:
        wait_until(are_requests_logged, timeout=120, interval=0.1)
        descendants = first.children(recursive=True)
        engines = [
            process
            for process in descendants
            if any(part.endswith("engines/host.py") for part in process.cmdline())
        ]
        assert len(engines) == 2
        assert not any(KEY in str(process.environ()) for process in engines)
        assert not any(KEY in str(process.cmdline()) for process in descendants)
    finally:
        for process in [first, *first.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        first.wait()
        killed.set()
    assert not find_files_with_key(tmp_path)

    command = "curate recipe.json corpus.jsonl --endpoints endpoints.json --store delta --out o.csv"
    second = subprocess.run(
        [sys.executable, "-m", "artisan_dagster.cli", *command.split()],
        capture_output=True,
        text=True,
        **options,
    )
    assert second.returncode == 0, second.stderr
    assert "dd.not_generated 1" in second.stdout and KEY not in second.stdout + second.stderr
    assert sorted(model_server.answered) == sorted(texts[:-1])
    written = pl.read_csv(tmp_path / "o.csv")
    assert written["reply"].str.split(" #").list.first().to_list() == texts[:-1]
