"""Lists the stored objects that hold content, and the artifacts that need each of them."""

import os
import re
from collections.abc import Iterable, Iterator
from enum import StrEnum
from pathlib import Path

import polars as pl

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.storage.blobs import IN_FILE
from artisan_dagster.store.catalog import Catalog
from artisan_dagster.store.files_root import FILES, get_store_key
from artisan_dagster.store.frames import match_values
from artisan_dagster.store.store import Store

OBJECT_KEY = ["kind", "name"]

_DIRECTORY_IN_PATH = re.compile(rb"/([0-9a-f]{24})")
_OBJECT_SCHEMA = {"kind": pl.String, "name": pl.String, "size_bytes": pl.Int64}
_LINK_SCHEMA = {"artifact_id": pl.String, "kind": pl.String, "name": pl.String}


class StoredObjectKind(StrEnum):
    """A row of `contents`, a file in `blobs/`, or a unit's `files_dir` below `files/`."""

    INLINE = "inline"
    BLOB = "blob"
    DIRECTORY = "directory"


def measure_size(path: Path) -> int:
    """Return the size of a file, or of the files below a directory. A missing path has size 0."""
    is_directory = path.is_dir(follow_symlinks=False)
    files = (root / name for root, _, names in path.walk() for name in names)
    size = 0
    for file in files if is_directory else [path]:
        try:
            size += os.lstat(file).st_size
        except FileNotFoundError:
            continue
    return size


def list_files_parents(store: Store) -> list[Path]:
    """Return the directories whose `files_dir` children certainly belong to `store`."""
    files, key = store.files_root / FILES, get_store_key(store.layout)
    if store.files_root != store.root:
        return list(files.glob(f"{key}.*/"))
    # A copy of a store has the same id, and its own copy of `files/`. A `files_dir` that lies
    # directly in `files/` has no recorded owner, so it only counts inside the store.
    return [files, *files.glob(f"{key.partition('-')[0]}-*.*/")]


def list_files_directories(store: Store, suffix: str = "") -> list[Path]:
    """Return the store's `files_dir` directories whose names end with `suffix`."""
    pattern = f"{'[0-9a-f]' * 24}{suffix}/"
    return [path for parent in list_files_parents(store) for path in parent.glob(pattern)]


class Inventory:
    """`objects` has `kind`, `name` and `size_bytes`. `links` pairs an object with an `artifact_id`.

    An artifact needs a `files_dir` if its location, metadata, fields or inline content has the
    directory's name. The name is random, so this also holds after the store has been moved.
    """

    def __init__(self, store: Store, directories: Iterable[Path]) -> None:
        catalog = store.with_held()
        self.blobs = {path.name: path for path in store.blobs if not path.suffix}
        self.directories = {path.name: path for path in directories}
        kind = (
            pl.when(IN_FILE)
            .then(pl.lit(StoredObjectKind.BLOB.value))
            .otherwise(pl.lit(StoredObjectKind.INLINE.value))
        )
        artifacts = catalog.read(
            "artifacts",
            lambda rows: rows.select(
                "artifact_id", "artifact_type", "size_bytes", kind=kind, name="content_hash"
            ),
        ).unique("artifact_id")
        self.artifact_ids = artifacts["artifact_id"]
        self._content_links = artifacts.filter(pl.col("artifact_type") != ArtifactTypes.FILE_REF)
        self._located_ids = catalog.read("locations", lambda rows: rows.select("artifact_id"))[
            "artifact_id"
        ]
        inline_artifacts = artifacts.filter(kind=StoredObjectKind.INLINE.value)
        inline = (
            catalog.read("contents", lambda rows: rows.select(name="content_hash"))
            .unique()
            .join(inline_artifacts.unique("name"), on="name", how="left")
            .select(
                pl.lit(StoredObjectKind.INLINE.value).alias("kind"),
                "name",
                pl.col("size_bytes").fill_null(0),
            )
        )
        files = [
            (kind.value, name, measure_size(path))
            for kind, paths in (
                (StoredObjectKind.BLOB, self.blobs),
                (StoredObjectKind.DIRECTORY, self.directories),
            )
            for name, path in paths.items()
        ]
        self.objects = pl.concat([inline, pl.DataFrame(files, _OBJECT_SCHEMA, orient="row")])
        self.links = artifacts.select(list(_LINK_SCHEMA))
        if self.directories:
            mentions = [
                (artifact_id, StoredObjectKind.DIRECTORY.value, name)
                for artifact_id, text in _read_texts(catalog, inline_artifacts)
                for name in {match.decode() for match in _DIRECTORY_IN_PATH.findall(text)}
                if name in self.directories
            ]
            self.links = pl.concat([self.links, pl.DataFrame(mentions, _LINK_SCHEMA, orient="row")])

    def get_needed_objects(self, ids: pl.Series) -> pl.DataFrame:
        """Return the rows of `objects` that the artifacts `ids` need.

        An artifact that shares its content with one of them stays a cache hit, so the directories
        that it refers to are needed as well.
        """
        needed = self._get_linked_objects(ids)
        if not self.directories:
            return needed
        readable = self._content_links.join(needed, on=OBJECT_KEY, how="semi")["artifact_id"]
        return self._get_linked_objects(pl.concat([ids, readable]))

    def _get_linked_objects(self, ids: pl.Series) -> pl.DataFrame:
        links = self.links.filter(match_values("artifact_id", ids))
        return self.objects.join(links, on=OBJECT_KEY, how="semi")

    def get_artifact_ids(self, objects: pl.DataFrame) -> pl.Series:
        """Return the artifacts that need any of `objects`."""
        return self.links.join(objects, on=OBJECT_KEY, how="semi")["artifact_id"].unique()

    def count_artifacts(self, objects: pl.DataFrame) -> int:
        """Count the artifacts stored in `objects`, without references to a blob's source file."""
        is_source = (pl.col("kind") == StoredObjectKind.BLOB.value) & match_values(
            "artifact_id", self._located_ids
        )
        links = self.links.filter(~is_source).join(objects, on=OBJECT_KEY, how="semi")
        return links["artifact_id"].n_unique()


def _read_texts(catalog: Catalog, inline_artifacts: pl.DataFrame) -> Iterator[tuple[str, bytes]]:
    """Yield each artifact's id with every stored value that could hold a path."""
    for table, column in (
        ("locations", "path"),
        ("artifacts", "metadata"),
        ("artifacts", "fields"),
    ):
        value = pl.col(column).cast(pl.Binary)
        query = lambda rows, value=value: rows.select("artifact_id", value).drop_nulls()  # noqa: E731
        yield from catalog.read(table, query).iter_rows()
    for record in catalog.iter_records(inline_artifacts["artifact_id"]):
        yield record.artifact_id, record.content or b""
