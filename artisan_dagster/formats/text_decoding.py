"""Detects a text file's encoding and streams its content as UTF-8, for every text format."""

import codecs
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import BinaryIO

from artisan_dagster.formats.decompression import ByteSource, open_decompressed
from artisan_dagster.formats.errors import TableWarning, build_file_error

WarningHandler = Callable[[str], object]

MAX_ROW_BYTES = 256 << 20
NOT_UTF8 = "it is not UTF-8 text, as the rest of the file is"
WRAPPER_LINE = re.compile(r"(?:sep=.|```\w*)\s*\Z")
"""Excel's `sep=` line or a Markdown code fence. Neither is data."""

# A few accented letters cannot distinguish legacy encodings, so only one is a candidate.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_UNSUPPORTED_SIGNATURES = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ\0": "compressed with xz",
    b"\xff\xfe\0\0": "UTF-32 text",
    b"\0\0\xfe\xff": "UTF-32 text",
}


class TextFile:
    """A text file, optionally gzipped, that can be iterated several times.

    `encoding` overrides detection, and `encoding_hint` tells the user how to correct a wrong one.
    `iter_blocks` blanks the 1-based `skip_lines`, so the other lines keep their numbers.
    """

    def __init__(
        self,
        source: ByteSource,
        name: str,
        block_bytes: int = 1 << 20,
        on_warning: WarningHandler | None = None,
        *,
        encoding: str | None = None,
        encoding_hint: str = "save it as UTF-8",
        skip_lines: Collection[int] = (),
    ) -> None:
        self.name, self.block_bytes, self._source = name, block_bytes, source
        self._encoding, self._encoding_hint, self._skip_lines = encoding, encoding_hint, skip_lines
        self._on_warning = on_warning or partial(warnings.warn, category=TableWarning)
        self._emitted_warnings: set[str] = set()

    def emit_warning(self, problem: str, line: int | None = None) -> None:
        """Pass a message to `on_warning`, unless an earlier pass over the file already did."""
        message = f"{self.name}{'' if line is None else f', line {line}'}: {problem}."
        if message not in self._emitted_warnings:
            self._emitted_warnings.add(message)
            self._on_warning(message)

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield UTF-8, split at any byte. Invalid bytes in a UTF-8 file are left to the parser."""
        encoding = self._encoding
        decoder = _create_decoder(encoding) if encoding else None
        with open_decompressed(self._source, self.name) as stream:
            chunk, is_first = self._read_chunk(stream), True
            if encoding is None:
                self._check_signature(chunk)
            while chunk:
                # ASCII is valid in every candidate but UTF-16, so detection waits for other bytes.
                if encoding is None and (not chunk.isascii() or (is_first and b"\0" in chunk)):
                    encoding = self._detect_encoding(chunk)
                    decoder = _create_decoder(encoding)
                next_chunk = self._read_chunk(stream)
                try:
                    text = decoder.decode(chunk, not next_chunk).encode() if decoder else chunk
                except UnicodeError as error:
                    problem = f"is not {encoding} text ({error}). To fix it, {self._encoding_hint}."
                    raise build_file_error(self.name, problem) from None
                yield text.removeprefix(codecs.BOM_UTF8) if is_first else text
                chunk, is_first = next_chunk, False

    def iter_blocks(self) -> Iterator[bytes]:
        """Yield UTF-8 in blocks of complete lines, each with its line terminator."""
        blocks = self._join_lines()
        return _blank_lines(blocks, self._skip_lines) if self._skip_lines else blocks

    def _join_lines(self) -> Iterator[bytes]:
        pending: list[bytes | memoryview] = []
        for chunk in self.iter_chunks():
            end = (chunk.rfind(b"\n") + 1) or (chunk.rfind(b"\r", 0, -1) + 1)
            if end:
                yield b"".join([*pending, memoryview(chunk)[:end]])
                pending.clear()
            pending.append(chunk[end:])
            if sum(map(len, pending)) > MAX_ROW_BYTES:
                raise build_file_error(self.name, f"has a line of over {MAX_ROW_BYTES >> 20} MB.")
        if last_line := b"".join(pending):
            yield last_line + b"\n"

    def _read_chunk(self, stream: BinaryIO) -> bytes:
        return stream.read(self.block_bytes)

    def _check_signature(self, head: bytes) -> None:
        for signature, description in _UNSUPPORTED_SIGNATURES.items():
            if head.startswith(signature):
                problem = f"is {description}, despite its name. Save it as UTF-8 text."
                raise build_file_error(self.name, problem)

    def _detect_encoding(self, chunk: bytes) -> str:
        import chardet

        detected = chardet.detect(
            chunk, max_bytes=len(chunk) + 1, include_encodings=_ENCODINGS, no_match_encoding="utf-8"
        ).get("encoding")
        encoding = "utf-8" if detected in (None, "ascii") else str(detected)
        if encoding.lower().startswith("utf"):
            return encoding.lower()
        # A few invalid bytes, or a character split at the chunk's end, must not corrupt UTF-8.
        text, consumed = codecs.utf_8_decode(chunk, "ignore", len(chunk) < self.block_bytes)
        multibyte_count = len(text) - len(text.encode("ascii", "ignore"))
        invalid_count = consumed - len(text.encode())
        if multibyte_count >= invalid_count and (multibyte_count or consumed < len(chunk)):
            return "utf-8"
        self.emit_warning(
            f"it is not UTF-8, so it is read as {encoding}. If that is wrong, {self._encoding_hint}"
        )
        return encoding


def _create_decoder(encoding: str) -> codecs.IncrementalDecoder | None:
    """Return None for UTF-8, which needs no transcoding."""
    codec = codecs.lookup(encoding)
    return None if codec.name.startswith("utf-8") else codec.incrementaldecoder()


def _blank_lines(blocks: Iterator[bytes], line_numbers: Collection[int]) -> Iterator[bytes]:
    first_line = 1
    for block in blocks:
        lines = block.splitlines(keepends=True)
        # CRLF cannot merge with the terminator of an adjacent line, as a lone CR or LF could.
        yield b"".join(
            b"\r\n" if number in line_numbers else line
            for number, line in enumerate(lines, first_line)
        )
        first_line += len(lines)
