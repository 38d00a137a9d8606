"""`Registry`: looks up operators by `name@version`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

from artisan_dagster.core.errors import format_choices, format_names
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.row_operator import RowOperator
from artisan_dagster.rows.operators import engines
from artisan_dagster.rows.registry.entries import Entry, State
from artisan_dagster.rows.registry.plugin_entries import load_plugin_entries, read_previous_entries
from artisan_dagster.rows.registry.plugins import Plugin
from artisan_dagster.store.layout import StrPath, resolve_local_path

__all__ = ["Entry", "Registry", "State"]


def _disable_duplicates(entries: list[Entry], all_entries: Iterable[Entry]) -> list[Entry]:
    """Disable each of `list_entries` whose `ref` occurs more than once in `all_entries`."""
    refs = Counter(entry.ref for entry in all_entries if entry.manifest)
    message = "Another operator has this name and version. Remove or rename one of them."
    return [
        replace(entry, state=State.DUPLICATE, error=message, operator=None)
        if entry.state == State.ALLOWED and refs[entry.ref] > 1
        else entry
        for entry in entries
    ]


class Registry:
    """The built-in operators, those in `operators`, and the plugins that a store allows.

    Two operators with the same name and version are both disabled, except that a plugin operator
    never disables a non-plugin one. The allowlist is reread on every call.
    """

    def __init__(
        self, delta_root: StrPath | None = None, operators: Iterable[RowOperator] = ()
    ) -> None:
        self.delta_root = None if delta_root is None else resolve_local_path(delta_root)
        self._user_entries = list(map(Entry.from_operator, operators))

    def list_built_in(self) -> list[Entry]:
        """List the operators that do not come from plugins."""
        from artisan_dagster.rows.operators.native import OPERATORS

        entries = [
            *map(Entry.from_operator, (*OPERATORS, *engines.load_operators())),
            *self._user_entries,
        ]
        invalid = State.INVALID_MANIFEST
        entries += (
            Entry(
                name=r.name, version=r.version, provider=r.provider, state=invalid, error=r.reason
            )
            for r in engines.list_rejected_operators()
        )
        return _disable_duplicates(entries, entries)

    def load_plugins(self) -> dict[Plugin, list[Entry]]:
        """Map each installed entry point to its operators, or to one entry with its error."""
        entries_by_plugin = load_plugin_entries(self.delta_root)
        all_entries = [*self.list_built_in(), *chain(*entries_by_plugin.values())]
        return {
            plugin: _disable_duplicates(entries, all_entries)
            for plugin, entries in entries_by_plugin.items()
        }

    def list_entries(self) -> list[Entry]:
        """List every operator."""
        return [*self.list_built_in(), *chain(*self.load_plugins().values())]

    def list_versions(self, name: str) -> list[Entry]:
        """List the versions of the operator `name`, in registration order."""
        plugins = self.load_plugins()
        entries = [*self.list_built_in(), *chain(*plugins.values())]
        unloaded = [
            plugin
            for plugin, loaded_entries in plugins.items()
            if len(loaded_entries) == 1 and not loaded_entries[0].manifest
        ]
        for plugin in unloaded if self.delta_root else ():
            refs = {entry.ref for entry in entries}
            previous = read_previous_entries(plugin, plugins[plugin][0], self.delta_root)  # type: ignore[arg-type]
            entries += (entry for entry in previous if entry.ref not in refs)
        if matches := [entry for entry in entries if entry.name == name]:
            return matches
        message = f"There is no operator {name!r}. {format_choices(name, (e.name for e in entries), limit=8)}"
        if unloaded:
            names = format_names(plugin.subject.distribution for plugin in unloaded)
            message += f" Not allowed or not loaded: {names}; see `artisan operators allowlist`."
        raise OperatorError("operator_not_found", message)

    def get_current_entry(self, name: str) -> Entry | None:
        """Return the last registered version of `name` that is allowed to run."""
        runnable = [entry for entry in self.list_versions(name) if entry.state == State.ALLOWED]
        return runnable[-1] if runnable else None

    def get_entry(self, ref: str) -> Entry:
        """Return the entry of `ref` (`name@version`), in any state."""
        if matches := [entry for entry in self.list_built_in() if entry.ref == ref]:
            return matches[0]  # Avoids loading the plugins.
        name, _, version = ref.partition("@")
        versions = self.list_versions(name)
        version_matches = [entry for entry in versions if entry.version == version]
        if not version_matches:
            problem = f"has no version {version!r}" if version else "is named without its version"
            suggestions = format_choices(ref, (entry.ref for entry in versions))
            raise OperatorError("version_unavailable", f"{name} {problem}. {suggestions}")
        return min(version_matches, key=lambda entry: entry.state != State.ALLOWED)

    def get(self, ref: str) -> RowOperator:
        """Return the operator `ref` (`name@version`). Raise if it is not allowed to run."""
        entry = self.get_entry(ref)
        if entry.operator is not None and entry.state == State.ALLOWED:
            return entry.operator
        invalid = entry.state == State.INVALID_MANIFEST
        raise OperatorError(
            "operator_invalid_manifest" if invalid else "operator_not_allowed",
            f"{ref} cannot run ({entry.state}). {entry.error or ''}".strip(),
            {"state": entry.state.value},
        )
