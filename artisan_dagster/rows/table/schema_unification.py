"""Unifies the schemas of an ingest's files, and warns about inconsistent columns."""

from collections.abc import Iterator, Sequence

import polars as pl
import pyarrow as pa

from artisan_dagster.core.errors import format_names
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.formats.json_marks import CSV_CELLS_METADATA, get_text_paths
from artisan_dagster.rows.files.column_names import group_name_variants, unify_name_variants
from artisan_dagster.rows.table.columns import build_common_schema


def unify_schemas(
    schemas: Sequence[pa.Schema], files: Sequence[str]
) -> tuple[pa.Schema, list[str]]:
    """Return the common schema, and warnings. `files[i]` is the file name of `schemas[i]`."""
    renames = unify_name_variants([schema.names for schema in schemas])
    schemas = [
        pa.schema(field.with_name(renames.get(field.name, field.name)) for field in schema)
        for schema in schemas
    ]

    def describe_types(name: str) -> list[str]:
        files_by_type: dict[str, str] = {}
        for schema, file in zip(schemas, files, strict=True):
            if name in schema.names and (field := schema.field(name)).type != pa.null():
                type_name = "JSON text" if () in get_text_paths(field) else str(field.type)
                files_by_type.setdefault(type_name.replace("large_", ""), file)
        return [f"{type_name} in {file!r}" for type_name, file in files_by_type.items()]

    try:
        merged = build_common_schema(schemas)
    except OperatorError as error:
        message = f"{error.message} It is {', '.join(describe_types(error.details['column']))}."
        raise OperatorError(error.code, message, error.details) from None
    warnings = [
        f"The column {name!r} is taken for {canonical_name!r}, its name in an earlier file."
        for name, canonical_name in renames.items()
    ]
    warnings += [
        f"The column {field.name!r} is {', '.join(type_descriptions)}, so operators see it as text."
        + ' The number 5 and the string "5" are not duplicates.'
        * (field.metadata != CSV_CELLS_METADATA)
        for field in merged
        if (field.metadata == CSV_CELLS_METADATA or () in get_text_paths(field))
        and len(type_descriptions := describe_types(field.name)) > 1
    ]
    return merged, warnings


def find_column_name_warnings(rows: pa.Table, file: str) -> Iterator[str]:
    """Yield a warning for similarly named columns that are never both non-null in a row."""
    for group in group_name_variants(rows.column_names):
        non_null = pl.DataFrame(rows.select(group)).select(pl.all().is_not_null())
        if non_null.sum_horizontal().max() == 1:
            yield (
                f"{file}: the rows spell a key differently, so {format_names(group)} are separate "
                "columns, each partly null. To make them one, spell it one way."
            )
