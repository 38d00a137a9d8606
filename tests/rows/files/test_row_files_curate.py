"""Files of rows from end to end, through `artisan curate`."""

import csv
import datetime as dt
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from artisan_dagster.cli.main import main

MAPPER = """
import polars as pl
from artisan_dagster import OperatorManifest, OperatorResult, RowOperator

EDITS = {"six": "6", "42": "42!", "8": "9", "yes": "true", "list": "[1]", '["a"]': '["b"]'}

class Edit(RowOperator):
    manifest = OperatorManifest(name="edit", version="1", kind="mapper", scope=SCOPE)

    def run(self, batch, params, ctx):
        rows = pl.DataFrame(ctx.input_reader.read_all() if SCOPE == "dataset" else batch)
        inner = pl.element().struct.with_fields(pl.field("content").replace(EDITS))
        edited = rows.with_columns(pl.col("text").replace(EDITS), pl.col("chat").list.eval(inner))
        return OperatorResult(edited, [ctx.change(rows, "edited", "Edited.", statistic_name="n")])
"""
CLEAN = [
    {"operator": "normalize_whitespace@1", "params": {"column": "text"}},
    {"operator": "dedup_exact@1"},
]


@pytest.fixture
def curate(tmp_path, monkeypatch, capsys):
    """Return the output file's text, or with `fails`, what was printed."""

    def curate(files, out, *options, steps=CLEAN, fails=False):
        Path("recipe.json").write_text(json.dumps({"content_columns": ["text"], "steps": steps}))
        for name, content in files.items():
            if isinstance(content, pa.Table):
                pq.write_table(content, name)
            else:
                Path(name).write_text(content)
        written = ["--out", out, "--events", "events.jsonl", "--store", "store"]
        assert bool(main(["curate", "recipe.json", *files, *written, *options])) == fails
        return capsys.readouterr().err if fails else Path(out).read_text()

    monkeypatch.chdir(tmp_path)
    return curate


def to_jsonl(*rows):
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)


def encode_texts(*values):
    return to_jsonl(*({"text": value} for value in values))


def read_drop_events():
    events = map(json.loads, Path("events.jsonl").read_text().splitlines())
    return [(e["reason_code"], e["reason"]) for e in events if e["kind"] == "dropped"]


def test_json_files_whose_types_differ_round_trip(curate):
    columns = {
        "id": [1, "2", "x", 2**70],
        "score": [1, 2, 2.5, 3],
        "code": ["1", "true", "1", 1],
        "meta": [{"a": 1}, {"a": 2, "b": "x"}, {"c": [1]}, {"c": []}],
        "deep": [{"a": "1"}, {"a": "2"}, {"a": 1}, {"a": "1"}],
    }
    rows = [
        {"text": f"t{index}"} | {name: v[index] for name, v in columns.items()}
        for index in range(4)
    ]
    lines = [json.dumps(row, separators=(",", ":")) + "\n" for row in rows]
    files = {"a.jsonl": lines[0], "b.jsonl": lines[1], "c.jsonl": lines[2] + lines[3]}
    assert curate(files, "out.jsonl") == "".join(lines)


def test_csv_files_whose_types_differ_round_trip(curate):
    header, one, two = "text,zip,price,n,x\n", "a,02134,1.50,1,n/a\n", "b,10001,2.25,2.5,7\n"
    assert curate({"a.csv": header + one, "b.csv": header + two}, "out.csv") == header + one + two


def test_parse_warnings_are_printed_on_every_run(curate, capsys):
    for _ in range(2):
        assert curate({"a.csv": "My notes\n\ntext,n\na,1\n"}, "out.csv") == "text,n\na,1\n"
        assert "a.csv, line 1: 'My notes' is taken for a title" in capsys.readouterr().err


@pytest.mark.parametrize("params", [{}, {"column": "text"}])
def test_a_copy_is_found_whether_or_not_its_file_has_mixed_types(curate, params):
    files = {
        "a.jsonl": encode_texts("42", "true", '"q"', "word"),
        "b.jsonl": encode_texts("42", 42, "true", True, '"q"', "q", "word", ["a"]),
        "c.jsonl": encode_texts(["a"]),
        "d.jsonl": encode_texts(42),
    }
    steps = [{"operator": "dedup_exact@1", "params": params}]
    kept = encode_texts("42", "true", '"q"', "word", 42, True, "q", ["a"])
    assert curate(files, "out.jsonl", steps=steps) == kept


def test_a_nested_path_alone_becomes_text_across_files(curate):
    def build_chat(content):
        return {"text": [{"role": "user", "content": content}]}

    parts = [{"type": "text", "text": "hi"}]
    files = {
        "a.jsonl": to_jsonl(build_chat(" 42 ")),
        "b.jsonl": to_jsonl(build_chat("42"), build_chat(parts), build_chat(42)),
    }
    assert curate(files, "out.jsonl") == to_jsonl(
        build_chat("42"), build_chat(parts), build_chat(42)
    )


def test_a_key_that_is_null_or_absent_keeps_its_type(curate):
    metas = [{"a": 1, "n": "42"}, {"a": 2, "n": None}, {"a": None}]
    rows = [{"text": f"t{index}", "meta": meta} for index, meta in enumerate(metas)]
    written = curate({"a.jsonl": to_jsonl(*rows[:2]), "b.jsonl": to_jsonl(rows[2])}, "out.jsonl")
    assert written == curate({"c.jsonl": to_jsonl(*rows)}, "out.jsonl")
    assert [json.loads(line)["meta"] for line in written.splitlines()] == [
        {"a": 1, "n": "42"},
        {"a": 2},
        {"a": None},
    ]
    assert main(["curate", "recipe.json", "c.jsonl", "--out", "o.parquet", "--store", "store"]) == 0
    assert pq.read_table("o.parquet")["meta"].to_pylist()[:2] == metas[:2]


def test_lists_of_nulls_survive_a_wider_type_beside_them(curate):
    inner = {"nulls": [None] * 3, "turns": [{"name": None}] * 3}
    rows = [{"text": str(n), "meta": {"n": n, **inner}, **inner} for n in (1, 2.5)]
    files = {"a.jsonl": to_jsonl(rows[0]), "b.jsonl": to_jsonl(rows[1])}
    assert curate(files, "out.jsonl") == to_jsonl(*rows)


@pytest.mark.parametrize("scope", ["row", "dataset"])
def test_a_mapper_sees_plain_strings_and_writes_strings(curate, scope):
    def encode_rows(*values):
        return to_jsonl(*({"text": v, "chat": [{"content": v}, {"content": "7"}]} for v in values))

    Path(f"edit_{scope}.py").write_text(f"SCOPE = {scope!r}" + MAPPER)
    before = encode_rows("six", "42", 8, "yes", "list", ["a"], '["a"]', 7, "7", None)
    options = ["--operators", f"edit_{scope}.py:Edit"]
    written = curate({"a.jsonl": before}, "out.jsonl", *options, steps=[{"operator": "edit@1"}])
    assert written == encode_rows("6", "42!", "9", "true", "[1]", ["b"], '["b"]', 7, "7", None)


def test_an_empty_csv_row_is_dropped_with_an_event(curate):
    assert curate({"a.csv": "text,n\na,1\n,\n\nb,2\n"}, "out.csv") == "text,n\na,1\nb,2\n"
    assert read_drop_events() == [("empty_row", "a.csv:3: the row has no values")]
    assert curate({"b.csv": "text\na\n\nb\n"}, "out.csv") == "text\na\nb\n"
    assert read_drop_events() == [("empty_row", "b.csv:3: the row has no values")]


def test_csv_text_from_elsewhere_is_read_as_it_stands(curate):
    cells = [["'-ish' is a suffix", "[1,2]"], ["'=1", '{"a":1}'], ["'+44 20", "[]"]]
    with open("given.csv", "w", newline="") as file:
        csv.writer(file).writerows([["text", "note"], *cells])
    rows = to_jsonl(*({"text": text, "note": note} for text, note in cells))
    assert curate({"a.csv": Path("given.csv").read_text()}, "out.jsonl") == rows


def test_text_and_lists_keep_their_types_through_our_own_csv(curate):
    rows = to_jsonl({"text": "- item", "note": "[1,2]", "tags": [1, 2], "quote": "'=1"})
    assert curate({"b.csv": curate({"a.jsonl": rows}, "out.csv")}, "out.jsonl") == rows


@pytest.mark.parametrize(
    ("name", "content", "kept"),
    [
        ("a.csv", "text\n123456\n7\n123456\n", encode_texts("123456", "7")),
        ("a.jsonl", encode_texts(123456, 7, 123456), encode_texts(123456, 7)),
    ],
)
def test_content_that_is_all_digits_is_deduplicated(curate, name, content, kept):
    assert curate({name: content}, "out.jsonl", steps=[{"operator": "dedup_minhash@1"}]) == kept


def test_rows_that_differ_only_in_a_number_are_no_near_duplicates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.yaml").write_text("content_columns: [q, a]\nsteps: [{operator: dedup_minhash@1}]")
    Path("a.csv").write_text("q,a\nPick one,17\nPick one,18\n")
    Path("b.jsonl").write_text(to_jsonl({"q": "Pick one", "a": 19}, {"q": "Pick one", "a": 20}))
    for name in ("a.csv", "b.jsonl"):
        assert main(["curate", "r.yaml", name, "--out", "out.jsonl", "--store", "store"]) == 0
        assert Path("out.jsonl").read_text().count("Pick one") == 2


def test_headers_are_matched_in_any_letter_case(curate, capsys):
    files = {
        "a.csv": "TEXT,label\n1,x\n",
        "b.csv": "Label,Text\ny,1\ny,b\nz,c\n",
        "c.jsonl": to_jsonl({"Text": "d", "LABEL": "w"}),
        "d.parquet": pa.table({"TEXT": ["e"], "Label": ["v"]}),
    }
    no_z = {"operator": "metadata_value_filter@1", "params": {"column": "label", "values": ["z"]}}
    assert curate(files, "out.csv", steps=[no_z, *CLEAN]) == "text,label\n1,x\nb,y\nd,w\ne,v\n"
    assert "'Label' is taken for 'label'" in capsys.readouterr().err


def test_names_that_one_file_tells_apart_stay_apart(curate, capsys):
    files = {"a.csv": "text,n,N\na,1,2\n", "b.csv": "text,N\nb,3\n"}
    assert curate(files, "out.csv") == "text,n,N\na,1,2\nb,,3\n"
    rows = to_jsonl({"text": "a", "n": 1}, {"text": "b", "N": 2})
    assert curate({"a.jsonl": rows}, "out.csv") == "text,n,N\na,1,\nb,,2\n"
    assert "'n', 'N' are separate columns" in capsys.readouterr().err
    stderr = curate({"a.csv": "Text,TEXT\na,b\n"}, "out.csv", fails=True)
    assert "each of 'Text', 'TEXT' could be meant" in stderr


@pytest.mark.parametrize("array", [False, True])
@pytest.mark.parametrize(
    "line",
    [
        '{"text":"b","k":1,"k":2}',
        '{"text":"b","m":[{"k":1,"k":true}]}',
        '{"text"  : "b", "k" : NaN, "\\u006b"\t: 2}',
    ],
)
def test_a_key_with_two_values_is_malformed(curate, line, array):
    lines = ['{"text":": \\": a"}', line, '{"text":"c","text":"c"}']
    files = {"a.json": "[" + ",\n".join(lines) + "]" if array else "\n".join(lines)}
    problem = "an object has the key 'k' twice, with different values"
    assert f"a.json, line 2: {problem}" in curate(files, "out.jsonl", fails=True)
    assert curate(files, "out.jsonl", "--on-malformed", "drop") == encode_texts(': ": a', "c")
    assert read_drop_events() == [("malformed_line", f"a.json:2: {problem}")]


def test_types_that_differ_across_files_are_named_with_their_files(curate, capsys):
    files = {
        "a.jsonl": to_jsonl({"text": "a", "at": 1}),
        "b.jsonl": to_jsonl({"text": "b", "at": "1"}),
    }
    assert curate(files, "out.jsonl") == "".join(files.values())
    assert "'at' is int64 in 'a', string in 'b', so operators see" in capsys.readouterr().err
    files["c.parquet"] = pa.table({"text": ["c"], "at": [dt.date(2024, 1, 2)]})
    stderr = curate(files, "out.jsonl", fails=True)
    assert "column_type_conflict: The column 'at' holds" in stderr
    assert "It is int64 in 'a', string in 'b', date32[day] in 'c'." in stderr


def test_a_file_of_mixed_types_is_not_reported_as_strings(curate, capsys):
    files = {"a.jsonl": encode_texts("a", 1), "b.jsonl": encode_texts(2)}
    assert curate(files, "out.jsonl") == encode_texts("a", 1, 2)
    assert "'text' is JSON text in 'a', int64 in 'b'" in capsys.readouterr().err


def test_a_stray_file_is_named_with_a_hint(curate):
    stderr = curate({"a.jsonl": encode_texts("a"), "notes.txt": "Hello"}, "out.jsonl", fails=True)
    assert "'notes.txt' does not end in the extension of a file of rows" in stderr
    assert "pass a glob such as 'data/*.jsonl'" in stderr


@pytest.mark.parametrize("last", ['{"text":"café","n":0.5}', '{"text":"café","n":1}'])
def test_a_late_row_counts_in_the_types_and_the_warnings(curate, capsys, last):
    lines = [f'{{"text":"{index:0100}","n":{index}}}' for index in range(25_000)]
    Path("late.jsonl").write_bytes("\n".join([*lines, last]).encode("cp1252"))
    written = curate({}, "out.jsonl", "late.jsonl", steps=CLEAN[1:]).splitlines()
    assert list(map(json.loads, written)) == list(map(json.loads, [*lines, last]))
    assert capsys.readouterr().err.count("Windows-1252") == 1
