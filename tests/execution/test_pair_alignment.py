"""Roles from separate sources are paired by position only if nothing shows them to be misaligned."""

from pathlib import Path

import pytest
from sample_operations import (
    Add,
    Cross,
    Join,
    Pair,
    Score,
    Split,
    Zip,
    build_lower_bound,
    draft_item,
    get_names,
    read_numbers,
)

from artisan_dagster import DataArtifact, Filter, IngestData, Merge, operation, plan


@pytest.fixture
def pipeline(new_pipeline):
    return new_pipeline(backend="in_process")


@pytest.fixture
def ingest_role(tmp_path):
    """Ingest `<role>/<name>.csv` for each name. The files contain 1, 2, 3 and so on."""

    def ingest_samples(pipeline, role, sample_names):
        paths = [tmp_path / role / f"{name}.csv" for name in sample_names.split()]
        for value, path in enumerate(paths, 1):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{role}\n{value}\n")
        return pipeline.run(IngestData, paths).output("data")

    return ingest_samples


@pytest.fixture
def ingest_roles(ingest_role):
    return lambda pipeline, **roles: {
        role: ingest_role(pipeline, role, sample_names) for role, sample_names in roles.items()
    }


@operation
def rename_item(data: DataArtifact) -> DataArtifact:
    return DataArtifact.draft(data.content, "output.csv")


def fail_items(pipeline, data, *values):
    return pipeline.run(Add, data, {"amount": 0, "fail_on": values}).output("data")


def filter_items(pipeline, data, operator, value):
    pipeline.run(Score, data)
    criteria = build_lower_bound(value, operator=operator)
    return pipeline.run(Filter, {"passthrough": data}, criteria).output("passthrough")


def assert_mismatch(result, left, right):
    assert (result.success, get_names(result)) == (False, [])
    assert f"{left!r} of 'left' with {right!r} of 'right'" in result.failures[0].error


@pytest.mark.parametrize(
    ("left", "right", "index"),
    [
        ("a_R1 b_R1 c_R1", "a_R2 c_R2 d_R2", 1),
        ("a_R1 b_R1", "a_R2 c_R2", 1),
        ("b_R1", "c_R2", 0),
        ("a_R1 b_R1", "c_R2 d_R2", 0),
        ("R1_a R1_b", "R2_a R2_c", 1),
        ("S1_L001_R1_001 S2_L001_R1_001", "S1_L001_R2_001 S1_L002_R2_001", 1),
        ("a_S1_L001_R1_001 b_S2_L001_R1_001", "a_S1_L001_R2_001 c_S2_L001_R2_001", 1),
        ("SRR1_1 SRR2_1 SRR3_1", "SRR1_2 SRR2_2 SRR4_2", 2),
        ("1_1 2_1", "2_2 3_2", 0),
        ("a b c", "a d e", 1),
        ("a.sorted b.sorted", "b c", 0),
        ("tumor_1 tumor_2 tumor_4", "normal_1 normal_3 normal_4", 1),
        ("tumor01 tumor02", "normal1 normal3", 1),
        ("tumorA tumorB", "normalB normalC", 0),
        ("s10_reads s1_reads s2_reads", "s1 s10 s2", 0),
        ("p1_ACGT p2_TTGA p3_CCAT", "p2_GGCA p3_ATAT p4_CGCG", 0),
        ("a/reads b/reads", "a/calls c/calls", 1),
        ("a/R1 b/R1", "b/R2 c/R2", 0),
    ],
)
def test_names_show_a_mismatch(pipeline, ingest_roles, left, right, index):
    roles = ingest_roles(pipeline, left=left, right=right)
    expected = (Path(role.split()[index]).name for role in (left, right))
    assert_mismatch(pipeline.run(Pair, roles), *expected)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("a_R1 b_R1", "a_R2 b_R2"),
        ("a_R1", "a_R2"),
        ("a_R1_trimmed b_R1_trimmed", "a_R2 b_R2"),
        ("fwd_a_R1 fwd_b_R1", "rev_a_R2 rev_b_R2"),
        ("s1_rep2_R1 s2_rep1_R1", "s1_rep2_R2 s2_rep1_R2"),
        ("1_1 2_1", "1_2 2_2"),
        ("tumor_01 tumor_10", "normal_1 normal_10"),
        ("s1 s2", "s1_fit s2_fit_rerun"),
        ("p1_ACGT p2_TTGA", "p1_GGCA p2_ATAT"),
        ("a/reads b/reads", "a/calls b/calls"),
        ("a/reads b/reads", "a b"),
        ("reads", "genome"),
        ("model_1", "data_2"),
        ("alpha beta gamma", "z y x"),
        ("red_apple green_pear", "red_car blue_bike"),
        ("+ ++", "_ é"),
    ],
)
def test_matching_and_unrelated_names_are_paired(pipeline, ingest_roles, left, right):
    result = pipeline.run(Pair, ingest_roles(pipeline, left=left, right=right))
    assert read_numbers(result) == [101, 202, 303][: len(left.split())]


def test_explicit_zip_ignores_names(pipeline, ingest_roles):
    roles = ingest_roles(pipeline, left="frame_1 frame_2", right="frame_2 frame_3")
    assert 'group_by="zip"' in pipeline.run(Pair, roles).failures[0].error
    assert read_numbers(pipeline.run(Zip, roles)) == [101, 202]


def test_source_names_are_compared_after_a_rename(pipeline, ingest_roles):
    roles = ingest_roles(pipeline, left="a_R1 b_R1", right="a_R2 c_R2")
    renamed = {role: pipeline.run(rename_item, data).output("data") for role, data in roles.items()}
    assert "'b_R1' and 'c_R2'" in pipeline.run(Pair, renamed).failures[0].error


def test_source_names_are_compared_after_a_cross_product(pipeline, ingest_roles, ingest_role):
    reference = ingest_role(pipeline, "reference", "genome")
    roles = ingest_roles(pipeline, left="tumor_1 tumor_2", right="normal_1 normal_3")
    for role, data in roles.items():
        aligned = pipeline.run(Cross, {"left": data, "right": reference}).output("data")
        roles[role] = pipeline.run(rename_item, aligned).output("data")
    assert "'tumor_2' and 'normal_3'" in pipeline.run(Pair, roles).failures[0].error


def test_names_of_split_outputs_are_compared(pipeline, ingest_roles):
    @operation
    def split_samples(table: DataArtifact) -> list[DataArtifact]:
        return [draft_item(name, 1) for name in table.original_name]

    roles = ingest_roles(pipeline, left="abc", right="acd")
    samples = {role: pipeline.run(split_samples, ref).output("data") for role, ref in roles.items()}
    assert_mismatch(pipeline.run(Pair, samples), "b", "c")


@pytest.mark.parametrize("pair", [Pair, Zip])
@pytest.mark.parametrize("parts", [1, 2])
def test_source_indexes_show_different_upstream_failures(pipeline, ingest_roles, pair, parts):
    sources = ingest_roles(pipeline, left="a b c d", right="w x y z")

    def run_pairing(left, right):
        roles = {}
        for role, value in (("left", left), ("right", right)):
            data = fail_items(pipeline, sources[role], value)
            roles[role] = pipeline.run(Split, data, {"parts": parts}).output("data")
        return pipeline.run(pair, roles)

    assert_mismatch(run_pairing(2, 3), "c_0", "x_0")
    assert get_names(run_pairing(2, 2))[::parts] == ["a_0+w_0", "c_0+y_0", "d_0+z_0"]


def test_source_indexes_show_a_mismatch_of_one_item_per_role(pipeline, ingest_roles):
    roles = ingest_roles(pipeline, left="a b", right="x y")
    left, right = fail_items(pipeline, roles["left"], 1), fail_items(pipeline, roles["right"], 2)
    assert_mismatch(pipeline.run(Pair, {"left": left, "right": right}), "b", "x")


def test_source_indexes_show_different_filters(pipeline, ingest_roles):
    roles = ingest_roles(pipeline, left="a b c", right="x y z")
    roles["left"] = filter_items(pipeline, roles["left"], "gt", 1)
    roles["right"] = filter_items(pipeline, roles["right"], "lt", 3)
    assert_mismatch(pipeline.run(Pair, roles), "b", "x")
    assert get_names(pipeline.run(Zip, roles)) == ["b+x", "c+y"]


def test_a_filtered_role_is_paired_with_a_shorter_source(pipeline, ingest_roles):
    roles = ingest_roles(pipeline, left="a b c", right="x y")
    roles["left"] = filter_items(pipeline, roles["left"], "gt", 1)
    assert get_names(pipeline.run(Pair, roles)) == ["b+x", "c+y"]


def test_the_same_indexes_may_be_lost_in_different_steps(pipeline, ingest_roles):
    roles = ingest_roles(pipeline, left="a b c d", right="w x y z")
    for role, values in (("left", (1, 3)), ("right", (3, 1))):
        for value in values:
            roles[role] = fail_items(pipeline, roles[role], value)
    assert get_names(pipeline.run(Pair, roles)) == ["b+x", "d+z"]


def test_source_indexes_span_merged_ingests(pipeline, ingest_role):
    def merge_ingests(role, first, second, *values):
        parts = [fail_items(pipeline, ingest_role(pipeline, role, first), *values)]
        parts.append(ingest_role(pipeline, role, second))
        return pipeline.run(Merge, parts).output("merged")

    roles = {
        "left": merge_ingests("left", "a b", "c", 1),
        "right": merge_ingests("right", "x y", "z", 2),
    }
    assert_mismatch(pipeline.run(Pair, roles), "b", "x")


@pytest.mark.parametrize("pair", [Pair, Zip])
def test_matching_names_override_source_indexes(pipeline, ingest_roles, pair):
    roles = ingest_roles(pipeline, left="a_R1 b_R1 c_R1", right="a_R2 c_R2 d_R2")
    left, right = fail_items(pipeline, roles["left"], 2), fail_items(pipeline, roles["right"], 3)
    assert get_names(pipeline.run(pair, {"left": left, "right": right})) == [
        "a_R1+a_R2",
        "c_R1+c_R2",
    ]


def test_the_first_mismatch_among_three_roles_is_reported(pipeline, ingest_roles):
    @operation
    def combine_roles(first: DataArtifact, left: DataArtifact, right: DataArtifact) -> dict:
        return {}

    roles = ingest_roles(pipeline, first="x y z", left="a b c", right="a c d")
    error = pipeline.run(combine_roles, roles).failures[0].error
    assert "'b' of 'left' with 'c' of 'right'" in error


def test_plan_and_a_rerun_report_the_same_mismatch(new_pipeline, ingest_roles, delta_root):
    def build_pipeline(pipeline):
        roles = ingest_roles(pipeline, left="a_R1 b_R1", right="a_R2 c_R2")
        pipeline.run(Zip, roles)
        return pipeline.run(Pair, roles)

    first, second = (build_pipeline(new_pipeline(backend="in_process")) for _ in range(2))
    assert_mismatch(second, "b_R1", "c_R2")
    assert plan(build_pipeline, delta_root)[-1].error == first.metadata["error"]
    assert plan(build_pipeline, delta_root.with_name("empty"))[-1].error == first.metadata["error"]


def test_a_cached_step_does_not_hide_a_mismatch(pipeline, ingest_role, tmp_path):
    left, right = ingest_role(pipeline, "left", "a b"), ingest_role(pipeline, "right", "x y")

    def run_pairing(left, right):
        roles = {"left": fail_items(pipeline, left, 1), "right": fail_items(pipeline, right, 2)}
        return pipeline.run(Pair, roles)

    subsets = (
        pipeline.run(IngestData, [tmp_path / path]) for path in ("left/b.csv", "right/x.csv")
    )
    assert get_names(run_pairing(*(subset.output("data") for subset in subsets))) == ["b+x"]
    assert_mismatch(run_pairing(left, right), "b", "x")


def get_error(pipeline, operation, roles):
    (failure,) = pipeline.run(operation, roles).failures
    return failure.error


def list_advised_strategies(error):
    return [strategy for strategy in ("LINEAGE", "CROSS_PRODUCT") if f".{strategy}" in error]


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("a_R1 b_R1 c_R1 d_R1", "a_R2 c_R2 d_R2", "'b_R1' of 'left' has no partner in 'right'."),
        ("b_R1 c_R1", "a_R2 b_R2 c_R2", "'a_R2' of 'right' has no partner in 'left'."),
        ("b_R1 c_R1 d_R1", "a_R2 b_R2", "'a_R2' of 'right' has no partner in 'left'."),
        ("a_R1 b_R1", "b_R2", "'a_R1' of 'left' has no partner in 'right'."),
        ("tumor_1 tumor_2 tumor_3", "normal_1 normal_3", "'tumor_2' of 'left' has no partner"),
        ("s1 s2 s3 s4", "s1 s2_rerun s4", "'s3' of 'left' has no partner"),
        ("a/R1 b/R1 c/R1", "a/R2 c/R2", "/b/R1') of 'left' has no partner"),
    ],
)
def test_unequal_lengths_name_the_unpaired_item(pipeline, ingest_roles, left, right, expected):
    roles = ingest_roles(pipeline, left=left, right=right)
    for pair in (Pair, Join):
        error = get_error(pipeline, pair, roles)
        assert expected in error
        assert list_advised_strategies(error) == []


@pytest.mark.parametrize(
    ("left", "right"), [("a_R1 b_R1 c_R1", "a_R2 b_R2 c_R2"), ("a b c", "x y z")]
)
def test_unequal_lengths_name_the_upstream_failure(pipeline, ingest_roles, left, right):
    roles = ingest_roles(pipeline, left=left, right=right)
    copied = fail_items(pipeline, roles["right"])
    roles["right"] = pipeline.run(Add, copied, {"fail_on": [2]}, name="trim").output("data")
    error = get_error(pipeline, Pair, roles)
    assert (
        f"{left.split()[1]!r} of 'left' has no partner in 'right', "
        f"because {right.split()[1]!r} failed in step 'trim'."
    ) in error
    assert list_advised_strategies(error) == []


def test_a_filtered_partner_is_not_reported_as_failed(pipeline, ingest_roles):
    roles = ingest_roles(pipeline, left="a_R1 b_R1 c_R1", right="a_R2 b_R2 c_R2")
    roles["left"] = pipeline.run(rename_item, roles["left"]).output("data")
    roles["right"] = filter_items(pipeline, fail_items(pipeline, roles["right"], 3), "gt", 1)
    assert (
        "'output' (from 'a_R1') of 'left' has no partner in 'right', "
        "because an upstream step dropped 'a_R2'."
    ) in get_error(pipeline, Pair, roles)


def test_lineage_is_advised_for_branches_of_one_stream(pipeline, ingest_role):
    data = ingest_role(pipeline, "data", "a b c")
    roles = {"left": data, "right": fail_items(pipeline, data, 2)}
    error = get_error(pipeline, Pair, roles)
    assert "'b' of 'left' has no partner in 'right', because 'b' failed" in error
    assert list_advised_strategies(error) == ["LINEAGE"]
    assert get_names(pipeline.run(Join, roles)) == ["a+a", "c+c"]


def test_lineage_is_not_advised_for_a_shared_reference(pipeline, ingest_roles, ingest_role):
    reference = ingest_role(pipeline, "reference", "genome")
    roles = {
        role: pipeline.run(Cross, {"left": data, "right": reference}).output("data")
        for role, data in ingest_roles(pipeline, left="a_R1 b_R1", right="b_R2").items()
    }
    error = get_error(pipeline, Pair, roles)
    assert "(from 'a_R1') of 'left' has no partner" in error
    assert list_advised_strategies(error) == []


def test_lineage_is_not_advised_for_disjoint_branches(pipeline, ingest_role):
    data = ingest_role(pipeline, "data", "a b")
    roles = {"left": fail_items(pipeline, data, 1), "right": fail_items(pipeline, data, 2)}
    assert list_advised_strategies(get_error(pipeline, Pair, roles)) == []


def test_lineage_is_not_advised_for_three_roles(pipeline, ingest_role):
    @operation
    def combine_roles(first: DataArtifact, left: DataArtifact, right: DataArtifact) -> dict:
        return {}

    data = ingest_role(pipeline, "data", "a b c")
    roles = {"first": data, "left": data, "right": fail_items(pipeline, data, 2)}
    error = get_error(pipeline, combine_roles, roles)
    assert "'b' of 'first' has no partner in 'right'" in error
    assert list_advised_strategies(error) == []


def test_cross_product_is_advised_for_unrelated_roles(pipeline, ingest_roles):
    roles = ingest_roles(pipeline, left="a b c", right="genome")
    assert "By position, 'b' of 'left' has no partner" in get_error(pipeline, Pair, roles)
    for pair in (Pair, Join):
        assert list_advised_strategies(get_error(pipeline, pair, roles)) == ["CROSS_PRODUCT"]


def test_lineage_on_separate_ingests_of_mates_advises_pairing_by_position(pipeline, ingest_roles):
    error = get_error(pipeline, Join, ingest_roles(pipeline, left="a_R1 b_R1", right="a_R2 b_R2"))
    assert "remove group_by to pair them by position" in error
    assert list_advised_strategies(error) == []
