"""Determines which item of a batch each output of a batched function derives from."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.core.errors import StepError, format_names
from artisan_dagster.operations.name_matching import match_names
from artisan_dagster.operations.token_matching import match_tokens

_REMEDY = (
    "Return drafts with parents=[...], or one plain value (bytes, str, dict or DataFrame) per input "
    "in input order, with None for an input that has no output."
)

Group = tuple[Artifact, ...]
"""The inputs at one index of a batch, one from each non-empty role."""


class Output(NamedTuple):
    """A function's output. `named_value` is what it returned, if that has a name of its own."""

    draft: Artifact
    named_value: Path | Artifact | None


def get_groups(inputs: Mapping[str, Sequence[Artifact]]) -> list[Group]:
    return list(zip(*filter(None, inputs.values()), strict=True))


def join_names(inputs: Sequence[Artifact]) -> str:
    """Join the distinct names of `inputs` with underscores."""
    return "_".join(dict.fromkeys(artifact.original_name or "" for artifact in inputs))


def find_parent_groups(
    outputs: Sequence[Output | None], groups: Sequence[Group], label: str
) -> dict[int, Group]:
    """Map the index of each output that has no `parents=` to the group that it derives from.

    Paths and drafts are matched by name, and never by index. Plain values are matched by index.
    `label` names the list in errors.
    """
    pending = _select_unlinked(outputs)
    if len(groups) == 1:
        return dict.fromkeys(pending, groups[0])
    matches = _match_named_outputs(pending, groups)
    for index, output in pending.items():
        if output.named_value is None and len(outputs) != len(groups):
            raise StepError(
                f"Cannot determine the parents of {label}: the list's length is {len(outputs)}, "
                f"and the batch size is {len(groups)}. {_REMEDY}"
            )
        if output.named_value is not None and index not in matches:
            raise StepError(
                f"Cannot determine the parents of {label}: the name {output.draft.filename!r} does "
                f"not identify one of the inputs {format_names(list(map(join_names, groups)))}. The "
                f"order of paths and drafts is ignored. {_REMEDY}"
            )
    return {index: groups[matches.get(index, index)] for index in pending}


def check_metric_order(
    metrics: Sequence[Output | None],
    subject_groups: Mapping[int, Group],
    groups: Sequence[Group],
    label: str,
) -> None:
    """Raise StepError if a metric may belong to another input than the output at its index does.

    `subject_groups` is what `find_parent_groups` returned for the outputs that `metrics` describe.
    A list with one metric per input may be in the order of the inputs or of those outputs.
    """
    pending = _select_unlinked(metrics)
    matches = _match_named_outputs(pending, groups)
    for index in sorted(pending.keys() & subject_groups.keys()):
        if index not in matches and len(metrics) != len(groups):
            continue
        group, subject_group = groups[matches.get(index, index)], subject_groups[index]
        if group is not subject_group:
            raise StepError(
                f"Cannot determine the parents of {label}: the metric at index {index} may belong "
                f"to the input {join_names(group)!r}, but the output at that index derives from "
                f"{join_names(subject_group)!r}. Return both lists in input order, or return "
                "drafts with parents=[...]."
            )


def _select_unlinked(outputs: Sequence[Output | None]) -> dict[int, Output]:
    return {
        index: output
        for index, output in enumerate(outputs)
        if output and output.draft.declared_parents is None
    }


def _match_named_outputs(outputs: Mapping[int, Output], groups: Sequence[Group]) -> dict[int, int]:
    """Map the index of each path or draft that identifies one group to that group's index."""
    named = {index: output for index, output in outputs.items() if output.named_value is not None}
    if not named:
        return {}
    returned_inputs = _match_returned_inputs(named, groups)
    names = {index: output.draft.original_name or "" for index, output in named.items()}
    input_names = [[artifact.original_name or "" for artifact in group] for group in groups]
    new_names = {index: name for index, name in names.items() if index not in returned_inputs}
    by_prefix = match_names(
        list(new_names.values()),
        [[*aliases, join_names(group)] for aliases, group in zip(input_names, groups, strict=True)],
        set(returned_inputs.values()),
        strict=False,
    )
    matches = dict(zip(new_names, by_prefix, strict=True)) | returned_inputs
    if None in by_prefix:
        subdirectories = _get_subdirectories({index: named[index] for index in new_names})
        output_names = [[name, *subdirectories.get(index, ())] for index, name in names.items()]
        for index, match in zip(names, match_tokens(output_names, input_names), strict=True):
            if matches[index] is None:
                matches[index] = match
    return {index: match for index, match in matches.items() if match is not None}


def _get_subdirectories(outputs: Mapping[int, Output]) -> dict[int, tuple[str, ...]]:
    """Return, for each path, the directory names below the directory that has all the paths."""
    directories = {
        index: value.absolute().parent
        for index, (_, value) in outputs.items()
        if isinstance(value, Path)
    }
    root = os.path.commonpath(directories.values()) if directories else ""
    return {index: directory.relative_to(root).parts for index, directory in directories.items()}


def _match_returned_inputs(
    outputs: Mapping[int, Output], groups: Sequence[Group]
) -> dict[int, int]:
    """Map the index of each output that is an input, or an input's path, to its group's index."""
    group_indexes: dict[int | Path | None, int] = {}
    for index, group in enumerate(groups):
        for artifact in group:
            group_indexes[id(artifact)] = group_indexes[artifact.materialized_path] = index
    keys = {
        index: value if isinstance(value, Path) else id(value)
        for index, (_, value) in outputs.items()
    }
    return {index: group_indexes[key] for index, key in keys.items() if key in group_indexes}
