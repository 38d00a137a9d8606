"""Builds Dagster metadata values that contain user text."""

from collections.abc import Iterable, Mapping
from typing import Any

import dagster as dg

from artisan_dagster.core.redaction import redact_value

Metadata = dict[str, Any]


def truncate_text(text: str, limit: int = 200) -> str:
    """Redact `text` and truncate it to `limit` characters."""
    text = redact_value(text)  # Previews copy user data into Dagster's event log.
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def build_table(rows: Iterable[Mapping[str, Any]]) -> dg.MetadataValue[Any]:
    cells = [
        {name: v if isinstance(v, int) else truncate_text(str(v), 300) for name, v in row.items()}
        for row in rows
    ]
    columns = [
        dg.TableColumn(name, "int" if isinstance(value, int) else "string")
        for name, value in cells[0].items()
    ]
    return dg.MetadataValue.table(list(map(dg.TableRecord, cells)), dg.TableSchema(columns))


def build_code_block(text: str) -> dg.MetadataValue[Any]:
    # Indented, not fenced: a line of `text` could close a fence.
    return dg.MetadataValue.md("\n".join(f"    {line}" for line in text.splitlines()))
