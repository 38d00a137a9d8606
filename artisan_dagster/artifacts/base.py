"""The base class of every artifact, and its conversion to and from a record."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from msgspec import msgpack
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_jsonable_python

from artisan_dagster.core import identity
from artisan_dagster.core.errors import InputError, MissingFileError, StoreError
from artisan_dagster.core.filenames import shorten_filename
from artisan_dagster.core.nesting import check_nesting, encode_limited_json
from artisan_dagster.core.pydantic_internals import construct_unvalidated
from artisan_dagster.core.records import Record

# An extension has a letter and no punctuation, so `dose_0.25` and `dose_0.25_score` have none.
# The pattern starts with a literal dot, which lets the regex search skip ahead to it.
_SUFFIX = r"[0-9]*[A-Za-z][A-Za-z0-9]*"
_EXTENSION = re.compile(rf"\.(?<=..){_SUFFIX}(?:\.(?i:gz|bgz|bz2|xz|zst|lz4))?\Z", re.DOTALL)

_REMOVAL_CAUSES = (
    "`gc` evicted it, or `delete` removed the runs that held it. Rerun its pipeline to recompute "
    "evicted content. Deleted content that was ingested must be ingested again from its source."
)

_BUILTIN_DEFAULTS: dict[type, dict[str, Any]] = {}
"""The field defaults of each built-in type. It is filled at import, and read-only afterwards."""

_FIELD_NAMES: set[str] = set()


def split_filename(filename: str) -> tuple[str, str]:
    """Split the base name into a stem and its last extension, or the last two of `a.csv.gz`."""
    filename = filename.rpartition("/")[2]
    match = _EXTENSION.search(filename)
    return (filename[: match.start()], sys.intern(match.group())) if match else (filename, "")


def get_compound_extension(filename: str) -> str:
    """Return a filename's extension with its dot: `.csv`, or `.csv.gz`."""
    return split_filename(filename)[1]


def metadata_to_json(metadata: dict[str, Any] | None) -> str:
    """Encode metadata as key-sorted JSON."""
    return encode_limited_json(metadata or {}, "The metadata")


def metadata_from_json(text: str | None) -> dict[str, Any]:
    """Decode the output of `metadata_to_json`."""
    return json.loads(text) if text else {}


def verify_file_hash(path: str, actual: str, expected: str | None) -> None:
    """Raise InputError if the hash of the file at `path` differs from the `expected` one."""
    if expected not in (None, actual):
        raise InputError(
            f"{path} has changed since it was recorded: its hash is {actual}, not {expected}. "
            "Rerun the step that reads or creates it."
        )


def _sort_recursively(value: Any) -> Any:
    """Sort dicts and sets, with keys of any type, so that equal values have equal encodings."""
    if isinstance(value, dict):
        return {key: _sort_recursively(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    return list(map(_sort_recursively, value)) if isinstance(value, list | tuple) else value


class Artifact(BaseModel):
    """An immutable, typed, named value.

    An operation returns drafts, and the worker assigns each an id. To define a custom type,
    subclass this with any additional fields and register the class with `ArtifactTypeDef`.
    """

    model_config = ConfigDict(extra="forbid", defer_build=True)

    POLARS_SCHEMA: ClassVar[dict[str, Any]] = {}
    has_custom_fields: ClassVar[bool] = True
    max_loaded_file_bytes: ClassVar[int] = 64 << 10

    artifact_id: str | None = None
    artifact_type: str
    original_name: str | None = None
    extension: str | None = None
    content: bytes | None = Field(default=None, repr=False)
    content_hash: str | None = Field(default=None, repr=False)
    size_bytes: int | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)
    origin_step_number: int | None = Field(default=None, repr=False)
    external_path: str | None = Field(default=None, repr=False)
    materialized_path: Path | None = Field(default=None, repr=False)
    declared_parents: list[Any] | None = Field(default=None, repr=False)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if cls.model_fields.keys() != Artifact.model_fields.keys():
            cls.has_custom_fields = True
        elif cls.__module__.startswith(__package__):
            _BUILTIN_DEFAULTS[cls] = {
                name: field.default for name, field in cls.model_fields.items()
            }
            _FIELD_NAMES.update(cls.model_fields)

    @classmethod
    def draft(
        cls,
        content: Any,
        original_name: str,
        step_number: int | None = None,
        metadata: dict[str, Any] | None = None,
        *,
        parents: Iterable[Artifact | str] | None = None,
        **fields: Any,
    ) -> Self:
        """Create an artifact to return from an operation.

        `content` is bytes, or the `Path` of a file. A file over 64 KiB is streamed rather than
        loaded, so it must not be modified until the operation returns.
        `parents` are inputs, their ids or sibling drafts; they override `infer_lineage_from`.
        """
        if isinstance(content, bytes):
            fields["size_bytes"] = len(content)
        elif isinstance(content, os.PathLike):
            content = cls._snapshot_file(os.path.abspath(content), fields)
        else:
            raise InputError(
                f"The content of {original_name!r} must be bytes or a Path, not "
                f"{type(content).__name__}. For text, pass text.encode()."
            )
        if "extension" not in fields:
            original_name, fields["extension"] = split_filename(original_name)
        if parents is not None:
            is_single = isinstance(parents, Artifact | str)
            fields["declared_parents"] = [parents] if is_single else list(parents)
        fields["content"], fields["original_name"] = content, original_name
        fields["origin_step_number"], fields["metadata"] = step_number, dict(metadata or ())
        return cls._build_instance(fields)

    @classmethod
    def _snapshot_file(cls, path: str, fields: dict[str, Any]) -> bytes | None:
        """Return a small file's bytes. For a larger file, record its hash and path in `fields`."""
        if os.path.isfile(path):
            size = fields["size_bytes"] = os.path.getsize(path)
            if size <= cls.max_loaded_file_bytes:
                return Path(path).read_bytes()
            fields["content_hash"] = fields.get("content_hash") or identity.file_hash(path)
        fields["external_path"] = path
        return None

    @classmethod
    def _build_instance(cls, values: dict[str, Any]) -> Self:
        """Create an instance. A built-in type skips validation, which halves time and memory."""
        defaults = _BUILTIN_DEFAULTS.get(cls)
        if defaults is None or len(values := defaults | values) > len(defaults):
            return cls(**values)._enable_lazy_content()
        artifact = construct_unvalidated(cls, values, _FIELD_NAMES)
        return artifact._enable_lazy_content() if values["content"] is None else artifact

    def _enable_lazy_content(self) -> Self:
        """Make `content` load from `external_path` on access."""
        if self.external_path is not None and self.__dict__.get("content", b"") is None:
            del self.__dict__["content"]
        return self

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            return self.read_content() if name == "content" else super().__getattr__(name)

    @property
    def is_draft(self) -> bool:
        return self.artifact_id is None

    @property
    def is_finalized(self) -> bool:
        return self.artifact_id is not None

    @property
    def is_hydrated(self) -> bool:
        return self.__dict__.get("content") is not None or bool(self.external_path)

    @property
    def filename(self) -> str:
        """The name with its extension."""
        return f"{self.original_name or ''}{self.extension or ''}"

    def read_content(self) -> bytes:
        """Return the content. If it is in a file, it is verified against `content_hash`."""
        return self.read_stored_content()

    def read_stored_content(self) -> bytes:
        """Return the bytes that `content_hash` covers. Only a shard's differ from its content."""
        content: bytes | None = self.__dict__.get("content")
        if content is not None:
            return content
        path = self._get_file_path()
        with open(path, "rb") as file:
            content = file.read()
        verify_file_hash(path, identity.content_hash(content), self.content_hash)
        return content

    def _get_file_path(self) -> str:
        if not self.external_path:
            raise StoreError(
                f"{self.filename!r} has no content: it was loaded with hydrate=False, or "
                f"{_REMOVAL_CAUSES}"
            )
        if os.path.isfile(self.external_path):
            return self.external_path
        if os.path.basename(self.external_path) == self.content_hash:  # A blob in the store.
            raise MissingFileError(
                f"{self.filename!r} has no content: {_REMOVAL_CAUSES} If neither was run, "
                f"`artisan verify` checks the store for lost files, such as {self.external_path}."
            )
        raise MissingFileError(
            f"The file of {self.filename!r} was moved or deleted: {self.external_path}"
        )

    def finalize(self) -> Self:
        """Assign a draft the id that it would have with no parents, for use outside a pipeline."""
        if self.artifact_id is None:
            self.artifact_id = self.to_record().artifact_id
        return self

    def materialize_to(self, directory: str | Path, *, format: str | None = None) -> Path:
        """Write the artifact to `directory` under its filename. `format` replaces the extension."""
        path = self._materialize_content(
            directory if isinstance(directory, Path) else Path(directory)
        )
        if format:
            filename = shorten_filename(f"{split_filename(path.name)[0]}.{format.lstrip('.')}")
            path = path.rename(path.with_name(filename))
        self.__dict__["materialized_path"] = path
        return path

    def _get_safe_filename(self) -> str:
        name = self.filename.replace("/", "_")
        return shorten_filename(name) if name.strip(".") else f"{self.artifact_id}"

    def _materialize_content(self, directory: Path) -> Path:
        path = directory / self._get_safe_filename()
        content = self.__dict__.get("content")
        with open(path, "wb") as file:
            if content is not None:
                file.write(content)
            else:  # Copy instead of linking: a tool that edits its input must not modify the store.
                source = self._get_file_path()
                verify_file_hash(source, identity.file_hash(source, file), self.content_hash)
                if os.access(source, os.X_OK):
                    shutil.copymode(source, path)
        return path

    def _finalize_content(self) -> bytes | None:
        """Return the bytes to store, or None if they are in the file at `external_path`."""
        return self.__dict__.get("content")

    def to_row(self) -> dict[str, Any]:
        """Return the fields that a custom type stores beside its content. All are in its id."""
        return self.model_dump(exclude=set(Artifact.model_fields))

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Self:
        """Rebuild the artifact from the output of `to_row`, plus the base class's fields."""
        return cls(**{key: value for key, value in row.items() if key in cls.model_fields})

    def to_record(
        self, parents: tuple[str, ...] = (), step_number: int | None = None, *, rehash: bool = False
    ) -> Record:
        """Hash the artifact. A file's `content_hash` is not verified unless `rehash` is set."""
        content, path = self._finalize_content(), None
        if content is None and (
            self.external_path or self.is_finalized or not self.has_custom_fields
        ):
            path = self.external_path if self.content_hash and not rehash else self._get_file_path()
            path = path or self._get_file_path()
            digest = (None if rehash else self.content_hash) or identity.file_hash(path)
            if self.content_hash not in (None, digest):
                raise InputError(
                    f"{path} changed after it was drafted as {self.filename!r}. Write each output "
                    "to a separate file, and do not modify it afterwards."
                )
            size = os.path.getsize(path) if rehash or self.size_bytes is None else self.size_bytes
        else:
            content = content or b""
            digest, size = identity.content_hash(content), len(content)
        attributes = (
            self.artifact_type,
            self.original_name or "",
            self.extension or "",
            digest,
        )
        if not all(isinstance(text, str) for text in attributes):
            raise InputError(
                f"The type, name and extension must each be a str: got {attributes[:3]}."
            )
        metadata = None
        if self.metadata:
            metadata = encode_limited_json(self.metadata, f"The metadata of {self.filename!r}")
        fields = self._encode_custom_fields(content) if self.has_custom_fields else None
        artifact_id = identity.compute_artifact_id(*attributes, metadata, fields, parents, 0)
        return Record(
            artifact_id, *attributes, size, metadata, fields, step_number, content, path, parents
        )

    def _encode_custom_fields(self, content: bytes | None) -> bytes:
        row = self.to_row()
        if row.get("content") == content:
            row.pop("content", None)
        for non_identity_field in (
            "artifact_id",
            "origin_step_number",
            "external_path",
            "materialized_path",
        ):
            row.pop(non_identity_field, None)
        check_nesting(row, f"A field of {self.filename!r}")
        return msgpack.encode(_sort_recursively(row), enc_hook=to_jsonable_python)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Rebuild a stored artifact."""
        row = {
            "artifact_id": record.artifact_id,
            "artifact_type": record.artifact_type,
            "original_name": record.name,
            "extension": record.extension,
            "content": record.content,
            "content_hash": record.content_hash,
            "size_bytes": record.size_bytes,
            "metadata": json.loads(record.metadata) if record.metadata else {},
            "origin_step_number": record.step_number,
            "external_path": record.path,
        }
        if record.fields is None:
            return cls._build_instance(row)
        artifact = cls.from_row(row | msgpack.decode(record.fields))
        for name, value in row.items():  # An overridden from_row may omit these.
            if artifact.__dict__.get(name) is None:
                artifact.__dict__[name] = value
        return artifact._enable_lazy_content()
