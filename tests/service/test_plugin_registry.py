"""The registry's handling of pip-installed plugins."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.registry.allowlist import Allowlist, Subject
from artisan_dagster.rows.registry.operator_registry import Registry

ACME = Subject("acme-ops", "1.0", "acme")

BROKEN_SOURCES = {
    "raises-ops": "raise RuntimeError('no licence')",
    "exits-ops": "sys.exit(3)",
    "crashes-ops": "import signal; os.kill(os.getpid(), signal.SIGKILL)",
    "empty-ops": "operators = None",
    "schema-ops": "def operators(): return [Keep('odd', params_schema={'oneOf': []})]",
    "mixed-ops": """
def operators():
    return [
        Keep("wrong_provider", provider="native"),
        Keep("queued", resources={"queue": "datajuicer"}),
        Keep("previews"),
        Keep("length_band"),
        Keep("same_name"),
        Keep("valid", params_schema=dict(
            type="object", additionalProperties=False, properties=dict.fromkeys("za", {"type": "string"})
        )),
        object(),
    ]
""",
    "other-ops": "def operators(): return [Keep('same_name')]",
}


def get_plugin_entries(delta_root):
    return {
        (entry.provider.removeprefix("plugin:"), entry.name): entry
        for entries in Registry(delta_root).load_plugins().values()
        for entry in entries
    }


def test_a_plugin_is_listed_but_not_imported_until_it_is_allowed(plugin_site, delta_root):
    plugin_site.install()
    for registry in (Registry(), Registry(delta_root)):
        assert registry.get_entry("acme@1.0").state == "not_allowed"
        with pytest.raises(OperatorError, match=r"operator_not_found.*'acme-ops'"):
            registry.get("acme_shout@1")
    assert not plugin_site.marker.exists()

    Allowlist(delta_root).record_decision(ACME, "allow", "Read its source.")
    assert Registry(delta_root).get("acme_shout@1").manifest.kind == "mapper"
    assert plugin_site.get_importer_pids() and os.getpid() not in plugin_site.get_importer_pids()
    assert Registry(delta_root.with_name("other")).get_entry("acme@1.0").state == "not_allowed"


@pytest.mark.slow
@pytest.mark.parametrize("change", ["revoke", "upgrade", "uninstall", "corrupt"])
def test_an_already_resolved_operator_is_rejected_before_any_import(
    plugin_site, delta_root, change
):
    plugin_site.install()
    (allowlist := Allowlist(delta_root)).record_decision(ACME, "allow", "Read its source.")
    pickled = pickle.dumps(Registry(delta_root).get("acme_shout@1"))
    plugin_site.marker.unlink()
    match change:
        case "revoke":
            allowlist.record_decision(ACME, "revoke", "It sends rows away.")
        case "upgrade":
            plugin_site.install(version="2.0")
        case "uninstall":
            plugin_site.uninstall()
        case "corrupt":
            allowlist.path.write_text(allowlist.path.read_text() + "{\n")

    code = "allowlist_unreadable" if change == "corrupt" else "operator_not_allowed"
    with pytest.raises(OperatorError, match=code):
        pickle.loads(pickled).check_ready()
    with pytest.raises(
        OperatorError, match="not_found" if change == "uninstall" else "not_allowed"
    ):
        Registry(delta_root).get("acme_shout@1")
    assert Registry(delta_root).get("length_band@1")
    assert not plugin_site.marker.exists()


@pytest.mark.slow
def test_broken_and_conflicting_plugins_do_not_affect_the_others(plugin_site, delta_root):
    plugin_site.install_all(BROKEN_SOURCES)
    for name in BROKEN_SOURCES:
        Allowlist(delta_root).record_decision(
            Subject(name, "1.0", name[:-4]), "allow", "To see it fail."
        )
    entries = get_plugin_entries(delta_root)
    expected = {
        ("raises-ops", "raises"): ("failed_to_load", "RuntimeError: no licence"),
        ("exits-ops", "exits"): ("failed_to_load", "sys.exit(3)"),
        ("crashes-ops", "crashes"): ("failed_to_load", "SIGKILL"),
        ("empty-ops", "empty"): ("failed_to_load", "not callable"),
        ("schema-ops", "schema"): ("invalid_manifest", "oneOf"),
        ("mixed-ops", "wrong_provider"): ("invalid_manifest", "must be 'plugin:mixed-ops'"),
        ("mixed-ops", "queued"): ("invalid_manifest", "queue"),
        ("mixed-ops", "previews"): ("invalid_manifest", "reserved"),
        ("mixed-ops", "mixed"): ("invalid_manifest", "no OperatorManifest"),
        ("mixed-ops", "length_band"): ("duplicate", "Another operator"),
        ("mixed-ops", "same_name"): ("duplicate", "Another operator"),
        ("other-ops", "same_name"): ("duplicate", "Another operator"),
        ("mixed-ops", "valid"): ("allowed", ""),
    }
    assert {key: entry.state for key, entry in entries.items()} == {
        key: state for key, (state, _) in expected.items()
    }
    for key, (_, message) in expected.items():
        assert message in (entries[key].error or "")
    registry = Registry(delta_root)
    assert registry.get("length_band@1").manifest.provider == "native"
    assert list(registry.get("valid@1").manifest.params_schema["properties"]) == ["z", "a"]
    with pytest.raises(OperatorError, match="duplicate"):
        registry.get("same_name@1")


@pytest.mark.slow
def test_a_plugin_that_hangs_on_import_times_out(plugin_site, delta_root, monkeypatch):
    plugin_site.install(source="time.sleep(600)")
    Allowlist(delta_root).record_decision(ACME, "allow", "To see it hang.")
    monkeypatch.setenv("ARTISAN_PLUGIN_LOAD_SECONDS", "1")
    entry = Registry(delta_root).get_entry("acme@1.0")
    assert entry.state == "failed_to_load" and "more than 1 s" in entry.error


def test_the_log_is_append_only_and_survives_concurrent_and_torn_writes(delta_root):
    allowlist = Allowlist(delta_root)
    with pytest.raises(OperatorError, match="reason_required"):
        allowlist.record_decision(ACME, "allow", " \n")
    first = allowlist.record_decision(ACME, "allow", 'Two lines,\nand "quotes".')
    written = allowlist.path.read_bytes()
    allowlist.path.write_bytes(written + b'{"distribution": "ac')
    assert allowlist.read_history() == [first] and allowlist.get_allowed_subjects() == {ACME}

    with ThreadPoolExecutor(4) as threads:
        list(
            threads.map(
                lambda n: allowlist.record_decision(ACME, "revoke", f"Reason {n}"), range(20)
            )
        )
    assert allowlist.path.read_bytes().startswith(written)
    assert len({decision.reason for decision in allowlist.read_history()}) == 21
    assert allowlist.get_allowed_subjects() == set()


def test_a_worker_can_check_the_allowlist_without_delta_or_dagster():
    code = "import sys, artisan_dagster.rows.registry.plugins; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "artisan_dagster.rows.registry.allowlist" in modules
    assert not {"deltalake", "dagster"} & set(modules)
