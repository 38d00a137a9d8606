"""The cache key parts for an operation's tool and environment, and how they differ between runs."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from artisan_dagster.core.redaction import get_key_part_digest, strip_key_part_digest
from artisan_dagster.operations.environments import FileHasher, KeyParts
from artisan_dagster.operations.operation import OperationDefinition

TOOLING_KINDS = ("tool", "environment")


def compute_tooling_parts(
    operation: OperationDefinition,
    hash_file: FileHasher,
    load_earlier_key_parts: Callable[[], Iterable[Mapping[str, Any]]],
) -> dict[str, KeyParts]:
    """Return the labelled key parts of each kind. An operation with the defaults has none.

    An absent file takes its hash from the newest earlier key parts that match in all other values.
    So a cached step does not need its tool, and a step with misses fails in `check_tooling`.
    """
    all_parts = operation.get_tooling_parts(hash_file)
    parts = {kind: values for kind, values in all_parts.items() if values}
    if any(None in values.values() for values in parts.values()):
        for before in load_earlier_key_parts():
            if all(
                _match_present_parts(all_parts[kind], before.get(kind, {}))
                for kind in TOOLING_KINDS
            ):
                return {kind: _fill_absent(parts[kind], before[kind]) for kind in parts}
    return parts


def list_tool_files(operation: OperationDefinition) -> list[str]:
    """Return the paths of the tool's executable and interpreter, if their content is in the key."""
    files: list[Path] = []
    if operation.tool:
        operation.tool.get_key_parts(operation.environments.current(), files.append)
    return [os.path.abspath(file) for file in files]


def _match_present_parts(
    current: Mapping[str, str | None], before: Mapping[str, str | None]
) -> bool:
    return current.keys() == before.keys() and all(
        value is None or _is_same_part(value, before[label]) for label, value in current.items()
    )


def _is_same_part(first: str | None, second: str | None) -> bool:
    """Compare two key parts, either of which may be stored with its secret masked."""
    return get_key_part_digest(first) == get_key_part_digest(second)


def _fill_absent(current: KeyParts, before: KeyParts) -> KeyParts:
    return {label: before[label] if value is None else value for label, value in current.items()}


def describe_tooling_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Describe each tool or environment difference between two steps' key parts."""
    changes = []
    for kind in TOOLING_KINDS:
        default = {"active": "local"} if kind == "environment" else {}
        previous, current = (default | parts.get(kind, {}) for parts in (old, new))
        if previous.get("active") != current.get("active"):
            return [f"environment {previous['active']} -> {current['active']}"]
        changes += [
            f"{kind} {label} {_describe_change(previous.get(label), current.get(label))}"
            for label in current | previous
            if not _is_same_part(previous.get(label), current.get(label))
        ]
    return changes


def _describe_change(old: str | None, new: str | None) -> str:
    before, after = (_format_part(value and strip_key_part_digest(value)) for value in (old, new))
    return f"{before} -> {after}" if before != after else f"{after} has other content"


def _format_part(value: str | None) -> str:
    if value is None:
        return "(absent)"
    is_hash = len(value) == 32 and not value.strip("0123456789abcdef")
    return value[:8] if is_hash else repr(value)
