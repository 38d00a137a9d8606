"""Directories and globs yield each file once, whatever symlinks they contain."""

from pathlib import Path

import pytest

from artisan_dagster import IngestData, InputError

PATTERNS = ["run", "run/**", "run/**/*.fq", "run/*", "r*/**/**/*.fq", "**/*.fq"]


@pytest.fixture
def ingest_pattern(pipeline, tmp_path, monkeypatch):
    """Create `run/a.fq`, `run/x/b.fq` and `run/y/c.fq`, and return a function that ingests."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for path in map(Path, ["run/a.fq", "run/x/b.fq", "run/y/c.fq"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.stem)
    return lambda pattern: [
        artifact.original_name for artifact in pipeline.run(IngestData, [pattern]).artifacts("data")
    ]


@pytest.mark.parametrize(
    "links",
    [
        {"run/x/parent": ".."},
        {"run/self": "."},
        {"run/x/grandparent": "../.."},
        {"run/x/to_y": "../y", "run/y/to_x": "../x"},
        {"run/_latest": "y"},
    ],
)
def test_each_file_is_ingested_once(ingest_pattern, links):
    for link, target in links.items():
        Path(link).symlink_to(target)
    for pattern in PATTERNS:
        assert ingest_pattern(pattern) == ["a", "b", "c"], pattern


def test_a_chain_of_double_links_takes_linear_time(ingest_pattern, tmp_path):
    previous = Path("run/y")
    for depth in range(30):
        (directory := tmp_path / f"level{depth}").mkdir()
        for name in ("one", "two"):
            (previous / name).symlink_to(directory)
        previous = directory
    (previous / "d.fq").write_text("d")
    assert ingest_pattern("run") == ingest_pattern("run/**/*.fq") == ["a", "b", "c", "d"]


def test_a_link_to_itself_is_reported(ingest_pattern):
    Path("run/d.fq").symlink_to("d.fq")
    for pattern in ("run", "run/**/*.fq"):
        with pytest.raises(InputError, match=r"d\.fq: Too many levels"):
            ingest_pattern(pattern)
