"""`normalize_whitespace`: trims text, and replaces non-standard spaces with U+0020."""

from functools import partial

import polars as pl
import pyarrow as pa

from artisan_dagster.formats.json_marks import get_text_paths
from artisan_dagster.rows.api.events import get_identities
from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import OperatorResult, Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.operators.native import texts
from artisan_dagster.rows.operators.native.params import (
    COLUMN,
    ColumnOperator,
    declare_enum,
    declare_params,
)
from artisan_dagster.rows.table.canonical_json import SPACES
from artisan_dagster.rows.table.columns import with_column

# U+200C and U+200D are excluded: they shape Persian and Indic words, and join emoji.
_NONSTANDARD_SPACE = r"[\t\x84\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufffc]"


class NormalizeWhitespace(ColumnOperator):
    manifest = OperatorManifest(
        name="normalize_whitespace",
        version="1",
        kind="mapper",
        description="Trim text, and turn tabs, no-break spaces and other odd spaces into plain ones.",
        params_schema=declare_params(
            column=COLUMN,
            collapse=declare_enum(
                "Collapse runs",
                "Which runs become one space: none, runs of spaces, or all whitespace with line breaks.",
                ["none", "spaces", "all"],
                default="none",
            ),
        ),
    )

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        output, changed = batch, pl.repeat(False, batch.num_rows, eager=True)
        removed = pl.zeros(batch.num_rows, pl.UInt32, eager=True)
        for old in texts.get_text_columns(batch, params.get("column"), ctx.content_columns):
            new = texts.edit_texts(
                batch, old.name, partial(_normalize_text, collapse=params["collapse"])
            )
            # For a mixed-type JSON column, `old` is decoded, so compare with the stored values.
            mixed = get_text_paths(batch.schema.field(old.name))
            differs = new.ne_missing(pl.Series(batch[old.name]) if mixed else old)
            if differs.any():
                output, changed = with_column(output, old.name, new.to_arrow()), changed | differs
                new = texts.read_column(output, old.name, flatten=True) if mixed else new
                removed += _count_characters(old) - _count_characters(new)
        if not changed.any():
            return OperatorResult(None)
        event = ctx.change(
            get_identities(batch).filter(changed),
            "whitespace_normalized",
            "The text's whitespace was normalized.",
            statistic_name="characters_removed",
            statistic_value=removed.filter(changed),
        )
        return OperatorResult(output, [event])


def _normalize_text(values: pl.Series, collapse: str) -> pl.Series:
    candidates = texts.has_non_ascii(values) | values.str.contains("\t", literal=True)
    values = texts.edit_where(
        values, candidates, lambda subset: subset.str.replace_all(_NONSTANDARD_SPACE, " ")
    )
    if collapse == "all":
        return texts.collapse_whitespace(values)
    values = values.str.strip_chars(SPACES)
    return values.str.replace_all("  +", " ") if collapse == "spaces" else values


def _count_characters(values: pl.Series) -> pl.Series:
    return texts.flatten_text(values).str.len_chars().fill_null(0)
