"""The catalog, validation and previews, through a real server."""

import datetime
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polling import wait_until
from sample_store import SCRIPT, TABLE, TEXTS, run_recipe, write_corpus
from server_process import run_server

pytestmark = pytest.mark.slow

BAND = {"min_length": 40, "max_length": 300}


def post_json(server, route, status=200, **body):
    response = server.agent.post(f"/operators/{route}", json=body)
    assert response.status_code == status, response.text
    return response.json()


def get_json(server, route, status=200, **query):
    response = server.agent.get(route, params=query)
    assert response.status_code == status, response.text
    return response.json()


def wait_for_hung_worker(project):
    """Wait for the misbehaving operator to hang, and return its process."""
    marker = wait_until(lambda: next(project.site.root.glob("imported.hanging.*"), None))
    marker.unlink()
    return psutil.Process(int(marker.suffix[1:]))


def wait_for_exit(process):
    return wait_until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)


def test_the_catalog_is_searchable_and_marks_current_versions(server):
    result = get_json(server, "/operators", search="LENGTH band", kind="filter", provider="native")
    assert "length_band" in [item["name"] for item in result["operators"]]
    assert not get_json(server, "/operators", search="length_band", kind="mapper")["operators"]
    versions = get_json(server, "/operators/versioned")
    assert versions["current"] == "2" and len(versions["versions"]) == 2
    detail = get_json(server, "/operators/length_band/1")
    assert (
        detail["has_thresholds"]
        and "min_length" in detail["manifest"]["params_schema"]["properties"]
    )
    assert "length_band" in get_json(server, "/operators/lenght_band", 404)["message"]
    assert get_json(server, "/operators/length_band/9", 404)["code"] == "version_unavailable"
    assert "x-widget" in server.agent.get("/operators/schema-subset").text


def test_inputs_are_listed_with_their_columns(server, project):
    (broken := project.corpus.with_name("broken.parquet")).write_text("no")
    result = {item["label"]: item for item in get_json(server, "/inputs")["inputs"]}
    broken.unlink()
    assert result["data/broken.parquet"]["error"]
    table = result["corpus/read"]
    assert table["rows"] == len(TEXTS)
    for item in (table, result["data/corpus.jsonl"]):
        assert [(c["name"], c["role"]) for c in item["columns"]] == [
            ("text", "content"),
            ("n", "metadata"),
        ]
        assert (
            post_json(server, "length_band/1/preview", input=item["input"])["counts"]["rows_in"]
            == 100
        )
    assert (
        get_json(server, "/inputs", search=table["input"]["table_id"])["inputs"][0]["rows"] == 100
    )


def test_a_preview_and_its_statistics_agree_with_a_real_run_on_the_sample(
    server, project, tmp_path
):
    request = {"input": TABLE, "params": BAND, "sample_size": 50, "seed": 3}
    preview = post_json(server, "length_band/1/preview", **request)
    low, high = post_json(server, "length_band/1/statistics", **request)["thresholds"]
    assert (low["current"], high["current"], low["pair_param"]) == (40, 300, "max_length")

    stored = project.table.to_polars()
    texts = dict(stored.select("_dw_row_key", "text").rows())
    sample = [texts[item["row_key"]] for item in low["values"]]
    assert [item["value"] for item in low["values"]] == list(map(len, sample))
    steps = [{"operator": "length_band@1", "params": BAND}]
    real = run_recipe(tmp_path / "store", write_corpus(tmp_path, sample), steps)
    assert 0 < real.num_rows < 50
    assert preview["counts"]["rows_kept"] == real.num_rows
    assert preview["reasons"] == {"length_out_of_band": 50 - real.num_rows}
    assert preview["sample"]["total_rows"] == 100 and not preview["within_sample_only"]
    assert all(not 40 <= item["statistic_value"] <= 300 for item in preview["examples"]["dropped"])
    assert get_json(server, f"/operators/previews/{preview['preview_id']}") == preview

    repeated = post_json(server, "length_band/1/statistics", **request)["thresholds"][0]
    other = post_json(server, "length_band/1/statistics", **request | {"seed": 4})["thresholds"][0]
    assert repeated == low != other
    file_request = request | {"input": {"source_id": str(project.corpus)}}
    values = post_json(server, "length_band/1/statistics", **file_request)["thresholds"][0][
        "values"
    ]
    assert [item["row_key"] for item in values] == [item["row_key"] for item in low["values"]]


def test_examples_show_the_change_and_the_kept_duplicate(server, project):
    examples = post_json(server, "normalize_whitespace/1/preview", input=TABLE)["examples"]
    (changed,) = examples["changed"]
    assert (changed["before"]["text"], changed["after"]) == (
        "two  spaces ",
        {"text": "two  spaces"},
    )
    assert len(examples["kept"]) == 20 and examples["kept"][0]["excerpt"] == SCRIPT

    preview = post_json(server, "dedup_exact/1/preview", input={"source_id": str(project.corpus)})
    (duplicate,) = preview["examples"]["dropped"]
    assert preview["within_sample_only"] and duplicate["occurrence"] == 1
    assert duplicate["excerpt"] == duplicate["related_excerpt"] == "twice"


def test_examples_show_a_change_at_the_end_of_a_long_text_and_non_json_types(server, project):
    columns = {
        "text": ["x" * 1000 + "y "],
        "when": pa.array([1], pa.timestamp("ns")),
        "span": [datetime.timedelta(1)],
        "bytes": [b"\xff"],
        "price": [Decimal("1.5")],
        "nested": [{"a": [float("nan")]}],
    }
    pq.write_table(pa.table(columns), path := project.corpus.with_name("odd.parquet"))
    preview = post_json(server, "normalize_whitespace/1/preview", input={"source_id": str(path)})
    (changed,) = preview["examples"]["changed"]
    assert changed["before"]["text"].endswith("xy ") and changed["after"]["text"].endswith("xy")
    assert changed["before"].keys() == columns.keys() and len(changed["excerpt"]) == 300


def test_a_missing_statistic_is_dropped_and_an_infinite_one_is_not(server):
    request = {"input": TABLE, "params": {"min_score": 1}, "sample_size": 4, "wait_seconds": 60}
    (result,) = post_json(server, "nonfinite/1/statistics", **request)["thresholds"]
    assert [item["value"] for item in result["values"]] == [None, None, sys.float_info.max, 0]
    assert result["dropped"] == 3


def test_an_edited_file_is_sampled_again(server, project):
    for texts in (["a"], ["b", "c"]):
        path = write_corpus(project.corpus.parent / "edited", texts)
        kept = post_json(server, "length_band/1/preview", input={"source_id": str(path)})[
            "examples"
        ]["kept"]
        assert [item["excerpt"] for item in kept] == texts


@pytest.mark.parametrize(
    ("route", "body", "status", "code"),
    [
        ("length_band/1/preview", {"params": {"min_lenght": 1}}, 422, "params_invalid"),
        ("length_band/1/preview", {"sample_size": 2001}, 422, "request_invalid"),
        ("length_band/1/preview", {"input": {}}, 422, "request_invalid"),
        ("length_band/1/preview", {"input": {"table_id": "corpus/red"}}, 404, "input_not_found"),
        ("length_band/1/preview", {"input": {"table_id": "0" * 32}}, 404, "input_not_found"),
        ("dedup_exact/1/statistics", {}, 422, "no_threshold"),
        ("absent/1/preview", {}, 404, "operator_not_found"),
    ],
)
def test_a_bad_request_is_rejected_with_a_code(server, route, body, status, code):
    assert post_json(server, route, status, **{"input": TABLE} | body)["code"] == code


def test_params_and_recipes_are_validated(server):
    def get_error_codes(**body):
        result = post_json(server, "length_band/1/validate", **body)
        assert result["valid"] == (not result["errors"])
        return [(error["code"], error["pointer"]) for error in result["errors"]]

    assert get_error_codes(params=BAND, columns=["text"]) == []
    assert get_error_codes(params={"min_length": "1"}) == [("params_invalid", "/min_length")]
    assert get_error_codes(params={"column": "txt"}, columns=["text"]) == [("column_not_found", "")]

    steps = ["dedup_exact@1", {"operator": "length_band@1", "params": {"column": "txt"}}, "no@1"]
    result = post_json(server, "validate-recipe", recipe={"steps": steps}, columns=["text"])
    assert not result["valid"]
    assert [[error["code"] for error in step["errors"]] for step in result["steps"]] == [
        [],
        ["column_not_found"],
        ["operator_not_found"],
    ]
    assert post_json(server, "validate-recipe", recipe={"steps": steps[:2]})["valid"]
    renamed = [{"operator": "normaliser@1", "params": {"rename": ["n=txt"]}}, steps[1]]
    assert post_json(server, "validate-recipe", recipe={"steps": renamed}, columns=["n"])["valid"]
    assert (
        post_json(server, "validate-recipe", 422, recipe={"step": []})["code"] == "recipe_invalid"
    )


def test_an_upgrade_plan_validates_old_params_against_the_new_version(server):
    (step,) = post_json(server, "upgrade-plan", recipe={"steps": ["versioned@1"]})["steps"]
    assert (step["from"], step["to"], step["params_valid"]) == ("1", "2", False)
    assert step["errors"][0]["pointer"] == "/level"


@pytest.mark.parametrize(
    ("action", "code", "message"),
    [
        ("raise", "preview_failed", "KeyError: 'lost'"),
        ("raise_surrogate", "preview_failed", "bad ? text"),
        ("exit", "plugin_failed", "sys.exit(4)"),
        ("crash", "preview_failed", "SIGKILL"),
        ("lose_row", "conservation_violated", "lost"),
    ],
)
def test_a_failed_preview_is_read_back_as_failed(server, project, action, code, message):
    failed = post_json(
        server, "misbehaving/1/preview", input=TABLE, params={"action": action}, wait_seconds=60
    )
    assert (failed["status"], failed["error"]["code"], failed["counts"]) == ("failed", code, None)
    assert message in failed["error"]["message"]
    assert get_json(server, f"/operators/previews/{failed['preview_id']}") == failed
    assert (
        post_json(server, "misbehaving/1/preview", input=TABLE, wait_seconds=60)["status"] == "done"
    )
    assert server.process.pid not in project.site.get_importer_pids()


def test_a_hung_preview_can_be_joined_and_cancelled_while_others_run(server, project):
    request = {"input": TABLE, "params": {"action": "hang"}, "wait_seconds": 0}
    running = post_json(server, "misbehaving/1/preview", **request)
    worker = wait_for_hung_worker(project)
    assert (
        running["status"] == "running"
        and post_json(server, "misbehaving/1/preview", **request) == running
    )
    assert (
        post_json(server, "length_band/1/preview", input=TABLE, wait_seconds=60)["status"] == "done"
    )
    cancelled = post_json(server, f"previews/{running['preview_id']}/cancel")
    assert cancelled["error"]["code"] == "preview_cancelled" and wait_for_exit(worker)


def test_shutdown_completes_a_request_that_waits_for_a_hung_preview(project):
    request = {"input": TABLE, "params": {"action": "hang"}, "seed": 2, "wait_seconds": 60}
    with run_server(project.store) as stopped_server, ThreadPoolExecutor() as threads:
        pending = threads.submit(post_json, stopped_server, "misbehaving/1/preview", **request)
        worker = wait_for_hung_worker(project)
        stopped_server.process.terminate()
        assert pending.result()["error"]["code"] == "preview_cancelled" and wait_for_exit(worker)
        assert (
            stopped_server.process.wait() == 143
            and stopped_server.log.read_text() == "noise on standard output\n"
        )


def test_the_timeout_is_enforced_and_failures_persist_after_the_server_exits(server, project):
    request = {"input": TABLE, "params": {"action": "hang"}}
    with run_server(project.store, options=["--preview-seconds=3"]) as short_timeout_server:
        timed_out = post_json(
            short_timeout_server, "misbehaving/1/preview", **request, wait_seconds=60
        )
        assert timed_out["error"]["code"] == "preview_timeout"
        result = post_json(
            short_timeout_server, "misbehaving/1/validate", params={"action": "hang_in_check"}
        )
        assert not result["valid"] and result["errors"][0]["code"] == "preview_timeout"
    for marker in project.site.root.glob("imported.hanging.*"):
        marker.unlink()
    with run_server(project.store) as killed_server:
        interrupted = post_json(
            killed_server, "misbehaving/1/preview", **request, seed=1, wait_seconds=0
        )
        worker = wait_for_hung_worker(project)
        killed_server.process.kill()
        assert wait_for_exit(worker)
    assert get_json(server, f"/operators/previews/{timed_out['preview_id']}") == timed_out
    interrupted = get_json(server, f"/operators/previews/{interrupted['preview_id']}")
    assert interrupted["status"] == "failed" and "server stopped" in interrupted["error"]["message"]
    assert get_json(server, f"/operators/previews/{'0' * 32}", 404)["code"] == "preview_not_found"
