"""The row-scope native operators, compared with pure-Python references."""

import datetime as dt
import json
import re
import sys
import unicodedata

import pyarrow as pa
import pytest
from native_operators import build_chat, compute_statistic, generate_edge_case_texts, run_operator

from artisan_dagster.core.operator_error import OperatorError

TEXTS = generate_edge_case_texts()
NONSTANDARD_SPACE = re.compile("[\t\x84\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufffc]")


def map_non_null(function, texts=TEXTS):
    return [None if text is None else function(text) for text in texts]


@pytest.mark.parametrize(
    ("collapse", "postprocess"),
    [
        ("none", str.strip),
        ("spaces", lambda text: re.sub(" +", " ", text.strip())),
        ("all", lambda text: " ".join(text.split())),
    ],
)
def test_whitespace_normalization_matches_the_reference_and_is_idempotent(collapse, postprocess):
    expected = map_non_null(lambda text: postprocess(NONSTANDARD_SPACE.sub(" ", text)))
    result = run_operator("normalize_whitespace", TEXTS, collapse=collapse)
    assert result["text"] == expected
    removed = {
        index: len(a) - len(b)
        for index, (a, b) in enumerate(zip(TEXTS, expected, strict=True))
        if a != b
    }
    assert {index: event["statistic_value"] for index, event in result.events.items()} == removed
    assert not run_operator("normalize_whitespace", expected, collapse=collapse).events


def test_joiners_are_not_spaces():
    assert not run_operator("normalize_whitespace", ["👩\u200d🔬", "می\u200cروم"]).events


def test_whitespace_is_normalized_inside_turns_and_not_in_metadata():
    chats = [
        build_chat(" a ", None),
        None,
        [],
        [None, {"role": " x ", "content": "b\tc"}],
        build_chat("d"),
    ]
    rows = {"text": chats, "note": [" n "] * 5}
    for batch_rows in (2, 10):
        result = run_operator("normalize_whitespace", rows, batch_rows=batch_rows)
        assert result["text"] == [
            build_chat("a", None),
            None,
            [],
            [None, {"role": " x ", "content": "b c"}],
            build_chat("d"),
        ]
        assert (result["note"], list(result.events)) == (rows["note"], [0, 3])
    assert run_operator("normalize_whitespace", rows, column="note")["note"] == ["n"] * 5


def test_character_and_word_counts_match_python():
    assert compute_statistic("length_band", TEXTS) == map_non_null(len)
    assert compute_statistic("length_band", TEXTS, unit="words") == map_non_null(
        lambda text: len(text.split())
    )


def test_a_band_is_inclusive_and_events_record_the_violated_bound():
    result = run_operator(
        "length_band", ["a", "ab", "abc", "abcd", None], min_length=2, max_length=3
    )
    assert result.kept == [1, 2]
    assert {e["reason_code"] for e in result.events.values()} == {"length_out_of_band"}
    assert [(e["statistic_value"], json.loads(e["threshold"])) for e in result.events.values()] == [
        (1, {"comparator": "<", "value": 2}),
        (4, {"comparator": ">", "value": 3}),
        (None, {"comparator": "<", "value": 2}),
    ]
    with pytest.raises(OperatorError, match=r"min_length.*max_length"):
        run_operator("length_band", ["a"], min_length=3, max_length=2)


def test_a_rows_text_is_its_turns_and_text_columns():
    rows = {
        "q": ["ab", None, None],
        "a": [build_chat("c", "de"), build_chat("f"), None],
        "label": [1, 2, 3],
    }
    assert compute_statistic("length_band", rows, ["q", "a"]) == [len("ab\nc\nde"), 1, None]
    assert compute_statistic("length_band", rows, ["q", "a", "label"]) == [9, 3, 1]
    assert compute_statistic("length_band", rows, ["q", "a"], column="q") == [2, None, None]
    assert compute_statistic("length_band", [[{"from": "human", "value": "abc"}]]) == [3]
    assert compute_statistic(
        "length_band", [[{"content": [{"type": "text", "text": "abcd"}]}]]
    ) == [4]
    assert compute_statistic("length_band", [["a", "b"]]) == [3]
    with pytest.raises(OperatorError, match=r"column_not_text.*'label'"):
        run_operator("length_band", rows, ["q"], column="label")
    with pytest.raises(OperatorError, match=r"column_not_found.*Did you mean 'label'"):
        run_operator("length_band", rows, ["q"], column="lable")


def test_alnum_ratio_agrees_with_python_on_every_character():
    points = [chr(point) for point in range(sys.maxunicode + 1) if not 0xD800 <= point <= 0xDFFF]
    texts = [
        *TEXTS,
        *points[:256],
        *("".join(points[index : index + 97]) for index in range(0, len(points), 97)),
    ]
    expected = map_non_null(lambda text: sum(map(str.isalnum, text)) / max(len(text), 1), texts)
    assert compute_statistic("alnum_ratio", texts) == expected


def test_a_ratio_right_at_the_threshold_is_kept():
    texts = ["a" * 11 * k + "." * 9 * k for k in range(1, 60)]
    assert run_operator("alnum_ratio", [*texts, "a.", ""], min_ratio=0.55).kept == list(range(59))


@pytest.mark.parametrize("n", [1, 3])
def test_repetition_ratio_matches_the_reference(n):
    def compute_expected_ratio(text):
        words = unicodedata.normalize("NFC", text).lower().split()
        grams = [tuple(words[index : index + n]) for index in range(len(words) - n + 1)]
        return (len(grams) - len(set(grams))) / max(len(grams), 1)

    assert compute_statistic("ngram_repetition", TEXTS, n=n) == map_non_null(compute_expected_ratio)


def test_repetition_is_detected_in_text_without_spaces():
    assert run_operator(
        "ngram_repetition", ["很好" * 20, "今天的天气很好", "buy now " * 9]
    ).kept == [1]


def test_empty_content():
    def has_visible_characters(text):
        return any(
            not c.isspace() and unicodedata.category(c) not in ("Cc", "Cf") for c in text or ""
        )

    assert run_operator("empty_content", TEXTS).kept == [
        index for index, text in enumerate(TEXTS) if has_visible_characters(text)
    ]
    rows = {
        "q": ["a", "", "a", " ", "a"],
        "a": [build_chat("b"), build_chat("b"), build_chat("b", " "), [], None],
    }
    assert run_operator("empty_content", rows, ["q", "a"]).kept == [0, 1, 2, 4]
    events = run_operator("empty_content", rows, ["q", "a"], when="any").events
    assert {index: e["statistic_text"] for index, e in events.items()} == {
        1: "q",
        2: "a",
        3: "q, a",
        4: "a",
    }


@pytest.mark.parametrize("ignore_case", [False, True])
def test_regex_filter(ignore_case):
    matches = map_non_null(re.compile("the|^b[0-9]?", re.I * ignore_case).search)
    params = {"pattern": "the|^b[0-9]?", "ignore_case": ignore_case}
    events = run_operator("regex_filter", TEXTS, **params).events
    assert {index: e["statistic_text"] for index, e in events.items()} == {
        index: m[0] for index, m in enumerate(matches) if m
    }
    assert run_operator("regex_filter", TEXTS, mode="keep", **params).kept == list(events)


@pytest.mark.parametrize(("pattern", "cause"), [("(a", "unclosed"), ("a(?=b)", "look-around")])
def test_an_invalid_pattern_is_rejected_with_its_cause(pattern, cause):
    with pytest.raises(OperatorError, match=f"params_invalid.*{cause}"):
        run_operator("regex_filter", ["a"], pattern=pattern)


@pytest.mark.parametrize(
    ("values", "requested"),
    [
        (["en", "EN", None], ["en", "de"]),
        ([2**60 + 1, 2**60, None], [str(2**60 + 1), "0.5"]),
        ([3, 4, None], ["3.0"]),
        ([1.0, 1.5, None], ["1"]),
        (pa.array([0.1, 0.2, None], pa.float32()), ["0.1"]),
        ([True, False, None], ["True"]),
        ([dt.date(2024, 5, 1), dt.date(2024, 5, 2), None], ["2024-05-01"]),
        ([dt.datetime(2024, 5, 1, 9), dt.datetime(2024, 5, 1), None], ["2024-05-01T09:00:00"]),
        (
            [dt.datetime(2024, 5, 1, hour, tzinfo=dt.UTC) for hour in (9, 11)] + [None],
            ["2024-05-01T11:00:00+02:00"],
        ),
        ([["a", "b"], ["a", None], None], ["b"]),
    ],
)
def test_values_are_parsed_as_the_column_type(values, requested):
    def get_kept_indices(**params):
        rows = {"text": ["a", "b", "c"], "tag": values}
        return run_operator(
            "metadata_value_filter", rows, column="tag", values=requested, **params
        ).kept

    assert (get_kept_indices(), get_kept_indices(mode="keep")) == ([1, 2], [0])
    assert (get_kept_indices(match_null=True), get_kept_indices(mode="keep", match_null=True)) == (
        [1],
        [0, 2],
    )


@pytest.mark.parametrize("value", [1, 1.5, True, dt.date(2024, 5, 1)])
def test_a_value_that_is_invalid_for_the_column_type_is_rejected(value):
    with pytest.raises(OperatorError, match="'many' cannot be a value of 'tag'"):
        run_operator(
            "metadata_value_filter", {"text": ["a"], "tag": [value]}, column="tag", values=["many"]
        )


def test_turn_count_band():
    chats = [[], build_chat("a"), build_chat("a", "b"), build_chat("a", "b", "c"), None]
    assert compute_statistic("turn_count_band", chats) == [0, 1, 2, 3, None]
    assert run_operator("turn_count_band", chats, max_turns=2).kept == [1, 2]
    with pytest.raises(OperatorError, match="column_not_chat"):
        run_operator("turn_count_band", ["a"])


@pytest.mark.parametrize("batch_rows", [1, 10])
def test_the_normaliser_maps_roles_and_drops_unmappable_rows(batch_rows):
    def build_turns(*pairs):
        return [{"from": speaker, "value": text} for speaker, text in pairs]

    chats = [
        build_turns(("Human", "q"), ("gpt", "a")),
        build_chat("x", "y"),
        build_turns(("human", "q"), ("narrator", "a")),
        build_turns(("human", None)),
        [{"role": "assistant", "tool_calls": ["f"]}],
        build_turns(("customer", "z")),
        [],
        None,
        [None],
    ]
    result = run_operator("normaliser", chats, roles=["Customer=user"], batch_rows=batch_rows)
    assert result.kept == [0, 1, 4, 5, 6, 7]
    without_null_fields = map_non_null(
        lambda row: [{k: v for k, v in turn.items() if v} for turn in row], result["text"]
    )
    assert without_null_fields == [
        build_chat("q", "a"),
        chats[1],
        chats[4],
        build_chat("z"),
        [],
        None,
    ]
    assert {
        index: (e["reason_code"], e["statistic_text"]) for index, e in result.events.items()
    } == {
        0: ("normalised", None),
        2: ("unmappable", "unknown role: narrator"),
        3: ("unmappable", "no content"),
        5: ("normalised", None),
        8: ("unmappable", "unknown role: none"),
    }
    assert not run_operator("normaliser", result["text"]).events


def test_the_normaliser_renames_only_metadata():
    rows = {"text": [build_chat("a"), build_chat("b")], "src": ["x", None], "id": [1, 2]}
    result = run_operator("normaliser", rows, rename=["src=source"])
    assert (result["source"], list(result.events)) == (["x", None], [0])
    for pair, code in [("text=messages", "column_protected"), ("src=id", "output_column_exists")]:
        with pytest.raises(OperatorError, match=code):
            run_operator("normaliser", rows, rename=[pair])
