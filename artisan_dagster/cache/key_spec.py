"""`CacheKeySpec`: everything in a step's cache keys except its inputs, which `keys.py` adds."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import polars as pl

from artisan_dagster.cache.file_hasher import FileHasher
from artisan_dagster.cache.tool_keys import compute_tooling_parts
from artisan_dagster.core import identity
from artisan_dagster.fingerprint.code_hashing import (
    Fingerprint,
    fingerprint_operation,
    fingerprint_value,
)
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.params import get_param_values
from artisan_dagster.planning.segment import Segment
from artisan_dagster.planning.step import Step
from artisan_dagster.store.history import History
from artisan_dagster.worker.process_settings import read_settings, select_settings
from artisan_dagster.worker.task import get_file_state


@dataclass(frozen=True)
class CacheKeySpec:
    """The code, params, tool, environment and process settings of one step, and their digest."""

    digest: str
    code: Fingerprint
    parts: dict[str, Any]
    """Stored as `StepRecord.key_parts`, so that a later miss can be explained."""
    uncacheable_reasons: tuple[str, ...]
    watched_files: dict[str, tuple[int, ...]]
    """The state of each file whose content is in the key, by absolute path."""
    file_hashes: dict[str, str]
    """The content hash of each of `watched_files`."""
    modules: tuple[str, ...]
    """The modules that contain the user's code."""
    settings: dict[str, Any]
    """The process-wide settings that differ from their defaults."""
    seed: str
    """Seeds the units' random generators. It omits the code, so an edit keeps their numbers."""


def compute_segment_digest(segment: Segment, specs: Sequence[CacheKeySpec]) -> str:
    """Return the `spec_digest` of `segment`. For fused steps it covers all `specs` and the wiring."""
    if len(segment.steps) == 1:
        return specs[0].digest
    wiring = [(segment.get_source_port(step), list(step.inputs)) for step in segment.steps]
    return identity.compute_digest("fused", [spec.digest for spec in specs], wiring)


def build_key_spec(step: Step, hasher: FileHasher, history: History | None = None) -> CacheKeySpec:
    operation = step.operation
    assert isinstance(operation, OperationDefinition)
    watched_files: dict[str, tuple[int, ...]] = {}
    hashes: dict[str, str] = {}

    def hash_file(path: PurePath) -> str | None:
        absolute = os.path.abspath(path)
        if os.path.isfile(absolute):
            watched_files[absolute] = get_file_state(absolute)
            hashes[absolute] = hasher.hash_files([absolute])[0][0]
        return hashes.get(absolute)

    def describe_path(path: PurePath) -> Any:
        return [path.name, file_hash] if (file_hash := hash_file(path)) else os.path.abspath(path)

    def load_earlier_key_parts() -> list[dict[str, Any]]:
        is_same_operation = pl.col("operation") == operation.name
        return (
            [record.key_parts for record in history.select_steps(is_same_operation, newest=100)]
            if history
            else []
        )

    code = fingerprint_operation(operation)
    values = get_param_values(operation) | (operation.__pydantic_private__ or {})
    params = {
        name: fingerprint_value(value, f"params.{name}", describe_path)
        for name, value in values.items()
    }
    has_file_params = bool(hashes)  # Read before the tool's files are added.
    parts: dict[str, Any] = {
        "operation": operation.name,
        "params": {name: param.digest for name, param in sorted(params.items())},
        # Two generator steps with equal params are still distinct sources.
        "step": None if step.inputs else step.key,
        **compute_tooling_parts(operation, hash_file, load_earlier_key_parts),
    }
    seed = identity.compute_digest(
        "seed", operation.name, parts["step"], list(parts["params"].items())
    )
    libraries = (
        None if operation.version else code.libraries.union(*(p.libraries for p in params.values()))
    )
    if settings := select_settings(read_settings(), libraries):
        parts["settings"] = {
            label: fingerprint_value(value, label).digest for label, value in settings.items()
        }
    digest = identity.compute_digest(
        "recipe", identity.CACHE_FORMAT, code.digest, identity.encode_canonical_json(parts)
    )
    python = {} if operation.version else {"library python": "{}.{}".format(*sys.version_info)}
    batch_size = operation.execution.batch_size
    parts |= {
        "cache_format": identity.CACHE_FORMAT,
        "code": python | dict(code.parts),
        "has_file_params": has_file_params,
        "batch": batch_size and (1 if operation.independent_items else batch_size),
    }
    fingerprints = [code, *params.values()]
    reasons = [
        f"cannot tell if it changed: {reason}"
        for f in fingerprints
        for reason in f.unhashable_reasons
    ]
    modules = dict.fromkeys(module for f in fingerprints for module in f.modules)
    mro = type(operation).__mro__
    return CacheKeySpec(
        digest=digest,
        code=code,
        parts=parts,
        uncacheable_reasons=tuple(reasons if operation.cacheable else ["cacheable = False"]),
        watched_files=watched_files,
        file_hashes=hashes,
        modules=(*modules, *(cls.__module__ for cls in mro[: mro.index(OperationDefinition)])),
        settings=settings,
        seed=seed,
    )
