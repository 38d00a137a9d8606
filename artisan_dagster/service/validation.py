"""Validates params. It calls operator code, so it runs in a worker."""

import os
from collections.abc import Sequence
from typing import Any

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.row_operator import (
    Params,
    RowOperator,
    get_hook,
    resolve_operator_params,
)
from artisan_dagster.rows.registry.operator_registry import Entry, Registry
from artisan_dagster.rows.registry.plugins import Plugin
from artisan_dagster.rows.table.columns import SYSTEM_SCHEMA, require_columns
from artisan_dagster.service.messages import ParamError, Validation
from artisan_dagster.service.roots import AllowedRoots


class _ConfinedOperator(RowOperator):
    """Confines the paths in params to `roots` before `check_params`, which may open them."""

    def __init__(self, operator: RowOperator, roots: AllowedRoots) -> None:
        self.manifest, self._operator, self._roots = operator.manifest, operator, roots

    def check_params(self, params: Params) -> None:
        for path in get_hook(self._operator, "files_for")(params):
            self._roots.confine_tree(path)
        get_hook(self._operator, "check_params")(params)


class ConfinedRegistry(Registry):
    """A registry snapshot for a worker, which then need not load the plugins again."""

    def __init__(self, registry: Registry, roots: AllowedRoots) -> None:
        super().__init__(roots.store)
        self._plugins, self._roots = registry.load_plugins(), roots

    def load_plugins(self) -> dict[Plugin, list[Entry]]:
        return self._plugins

    def get(self, ref: str) -> RowOperator:
        return _ConfinedOperator(super().get(ref), self._roots)


def resolve_params(operator: RowOperator, params: Params, roots: AllowedRoots) -> dict[str, Any]:
    """Return `params` with defaults applied, or raise `params_invalid` or `path_forbidden`."""
    return resolve_operator_params(_ConfinedOperator(operator, roots), params)


def validate_params(
    operator: RowOperator, params: Params, columns: Sequence[str] | None, roots: AllowedRoots
) -> Validation:
    """Validate `params` against the operator and, unless it is None, the input's `columns`."""
    values = resolve_params(operator, params, roots)
    for path in get_hook(operator, "files_for")(values):
        if not os.path.exists(os.path.expanduser(path)):
            pointer = next((f"/{name}" for name, value in values.items() if value == path), "")
            detail = {"pointer": pointer, "message": f"{os.path.abspath(path)} does not exist."}
            raise OperatorError("input_not_found", detail["message"], {"errors": [detail]})
    get_hook(operator, "check_columns")(values, columns)
    if columns is not None:
        required = [spec.name for spec in operator.manifest.input_columns if spec.required]
        referenced = get_hook(operator, "columns_for")(values)
        require_columns([*columns, *SYSTEM_SCHEMA.names], [*required, *referenced])
    output_columns = (
        None if columns is None else get_hook(operator, "columns_after")(values, columns)
    )
    return Validation(valid=True, errors=[], params=values, columns=output_columns)


def to_failed_validation(error: OperatorError) -> Validation:
    """Report `error` as `valid=False`, whatever its cause, including an unavailable engine."""
    details = error.details.get("errors") or [{"pointer": "", "message": error.message}]
    errors = [
        ParamError(pointer=detail["pointer"], message=detail["message"], code=error.code)
        for detail in details
    ]
    return Validation(valid=False, errors=errors)
