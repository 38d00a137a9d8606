"""`read_table` and `read_rows` parse CSV identically, and differ only in how they type cells."""

import csv
import io
import random
import warnings

import pytest

from artisan_dagster import InputError, TableWarning, read_table
from artisan_dagster.rows.files import reading
from artisan_dagster.rows.files.reading import read_rows

# No fragment is a number, so neither typing policy converts a cell.
FRAGMENTS = ["x", "y z", "e\u0301", "😀", '"', '""', ",", ";", "\t", "|", "\n", "\r\n", " ", "#"]
PREAMBLES = ["", "", "", "\n", "# note\n", "Annual report\n\n", "Report\n"]


def read_with_read_rows(path):
    columns = {}
    for rows, _, _ in read_rows(path):
        for name, values in rows.to_pydict().items():
            columns.setdefault(name, []).extend(values)
    return columns


READERS = [read_table, read_with_read_rows]


def capture_result(reader, path):
    """Return the rows and warnings, stripped as `read_table` strips them, or the error details."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            columns = reader(path)
        except InputError as error:
            return error.code, error.details
    rows = [[(cell or "").strip() for cell in row] for row in zip(*columns.values(), strict=True)]
    messages = [str(warning.message) for warning in caught]
    return [name.strip() for name in columns], list(filter(any, rows)), messages


@pytest.mark.parametrize("seed", range(3))
def test_readers_agree_on_random_files(tmp_path, monkeypatch, seed):
    monkeypatch.setitem(reading._BLOCK_BYTES, "csv", 256)
    rng, error_count = random.Random(seed), 0
    for _ in range(60):
        delimiter, width = rng.choice(",;\t|"), rng.randint(2, 4)
        rows = [list("abcd"[:width])] + [
            ["x" + "".join(rng.choices(FRAGMENTS, k=rng.randrange(4))) + "x" for _ in range(width)]
            for _ in range(rng.randint(1, 8))
        ]
        writer = csv.writer(
            buffer := io.StringIO(),
            delimiter=delimiter,
            lineterminator=rng.choice(["\n", "\r\n"]),
            quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        )
        writer.writerows(rows)
        text = well_formed = buffer.getvalue()
        for _ in range(rng.choice([0, 1, 2])):
            index = rng.randrange(text.index("\n") + 1, len(text))
            text = text[:index] + rng.choice(FRAGMENTS) + text[index + 1 :]
        text = rng.choice(PREAMBLES) + text
        path = tmp_path / ("a.tsv" if delimiter == "\t" else "a.csv")
        path.write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
        result = capture_result(read_table, path)
        assert result == capture_result(read_with_read_rows, path), text
        if text == well_formed:
            assert result == (rows[0], rows[1:], []), text
        error_count += result[0] == "malformed_line"
    assert 5 < error_count < 40


@pytest.mark.filterwarnings("ignore:.*is taken for a title")
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("e\u0301,b\ne\u0301,\u212b\n", {"e\u0301": ["e\u0301"], "b": ["\u212b"]}),
        ('a\tb\n"Hi," she said\t"x\n', {"a": ['"Hi," she said'], "b": ['"x']}),
        ('a,b\n"x" ,5" disk\n', {"a": ["x"], "b": ['5" disk']}),
        ('a,b\n",""x"",","""\n"\n', {"a": [',"x",'], "b": ['"\n']}),
        ("sep=|\na,b|c\nx,y|z\n", {"a,b": ["x,y"], "c": ["z"]}),
        ("text\nx; y\nz; w\n", {"text": ["x; y", "z; w"]}),
        ("Report\na,b\nx,y\n", {"a": ["x"], "b": ["y"]}),
        ("Report\nFirst quarter\na,b\nx,y\nz,w\n", {"a": ["x", "z"], "b": ["y", "w"]}),
        ("Report\na;b\nx;1\n", {"a": ["x"], "b": [1]}),
        ("# Exported today, at noon\na,b\nx,y\n", {"a": ["x"], "b": ["y"]}),
        ("# of x,b\nu,v\nw,z\n", {"# of x": ["u", "w"], "b": ["v", "z"]}),
    ],
)
def test_both_readers_return_the_expected_columns(tmp_path, reader, text, expected):
    (path := tmp_path / "a.csv").write_bytes(text.encode())
    if reader is read_table:
        expected = {
            name: [value.strip() if isinstance(value, str) else value for value in values]
            for name, values in expected.items()
        }
    assert reader(path) == expected


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\nx,y\nz\nv,w\n", "line 3: the row has 1 value"),
        (b'a,b\nx,y\n"p\nq",r,s\nv,w\n', "line 3: the row has 3 values"),
        (b'a,b\n"Hi," she said,y\n', "line 2: a quote is left open or misplaced"),
        ("a,b\néé,y\n".encode() + b"\xe9,z\n", "line 3: it is not UTF-8"),
    ],
)
def test_both_readers_reject_a_malformed_line(tmp_path, reader, content, message):
    (path := tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        reader(path)


@pytest.mark.parametrize("reader", READERS)
def test_a_word_above_ambiguous_rows_is_the_header_with_a_warning(tmp_path, reader):
    (path := tmp_path / "a.csv").write_text("tags\na;b\nc;d\n")
    with pytest.warns(TableWarning, match="line 1: it is taken for the header of one column"):
        assert reader(path) == {"tags": ["a;b", "c;d"]}
