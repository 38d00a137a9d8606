"""Prints the responses of `artisan operators` as text."""

import json
from functools import singledispatch

import numpy as np

from artisan_dagster.cli.printing import escape_unprintable, get_first_line, print_table
from artisan_dagster.service import messages as m

_BIN_COUNT, _BAR_WIDTH, _MAX_EXAMPLES, _TEXT_WIDTH = 12, 40, 5, 70
_LONG_TAIL_RATIO = 20
"""A histogram uses a log scale if its maximum exceeds this multiple of the median."""


def _print_escaped(text: str) -> None:
    print(escape_unprintable(text))


def _truncate_text(text: str | None) -> str:
    text = " ".join((text or "").split())
    return text if len(text) <= _TEXT_WIDTH else f"{text[: _TEXT_WIDTH - 1]}…"


@singledispatch
def print_response(response: object) -> None:
    """Print a response of the service in human-readable form."""
    raise TypeError(type(response))


@print_response.register
def _print_operators(response: m.Operators) -> None:
    rows = (
        [
            f"{operator.name}@{operator.version}",
            operator.kind,
            operator.provider,
            operator.state,
            _truncate_text(operator.error or operator.description),
        ]
        for operator in response.operators
    )
    print_table(["operator", "kind", "provider", "state", "description"], rows)


@print_response.register
def _print_operator_detail(response: m.OperatorDetail) -> None:
    ref, kind = f"{response.name}@{response.version}", response.kind or "unknown kind"
    _print_escaped(f"{ref}: {kind}, {response.provider}, {response.state}")
    for text in filter(None, (response.description, response.error)):
        _print_escaped(text)
    schema = response.manifest.params_schema if response.manifest else {}
    rows = [
        [
            name,
            "|".join(map(str, param_schema["enum"]))
            if "enum" in param_schema
            else param_schema.get("type"),
            "required"
            if name in schema.get("required", ())
            else json.dumps(param_schema.get("default")),
            get_first_line(param_schema.get("description", "")),
        ]
        for name, param_schema in schema.get("properties", {}).items()
    ]
    if rows:
        print()
        print_table(["param", "type", "default", "description"], rows)


@print_response.register
def _print_inputs(response: m.Inputs) -> None:
    rows = (
        [
            item.label,
            item.input.table_id,
            item.rows,
            item.error or ", ".join(c.name for c in item.columns),
        ]
        for item in response.inputs
    )
    print_table(["table", "id", "rows", "columns"], rows)
    if response.truncated:
        print("There are more.")


@print_response.register
def _print_validation(response: m.Validation, indent: str = "") -> None:
    for error in response.errors:
        _print_escaped(
            f"{indent}{error.code}: {f'{error.pointer[1:]}: ' * bool(error.pointer)}{error.message}"
        )
    if response.valid:
        print(f"{indent}Valid.")


@print_response.register
def _print_recipe_validation(response: m.RecipeValidation) -> None:
    for step in response.steps:
        _print_escaped(f"{step.index + 1}. {step.operator}@{step.version}")
        _print_validation(step, "   ")


@print_response.register
def _print_upgrade_plan(response: m.UpgradePlan) -> None:
    for step in response.steps:
        transition = (
            "is current" if step["to"] == step["from"] else f"-> {step['to'] or 'no version'}"
        )
        _print_escaped(f"{step['index'] + 1}. {step['operator']}@{step['from']} {transition}")
        errors = (f"{e['pointer'][1:]}: {e['message']}".removeprefix(": ") for e in step["errors"])
        for line in (*step["changes"], *errors):
            _print_escaped(f"   {line}")


def _compute_bin_edges(numbers: np.ndarray) -> np.ndarray:
    """Return bin edges: integers for integer data, and log-spaced for a long tail."""
    low, high, positive = numbers.min(), numbers.max(), numbers[numbers > 0]
    if low >= 0 and high > 0 and high > _LONG_TAIL_RATIO * np.median(positive):
        edges = np.geomspace(positive.min(), high, _BIN_COUNT + 1)[:-1]
    else:
        edges = np.linspace(low, high, _BIN_COUNT + 1)[:-1]
    if (numbers == numbers.round()).all():
        edges = np.ceil(edges.round(6))
    return np.append(np.unique([low, *edges]), np.inf)


def _print_histogram(threshold: m.Threshold) -> None:
    numbers = [row.value for row in threshold.values if row.value is not None]
    print()
    _print_escaped(
        f"{threshold.statistic} ({threshold.unit})" if threshold.unit else threshold.statistic
    )
    # Outside these bounds the bin width overflows or rounds to zero.
    if len(clipped := np.clip(numbers, -1e15, 1e15)):
        counts, edges = np.histogram(clipped, _compute_bin_edges(clipped))
        for count, edge in zip(counts, edges, strict=False):
            start = f"{edge:,.0f}" if edge.is_integer() else f"{edge:.5g}"
            bar = "#" * int(np.ceil(_BAR_WIDTH * count / counts.max()))
            print(f"{start:>12} {count:>6,} {bar}".rstrip())
    if missing := len(threshold.values) - len(numbers):
        print(f"{'no value':>12} {missing:>6,}")


def _print_example(kind: str, example: m.Example) -> None:
    _print_escaped(f"  {_truncate_text(example.excerpt)}")
    for name, text in example.after.items() if kind != "added" else ():
        _print_escaped(f"    {name} -> {_truncate_text(text)}")
    if example.reason:
        _print_escaped(f"    {example.reason_code}: {example.reason}")


@print_response.register
def _print_preview(response: m.Preview) -> None:
    if response.error:
        _print_escaped(f"Failed. {response.error.code}: {response.error.message}")
    if sample := response.sample:
        scope = " Rows are compared within the sample only." * response.within_sample_only
        print(f"{sample.rows:,} of {sample.total_rows:,} rows, with seed {sample.seed}.{scope}")
        if sample.malformed_lines:
            print(f"Malformed lines that were left out: {sample.malformed_lines:,}.")
    for kind, examples in response.examples or ():
        if count := (response.counts or {})[f"rows_{kind}"]:
            print(f"\n{kind.replace('_', ' ').capitalize()}: {count:,}")
            for example in examples[:_MAX_EXAMPLES]:
                _print_example(kind, example)
    if response.report:
        print(f"\n{json.dumps(response.report, indent=2)}")
    for threshold in {
        threshold.statistic: threshold for threshold in response.thresholds or ()
    }.values():
        _print_histogram(threshold)
    for threshold in response.thresholds or ():
        if threshold.current is None:
            _print_escaped(f"{threshold.param} is not set.")
            continue
        null_note = " or has no value" * any(row.value is None for row in threshold.values)
        dropped = f"{threshold.dropped:,} of {len(threshold.values):,} rows"
        condition = f"{threshold.drop_when} {threshold.current:.15g}{null_note}"
        _print_escaped(f"{threshold.param} drops what is {condition}: {dropped}.")


@print_response.register
def _print_allowlist(response: m.Allowlist) -> None:
    def format_plugin(item: m.EntryPoint | m.AllowlistRecord) -> str:
        return f"{item.distribution}=={item.distribution_version}:{item.entry_point}"

    rows = (
        [
            format_plugin(item),
            item.state,
            item.error if item.allowed and item.error else ", ".join(item.operators),
        ]
        for item in response.entry_points
    )
    print_table(["plugin", "state", "operators"], rows)
    history = [
        [
            f"{item.created_at.astimezone():%Y-%m-%d %H:%M %Z}",
            item.changed_by,
            item.action,
            format_plugin(item),
            item.reason,
        ]
        for item in response.history
    ]
    if history:
        print()
        print_table(["when", "who", "action", "plugin", "reason"], history)
