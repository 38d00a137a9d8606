"""Writing files of rows, and reading them back."""

import csv
import datetime as dt
import json
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from artisan_dagster.core.errors import InputError
from artisan_dagster.formats.batches import concat_batches
from artisan_dagster.rows.files import reading
from artisan_dagster.rows.files.reading import read_rows
from artisan_dagster.rows.files.writing import write_rows

NAMES = [
    f"a.{kind}{gz}" for kind in ("jsonl", "json", "csv", "tsv", "parquet") for gz in ("", ".gz")
]
TEXT = pa.large_string()
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
tricky = [
    "",
    " ",
    "1",
    "007",
    "1.50",
    "-1",
    "true",
    "null",
    "nan",
    '"',
    '""',
    "'",
    "'=",
    "'\t=",
    "[1]",
    "=1",
    "#",
    "```",
]
texts = st.sampled_from(tricky) | st.text("ab1 ,;|\t\r\n\"'=+-@é\0\u2028😀\\", max_size=8)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts
keys = st.sampled_from(["k", "l", "", "é.x"])
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=6
)
messages = st.lists(st.fixed_dictionaries({"role": texts}, optional={"name": st.none() | texts}))
COLUMNS = {
    TEXT: texts,
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.float64(): st.floats(),
    pa.bool_(): st.booleans(),
    pa.large_list(pa.struct({"role": TEXT})): st.lists(
        st.fixed_dictionaries({"role": texts}), min_size=1
    ),
}


@st.composite
def draw_table(draw):
    """Tables in which each column has a value, as a text file could not otherwise show its type."""
    count = draw(st.integers(1, 6))
    names = draw(
        st.lists(
            st.sampled_from(["id", "a b", "x,y", "=f", "7", "#", "# of x", 'q"']),
            min_size=1,
            unique=True,
        )
    )
    columns = {}
    for index, name in enumerate(names):
        kind = draw(st.sampled_from(list(COLUMNS)))
        cells = COLUMNS[kind] if index == 0 else st.none() | COLUMNS[kind]
        columns[name] = pa.array(
            [*(draw(cells) for _ in range(count - 1)), draw(COLUMNS[kind])], kind
        )
    return pa.table(columns)


def is_copy(new, old, peers):
    """Compare values. A null may be left out only if one of the `peers` at its path lacks it."""
    if isinstance(old, list) and isinstance(new, list) and len(new) == len(old):
        items = [item for peer in peers if isinstance(peer, list) for item in peer]
        return all(is_copy(*pair, items) for pair in zip(new, old, strict=True))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new == old
    peers = [peer for peer in peers if isinstance(peer, dict)]
    return new.keys() <= old.keys() and all(
        is_copy(new[key], value, [peer.get(key) for peer in peers])
        if key in new
        else value is None and any(key not in peer for peer in peers)
        for key, value in old.items()
    )


def read(path, **options):
    return concat_batches(list(read_rows(path, **options))).rows


@pytest.mark.filterwarnings("ignore:.*(is kept as text|taken for the header)")
@pytest.mark.filterwarnings("error::artisan_dagster.TableWarning")
@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz", "a.csv", "a.tsv", "a.parquet"])
@seeded
@given(table=draw_table(), batch_rows=st.integers(1, 4))
def test_export_then_ingest_gives_equal_rows_and_schema(tmp_path, name, table, batch_rows):
    assert write_rows([table], table.schema, tmp_path / name) == len(table)
    again = read(tmp_path / name, batch_rows=batch_rows)
    assert again.schema == table.schema
    assert repr(again.to_pylist()) == repr(table.to_pylist())


@pytest.mark.parametrize("through", ["b.jsonl", "b.json", "b.parquet"])
@seeded
@given(
    rows=st.lists(st.fixed_dictionaries({"a": values, "chat": messages}), min_size=1, max_size=5),
    block=st.sampled_from([16, 1 << 20]),
)
def test_any_json_survives_a_round_trip(tmp_path, monkeypatch, through, rows, block):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    expected = read(tmp_path / "a.jsonl")
    with monkeypatch.context() as patch:
        patch.setitem(reading._BLOCK_BYTES, "json", block)
        table = read(tmp_path / "a.jsonl", batch_rows=2)
    assert table.equals(expected, check_metadata=True)
    write_rows([table], table.schema, tmp_path / through)
    table = read(tmp_path / through)
    write_rows([table], table.schema, tmp_path / "c.jsonl")
    written = list(map(json.loads, (tmp_path / "c.jsonl").read_bytes().splitlines()))
    assert all(map(is_copy, written, rows, [rows] * len(rows), strict=True))


@seeded
@given(rows=st.lists(st.tuples(texts, texts), min_size=1, max_size=20))
def test_cells_and_lines_agree_with_the_csv_module(tmp_path, monkeypatch, rows):
    monkeypatch.setitem(reading._BLOCK_BYTES, "csv", 32)
    rows = [
        ["id", "a", "b"],
        *([str(index), f"x{a}", f"x{b}"] for index, (a, b) in enumerate(rows)),
    ]
    rows = [
        [cell.replace("\0", "").encode("ascii", "replace").decode() for cell in row] for row in rows
    ]
    with open(tmp_path / "a.csv", "w+", newline="") as file:
        csv.writer(file).writerows(rows)
        file.seek(0)
        ends = [reader.line_num for reader in [csv.reader(file)] for _ in reader]
    batch = concat_batches(list(read_rows(tmp_path / "a.csv")))
    assert [list(map(str, row.values())) for row in batch.rows.to_pylist()] == rows[1:]
    assert batch.lines.to_pylist() == [line + 1 for line in ends[:-1]]


@pytest.mark.parametrize("name", NAMES)
def test_bytes_do_not_depend_on_batches_or_on_the_name(tmp_path, name):
    table = pa.table({"n": range(25_000), "text": pa.array([None] * 24_999 + ["x"], TEXT)})
    write_rows([table], table.schema, tmp_path / name)
    parts = [table.slice(index, 7000) for index in range(0, 25_000, 7000)]
    parts[0] = parts[0].set_column(1, "text", pa.nulls(7000))
    write_rows(iter(parts), table.schema, other := tmp_path / "new" / "directory" / f"b{name}")
    assert other.read_bytes() == (tmp_path / name).read_bytes()
    assert read(other) == table


@pytest.mark.parametrize("name", NAMES)
def test_no_rows_make_a_valid_file(tmp_path, name):
    assert write_rows([], pa.schema({"a": TEXT, "b": TEXT}), tmp_path / name) == 0
    table = read(tmp_path / name)
    assert (len(table), table.column_names) == (0, [] if "json" in name else ["a", "b"])


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv.gz", "a.parquet"])
def test_an_interrupted_export_leaves_the_earlier_file_alone(tmp_path, name):
    table = pa.table({"n": range(150_000)})
    (tmp_path / name).write_text("earlier")

    def yield_batches():
        yield table
        assert (tmp_path / name).read_text() == "earlier"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_rows(yield_batches(), table.schema, tmp_path / name)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "earlier")]


def test_a_path_that_cannot_be_written_raises(tmp_path):
    (tmp_path / "directory.csv").mkdir()
    (tmp_path / "file").touch()
    for name in ("directory.csv", "file/a.csv"):
        with pytest.raises(InputError, match=f"Cannot write .*{name}"):
            write_rows([], pa.schema({"a": TEXT}), tmp_path / name)


def test_formulas_stay_text_in_a_spreadsheet_and_round_trip(tmp_path):
    cells = ["=1+1", "+1", "- item", "@x", " =1", "'\t=1", "'=1", "'tis", "-1.50"]
    table = pa.table({"=name": pa.array(cells, TEXT)})
    write_rows([table], table.schema, tmp_path / "a.csv")
    with open(tmp_path / "a.csv", newline="") as file:
        written = [cell for (cell,) in csv.reader(file)]
    assert written == ["'\t=name", *(f"'\t{cell}" for cell in cells[:-3]), *cells[-3:]]
    assert read(tmp_path / "a.csv") == table


@pytest.mark.filterwarnings("ignore:.*is kept as text")
def test_types_that_json_lacks_are_written_as_text(tmp_path):
    day = dt.date(2024, 1, 2)
    row = {
        "at": dt.datetime(2024, 1, 2, 3, 4, 5, 6, dt.UTC),
        "price": Decimal("1.50"),
        "raw": b"\xff",
    }
    table = pa.Table.from_pylist([row | {"in": []}, row | {"in": [{"day": day}, None]}]).slice(1)
    text = {"at": "2024-01-02T03:04:05.000006+00:00", "price": "1.50", "raw": "/w=="}
    for name in ("a.jsonl", "a.csv"):
        write_rows([table], table.schema, tmp_path / name)
        assert read(tmp_path / name).to_pylist() == [text | {"in": [{"day": "2024-01-02"}, None]}]
