"""Operator plugins: discovered from package metadata, and imported only while allowed."""

import importlib
import importlib.metadata
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
from packaging.utils import canonicalize_name

from artisan_dagster.core import identity
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.fingerprint.libraries import get_library_version
from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import OperatorResult, Params, RowOperator, get_hook
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.registry.allowlist import Allowlist, Subject

ENTRY_POINT_GROUP = "artisan_dagster.operators"


@dataclass
class _ImportedPlugins:
    """What this process has imported. Like `sys.modules`, it lasts until the process ends."""

    revisions: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The version and code digest of each package."""
    operators: dict[Subject, list[Any]] = field(default_factory=dict)


_imported = _ImportedPlugins()


@dataclass(frozen=True)
class Plugin:
    """An installed entry point. `code_digest` hashes the top-level package of `target`."""

    subject: Subject
    target: str
    code_digest: str
    summary: str = ""

    def check_allowed(self, delta_root: Path) -> None:
        """Raise unless this exact version is installed and the store's allowlist allows it now."""
        name, version, _ = self.subject
        installed_version = next(
            (d.version for d in importlib.metadata.distributions(name=name)), None
        )
        if installed_version != version:
            status = (
                f"version {installed_version} is installed instead"
                if installed_version
                else "it is not installed"
            )
            message = f"The operator came from {name} {version}, but here {status}."
            raise OperatorError("operator_not_allowed", message, {"state": "not_allowed"})
        if self.subject not in Allowlist(delta_root).get_allowed_subjects():
            raise OperatorError(
                "operator_not_allowed", self.not_allowed_message, {"state": "not_allowed"}
            )

    @property
    def not_allowed_message(self) -> str:
        return (
            f"The {self.subject} is not allowed. A person can allow it on the Operators screen, "
            "or with `artisan operators allow`."
        )

    def load_operators(self, delta_root: Path) -> list[Any]:
        """Return the result of the entry point's callable. Only this method imports a plugin."""
        self.check_allowed(delta_root)
        revision = (self.subject.distribution_version, self.code_digest)
        if _imported.revisions.get(package := _get_package_name(self.target), revision) != revision:
            message = f"{package} has changed since it was imported. Restart Python."
            raise OperatorError("plugin_stale", message)
        if self.subject not in _imported.operators:
            if self not in discover_plugins():
                message = f"The files of the {self.subject} have changed. Load the recipe again."
                raise OperatorError("manifest_mismatch", message)
            _imported.revisions[package] = revision
            with _convert_system_exit(self):
                provider = importlib.metadata.EntryPoint("", self.target, ENTRY_POINT_GROUP).load()
                _imported.operators[self.subject] = list(provider())
        return _imported.operators[self.subject]


@contextmanager
def _convert_system_exit(plugin: Plugin) -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        message = f"The {plugin.subject} called sys.exit({error.code!r})."
        raise OperatorError("plugin_failed", message) from error


def _get_package_name(target: str) -> str:
    return target.partition(":")[0].partition(".")[0].strip()


def _compute_code_digest(distribution: importlib.metadata.Distribution, package: str) -> str:
    """Hash `package` without importing it. An editable install changes without a new version."""
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    if spec is None or get_library_version(package):
        lines = (distribution.read_text("RECORD") or "").splitlines()
        package_lines = (line for line in lines if line.startswith((f"{package}/", f"{package}.")))
        return identity.compute_digest(
            "plugin", sorted(line for line in package_lines if "=" in line)
        )
    directories = spec.submodule_search_locations
    files = (
        [f for directory in directories for f in Path(directory).rglob("*.py")]
        if directories
        else [spec.origin]
    )
    present = (Path(file) for file in files if file and Path(file).is_file())
    return identity.compute_digest(
        "plugin", sorted((f.name, identity.file_hash(f)) for f in present)
    )


def discover_plugins() -> list[Plugin]:
    """List the entry points of the group, from metadata alone."""
    importlib.invalidate_caches()
    plugins = {}
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        if entry_point.dist and (metadata := entry_point.dist.metadata.json).keys() >= {
            "name",
            "version",
        }:
            subject = Subject(
                canonicalize_name(entry_point.dist.name), entry_point.dist.version, entry_point.name
            )
            code_digest = _compute_code_digest(
                entry_point.dist, _get_package_name(entry_point.value)
            )
            plugins[subject] = Plugin(
                subject, entry_point.value, code_digest, str(metadata.get("summary", ""))
            )
    return [plugins[subject] for subject in sorted(plugins)]


class PluginOperator(RowOperator):
    """A proxy for a plugin's operator. It pickles as a reference; each call checks the allowlist."""

    def __init__(self, plugin: Plugin, manifest: OperatorManifest, delta_root: Path) -> None:
        self.plugin, self.manifest, self.delta_root = plugin, manifest, delta_root

    def _call_hook(self, name: str, *arguments: Any) -> Any:
        for operator in self.plugin.load_operators(self.delta_root):
            manifest = getattr(operator, "manifest", None)
            if isinstance(manifest, OperatorManifest) and manifest.ref == self.manifest.ref:
                if manifest.identity != self.manifest.identity:
                    break
                with _convert_system_exit(self.plugin):
                    return get_hook(operator, name)(*arguments)
        message = f"In this process, the {self.plugin.subject} has a different {self.manifest.ref}."
        raise OperatorError("manifest_mismatch", message)

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        result: OperatorResult = self._call_hook("run", batch, params, ctx)
        return result

    def compute_statistics(
        self, batch: pa.Table, params: Params, ctx: RunContext
    ) -> Mapping[str, Any]:
        statistics: Mapping[str, Any] = self._call_hook("compute_statistics", batch, params, ctx)
        return statistics

    def check_params(self, params: Params) -> None:
        self._call_hook("check_params", params)

    def columns_for(self, params: Params) -> Sequence[str]:
        return list(self._call_hook("columns_for", params))

    def columns_after(self, params: Params, columns: Sequence[str]) -> list[str]:
        return list(self._call_hook("columns_after", params, columns))

    def check_columns(self, params: Params, columns: Sequence[str] | None) -> None:
        self._call_hook("check_columns", params, columns)

    def files_for(self, params: Params) -> Sequence[str]:
        return list(self._call_hook("files_for", params))

    def check_ready(self) -> None:
        self._call_hook("check_ready")

    def code_parts(self) -> list[Any]:
        return []  # `key_parts` has the code digest, and `delta_root` must not enter the key.

    def key_parts(self) -> Mapping[str, Any]:
        name, version, _ = self.plugin.subject
        return {
            **self._call_hook("key_parts"),
            "plugin": f"{name} {version} {self.plugin.code_digest}",
        }
