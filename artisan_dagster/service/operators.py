"""The operators service. Its methods' docstrings describe the HTTP routes and the MCP tools."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal, Self

from packaging.utils import canonicalize_name

from artisan_dagster.core import identity
from artisan_dagster.core.errors import format_choices
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.llm.credentials import resolve_endpoint
from artisan_dagster.llm.endpoints import EndpointsArgument, read_endpoints
from artisan_dagster.rows.api.manifest import Kind, OperatorManifest
from artisan_dagster.rows.api.row_operator import Params, RowOperator
from artisan_dagster.rows.registry.allowlist import Action, Allowlist, Subject, get_user_name
from artisan_dagster.rows.registry.operator_registry import Registry, State
from artisan_dagster.rows.registry.plugins import discover_plugins
from artisan_dagster.rows.steps.recipe import Recipe
from artisan_dagster.rows.steps.recipe_upgrade import plan_upgrade
from artisan_dagster.rows.table.keys import check_content_columns
from artisan_dagster.service import catalog, inputs, validation
from artisan_dagster.service import messages as m
from artisan_dagster.service.preview_results import compute_preview_result
from artisan_dagster.service.preview_store import PreviewStore
from artisan_dagster.service.roots import AllowedRoots
from artisan_dagster.service.worker_pool import PreviewWorkers
from artisan_dagster.store.layout import StrPath


def _resolve_sample_size(manifest: OperatorManifest, requested: int | None) -> int:
    if not manifest.resources.endpoint_role:
        return requested or m.SAMPLE_ROWS
    if requested and requested > m.MAX_MODEL_SAMPLE_ROWS:
        message = (
            f"sample_size is {requested}, but {manifest.ref} calls a model, so the limit is "
            f"{m.MAX_MODEL_SAMPLE_ROWS}."
        )
        raise OperatorError("request_invalid", message)
    return requested or m.MODEL_SAMPLE_ROWS


class OperatorService:
    """Lists, validates and previews a store's operators. Thread-safe.

    No plugin is imported in this process: every call to an operator runs in a worker, with a
    timeout of `preview_seconds`. A rejected request raises `OperatorError`.
    """

    def __init__(
        self,
        delta_root: StrPath,
        directories: Iterable[StrPath] = (),
        preview_seconds: float = 60,
        endpoints: EndpointsArgument = None,
    ) -> None:
        self.roots = AllowedRoots.from_paths(delta_root, directories)
        self._timeout_seconds = preview_seconds
        self._endpoints = read_endpoints(endpoints)
        self._registry, self._allowlist = Registry(self.roots.store), Allowlist(self.roots.store)
        self._previews, self._workers = PreviewStore(self.roots), PreviewWorkers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel running previews and terminate the workers."""
        self._workers.close()
        self._previews.join_threads()

    def _call_in_worker[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return self._workers.call_function(self._timeout_seconds, function, *arguments)

    def prestart_worker(self) -> None:
        """Start a worker in the background, so that the first preview need not wait for one."""

        def import_modules() -> None:
            with suppress(OperatorError):
                self._call_in_worker(id, (compute_preview_result, self._registry.list_built_in()))

        threading.Thread(target=import_modules).start()

    def get_session(self, role: Literal["person", "agent"]) -> m.Session:
        return m.Session(
            role=role,
            user=get_user_name(),
            store=str(self.roots.store),
            folders=list(map(str, self.roots.directories)),
            limits=m.Limits(preview_seconds=self._timeout_seconds),
        )

    def list_inputs(
        self, search: str = "", kind: Literal["table", "file"] | None = None
    ) -> m.Inputs:
        """List preview inputs with their columns: stored tables first, then files."""
        return self._call_in_worker(inputs.list_inputs, self.roots, search, kind)

    def list_operators(
        self,
        search: str = "",
        kind: Kind | None = None,
        state: State | None = None,
        provider: str | None = None,
    ) -> m.Operators:
        """List every version of every operator. Only one whose state is `allowed` can run."""
        filters = {"kind": kind, "state": state, "provider": provider}
        operators = catalog.describe_operators(self._registry.list_entries())
        return m.Operators(
            operators=[o for o in operators if catalog.matches_query(o, search, **filters)]
        )

    def list_versions(self, name: str) -> m.OperatorVersions:
        """List the versions of one operator, and mark the current one."""
        versions = catalog.describe_operators(self._registry.list_versions(name))
        current = next((operator.version for operator in versions if operator.current), None)
        return m.OperatorVersions(name=name, current=current, versions=versions)

    def get_operator(self, name: str, version: str) -> m.OperatorDetail:
        """Return an operator's state and manifest, with the JSON Schema of its params."""
        return catalog.get_operator_detail(self._registry, name, version)

    def _validate_in_worker(
        self, operator: RowOperator, params: Params, columns: Sequence[str] | None
    ) -> m.Validation:
        try:
            return self._call_in_worker(
                validation.validate_params, operator, params, columns, self.roots
            )
        except OperatorError as error:
            return validation.to_failed_validation(error)

    def validate_params(
        self, name: str, version: str, request: m.ValidationRequest
    ) -> m.Validation:
        """Validate params. With `columns`, also check column references in params and templates."""
        operator = self._registry.get(f"{name}@{version}")
        return self._validate_in_worker(operator, request.params, request.columns)

    def validate_recipe(self, request: m.RecipeValidationRequest) -> m.RecipeValidation:
        """Check that each step of a recipe names an operator that may run, with valid params."""
        steps, columns = [], request.columns
        for index, step in enumerate((recipe := Recipe.load(request.recipe)).steps):
            try:
                if index == 0 and columns is not None and recipe.content_columns:
                    check_content_columns(columns, recipe.content_columns)
                result = self._validate_in_worker(
                    self._registry.get(step.ref), step.params, columns
                )
            except OperatorError as error:
                result = validation.to_failed_validation(error)
            columns = result.columns  # None after an invalid step: its output columns are unknown.
            name, _, version = step.ref.partition("@")
            steps.append(
                m.StepValidation(**dict(result), index=index, operator=name, version=version)
            )
        return m.RecipeValidation(valid=all(step.valid for step in steps), steps=steps)

    def plan_recipe_upgrade(self, request: m.RecipeRequest) -> m.UpgradePlan:
        """Report the effect of upgrading each step to its operator's current version. Read-only."""
        registry = validation.ConfinedRegistry(self._registry, self.roots)
        return m.UpgradePlan(
            steps=self._call_in_worker(plan_upgrade, Recipe.load(request.recipe), registry)
        )

    def start_preview(self, name: str, version: str, request: m.PreviewRequest) -> m.Preview:
        """Run an operator on a seeded sample. Return counts, and kept, changed and dropped rows.

        The input is a stored table's `table_id`, such as "pipeline/step", or a file's path as
        `source_id`. If the status is `running`, poll with the `preview_id`.
        """
        return self._submit_preview("preview", self._registry.get(f"{name}@{version}"), request)

    def start_statistics(self, name: str, version: str, request: m.StatisticsRequest) -> m.Preview:
        """Return each sampled row's value of the statistics that an operator's thresholds use.

        It takes the same arguments as a preview, and draws the same sample. To get only
        percentiles and counts, in a much shorter response, set `values` to false.
        """
        operator = self._registry.get(f"{name}@{version}")
        if not operator.manifest.thresholds:
            raise OperatorError("no_threshold", f"{operator.manifest.ref} has no threshold.")
        return self._submit_preview("statistics", operator, request)

    def _submit_preview(
        self,
        kind: Literal["preview", "statistics"],
        operator: RowOperator,
        request: m.PreviewRequest,
    ) -> m.Preview:
        manifest, params, failure = operator.manifest, request.params, None
        size = _resolve_sample_size(manifest, request.sample_size)
        endpoint = resolve_endpoint(self._endpoints, manifest.resources.endpoint_role, manifest.ref)
        source = inputs.resolve_input(self.roots, request.input)
        try:
            params = self._call_in_worker(validation.resolve_params, operator, params, self.roots)
        except OperatorError as error:
            if error.code in ("params_invalid", "path_forbidden"):
                raise
            failure = error

        def compute_result(is_cancelled: Callable[[], bool]) -> m.PreviewResult:
            if failure:
                raise failure
            arguments = (kind, operator, params, source, size, request.seed, endpoint)
            result = self._workers.call_function(
                self._timeout_seconds, compute_preview_result, *arguments, is_cancelled=is_cancelled
            )
            for threshold in result.thresholds or () if omit_values else ():
                threshold.values = []
            return result

        omit_values = isinstance(request, m.StatisticsRequest) and not request.values
        key_parts = [
            manifest.identity,
            params,
            repr((source, endpoint)),
            size,
            request.seed,
            omit_values,
        ]
        preview = m.Preview(
            preview_id=identity.compute_digest(kind, identity.encode_canonical_json(key_parts)),
            kind=kind,
            status="running",
            operator=manifest.name,
            version=manifest.version,
            params=params,
            created_at=datetime.now(UTC),
        )
        self._previews.start(preview, compute_result)
        return self._previews.get(preview.preview_id, request.wait_seconds)

    def get_preview(self, preview_id: str, wait_seconds: m.WaitSeconds = 0) -> m.Preview:
        """Return a preview or statistics from the last hour. If it failed, `error` is set."""
        return self._previews.get(preview_id, wait_seconds)

    def cancel_preview(self, preview_id: str) -> m.Preview:
        """Cancel a running preview. It then has the status `failed` and `preview_cancelled`."""
        return self._previews.cancel(preview_id)

    def get_allowlist(self) -> m.Allowlist:
        """List the installed plugins with their states, and the history of allowlist changes."""
        return catalog.describe_allowlist(self._registry, self._allowlist)

    def list_entry_points(self, action: Action) -> list[Subject]:
        """List the entry points that `action` applies to.

        `revoke` includes allowed ones that are not installed: another machine may have them.
        """
        absent = self._allowlist.get_allowed_subjects() if action == "revoke" else set()
        return sorted({plugin.subject for plugin in discover_plugins()} | absent)

    def update_allowlist(self, action: Action, *changes: m.AllowlistChange) -> m.Allowlist:
        """Allow or revoke entry points. The caller must have verified the `person` role.

        Record all `changes` before building the response, which loads every allowed plugin.
        """
        known, reasons = self.list_entry_points(action), {}
        for change in changes:
            name = canonicalize_name(change.distribution)
            subject = Subject(name, change.distribution_version, change.entry_point)
            if subject not in known:
                message = f"The {subject} is not installed. {format_choices(subject, known)}"
                raise OperatorError("entry_point_not_installed", message)
            reasons[subject] = change.reason
        for subject, reason in reasons.items():
            self._allowlist.record_decision(subject, action, reason)
        return self.get_allowlist()
