"""Converts registry entries and the allowlist to response models."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from artisan_dagster.rows.registry.allowlist import Allowlist
from artisan_dagster.rows.registry.operator_registry import Entry, Registry, State
from artisan_dagster.service import messages as m


def describe_operators(entries: Sequence[Entry]) -> list[m.Operator]:
    current = {entry.name: entry for entry in entries if entry.state == State.ALLOWED}
    return [
        m.Operator(
            name=entry.name,
            version=entry.version,
            provider=entry.provider,
            state=entry.state,
            current=current.get(entry.name) is entry,
            kind=entry.manifest.kind if entry.manifest else None,
            description=entry.manifest.description if entry.manifest else "",
            has_thresholds=bool(entry.manifest and entry.manifest.thresholds),
            error=entry.error,
        )
        for entry in entries
    ]


def matches_query(operator: m.Operator, search: str, **filters: str | None) -> bool:
    """Return whether `operator` contains every word of `search` and equals each set filter."""
    text = f"{operator.name} {operator.description} {operator.provider} {operator.kind or ''}".casefold()
    return all(word in text for word in search.casefold().split()) and all(
        getattr(operator, field) == value for field, value in filters.items() if value
    )


def get_operator_detail(registry: Registry, name: str, version: str) -> m.OperatorDetail:
    entry = registry.get_entry(f"{name}@{version}")
    fields: dict[str, Any] = dict(describe_operators([entry])[0]) | {
        "current": registry.get_current_entry(entry.name) == entry
    }
    digest = entry.manifest.identity if entry.manifest else None
    return m.OperatorDetail(**fields, manifest=entry.manifest, manifest_hash=digest)


def describe_allowlist(registry: Registry, allowlist: Allowlist) -> m.Allowlist:
    """Each entry point reports the state of its first operator that cannot run, if any."""
    allowed, entry_points = allowlist.get_allowed_subjects(), []
    for plugin, entries in registry.load_plugins().items():
        unavailable = next((entry for entry in entries if entry.state != State.ALLOWED), None)
        entry_points.append(
            m.EntryPoint(
                **plugin.subject._asdict(),
                target=plugin.target,
                summary=plugin.summary,
                allowed=plugin.subject in allowed,
                state=unavailable.state if unavailable else State.ALLOWED,
                error=unavailable.error if unavailable else None,
                operators=[entry.ref for entry in entries if entry.manifest],
            )
        )
    history = [m.AllowlistRecord(**asdict(record)) for record in allowlist.read_history()]
    return m.Allowlist(entry_points=entry_points, history=history[::-1])
