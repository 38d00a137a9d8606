"""A composite produces the same artifacts in every mode, regardless of the store's history.

Set ARTISAN_TEST_SEEDS to a range, such as 100-300, to try more composites.
"""

import os
import random

import pytest
from random_composites import ITEMS, build_random_composite

FIRST, LAST = map(int, os.environ.get("ARTISAN_TEST_SEEDS", "0-7").split("-"))
MODES = ["discard", "persist", "expose", "expanded"]


def run_composite(pipeline, composite, data, mode):
    """Return each role's ids and bytes, and whether the run succeeded."""
    if mode == "expanded":
        step = pipeline.expand(composite, {"data": data})
    else:
        step = pipeline.run(composite, {"data": data}, intermediates=mode)
    outputs = {}
    for role in composite.outputs:
        ref = step.output(role)
        artifacts = pipeline[ref.source_step].artifacts(ref.role)
        outputs[role] = [(artifact.artifact_id, artifact.content) for artifact in artifacts]
    return outputs, bool(pipeline)


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed",
    [FIRST, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(FIRST + 1, LAST + 1))],
)
def test_every_sequence_of_modes_produces_the_expanded_ids(seed, new_pipeline, ingest, tmp_path):
    composite = build_random_composite(seed)

    def run(mode, items=ITEMS, **settings):
        pipeline = new_pipeline(**settings)
        return run_composite(pipeline, composite, ingest(pipeline, **items), mode), pipeline

    expected, _ = run("expanded", delta_root=tmp_path / "other")
    rng = random.Random(seed)
    if seed % 2:  # Populate the cache with some of the items, and another version of one.
        run(rng.choice(MODES), {"a": 1, "b": 7, "e": 5})
    for mode in ["discard", *rng.sample(MODES, 2)]:
        assert run(mode)[0] == expected, mode
    rerun_outputs, pipeline = run(mode)
    assert rerun_outputs == expected
    # Failures are not cached, so a rerun executes the failed items and no others.
    assert [step.executed_count for step in pipeline] == [step.failed_count for step in pipeline]
