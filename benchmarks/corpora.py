"""Builds the corpora of the row benchmarks, as JSON Lines with `id`, `word` and `text`.

    python -m benchmarks.corpora NAME...     prints each file's path

gcide     100,000 entries of Debian's dict-gcide (Webster 1913 and additions; GPL). Headwords that
          share an entry make a third of the rows exact copies.
freedict  300,000 entries of Debian's dict-freedict-deu-eng (FreeDict, from the Ding dictionary; GPL).
          The rows are short, and nearly all have characters outside ASCII.
tenfold   gcide ten times, each with a different alphabet rotation, so that the copies are distinct.
planted   gcide, then 6,000 near-duplicates of its entries, each with its source's id in `original`.

Packages are fetched with `apt-get download`, not installed. Files are cached in CORPORA_DIR.
"""

import gzip
import json
import os
import random
import string
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

Row = dict[str, Any]

CORPORA_DIRECTORY = Path(os.environ.get("CORPORA_DIR") or Path(tempfile.gettempdir(), "corpora"))
NEAR_DUPLICATE_COUNT = 6000
_BASE64_DIGITS = {
    digit: value
    for value, digit in enumerate(
        f"{string.ascii_uppercase}{string.ascii_lowercase}{string.digits}+/"
    )
}


def get_corpus_path(name: str) -> Path:
    """Return the path of the corpus `name`, building the file on first use."""
    path = CORPORA_DIRECTORY / f"{name}.jsonl"
    if not path.exists():
        CORPORA_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}")
        with temporary_path.open("w", encoding="utf-8") as file:
            for index, row in enumerate(BUILDERS[name]()):
                print(json.dumps({"id": 0} | row | {"id": index}, ensure_ascii=False), file=file)
        temporary_path.rename(path)
    return path


def read_jsonl(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        yield from map(json.loads, file)


def compute_jaccard(text: str, other_text: str) -> float:
    """Return the Jaccard similarity of the two texts' sets of lowercase word 5-grams."""
    first, second = (
        {tuple(words[index : index + 5]) for index in range(max(len(words) - 4, 1))}
        for words in (text.lower().split(), other_text.lower().split())
    )
    return len(first & second) / len(first | second)


def _decode_base64_integer(digits: str) -> int:
    return sum(_BASE64_DIGITS[digit] << 6 * index for index, digit in enumerate(digits[::-1]))


def _read_dictionary(package: str) -> Iterator[Row]:
    """Yield a row for each headword of a dictd database, in index order."""
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["apt-get", "download", "-qq", package], cwd=directory, check=True)
        subprocess.run(
            ["dpkg-deb", "--extract", *Path(directory).glob("*.deb"), directory], check=True
        )
        (index,) = Path(directory, "usr/share/dictd").glob("*.index")
        entries = gzip.decompress(index.with_suffix(".dict.dz").read_bytes())
        lines = index.read_text("utf-8", "replace").splitlines()
    for word, *span in (line.split("\t")[:3] for line in lines):
        if not word.startswith(("00-", "00database")):  # Skip the database's metadata entries.
            start, size = map(_decode_base64_integer, span)
            yield {"word": word, "text": entries[start : start + size].decode("utf-8", "replace")}


def _generate_tenfold() -> Iterator[Row]:
    alphabets = string.ascii_lowercase, string.ascii_uppercase
    for shift in range(10):
        rotated = "".join(letters[shift:] + letters[:shift] for letters in alphabets)
        table = str.maketrans("".join(alphabets), rotated)
        for row in read_jsonl(get_corpus_path("gcide")):
            yield {name: row[name].translate(table) for name in ("word", "text")}


def _generate_planted() -> Iterator[Row]:
    rng, first_row_by_text = random.Random(0), {}
    for row in read_jsonl(get_corpus_path("gcide")):
        first_row_by_text.setdefault(row["text"], row)
        yield row
    long_rows = [row for text, row in first_row_by_text.items() if len(text.split()) >= 60]
    for row in rng.sample(long_rows, NEAR_DUPLICATE_COUNT):
        words = row["text"].split()
        for index in rng.sample(
            range(len(words)), max(1, round(len(words) * rng.uniform(0, 0.06)))
        ):
            words[index] = "".join(rng.choices(string.ascii_lowercase, k=7))
        yield {"word": row["word"], "text": " ".join(words), "original": row["id"]}


BUILDERS: dict[str, Callable[[], Iterator[Row]]] = {
    "gcide": lambda: islice(_read_dictionary("dict-gcide"), 100_000),
    "freedict": lambda: islice(_read_dictionary("dict-freedict-deu-eng"), 300_000),
    "tenfold": _generate_tenfold,
    "planted": _generate_planted,
}

if __name__ == "__main__":
    if not sys.argv[1:] or not set(sys.argv[1:]) <= set(BUILDERS):
        sys.exit(__doc__)
    for corpus_name in sys.argv[1:]:
        print(get_corpus_path(corpus_name))
