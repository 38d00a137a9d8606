"""The row operator interface: `RowOperator`, `OperatorResult`, and validation of params."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.events import Events
from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.params_schema import (
    build_params_model,
    dump_params,
    find_param_errors,
)
from artisan_dagster.rows.api.run_context import RunContext

Params = Mapping[str, Any]


@dataclass(frozen=True)
class OperatorResult:
    """The output rows, and an event for each row that was dropped, changed, added or split.

    `output` keeps the identity columns of its input rows. None means the input minus the dropped
    rows, and avoids a copy. `added` holds a generator's new rows. `report` is JSON-serializable.
    """

    output: pa.Table | None
    events: Sequence[Events] | Events = ()
    added: pa.Table | None = None
    report: Mapping[str, Any] | None = None
    output_roles: Mapping[str, str] | None = None


class RowOperator:
    """A recipe step. Any object with `manifest` and `run` is accepted; this adds default hooks.

    Example:
        class NoShouting(RowOperator):
            manifest = OperatorManifest(name="no_shouting", version="1", kind="filter")

            def run(self, batch, params, ctx):
                loud = batch.filter(pyarrow.compute.utf8_is_upper(batch["text"]))
                dropped = ctx.drop(loud, "shouting", "All in capitals.", statistic_name="is_upper")
                return OperatorResult(None, [dropped])
    """

    manifest: OperatorManifest
    reads_json_text = False
    """Whether `run` receives mixed-type values as stored JSON text, and returns them so encoded."""

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        """Process one batch. In dataset scope `batch` is empty: read `ctx.input_reader`."""
        raise NotImplementedError(f"{type(self).__name__} does not override run.")

    def compute_statistics(
        self, batch: pa.Table, params: Params, ctx: RunContext
    ) -> Mapping[str, Any]:
        """Return one column for each statistic that `manifest.thresholds` names."""
        raise NotImplementedError

    def check_params(self, params: Params) -> None:
        """Raise OperatorError or ValueError if `params` break a rule that the schema lacks."""

    def columns_for(self, params: Params) -> Sequence[str]:
        """Return the names of the input columns that `params` require."""
        return ()

    def columns_after(self, params: Params, columns: Sequence[str]) -> list[str]:
        """Return the output column names, so that a recipe can be validated without running it."""
        added = [*(spec.name for spec in self.manifest.output_columns), params.get("output_column")]
        return list(dict.fromkeys(filter(None, [*columns, *added])))

    def check_columns(self, params: Params, columns: Sequence[str] | None) -> None:
        """Run an extra, possibly slow check. Only the server's validate routes call it."""

    def files_for(self, params: Params) -> Sequence[str]:
        """Return the file paths in `params`. Their content hashes are part of the cache key."""
        return ()

    def check_ready(self) -> None:
        """Raise if the operator cannot or may not run now. Called even for a cached step."""

    def code_parts(self) -> list[Any]:
        """Return the objects whose code and state are fingerprinted for the cache key."""
        return [self]

    def key_parts(self) -> Mapping[str, Any]:
        """Return any other JSON values that affect results, for the cache key."""
        return {}


def get_hook(operator: Any, name: str) -> Any:
    """Return the method `name` of `operator`, or the `RowOperator` default if it has none."""
    return getattr(operator, name, None) or getattr(RowOperator, name).__get__(operator)


def check_operator(operator: Any) -> OperatorManifest:
    """Return the manifest of `operator`. Raise if it does not implement the interface."""

    def is_implemented(name: str) -> bool:
        method = getattr(operator, name, None)
        return callable(method) and getattr(method, "__func__", None) is not vars(RowOperator)[name]

    manifest = getattr(operator, "manifest", None)
    if isinstance(operator, type):
        message = f"Pass an instance, {operator.__name__}(), and not the class."
    elif not isinstance(manifest, OperatorManifest):
        message = f"{type(operator).__name__} has no OperatorManifest in its attribute `manifest`."
    elif not is_implemented("run"):
        message = f"{manifest.ref} has no method run(batch, params, ctx)."
    elif manifest.thresholds and not is_implemented("compute_statistics"):
        message = f"{manifest.ref} declares thresholds, so it must have compute_statistics."
    else:
        return manifest
    raise OperatorError("operator_invalid_manifest", message)


def resolve_operator_params(operator: RowOperator, params: Params | None) -> dict[str, Any]:
    """Return `params` with defaults applied, or raise `params_invalid` listing every error."""
    manifest, raw_params = operator.manifest, {} if params is None else params
    raw_params = dict(raw_params) if isinstance(raw_params, Mapping) else raw_params
    if not (errors := find_param_errors(manifest.params_schema, raw_params)):
        values = dump_params(build_params_model(manifest.params_schema).model_validate(raw_params))
        try:
            get_hook(operator, "check_params")(values)
        except OperatorError as error:
            if error.code != "params_invalid":
                raise
            errors = error.details.get("errors") or [{"pointer": "", "message": error.message}]
        except ValueError as error:
            errors = [{"pointer": "", "message": str(error)}]
        else:
            return values
    summary = " ".join(f"{e['pointer'][1:]}: {e['message']}".removeprefix(": ") for e in errors)
    raise OperatorError("params_invalid", f"{manifest.ref}: {summary}", {"errors": errors})
