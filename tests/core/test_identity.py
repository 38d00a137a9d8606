"""Ids, names and order."""

import pytest
from sample_operations import (
    Add,
    AddIndependently,
    OverItems,
    Score,
    Split,
    Total,
    build_lower_bound,
    draft_item,
    get_names,
    read_number,
    read_numbers,
)

from artisan_dagster import (
    ArtifactStore,
    DataArtifact,
    Filter,
    IngestData,
    MetricArtifact,
    content_hash,
    file_hash,
)


class Pinned(Add):
    name = "pinned"
    version = "1"


def test_digests_are_pinned(pipeline, ingest, read_table):
    """A change here changes users' ids and invalidates their caches."""
    added = pipeline.run(Pinned, {"data": ingest(pipeline, a=1)})
    total = pipeline.run(Total, {"data": added.output("data")})
    metric = MetricArtifact.draft({"b": 1.5, "a": [1]}, "m", metadata={"unit": "mm"})
    executions = read_table("executions").filter(step_id=added.step_run_id)
    assert {
        "content": content_hash(b"v\n1\n"),
        "ingested": pipeline[0].artifacts("data").ids[0],
        "derived": added.artifacts("data").ids[0],
        "aggregate": total.artifacts("data").ids[0],
        "metric": metric.finalize().artifact_id,
        "stream": added.record.outputs["data"].stream_id,
        "unit": executions["unit_key"].item(),
    } == {
        "aggregate": "69c544d882c40a39476ef920f2a6dec8",
        "content": "1e423160568ca188c0ea3f6e9d2cf4f1",
        "derived": "5440ad9a0b0297dd520b130b36c365e1",
        "ingested": "6c46f04c1c871feb2ad3a638d4046bcb",
        "metric": "bba5df16087372a1b1fcb0271ee9b0c4",
        "stream": "a3d658999a3702468663bd804118135c",
        "unit": "2f83fc272614fe714b80904f357b9693",
    }


def test_file_hash_equals_content_hash(tmp_path):
    content = bytes(range(256)) * 10_000
    (tmp_path / "file").write_bytes(content)
    assert file_hash(tmp_path / "file") == content_hash(content)


def test_every_attribute_changes_the_artifact_id():
    drafts = [
        DataArtifact.draft(b"{}", "a.json"),
        DataArtifact.draft(b"[]", "a.json"),
        DataArtifact.draft(b"{}", "b.json"),
        DataArtifact.draft(b"{}", "a.txt"),
        DataArtifact.draft(b"{}", "a.json", metadata={"x": 1, "y": 2}),
        MetricArtifact.draft({}, "a.json"),
    ]
    ids = [draft.finalize().artifact_id for draft in drafts]
    assert len(set(ids)) == len(drafts)
    same = DataArtifact.draft(b"{}", "a.json", step_number=7, metadata={"y": 2, "x": 1})
    assert same.finalize().artifact_id == ids[4]


def test_ids_are_independent_of_batch_size_and_store(new_pipeline, ingest, tmp_path):
    actual = []
    for operation, size in [(Add, 1), (Add, 2), (AddIndependently, 3)]:
        pipeline = new_pipeline(delta_root=tmp_path / f"store{size}")
        data = ingest(pipeline)
        added = pipeline.run(operation, {"data": data}, execution={"artifacts_per_unit": size})
        actual.append(added.artifacts("data").ids)
    assert actual[0] == actual[1] == actual[2]


def test_files_with_equal_bytes_stay_two_items(pipeline, ingest):
    added = pipeline.run(Add, {"data": ingest(pipeline, ctrl=1, treated=1)})
    assert (get_names(added), read_numbers(added)) == (["ctrl", "treated"], [2, 2])


class Constant(OverItems):
    name = "constant"
    copies: int = 1

    def create_drafts(self, items):
        return [draft_item("out", 0) for _ in range(self.copies)]


@pytest.mark.parametrize("copies", [1, 3])
def test_equal_outputs_stay_distinct(pipeline, ingest, copies):
    result = pipeline.run(Constant, {"data": ingest(pipeline)}, {"copies": copies})
    assert len(set(result.artifacts("data").ids)) == 3 * copies


def test_an_output_with_another_items_bytes_keeps_its_own_metrics(pipeline, ingest):
    added = pipeline.run(Add, {"data": ingest(pipeline)}).output("data")
    pipeline.run(Score, {"data": added})
    assert read_numbers(
        pipeline.run(Filter, {"passthrough": added}, build_lower_bound(2)), "passthrough"
    ) == [3, 4]


class ReadFromDisk(OverItems):
    name = "read_from_disk"

    def create_drafts(self, items):
        paths = [i.materialized_path for i in items]
        return [
            DataArtifact.draft(path.read_bytes(), path.name, parents=[i])
            for path, i in zip(paths, items, strict=True)
        ]


def test_duplicate_files_are_kept_and_materialized_separately(pipeline, write_items):
    paths = write_items(**{"run1/out": 1, "run2/out": 1, "run3/out": 3, "run4/OUT": 4})
    data = pipeline.run(IngestData, inputs=paths).output("data")
    copies = pipeline.run(ReadFromDisk, {"data": data}, execution={"artifacts_per_unit": 4})
    assert (get_names(copies), read_numbers(copies)) == (["out", "out", "out", "OUT"], [1, 1, 3, 4])


NAMES = {
    "dose_0.5.csv": ("dose_0.5", ".csv"),
    "dose_0.25.csv": ("dose_0.25", ".csv"),
    "dose_0.25": ("dose_0.25", ""),
    "reads.v2.csv.gz": ("reads.v2", ".csv.gz"),
    "archive.7z": ("archive", ".7z"),
    "README": ("README", ""),
    ".hidden": (".hidden", ""),
    "two words.csv": ("two words", ".csv"),
    "100%20 #1?.csv": ("100%20 #1?", ".csv"),
    "plate[1]*.csv": ("plate[1]*", ".csv"),
    "größe_数据.csv": ("größe_数据", ".csv"),
    'it\'s "x"\n\\.csv': ('it\'s "x"\n\\', ".csv"),
    "a..b.csv": ("a..b", ".csv"),
    f"{'n' * 251}.csv": ("n" * 251, ".csv"),
}


def test_a_filename_is_split_only_at_its_extension(pipeline, tmp_path, delta_root):
    for index, name in enumerate(NAMES):
        (tmp_path / name).write_text(f"v\n{index}\n")
    files = pipeline.run(IngestData, inputs=[tmp_path / name for name in NAMES])
    copies = pipeline.run(ReadFromDisk, {"data": files.output("data")})
    assert copies.failures == []
    for result in (files, copies):
        actual = [(a.original_name, a.extension) for a in result.artifacts("data")]
        assert actual == list(NAMES.values())
    parents = ArtifactStore(delta_root).load_provenance_map()
    assert [parents[i] for i in copies.artifacts("data").ids] == [
        [i] for i in files.artifacts("data").ids
    ]


def test_streams_and_reads_keep_their_order(pipeline, ingest, delta_root):
    values = [value * 37 % 101 for value in range(60)]
    data = ingest(pipeline, **{f"n{value}": value for value in values})
    parts = pipeline.run(Split, {"data": data})
    assert read_numbers(parts) == [value * 10 + part for value in values for part in (0, 1)]
    artifacts = parts.artifacts("data")
    requested = artifacts.ids[::-7]
    assert list(ArtifactStore(delta_root).get_artifacts_by_type(requested, "data")) == requested
    assert artifacts[::-7].ids == requested
    assert read_number(artifacts[-1]) == values[-1] * 10 + 1
    with pytest.raises(IndexError):
        artifacts[120]
