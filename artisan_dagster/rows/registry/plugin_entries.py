"""Lists each plugin's operators. An allowed plugin is first loaded in an isolated process."""

import json
import os
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from artisan_dagster.core import identity
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import check_operator
from artisan_dagster.rows.registry.allowlist import Allowlist, Decision, get_operators_directory
from artisan_dagster.rows.registry.entries import Entry, State
from artisan_dagster.rows.registry.plugins import Plugin, PluginOperator, discover_plugins

_LOAD_TIMEOUT_VARIABLE = "ARTISAN_PLUGIN_LOAD_SECONDS"
_ROUTE_NAMES = ("allowlist", "previews")


def _validate_manifest(plugin: Plugin, operator: Any) -> OperatorManifest:
    manifest, distribution = check_operator(operator), plugin.subject.distribution
    scheme, _, name = manifest.provider.partition(":")
    if (scheme, canonicalize_name(name)) != ("plugin", distribution):
        message = f"Its provider must be 'plugin:{distribution}', not {manifest.provider!r}."
    elif manifest.resources.queue not in ("curation", "labeling"):
        message = f"Its queue must be 'curation' or 'labeling', not {manifest.resources.queue!r}."
    elif manifest.name in _ROUTE_NAMES:
        message = f"The name {manifest.name!r} is reserved."
    else:
        # The JSON round trip removes the plugin's types, and keeps the order of the params.
        return OperatorManifest(**json.loads(manifest.model_dump_json()))
    raise OperatorError("operator_invalid_manifest", message)


def _create_error_entry(plugin: Plugin, state: State, error: str, ref: str = "") -> Entry:
    """Return an entry that cannot run. Without `ref`, it represents the entire entry point."""
    distribution, version, name = plugin.subject
    if ref:
        name, _, version = ref.partition("@")
    provider = f"plugin:{distribution}"
    return Entry(name=name, version=version, provider=provider, state=state, error=error)


def _inspect_plugin(plugin: Plugin, delta_root: Path) -> list[Entry]:
    """Import `plugin`, and return its entries. They contain none of the plugin's types."""
    entries = []
    for operator in plugin.load_operators(delta_root):
        try:
            entries.append(
                Entry.from_operator(
                    PluginOperator(plugin, _validate_manifest(plugin, operator), delta_root)
                )
            )
        except OperatorError as error:
            manifest = getattr(operator, "manifest", None)
            ref = manifest.ref if isinstance(manifest, OperatorManifest) else ""
            entries.append(_create_error_entry(plugin, State.INVALID_MANIFEST, error.message, ref))
    return entries


def _get_names_path(plugin: Plugin, delta_root: Path) -> Path:
    name = identity.compute_digest(
        "plugin", plugin.subject.distribution, plugin.subject.entry_point
    )
    return get_operators_directory(delta_root) / "names" / name


@cache
def _get_load_lock(plugin: Plugin) -> threading.Lock:
    """Return the lock that keeps concurrent requests from loading `plugin` twice."""
    return threading.Lock()


@cache
def _load_isolated(plugin: Plugin, delta_root: Path, decision: Decision) -> list[Entry]:
    """Load once per `decision`, so that allowing a plugin again retries a failed load."""
    from artisan_dagster.backends.worker_pool import Worker
    from artisan_dagster.rows.registry.isolated_call import Deadline, call_in_worker

    worker, deadline = Worker(), Deadline(float(os.environ.get(_LOAD_TIMEOUT_VARIABLE) or 30))
    try:
        entries = call_in_worker(worker, deadline, _inspect_plugin, plugin, delta_root)
    except OperatorError as error:
        invalid = error.code == "operator_invalid_manifest"
        hint = (
            f" {_LOAD_TIMEOUT_VARIABLE} sets the timeout."
            if error.code == "preview_timeout"
            else ""
        )
        state = State.INVALID_MANIFEST if invalid else State.FAILED_TO_LOAD
        return [
            _create_error_entry(
                plugin, state, f"Loading {plugin.target} failed. {error.message}{hint}"
            )
        ]
    finally:
        worker.kill()
    with suppress(OSError):  # The names only improve a later error, and a store may be read-only.
        (path := _get_names_path(plugin, delta_root)).parent.mkdir(exist_ok=True)
        path.write_text("\n".join(entry.ref for entry in entries if entry.manifest))
    return entries


def load_plugin_entries(delta_root: Path | None) -> dict[Plugin, list[Entry]]:
    """Return the entries of each installed entry point. Without `delta_root`, none is allowed."""
    plugins = discover_plugins()
    if delta_root is None or not plugins:
        message = "Plugins are allowed per store, so pass its delta_root."
        return {
            plugin: [_create_error_entry(plugin, State.NOT_ALLOWED, message)] for plugin in plugins
        }
    try:
        newest = {decision.subject: decision for decision in Allowlist(delta_root).read_history()}
    except OperatorError as error:
        return {
            plugin: [_create_error_entry(plugin, State.NOT_ALLOWED, error.message)]
            for plugin in plugins
        }

    def load_entries(plugin: Plugin) -> list[Entry]:
        if (decision := newest.get(plugin.subject)) is None or decision.action != "allow":
            return [_create_error_entry(plugin, State.NOT_ALLOWED, plugin.not_allowed_message)]
        with _get_load_lock(plugin):
            return _load_isolated(plugin, delta_root, decision)

    return {plugin: load_entries(plugin) for plugin in plugins}


def read_previous_entries(plugin: Plugin, plugin_entry: Entry, delta_root: Path) -> list[Entry]:
    """Return the operators from the last load of `plugin`, with the state of `plugin_entry`."""
    try:
        refs = _get_names_path(plugin, delta_root).read_text().split()
    except OSError:
        return []
    return [
        _create_error_entry(plugin, plugin_entry.state, plugin_entry.error or "", ref)
        for ref in refs
    ]
