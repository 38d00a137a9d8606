"""Frames keep their values and types from one operation to the next."""

import gzip
from datetime import date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from artisan_dagster import DataArtifact, InputError, operation, read_table, run_operation

FRAMES = [
    pl.DataFrame({"text": ["", None, " a ", "NA", "1e3", "#1", "a;b", 'x\r\n"y"', None]}),
    pl.DataFrame({"v": [None, 1, None]}, schema={"v": pl.Int8}),
    pl.DataFrame(schema={"v": pl.Float32, "none": pl.Null}),
    pl.DataFrame(
        {
            '#a "b"\n': [0.1 + 0.2, float("nan")],
            "day": [date(2020, 1, 2), None],
            "at": [datetime(2020, 1, 2, 3, 4, 5, 6, ZoneInfo("Europe/Berlin")), None],
            "price": [Decimal("1.50"), None],
            "level": pl.Series(["low", None], dtype=pl.Enum(["low", "high"])),
            "none": [None, None],
        }
    ),
]


@operation
def copy_frame(table: pl.DataFrame) -> pl.DataFrame:
    return table


@operation
def copy_pandas_frame(table: pd.DataFrame) -> pd.DataFrame:
    return table


def store_frame(frame, through=copy_frame):
    (artifact,) = run_operation(through, {"table": [frame]})["data"]
    return artifact


@pytest.mark.parametrize("frame", FRAMES)
def test_a_frame_is_read_back_exactly(frame):
    @operation
    def compare(table: pl.DataFrame) -> dict:
        assert_frame_equal(table, frame, check_exact=True)
        return {"rows": table.height}

    artifact = store_frame(frame)
    assert run_operation(compare, {"table": [artifact]})["metrics"][0].values == {
        "rows": frame.height
    }
    assert repr(read_table(artifact)) == repr(frame.to_dict(as_series=False))
    assert (artifact.columns, artifact.row_count) == (frame.columns, frame.height)


@pytest.mark.parametrize(
    ("frame", "columns"),
    [
        (pd.DataFrame({"v": [1, 3]}).agg(["min", "max"]), {"index": ["min", "max"], "v": [1, 3]}),
        (pd.DataFrame({"v": ["007", ""]}, index=[4, 2]), {"v": ["007", ""]}),
        (pd.DataFrame({0: [1]}, index=pd.Index([7], name="id")), {"id": [7], "0": [1]}),
        (pd.DataFrame({"v": pd.array([2**60 + 1, None])}), {"v": [2**60 + 1, None]}),
        (pd.DataFrame({"v": [1, "a", None]}), {"v": ["1", "a", None]}),
        (pd.DataFrame({"v": pd.cut([1], [0, 2])}), {"v": ["(0, 2]"]}),
    ],
)
def test_a_pandas_frame_keeps_its_labels_and_values(frame, columns):
    assert read_table(store_frame(frame, copy_pandas_frame)) == columns


def test_metadata_copied_onto_other_content_is_ignored():
    metadata = store_frame(pl.DataFrame({"v": ["1"]})).metadata
    assert read_table(DataArtifact.draft(b"w\n2\n", "a.csv", metadata=metadata)) == {"w": [2]}


def test_parquet_and_gzip_are_read(tmp_path):
    pl.DataFrame({"v": [[1], None]}).write_parquet(path := tmp_path / "t.parquet")
    assert read_table(path) == read_table(path.read_bytes()) == {"v": [[1], None]}
    assert read_table(gzip.compress(b"PAR1;v\n007;1\n")) == {"PAR1": ["007"], "v": [1]}
    with pytest.raises(InputError, match=r"Cannot read a\.parquet"):
        read_table(DataArtifact.draft(b"v\n1\n", "a.parquet"))
    with pytest.raises(InputError, match="damaged gzip"):
        read_table(gzip.compress(b"v\n1\n")[:-9])


def test_a_frame_that_csv_cannot_hold_raises():
    with pytest.raises(InputError, match="write Parquet"):
        store_frame(pl.DataFrame({"v": [[1]]}))
