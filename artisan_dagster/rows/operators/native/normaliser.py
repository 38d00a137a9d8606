"""`normaliser`: converts every chat turn to the fields `role` and `content`."""

from collections.abc import Mapping, Sequence
from functools import partial

import polars as pl
import pyarrow as pa

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.formats.json_marks import get_marks, get_text_paths, set_marks
from artisan_dagster.rows.api.events import get_identities
from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import OperatorResult, Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.operators.native.mixed_json import TEXT_FIELDS, decode_mixed, encode_mixed
from artisan_dagster.rows.operators.native.params import (
    ColumnOperator,
    declare_name_list,
    declare_param,
    declare_params,
)
from artisan_dagster.rows.operators.native.texts import edit_items, get_list_columns
from artisan_dagster.rows.table.columns import get_user_columns, require_new_column

_ROLE_FIELDS = ("role", "from", "speaker")
_CALL_FIELDS = ("tool_calls", "function_call")
_ALIASES = {
    "system": (),
    "developer": (),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"),
    "tool": ("function", "observation", "function_response"),
}
_ROLES = {alias: role for role, aliases in _ALIASES.items() for alias in (role, *aliases)}
_KEY_VALUE_LIST = {"items": {"type": "string", "pattern": "^[^=]+=[^=]+$"}, "default": []}


class Normaliser(ColumnOperator):
    manifest = OperatorManifest(
        name="normaliser",
        version="1",
        kind="mapper",
        description="Turn ShareGPT and similar chats into turns of role and content.",
        params_schema=declare_params(
            chat_columns=declare_name_list(
                "Chat columns", "The lists of turns. By default, those among the content columns."
            ),
            roles=declare_param(
                "array",
                "More roles",
                "Further speakers, each as `speaker=role`.",
                hint="customer=user",
                **_KEY_VALUE_LIST,
            ),
            rename=declare_param(
                "array",
                "Rename",
                "Metadata columns to rename, each as `old=new`.",
                advanced=True,
                **_KEY_VALUE_LIST,
            ),
        ),
    )
    column_params = ("chat_columns",)

    def columns_for(self, params: Params) -> list[str]:
        return [*super().columns_for(params), *_parse_key_values(params["rename"])]

    def columns_after(self, params: Params, columns: Sequence[str]) -> list[str]:
        renamed = _parse_key_values(params["rename"])
        return [renamed.get(name, name) for name in columns]

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        roles = _ROLES | {
            name.lower(): role for name, role in _parse_key_values(params["roles"]).items()
        }
        output, changed_turns = batch, pl.zeros(batch.num_rows, pl.UInt32, eager=True)
        error = pl.repeat(None, batch.num_rows, dtype=pl.String, eager=True)
        for chat in get_list_columns(batch, params.get("chat_columns", ()), ctx.content_columns):
            original_field = batch.schema.field(chat.name)
            mixed_fields = {path[-1] for path in get_text_paths(original_field) if len(path) == 2}
            normalised = edit_items(
                chat, partial(_normalise_turns, roles=roles, mixed_fields=mixed_fields)
            )
            field = pl.element().struct.field
            changed_turns += normalised.list.eval(field("changed")).list.sum().fill_null(0)
            error = error.fill_null(
                normalised.list.eval(field("error")).list.drop_nulls().list.first()
            )
            chats = normalised.list.eval(field("turn")).to_arrow()
            index = output.column_names.index(original_field.name)
            output = output.set_column(
                index, _move_text_marks(original_field).with_type(chats.type), chats
            )
        changed, kept = changed_turns > 0, error.is_null()
        for old, new in _parse_key_values(params["rename"]).items():
            if old in ctx.content_columns or not get_user_columns([old]):
                message = f"{old!r} cannot be renamed: it is not a metadata column."
                raise OperatorError("column_protected", message, {"column": old})
            require_new_column(output.column_names, new)
            output = output.rename_columns({old: new})
            changed |= pl.Series(batch[old].is_valid())
        rows = get_identities(batch)
        events = [
            ctx.drop(
                rows.filter(~kept),
                "unmappable",
                "A turn has no known role, or no content.",
                statistic_name="turn",
                statistic_text=error.drop_nulls(),
            ),
            ctx.change(
                rows.filter(changed & kept),
                "normalised",
                "The row was put in the standard form.",
                statistic_name="turns_changed",
                statistic_value=changed_turns.filter(changed & kept),
            ),
        ]
        return OperatorResult(output.filter(kept.to_arrow()), events)


def _parse_key_values(pairs: list[str]) -> dict[str, str]:
    return {old.strip(): new.strip() for old, _, new in (pair.partition("=") for pair in pairs)}


def _move_text_marks(field: pa.Field) -> pa.Field:
    """Move the JSON type marks of the turns' text fields to `content`."""
    marks = [
        (*mark[:2], "content", *mark[3:]) if mark[2:] and mark[2] in TEXT_FIELDS else mark
        for mark in get_marks(field)
    ]
    return set_marks(field, list(dict.fromkeys(marks)))


def _normalise_turns(
    turns: pl.Series, roles: Mapping[str, str], mixed_fields: set[str | int]
) -> pl.Series:
    """Return a struct per turn: the normalised `turn`, a `changed` flag and a nullable `error`."""
    fields = turns.struct.unnest().to_dict() if turns.dtype == pl.Struct else {}
    nulls = pl.repeat(None, len(turns), dtype=pl.String, eager=True)
    speakers = [fields.pop(name, nulls).cast(pl.String) for name in _ROLE_FIELDS]
    contents = {name: fields.pop(name, nulls) for name in TEXT_FIELDS}
    speaker = pl.select(pl.coalesce(speakers)).to_series()
    role = speaker.str.strip_chars().str.to_lowercase().replace_strict(roles, default=None)
    content, text = _merge_content_fields(contents, mixed_fields)
    calls = [name for name in _CALL_FIELDS if name in fields]
    payloads = [
        text,
        *(
            decode_mixed(fields[n], flatten=False) if n in mixed_fields else fields[n]
            for n in calls
        ),
    ]
    error = (
        pl.when(role.is_null())
        .then("unknown role: " + pl.lit(speaker).str.head(80).fill_null("none"))
        .when(pl.all_horizontal(part.is_null() for part in payloads))
        .then(pl.lit("no content"))
    )
    moved = (other.is_not_null() for other in (*speakers[1:], *[*contents.values()][1:]))
    changed = pl.any_horizontal(role.ne_missing(speaker), *moved)
    if mixed_fields and content.dtype == contents["content"].dtype:
        # The JSON encoding of the content may have changed.
        changed |= content.ne_missing(contents["content"])
    turn = pl.DataFrame({"role": role, "content": content, **fields}).to_struct()
    return pl.select(turn=turn, changed=changed, error=error).to_struct()


def _merge_content_fields(
    fields: dict[str, pl.Series], mixed_fields: set[str | int]
) -> tuple[pl.Series, pl.Series]:
    """Coalesce the text `fields`, and return the result in its stored and decoded forms."""
    non_null = {name: v for name, v in fields.items() if v.null_count() < len(v)}
    dtypes = {values.dtype for values in non_null.values()}
    if len(dtypes) > 1 and any(dtype.is_nested() for dtype in dtypes):
        message = (
            f"The turn fields {' and '.join(non_null)} have different types and cannot be merged."
        )
        raise OperatorError("column_type_conflict", message)
    if not (dtypes == {pl.String} and mixed_fields & {*fields}):
        merged = pl.select(pl.coalesce([*non_null.values()] or [fields["content"]])).to_series()
        return merged, merged
    encoded = [
        values if name in mixed_fields else encode_mixed(values)
        for name, values in non_null.items()
    ]
    merged = pl.select(pl.coalesce(encoded)).to_series()
    return merged, decode_mixed(merged, flatten=False)
