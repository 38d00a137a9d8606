"""Runs a native operator on in-memory rows, and generates shared test data."""

import random
from dataclasses import dataclass
from unittest import mock

import pyarrow as pa

from artisan_dagster.rows.api import run_context
from artisan_dagster.rows.api.run_context import OperatorRuntime
from artisan_dagster.rows.operators.native import OPERATORS
from artisan_dagster.rows.table import keys
from artisan_dagster.rows.validation import invocation
from artisan_dagster.rows.validation.invocation import (
    ApplyResult,
    apply_operator,
    compute_threshold_statistics,
)

NATIVE_OPERATORS = {operator.manifest.name: operator for operator in OPERATORS}

_FRAGMENTS = [
    *"aab  b c Z 9 0 _-.,@[`{/:\t\n\r\x00\x0b\x1c\x1f\x7f\x84\x85\xa0\u1680\u2003\u200b\u2028\u3000",
    *"éÉßİ²½٣я\u0301\u200d\ufffd😀\U0001d400",
    " the ",
    " THE ",
    " cat ",
]


def generate_edge_case_texts(count=400, seed=0):
    """Return texts of edge-case characters, including null, empty and very long texts."""
    rng = random.Random(seed)
    texts = ["".join(rng.choices(_FRAGMENTS, k=rng.randrange(30))) for _ in range(count)]
    return [None, "", *texts, "word é " * 200_000, "x" * 70_000, " ", "plain ascii", None, ""]


def generate_text(rng, length):
    return " ".join(f"w{rng.randrange(50_000)}" for _ in range(length))


def build_table(rows):
    """Build a table from a table, a dict of columns, or a list of `text` values."""
    return pa.table({"text": rows} if isinstance(rows, list) else rows)


@dataclass
class OperatorRun:
    input_rows: pa.Table
    applied: ApplyResult

    @property
    def kept(self):
        return self.applied.positions.tolist()

    @property
    def report(self):
        return self.applied.report

    def __getitem__(self, column):
        return self.applied.rows[column].to_pylist()

    @property
    def events(self):
        """The events by row index, each with the index of its `related` row."""
        identities = zip(
            *self.input_rows.select(["_dw_row_key", "_dw_occurrence"]).to_pydict().values(),
            strict=True,
        )
        index_by_identity = {identity: index for index, identity in enumerate(identities)}
        return {
            index_by_identity[e["row_key"], e["occurrence"]]: e
            | {"related": index_by_identity.get((e["related_row_key"], e["related_occurrence"]))}
            for e in self.applied.events.to_pylist()
        }


def run_operator(name, rows, content=("text",), *, batch_rows=10_000, recipe_seed=0, **params):
    input_rows = keys.assign_identities(build_table(rows), list(content))
    with (
        mock.patch.object(run_context, "BATCH_ROWS", batch_rows),
        mock.patch.object(invocation, "BATCH_ROWS", batch_rows),
    ):
        runtime = OperatorRuntime(seed=recipe_seed)
        return OperatorRun(
            input_rows,
            apply_operator(NATIVE_OPERATORS[name], params, input_rows, list(content), runtime),
        )


def compute_statistic(name, rows, content=("text",), **params):
    (values,) = compute_threshold_statistics(
        NATIVE_OPERATORS[name], params, build_table(rows), list(content)
    ).values()
    return [None if value != value else value for value in values.tolist()]


def build_chat(*texts):
    return [
        {"role": ("user", "assistant")[index % 2], "content": text}
        for index, text in enumerate(texts)
    ]
