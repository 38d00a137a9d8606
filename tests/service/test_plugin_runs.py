"""The effect of allowing, upgrading and revoking a plugin on runs and on a running server."""

import os
import shutil
import sys

import pytest
from sample_store import write_corpus

from artisan_dagster import build_definitions
from artisan_dagster.cli.main import main
from artisan_dagster.core.errors import InputError
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.registry.plugin_entries import _load_isolated
from artisan_dagster.rows.steps.recipe_composite import build_recipe
from artisan_dagster.rows.table.row_table import RowTable

RECIPE = {"content_columns": ["text"], "shard_rows": 1, "steps": ["acme_shout@1"]}

# The operator's first unit revokes its plugin, as a person might during a long step.
SELF_REVOKING_SOURCE = """
from artisan_dagster.rows.registry.allowlist import Allowlist, Subject

class SelfRevoking(Keep):
    def run(self, batch, params, ctx):
        print("ran", file=open(MARKER + ".runs", "a"), flush=True)
        Allowlist(os.environ["STORE"]).record_decision(Subject("acme-ops", "1.0", "acme"), "revoke", "Now.")
        return OperatorResult(None)

def operators():
    return [SelfRevoking("acme_shout")]
"""

SCRIPT = """
import sys
from artisan_dagster import PipelineManager
from artisan_dagster.rows.steps.recipe_composite import build_recipe
from artisan_dagster.rows.table.row_table import RowTable

store, corpus = sys.argv[1:]
with PipelineManager.create("test", store) as pipeline:
    recipe = build_recipe({"content_columns": ["text"], "steps": ["acme_shout@1"]}, delta_root=store)
    print(*RowTable.of(pipeline.run(recipe, inputs=[corpus])).to_polars()["text"])
"""


@pytest.fixture(autouse=True)
def reset_plugin_imports(monkeypatch):
    """Each test installs a new acme-ops, so remove the previous one from the import caches."""
    monkeypatch.setattr("artisan_dagster.rows.registry.plugins._imported.revisions", {})
    monkeypatch.setattr("artisan_dagster.rows.registry.plugins._imported.operators", {})
    yield
    sys.modules.pop("acme_ops", None)


@pytest.fixture
def update_allowlist(delta_root):
    def run_action(action):
        arguments = ["operators", action, "acme-ops", "--reason=A test.", f"--store={delta_root}"]
        assert main(arguments) == 0

    return run_action


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "data", ["a", "b", "c"])


def get_step_error(pipeline, recipe, corpus):
    """Return a step's error message, whether it is raised or recorded in the result."""
    try:
        result = pipeline.run(recipe, inputs=[corpus])
    except InputError as error:
        return str(error)
    assert not result.success
    return f"{result.metadata.get('error')} {[failure.error for failure in result.failures]}"


@pytest.mark.slow
def test_a_revoke_blocks_a_cached_rerun_and_changes_no_stored_data(
    plugin_site, delta_root, new_pipeline, corpus, update_allowlist
):
    plugin_site.install()
    with pytest.raises(OperatorError, match="Not allowed or not loaded: 'acme-ops'"):
        build_recipe(RECIPE, delta_root=delta_root)
    assert not plugin_site.marker.exists()

    update_allowlist("allow")
    recipe = build_recipe(RECIPE, delta_root=delta_root)
    table = RowTable.of(new_pipeline().run(recipe, inputs=[corpus]))
    assert new_pipeline().run(recipe, inputs=[corpus]).executed_count == 0

    stored = {path: path.read_bytes() for path in delta_root.rglob("*") if path.is_file()}
    update_allowlist("revoke")
    changed = [path.name for path, content in stored.items() if path.read_bytes() != content]
    assert changed == ["allowlist.jsonl"]
    assert "operator_not_allowed" in get_step_error(new_pipeline(), recipe, corpus)
    with pytest.raises(OperatorError, match="operator_not_allowed"):
        build_recipe(RECIPE, delta_root=delta_root)
    assert table.to_polars()["text"].to_list() == ["A!", "B!", "C!"]

    update_allowlist("allow")
    rerun = new_pipeline().run(recipe, inputs=[corpus])
    assert rerun.success and rerun.executed_count == 0
    moved = shutil.copytree(delta_root, delta_root.with_name("moved"))
    rerun = new_pipeline(delta_root=moved).run(
        build_recipe(RECIPE, delta_root=moved), inputs=[corpus]
    )
    assert rerun.success and rerun.executed_count == 0


@pytest.mark.slow
def test_revoking_several_allowed_versions_imports_none(plugin_site, update_allowlist):
    for version in ("1.0", "2.0"):
        plugin_site.install(version=version)
        update_allowlist("allow")
    plugin_site.marker.unlink()
    _load_isolated.cache_clear()  # Each command is a new process.
    update_allowlist("revoke")
    assert not plugin_site.marker.exists()


@pytest.mark.slow
def test_a_dagster_job_that_was_defined_before_the_revoke_fails(
    plugin_site, delta_root, corpus, update_allowlist
):
    plugin_site.install()
    update_allowlist("allow")
    recipe = build_recipe(RECIPE, delta_root=delta_root)

    def shout_rows(pipeline):
        pipeline.run(recipe, inputs=[str(corpus)])

    job = build_definitions(shout_rows, delta_root=delta_root).resolve_job_def("shout_rows")
    assert job.execute_in_process().success
    update_allowlist("revoke")
    with pytest.raises(Exception, match="operator_not_allowed"):
        job.execute_in_process()


@pytest.mark.slow
def test_an_edit_to_an_editable_plugin_is_recomputed(
    plugin_site, delta_root, corpus, update_allowlist, run_python, monkeypatch
):
    plugin_site.install()
    (source := plugin_site.root / "source").mkdir()
    module = (plugin_site.site_packages / "acme_ops").rename(source / "acme_ops") / "__init__.py"
    monkeypatch.syspath_prepend(source)
    update_allowlist("allow")
    path = {"PYTHONPATH": f"{plugin_site.site_packages}:{source}"}
    assert run_python("-c", SCRIPT, delta_root, corpus, **path) == "A! B! C!"
    module.write_text(module.read_text().replace('"!"', '"?!"'))
    assert run_python("-c", SCRIPT, delta_root, corpus, **path) == "A?! B?! C?!"


@pytest.mark.slow
def test_a_warm_worker_stops_at_its_next_unit(
    plugin_site, delta_root, new_pipeline, corpus, update_allowlist, monkeypatch
):
    monkeypatch.setenv("STORE", str(delta_root))
    plugin_site.install(source=SELF_REVOKING_SOURCE)
    update_allowlist("allow")
    write_corpus(corpus.parent, [str(n) for n in range(3 * os.cpu_count() + 3)])
    recipe = build_recipe(RECIPE, delta_root=delta_root)
    assert "operator_not_allowed" in get_step_error(new_pipeline(), recipe, corpus)
    assert 1 <= len(plugin_site.marker.with_suffix(".runs").read_text().split()) <= os.cpu_count()


@pytest.mark.slow
def test_an_upgrade_must_be_allowed_again_and_never_reuses_old_results(
    plugin_site, delta_root, new_pipeline, corpus, update_allowlist, run_python
):
    plugin_site.install()
    update_allowlist("allow")
    recipe = build_recipe(RECIPE, delta_root=delta_root)
    path = {"PYTHONPATH": str(plugin_site.site_packages)}
    assert run_python("-c", SCRIPT, delta_root, corpus, **path) == "A! B! C!"

    plugin_site.install(version="2.0")
    plugin_site.marker.unlink()
    assert "version 2.0 is installed" in get_step_error(new_pipeline(), recipe, corpus)
    with pytest.raises(OperatorError, match="operator_not_allowed"):
        build_recipe(RECIPE, delta_root=delta_root)
    assert not plugin_site.marker.exists()

    update_allowlist("allow")
    assert run_python("-c", SCRIPT, delta_root, corpus, **path) == "A!! B!! C!!"
    with pytest.raises(OperatorError, match="Restart Python"):  # This process imported 1.0.
        build_recipe(RECIPE, delta_root=delta_root)


@pytest.mark.slow
def test_a_running_server_follows_installs_upgrades_and_revokes(
    plugin_site, start_server, delta_root, corpus
):
    server = start_server(delta_root, [corpus.parent])

    def run_preview():
        body = {"input": {"source_id": str(corpus)}, "wait_seconds": 60}
        result = server.agent.post("/operators/acme_shout/1/preview", json=body).json()
        return result.get("code") or result["examples"]["changed"][0]["after"]["text"]

    def update_allowlist(route, version):
        change = {
            "distribution": "Acme_Ops",
            "distribution_version": version,
            "entry_point": "acme",
        }
        response = server.person.post(f"/operators/{route}", json=change | {"reason": "Read it."})
        return [entry_point["state"] for entry_point in response.json()["entry_points"]]

    plugin_site.install()
    (listed,) = server.agent.get("/operators", params={"state": "not_allowed"}).json()["operators"]
    assert (listed["name"], listed["provider"]) == ("acme", "plugin:acme-ops")
    assert run_preview() == "operator_not_found" and not plugin_site.marker.exists()
    assert update_allowlist("allowlist", "1.0") == ["allowed"] and run_preview() == "A!"

    plugin_site.install(version="2.0")
    plugin_site.marker.unlink()
    assert run_preview() == "operator_not_allowed" and not plugin_site.marker.exists()
    assert update_allowlist("allowlist", "2.0") == ["allowed"] and run_preview() == "A!!"
    assert update_allowlist("allowlist/revoke", "2.0") == ["not_allowed"]
    assert run_preview() == "operator_not_allowed"
    assert server.process.pid not in plugin_site.get_importer_pids()
