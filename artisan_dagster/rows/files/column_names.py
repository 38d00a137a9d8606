"""Matches column names that differ only in letter case or surrounding whitespace."""

from collections.abc import Iterable, Sequence

from artisan_dagster.artifacts.shards import normalize_column_name
from artisan_dagster.core.errors import format_names
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.formats.batches import ParsedBatch
from artisan_dagster.formats.text_decoding import TextFile


def group_name_variants(names: Iterable[str]) -> list[list[str]]:
    """Return each group of names that differ only in case or surrounding whitespace."""
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        groups.setdefault(normalize_column_name(name), []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def unify_name_variants(files: Sequence[Sequence[str]]) -> dict[str, str]:
    """Map each name variant to its first spelling, unless one file has two of the variants."""
    groups = group_name_variants(name for names in files for name in names)
    return {
        name: first
        for first, *others in groups
        if all(len({first, *others}.intersection(names)) < 2 for names in files)
        for name in others
    }


def rename_content_columns(
    batch: ParsedBatch, content: Sequence[str], file: TextFile
) -> ParsedBatch:
    """Rename the only case-insensitive match of each missing content column to its name."""
    names = batch.rows.column_names
    if set(content) <= set(names):
        return batch
    for requested in (name for name in content if name not in names):
        matches = [
            name
            for name in names
            if normalize_column_name(name) == normalize_column_name(requested)
            and name not in content
        ]
        if len(matches) > 1:
            raise OperatorError(
                "column_not_found",
                f"{file.name} has no column {requested!r}, and each of {format_names(matches)} could be "
                "meant. Name one of them exactly in content_columns.",
                {"column": requested, "available": matches},
            )
        for name in matches:
            file.emit_warning(f"the column {name!r} is taken for the content column {requested!r}")
            names[names.index(name)] = requested
    return batch._replace(rows=batch.rows.rename_columns(names))
