"""Valid operators of every kind, callbacks that violate the contract, and JSONL file access."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from artisan_dagster import OperatorManifest, OperatorResult, RowOperator

KEY, OCCURRENCE, SPLIT = "_dw_row_key", "_dw_occurrence", "_dw_split"


def write_jsonl(path, rows):
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def build_schema(**properties):
    return {"type": "object", "additionalProperties": False, "properties": properties}


def replace_column(batch, name, values):
    return batch.set_column(batch.column_names.index(name), name, pa.array(values))


class Lower(RowOperator):
    manifest = OperatorManifest(name="lower", version="1", kind="mapper")

    def run(self, batch, params, ctx):
        lowered = pc.utf8_lower(batch["text"])
        edited = batch.filter(pc.not_equal(lowered, batch["text"]))
        changed = ctx.change(edited, "lowered", "It had capitals.", statistic_name="has_upper")
        return OperatorResult(
            batch.set_column(batch.column_names.index("text"), "text", lowered), [changed]
        )


class MaxLengthFilter(RowOperator):
    """A filter that iterates over rows and returns an explicit, reordered output."""

    manifest = OperatorManifest(
        name="max_length",
        version="1",
        kind="filter",
        params_schema=build_schema(limit={"type": "integer", "minimum": 0, "default": 3}),
    )

    def run(self, batch, params, ctx):
        kept, events = [], []
        for row in batch.to_pylist():
            if (length := len(row["text"] or "")) <= params["limit"]:
                kept.append(row)
                continue
            events.append(
                ctx.drop(
                    row,
                    "too_long",
                    "The text is too long.",
                    statistic_name="length",
                    statistic_value=length,
                    threshold=params["limit"],
                    comparator=">",
                )
            )
        return OperatorResult(pa.Table.from_pylist(kept[::-1], batch.schema), events)


class RandomFilter(RowOperator):
    manifest = OperatorManifest(name="random_filter", version="1", kind="filter")

    def run(self, batch, params, ctx):
        rows = batch.filter(pa.array(ctx.rng.random(batch.num_rows) < 0.3))
        dropped = ctx.drop(rows, "random", "Dropped at random.", statistic_name="draw")
        return OperatorResult(None, [dropped])


class Echo(RowOperator):
    manifest = OperatorManifest(name="echo", version="1", kind="generator")

    def run(self, batch, params, ctx):
        parents = batch.filter(pa.array(ctx.draws(batch) < 0.5))
        new = pa.table({"text": pc.utf8_slice_codeunits(parents["text"], 0, 1)})
        return OperatorResult(
            batch,
            [ctx.add(new, "echo", "The parent's first character.", parents=parents)],
            added=new,
        )


class Vowel(RowOperator):
    """A labeler whose column is all null, and so has the null type, in many batches."""

    manifest = OperatorManifest(name="vowel", version="1", kind="labeler")

    def run(self, batch, params, ctx):
        labels = ["yes" if text == "a" else None for text in batch["text"].to_pylist()]
        name = f"vowel_{sum(name.startswith('vowel') for name in batch.column_names)}"
        return OperatorResult(batch.append_column(name, pa.array(labels)))


class OddRowMapper(RowOperator):
    """A dataset-scope mapper that returns the entire table."""

    manifest = OperatorManifest(name="numbered", version="1", kind="mapper", scope="dataset")

    def run(self, batch, params, ctx):
        assert batch.num_rows == 0
        rows = pa.concat_tables([batch, *ctx.input_reader()])
        texts = [
            str(index % 3) if index % 2 else text
            for index, text in enumerate(rows["text"].to_pylist())
        ]
        odd = rows.take(pa.array(range(1, rows.num_rows, 2), pa.int64()))
        changed = ctx.change(odd, "odd", "Its index is odd.", statistic_name="index")
        return OperatorResult(
            replace_column(rows, "text", texts), [changed], report={"rows": rows.num_rows}
        )


VALID_OPERATORS = [Lower(), MaxLengthFilter(), RandomFilter(), Echo(), Vowel(), OddRowMapper()]


def _drop_rows(ctx, rows):
    return ctx.drop(rows, "test", "For the test.", statistic_name="constant")


def _change_rows(ctx, rows):
    return ctx.change(rows, "test", "For the test.", statistic_name="constant")


def _add_row(ctx):
    return ctx.add(_NEW_ROW, "test", "For the test.")


def _edit_first_row(batch, name, value):
    return replace_column(batch, name, [value, *batch[name].to_pylist()[1:]])


_NEW_ROW = pa.table({"text": ["new"]})
_UNKNOWN_ROW = {KEY: "0" * 64, OCCURRENCE: 0}

# Each case is (operator kind, expected text in the error, callback for the result's arguments).
VIOLATION_CASES = {
    "lost": ("filter", "lost", lambda b, ctx: (b[1:],)),
    "lost_copy": ("filter", "lost", lambda b, ctx: (b.filter(pc.equal(b[OCCURRENCE], 0)),)),
    "duplicated": (
        "filter",
        "duplicated_in_output",
        lambda b, ctx: (pa.concat_tables([b, b[:1]]),),
    ),
    "two_events": (
        "filter",
        "accounted_twice",
        lambda b, ctx: (b[1:], [_drop_rows(ctx, b[:1])] * 2),
    ),
    "two_events_implied": (
        "filter",
        "accounted_twice",
        lambda b, ctx: (None, [_drop_rows(ctx, b[:1])] * 2),
    ),
    "unknown_row": (
        "filter",
        "event_for_unknown_row",
        lambda b, ctx: (b, [_drop_rows(ctx, _UNKNOWN_ROW)]),
    ),
    "dropped_and_kept": (
        "filter",
        "dropped_and_kept",
        lambda b, ctx: (b, [_drop_rows(ctx, b[:1])]),
    ),
    "forged_key": (
        "filter",
        "unaccounted_output",
        lambda b, ctx: (_edit_first_row(b, KEY, "0" * 64),),
    ),
    "added_without_event": ("generator", "unaccounted_output", lambda b, ctx: (b, [], _NEW_ROW)),
    "changed_row_missing": (
        "mapper",
        "changed_row_missing",
        lambda b, ctx: (b[1:], [_change_rows(ctx, b[:1])]),
    ),
    "added_row_missing": ("generator", "added_row_missing", lambda b, ctx: (b, [_add_row(ctx)])),
    "undeclared_text": (
        "mapper",
        "changed_without_event",
        lambda b, ctx: (_edit_first_row(b, "text", "x"),),
    ),
    "undeclared_space": (
        "mapper",
        "changed_without_event",
        lambda b, ctx: (_edit_first_row(b, "text", "bad "),),
    ),
    "undeclared_metadata": (
        "filter",
        "changed_without_event",
        lambda b, ctx: (_edit_first_row(b, "id", 99),),
    ),
    "undeclared_nested": (
        "labeler",
        "changed_without_event",
        lambda b, ctx: (_edit_first_row(b, "tags", []),),
    ),
    "undeclared_removal": (
        "mapper",
        "changed_without_event",
        lambda b, ctx: (b.drop_columns("id"),),
    ),
    "forged_source": (
        "mapper",
        "changed_without_event",
        lambda b, ctx: (_edit_first_row(b, "_dw_source_id", "x"), [_change_rows(ctx, b[:1])]),
    ),
    "undeclared_split": (
        "selector",
        "split_changed_without_event",
        lambda b, ctx: (_edit_first_row(b, SPLIT, "x"),),
    ),
    "other_split": (
        "selector",
        "split_changed_without_event",
        lambda b, ctx: (_edit_first_row(b, SPLIT, "x"), [ctx.assign_split(b[:1], "y", "c", "r")]),
    ),
    "event_not_returned": (
        "filter",
        "event_invalid",
        lambda b, ctx: (_drop_rows(ctx, b[:1]) and None,),
    ),
    "no_reason": ("filter", "event_invalid", lambda b, ctx: (None, [ctx.drop(b[:1], "code")])),
    "no_content": ("mapper", "column_protected", lambda b, ctx: (b.drop_columns("text"),)),
    "reserved": ("labeler", "reserved_column", lambda b, ctx: (b.append_column("_dw_x", b["id"]),)),
    "new_role": (
        "labeler",
        "column_protected",
        lambda b, ctx: (b, [], None, None, {"id": "content"}),
    ),
    "raises": ("filter", "ZeroDivisionError", lambda b, ctx: 1 / 0),
}

EFFECTS = {
    "drop": lambda b, ctx: (b[1:], [_drop_rows(ctx, b[:1])]),
    "change": lambda b, ctx: (_edit_first_row(b, "text", "x"), [_change_rows(ctx, b[:1])]),
    "add_columns": lambda b, ctx: (b.append_column("extra", b["id"]),),
    "add_rows": lambda b, ctx: (b, [_add_row(ctx)], _NEW_ROW),
    "assign_split": lambda b, ctx: (None, [ctx.assign_split(b[:1], "test", "c", "r")]),
}


class CallbackOperator(RowOperator):
    """Returns the result of `callback` in dataset scope, or if a batch starts with `bad`."""

    def __init__(self, kind, callback, scope="row"):
        self.manifest = OperatorManifest(name="callback", version="1", kind=kind, scope=scope)
        self.callback = callback

    def run(self, batch, params, ctx):
        if self.manifest.scope == "dataset":
            batch = ctx.input_reader.read_all()
        elif batch["text"][0].as_py() != "bad":
            return OperatorResult(batch)
        return OperatorResult(*self.callback(batch, ctx))
