"""Exports a step's files and a run's metrics from the store."""

import io
import json
import re
import shutil
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import polars as pl
from msgspec.structs import replace

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.registry import BUILTIN_TYPES, load_artifact
from artisan_dagster.core.errors import InputError, format_choices
from artisan_dagster.core.filenames import shorten_filename
from artisan_dagster.core.records import Stream
from artisan_dagster.formats.delimited.formula_escaping import escape_formulas
from artisan_dagster.reports.inspection import build_metrics_table
from artisan_dagster.store.layout import StrPath
from artisan_dagster.store.run_view import RunView

_INVALID_CHARACTERS = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]')
_METRIC_FORMATS = (".csv", ".tsv", ".parquet")


class FilenameAllocator:
    """Allocates file names in one directory, unique after case folding and NFC normalization."""

    def __init__(self, requested_names: Iterable[tuple[str, str]]) -> None:
        # A numbered name must not collide with the original name of a later file.
        self._reserved = {_fold_name("".join(_sanitize_name(*name))) for name in requested_names}
        self._counts: Counter[str] = Counter()

    def allocate_name(self, name: str, extension: str = "") -> str:
        name, extension = _sanitize_name(name, extension)
        key = _fold_name(name + extension)
        self._counts[key] += 1
        if self._counts[key] == 1:
            return shorten_filename(name + extension)
        while _fold_name(numbered := f"{name}_{self._counts[key]}{extension}") in self._reserved:
            self._counts[key] += 1
        self._reserved.add(_fold_name(numbered))
        return shorten_filename(numbered)


def _sanitize_name(name: str, extension: str) -> tuple[str, str]:
    name, extension = _INVALID_CHARACTERS.sub("_", name), _INVALID_CHARACTERS.sub("_", extension)
    return (name if (name + extension).strip(". ") else f"_{name}"), extension


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def open_output_file(path: Path, force: bool) -> IO[bytes]:
    """Open `path` for writing. Raise InputError if it exists, unless `force` is true."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return open(path, "wb" if force else "xb")
    except FileExistsError:
        raise InputError(
            f"{path} exists. Name a new file, or replace it with --force (in Python, force=True)."
        ) from None


@contextmanager
def create_output_directory(destination: StrPath) -> Iterator[Path]:
    """Yield a temporary directory, whose contents are moved to `destination` on success."""
    target = Path(destination).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(
            f"{destination} exists, and is not an empty directory. Choose another path."
        )
    existed = target.exists()
    target.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(prefix=".partial-", dir=target))
    try:
        yield partial
        for entry in list(partial.iterdir()):
            entry.rename(target / entry.name)
    finally:
        shutil.rmtree(partial)
        if not existed and not any(target.iterdir()):
            target.rmdir()


def write_stream(view: RunView, stream: Stream, directory: Path) -> dict[str, Path]:
    """Write a stream's artifacts under their original names, and return the paths by artifact id."""
    ids = view.catalog.read_stream(stream)
    names = FilenameAllocator(
        view.catalog.describe_artifacts(ids, "name", "extension").drop("artifact_id").iter_rows()
    )
    directory.mkdir(parents=True, exist_ok=True)
    paths = {}
    for record in view.catalog.iter_records(ids, strict=True):
        named = replace(
            record, name=names.allocate_name(record.name, record.extension), extension=""
        )
        if record.artifact_type in BUILTIN_TYPES:
            artifact = load_artifact(named)
        else:  # A user-defined type may choose any file name, or may not be imported.
            artifact = Artifact.from_record(replace(named, fields=None))
        paths[record.artifact_id] = artifact.materialize_to(directory)
    return paths


def export_files(
    delta_root: StrPath,
    step: int | str,
    destination: StrPath,
    *,
    role: str | None = None,
    pipeline_run_id: str | None = None,
) -> list[Path]:
    """Write a step's artifacts, byte for byte, to a new or empty directory, and return their paths.

    With several roles, each gets a subdirectory. A repeated name gets `_2`, and a character that is
    invalid in a file name becomes `_`.

    Example:
        export_files("runs/delta", "keep", "survivors")
    """
    view = RunView.open(delta_root, pipeline_run_id, step)
    outputs = view.get_outputs(view.get_step(step))
    if role is not None:
        if role not in outputs:
            raise InputError(
                f"Step {step!r} has no output {role!r}. {format_choices(role, outputs)}"
            )
        outputs = {role: outputs[role]}
    directory_names = FilenameAllocator((key, "") for key in outputs)
    paths: list[Path] = []
    with create_output_directory(destination) as root:
        for key, stream in outputs.items():
            directory = root / directory_names.allocate_name(key) if len(outputs) > 1 else root
            paths += write_stream(view, stream, directory).values()
    return [Path(destination, path.relative_to(root)) for path in paths]


def export_metrics(
    delta_root: StrPath,
    destination: StrPath,
    step: int | str | None = None,
    *,
    force: bool = False,
    pipeline_run_id: str | None = None,
) -> int:
    """Write a run's or a step's metrics, unrounded, as .csv, .tsv or .parquet. Return the row count.

    In CSV and TSV, text that a spreadsheet would evaluate as a formula gets a leading apostrophe,
    and a key with several values in one metric is a column of JSON arrays. An existing file is
    replaced only with `force`.
    """
    path = Path(destination)
    suffix = path.suffix.lower()
    if suffix not in _METRIC_FORMATS:
        raise InputError(f"Unknown format {suffix!r}. {format_choices(suffix, _METRIC_FORMATS)}")
    view = RunView.open(delta_root, pipeline_run_id, step)
    table = build_metrics_table(view, step).select(pl.exclude("artifact_id"), "artifact_id")
    if table.is_empty():
        location = "" if step is None else f" in step {step!r}"
        raise InputError(f"The run {view.run_id} has no metrics{location}.")
    # Serialize first, so that an error leaves no partial file and replaces no existing one.
    buffer = io.BytesIO()
    if suffix == ".parquet":
        table.write_parquet(buffer)
    else:
        _write_delimited(table, buffer, "\t" if suffix == ".tsv" else ",")
    with open_output_file(path, force) as file:
        file.write(buffer.getbuffer())
    return table.height


def _write_delimited(table: pl.DataFrame, file: IO[bytes], separator: str) -> None:
    """Write `table` as CSV or TSV. A list column (a key with several values) becomes JSON text."""
    table = table.with_columns(
        _encode_json(column) for column in table if isinstance(column.dtype, pl.List)
    )
    escaped = escape_formulas(pl.selectors.string())
    header = pl.DataFrame([table.columns], orient="row")
    # Without the byte-order mark, Excel reads UTF-8 as a legacy encoding.
    for part, bom in ((header, True), (table, False)):
        part.with_columns(escaped).write_csv(
            file, include_header=False, include_bom=bom, separator=separator
        )


def _encode_json(column: pl.Series) -> pl.Series:
    texts = [values and json.dumps(values, ensure_ascii=False) for values in column.to_list()]
    return pl.Series(column.name, texts, pl.String)
