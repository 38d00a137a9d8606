"""The parents and names of the outputs of an `@operation` that takes a batch."""

from collections.abc import Iterator
from pathlib import Path

import pytest
from sample_operations import build_lower_bound, draft_item, get_names, read_number

from artisan_dagster import ArtifactStore, DataArtifact, Filter, MetricArtifact, WorkDir, operation

batched = operation(execution={"artifacts_per_unit": 2})


@pytest.fixture
def pipeline(new_pipeline):
    return new_pipeline(backend="in_process")


@pytest.fixture
def get_parents(delta_root):
    """Return each output's filename with its parents' names."""

    def get(result, role):
        assert result.success, result.failures[0].error
        store = ArtifactStore(delta_root)
        return [
            (
                output.filename,
                sorted(
                    parent.original_name
                    for parent in store.get_artifacts(
                        store.get_ancestor_artifact_ids(output.artifact_id)
                    )
                ),
            )
            for output in result.artifacts(role)
        ]

    return get


def test_each_value_derives_from_the_input_at_its_index(pipeline, ingest, get_parents):
    @batched
    def score_items(items: list[DataArtifact]) -> Iterator[dict]:
        values = {}
        for artifact in items:
            values["v"] = read_number(artifact)
            yield values

    data = ingest(pipeline)
    expected = [(f"{name}_metrics.json", [name]) for name in "abc"]
    assert get_parents(pipeline.run(score_items, data), "metrics") == expected
    assert get_names(
        pipeline.run(Filter, {"passthrough": data}, build_lower_bound(1)), "passthrough"
    ) == ["b", "c"]


@pytest.mark.parametrize("declared", [{}, {"artifacts_per_unit": 2}])
def test_roles_are_paired_and_metrics_describe_their_output(
    pipeline, ingest, get_parents, declared
):
    @operation(execution=declared)
    def add_pairs(
        left: list[DataArtifact], right: list[DataArtifact]
    ) -> tuple[list[str], list[dict]]:
        sums = [read_number(a) + read_number(b) for a, b in zip(left, right, strict=True)]
        return list(map(str, sums)), [{"v": value} for value in sums]

    roles = {"left": ingest(pipeline), "right": ingest(pipeline, x=10, y=20, z=30)}
    result = pipeline.run(add_pairs, roles, execution={"artifacts_per_unit": 2})
    pairs = ["ax", "by", "cz"]
    assert get_parents(result, "data") == [(f"{a}_{b}.csv", [a, b]) for a, b in pairs]
    assert get_parents(result, "metrics") == [
        (f"{a}_{b}_metrics.json", [f"{a}_{b}"]) for a, b in pairs
    ]


def test_none_skips_an_input(pipeline, ingest, get_parents):
    @batched
    def keep_even(items: list[DataArtifact]) -> tuple[list[bytes | None], list[dict]]:
        return [None if read_number(i) % 2 else i.content for i in items], [{} for _ in items]

    result = pipeline.run(keep_even, ingest(pipeline))
    assert get_parents(result, "data") == [("b.csv", ["b"])]
    assert get_parents(result, "metrics") == [(f"{name}_metrics.json", [name]) for name in "abc"]


def test_a_list_of_another_length_fails_its_batch(pipeline, ingest):
    @batched
    def drop_first(items: list[DataArtifact]) -> list[bytes]:
        return [artifact.content for artifact in items[1:]]

    result = pipeline.run(drop_first, ingest(pipeline, a=1, b=2))
    assert (result.failed_count, get_names(result)) == (2, [])
    assert "length is 1, and the batch size is 2" in result.failures[0].error


def test_a_single_value_derives_from_the_whole_batch(pipeline, ingest, get_parents):
    @batched
    def concat(items: list[DataArtifact]) -> tuple[bytes, list[dict]]:
        return b"".join(artifact.content for artifact in items), [{} for _ in items]

    result = pipeline.run(concat, ingest(pipeline))
    assert get_parents(result, "data") == [("concat.csv", ["a", "b"]), ("concat.csv", ["c"])]
    assert get_parents(result, "metrics") == [(f"{name}_metrics.json", [name]) for name in "abc"]


@pytest.mark.parametrize("kind", [Path, DataArtifact])
def test_a_returned_input_derives_from_itself(pipeline, ingest, get_parents, kind):
    @batched
    def take_last(items: list[kind]) -> list[kind]:
        return items[-1:]

    result = pipeline.run(take_last, ingest(pipeline))
    assert get_parents(result, "data") == [("b.csv", ["b"]), ("c.csv", ["c"])]


@operation(execution={"artifacts_per_unit": 10})
def write_files(items: list[Path], directory: WorkDir, stems: list[str]) -> list[Path]:
    paths = [directory / f"{stem}.txt" for stem in stems]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text(str(path.relative_to(directory).with_suffix("")))
    return paths


@pytest.mark.parametrize(
    "expected",
    [
        {"a_1": "a", "b_1": "b", "b_2": "b"},
        {"s1": "s1_R1", "s2": "s2_R1", "s10": "s10_R1"},
        {"trimmed_s1": "s1", "trimmed_s2": "s2", "trimmed_s10": "s10"},
        {"x_s1_R1": "s1_R1", "x_s1_R2": "s1_R2", "x_s2_R1": "s2_R1", "x_s2_R2": "s2_R2"},
        {"lane_1": "lane_1_raw", "lane_2": "lane_2_raw"},
        {"out_731": "run_731", "out_732": "run_732"},
        {"x_s1": "s1", "x_s1_rep": "s1_rep"},
        {"s1/result": "s1_R1", "s2/result": "s2_R1"},
    ],
    ids=" ".join,
)
def test_paths_are_matched_by_name_in_any_order(pipeline, ingest, get_parents, expected):
    data = ingest(pipeline, **dict.fromkeys(expected.values(), 1))
    result = pipeline.run(write_files, data, {"stems": list(expected)[::-1]})
    parents = [name for _, (name,) in get_parents(result, "data")]
    stems = [output.content.decode() for output in result.artifacts("data")]
    assert dict(zip(stems, parents, strict=True)) == expected


@pytest.mark.parametrize(
    ("input_names", "stems"),
    [
        ("a b", "x y"),
        ("a b", "a_1 x"),
        ("a b", "x_a_b x_b"),
        ("s1_R1 s1_R2", "s1_x s1_y"),
        ("run_2 run_1", "part_1 part_2"),
        ("s1_clean s2_raw", "clean_x clean_y"),
        ("a a_trimmed", "trimmed_a trimmed_a_trimmed"),
    ],
)
def test_a_path_that_identifies_no_single_input_fails_its_batch(
    pipeline, ingest, input_names, stems
):
    data = ingest(pipeline, **dict.fromkeys(input_names.split(), 1))
    result = pipeline.run(write_files, data, {"stems": stems.split()})
    assert (result.failed_count, get_names(result)) == (2, [])
    assert "does not identify one of the inputs" in result.failures[0].error
    assert "parents=[...], or one plain value" in result.failures[0].error


def test_metrics_are_not_paired_with_reordered_paths(pipeline, ingest, get_parents):
    @batched
    def sort_items(items: list[Path], reverse: bool) -> tuple[list[Path], list[dict]]:
        return sorted(items, key=lambda path: path.name, reverse=reverse), [{} for _ in items]

    data = ingest(pipeline, a=1, b=2)
    expected = [(f"{name}_metrics.json", [name]) for name in "ab"]
    assert get_parents(pipeline.run(sort_items, data, {"reverse": False}), "metrics") == expected
    assert (
        "both lists in input order"
        in pipeline.run(sort_items, data, {"reverse": True}).failures[0].error
    )


def test_named_metrics_are_not_paired_with_another_inputs_output(pipeline, ingest):
    @batched
    def score_items(items: list[DataArtifact]) -> tuple[list[str], list[MetricArtifact]]:
        return ["", ""], [MetricArtifact.draft({}, name) for name in ("qc_b", "qc_a")]

    result = pipeline.run(score_items, ingest(pipeline, a=1, b=2))
    assert "may belong to the input 'b'" in result.failures[0].error


def test_declared_parents_are_kept(pipeline, ingest, get_parents):
    @batched
    def swap_parents(items: list[DataArtifact]) -> list[DataArtifact]:
        return [draft_item("a", 0, parents=items[1:])]

    assert get_parents(pipeline.run(swap_parents, ingest(pipeline, a=1, b=2)), "data") == [
        ("a.csv", ["b"])
    ]
