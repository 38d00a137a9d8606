"""Replaces spans of text with a mask."""

from collections.abc import Iterable

MASK = "**********"

type Span = tuple[int, int]


def mask_spans(text: str, spans: Iterable[Span], mask: str = MASK) -> str:
    parts, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            parts += [text[position:start], mask]
        position = max(position, end)
    return "".join([*parts, text[position:]]) if parts else text
