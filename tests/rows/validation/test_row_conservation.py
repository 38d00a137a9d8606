"""Row conservation and row keys hold for any operator result and any shard size."""

import hashlib
import json
import random
import unicodedata

import polars as pl
import pyarrow as pa
import pytest
from sample_row_operators import (
    EFFECTS,
    KEY,
    OCCURRENCE,
    VALID_OPERATORS,
    VIOLATION_CASES,
    CallbackOperator,
    Echo,
    Lower,
    write_jsonl,
)

from artisan_dagster import (
    IngestRows,
    OperatorError,
    PipelineManager,
    Registry,
    RowTable,
    apply_operator,
    build_recipe,
    row_operation,
    verify,
)
from artisan_dagster.rows.table import keys
from artisan_dagster.rows.validation import column_diff

ALLOWED = {
    "filter": {"drop"},
    "deduplicator": {"drop"},
    "selector": {"drop", "assign_split"},
    "mapper": {"change", "add_columns", "drop"},
    "labeler": {"add_columns", "drop"},
    "generator": {"add_rows"},
    "report": set(),
    "exporter": set(),
}
TEXTS = ["fine", "good", "nice", "bad", "bad", "last"]
ROWS = [{"id": index, "text": text, "tags": ["t"]} for index, text in enumerate(TEXTS)]


@pytest.fixture(scope="module")
def two_shards(tmp_path_factory):
    """A pipeline and a two-shard table. `CallbackOperator` passes the first shard through."""
    directory = tmp_path_factory.mktemp("violations")
    with PipelineManager.create(
        "violations", directory / "delta", failure_policy="continue"
    ) as pipeline:
        params = {"content_columns": ["text"], "shard_rows": 3}
        table = pipeline.run(IngestRows, [write_jsonl(directory / "in.jsonl", ROWS)], params)
        yield pipeline, table.output("rows")


def assert_nothing_published(two_shards, operator, *expected_texts):
    pipeline, table = two_shards
    events = pipeline.config.delta_root / "row_events"
    before = pl.read_delta(str(events)).height
    result = pipeline.run(row_operation(operator), table)
    assert result.status == "failed"
    assert all(name in result.failures[0].error for name in expected_texts), result.failures[
        0
    ].error
    assert len(result.artifacts("rows")) == len(result.artifacts("events")) == 0
    assert pl.read_delta(str(events)).height == before


@pytest.mark.parametrize("case", VIOLATION_CASES)
def test_a_contract_violation_fails_the_step_and_publishes_nothing(two_shards, case):
    kind, violation, callback = VIOLATION_CASES[case]
    assert_nothing_published(two_shards, CallbackOperator(kind, callback), f"{violation}:")


@pytest.mark.parametrize(
    "case", ["lost", "two_events_implied", "undeclared_metadata", "added_row_missing"]
)
def test_dataset_scope_is_checked_too(two_shards, case):
    kind, violation, callback = VIOLATION_CASES[case]
    assert_nothing_published(
        two_shards, CallbackOperator(kind, callback, "dataset"), f"{violation}:"
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ALLOWED)
def test_each_kind_is_limited_to_its_allowed_effects(two_shards, kind):
    for effect, callback in EFFECTS.items():
        if effect in ALLOWED[kind]:
            applied = apply_operator(
                CallbackOperator(kind, callback), {}, pa.Table.from_pylist(ROWS[3:]), ["text"]
            )
            assert applied.events.num_rows == (effect != "add_columns")
        else:
            assert_nothing_published(
                two_shards, CallbackOperator(kind, callback), "kind_effect_violated", effect
            )


def test_a_failed_step_does_not_publish_the_events_of_valid_shards(two_shards):
    class ValidOnFirstShard(CallbackOperator):
        def run(self, batch, params, ctx):
            callback = self.callback if batch["text"][0].as_py() == "bad" else EFFECTS["drop"]
            return type(super().run(batch[2:], params, ctx))(*callback(batch, ctx))

    assert_nothing_published(
        two_shards, ValidOnFirstShard("filter", VIOLATION_CASES["lost"][2]), "lost:"
    )


def test_a_violation_lists_twenty_rows_and_counts_all():
    table = pa.table({"text": ["bad"] * 50})
    with pytest.raises(OperatorError) as caught:
        apply_operator(CallbackOperator("filter", lambda b, ctx: (b[:0],)), {}, table, ["text"])
    lost = caught.value.details["faults"]["lost"]
    assert (caught.value.code, lost["count"]) == ("conservation_violated", 50)
    assert [occurrence for _, occurrence in lost["samples"]] == list(range(20))


def list_identities(table):
    return list(zip(table[KEY].to_pylist(), table[OCCURRENCE].to_pylist(), strict=True))


def compute_reference_key(**content):
    def normalize_value(text):
        return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n").strip()

    content = {name: normalize_value(v) if isinstance(v, str) else v for name, v in content.items()}
    text = json.dumps(content, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return hashlib.sha256(f"dw.rowkey/v1\n{text}".encode()).hexdigest()


def compute_keys(table, *content):
    no_op = CallbackOperator("report", lambda b, ctx: (None,), "dataset")
    return apply_operator(no_op, {}, table, content).rows[KEY].to_pylist()


def test_row_keys_follow_the_scheme():
    rng = random.Random(0)
    alphabet = [*map(chr, range(0x30)), *'a"\\\x7f\x85\xa0e\u0301\u2028\u3000\u212b😀', "\r\n"]
    texts = [None, *("".join(rng.choices(alphabet, k=rng.randrange(6))) for _ in range(3000))]
    table = pa.table({"^z.*$": texts, "a": texts[::-1], "n": range(len(texts))})
    for names in (["^z.*$"], ["^z.*$", "a"], ["a", "n"]):
        assert compute_keys(table, *names) == [
            compute_reference_key(**row) for row in table.select(names).to_pylist()
        ]
    pinned = "419ff9bc95beb2477e10849e90e18fe9d890db77aa56a824088607c7e737e8ad"
    assert compute_keys(pa.table({"text": ["hi"]}), "text") == [pinned]


def random_value(rng, kind):
    if rng.random() < 0.15:
        return None
    if pa.types.is_struct(kind):
        return {field.name: random_value(rng, field.type) for field in kind}
    if pa.types.is_large_list(kind):
        return [random_value(rng, kind.value_type) for _ in range(rng.randrange(3))]
    texts = ["", " a", 'e\u0301\r\n"}', "null"]
    choices = {
        "large_string": texts,
        "int64": [-1, 2],
        "double": [2.0, 1e-7],
        "bool": [True, False],
    }
    return rng.choice(choices.get(str(kind), [None]))


def random_type(rng, depth):
    if depth and rng.random() < 0.8:
        fields = [(name, random_type(rng, depth - 1)) for name in rng.sample('zé"a', 2)]
        return rng.choice([pa.struct(fields), pa.large_list(fields[0][1])])
    return rng.choice([pa.large_string(), pa.int64(), pa.float64(), pa.bool_(), pa.null()])


def random_column(rng, kind):
    """Return a chunked array of two slices, with nonzero offsets, of a longer array."""
    values = pa.array([random_value(rng, kind) for _ in range(70)], kind)
    return pa.chunked_array([values[3:30], values[35:68]])


def strip_null_fields(value, leaf):
    if isinstance(value, dict):
        return {
            key: strip_null_fields(item, leaf) for key, item in value.items() if item is not None
        }
    return (
        [strip_null_fields(item, leaf) for item in value]
        if isinstance(value, list)
        else leaf(value)
    )


@pytest.mark.parametrize("seed", range(60))
def test_nested_keys_and_diffs_match_a_python_reference(seed):
    def normalize_value(value):
        if isinstance(value, str):
            return unicodedata.normalize("NFC", value).replace("\r\n", "\n").strip()
        return 2 if value == 2 else value

    def compute_key(value):
        row = {"x": strip_null_fields(value, normalize_value)}
        text = json.dumps(row, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        return hashlib.sha256(f"dw.rowkey/v1\n{text}".encode()).hexdigest()

    def to_comparable(column):
        return [strip_null_fields(v, lambda leaf: (leaf is True, leaf)) for v in column.to_pylist()]

    rng = random.Random(seed)
    old = random_column(rng, random_type(rng, 3))
    assert keys.compute_row_keys(pa.table({"x": old}), ["x"]).to_list() == list(
        map(compute_key, old.to_pylist())
    )
    assert keys.compute_row_keys(pa.table({"x": old[:0]}), ["x"]).is_empty()
    for kind in (old.type, random_type(rng, 3)):
        new = random_column(rng, kind)
        expected = [a != b for a, b in zip(to_comparable(old), to_comparable(new), strict=True)]
        assert column_diff.diff_column(old, new).to_list() == expected


def test_rows_that_are_not_rehashed_have_the_same_key():
    rng = random.Random(0)
    alphabet = " \t\r\n\x1c\x85\xa0\u2000\u200b\u0301\u00e9e"
    texts = [None, *("".join(rng.choices(alphabet, k=rng.randrange(4))) for _ in range(5000))]
    trimmed = ["a"] * 100  # Without this prefix, the sample shows no saving and all are rehashed.
    before, after = (pa.table({"text": trimmed + rng.sample(texts, len(texts))}) for _ in range(2))
    same = pl.Series(compute_keys(before, "text")) == pl.Series(compute_keys(after, "text"))
    skipped = same.filter(~keys.find_rows_to_rehash(before, after))
    assert len(skipped) > 600 and skipped.all()


def test_a_key_does_not_depend_on_column_type_widening():
    turn = {"role": "user", "content": "hi"}
    alone = pa.table({"chat": [[turn]], "n": [1]})
    with_other_row = pa.table({"chat": [[turn], [turn | {"name": "x"}]], "n": [1, 1.5]})
    assert compute_keys(alone, "chat", "n") == compute_keys(with_other_row, "chat", "n")[:1]


@pytest.mark.parametrize("value", [b"bytes", float("nan")])
def test_an_unsupported_content_type_is_rejected(value):
    with pytest.raises(OperatorError, match=r"rowkey_unsupported_type.*'x'"):
        compute_keys(pa.table({"x": [value]}), "x")


def test_a_new_key_gets_the_lowest_occurrence_unused_in_the_input():
    rows = apply_operator(Lower(), {}, pa.table({"text": ["A", "a", "a", "a", "A"]}), ["text"]).rows
    assert rows[OCCURRENCE].to_pylist() == [3, 0, 1, 2, 4]
    gapped = rows.take([2, 4]).set_column(0, "text", pa.array(["a", "a"]))
    upper = apply_operator(Echo(), {}, pa.concat_tables([gapped]), ["text"])
    added = [
        n
        for (_, n), index in zip(list_identities(upper.rows), upper.positions, strict=True)
        if index < 0
    ]
    assert added and added == [0, 2][: len(added)]


NATIVE = [
    {"operator": "normalize_whitespace@1"},
    {"operator": "dedup_exact@1"},
    {"operator": "length_band@1", "params": {"min_length": 2}},
    {"operator": "sample@1", "params": {"mode": "fraction", "fraction": 0.7}},
    {"operator": "split@1"},
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_recipes_conserve_rows_for_any_shard_size(seed, tmp_path, new_pipeline):
    rng = random.Random(seed)
    texts = ["a", "A", "b", " a", "ab", "AB\t", "abcde", "0", "é", ""]
    rows = [{"id": index, "text": rng.choice(texts)} for index in range(rng.randrange(20, 40))]
    split_index = rng.randrange(len(rows))
    files = [
        write_jsonl(tmp_path / f"{n}.jsonl", part)
        for n, part in enumerate((rows[:split_index], rows[split_index:]))
    ]
    choices = [*({"operator": operator.manifest.ref} for operator in VALID_OPERATORS), *NATIVE]
    steps = rng.choices(choices, k=5)

    tables = []
    for size, method_name, workers, backend in (
        (10_000, "run", 1, "in_process"),
        (rng.randrange(2, 9), rng.choice(["run", "expand"]), 2, "local"),
    ):
        recipe = {"content_columns": ["text"], "seed": seed, "shard_rows": size, "steps": steps}
        pipeline = new_pipeline(backend=backend)
        composite = build_recipe(recipe, operators=VALID_OPERATORS)
        getattr(pipeline, method_name)(composite, files, execution={"max_workers": workers})
        assert all(result.success for result in pipeline), pipeline[-1].failures
        tables.append(RowTable.of(pipeline[-1]))
    unsharded, sharded = tables
    assert len(sharded.shard_rows) > 2
    assert sharded.to_arrow().equals(unsharded.to_arrow())
    assert sharded.events().equals(unsharded.events())
    assert sharded.funnel() == unsharded.funnel()

    # Replaying the events on the ingested rows reproduces each step's table, duplicates included.
    current_rows = set(
        list_identities(RowTable(unsharded.catalog, unsharded.steps[0].outputs["rows"]).to_arrow())
    )
    assert len(current_rows) == len(rows)
    for step, counts in zip(sharded.steps[1:], sharded.funnel()[1:], strict=True):
        events = sharded.events().filter(step=step.step_key)
        removed = events.filter(pl.col("kind").is_in(["dropped", "changed"])).select(
            "row_key", "occurrence"
        )
        new = events.filter(pl.col("kind").is_in(["added", "changed"])).select(
            "new_row_key", "new_occurrence"
        )
        assert counts["rows_in"] == len(current_rows) and set(removed.rows()) <= current_rows
        current_rows = current_rows - set(removed.rows()) | set(new.rows())
        after = RowTable(sharded.catalog, step.outputs["rows"]).to_arrow()
        assert sorted(list_identities(after)) == sorted(current_rows)
        assert after[KEY].to_pylist() == [
            compute_reference_key(text=text) for text in after["text"].to_pylist()
        ]
        assert counts["rows_in"] + counts["rows_added"] == after.num_rows + counts["rows_dropped"]
    assert verify(pipeline.config.delta_root).ok


def test_apply_operator_matches_a_pipeline_run(tmp_path, pipeline):
    rows = [{"text": text} for text in ["A", "a", "b", "B", "a", "ab"] * 3]
    params = {"content_columns": ["text"], "shard_rows": 4}
    table = pipeline.run(IngestRows, [write_jsonl(tmp_path / "in.jsonl", rows)], params)
    for operator in [*VALID_OPERATORS, Registry().get("dedup_exact@1")]:
        run_table = RowTable.of(pipeline.run(row_operation(operator), table.output("rows")))
        applied = apply_operator(operator, {}, RowTable.of(table).to_arrow(), ["text"])
        assert applied.rows.to_pylist() == run_table.to_arrow().to_pylist()
        assert applied.events.to_pylist() == run_table.events().drop("step", "operator").to_dicts()


def create_pandas_mapper(edit_frame):
    def run_in_pandas(batch, ctx):
        frame = batch.to_pandas()
        edit_frame(frame)
        return frame, [ctx.change(batch, "edited", "Edited.", statistic_name="always")]

    return CallbackOperator("mapper", run_in_pandas)


def test_a_pandas_round_trip_does_not_round_integers():
    large = 1234567890123456789
    rows = {"text": ["bad", "b"], "id": [large, None], "ids": [[large, None], []], "n": [1, None]}
    table = pa.table(rows | {"none": pa.nulls(2, pa.string())})

    def edit_frame(frame):
        frame["text"] = frame["text"].str.upper()
        frame.loc[1, "id"] = 7
        frame["n"] /= 2

    after = apply_operator(create_pandas_mapper(edit_frame), {}, table, ["text"]).rows
    assert after.select(list(rows)).to_pydict() == rows | {
        "text": ["BAD", "B"],
        "id": [large, 7],
        "n": [0.5, None],
    }
    assert after.schema.field("none").type == pa.large_string()
    with pytest.raises(OperatorError, match=r"'id'.*ArrowDtype"):
        apply_operator(
            create_pandas_mapper(lambda frame: frame.fillna({"id": 0.5}, inplace=True)),
            {},
            table,
            ["text"],
        )


def test_the_error_for_an_undeclared_edit_names_the_column():
    with pytest.raises(OperatorError, match="Edited columns: 'id'"):
        apply_operator(
            CallbackOperator("filter", VIOLATION_CASES["undeclared_metadata"][2]),
            {},
            pa.Table.from_pylist(ROWS[3:]),
            ["text"],
        )
