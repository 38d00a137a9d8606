"""Reading row files: the results and errors of each format."""

import gzip
import json
import subprocess
import sys
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from artisan_dagster import TableWarning
from artisan_dagster.core.errors import InputError
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.formats import batches, text_decoding
from artisan_dagster.rows.files import reading
from artisan_dagster.rows.files.reading import read_initial_schema, read_rows
from artisan_dagster.rows.files.writing import write_rows

ROWS = [
    {"id": 1, "text": "Café, s'il vous plaît", "score": 0.5},
    {"id": 2, "text": 'two\nlines, "quoted"', "score": None},
    {"id": 3, "text": "plain", "score": -1.25},
]
CSV = 'id,text,score\n1,"Café, s\'il vous plaît",0.5\n2,"two\nlines, ""quoted""",\n3,plain,-1.25\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return batches.concat_batches(list(read_rows(path, **options)))

    return read


def with_delimiter(mark):
    return CSV.replace(", ", "\0").replace(",", mark).replace("\0", ", ")


SAVED = {
    "plain.csv": (CSV, [2, 3, 5]),
    "CAPITALS.CSV.GZ": (gzip.compress(CSV.encode()), [2, 3, 5]),
    "bom.csv": (CSV.encode("utf-8-sig"), [2, 3, 5]),
    "utf16.csv": (with_delimiter("\t").encode("utf-16"), [2, 3, 5]),
    "windows.csv": (CSV.encode("cp1252"), [2, 3, 5]),
    "crlf.csv": (CSV.replace("\n", "\r\n").replace("two\r", "two"), [2, 3, 5]),
    "cr.csv": (CSV.replace("\n", "\r").replace("two\r", "two\n"), [2, 3, 5]),
    "semicolons.csv": (with_delimiter(";"), [2, 3, 5]),
    "tabs.tsv": (with_delimiter("\t"), [2, 3, 5]),
    "spaced.csv": (with_delimiter(", "), [2, 3, 5]),
    "sep.csv": ("sep=;\n" + with_delimiter(";"), [3, 4, 6]),
    "title.csv": ("Survey of 2024\n\n" + CSV, [4, 5, 7]),
    "title-and-semicolons.csv": ("Survey, 2024\n" + with_delimiter(";"), [3, 4, 6]),
    "blank.csv": ("\n" + CSV.replace("\n3", "\n  \n3") + ",,\n\n", [3, 4, 7]),
    "fenced.csv": (f"```csv\n{CSV}```\n", [3, 4, 6]),
    "unended.csv": (CSV.rstrip(), [2, 3, 5]),
    "all-quoted.csv": (
        '"id","text","score"\n"1","Café, s\'il vous plaît","0.5"\n'
        '"2","two\nlines, ""quoted""",""\n"3","plain","-1.25"\n',
        [2, 3, 5],
    ),
    "plain.jsonl": (JSONL, [1, 2, 3]),
    "lines.json": (JSONL.rstrip(), [1, 2, 3]),
    "packed.NDJSON.gz": (gzip.compress(JSONL.encode()), [1, 2, 3]),
    "bom.jsonl": (JSONL.encode("utf-8-sig"), [1, 2, 3]),
    "utf16.jsonl": (JSONL.encode("utf-16"), [1, 2, 3]),
    "windows.jsonl": (JSONL.encode("cp1252"), [1, 2, 3]),
    "blank.jsonl": (JSONL.replace("\n", "\r\n \r\n"), [1, 3, 5]),
    "cr.jsonl": (JSONL.replace("\n", "\r"), [1, 2, 3]),
    "array.json": (json.dumps(ROWS), [1, 1, 1]),
    "indented.json": (json.dumps(ROWS, indent=2), [2, 7, 12]),
    "array.jsonl": (json.dumps(ROWS, indent=2), [2, 7, 12]),
    "jq.jsonl": ("\n".join(json.dumps(row, indent=2) for row in ROWS), [1, 6, 11]),
}


@pytest.mark.filterwarnings("ignore::artisan_dagster.TableWarning")
@pytest.mark.parametrize("name", SAVED)
def test_files_in_any_dialect_return_the_clean_rows(read, name):
    content, lines = SAVED[name]
    batch = read(name, content)
    assert batch.rows.to_pylist() == ROWS
    assert batch.rows.schema.types == [pa.int64(), pa.large_string(), pa.float64()]
    assert batch.lines.to_pylist() == lines


@pytest.mark.parametrize(
    ("name", "content", "line", "cause", "kept"),
    [
        ("a.jsonl", '{"a":1}\n{"a":\n{"a":3}\n', 2, "not valid JSON", [1, 3]),
        ("a.jsonl", '{"a":1}\n{"a":2}{"a":2}\n{"a":3}\n', 2, "not valid JSON", [1, 3]),
        ("a.jsonl", '[{"a":1}]\n{"a":3}\n', 1, "this is an array", [3]),
        ("a.jsonl", '{"a":1}\n\nnull\n', 3, "this is null", [1]),
        ("a.jsonl", '{"a":1,}\n{"a":3}\n', 1, "trailing comma", [3]),
        ("a.jsonl", '// rows\n{"a":3}\n', 1, "no comments", [3]),
        ("a.jsonl", '{"a":1}\n{"a":"\\ud83d"}\n', 2, r"lone surrogate \\ud83d", [1]),
        ("a.jsonl", '{"a":1}\n{"a":1e999}\n', 2, "too large", [1]),
        ("a.jsonl", '{"a":1}\n{"a":' + "[" * 99_999 + "]" * 99_999 + "}", 2, "too deeply", [1]),
        ("a.jsonl", '{"a":"éé"}\n{"a":"'.encode() + b'\xe9"}\n', 2, "not UTF-8", ["éé"]),
        ("a.json", '[\n{"a":1},\n7,\n{"a":3}]', 3, "this is a number", [1, 3]),
        ("a.csv", 'a,b\n1,"x\ny"\n2,x,y\n3,z\n', 4, "has 3 values, but the header", [1, 3]),
        ("a.csv", "a,b\n1,x\n2,y\n3", 4, "has 1 value, but the header", [1, 2]),
        ("a.csv", 'a,b\n1,x\n2,"open\n3,"z"\n', 3, "quote", [1, 3]),
        ("a.csv", 'a,b\n1,x\n2,"open\n3,z\n', 3, "quote", [1, 3]),
        ("a.csv", 'a,b\n1,"say "hi" now"\n3,z\n', 2, "quote", [3]),
        ("a.csv", "a,b\n1,éé\n2,".encode() + b"\xe9\n", 3, "not UTF-8", [1]),
        ("a.csv", "a\nx, y\nz, w\nv\n", 2, "Quote values that hold ','", ["v"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_line_is_named_or_dropped(read, name, content, line, cause, kept):
    with pytest.raises(OperatorError, match=f"{name}, line {line}: .*{cause}") as caught:
        read(name, content)
    assert (caught.value.code, caught.value.details["line"]) == ("malformed_line", line)
    batch = read(name, content, on_malformed="drop", batch_rows=1)
    assert batch.rows["a"].to_pylist() == kept
    assert batch.malformed[0].line == line
    assert batch.malformed[0].text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "x", "unknown_format.*'.jsonl'"),
        ("a.json", '[{"a":1},\n{"a":2}', "line 2: the JSON array needs"),
        ("a.json", '[{"a":1},\n{"a" 2}]', "line 2: it is not valid JSON"),
        ("a.jsonl", "{}\n{}\n", "no columns"),
        ("a.jsonl", json.dumps(dict.fromkeys(map(str, range(2001)))), "2,000 different keys"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "a.jsonl.gz is a damaged gzip"),
        ("a.csv", b"PK\x03\x04" + bytes(50), "Excel workbook"),
        ("a.parquet", CSV, "a.parquet cannot be read as Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_raises_with_the_cause(read, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(name, content, on_malformed="drop")


@pytest.mark.parametrize(
    ("name", "content", "names"),
    [("a.jsonl", "", []), ("a.json", "[ ]", []), ("a.csv", "", []), ("a.csv", "a,b\n", ["a", "b"])],
)
def test_a_file_with_no_rows_gives_one_empty_batch(tmp_path, name, content, names):
    (tmp_path / "blob").write_text(content)
    (batch,) = read_rows(tmp_path / "blob", name=name)
    assert (batch.rows.num_rows, batch.rows.column_names, len(batch.lines)) == (0, names, 0)


@pytest.mark.parametrize("held", [1, 1 << 30])
@pytest.mark.parametrize("name", ["late.jsonl", "late.csv"])
def test_types_hold_for_the_whole_file_despite_late_rows(tmp_path, monkeypatch, name, held):
    monkeypatch.setattr(reading, "_MAX_BUFFERED_BYTES", held)
    monkeypatch.setitem(reading._BLOCK_BYTES, "csv", 1 << 19)
    count = 110_000
    if name.endswith("csv"):
        text = "a,b,c,d\n" + "100,200,,\n" * count + "0.5,café,x,true\n"
    else:
        last = '{"a":0.5,"b":"café","c":"x","d":true}\n'
        text = '{"a":100,"b":200,"c":null}\n' * count + last
    (tmp_path / name).write_bytes(text.encode("cp1252"))
    messages = []
    batches = list(read_rows(tmp_path / name, batch_rows=40_000, on_warning=messages.append))
    assert "Windows-1252" in messages[0]
    assert [len(batch.rows) for batch in batches] == [40_000, 40_000, 30_001]
    rows = pa.concat_tables(batch.rows for batch in batches)
    assert rows.take([0, count]).to_pylist() == [
        {"a": 100.0, "b": "200", "c": None, "d": None},
        {"a": 0.5, "b": "café", "c": "x", "d": True},
    ]
    write_rows([rows.slice(count - 1, 1)], rows.schema, tmp_path / f"out-{name}")
    first = '100,"200",,' if name.endswith("csv") else '{"a":100,"b":200,"c":null,"d":null}'
    assert (tmp_path / f"out-{name}").read_text().splitlines()[-1] == first


def test_json_values_are_not_reinterpreted(read):
    row = {"day": "2024-01-02", "zip": "007", "n": 2**63 - 1, "chat": [{"role": "user"}]}
    batch = read("a.jsonl", json.dumps(row | {"big": 2**64, "x": float("inf")}))
    assert batch.rows.to_pylist() == [row | {"big": str(2**64), "x": float("inf")}]


def test_one_stray_number_leaves_the_prose_in_its_column_as_it_is(read):
    batch = read("a.jsonl", '{"a":"say \\"hi\\"\\n"}\n{"a":5}\n{"a":"5"}\n')
    assert batch.rows["a"].to_pylist() == ['say "hi"\n', "5", '"5"']


@pytest.mark.filterwarnings("ignore::artisan_dagster.TableWarning")
@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2"], [1, -2]),
        (["1.0", "1e-05"], [1.0, 1e-5]),
        (["1", "2.5"], [1.0, 2.5]),
        (["true", "false"], [True, False]),
        (["[1]", "[]"], None),
        (['"[1] "', '"[] "'], [[1], []]),
        (["1.50", "-2.25"], None),
        (["007", "12"], None),
        (["12345678901234567890123", "1"], None),
        (["9007199254740993", "0.5"], None),
        (["NA", "null"], None),
        (["TRUE", "2024-01-02"], None),
        (["1e5", "12E3"], None),
    ],
)
def test_a_csv_column_has_a_type_only_if_that_changes_no_cell(read, tmp_path, cells, values):
    text = "\n".join(["a", *cells, ""])
    rows = read("a.csv", text).rows
    assert repr(rows["a"].to_pylist()) == repr(values or cells)
    write_rows([rows], rows.schema, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == text


def test_csv_text_is_unchanged(read):
    batch = read("a.csv", 'a,b\n  e\u0301 ,5" disk\n"",a;b|c\n')
    assert batch.rows.to_pydict() == {"a": ["  e\u0301 ", ""], "b": ['5" disk', "a;b|c"]}
    assert read("a.tsv", 'a\tb\n"Hi," she said\t1\n').rows["a"].to_pylist() == ['"Hi," she said']
    assert read("a.csv", "text\nx; y\nz; w\n").rows["text"].to_pylist() == ["x; y", "z; w"]


@pytest.mark.parametrize(
    ("content", "names", "message"),
    [
        ("a,a,b\n1,2,3\n", ["a", "a_2", "b"], "line 1: column 2 repeats the name 'a'"),
        (",a,b\n1,2,3\n", ["column_1", "a", "b"], "line 1: column 1 has no name"),
        ("My notes\n\na,b\n1,2\n", ["a", "b"], "line 1: 'My notes' is taken for a title"),
        ("a;b\nx;1\ny;2,5\n", ["a", "b"], "line 3: '2,5' is not .* 'b' is kept as text"),
        ("a,b\nx,1\ny,2.0\n", ["a", "b"], "line 3: '2.0' is not .* 'b' is kept as text"),
        ("1,x\n2,y\n", ["1", "x"], "line 1: it is taken for the header"),
        ("a,b\nx,1\ny,2\nTotal,3\n", ["a", "b"], "line 4: it looks like a totals row"),
    ],
)
def test_an_ambiguity_emits_a_warning(read, content, names, message):
    with pytest.warns(TableWarning, match=message):
        assert read("a.csv", content).rows.column_names == names


@pytest.mark.parametrize("name", ["long.csv", "long.jsonl", "long.json", "long.parquet"])
def test_long_cells_are_intact_and_reduce_batch_rows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(batches, "MAX_BATCH_BYTES", 4_000_000)
    table = pa.table({"id": range(3), "text": ['é, "line"\n' * 250_000] * 3})
    write_rows([table], table.schema, tmp_path / name)
    with warnings.catch_warnings(action="error"):
        parsed = list(read_rows(tmp_path / name))
    assert [batch.rows.to_pylist() for batch in parsed] == [[row] for row in table.to_pylist()]


def test_a_name_that_starts_with_a_hash_is_distinguished_from_a_comment(read):
    assert read("a.csv", "# of x,b\nu,\nv,\n").rows["# of x"].to_pylist() == ["u", "v"]
    assert read("a.csv", "# by hand\na,b\nu,v\n").rows.to_pylist() == [{"a": "u", "b": "v"}]


def test_a_long_first_cell_does_not_hide_the_delimiter(read):
    cell = "a, b\n" * 30_000
    rows = read("a.csv", f'id;text\n1;"{cell}"\n2;c\n').rows
    assert rows.to_pydict() == {"id": [1, 2], "text": [cell, "c"]}


def test_a_line_past_the_limit_raises(read, monkeypatch):
    monkeypatch.setattr(text_decoding, "MAX_ROW_BYTES", 1 << 20)
    with pytest.raises(OperatorError, match="a line of over 1 MB"):
        read("a.jsonl", json.dumps({"a": "x" * 3_000_000}))


def test_a_file_that_changes_between_the_passes_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_MAX_BUFFERED_BYTES", 1)
    (path := tmp_path / "a.jsonl").write_text('{"a":"some text"}\n' * 200_000)
    batches = read_rows(path)
    next(batches)
    path.write_text('{"a":1}\n' * 500_000)
    with pytest.raises(OperatorError, match="changed while"):
        list(batches)


def test_parquet_keeps_its_types_with_large_strings(tmp_path):
    table = pa.table(
        {
            "label": pa.array(["a", "b", "a"]).dictionary_encode(),
            "tags": [["x"], None, []],
            "small": pa.array([1, 2, 3], pa.int8()),
            "pairs": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int64())),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    batch = batches.concat_batches(list(read_rows(tmp_path / "a.parquet")))
    text = pa.large_string()
    assert batch.rows.schema.types[:3] == [text, pa.large_list(text), pa.int8()]
    assert batch.rows.drop_columns("pairs").to_pylist() == table.drop_columns("pairs").to_pylist()
    assert batch.rows["pairs"].to_pylist() == [[{"key": "k", "value": 1}], [], None]
    assert batch.lines.to_pylist() == [1, 2, 3]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv", "a.json", "a.parquet"])
def test_the_first_schema_is_that_of_the_start(tmp_path, name):
    table = pa.table({"n": range(100_000), "late": [None] * 99_999 + ["x"]})
    write_rows([table], table.schema, tmp_path / name)
    late = pa.large_string() if "parquet" in name else pa.null()
    assert read_initial_schema(tmp_path / name) == pa.schema({"n": pa.int64(), "late": late})


def test_no_format_imports_pandas(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a":1,"b":[{"c":0.5}],"d":"x"}\n{"a":"x","b":null}\n')
    script = """if True:
        import sys
        from artisan_dagster.rows.files import reading, sampling, writing
        (batch,) = reading.read_rows("a.jsonl")
        for name in ("b.jsonl", "b.json", "b.csv.gz", "b.parquet"):
            writing.write_rows([batch.rows], batch.rows.schema, name)
            assert sampling.sample_rows(name, 1, 0)[1] == len(next(reading.read_rows(name)).rows)
        assert "pandas" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
