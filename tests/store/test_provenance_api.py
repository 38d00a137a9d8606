"""`ArtifactStore.provenance` offers the bulk queries of Artisan's provenance store."""

from sample_operations import Add, Score

from artisan_dagster import ArtifactStore


def test_provenance_lists_artifacts_by_type_and_step(pipeline, ingest, delta_root):
    added = pipeline.run(Add, ingest(pipeline))
    data_ids = added.artifacts("data").ids
    metric_ids = pipeline.run(Score, added.output("data")).artifacts("metrics").ids
    provenance = ArtifactStore(delta_root).provenance

    assert provenance.load_artifact_ids_by_type("metric") == set(metric_ids)
    assert provenance.load_artifact_ids_by_type("data", step_numbers=[1]) == set(data_ids)
    candidates = [data_ids[0], metric_ids[0]]
    assert provenance.load_artifact_ids_by_type("data", artifact_ids=candidates) == {data_ids[0]}
    assert provenance.load_step_name_map() == {0: "ingest", 1: "add", 2: "score"}
    assert provenance.get_artifact_step_number(metric_ids[0]) == 2
    assert provenance.get_step_range(candidates) == (1, 2)
    assert provenance.get_descendant_ids_df(data_ids[:1]).rows() == [tuple(candidates)]
