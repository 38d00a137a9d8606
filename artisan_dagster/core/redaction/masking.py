"""Masks secrets in text, JSON-like values and command arguments."""

from collections.abc import Sequence
from typing import Any

from artisan_dagster.core.redaction.discovery import contains_only_numbers
from artisan_dagster.core.redaction.names import get_child_names, is_secret_value
from artisan_dagster.core.redaction.positions import find_embedded_secrets
from artisan_dagster.core.redaction.registry import get_registered_secrets
from artisan_dagster.core.redaction.spans import MASK, mask_spans


def redact_text(text: str) -> str:
    """Mask the secrets in a log, an error message or a traceback."""
    if not text:
        return text
    secrets = get_registered_secrets()
    known = [*secrets.find_spans(text), *secrets.find_truncated_spans(text)]
    return mask_spans(text, [*known, *find_embedded_secrets(text)])


def redact_value(value: Any, name: str = "", *, by_name: bool = True) -> Any:
    """Mask the secrets in JSON-like data, whose name is `name`.

    With `by_name=False` the keys are data, such as column names, and do not make a value secret.
    """
    if by_name and name and is_secret_value(name, value):
        return MASK
    if isinstance(value, str):
        known = get_registered_secrets().find_spans(value, include_words=False)
        return mask_spans(value, [*known, *find_embedded_secrets(value)])
    if not isinstance(value, dict | list | tuple) or contains_only_numbers(value):
        return value
    items = value.values() if isinstance(value, dict) else value
    pairs = zip(items, get_child_names(name, value), strict=True)
    redacted = [redact_value(item, child, by_name=by_name) for item, child in pairs]
    if isinstance(value, dict):
        return dict(zip(map(redact_value, value), redacted, strict=True))
    return redacted if isinstance(value, list) else tuple(redacted)


def redact_arguments(arguments: Sequence[str]) -> list[str]:
    """Mask the secrets in a command's arguments, including the value after a flag like `--token`."""
    return list(map(redact_text, redact_value(list(arguments))))
