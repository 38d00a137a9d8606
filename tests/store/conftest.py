"""Fixtures for the tests of `gc` and `verify`."""

import pytest


@pytest.fixture
def run_finalized(new_pipeline, ingest):
    """Ingest, run one step and finalize."""

    def run(operation, name="test", execution=None, **params):
        with new_pipeline(name) as pipeline:
            return pipeline.run(operation, ingest(pipeline), params, execution=execution)

    return run
