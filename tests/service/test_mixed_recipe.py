"""One recipe of native, Data-Juicer and Data Designer steps: as a Dagster job, and in previews."""

import json
import re

import dagster as dg
import pytest
from asking_operator import write_corpus
from fake_models import KEY, OVERFLOW, build_error_response, find_files_with_key
from playwright.sync_api import expect
from ruamel.yaml import YAML
from screen_driver import ScreenSite
from server_process import run_server
from test_screen import browser as browser
from test_screen import screen as screen

from artisan_dagster import PipelineManager, RowTable, build_asset_job, build_recipe

pytestmark = pytest.mark.slow

TEXTS = [
    "  Write to ann@example.org today. ",
    "Too short",
    "The cat sat down.",
    "The cat\tsat down.",
    "This one is far too long.",
    "1.50 is the price",
]
STEPS = {
    "normalize_whitespace@1": {},
    "dj_clean_email_mapper@dj1.6.5-1": {"repl": "someone"},
    "dj_words_num_filter@dj1.6.5-1": {"min_num": 3},
    "dedup_exact@1": {},
    "dd_expression@dd0.9.7-1": {
        "expr": "{{ text.split() | length }}",
        "dtype": "int",
        "output_column": "words",
    },
    "dd_llm_text@dd0.9.7-1": {"prompt": "{{ words + 1 }}: {{ text }}", "output_column": "reply"},
}
RECIPE = {
    "name": "mixed",
    "content_columns": ["text"],
    "steps": [{"operator": ref, "params": params} for ref, params in STEPS.items()],
}


def build_route(ref, action):
    return f"/operators/{ref.replace('@', '/')}/{action}"


@pytest.fixture
def endpoints(model_server, tmp_path):
    path = tmp_path / "endpoints.json"
    path.write_text(json.dumps({"generation": model_server.settings()}))
    return path


@pytest.fixture
def site(endpoints, model_server, tmp_path, delta_root):
    """A server on a store that contains the recipe's tables."""
    model_server.script = lambda prompt, attempt: OVERFLOW if "too long" in prompt else None
    with PipelineManager.create("mixed", delta_root, endpoints=endpoints) as pipeline:
        pipeline.expand(build_recipe(RECIPE), [write_corpus(tmp_path, TEXTS)])
    with run_server(delta_root, options=[f"--endpoints={endpoints}"]) as server:
        yield ScreenSite(server, delta_root, tmp_path, RowTable.stored(delta_root))


def test_the_recipe_runs_as_an_asset_job_and_each_step_previews(
    endpoints, model_server, tmp_path, delta_root, capfd
):
    corpus, dagster_home = write_corpus(tmp_path, TEXTS), tmp_path / "dagster"
    job = build_asset_job(
        build_recipe(RECIPE), {"rows": [corpus]}, delta_root=delta_root, endpoints=endpoints
    )
    dagster_home.mkdir()
    with dg.DagsterInstance.local_temp(
        str(dagster_home), {"telemetry": {"enabled": False}}
    ) as instance:
        model_server.script = lambda prompt, attempt: build_error_response(
            401, f"{KEY} has expired."
        )
        failed = job.execute_in_process(instance=instance, raise_on_error=False)
        (failure,) = failed.get_step_failure_events()
        assert "[key] has expired" in str(failure)

        model_server.script = lambda prompt, attempt: OVERFLOW if "too long" in prompt else None
        assert job.execute_in_process(instance=instance).success
        run_logs = [(run, instance.all_logs(run.run_id)) for run in instance.get_runs()]
    assert KEY not in repr(run_logs) and model_server.base_url in repr(run_logs)

    table = RowTable.stored(delta_root)
    assert [reply.partition(" #")[0] for reply in table.to_polars()["reply"]] == [
        "5: Write to someone today.",
        "5: The cat sat down.",
        "5: 1.50 is the price",
    ]
    funnel = table.funnel()
    assert [step["rows_out"] for step in funnel] == [6, 6, 6, 5, 4, 4, 3]

    with run_server(delta_root, options=[f"--endpoints={endpoints}"]) as server:

        def run_preview(ref, previous_step):
            source = {"table_id": previous_step.outputs["rows"].stream_id}
            request = {"input": source, "params": STEPS[ref], "sample_size": 10, "wait_seconds": 50}
            return server.agent.post(build_route(ref, "preview"), json=request).json()

        for ref, previous_step, step in zip(STEPS, table.steps, funnel[1:], strict=False):
            result = run_preview(ref, previous_step)
            assert result["status"] == "done", result
            assert result["counts"] == {name: step[name] for name in result["counts"]}
            assert result["reasons"] == step["reasons"]
        assert result["examples"]["dropped"][0]["statistic_name"] == "context_overflow"
        assert result["examples"]["kept"][0]["after"]["reply"].startswith("5: ")

        request = {"recipe": RECIPE, "columns": ["text"]}
        assert server.agent.post("/operators/validate-recipe", json=request).json()["valid"]
        request["recipe"] = RECIPE | {"steps": RECIPE["steps"][::-1]}
        validation = server.agent.post("/operators/validate-recipe", json=request).json()
        (step_error,) = validation["steps"][0]["errors"]
        assert (
            step_error["code"] == "template_invalid"
            and "no column 'words'" in step_error["message"]
        )
        log = server.log.read_text()
    assert not find_files_with_key(tmp_path) and KEY not in log + "".join(capfd.readouterr())


@pytest.mark.browser
def test_each_engine_step_previews_on_the_screen(screen, site, model_server):
    page, request_count = screen.page, len(model_server.requests)
    panel = page.get_by_role("tabpanel")
    inputs = dict(zip(STEPS, site.table.steps, strict=False))

    def open_step(name, with_params=True):
        (ref,) = (ref for ref in STEPS if ref.startswith(name))
        table_id = inputs[ref].outputs["rows"].stream_id
        screen.open(*ref.split("@"), table_id=table_id, params=STEPS[ref] if with_params else None)
        expect(page.get_by_role("heading", name=name)).to_be_visible()

    def run_preview(tab):
        screen.get_button("Preview").click()
        screen.get_tab(tab).click(timeout=90_000)

    open_step("dj_clean_email_mapper")
    run_preview("Changed 1")
    expect(panel).to_contain_text(re.compile("ann@example.org.*someone", re.DOTALL))

    open_step("dj_words_num_filter")
    screen.expect_counts(5, 1)
    screen.get_cutoff("min_num").press("ArrowRight")
    screen.get_cutoff("min_num").press("ArrowRight")
    screen.expect_counts(1, 5)
    run_preview("Kept 1")
    expect(panel).to_contain_text("This one is far too long.")

    open_step("dd_expression")
    run_preview("Kept 4")
    expect(panel.get_by_role("definition")).to_have_text(["4", "4", "6", "4"])

    open_step("dd_llm_text", with_params=False)
    params = screen.get_region("Params")
    prompt = params.get_by_role("textbox", name="Prompt", exact=True)
    params.get_by_role("textbox", name="Output column").fill("reply")
    prompt.fill("{% set n = 1 %}")
    screen.get_button("Preview").click()
    expect(params).to_contain_text("breaks the rule no_set")
    prompt.fill("{{ words + 1 }}: {{ text }}")
    assert YAML(typ="safe").load(screen.copy_step()) == RECIPE["steps"][-1:]
    assert len(model_server.requests) == request_count

    run_preview("Dropped 1")
    expect(panel).to_contain_text("context_overflow")
    screen.get_tab("Kept 3").click()
    expect(panel).to_contain_text("5: 1.50 is the price #")
    assert len(model_server.requests) == request_count + 4

    model_server.script = lambda prompt, attempt: build_error_response(401, f"{KEY} has expired.")
    prompt.fill("{{ text }}")
    screen.get_button("Preview").click()
    expect(screen.get_region("Preview")).to_contain_text("[key] has expired")
    assert KEY not in page.content()
