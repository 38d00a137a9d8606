"""Fixtures for running pipelines on real temporary stores."""

import os
import subprocess
import sys
from contextlib import ExitStack

import polars as pl
import pytest
from fake_models import KEY, KEY_VARIABLE, ModelServer
from repository import build_python_path

from artisan_dagster import IngestData, PipelineManager


@pytest.fixture
def delta_root(tmp_path):
    return tmp_path / "delta"


@pytest.fixture
def new_pipeline(delta_root):
    """Start a run on the test's store. Each call is a further run."""
    with ExitStack() as runs:

        def create(name="test", delta_root=delta_root, **settings):
            return runs.enter_context(PipelineManager.create(name, delta_root, **settings))

        yield create


@pytest.fixture
def pipeline(new_pipeline):
    return new_pipeline()


@pytest.fixture
def write_items(tmp_path):
    """Write `<name>.csv` for each name, holding `v` and one number, and return the paths."""

    def write(**items):
        paths = [tmp_path / "items" / f"{name}.csv" for name in items]
        for path, value in zip(paths, items.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"v\n{value}\n")
        return paths

    return write


@pytest.fixture
def ingest(write_items):
    """Ingest items, by default a, b and c holding 1, 2 and 3, and return the output."""

    def run(pipeline, **items):
        paths = write_items(**(items or {"a": 1, "b": 2, "c": 3}))
        return pipeline.run(IngestData, name="ingest", inputs=paths).output("data")

    return run


@pytest.fixture
def read_table(delta_root):
    """Read one of the store's tables with Polars alone."""
    return lambda name: pl.read_delta(str(delta_root / name))


@pytest.fixture
def store_files(delta_root):
    """List the store's files, apart from staging. Any write to a table adds one."""
    return lambda: sorted(
        path
        for path in delta_root.rglob("*")
        if path.is_file() and not path.is_relative_to(delta_root / "staging")
    )


@pytest.fixture
def run_python(tmp_path, request):
    """Run Python in the test's directory, with the sample operations importable, and return its output."""

    def run(*arguments, **variables):
        path = build_python_path(request.path)
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": path} | variables,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def model_server(monkeypatch):
    """A fake OpenAI-compatible server, with its key in the environment."""
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with ModelServer() as server:
        yield server
