"""Samples of files of rows."""

import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from artisan_dagster.rows.files import sampling
from artisan_dagster.rows.files.sampling import sample_rows
from artisan_dagster.rows.files.writing import write_rows


@pytest.fixture(params=["whole", "indexed"])
def sampling_method(request, monkeypatch):
    if request.param == "indexed":
        monkeypatch.setattr(sampling, "_SMALL_BYTES", 0)


def sample_numbers(path, size, seed):
    return sample_rows(path, size, seed)[0].rows["n"].to_pylist()


def test_every_format_gives_the_same_sample_with_its_own_lines(tmp_path, sampling_method):
    table = pa.table({"n": range(25_000), "text": ["a\nb"] * 25_000})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=6000)
    chosen = sample_numbers(tmp_path / "a.parquet", 50, 1)
    assert chosen == sorted(set(chosen))
    assert set(sample_numbers(tmp_path / "a.parquet", 10, 1)) < set(chosen)
    assert sample_numbers(tmp_path / "a.parquet", 50, -1) != chosen
    firsts = {
        "a.parquet": (1, 1),
        "a.jsonl": (1, 1),
        "a.jsonl.gz": (1, 1),
        "a.json": (2, 1),
        "a.csv": (2, 2),
    }
    for name, (first, step) in firsts.items():
        if name != "a.parquet":
            write_rows([table], table.schema, tmp_path / name)
        batch, total = sample_rows(tmp_path / name, 50, 1)
        assert (total, batch.rows["n"].to_pylist()) == (25_000, chosen)
        assert batch.lines.to_pylist() == [first + step * n for n in chosen]


def test_long_rows_are_no_likelier_than_short_ones(tmp_path, sampling_method):
    rows = [{"n": n, "text": "x" * 5000 * (n % 2)} for n in range(10)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    counts = Counter(
        n for seed in range(200) for n in sample_numbers(tmp_path / "a.jsonl", 5, seed)
    )
    assert len(counts) == 10
    assert all(75 < count < 125 for count in counts.values())


def test_blank_and_malformed_lines_keep_the_numbering(tmp_path, sampling_method):
    (tmp_path / "a.jsonl").write_bytes(b'\xef\xbb\xbf{"n":1}\r\n\r\n \n{"n":\n{"n":5}\n\n{"n":7}')
    batch, _ = sample_rows(tmp_path / "a.jsonl", 100, 0)
    assert batch.rows["n"].to_pylist() == batch.lines.to_pylist() == [1, 5, 7]
    assert [problem.line for problem in batch.malformed] == [4]


@pytest.mark.filterwarnings("ignore::artisan_dagster.TableWarning")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_changed_file_is_resampled(tmp_path, sampling_method, encoding):
    for word in ("café", "déjà vu"):
        (tmp_path / "a.jsonl").write_text(f'{{"n":"{word}"}}\n' * 3, encoding)
        assert sample_numbers(tmp_path / "a.jsonl", 2, 0) == [word, word]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_file_with_no_rows_has_an_empty_sample(tmp_path, name):
    write_rows([], pa.schema({"n": pa.int64()}), tmp_path / name)
    batch, total = sample_rows(tmp_path / name, 5, 0)
    assert (len(batch.rows), len(batch.lines), total) == (0, 0, 0)
