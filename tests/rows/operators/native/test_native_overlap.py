"""Deduplication, decontamination and leakage checks, compared with pure-Python references."""

import datetime as dt
import hashlib
import json
import random
import re
import unicodedata

import polars as pl
import pytest
import xxhash
from native_operators import (
    build_chat,
    compute_statistic,
    generate_edge_case_texts,
    generate_text,
    run_operator,
)

from artisan_dagster.core.errors import MissingFileError
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.operators.native import minhash, shingles


def build_ngrams(tokens, size):
    return [tuple(tokens[index : index + size]) for index in range(max(len(tokens) - size + 1, 1))]


def compute_jaccard(left, right):
    return len(left & right) / len(left | right)


def replace_words(rng, text, word_count):
    words = text.split()
    for index in rng.sample(range(len(words)), word_count):
        words[index] = generate_text(rng, 1)
    return " ".join(words)


def get_survivors(result):
    return {index: event["related"] for index, event in result.events.items()}


def deduplicate_by_brute_force(sets, threshold):
    """Map each dropped row to its survivor, by comparing it with every earlier kept row."""
    kept, dropped = [], {}
    for index, ngram_set in enumerate(sets):
        match = next((k for k in kept if compute_jaccard(ngram_set, sets[k]) >= threshold), None)
        if match is None:
            kept.append(index)
        else:
            dropped[index] = match
    return dropped


@pytest.mark.parametrize("collapse", [False, True])
def test_the_first_exact_duplicate_is_kept(collapse):
    texts = random.Random(1).choices(
        [*generate_edge_case_texts(150)[:-6], "a  b", "a\nb", "a b"], k=600
    )
    first_indices, expected = {}, {}
    for index, text in enumerate(texts):
        if text is not None:
            canonical = re.sub("\r\n?", "\n", unicodedata.normalize("NFC", text)).strip()
            if (
                first_indices.setdefault(
                    key := " ".join(canonical.split()) if collapse else canonical, index
                )
                != index
            ):
                expected[index] = first_indices[key]
    assert (
        get_survivors(run_operator("dedup_exact", texts, collapse_whitespace=collapse)) == expected
    )
    rows = {"id": range(600), "text": texts}
    assert (
        get_survivors(
            run_operator("dedup_exact", rows, ["id"], column="text", collapse_whitespace=collapse)
        )
        == expected
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (1, 2),
        (0.5, 1.5),
        (b"a", b"b"),
        (dt.date(2024, 1, 1), dt.date(2024, 1, 2)),
        (build_chat("a"), build_chat("b")),
    ],
)
def test_any_column_type_can_be_compared_and_nulls_are_not_duplicates(first, second):
    rows = {"text": list("abcde"), "url": [first, None, second, None, first]}
    assert get_survivors(run_operator("dedup_exact", rows, column="url")) == {4: 0}


@pytest.mark.parametrize("name", ["dedup_exact", "dedup_minhash"])
def test_duplicates_in_other_splits_are_kept_and_reported(name):
    text = generate_text(random.Random(0), 100)
    rows = {
        "text": [text, text, text, text + " x"],
        "_dw_split": ["train", "test", "test", "valid"],
    }
    result = run_operator(name, rows)
    assert (get_survivors(result), result.report) == ({2: 1}, {"values_in_several_splits": 1})
    assert run_operator(name, rows | {"text": list("abcd")}).report is None


@pytest.mark.parametrize(
    ("threshold", "shingle"),
    [(0.8, "word"), (0.5, "word"), (0.95, "word"), (1, "word"), (0.8, "char")],
)
def test_near_duplicates_match_a_brute_force_comparison(threshold, shingle):
    rng = random.Random(2)
    texts = [generate_text(rng, rng.randrange(20, 150)) for _ in range(100)]
    for _ in range(200):
        texts.append(replace_words(rng, rng.choice(texts), rng.randrange(4)))
    rng.shuffle(texts)
    sets = [set(build_ngrams(text.split() if shingle == "word" else text, 5)) for text in texts]
    events = run_operator("dedup_minhash", texts, threshold=threshold, shingle=shingle).events
    assert len(events) > 30
    assert events.keys() == deduplicate_by_brute_force(sets, threshold).keys()
    for index, event in events.items():
        assert event["related"] < index and event["related"] not in events
        assert (
            event["statistic_value"]
            == compute_jaccard(sets[index], sets[event["related"]])
            >= threshold
        )


def test_pairs_right_at_the_threshold_are_found_and_those_just_below_are_not():
    rng, texts = random.Random(3), []
    for _ in range(1000):
        words = generate_text(rng, 54).split()
        other = generate_text(rng, 54).split()
        texts += map(" ".join, [words, words[:44], other, other[:43]])
    assert get_survivors(run_operator("dedup_minhash", texts)) == {
        index + 1: index for index in range(0, 4000, 4)
    }


@pytest.mark.parametrize("permutations", [96, 128, 512])
def test_every_allowed_threshold_has_bands_of_at_least_32_bits(permutations):
    lowest = minhash.PARAMS["threshold"]["minimum"]
    assert minhash.compute_band_width(lowest, permutations) >= 2


def test_short_texts_do_not_collide():
    texts = [
        *(f"w{n}" for n in range(3000)),
        "a b",
        "b a",
        "a",
        "",
        None,
        None,
        "?",
        "!",
        "A  B",
        " ",
    ]
    assert get_survivors(run_operator("dedup_minhash", texts)) == {3008: 3000, 3009: 3003}
    assert get_survivors(run_operator("dedup_minhash", texts[3000:], ignore_punctuation=True)) == {
        8: 0,
        9: 3,
    }


def test_similarity_is_not_treated_as_transitive():
    words = generate_text(random.Random(4), 700).split()
    texts = [" ".join(words[index : index + 100]) for index in range(0, 600, 4)]
    expected = deduplicate_by_brute_force(
        [set(build_ngrams(text.split(), 5)) for text in texts], 0.8
    )
    assert get_survivors(run_operator("dedup_minhash", texts)) == expected


def test_a_large_near_duplicate_cluster_needs_linear_comparisons(monkeypatch):
    compared, similarity = [], minhash.MinhashIndex._compute_similarity
    monkeypatch.setattr(
        minhash.MinhashIndex,
        "_compute_similarity",
        lambda *a: compared.append(len(a[1])) or similarity(*a),
    )
    rng = random.Random(5)
    text = generate_text(rng, 200)
    assert run_operator(
        "dedup_minhash", [replace_words(rng, text, 1) for _ in range(3000)]
    ).kept == [0]
    assert sum(compared) < 10 * 3000


def test_near_duplicates_are_found_among_rows_that_share_a_template():
    rng = random.Random(6)
    template = generate_text(rng, 70)
    texts = [f"{template} {generate_text(rng, 30)}" for _ in range(1000)]
    texts += [replace_words(rng, text, 1) for text in texts[:300]]
    assert get_survivors(run_operator("dedup_minhash", texts)) == {
        1000 + index: index for index in range(300)
    }


def test_near_duplicates_ignore_case_whitespace_and_unicode_composition():
    han = "".join(chr(0x4E00 + n) for n in range(100))
    texts = [
        "Café au lait, s'il vous plaît",
        "CAFE\u0301\xa0au\nlait, s'il vous plaît",
        han,
        han[:50] + han[51:],
        "cafe au lait, s'il vous plait",
        "«Café» au lait: s\u2019il vous plaît!",
    ]
    for shingle in ("word", "char"):
        assert get_survivors(run_operator("dedup_minhash", texts, shingle=shingle)) == {1: 0, 3: 2}
        assert get_survivors(
            run_operator("dedup_minhash", texts, shingle=shingle, ignore_punctuation=True)
        ) == {
            1: 0,
            3: 2,
            5: 0,
        }
    assert get_survivors(
        run_operator(
            "dedup_minhash", [build_chat("a b", "c"), build_chat("A B", "C"), build_chat("d")]
        )
    ) == {1: 0}


def test_hashes_are_pinned():
    (block,) = shingles.tokenize_words(pl.Series(["One  two", "é"]))
    assert block.hashes.tolist() == [
        xxhash.xxh3_64_intdigest(w.encode()) for w in ("one", "two", "é")
    ]
    assert block.hash_shingles(2).hashes.tolist() == [4265937246965911533, 2240201552522318594]


@pytest.fixture
def items():
    rng = random.Random(7)
    return [generate_text(rng, length) for length in (40, 40, 40, 13, 9, 3)]


@pytest.fixture
def benchmark(tmp_path, items):
    path = tmp_path / "eval.jsonl"
    path.write_text(
        "".join(json.dumps({"id": 1, "question": q, "answer": "yes"}) + "\n" for q in items)
    )
    return str(path)


def test_overlap_with_a_benchmark(benchmark, items):
    def compute_expected_overlap(text):
        words, ratios = text.split(), []
        for item in map(str.split, items):
            size = len(item) if 8 <= len(item) < 13 else 13
            ngram_set = set(build_ngrams(item, size))
            ratios.append(len(ngram_set & set(build_ngrams(words, size))) / len(ngram_set))
        known = {
            gram
            for item in items
            if not 8 <= len(item.split()) < 13
            for gram in build_ngrams(item.split(), 13)
        }
        return max(
            *ratios,
            sum(gram in known for gram in build_ngrams(words, 13)) / len(build_ngrams(words, 13)),
        )

    rng, texts = random.Random(8), list(items)
    for _ in range(300):
        quotes = [" ".join(item.split()[: rng.randrange(45)]) for item in rng.sample(items, 2)]
        texts.append(" ".join([generate_text(rng, rng.choice([0, 5, 200])), *quotes]))
    expected = list(map(compute_expected_overlap, texts))
    assert len(set(expected)) > 20
    assert (
        compute_statistic("decontaminate", texts, benchmark=benchmark, benchmark_column="question")
        == expected
    )
    assert run_operator("decontaminate", texts, benchmark=benchmark).kept == [
        index for index, v in enumerate(expected) if v <= 0.5
    ]


def test_a_drop_quotes_the_item(benchmark, items):
    texts = [None, "", f"Q: {items[4].upper().replace(' ', ', ')}? A: 4", "Yes.", "yes indeed"]
    events = run_operator("decontaminate", texts, benchmark=benchmark).events
    assert {index: event["statistic_text"] for index, event in events.items()} == {
        2: items[4],
        3: "yes",
    }


def test_a_benchmark_is_reloaded_when_its_content_changes(tmp_path):
    path = tmp_path / "eval.txt"
    path.write_text("a\nc\n")
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    assert run_operator("decontaminate", ["a", "b"], benchmark=str(path), sha256=sha256).kept == [1]
    path.write_text("b\nc\n")
    assert run_operator("decontaminate", ["a", "b"], benchmark=str(path)).kept == [0]
    with pytest.raises(OperatorError, match="has changed"):
        run_operator("decontaminate", ["a"], benchmark=str(path), sha256=sha256)


def test_an_invalid_benchmark_is_rejected(benchmark, tmp_path):
    with pytest.raises(OperatorError, match=r"eval.jsonl.*Did you mean 'question'"):
        run_operator("decontaminate", ["a"], benchmark=benchmark, benchmark_column="questoin")
    with pytest.raises(MissingFileError):
        run_operator("decontaminate", ["a"], benchmark=str(tmp_path / "none.txt"))
    (tmp_path / "none.txt").write_text("\n\n")
    with pytest.raises(OperatorError, match="benchmark_empty"):
        run_operator("decontaminate", ["a"], benchmark=str(tmp_path / "none.txt"))


def test_leaks_are_counted_by_kind():
    rng = random.Random(9)
    train = [generate_text(rng, 100) for _ in range(50)]
    near = replace_words(rng, train[1], 1)
    test = [
        train[0],
        near,
        near,
        generate_text(rng, 100),
        generate_text(rng, 100),
        replace_words(rng, train[2], 9),
    ]
    rows = {
        "text": [*test, *train, train[3], train[4]],
        "part": ["test"] * 6 + ["train"] * 50 + [None, "valid"],
        "user": [None, None, None, 7, None, None, *range(52)],
    }
    result = run_operator("leakage_check", rows, split_column="part", group_column="user")
    counts = {
        (p["split"], p["other_split"]): (p["exact"], p["near"], p["group"])
        for p in result.report["pairs"]
    }
    assert counts == {
        ("test", "train"): (1, 2, 1),
        ("valid", "train"): (1, 0, 0),
        ("valid", "test"): (0, 0, 0),
    }
    assert (
        result.report["leaked_rows"],
        result.report["rows_without_split"],
        len(result.kept),
    ) == (
        5,
        1,
        58,
    )
    keys, examples = result["_dw_row_key"], result.report["pairs"][0]["examples"]
    assert [(e["row"]["row_key"], e["other"]["row_key"]) for e in examples] == [
        (keys[index], keys[other]) for index, other in [(0, 6), (1, 7), (2, 7), (3, 13)]
    ]
    assert (
        run_operator("leakage_check", rows, split_column="part", near_copies=False).report[
            "leaked_rows"
        ]
        == 2
    )


def test_a_leakage_check_without_splits_is_an_error():
    with pytest.raises(OperatorError, match="no_splits"):
        run_operator("leakage_check", ["a", "a"])
