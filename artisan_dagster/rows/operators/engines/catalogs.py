"""The checked-in catalogs, which list an engine's operators without the engine being installed."""

import json
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from artisan_dagster.core.identity import content_hash
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import RowOperator
from artisan_dagster.rows.operators.engines.environments import ENGINES, Engine, find_environment


class EngineOperator(RowOperator):
    """An operator defined by a catalog entry. `settings` is the entry's engine-specific data."""

    def __init__(self, manifest: OperatorManifest, settings: Mapping[str, Any]) -> None:
        self.manifest, self.settings = manifest, settings

    @property
    def engine(self) -> Engine:
        return next(e for e in ENGINES.values() if e.provider == self.manifest.provider)

    def check_ready(self) -> None:
        find_environment(self.engine)

    def key_parts(self) -> dict[str, Any]:
        adapter_source = b"".join(
            map(Path.read_bytes, sorted(self.engine.directory.glob("adapter*.py")))
        )
        return {
            "environment": find_environment(self.engine).digest,
            "adapter": content_hash(adapter_source),
            "settings": dict(self.settings),
        }


class RejectedOperator(NamedTuple):
    """An allowlisted operator whose manifest is unsupported, with the `reason`."""

    name: str
    version: str
    provider: str
    reason: str


def build_catalog(engine: Engine) -> dict[str, Any]:
    """Build the catalog of the allowlisted operators by introspecting the installed library."""
    from ruamel.yaml import YAML

    from artisan_dagster.rows.operators.engines.processes import call_adapter

    allowlist = YAML(typ="safe", pure=True).load(engine.directory / "allowlist.yaml")
    accepted, rejections = [], []
    for entry in call_adapter(
        engine, "describe_operators", arguments={"allowlist": allowlist}
    ).value:
        fields = {
            **entry["manifest"],
            "provider": engine.provider,
            "provider_version": engine.version,
        }
        reason = entry.get("rejected")
        if not reason:
            try:
                OperatorManifest(**fields)
            except OperatorError as error:
                reason = error.message
        if reason:
            rejections.append(
                {"name": fields["name"], "version": fields["version"], "reason": reason}
            )
        else:
            accepted.append({**entry, "manifest": fields})
    return {
        "library": engine.distribution,
        "version": engine.version,
        "operators": accepted,
        "rejected": rejections,
    }


@cache
def load_catalog(engine: Engine) -> dict[str, Any]:
    return json.loads((engine.directory / "catalogue.json").read_bytes())  # type: ignore[no-any-return]


@cache
def load_operators() -> tuple[RowOperator, ...]:
    """Return every engine's operators, whether or not the engine is installed."""
    return tuple(
        _import_operator_class(engine, entry["class"])(
            OperatorManifest(**entry["manifest"]), entry.get("settings", {})
        )
        for engine in ENGINES.values()
        for entry in load_catalog(engine)["operators"]
    )


def list_rejected_operators() -> tuple[RejectedOperator, ...]:
    return tuple(
        RejectedOperator(provider=engine.provider, **entry)
        for engine in ENGINES.values()
        for entry in load_catalog(engine)["rejected"]
    )


def _import_operator_class(engine: Engine, name: str) -> type[EngineOperator]:
    return getattr(import_module(f"{engine.package}.operators"), name)  # type: ignore[no-any-return]
