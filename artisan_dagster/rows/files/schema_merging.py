"""Unifies the schemas of several files, as if their rows had been in one file."""

from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.formats.arrow_types import is_json_compatible
from artisan_dagster.formats.json_marks import CSV_CELLS_METADATA, Mark, get_marks, set_marks

_TEXT = pa.large_string()
_MarkedType = tuple[pa.DataType, list[Mark]]
"""A type at some path in a column, and the column's marks."""


def merge_schemas(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Unify schemas and their marks. A path whose JSON types conflict becomes text.

    `json_marks.respelled` converts such a column, and a cast any other. Types that JSON lacks, such
    as a time beside a number, raise `column_type_conflict`.
    """
    columns: dict[str, list[pa.Field]] = {}
    for schema in schemas:
        for field in schema:
            columns.setdefault(field.name, []).append(field)
    return pa.schema(map(_merge_fields, columns.values()))


def _merge_fields(candidates: list[pa.Field]) -> pa.Field:
    fields = [field for field in candidates if field.type != pa.null()] or candidates
    if all(field.equals(fields[0], check_metadata=True) for field in fields):
        return fields[0]
    name = fields[0].name
    kind, marks = _merge_types(name, (), [(field.type, get_marks(field)) for field in fields])
    cells = [field.metadata == CSV_CELLS_METADATA for field in fields if field.type == _TEXT]
    if any(cells) and (all(cells) or not marks):
        return pa.field(name, _TEXT, metadata=CSV_CELLS_METADATA)
    return set_marks(pa.field(name, kind), marks)


def _merge_types(name: str, path: Mark, candidates: list[_MarkedType]) -> _MarkedType:
    """Return the common type at `path`, and the marks at and below it."""
    non_null = [(kind, marks) for kind, marks in candidates if kind != pa.null()] or candidates
    kinds, marks = (
        [kind for kind, _ in non_null],
        [mark for _, own_marks in non_null for mark in own_marks],
    )
    if all(map(pa.types.is_large_list, kinds)):
        item, below = _merge_types(
            name, (*path, 0), [(kind.value_type, own_marks) for kind, own_marks in non_null]
        )
        return pa.large_list(item), below
    if all(map(pa.types.is_struct, kinds)):
        children, below = {}, []
        for key in dict.fromkeys(key for kind in kinds for key in kind.names):
            having = [
                (kind.field(key).type, own_marks)
                for kind, own_marks in non_null
                if key in kind.names
            ]
            children[key], inner = _merge_types(name, (*path, key), having)
            optional: Mark = ("optional", *path, key)
            below += (
                [optional, *inner] if len(having) < len(non_null) or optional in marks else inner
            )
        return pa.struct(children), below
    if ("text", *path) not in marks:
        with suppress(pa.ArrowTypeError, pa.ArrowInvalid):
            schemas = [pa.schema({name: kind}) for kind in kinds]
            kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
            bare = ("whole", *path) in marks or any(map(pa.types.is_integer, kinds))
            return kind, [("whole", *path)] if bare and pa.types.is_floating(kind) else []
    if all(map(is_json_compatible, kinds)):
        return _TEXT, [("text", *path)]
    location = "".join(f"[{step!r}]" if step else "[]" for step in path)
    type_names = " and ".join(dict.fromkeys(str(kind).replace("large_", "") for kind in kinds))
    raise OperatorError(
        "column_type_conflict",
        f"The column {name!r}{location} holds {type_names} in different rows, and no one type "
        "holds them all. Give it one type everywhere, or another name where it differs.",
        {"column": name},
    )
