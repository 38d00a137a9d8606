"""Masks secrets in unit results, step records and cache key parts."""

import re

from msgspec.structs import replace

from artisan_dagster.core import identity
from artisan_dagster.core.records import StepRecord, UnitResult
from artisan_dagster.core.redaction.masking import redact_text, redact_value
from artisan_dagster.core.redaction.names import is_secret_name
from artisan_dagster.core.redaction.registry import register_secrets
from artisan_dagster.core.redaction.spans import MASK

_DIGEST_SUFFIX = r" \(digest ([0-9a-f]{32})\)$"


def redact_unit_result(result: UnitResult) -> None:
    """Mask the secrets in a result's log and failures, in place."""
    result.log = redact_text(result.log)
    result.failures = [
        replace(
            failure,
            error=redact_text(failure.error),
            traceback=redact_text(failure.traceback),
            log=redact_text(failure.log),
        )
        for failure in result.failures
    ]


def get_key_part_digest(value: str | None) -> str | None:
    """Return a digest of a tool or environment key part that redaction does not change."""
    if value is None:
        return None
    match = re.search(_DIGEST_SUFFIX, value)
    return match[1] if match else identity.compute_digest("secret", value)


def strip_key_part_digest(value: str) -> str:
    return re.sub(_DIGEST_SUFFIX, "", value)


def mask_key_part(value: str, replacement: str = MASK) -> str:
    """Return `replacement` in place of `value`, with a digest that still distinguishes values."""
    return f"{replacement} (digest {identity.compute_digest('secret', value)})"


def _redact_key_part(label: str, value: str | None) -> str | None:
    if value is None or re.search(_DIGEST_SUFFIX, value):
        return value
    redacted = redact_value(value, label.removeprefix("env.") if label.startswith("env.") else "")
    return value if redacted == value else mask_key_part(value, redacted)


def _redact_reason(reason: str) -> str:
    """Mask both values in a miss reason that an earlier release stored."""
    match = re.search(r"\b(?:params|env)\.(\S+) (?=[\"'].* -> [\"'])", reason)
    if match and is_secret_name(match[1]) and MASK not in reason:
        return f"{reason[: match.end()]}{MASK} -> {MASK}"
    return reason


def redact_step_record(record: StepRecord) -> StepRecord:
    """Return a copy of `record` without secrets, and register those that it held.

    Records of earlier releases hold secrets. Redacting a record twice changes nothing.
    """
    tooling = {k: record.key_parts[k] for k in ("tool", "environment") if k in record.key_parts}
    environment = tooling.get("environment", {}).items()
    variables = {
        label.removeprefix("env."): strip_key_part_digest(value)
        for label, value in environment
        if label.startswith("env.")
    }
    register_secrets(record.params, variables)
    for kind, parts in tooling.items():
        tooling[kind] = {label: _redact_key_part(label, value) for label, value in parts.items()}
    metadata = redact_value(record.metadata, by_name=False)
    if isinstance(metadata.get("error"), str):
        metadata["error"] = redact_text(metadata["error"])
    if isinstance(metadata.get("reasons"), list):
        metadata["reasons"] = [_redact_reason(str(reason)) for reason in metadata["reasons"]]
    params, key_parts = redact_value(record.params), record.key_parts | tooling
    return replace(record, params=params, key_parts=key_parts, metadata=metadata)
