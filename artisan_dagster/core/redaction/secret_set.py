"""Matches known secret values in text, including escaped and truncated occurrences."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

from artisan_dagster.core.redaction.names import looks_like_word
from artisan_dagster.core.redaction.spans import Span, mask_spans

_MIN_SECRET_LENGTH = 4
_MIN_FRAGMENT_LENGTH = 6
_MAX_LITERAL_LENGTH = 8


def _build_character_pattern(match: re.Match[str]) -> str:
    """Match one character as a URL, a shell, `repr` or JSON would write it, even repeatedly."""
    character = match[0][0]
    if character == "\\":
        return r"(?:\\|%5[Cc]){1,64}"
    encoded = character.encode(errors="surrogateescape")
    utf16 = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    escapes = [
        "".join(f"%(?:25)?{byte:02x}" for byte in encoded),
        "".join(rf"\\{{0,8}}x{byte:02x}" for byte in encoded),
        "".join(rf"\\{{0,8}}u{unit}" for unit in utf16),
    ]
    if (escaped := ascii(character)[1:-1]).startswith("\\"):
        escapes.append(rf"\\{{0,8}}{escaped[1:]}")
    escapes += {" ": [r"\+"], "'": [r"""['"\\]{3,24}"""]}.get(character, [])
    return rf"(?:(?i:{'|'.join(escapes)})|\\{{0,8}}{re.escape(character)})"


@lru_cache(maxsize=1024)
def _compile_secret(value: str) -> re.Pattern[str]:
    pattern = re.sub(r"\\+|[^A-Za-z0-9]", _build_character_pattern, value)
    if looks_like_word(value):
        pattern = rf"(?:(?<![^\W_])|(?<=\\[nt])|(?<=%\w\w)){pattern}(?![^\W_])"
    return re.compile(pattern)


def _measure_overlap(text: str, secret: str) -> int:
    """Return the length of the longest prefix of `secret` that ends `text`, if it is distinctive."""
    start = -len(secret)
    while (start := text.find(secret[:_MIN_FRAGMENT_LENGTH], start)) >= 0:
        fragment = text[start:]
        if secret.startswith(fragment) and not (fragment.isalpha() and len(fragment) < 12):
            return len(fragment)
        start += 1
    return 0


class SecretSet:
    """Secret values, which are matched literally or escaped.

    A value that looks like a word matches only at word boundaries, and one of fewer than four
    characters never does: masking it would destroy the text around it.
    """

    def __init__(self, values: Iterable[str]) -> None:
        self.values = frozenset(value for value in values if len(value) >= _MIN_SECRET_LENGTH)

    @cached_property
    def _by_literal(self) -> dict[str, list[str]]:
        """The values, by a substring of each that no escaping changes."""
        index: dict[str, list[str]] = {}
        for value in self.values:
            literal = max(re.findall(r"[A-Za-z0-9]*", value), key=len)[-_MAX_LITERAL_LENGTH:]
            index.setdefault(literal, []).append(value)
        return index

    def _find_candidates(self, text: str) -> list[str]:
        literals: Iterable[str]
        if len(self._by_literal) <= 10 * len(text):
            literals = [literal for literal in self._by_literal if literal in text]
        else:  # A param may hold thousands of signed URLs.
            lengths = range(_MAX_LITERAL_LENGTH + 1)
            literals = {text[start : start + n] for start in range(len(text)) for n in lengths}
        return [value for literal in literals for value in self._by_literal.get(literal, ())]

    def find_spans(self, text: str, *, include_words: bool = True) -> Iterator[Span]:
        for value in self._find_candidates(text):
            if include_words or not looks_like_word(value):
                yield from (match.span() for match in _compile_secret(value).finditer(text))

    def find_truncated_spans(self, text: str) -> Iterator[Span]:
        """Yield the prefixes and suffixes of secrets that touch an ellipsis or an end of `text`."""
        size = _MIN_FRAGMENT_LENGTH
        for value in self.values:
            if looks_like_word(value) or not (value[:size] in text or value[-size:] in text):
                continue
            cuts = [0, *(i for m in re.finditer(r"\.{3}|…", text) for i in m.span()), len(text)]
            for start, end in zip(cuts[::2], cuts[1::2], strict=True):
                if length := _measure_overlap(text[start:end], value):
                    yield end - length, end
                if length := _measure_overlap(text[start:end][::-1], value[::-1]):
                    yield start, start + length

    def mask_text(self, text: str, mask: str) -> str:
        """Replace these values, and nothing else, with `mask`."""
        return mask_spans(text, self.find_spans(text), mask)
