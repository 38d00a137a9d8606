"""The survey's row scenarios. Each has a recipe and an equivalent plain Python baseline."""

import json
import random
import re
import string
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import artisan_dagster as ad
from benchmarks import cleaning
from benchmarks.corpora import Row, read_jsonl
from benchmarks.survey.scenarios import Scenario, list_input_files


def generate_texts(count: int, min_words: int, max_words: int) -> Iterator[str]:
    """Yield texts of `min_words` to `max_words` words. Every tenth duplicates the previous one."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=2 + i % 9)) for i in range(30_000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    word_pool, text = rng.choices(words, cum_weights=weights, k=500_000), ""
    for index in range(count):
        if index % 10 != 9:
            start = rng.randrange(len(word_pool) - max_words)
            text = " ".join(word_pool[start : start + rng.randint(min_words, max_words)])
            text += "\tend " * (index % 7 == 0)
        yield text


class Rows(Scenario):
    """`size` rows of about 300 characters, which are normalized, filtered and deduplicated."""

    column, words, rows_per_file = "text", (5, 80), None
    operators = cleaning.STEPS

    def generate_values(self) -> Iterator[Any]:
        return generate_texts(self.size, *self.words)

    def clean_value(self, text: Any) -> Any:
        """Return the cleaned value of a row, or None if the row is dropped."""
        return (
            text if cleaning.passes_filters(text := cleaning.normalize_whitespace(text)) else None
        )

    def build_recipe_spec(self) -> dict[str, Any]:
        return {"name": "clean", "content_columns": [self.column], "steps": self.operators}

    def write_inputs(self):
        rows = enumerate(self.generate_values())
        lines = [json.dumps({"id": index, self.column: value}) + "\n" for index, value in rows]
        for start in range(0, self.size, chunk_size := self.rows_per_file or self.size):
            Path(f"in/{start:07}.jsonl").write_text("".join(lines[start : start + chunk_size]))
        Path("recipe.json").write_text(json.dumps(self.build_recipe_spec()))

    def add_steps(self, pipeline):
        rows = pipeline.run(ad.build_recipe(self.build_recipe_spec()), ["in"]).output("rows")
        pipeline.run(ad.ExportRows, rows, {"path": "out.jsonl"})

    def run_baseline(self):
        kept: dict[str, Row] = {}
        for row in (row for file in list_input_files() for row in read_jsonl(file)):
            if (value := self.clean_value(row[self.column])) is not None:
                kept.setdefault(str(value), row | {self.column: value})
        with open("plain.jsonl", "w") as out:
            out.writelines(json.dumps(row) + "\n" for row in kept.values())
        return list(kept.values())

    def read_result(self, store):
        rows = list(read_jsonl(out := Path("out.jsonl")))
        out.unlink()  # Otherwise the next case could pass on this case's output.
        return rows


class SmallFiles(Rows):
    rows_per_file = 100


class ShortRows(Rows):
    words = (1, 6)
    operators = [{"operator": "normalize_whitespace@1"}, {"operator": "dedup_exact@1"}]

    def clean_value(self, text):
        return cleaning.normalize_whitespace(text)


class LongRows(ShortRows):
    words = (100_000, 200_000)


class Repetition(Rows):
    operators = [
        {"operator": "empty_content@1"},
        {"operator": "regex_filter@1", "params": {"pattern": "q[a-c]z"}},
        {"operator": "ngram_repetition@1", "params": {"n": 1, "max_ratio": 0.2001}},
        {"operator": "dedup_exact@1"},
    ]

    def generate_values(self):
        return map(str.strip, super().generate_values())

    def clean_value(self, text):
        words = text.lower().split()
        dropped = not words or re.search("q[a-c]z", text) or 1 - len({*words}) / len(words) > 0.2001
        return None if dropped else text


class Chats(Rows):
    column = "messages"
    speakers = {"human": "user", "gpt": "assistant"}
    operators = [
        {"operator": "normaliser@1"},
        {"operator": "normalize_whitespace@1"},
        {"operator": "turn_count_band@1", "params": {"min_turns": 2}},
        {"operator": "dedup_exact@1"},
    ]

    def generate_values(self):
        for text in generate_texts(self.size, 10, 120):
            turns = enumerate(text[index : index + 120] for index in range(0, len(text), 120))
            yield [
                {"from": ("human", "gpt")[index % 2], "value": content} for index, content in turns
            ]

    def clean_value(self, turns):
        turns = [
            {
                "role": self.speakers[turn["from"]],
                "content": cleaning.normalize_whitespace(turn["value"]),
            }
            for turn in turns
        ]
        return turns if len(turns) >= 2 else None
