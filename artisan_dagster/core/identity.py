"""Content hashes, artifact ids, stream ids and unit cache keys.

A digest is XXH3-128 in hex. A structured value is hashed as a MessagePack array whose first
element is a tag, so digests of different kinds never collide. Changing anything here changes
users' ids and invalidates their caches, which is why tests pin literal digests.
"""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

from msgspec import msgpack
from xxhash import xxh3_64_intdigest, xxh3_128, xxh3_128_hexdigest

from artisan_dagster.core.records import Record

CACHE_FORMAT = 2
"""Versions this package's code in fingerprints. Increment it when a unit's result would change."""

_READ_BYTES = 1 << 20
_encode = msgpack.Encoder().encode
checksum = xxh3_64_intdigest


def content_hash(content: bytes) -> str:
    """Hash an artifact's bytes."""
    return xxh3_128_hexdigest(content)


def file_hash(path: str | os.PathLike[str], copy_to: BinaryIO | None = None) -> str:
    """Hash a file as `content_hash` would, in constant memory, and write its bytes to `copy_to`."""
    hasher = xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_READ_BYTES):
            hasher.update(block)
            if copy_to:
                copy_to.write(block)
    return hasher.hexdigest()


def compute_digest(kind: str, *parts: Any) -> str:
    """Hash scalars, bytes and lists of them, under the tag `kind`."""
    return xxh3_128_hexdigest(_encode((kind, *parts)))


def compute_artifact_id(
    artifact_type: str,
    name: str,
    extension: str,
    content_hash: str,
    metadata: str | None,
    fields: bytes | None,
    parents: Sequence[str],
    occurrence: int,
) -> str:
    """Hash an artifact's content, attributes and parent ids, as Git hashes a commit."""
    parts = ("artifact", artifact_type, name, extension, content_hash, metadata, fields, parents)
    return xxh3_128_hexdigest(_encode((*parts, occurrence)))


def compute_record_id(record: Record) -> str:
    """Compute a record's artifact id from its other fields."""
    attributes = (record.artifact_type, record.name, record.extension, record.content_hash)
    return compute_artifact_id(
        *attributes, record.metadata, record.fields, record.parents, record.occurrence
    )


def compute_stream_id(blocks: Iterable[str]) -> str:
    """Hash a stream's ids in order. Ids have a fixed length, so a block may concatenate several."""
    hasher = xxh3_128(b"stream")
    for block in blocks:
        hasher.update(block.encode())
    return hasher.hexdigest()


def compute_unit_keys(spec_digest: str, members: Iterable[str]) -> list[str]:
    """Return each unit's cache key. Each of `members` lists a unit's inputs by role and index."""
    return [xxh3_128_hexdigest(f"unit {spec_digest} {text}".encode()) for text in members]


def _to_json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy and PyTorch scalars and arrays
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"a value of type {type(value).__name__} has no JSON form")


encode_canonical_json = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), default=_to_json_value
).encode
"""Encodes key-sorted JSON. NaN and infinities are preserved, because metrics may contain them."""
