"""Defines what a secret is, and masks secrets in everything that is recorded or printed.

A value is secret by its type (`SecretStr`), by its name (`api_key`) or by its position in a string
(a URL's password). `register_secrets` adds the secrets of an object to a process-wide set, which
the `redact_*` functions mask wherever they occur, together with those in `os.environ`.
"""

from artisan_dagster.core.redaction.discovery import SECRET_TYPES, is_url_type, reveal_secret
from artisan_dagster.core.redaction.masking import redact_arguments, redact_text, redact_value
from artisan_dagster.core.redaction.names import is_secret_name
from artisan_dagster.core.redaction.records import (
    get_key_part_digest,
    mask_key_part,
    redact_step_record,
    redact_unit_result,
    strip_key_part_digest,
)
from artisan_dagster.core.redaction.registry import register_secrets, register_traceback_secrets
from artisan_dagster.core.redaction.secret_set import SecretSet
from artisan_dagster.core.redaction.spans import MASK

__all__ = [
    "MASK",
    "SECRET_TYPES",
    "SecretSet",
    "get_key_part_digest",
    "is_secret_name",
    "is_url_type",
    "mask_key_part",
    "redact_arguments",
    "redact_step_record",
    "redact_text",
    "redact_unit_result",
    "redact_value",
    "register_secrets",
    "register_traceback_secrets",
    "reveal_secret",
    "strip_key_part_digest",
]
