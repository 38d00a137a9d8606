"""Detects a row file's format from its name."""

from pathlib import PurePath
from typing import Literal, NamedTuple

from artisan_dagster.core.errors import format_choices
from artisan_dagster.core.operator_error import OperatorError

EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


class Format(NamedTuple):
    """A file's extension in lower case, and whether `.gz` follows it."""

    extension: str
    gzip: bool

    @property
    def kind(self) -> Literal["json", "csv", "parquet"]:
        if self.extension == ".parquet":
            return "parquet"
        return "json" if "json" in self.extension else "csv"

    @property
    def delimiter(self) -> str:
        return "\t" if self.extension == ".tsv" else ","


def detect_format(name: str | PurePath) -> Format:
    """Return the format for the extension of `name`, or raise `unknown_format`."""
    lower = PurePath(name).name.lower()
    extension = PurePath(lower.removesuffix(".gz")).suffix
    if extension not in EXTENSIONS:
        raise OperatorError(
            "unknown_format",
            f"The name {str(name)!r} does not end in the extension of a file of rows. "
            f"{format_choices(extension, EXTENSIONS)} Each may be followed by .gz. To read only "
            "some files of a directory, pass a glob such as 'data/*.jsonl'.",
            {"file": str(name)},
        )
    return Format(extension, lower.endswith(".gz"))
