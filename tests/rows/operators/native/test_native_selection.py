"""The `sample`, `label_balancer`, `split` and `profile` operators."""

import datetime as dt
import random
import statistics
from collections import Counter
from decimal import Decimal

import pytest
from native_operators import build_chat, run_operator

from artisan_dagster.core.operator_error import OperatorError

SPLIT = "_dw_split"
THREE_SPLITS = {"split_names": ["train", "valid", "test"], "split_fractions": [0.7, 0.1, 0.2]}


def build_numbered_rows(count, **columns):
    return {"text": [f"row {n}" for n in range(count)], **columns}


@pytest.mark.parametrize(
    ("params", "size"),
    [
        ({"count": 7}, 7),
        ({"count": 0}, 0),
        ({"count": 10**30}, 100),
        ({"fraction": 0.29}, 29),
        ({"fraction": 1}, 100),
        ({"mode": "fraction", "fraction": 0.5, "count": 3}, 50),
    ],
)
def test_a_sample_has_the_requested_size(params, size):
    kept = run_operator("sample", build_numbered_rows(100), **params).kept
    assert (len(kept), kept) == (size, sorted(kept))


@pytest.mark.parametrize(
    "params", [{}, {"count": 1, "fraction": 0.5}, {"mode": "count", "fraction": 0.5}]
)
def test_an_ambiguous_sample_size_is_rejected(params):
    with pytest.raises(OperatorError, match="params_invalid"):
        run_operator("sample", ["a"], **params)


def test_a_sample_is_uniform_over_duplicates_and_a_subset_of_a_larger_one():
    kept = run_operator("sample", ["same"] * 4000, count=1000).kept
    assert all(200 < count < 300 for count in Counter(index // 1000 for index in kept).values())
    assert set(run_operator("sample", ["same"] * 4000, count=100).kept) < set(kept)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("sample", {"count": 50}),
        ("label_balancer", {"label_column": "y"}),
        ("split", {"stratify_by": "y", "group_column": "g"}),
    ],
)
def test_draws_depend_on_the_seeds_and_not_on_row_order(name, params):
    def get_splits_by_text(rows, **seeds):
        result = run_operator(name, rows, **params, **seeds)
        return dict(zip(result["text"], result[SPLIT], strict=True))

    rows = build_numbered_rows(
        200, y=[n % 4 == 0 for n in range(200)], g=[n // 3 for n in range(200)]
    )
    assert get_splits_by_text(rows) == get_splits_by_text(
        {column: values[::-1] for column, values in rows.items()}
    )
    assert (
        get_splits_by_text(rows, seed=1)
        != get_splits_by_text(rows)
        != get_splits_by_text(rows, recipe_seed=1)
    )


def test_classes_are_capped():
    rows = build_numbered_rows(100, y=["a"] * 70 + ["b"] * 20 + ["c"] * 8 + [None] * 2)
    result = run_operator("label_balancer", rows, label_column="y")
    assert Counter(result["y"]) == {"a": 8, "b": 8, "c": 8, None: 2}
    assert result.report["classes"][0] == {"value": "a", "rows": 70, "kept": 8}
    assert Counter(
        run_operator("label_balancer", rows, label_column="y", max_per_class=10)["y"]
    ) == {
        "a": 10,
        "b": 10,
        "c": 8,
        None: 2,
    }
    with pytest.raises(OperatorError, match="column_not_scalar"):
        run_operator("label_balancer", build_numbered_rows(1, y=[["a"]]), label_column="y")


@pytest.mark.parametrize("seed", range(10))
def test_splits_have_their_fractions_in_total_and_in_each_stratum(seed):
    rng = random.Random(seed)
    labels = rng.choices([None, *range(rng.choice([2, 10, 400]))], k=500)
    result = run_operator(
        "split", build_numbered_rows(500, y=labels), stratify_by="y", **THREE_SPLITS
    )
    assert (
        Counter(result[SPLIT]) == result.report["rows"] == {"train": 350, "valid": 50, "test": 100}
    )
    cells = Counter(zip(labels, result[SPLIT], strict=True))
    for label, size in Counter(labels).items():
        for name, fraction in zip(*THREE_SPLITS.values(), strict=True):
            assert abs(cells[label, name] - fraction * size) < 1.3


@pytest.mark.parametrize("seed", range(5))
def test_groups_stay_together_and_the_fractions_hold(seed):
    rng = random.Random(seed)
    groups = [0] * 400 + [rng.randrange(1, 150) for _ in range(550)] + [None] * 50
    rows = build_numbered_rows(1000, g=groups, y=[(g or 0) % 3 for g in groups])
    splits = run_operator(
        "split", rows, group_column="g", stratify_by="y", seed=seed, **THREE_SPLITS
    )[SPLIT]
    assert len({*zip(groups[:950], splits, strict=False)}) == len({*groups[:950]})
    assert len({*splits[950:]}) > 1
    assert Counter(splits) == pytest.approx({"train": 700, "valid": 100, "test": 200}, abs=8)


def test_duplicates_are_assigned_to_the_same_split():
    result = run_operator("split", [f"row {n % 100}" for n in range(300)])
    assert len({*zip(result["text"], result[SPLIT], strict=True)}) == 100
    assert Counter(result[SPLIT]) == {"train": 270, "test": 30}


def test_no_split_is_empty_if_there_are_enough_rows():
    assert sorted(run_operator("split", build_numbered_rows(3), **THREE_SPLITS)[SPLIT]) == [
        "test",
        "train",
        "valid",
    ]
    assert run_operator("split", build_numbered_rows(1))[SPLIT] == ["train"]
    assert (
        run_operator("split", build_numbered_rows(5), split_fractions=[1, 0])[SPLIT]
        == ["train"] * 5
    )


def test_generated_rows_stay_out_of_held_out_splits():
    rows = build_numbered_rows(100, _dw_origin=["generated"] * 60 + ["source"] * 40)
    splits = run_operator("split", rows, **THREE_SPLITS)[SPLIT]
    assert ({*splits[:60]}, Counter(splits)) == ({"train"}, {"train": 70, "valid": 10, "test": 20})
    assert {*run_operator("split", rows, held_out=["test"], **THREE_SPLITS)[SPLIT][:60]} == {
        "train",
        "valid",
    }


def test_existing_splits_can_be_kept_and_new_rows_join_their_group():
    rows = build_numbered_rows(102, _dw_split=["gold"] + [None] * 101, g=[0, *range(101)])
    result = run_operator("split", rows, mode="keep_existing", group_column="g")
    assert (result[SPLIT][:2], 0 in result.events) == (["gold", "gold"], False)
    assert result.report["rows"] == {"train": 90, "test": 10, "gold": 2}
    assert "gold" not in run_operator("split", rows)[SPLIT]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"split_fractions": [0.5, 0.2]}, "add up to 0.7"),
        ({"split_fractions": [1]}, "1 fractions for 2 splits"),
        ({"held_out": ["tset"]}, "Did you mean 'test'"),
        ({"held_out": ["train", "test"]}, "must not be held out"),
    ],
)
def test_invalid_split_params_are_rejected(params, message):
    with pytest.raises(OperatorError, match=message):
        run_operator("split", ["a"], **params)


def test_profile_reports_statistics_for_each_column_type():
    scores = [0.5, 2.0, 4.0, float("nan"), float("inf"), None]
    rows = {
        "text": ["a b", "é", "a b", " ", None, "a b"],
        "score": scores,
        "chat": [build_chat("a", "b c"), [], None, None, None, None],
        "flag": [True, False, False, True, True, None],
        "day": [dt.date(2024, 1, 1)] * 6,
        "price": [Decimal("1.5")] * 6,
        "raw": [b"\xff"] * 6,
        "nothing": [None] * 6,
    }
    report = run_operator("profile", rows, batch_rows=4).report
    text, score, turns, flag, day, price, raw, nothing = report["columns"].values()
    assert (report["rows"], report["duplicate_rows"]) == (6, 2)
    assert (text["role"], text["nulls"], text["blank"], text["distinct"]) == ("content", 1, 1, 3)
    assert (text["characters"]["mean"], text["words"]["max"]) == (
        statistics.mean([3, 1, 3, 1, 3]),
        2,
    )
    assert text["top_values"] == [{"value": "a b", "rows": 3}]
    assert [score["value"][name] for name in ("min", "median", "max")] == scores[:3]
    assert (turns["items"]["max"], turns["words"]["max"], turns["nulls"]) == (2, 3, 4)
    assert flag["top_values"] == [{"value": "true", "rows": 3}, {"value": "false", "rows": 2}]
    assert (day["distinct"], price["value"]["mean"], raw["nulls"], nothing["nulls"]) == (
        1,
        1.5,
        0,
        6,
    )
    assert list(run_operator("profile", rows, columns=["day"]).report["columns"]) == ["day"]
