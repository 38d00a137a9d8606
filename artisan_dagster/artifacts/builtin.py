"""The built-in artifact types."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec

from artisan_dagster.artifacts.base import Artifact, split_filename
from artisan_dagster.artifacts.table_reader import open_table
from artisan_dagster.core.errors import InputError
from artisan_dagster.core.nesting import (
    check_dotted_keys,
    check_encoded_nesting,
    encode_limited_json,
)

REFERENCE_KEY = "$artifact"
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


class DataArtifact(Artifact):
    """A file's bytes, unaltered.

    Example:
        DataArtifact.draft(content=b"x\\n1\\n", original_name="sample.csv")
    """

    has_custom_fields: ClassVar[bool] = False
    artifact_type: str = "data"

    @property
    def columns(self) -> list[str]:
        """The header of the content, read as `read_table` reads it."""
        with open_table(self) as table:
            return table.header

    @property
    def row_count(self) -> int:
        """The number of non-empty rows below the header."""
        with open_table(self) as table:
            return sum(1 for _ in table)


def decode_json_object(content: bytes) -> dict[str, Any]:
    """Decode a metric or a config."""
    try:
        return _decode_object(content)
    except msgspec.DecodeError:  # msgspec is several times faster than json, but rejects NaN.
        with suppress(ValueError):
            if isinstance(value := json.loads(content), dict):
                return value
    raise InputError(f"A metric or config must hold a JSON object, not {content[:40]!r}.")


class JsonContentMixin:
    """Adds `values` to an artifact type whose content is a JSON object."""

    @cached_property
    def values(self) -> dict[str, Any]:
        return json.loads(self.read_content())  # type: ignore[attr-defined,no-any-return]


class _JsonArtifact(JsonContentMixin, Artifact):
    has_custom_fields: ClassVar[bool] = False

    @classmethod
    def draft(
        cls,
        content: Mapping[str, Any],
        original_name: str,
        step_number: int | None = None,
        metadata: dict[str, Any] | None = None,
        *,
        parents: Iterable[Artifact | str] | None = None,
        **fields: Any,
    ) -> Self:
        """Create an artifact from a dict, which may be nested."""
        if type(content) is not dict and not isinstance(content, Mapping):
            raise InputError(
                f"The content of {original_name!r} must be a dict, not {type(content).__name__}."
            )
        encoded = encode_limited_json(dict(content), f"The content of {original_name!r}").encode()
        name, extension = split_filename(original_name)
        fields.setdefault("extension", extension or ".json")
        return super().draft(encoded, name, step_number, metadata, parents=parents, **fields)

    def _finalize_content(self) -> bytes:
        content = self.read_content()
        # The store decodes it later, when an error would stop the whole step.
        value, subject = decode_json_object(content), f"The content of {self.filename!r}"
        check_encoded_nesting(content, value, subject)
        if self.artifact_type == "metric" and self.artifact_id is None:
            check_dotted_keys(content, value, subject)
        return content


class MetricArtifact(_JsonArtifact):
    """Named values that describe its parent. Filter reads them, with nested keys joined by dots.

    Example:
        MetricArtifact.draft(content={"fit": {"r2": 0.93}}, original_name="sample_metrics")
    """

    artifact_type: str = "metric"


def _replace_references(value: Any, replace: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        if value.keys() == {REFERENCE_KEY}:
            return replace(str(value[REFERENCE_KEY]))
        return {key: _replace_references(item, replace) for key, item in value.items()}
    return (
        [_replace_references(item, replace) for item in value] if isinstance(value, list) else value
    )


class ExecutionConfigArtifact(_JsonArtifact):
    """Settings for a tool. On disk, `{"$artifact": id}` becomes the path of that artifact."""

    artifact_type: str = "config"

    def get_artifact_references(self) -> list[str]:
        """Return the artifact ids that the config references."""
        artifact_ids: list[str] = []
        _replace_references(self.values, artifact_ids.append)
        return list(dict.fromkeys(artifact_ids))

    def resolve_references(self, get_path: Callable[[str], Path]) -> bytes:
        """Return the config as JSON, with each reference replaced by its path."""
        return json.dumps(
            _replace_references(self.values, lambda id_: str(get_path(id_))), indent=2
        ).encode()


class _FileArtifact(Artifact):
    has_custom_fields: ClassVar[bool] = False
    max_loaded_file_bytes: ClassVar[int] = -1

    @classmethod
    def _from_file(
        cls, path: str | os.PathLike[str], name: str | None, extension: str | None, **fields: Any
    ) -> Self:
        if name and extension is not None:
            return super().draft(
                Path(path), name.removesuffix(extension), extension=extension, **fields
            )
        stem, name_extension = split_filename(name or os.fspath(path))
        extension = extension or name_extension or split_filename(os.fspath(path))[1]
        return super().draft(Path(path), stem, extension=extension, **fields)


class FileRefArtifact(_FileArtifact):
    """A file outside the store. Its id covers its name and bytes, but not its location."""

    artifact_type: str = "file_ref"

    @property
    def path(self) -> str:
        return self.external_path or ""

    @classmethod
    def draft(  # type: ignore[override]
        cls,
        path: str | os.PathLike[str],
        content_hash: str | None = None,
        size_bytes: int | None = None,
        step_number: int | None = None,
        metadata: dict[str, Any] | None = None,
        original_name: str | None = None,
        extension: str | None = None,
        *,
        parents: Iterable[Artifact | str] | None = None,
    ) -> Self:
        """Reference the file at `path`. `content_hash` and `size_bytes` are computed if omitted."""
        fields = {"content_hash": content_hash, "size_bytes": size_bytes, "metadata": metadata}
        return cls._from_file(
            path, original_name, extension, step_number=step_number, parents=parents, **fields
        )


class LargeFileArtifact(_FileArtifact):
    """A file that the store keeps as a blob, outside its tables, at `external_path`."""

    artifact_type: str = "large_file"

    @classmethod
    def draft(  # type: ignore[override]
        cls,
        content_hash: str | None = None,
        size_bytes: int | None = None,
        step_number: int | None = None,
        external_path: str | os.PathLike[str] | None = None,
        original_name: str | None = None,
        extension: str | None = None,
        metadata: dict[str, Any] | None = None,
        *,
        parents: Iterable[Artifact | str] | None = None,
    ) -> Self:
        """Store the file at `external_path`. Its hash and size are always computed."""
        if external_path is None:
            raise InputError("LargeFileArtifact.draft needs external_path, the file to store.")
        fields = {"metadata": metadata}
        return cls._from_file(
            external_path,
            original_name,
            extension,
            step_number=step_number,
            parents=parents,
            **fields,
        )
