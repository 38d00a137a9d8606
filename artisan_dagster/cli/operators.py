"""`artisan operators`."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from pydantic import BaseModel, ValidationError

from artisan_dagster.cli import operator_printing as printing
from artisan_dagster.cli.options import add_preview_options
from artisan_dagster.cli.printing import print_json
from artisan_dagster.core.errors import format_choices, format_names
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.manifest import Kind
from artisan_dagster.rows.files.extensions import EXTENSIONS
from artisan_dagster.rows.registry.allowlist import Allowlist
from artisan_dagster.rows.registry.entries import State
from artisan_dagster.rows.steps.recipe import Recipe
from artisan_dagster.service import messages as m
from artisan_dagster.service.error_codes import to_operator_error
from artisan_dagster.service.operators import OperatorService

Action = Callable[[OperatorService, argparse.Namespace], BaseModel]


def _parse_param_argument(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _resolve_operator(service: OperatorService, ref: str) -> m.OperatorDetail:
    name, _, version = ref.partition("@")
    if not version:
        known = service.list_versions(name)
        version = known.current or known.versions[-1].version
    return service.get_operator(name, version)


def _parse_param_value(schema: dict[str, Any], text: str) -> Any:
    """Parse `text` as JSON, unless `schema` is a string's. One array item becomes a list."""
    if schema.get("type") == "string":
        return text
    items = schema.get("items", {})
    parse_number = str if items.get("type") == "string" else None
    try:
        value = json.loads(text, parse_int=parse_number, parse_float=parse_number)
    except ValueError:
        value = text
    # Leave a malformed list or `a,b` for validation to reject: as one item it would match nothing.
    if items and not isinstance(value, list) and not text.startswith("[") and "," not in text:
        return [_parse_param_value(items, text)]
    return value


def _parse_params(operator: m.OperatorDetail, pairs: list[tuple[str, str]]) -> dict[str, Any]:
    properties = operator.manifest.params_schema.get("properties", {}) if operator.manifest else {}
    return {name: _parse_param_value(properties.get(name, {}), text) for name, text in pairs}


def _load_recipe(path: str) -> dict[str, Any]:
    return Recipe.load(path).model_dump(mode="json")


def _validate_target(service: OperatorService, options: argparse.Namespace) -> BaseModel:
    if options.target.endswith((".yaml", ".yml", ".json")):
        recipe_request = m.RecipeValidationRequest(
            recipe=_load_recipe(options.target), columns=options.column
        )
        return service.validate_recipe(recipe_request)
    operator = _resolve_operator(service, options.target)
    request = m.ValidationRequest(
        params=_parse_params(operator, options.param), columns=options.column
    )
    return service.validate_params(operator.name, operator.version, request)


def _run_preview(service: OperatorService, options: argparse.Namespace) -> m.Preview:
    operator, roles = (
        _resolve_operator(service, options.operator),
        dict.fromkeys(options.content, "content"),
    )
    # Require a known extension: an inner step's name has a dot too, as in clean/clean.length_band.
    has_file_extension = options.input.lower().removesuffix(".gz").endswith(EXTENSIONS)
    is_file = Path(options.input).exists() or bool(roles) or has_file_extension
    request = m.StatisticsRequest(
        input=m.Input.model_validate(
            {"source_id" if is_file else "table_id": options.input, "column_roles": roles or None}
        ),
        params=_parse_params(operator, options.param),
        sample_size=options.rows,
        seed=options.seed,
    )
    start = service.start_preview if options.action == "preview" else service.start_statistics
    return service.get_preview(
        start(operator.name, operator.version, request).preview_id, float("inf")
    )


def _update_allowlist(service: OperatorService, options: argparse.Namespace) -> m.Allowlist:
    requirement, _, entry_point = options.plugin.partition(":")
    distribution, _, version = requirement.partition("==")
    requested = (canonicalize_name(distribution), version, entry_point)
    known = {
        f"{subject.distribution}=={subject.distribution_version}:{subject.entry_point}": subject
        for subject in service.list_entry_points(options.action)
    }
    matches = [
        name
        for name, subject in known.items()
        if all(part in ("", actual) for part, actual in zip(requested, subject, strict=True))
    ]
    if not distribution or not matches:
        message = f"There is no plugin {options.plugin!r}. {format_choices(options.plugin, known)}"
        raise OperatorError("entry_point_not_installed", message)
    if len(matches) > 1 and options.action == "allow":
        raise OperatorError("request_invalid", f"Name one of {format_names(matches, limit=20)}.")
    # In the wrong directory, a revoke would succeed but leave the plugin allowed in the real store.
    recorded = {record.distribution for record in Allowlist(service.roots.store).read_history()}
    if options.action == "revoke" and requested[0] not in recorded:
        message = (
            f"{service.roots.store} has never allowed {requested[0]}. Name its store with --store."
        )
        raise OperatorError("request_invalid", message)
    changes = [m.AllowlistChange(**known[n]._asdict(), reason=options.reason) for n in matches]
    return service.update_allowlist(options.action, *changes)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(preview_seconds=60, endpoints={})
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def add_action(name: str, help_text: str, action: Action) -> argparse.ArgumentParser:
        subparser = actions.add_parser(name, help=help_text, description=help_text)
        subparser.set_defaults(call=action)
        subparser.add_argument(
            "--store", metavar="DIR", default=argparse.SUPPRESS, help="the Delta root"
        )
        subparser.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
        )
        return subparser

    def add_param_option(subparser: argparse.ArgumentParser) -> None:
        subparser.add_argument(
            "-p",
            "--param",
            action="append",
            default=[],
            type=_parse_param_argument,
            metavar="NAME=VALUE",
            help="""a param; write a list as JSON, as in 'values=["a", "b"]'""",
        )

    subparser = add_action(
        "list", "list the operators", lambda s, o: s.list_operators(o.search, o.kind, o.state)
    )
    subparser.add_argument("search", nargs="?", default="", help="words of a name or a description")
    subparser.add_argument("--kind", type=Kind, choices=list(Kind))
    subparser.add_argument("--state", type=State, choices=list(State))
    ref_help = "NAME@VERSION, or NAME for the current version"
    subparser = add_action(
        "show", "show an operator's params", lambda s, o: _resolve_operator(s, o.operator)
    )
    subparser.add_argument("operator", help=ref_help)
    add_action("tables", "list the stored tables", lambda s, o: s.list_inputs(kind="table"))
    subparser = add_action("validate", "check an operator's params, or a recipe", _validate_target)
    subparser.add_argument("target", help=f"{ref_help}, or a recipe's file")
    subparser.add_argument(
        "--column", action="append", metavar="NAME", help="a column of the input"
    )
    add_param_option(subparser)
    for name, help_text in (
        ("preview", "run an operator on a sample"),
        ("statistics", "draw a histogram of each statistic that an operator's thresholds use"),
    ):
        subparser = add_action(name, help_text, _run_preview)
        subparser.add_argument("operator", help=ref_help)
        subparser.add_argument("input", help="a file of rows, or a table's PIPELINE/STEP or id")
        subparser.add_argument(
            "--content", action="append", default=[], metavar="NAME", help="a file's content column"
        )
        subparser.add_argument(
            "--rows", type=int, help=f"the sample's size (default: {m.SAMPLE_ROWS})"
        )
        subparser.add_argument("--seed", type=int, default=0)
        add_param_option(subparser)
        add_preview_options(subparser)
    subparser = add_action(
        "upgrade-plan",
        "show what upgrading a recipe to the current versions would change",
        lambda s, o: s.plan_recipe_upgrade(m.RecipeRequest(recipe=_load_recipe(o.recipe))),
    )
    subparser.add_argument("recipe", help="a recipe's file")
    add_action(
        "allowlist", "list the plugins and the allowlist's history", lambda s, o: s.get_allowlist()
    )
    for name, help_text in (
        ("allow", "let a plugin run"),
        ("revoke", "stop a plugin from running"),
    ):
        subparser = add_action(name, help_text, _update_allowlist)
        subparser.add_argument("plugin", help="DISTRIBUTION[==VERSION][:ENTRY_POINT]")
        subparser.add_argument(
            "--reason", required=True, help="the reason to record in the history"
        )


def main(options: argparse.Namespace) -> int:
    # The CLI user can already read any file that they name, so paths are not confined.
    with OperatorService(
        options.store, ["/"], options.preview_seconds, options.endpoints
    ) as service:
        try:
            response = options.call(service, options)
        except ValidationError as error:
            raise to_operator_error(error) from None
    print_json(response) if options.json else printing.print_response(response)
    return int(
        getattr(response, "valid", True) is False or getattr(response, "status", "") == "failed"
    )
