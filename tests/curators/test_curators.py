"""Curators that users write, and the built-in ones that merge and ingest."""

from enum import StrEnum
from unittest.mock import Mock

import polars as pl
import pytest
from sample_operations import (
    Add,
    Score,
    build_lower_bound,
    draft_item,
    get_counts,
    get_names,
    read_number,
    read_numbers,
)

from artisan_dagster import (
    ArtifactResult,
    ArtifactStore,
    DataArtifact,
    Filter,
    IngestData,
    IngestFiles,
    IngestPipelineStep,
    InputError,
    Merge,
    OperationDefinition,
    OutputSpec,
    PassthroughResult,
)
from artisan_dagster.examples import DataGeneratorWithMetrics, LargeFileGenerator


class Curate(OperationDefinition):
    """Return the result of calling `decide` with the ids by role and the store."""

    name = "curate"
    runtime_defined_inputs = True
    independent_input_streams = True
    hydrate_inputs = False

    class OutputRole(StrEnum):
        out = "out"

    outputs = {"out": OutputSpec(required=False)}
    decide: object

    def execute_curator(self, inputs, step_number, artifact_store):
        ids = {role: frame["artifact_id"].to_list() for role, frame in inputs.items()}
        return self.decide(ids, artifact_store)


def pass_through(ids):
    return PassthroughResult(passthrough={"out": ids})


def run_curator(pipeline, inputs, decide):
    return pipeline.run(Curate, inputs, {"decide": decide})


def test_a_curator_routes_by_what_it_reads(pipeline, ingest):
    def select_odd(ids, store):
        loaded = store.get_artifacts_by_type(ids["anything"], "data")
        return pass_through([key for key, artifact in loaded.items() if read_number(artifact) % 2])

    result = run_curator(pipeline, {"anything": ingest(pipeline)}, select_odd)
    assert (get_names(result, "out"), result.total_count, get_counts(result)) == (
        ["a", "c"],
        2,
        (0, 0, 0),
    )
    assert read_numbers(pipeline.run(Add, {"data": result.output("out")})) == [2, 4]


def test_a_list_of_references_is_concatenated_in_order(pipeline, ingest):
    streams = [ingest(pipeline, z=1), ingest(pipeline)]
    result = run_curator(pipeline, streams, lambda ids, _: pass_through(*ids.values()))
    assert get_names(result, "out") == ["z", "a", "b", "c"]


def test_a_curator_can_be_called_directly():
    frames = {
        "x": pl.DataFrame({"artifact_id": ["1", "2"]}),
        "y": pl.DataFrame({"artifact_id": ["3"]}),
    }
    result = Merge().execute_curator(inputs=frames, step_number=1, artifact_store=Mock())
    assert (result.success, result.passthrough["merged"]) == (True, ["1", "2", "3"])


def test_a_curators_drafts_have_a_parent_only_if_a_name_matches(pipeline, ingest, delta_root):
    drafts = [draft_item("b_note", 0), draft_item("other", 0)]
    result = run_curator(
        pipeline, [ingest(pipeline)], lambda *_: ArtifactResult(artifacts={"out": drafts})
    )
    loaded = map(ArtifactStore(delta_root).get_ancestor_artifact_ids, result.artifacts("out").ids)
    assert list(loaded) == [[pipeline[0].artifacts("data").ids[1]], []]


def test_a_curator_sees_this_runs_metrics_and_no_others(new_pipeline, ingest):
    seen = []

    def record_metrics(ids, store):
        children = store.get_associated(set(ids["data"]), "metric")
        listed = store.load_metrics_df(store.load_artifact_ids_by_type("metric"))
        seen.append(([[m.values["v"] for m in children[i]] for i in ids["data"]], listed.height))
        return pass_through([])

    for factor in (1, 10, 1):
        pipeline = new_pipeline()
        data = ingest(pipeline, a=1, b=2)
        pipeline.run(Score, {"data": data}, {"factor": factor})
        assert run_curator(pipeline, {"data": data}, record_metrics).success
    assert seen == [([[1], [2]], 2), ([[10], [20]], 2), ([[1], [2]], 2)]


@pytest.mark.parametrize(
    ("decide", "message"),
    [
        (lambda ids, store: pass_through(["f" * 32]), r"'f{32}'.*no such artifact.*its 3 inputs"),
        (lambda ids, store: pass_through(store.get_artifacts(ids["x"])), "artifact.artifact_id"),
        (lambda ids, store: pass_through(ids["x"][0]), "must be a list of ids"),
        (lambda ids, store: PassthroughResult(passthrough={"uot": []}), "Valid choices: 'out'"),
        (lambda ids, store: ids["x"], "ArtifactResult or a PassthroughResult, not list"),
        (lambda ids, store: ArtifactResult(artifacts={"out": ids["x"]}), "a str, not a draft"),
    ],
)
def test_an_invalid_curator_result_raises_and_stores_nothing(
    pipeline, ingest, store_files, decide, message
):
    data = ingest(pipeline)
    before = store_files()
    with pytest.raises(InputError, match=message):
        run_curator(pipeline, {"x": data}, decide)
    assert store_files() == before


@pytest.mark.parametrize(
    ("decide", "error"),
    [
        (lambda ids, store: ids["typo"], "KeyError: 'typo'"),
        (lambda ids, store: PassthroughResult(success=False, error="no good"), "no good"),
        (
            lambda ids, store: ArtifactResult(
                artifacts={"out": [draft_item("a", 1, metadata={"k": {1}})]}
            ),
            "cannot be stored as JSON",
        ),
    ],
)
def test_a_failing_curator_returns_a_failed_result(pipeline, ingest, decide, error):
    result = run_curator(pipeline, {"x": ingest(pipeline)}, decide)
    assert (result.success, get_names(result, "out")) == (False, [])
    assert error in result.failures[0].error


def test_merge_keeps_order_and_drops_duplicates(pipeline, ingest):
    first, second = ingest(pipeline, c=3, a=1), ingest(pipeline, b=2, a=1)
    for inputs in ([first, second], {"z": first, "y": second}):
        assert get_names(pipeline.run(Merge, inputs), "merged") == ["c", "a", "b"]
    assert get_names(pipeline.run(Merge, {"none": [], "some": second}), "merged") == ["b", "a"]


def test_ingest_accepts_paths_directories_and_globs(pipeline, write_items, tmp_path, monkeypatch):
    write_items(**dict.fromkeys(["z", "g/b", "g/a", "f/deep/d", "f/c", "f/.hidden", "r/x/y/e"], 1))
    monkeypatch.chdir(tmp_path / "items")
    result = pipeline.run(IngestData, inputs=["z.csv", "g/*.csv", "f", "r/**/*.csv", "./g/a.csv"])
    assert get_names(result) == ["z", "a", "b", "c", "d", "e"]
    assert get_names(pipeline.run(IngestData, inputs="g/b.csv")) == ["b"]


def test_ingesting_a_directory_skips_the_store_inside_it(pipeline, write_items, tmp_path):
    write_items(a=1)
    assert [get_names(pipeline.run(IngestData, inputs=[tmp_path])) for _ in range(2)] == [["a"]] * 2


def test_ingest_never_alters_bytes(pipeline, tmp_path):
    contents = {
        "latin.csv": "städte,größe\r\nKöln,1\r\n".encode("latin-1"),
        "marked.csv": b'\xef\xbb\xbfx,y\n\n1,"two\nlines"\n\n3,4',
        "binary.bin": bytes(range(256)),
        "empty.csv": b"",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    loaded = pipeline.run(IngestData, inputs=[tmp_path / name for name in contents]).artifacts(
        "data"
    )
    assert {artifact.filename: artifact.content for artifact in loaded} == contents
    assert (loaded[1].columns, loaded[1].row_count) == (["x", "y"], 2)
    assert (loaded[0].row_count, loaded[3].columns, loaded[3].row_count) == (1, [], 0)


class IngestLines(IngestFiles):
    name = "ingest_lines"

    class OutputRole(StrEnum):
        data = "data"

    outputs = {"data": OutputSpec(artifact_type="data", infer_lineage_from={"inputs": ["file"]})}

    def convert_file(self, file_ref, step_number):
        return draft_item(
            "converted", int(file_ref.read_content().split()[1]), step_number=step_number
        )


def test_a_file_that_cannot_be_converted_fails_alone(pipeline, write_items, delta_root):
    paths = write_items(a=1, b="oops", c=1, d=4)
    result = pipeline.run(IngestLines, inputs=paths)
    assert (read_numbers(result), result.success) == ([1, 1, 4], False)
    assert [(f.item, f.error[:10]) for f in result.failures] == [("b", "ValueError")]
    store = ArtifactStore(delta_root)
    parents = [store.get_ancestor_artifact_ids(i)[0] for i in result.artifacts("data").ids]
    assert [ref.path for ref in store.get_artifacts(parents)] == [str(paths[i]) for i in (0, 2, 3)]


def test_a_file_whose_draft_is_rejected_fails_alone(pipeline, write_items):
    class IngestText(IngestLines):
        def convert_file(self, file_ref, step_number):
            content = file_ref.read_content()
            return DataArtifact.draft(content, "x", metadata={"k": {1} if b"2" in content else 1})

    result = pipeline.run(IngestText, inputs=write_items(a=1, b=2, c=3))
    assert (read_numbers(result), [failure.item for failure in result.failures]) == ([1, 3], ["b"])


def test_files_can_be_routed_before_they_are_read(pipeline, write_items):
    def select_first_two(ids, store):
        return pass_through(ids["file"][:2])

    selected = run_curator(pipeline, write_items(a=1, b=2, c=3), select_first_two)
    assert read_numbers(pipeline.run(IngestData, {"file": selected.output("out")})) == [1, 2]


def test_a_file_may_convert_to_no_artifact_or_several(pipeline, write_items):
    class IngestCopies(IngestLines):
        def convert_file(self, file_ref, step_number):
            return [draft_item(file_ref.original_name, 0) for _ in range(read_number(file_ref))]

    result = pipeline.run(IngestCopies, inputs=write_items(a=2, b=0, c=1))
    assert (result.success, get_names(result)) == (True, ["a", "a", "c"])


def test_another_stores_step_can_be_ingested_and_wired(new_pipeline, ingest, tmp_path):
    source = new_pipeline(delta_root=tmp_path / "source")
    source.run(Add, {"data": ingest(source)}, {"amount": 10})
    source = new_pipeline(delta_root=tmp_path / "source")
    source.run(Add, {"data": ingest(source)})
    for step, executed in [(1, 3), ("add", 0)]:
        pipeline = new_pipeline()
        params = {"source_delta_root": str(tmp_path / "source"), "source_step": step}
        copied = pipeline.run(IngestPipelineStep, params=params)
        added = pipeline.run(Add, {"data": copied.output("data")})
        assert (get_names(added), read_numbers(added)) == (["a", "b", "c"], [3, 4, 5])
        assert added.executed_count == executed
    assert copied.artifacts("data")[0].metadata == {"imported_from_step": 1}


def test_ingested_steps_keep_their_metrics_and_files(pipeline, new_pipeline, tmp_path):
    source = new_pipeline(delta_root=tmp_path / "source")
    source.run(DataGeneratorWithMetrics, params={"count": 2})
    (original,) = source.run(LargeFileGenerator, params={"file_size_bytes": 9}).artifacts("files")
    content, root = original.content, {"source_delta_root": tmp_path / "source"}
    data = pipeline.run(IngestPipelineStep, params=root | {"source_step": 0}).output("data")
    files = pipeline.run(IngestPipelineStep, params=root | {"source_step": 1})
    source.finalize()
    (tmp_path / "source").rename(tmp_path / "gone")
    assert (
        pipeline.run(Filter, {"passthrough": data}, build_lower_bound(9, "row_count")).total_count
        == 2
    )
    assert files.artifacts("large_file")[0].content == content


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"source_step": 5}, r"no step 5.*Valid choices: '0'"),
        ({"source_step": 0}, "Several pipelines have a step 0: 'one', 'two'"),
        ({"source_step": 0, "source_pipeline": "tow"}, "Did you mean 'two'"),
        ({"source_step": 0, "source_pipeline": "two", "artifact_type": "metric"}, "'data'"),
        ({"source_step": 0, "artifact_type": "dta"}, "Did you mean 'data'"),
        ({"source_step": 0, "source_delta_root": "nowhere"}, "contains no store"),
    ],
)
def test_an_invalid_source_step_is_an_error(new_pipeline, ingest, delta_root, params, message):
    for name in ("one", "two"):
        ingest(new_pipeline(name))
    with pytest.raises(InputError, match=message):
        new_pipeline().run(IngestPipelineStep, params={"source_delta_root": delta_root} | params)
