"""Tables with stored types: Parquet, and the CSV that is written for a frame.

Polars is imported only when such a table is met, so that other workers start without it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING, Any, BinaryIO

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.core import identity
from artisan_dagster.core.errors import InputError

if TYPE_CHECKING:
    import polars as pl

_KEY = "csv_schema"
_ARGUMENTS = {"Datetime": ("time_unit", "time_zone"), "Decimal": ("precision", "scale")}


def convert_to_polars(frame: Any) -> pl.DataFrame:
    """Convert a table. A pandas index becomes columns, unless it only numbers the rows."""
    import polars as pl

    if not hasattr(frame, "reset_index"):
        return frame if isinstance(frame, pl.DataFrame) else pl.DataFrame(frame)
    if frame.ndim == 1:
        frame = frame.to_frame()
    if list(frame.index.names) != [None] or (len(frame) and frame.index.dtype.kind not in "iu"):
        frame = frame.reset_index(allow_duplicates=True)
    columns: dict[str, pl.Series] = {}
    for label, values in frame.items():
        parts = label if isinstance(label, tuple) else [label]
        name = "_".join(filter(None, map(str, parts)))
        candidates = (f"{name}_{n}" if n > 1 else name for n in count(1))
        columns[next(c for c in candidates if c not in columns)] = _convert_pandas_column(values)
    return pl.DataFrame(columns)


def _convert_pandas_column(values: Any) -> pl.Series:
    """Convert a column. One of mixed values, intervals or periods becomes text."""
    import polars as pl
    import pyarrow as pa

    coded = values.dtype.name == "category" and values.cat.categories.inferred_type != "string"
    if coded or values.dtype.name.startswith(("interval", "period")):
        values = values.astype(object)
    try:
        return pl.Series(pa.array(values, from_pandas=True))
    except pa.ArrowException, OverflowError:
        return pl.Series(pa.array(values.astype("string"), from_pandas=True))


def convert_to_pandas(table: pl.DataFrame) -> Any:
    """Convert to pandas. Integer columns with nulls stay integers, as floats would lose digits."""
    frame = table.to_pandas()
    for column in table:
        if column.dtype.is_integer() and column.has_nulls():
            exact = column.to_pandas(use_pyarrow_extension_array=True)
            frame[column.name] = exact.astype(str(column.dtype))
    return frame


def encode_frame_csv(table: pl.DataFrame, name: str, remedy: str) -> tuple[bytes, dict[str, Any]]:
    """Return a frame as CSV, and the artifact metadata that records its column types."""
    import polars as pl

    try:
        content = table.write_csv().encode()
    except pl.exceptions.ComputeError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"Cannot write {name!r} as CSV: {cause}. {remedy}") from None
    columns = []
    for column, dtype in table.schema.items():
        type_name = type(dtype).__name__
        arguments = [getattr(dtype, argument) for argument in _ARGUMENTS.get(type_name, ())]
        if isinstance(dtype, pl.Enum):
            arguments = [dtype.categories.to_list()]
        columns.append([column, type_name, *arguments])
    return content, {_KEY: {"columns": columns, "content_hash": identity.content_hash(content)}}


def get_recorded_columns(source: object) -> list[list[Any]] | None:
    """Return each column's name and type, if `encode_frame_csv` wrote this artifact."""
    if not isinstance(source, Artifact) or not isinstance(
        recorded := source.metadata.get(_KEY), dict
    ):
        return None
    # An operation may have copied its input's metadata onto other content.
    digest = source.content_hash or identity.content_hash(source.read_content())
    return recorded["columns"] if recorded.get("content_hash") == digest else None


def read_parquet_frame(name: str, stream: BinaryIO) -> pl.DataFrame:
    import polars as pl

    with _convert_polars_errors(name):
        return pl.read_parquet(stream.read())


def read_frame_csv(name: str, stream: BinaryIO, columns: list[list[Any]]) -> pl.DataFrame:
    """Read the CSV that `encode_frame_csv` wrote, with the names and types in `columns`."""
    import polars as pl

    if not columns:
        return pl.DataFrame()
    with _convert_polars_errors(name):
        schema = {
            column: getattr(pl, type_name)(*arguments) for column, type_name, *arguments in columns
        }
        # Polars parses neither the type Null nor a column name that contains a quote.
        positional_schema = {
            str(index): pl.String() if dtype == pl.Null else dtype
            for index, dtype in enumerate(schema.values())
        }
        header = pl.DataFrame(schema=schema).write_csv().encode()
        rows = stream.read()[len(header) :]
        positional_header = ",".join(positional_schema).encode()
        table = pl.read_csv(positional_header + b"\n" + rows, schema=positional_schema)
        return pl.DataFrame(
            {
                column: pl.Series([None] * len(values)) if dtype == pl.Null else values
                for (column, dtype), values in zip(schema.items(), table, strict=True)
            }
        )


@contextmanager
def _convert_polars_errors(name: str) -> Iterator[None]:
    import polars as pl

    try:
        yield
    except pl.exceptions.PolarsError as error:
        raise InputError(f"Cannot read {name} as a table: {error}") from None
