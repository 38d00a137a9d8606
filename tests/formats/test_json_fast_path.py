"""The Arrow fast path returns what the Python parser does, or declines the block."""

import json
import random

import pytest

from artisan_dagster.formats import batches
from artisan_dagster.formats.json_rows import arrow_conversion
from artisan_dagster.formats.json_rows.fast_path import parse_with_arrow
from artisan_dagster.rows.files import reading
from artisan_dagster.rows.files.reading import TypesChangedError, read_rows

EDGE_CASE_VALUES = [
    *("null", "true", "0", "-0", "-0.0", "7", "7.0", "1e2", "0.1", "2.5e-320", "1e999", "NaN"),
    *(str(number) for number in (2**53, 2**53 + 1, -(2**63), 2**63, 10**30)),
    *('"7"', '""', '"2024-01-01"', r'"\u0000\ud83d\ude00"', r'"\udc00"', '"\x01"', '"}{"'),
    *("[]", "[null]", "[[]]", "[1,0.5]", "{}", '{"a":null}', '{"new":1}', '{"a":1,"a":2}'),
]
EDGE_CASE_LINES = [
    *("", " ", "{}", "null", "[]", "{}{}", "{}{}\n", '{"a":\n{}}', '{"a":{}\n}{}', "{}\n{", " {}"),
    *('{"a":null,"a":null}', '{"z":1}', '{"a":null,}', "{}\0}", "\ufeff{}", "{}\r{}", "{} "),
]


def build_value_generator(rng, depth=0):
    """Return a generator function of JSON values of one random type, with rare edge cases."""
    kind = rng.choice(["text", "int", "float", "whole", "bool", "null", "list", "object", "object"])
    if depth == 0 or (depth < 3 and kind == "object"):
        fields = {
            name: build_value_generator(rng, depth + 1) for name in "abc"[: rng.randint(1, 3)]
        }
        key_probability = rng.choice([1, 1, 0.99, 0.7])

        def generate_value():
            names = rng.sample(list(fields), len(fields))
            return (
                "{"
                + ",".join(f'"{n}": {fields[n]()}' for n in names if rng.random() < key_probability)
                + "}"
            )
    elif depth < 3 and kind == "list":
        item = build_value_generator(rng, depth + 1)

        def generate_value():
            return "[" + ",".join(item() for _ in range(rng.randrange(3))) + "]"
    else:
        generate_value = {
            "int": lambda: str(rng.randint(-9, 9) if rng.random() < 0.99 else 2**60),
            "float": lambda: repr(rng.random() * 10 ** rng.randint(-9, 9)),
            "whole": lambda: repr(rng.randint(-4, 4) / 2),
            "bool": lambda: rng.choice(["true", "false"]),
            "null": lambda: "null",
        }.get(kind, lambda: json.dumps(rng.choice(["é\n", "a", '"b"']), ensure_ascii=depth > 1))
    return lambda: (
        rng.choice(EDGE_CASE_VALUES) if depth and rng.random() < 0.006 else generate_value()
    )


def capture_result(path, **options):
    try:
        rows, lines, malformed = batches.concat_batches(
            list(read_rows(path, on_malformed="drop", **options))
        )
    except TypesChangedError:
        return None
    rows.validate(full=True)
    return rows.schema.serialize(), repr(rows.to_pylist()), lines.to_pylist(), malformed


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_files_are_parsed_identically(tmp_path, monkeypatch, seed):
    monkeypatch.setitem(reading._BLOCK_BYTES, "json", 300)
    rng, path, fast_path_results = random.Random(seed), tmp_path / "rows.jsonl", []

    def record_call(*arguments):
        fast_path_results.append(table := parse_with_arrow(*arguments))
        return table

    for _ in range(50):
        row, end = build_value_generator(rng), rng.choice(["\n", "\n", "\r\n"])
        lines = [
            rng.choice(EDGE_CASE_LINES) if index and rng.random() < 0.02 else row()
            for index in range(90)
        ]
        path.write_bytes(end.join(lines).encode())
        for options in ({}, {"eager": True}):
            monkeypatch.setattr(arrow_conversion, "parse_with_arrow", lambda *_: None)
            expected = capture_result(path, **options)
            monkeypatch.setattr(arrow_conversion, "parse_with_arrow", record_call)
            assert capture_result(path, **options) == expected
    assert (
        0.3 < sum(table is not None for table in fast_path_results) / len(fast_path_results) < 0.95
    )


@pytest.mark.parametrize(
    "values",
    [["0.5", "7"], ["1.0", "-0"], ["1.0", str(2**53 + 1)], ["1", str(2**60), "0.5"]],
    ids=" then ".join,
)
def test_numbers_that_arrow_cannot_distinguish_are_parsed_identically(
    tmp_path, monkeypatch, values
):
    monkeypatch.setitem(reading._BLOCK_BYTES, "json", 100)
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(f'{{"a": {value}}}\n' * 50 + '{"a": null}\n' * 50 for value in values))
    fast_path_result = capture_result(path)
    monkeypatch.setattr(arrow_conversion, "parse_with_arrow", lambda *_: None)
    assert fast_path_result == capture_result(path)
