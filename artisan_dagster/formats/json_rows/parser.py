"""Parses the objects of a JSON Lines or JSON file, with their line numbers."""

import codecs
import io
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from artisan_dagster.formats.batches import ParsedBatch, build_int64_array
from artisan_dagster.formats.errors import MalformedLine
from artisan_dagster.formats.json_marks import NOT_JSON, encode_compact_json, parse_json
from artisan_dagster.formats.json_rows.duplicate_keys import (
    find_duplicate_key,
    may_have_duplicate_keys,
)
from artisan_dagster.formats.text_decoding import MAX_ROW_BYTES, NOT_UTF8, WRAPPER_LINE, TextFile

_SPACE = re.compile(r"[ \t\r\n]*")
_TYPE_NAMES = {list: "an array", str: "a string", int: "a number", float: "a number"}
_decode_object = msgspec.json.Decoder(dict).decode


def _parse_finite_float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"the number {text[:30]} is too large for a float")
    return number


# Slower than msgspec, but it reads the NaN that Python writes, and reports error positions.
_LENIENT_DECODER = json.JSONDecoder(parse_float=_parse_finite_float)


class ObjectBlock(NamedTuple):
    """One block of parsed objects, with their line numbers."""

    values: list[dict[str, Any]]
    lines: Sequence[int]
    malformed: list[MalformedLine]

    def get_column(self, key: str) -> list[Any]:
        return list(map(dict.get, self.values, repeat(key)))


def iter_object_blocks(
    file: TextFile, parse_with_arrow: Callable[[bytes], pa.Table | None]
) -> Iterator[ObjectBlock | ParsedBatch]:
    """Read a file that has an object on each line, or is one array, or is indented objects.

    `parse_with_arrow` is the fast path, tried first on each block of lines.
    """
    if not is_json_lines(next(file.iter_chunks(), b"")):
        yield from _DocumentParser(file).iter_blocks()
        return
    line, terminator = 1, b""
    for block in file.iter_blocks():
        terminator = terminator or (
            b"\r" if b"\r" in block and block.find(b"\n", 0, -1) < 0 else b"\n"
        )
        if terminator == b"\n" and (table := parse_with_arrow(block)):
            yield ParsedBatch(table, build_int64_array(np.arange(line, line + len(table))), [])
            line += len(table)
            continue
        texts = (
            block.rstrip(b"\n").split(terminator)
            if terminator == b"\r"
            else io.BytesIO(block).readlines()
        )
        if not texts[-1]:
            texts.pop()
        yield parse_lines(texts, range(line, line + len(texts)), block)
        line += len(texts)


def is_json_lines(head: bytes) -> bool:
    """Return whether a file that starts with `head` has one JSON value per line."""
    head = head.lstrip()
    if not head.startswith(b"["):
        return not re.match(rb'\{\s*\n\s*"', head)
    first, _, rest = head.partition(b"\n")
    if not rest.strip():
        return False
    if parse_json(first.decode(errors="replace").strip()) is not NOT_JSON:
        return True
    return not re.match(rb"\[\s*[{\]\n]", head)  # For example, a log line before the rows.


def parse_lines(texts: list[bytes], lines: Sequence[int], block: bytes) -> ObjectBlock:
    """Parse lines of JSON whose concatenation is `block`. Blank lines are skipped."""
    with suppress(ValueError, RecursionError):
        return _reject_duplicate_keys(
            ObjectBlock(list(map(_decode_object, texts)), lines, []), texts, block
        )
    values, numbers, sources, malformed = [], [], [], []
    for line, raw in zip(lines, texts, strict=True):
        try:
            value = _parse_line(raw)
        except (ValueError, RecursionError) as error:
            malformed.append(MalformedLine.from_bytes(line, _format_error(error), raw))
            continue
        if value is not None:
            values.append(value)
            numbers.append(line)
            sources.append(raw)
    return _reject_duplicate_keys(
        ObjectBlock(values, numbers, malformed), sources, b"".join(sources)
    )


def _reject_duplicate_keys(objects: ObjectBlock, sources: list[bytes], block: bytes) -> ObjectBlock:
    """Mark objects with conflicting duplicate keys as malformed. `sources` has each one's source."""
    if not may_have_duplicate_keys(block, objects.values):
        return objects
    values, lines, malformed = [], [], [*objects.malformed]
    for value, line, raw in zip(objects.values, objects.lines, sources, strict=True):
        if (key := find_duplicate_key(raw)) is None:
            values.append(value)
            lines.append(line)
        else:
            problem = f"an object has the key {key[:80]!r} twice, with different values"
            malformed.append(MalformedLine.from_bytes(line, problem, raw))
    return ObjectBlock(values, lines, sorted(malformed))


def _parse_line(raw: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        return _decode_object(raw)
    # Concatenated files have a byte-order mark at the start of each part.
    text = raw.decode().removeprefix("\ufeff").rstrip()
    if not text or (text.startswith("`") and WRAPPER_LINE.match(text)):
        return None
    return _validate_object(_LENIENT_DECODER.decode(text))


def _validate_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        description = _TYPE_NAMES.get(type(value)) or encode_compact_json(value)
        raise ValueError(f"a row must be a JSON object, but this is {description}")
    msgspec.json.encode(value)  # Fails on a lone surrogate.
    return value


def _format_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        problem = error.msg.removesuffix(" at")
        if error.doc[error.pos : error.pos + 2] in ("//", "/*"):
            problem = "JSON has no comments"
        elif re.search(r",\s*[}\]]\Z", error.doc[max(0, error.pos - 80) : error.pos + 1]):
            problem = "a trailing comma"
        return f"it is not valid JSON ({problem}, at column {error.colno})"
    if isinstance(error, UnicodeEncodeError):
        surrogate = f"\\u{ord(error.object[error.start]):04x}"
        return f"it holds the lone surrogate {surrogate}, which is half of a character and not text"
    if isinstance(error, UnicodeDecodeError):
        return NOT_UTF8
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


class _DocumentParser:
    """An incremental parser of one array or a sequence of objects, regardless of line breaks."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._chunks = codecs.iterdecode(file.iter_chunks(), "utf-8", "surrogateescape")
        self._text, self._offset, self._line = "", 0, 1

    def iter_blocks(self) -> Iterator[ObjectBlock]:
        values, lines, sources, malformed, size = [], [], [], [], 0
        for line, value, text in self._iter_values():
            try:
                raw = text.encode(errors="surrogateescape")
                raw.decode()
                values.append(_validate_object(value))
                lines.append(line)
                sources.append(raw)
            except ValueError as error:
                malformed.append(MalformedLine.from_bytes(line, _format_error(error), raw))
            if (size := size + len(text)) > self._file.block_bytes:
                yield _reject_duplicate_keys(
                    ObjectBlock(values, lines, malformed), sources, b"".join(sources)
                )
                values, lines, sources, malformed, size = [], [], [], [], 0
        yield _reject_duplicate_keys(
            ObjectBlock(values, lines, malformed), sources, b"".join(sources)
        )

    def _iter_values(self) -> Iterator[tuple[int, Any, str]]:
        if not self._consume_character("["):
            while self._peek_character():
                yield self._read_value()
            return
        while not self._consume_character("]"):
            yield self._read_value()
            if not self._consume_character(",") and self._peek_character() != "]":
                raise self._build_error("the JSON array needs a comma or its closing bracket here")
        if self._peek_character():
            raise self._build_error("there is more after the end of the JSON array")

    def _read_value(self) -> tuple[int, Any, str]:
        if not self._peek_character():
            raise self._build_error("the file ends inside a JSON array")
        while True:
            try:
                value, end = _LENIENT_DECODER.raw_decode(self._text, self._offset)
            except json.JSONDecodeError as error:
                is_truncated = (
                    error.msg.startswith("Unterminated") or error.pos > len(self._text) - 20
                )
                if is_truncated and self._fill_buffer():
                    continue
                self._advance_to(error.pos)
                problem = re.sub(r", at column \d+", "", _format_error(error))
                raise self._build_error(problem) from None
            except (ValueError, RecursionError) as error:
                raise self._build_error(_format_error(error)) from None
            # The digits of a top-level number may continue in the next chunk.
            if isinstance(value, dict) or end < len(self._text) - 20 or not self._fill_buffer():
                line, text = self._line, self._text[self._offset : end]
                self._advance_to(end)
                return line, value, text

    def _fill_buffer(self) -> bool:
        """Double the buffer, so that a long value is parsed only a few times."""
        remaining = len(self._text) - self._offset
        if remaining > MAX_ROW_BYTES:
            raise self._build_error(f"the value that starts here has over {MAX_ROW_BYTES >> 20} MB")
        chunks = []
        while remaining >= 0 and (chunk := next(self._chunks, "")):
            chunks.append(chunk)
            remaining -= len(chunk)
        if chunks:
            self._text, self._offset = "".join(chain([self._text[self._offset :]], chunks)), 0
        return bool(chunks)

    def _advance_to(self, offset: int) -> None:
        self._line += self._text.count("\n", self._offset, offset)
        self._offset = offset

    def _peek_character(self) -> str:
        while True:
            if space := _SPACE.match(self._text, self._offset):
                self._advance_to(space.end())
            if self._offset < len(self._text) or not self._fill_buffer():
                return self._text[self._offset : self._offset + 1]

    def _consume_character(self, character: str) -> bool:
        matched = self._peek_character() == character
        self._offset += matched
        return matched

    def _build_error(self, problem: str) -> Exception:
        raw = self._text[self._offset : self._offset + 80].encode(errors="surrogateescape")
        return MalformedLine.from_bytes(self._line, problem, raw).to_error(self._file.name)
